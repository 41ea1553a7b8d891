"""A spec's rule, and the groups that override it for some parameters."""

from collections.abc import Mapping
from typing import Any

import msgspec

from optiframe.base.fields import (
    NonNegative,
    Options,
    choose,
    invalid,
    join,
    read_options,
    refuse_unknown,
)
from optiframe.errors import SpecError
from optiframe.params import read_selectors
from optiframe.rules import RULES, Rule
from optiframe.stages.base import is_off
from optiframe.stages.decay import NO_DECAY, WeightDecay, check_decay_mode, read_weight_decay


class Group(Options, frozen=True, kw_only=True):
    """Overrides for the parameters that `match` selects. A null override changes nothing."""

    match: tuple[str, ...]
    lr_scale: NonNegative | None = None
    weight_decay: WeightDecay | None = None
    frozen: bool | None = None
    rule: Rule | None = None


def read_rule(data: Mapping[str, Any], path: str, other_keys: tuple[str, ...] = ()) -> Rule:
    """Read `name` and the rule's own keys, leaving `other_keys` to the caller."""
    if "name" not in data:
        raise SpecError(f"{join(path, 'name')}: missing; expected one of {', '.join(RULES)}.")
    cls = RULES[choose(data["name"], RULES, join(path, "name"))]
    refuse_unknown(data, ("name", *cls.__struct_fields__, *other_keys), path, cls.name)
    options = {key: data[key] for key in cls.__struct_fields__ if key in data}
    return read_options(cls, options, path, cls.name)


def read_groups(data: Any, rule: Rule, decay: WeightDecay | None) -> tuple[Group, ...]:
    if is_off(data):
        return ()
    if not isinstance(data, list):
        raise invalid("groups", data, "a list of dicts, each with 'match' and its overrides")
    return tuple(_read_group(item, rule, decay, f"groups[{i}]") for i, item in enumerate(data))


def _read_group(data: Any, main: Rule, inherit: WeightDecay | None, path: str) -> Group:
    if not isinstance(data, Mapping):
        raise invalid(path, data, "a dict with 'match' and its overrides")
    refuse_unknown(data, Group.__struct_fields__, path, "a group")
    if not data.get("match"):
        raise invalid(join(path, "match"), data.get("match"), "roles or name patterns")
    rule = data.get("rule")
    if rule is not None:
        rule = read_rule(rule if isinstance(rule, Mapping) else {"name": rule}, join(path, "rule"))
    match = read_selectors(data["match"], join(path, "match"))
    decay = None
    where = join(path, "weight_decay")
    if data.get("weight_decay") is not None:
        if inherit:  # What the group itself names or selects is not taken from the spec.
            mode = rule.decay_mode if rule and rule.decay_mode else inherit.mode
            exclude = tuple(selector for selector in inherit.exclude if selector not in match)
            inherit = msgspec.structs.replace(inherit, mode=mode, exclude=exclude)
        decay = read_weight_decay(data["weight_decay"], rule or main, where, inherit=inherit)
        decay = decay or NO_DECAY
    elif rule and inherit:
        check_decay_mode(inherit, rule, where)
    return read_options(Group, data, path, match=match, weight_decay=decay, rule=rule)
