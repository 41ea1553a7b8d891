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
    refuse_unknown,
    rename,
    to_data,
)
from optiframe.base.traced import Traced, holds
from optiframe.errors import OptiframeWarning, SpecError
from optiframe.params import read_selectors
from optiframe.params.selectors import Selecting
from optiframe.rules.base import RULES, Rule, is_shipped, rule_named
from optiframe.schedules import Schedule, Value, read_value
from optiframe.schedules.blocks import read_block
from optiframe.spec import probing
from optiframe.stages.base import is_off
from optiframe.stages.decay import NO_DECAY, WeightDecay, check_decay_mode, read_weight_decay

_FAMILIES = {"adamw": "adam", "sgdw": "sgd", "ranger": "radam"}


class Group(Selecting, frozen=True, kw_only=True):
    """Overrides for the parameters that `match` selects. A null override changes nothing."""

    value_ranges: ClassVar = {"lr": NonNegative}
    optional_stages: ClassVar = ("lookahead", "moving_average")

    match: tuple[str, ...]
    lr: Value | None = None
    lr_scale: NonNegative | None = None
    weight_decay: WeightDecay | None = None
    frozen: bool | None = None
    rule: Rule | None = None
    lookahead: bool | None = None
    moving_average: bool | None = None
    optional: bool = False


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
    moving = [key for key in options if holds(getattr(rule, key), (Schedule, Traced))]
    for key in moving:
        reason, value = probing.fixed(rule).get(key), getattr(rule, key)
        if reason and not (key in rule.start_options and isinstance(value, Traced)):
            raise SettingError(join(path, key), f"must be a plain number, since {reason}.")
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
    refuse_unknown(data, Group.__struct_fields__, path, "a group")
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
    return read_block(Group, data, path, match=match, lr=lr, weight_decay=decay, rule=rule)


def _inherited(main: Rule, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a group's rule inherits: the spec's, if both are of one `family`."""
    cls = rule_named(given.get("name"))
    are_shipped = cls and is_shipped(cls) and is_shipped(main)
    is_related = cls and are_shipped and family(cls.name) == family(main.name)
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
