"""Specs and pickled specs of the first release.

There a pattern could match nothing without an error, and a group's rule inherited no options.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from optiframe.base.fields import fields_of, to_data
from optiframe.params.selectors import Selecting
from optiframe.rules import RULES

_ALWAYS_WRITTEN = {"format", "name", "lr", "accumulate", "maximize", "groups", "on_nonfinite"}
"""Every release's `to_dict` writes these keys, also into TOML, which drops nulls."""
_NEWER_KEY = "max_skips"
"""The first release did not have this key."""


def makes_patterns_optional(data: Any) -> bool:
    """Whether the first release saved this data, so that `upgraded` marks its patterns optional."""
    return isinstance(data, Mapping) and data.keys() >= _ALWAYS_WRITTEN and _NEWER_KEY not in data


def upgraded(data: Any) -> Any:
    """A spec's data in today's form, with the meaning that it had when it was saved."""
    if not makes_patterns_optional(data):
        return data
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


def unpickled(fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A pickled spec's attributes, with `defaults` for the keys that are newer than the pickle."""
    if _NEWER_KEY not in fields:
        return {**defaults, **{key: _optional_attribute(value) for key, value in fields.items()}}
    # The order of the attributes is that of the chain, which may have a user's stages in it.
    return {**fields, **{key: value for key, value in defaults.items() if key not in fields}}


def _optional_attribute(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_optional_attribute, value))
    if not isinstance(value, Selecting):
        return value
    if decay := getattr(value, "weight_decay", None):  # A group's decay has patterns of its own.
        value = replace(value, weight_decay=_optional_attribute(decay))
    return replace(value, optional=True)


def _optional(entry: Any) -> Any:
    return {"optional": True, **entry} if isinstance(entry, Mapping) else entry


def _with_whole_rule(group: Any) -> Any:
    """An option that the group's rule leaves out had its default, and not the spec's value."""
    match group:
        case {"rule": {"name": str(name)} as rule} if name in RULES:
            fields = (field for field in fields_of(RULES[name]) if not field.required)
            return {**group, "rule": {x.name: to_data(x.default) for x in fields} | dict(rule)}
    return group
