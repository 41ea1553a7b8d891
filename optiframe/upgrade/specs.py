"""Reads a spec that was saved when a pattern could match nothing and a rule inherited nothing."""

from collections.abc import Mapping
from typing import Any

from optiframe.base.fields import fields_of, to_data
from optiframe.rules import RULES

_ALWAYS_WRITTEN = {"format", "name", "lr", "accumulate", "maximize", "groups", "on_nonfinite"}
"""`to_dict` has always written these, also into TOML, which drops nulls."""
NEWER_KEY = "max_skips"
"""Only a later `to_dict` writes this one."""


def is_older(data: Any) -> bool:
    return isinstance(data, Mapping) and data.keys() >= _ALWAYS_WRITTEN and NEWER_KEY not in data


def upgraded(data: Mapping[str, Any]) -> dict[str, Any]:
    """The same spec in today's words, so that it goes on with the parameters that it ran on."""
    new = dict(data)
    for key in ("weight_decay", "adaptive_clip", "centralize"):
        if isinstance(block := data.get(key), Mapping) and block.get("exclude"):
            new[key] = _optional(block)
    if "layer_decay" in data:
        new["layer_decay"] = _optional(data["layer_decay"])
    if isinstance(data.get("parameters"), list):
        new["parameters"] = list(map(_optional, data["parameters"]))
    if isinstance(data["groups"], list):
        new["groups"] = [_optional(_with_whole_rule(group)) for group in data["groups"]]
    return new


def _optional(entry: Any) -> Any:
    return {"optional": True, **entry} if isinstance(entry, Mapping) else entry


def _with_whole_rule(group: Any) -> Any:
    """An option that the group's rule leaves out had its default, and not the spec's value."""
    match group:
        case {"rule": {"name": str(name)} as rule} if name in RULES:
            fields = (field for field in fields_of(RULES[name]) if not field.required)
            return {**group, "rule": {x.name: to_data(x.default) for x in fields} | dict(rule)}
    return group
