"""The JSON Schema of a spec. `python -m optiframe.spec.schema` prints specs/schema.json."""

import json
from typing import Any

import msgspec

from optiframe.base.fields import (
    Fraction,
    NonNegative,
    Options,
    Period,
    Positive,
    PositiveCount,
    fields_of,
    to_data,
)
from optiframe.rules import RULES, Rule
from optiframe.schedules import KINDS, Schedule, Value
from optiframe.schedules.auto_steps import AUTO
from optiframe.spec.groups import Group, switchable
from optiframe.spec.layers import LayerDecay
from optiframe.spec.parameters import Statement
from optiframe.spec.precision import GroupPrecision, Precision
from optiframe.spec.spec import CHOICES, FORMAT, MAX_SKIPS, chain_keys
from optiframe.stages import STAGES, Stage
from optiframe.stages.accumulate import Accumulate
from optiframe.stages.base import bare_field
from optiframe.stages.clip import ClipNorm, ClipValue
from optiframe.stages.decay import WeightDecay
from optiframe.stages.maximize import Maximize

Schema = dict[str, Any]
_OFF = {"enum": [None, False]}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _either(*options: Schema) -> Schema:
    return {"anyOf": list(options)}


def _field(kind: Any) -> Schema:
    special = {
        Value: _ref("value"),
        Value | None: _either({"type": "null"}, _ref("value")),
        Schedule: _ref("schedule"),
        tuple[Schedule, ...]: {"type": "array", "items": _ref("schedule")},
        tuple[Value, ...]: {"type": "array", "items": _ref("value")},
        tuple[str, ...]: {"type": ["string", "array"], "items": {"type": "string"}},
        tuple[str, ...] | None: {"type": ["string", "array", "null"], "items": {"type": "string"}},
        WeightDecay | None: _ref("weight_decay"),
        Rule | None: _either({"type": ["string", "null"]}, _ref("rule")),
    }
    return special.get(kind) or msgspec.json.schema(kind)


def _movable(schema: Schema) -> Schema:
    """A copy of the schema that allows a schedule wherever it allows a real number."""
    if schema.get("type") == "number":
        return _either(schema, _ref("schedule"))
    if isinstance(schema.get("items"), dict):
        return schema | {"items": _movable(schema["items"])}
    inner = ("anyOf", "prefixItems")
    return schema | {key: list(map(_movable, schema[key])) for key in inner if key in schema}


def _block(cls: type[Options], optional: bool = False, **extra: Any) -> Schema:
    fields, aliases = fields_of(cls), getattr(cls, "aliases", {})
    properties = {}
    for f in fields:
        fixed = issubclass(cls, Schedule) or f.name in getattr(cls, "start_options", ())
        kind = _field(f.type) if fixed else _movable(_field(f.type))
        properties[f.name] = kind | ({} if f.required else {"default": to_data(f.default)})
    properties |= {alias: properties[name] for alias, name in aliases.items() if name in properties}
    derived = list(aliases.values())
    if issubclass(cls, Schedule):
        divisors = getattr(cls, "divisors", {})
        properties |= dict.fromkeys(cls.ratios, _field(Fraction))
        properties |= dict.fromkeys(divisors, _field(Positive))
        properties.setdefault("steps", _field(PositiveCount))  # For `warmup_ratio`.
        for key in properties.keys() & {"steps", "total_steps"}:
            properties[key] = _either(properties[key], {"const": AUTO})
        derived += [*cls.ratios.values(), *(level for level, *_ in divisors.values())]
    return {
        "description": cls.__doc__ and " ".join(cls.__doc__.split("\n\n")[0].split()),
        "type": "object",
        "properties": extra | properties,
        "required": [
            f.name for f in fields if f.required and not optional and f.name not in derived
        ],
        "additionalProperties": False,
    }


def _statement() -> Schema:
    block = _block(Statement)
    properties, selector = block["properties"], {"type": ["string", "integer"]}
    properties["match"] = _either({"type": "null"}, selector, {"type": "array", "items": selector})
    for key in ("outputs", "window"):
        properties[key] = _either({"type": "integer"}, properties[key])
    return block


def _by_tag(tag: str, blocks: dict[str, Schema]) -> Schema:
    """Picks a block by its tag, so that an editor reports the one that was meant."""
    return {
        "type": "object",
        "required": [tag],
        "properties": {tag: {"enum": list(blocks)}},
        "allOf": [
            {"if": {"properties": {tag: {"const": name}}}, "then": block}
            for name, block in blocks.items()
        ],
    }


def _stage(cls: type[Stage]) -> Schema:
    """The forms that a stage's `read` takes."""
    if cls is Accumulate:
        return _field(Period)
    if cls is Maximize:
        return {"type": "boolean", "default": False}
    if cls is WeightDecay:
        return _ref("weight_decay")
    block = _block(cls)
    if issubclass(cls, (ClipNorm, ClipValue)):
        return _either(_OFF, {"type": "number", "exclusiveMinimum": 0}, _ref("schedule"), block)
    field = bare_field(cls)
    bare = [_ref("value"), block["properties"][field]] if field else []
    return _either({"type": ["boolean", "null"]}, *bare, block)


def _group() -> Schema:
    block = _block(Group)
    del block["properties"]["switches"]
    block["properties"] |= {key: {"type": ["boolean", "null"]} for key in switchable()}
    block["properties"]["precision"] = _either({"type": "null"}, _block(GroupPrecision))
    return block


def build() -> Schema:
    """Build the JSON Schema with which an editor checks spec files.

    The file `specs/schema.json` already holds the schema for optiframe's own rules and stages. Call
    this function to get a schema that also covers the rules and stages that you have registered.

    Returns:
        The schema (draft 2020-12) as a dict, ready for `json.dump`.

    Examples:
        >>> from optiframe.spec import schema
        >>> schema.build()["title"]
        'optiframe spec'
    """
    schedules = {name: _block(cls, schedule=True) for name, cls in KINDS.items()}
    chain = {
        "$schema": {"type": "string"},
        "format": {"const": FORMAT},
        "lr": _ref("value"),
        "learning_rate": _ref("value"),
        **{key: _stage(cls) for cls in STAGES.values() for key in (cls.key, *cls.shorthands)},
        "groups": {"type": ["array", "null"], "items": _group()},
        "layer_decay": _either(_OFF, _block(LayerDecay)),
        "parameters": {"type": ["array", "null"], "items": _statement()},
        "precision": _either({"type": "null"}, _block(Precision)),
        **{key: {"enum": list(choices), "default": choices[0]} for key, choices in CHOICES.items()},
        "max_skips": _field(Period) | {"default": MAX_SKIPS},
    }
    assert set(chain_keys()) <= set(chain)
    open_blocks = {
        name: _block(cls, name=True, **dict.fromkeys(chain, True))
        for name, cls in sorted(RULES.items())
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "optiframe spec",
        "type": "object",
        "properties": {"extends": {"type": ["string", "null"], "description": "A preset or file."}},
        "if": _either({"required": ["dialect"]}, {"required": ["extends"]}),
        "then": {"description": "What the other keys mean depends on the library or the base."},
        "else": {"properties": chain, "$ref": "#/$defs/rule"},
        "$defs": {
            "value": _either(_field(NonNegative), _ref("schedule")),
            "schedule": _by_tag("schedule", schedules | {"staircase": schedules["exponential"]}),
            "weight_decay": _either(_OFF, _ref("value"), _block(WeightDecay, optional=True)),
            "rule": _by_tag("name", open_blocks),
        },
    }


if __name__ == "__main__":
    print(json.dumps(build(), indent=1))
