"""A spec's rule, and the groups that override it for some parameters."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from optiframe.base.fields import (
    NonNegative,
    SettingError,
    choose,
    fields_of,
    invalid,
    join,
    read,
    refuse_unknown,
    rename,
    to_data,
)
from optiframe.errors import OptiframeWarning, SpecError
from optiframe.params import read_selectors
from optiframe.params.selectors import Selecting
from optiframe.rules.base import RULES, Rule, is_original, rule_named
from optiframe.schedules import Value, read_value
from optiframe.schedules.blocks import read_block
from optiframe.spec import probing
from optiframe.spec.precision import GroupPrecision, read_group_precision
from optiframe.stages import STAGES
from optiframe.stages.base import is_off
from optiframe.stages.decay import NO_DECAY, WeightDecay, check_decay_mode, read_weight_decay

_FAMILIES = {"adamw": "adam", "sgdw": "sgd", "ranger": "radam"}


class Group(Selecting, frozen=True, kw_only=True):
    """Overrides for the parameters that `match` selects. A null override changes nothing."""

    value_ranges: ClassVar = {"lr": NonNegative}

    match: tuple[str, ...]
    lr: Value | None = None
    lr_scale: NonNegative | None = None
    weight_decay: WeightDecay | None = None
    frozen: bool | None = None
    rule: Rule | None = None
    lookahead: bool | None = None
    moving_average: bool | None = None
    precision: GroupPrecision | None = None
    optional: bool = False
    switches: tuple[tuple[str, bool], ...] = ()
    """For any other stage that the group names, its key and whether it is on."""

    def overrides(self) -> dict[str, Any]:
        """What the group gives, by its keys."""
        own = (name for name in _FIELDS if name not in ("match", "optional"))
        given = {name: value for name in own if (value := getattr(self, name)) is not None}
        return given | dict(self.switches)

    def to_data(self) -> dict[str, Any]:
        data = super().to_data()
        del data["switches"]
        if self.precision is None:  # Saved runs hold hashes of this data, made without the key.
            del data["precision"]
        return data | dict(self.switches)


_FIELDS = tuple(name for name in Group.__struct_fields__ if name != "switches")


def switchable() -> list[str]:
    """The keys that go into a group's `switches`."""
    return [key for key, cls in STAGES.items() if not (cls.governs_step or key in _FIELDS)]


def family(rule: str) -> str:
    """The rule with the same arithmetic. adamw, for one, is adam with a stage turned on."""
    return _FAMILIES.get(rule, rule)


def read_rule(data: Mapping[str, Any], path: str, other_keys: tuple[str, ...] = ()) -> Rule:
    """Read `name` and the rule's own keys, leaving `other_keys` to the caller."""
    if "name" not in data:
        raise SpecError(f"{join(path, 'name')}: missing; expected one of {', '.join(RULES)}.")
    cls = RULES[choose(data["name"], RULES, join(path, "name"))]
    refuse_unknown(data, ("name", *cls.__struct_fields__, *other_keys), path, cls.name)
    options = {key: data[key] for key in cls.__struct_fields__ if key in data}
    rule = read_block(cls, options, path, cls.name)
    if options:
        probing.require_movable(rule, path)
    return rule


def read_groups(data: Any, rule: Rule, decay: WeightDecay | None) -> tuple[Group, ...]:
    if is_off(data):
        return ()
    if not isinstance(data, list):
        raise invalid("groups", data, "a list of dicts, each with 'match' and its overrides")
    return tuple(_read_group(item, rule, decay, f"groups[{i}]") for i, item in enumerate(data))


def _read_group(data: Any, main: Rule, inherit: WeightDecay | None, path: str) -> Group:
    if not isinstance(data, Mapping):
        raise invalid(path, data, "a dict with 'match' and its overrides")
    data = rename(data, {"learning_rate": "lr"}, path)
    for key in data:
        if key in STAGES and STAGES[key].governs_step:
            raise SettingError(join(path, key), "acts on the whole step, so no group can differ.")
    refuse_unknown(data, (*_FIELDS, *switchable()), path, "a group")
    given_switches = {key: data.pop(key, None) for key in sorted(switchable())}
    switches = tuple(
        (key, _read_switch(value, join(path, key)))
        for key, value in given_switches.items()
        if value is not None
    )
    if not data.get("match"):
        raise invalid(join(path, "match"), data.get("match"), "roles or name patterns")
    rule = data.get("rule")
    if rule is not None:
        given = rule if isinstance(rule, Mapping) else {"name": rule}
        given = _inherited(main, given) | dict(given)
        rule = read_rule(given, join(path, "rule"))
        _warn_of_defaults(main, rule, given, join(path, "rule"))
    match = read_selectors(data["match"], join(path, "match"))
    decay = None
    where = join(path, "weight_decay")
    if data.get("weight_decay") is not None:
        if inherit:  # What the group itself names or selects is not taken from the spec.
            own_mode = rule.decay_mode if rule and rule.name != main.name else None
            exclude = tuple(selector for selector in inherit.exclude if selector not in match)
            inherit = msgspec.structs.replace(
                inherit, mode=own_mode or inherit.mode, exclude=exclude
            )
        decay = read_weight_decay(data["weight_decay"], rule or main, where, inherit=inherit)
        decay = decay or NO_DECAY
    elif rule and inherit:
        check_decay_mode(inherit, rule, where)
    lr = None if data.get("lr") is None else read_value(data["lr"], NonNegative, join(path, "lr"))
    ready: dict[str, Any]
    ready = {"match": match, "lr": lr, "weight_decay": decay, "rule": rule, "switches": switches}
    ready["precision"] = read_group_precision(data.get("precision"), join(path, "precision"))
    return read_block(Group, data, path, **ready)


def _read_switch(data: Any, path: str) -> bool:
    try:
        return bool(read(data, bool, path))
    except SpecError:
        hint = " A group can turn a stage off, or back on, but its settings are the spec's."
        raise invalid(path, data, "true or false", hint) from None


def _inherited(main: Rule, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a group's rule inherits: the spec's, if both are of one `family`."""
    cls = rule_named(given.get("name"))
    are_original = cls and is_original(cls) and is_original(main)
    is_related = cls and are_original and family(cls.name) == family(main.name)
    options = msgspec.structs.asdict(main) if cls is type(main) or is_related else {}
    if given.get("momentum") == 0 and "nesterov" in options:  # Nesterov's variant needs a momentum.
        options["nesterov"] = False
    return options


def _warn_of_defaults(main: Rule, rule: Rule, given: Mapping[str, Any], path: str) -> None:
    """Warn if the spec sets an option that a group's rule also has, but cannot inherit."""
    defaults = {field.name: field.default for field in fields_of(type(main))}
    lost = [
        f"{key}: {to_data(getattr(rule, key))}"
        for key in rule.__struct_fields__
        if key in defaults
        and key not in given
        and getattr(main, key) not in (defaults[key], getattr(rule, key))
    ]
    if lost:
        warnings.warn(
            f"{path}: {rule.name} does not inherit the options of {main.name}, so it has its "
            f"default {', '.join(lost)}. Write them in the group.",
            OptiframeWarning,
            stacklevel=2,
        )
