"""The JSON Schema of a spec. `python -m optiframe.spec.schema` prints specs/schema.json."""

import json
from typing import Any

import msgspec

from optiframe.base.fields import NonNegative, Options, Period, fields_of, to_data
from optiframe.rules import RULES, Rule
from optiframe.schedules import KINDS, Schedule, Value
from optiframe.spec.groups import Group
from optiframe.spec.spec import CHOICES, FORMAT, chain_keys
from optiframe.stages.average import MovingAverage
from optiframe.stages.clip import ClipNorm
from optiframe.stages.decay import WeightDecay
from optiframe.stages.lookahead import Lookahead

Schema = dict[str, Any]
_OFF = {"enum": [None, False]}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _either(*options: Schema) -> Schema:
    return {"anyOf": list(options)}


def _field(kind: Any) -> Schema:
    special = {
        Value: _ref("value"),
        Schedule: _ref("schedule"),
        tuple[Schedule, ...]: {"type": "array", "items": _ref("schedule")},
        tuple[Value, ...]: {"type": "array", "items": _ref("value")},
        tuple[str, ...]: {"type": ["string", "array"], "items": {"type": "string"}},
        WeightDecay | None: _ref("weight_decay"),
        Rule | None: _either({"type": ["string", "null"]}, _ref("rule")),
    }
    return special.get(kind) or msgspec.json.schema(kind)


def _block(cls: type[Options], optional: bool = False, **extra: Any) -> Schema:
    fields, aliases = fields_of(cls), getattr(cls, "aliases", {})
    properties = {
        f.name: _field(f.type) | ({} if f.required else {"default": to_data(f.default)})
        for f in fields
    }
    properties |= {alias: properties[name] for alias, name in aliases.items() if name in properties}
    return {
        "description": cls.__doc__ and " ".join(cls.__doc__.split("\n\n")[0].split()),
        "type": "object",
        "properties": extra | properties,
        "required": [
            f.name for f in fields if f.required and not optional and f.name not in aliases.values()
        ],
        "additionalProperties": False,
    }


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


def build() -> Schema:
    schedules = {name: _block(cls, schedule=True) for name, cls in KINDS.items()}
    limit = _either(_OFF, {"type": "number", "exclusiveMinimum": 0}, _ref("schedule"))
    switch = {"type": ["boolean", "null"]}
    chain = {
        "$schema": {"type": "string"},
        "format": {"const": FORMAT},
        "lr": _ref("value"),
        "learning_rate": _ref("value"),
        "clip_norm": _either(limit, _block(ClipNorm)),
        "clip_value": limit,
        "weight_decay": _ref("weight_decay"),
        "decoupled_weight_decay": _ref("weight_decay"),
        "lookahead": _either(switch, _block(Lookahead)),
        "moving_average": _either(switch, _block(MovingAverage)),
        "groups": {"type": ["array", "null"], "items": _block(Group)},
        "accumulate": _field(Period),
        **{key: {"enum": list(choices), "default": choices[0]} for key, choices in CHOICES.items()},
        "maximize": {"type": "boolean", "default": False},
    }
    assert set(chain_keys()) <= set(chain)
    shipped = {
        name: cls for name, cls in sorted(RULES.items()) if cls.__module__.startswith("optiframe.")
    }
    open_blocks = {
        name: _block(cls, name=True, **dict.fromkeys(chain, True)) for name, cls in shipped.items()
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "optiframe spec",
        "type": "object",
        "if": {"required": ["dialect"]},
        "then": {"description": "The other keys are read as that library reads them."},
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
