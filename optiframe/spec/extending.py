"""`extends`: a spec that is written as its changes to a preset or a file."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optiframe.base.fields import invalid, squash
from optiframe.errors import OptiframeWarning, SpecError
from optiframe.rules import RULES
from optiframe.schedules import KINDS
from optiframe.spec import files
from optiframe.stages.base import as_block

_SPELLINGS = [{"lr", "learning_rate"}, {"weight_decay", "decoupled_weight_decay"}]
"""Sets of keys that say one thing, so that any of them replaces the others."""
_BLOCKS = ("clip_norm", "weight_decay", "decoupled_weight_decay")
"""Where a bare number or schedule stands for {value: ...}."""
_BLOCK_KEYS = {"value", "mode", "exclude", "per_tensor", "eps"}


def extended(data: Any, source: str | os.PathLike[str] | None = None) -> Any:
    """`data` with all that it extends merged in. `source` is what it was read from."""
    return _extended(data, [Path(source).resolve()] if source and os.path.isfile(source) else [])


def _extended(data: Any, trail: list[Path]) -> Any:
    if not isinstance(data, Mapping) or "extends" not in data or _is_an_option(data):
        return data
    data = dict(data)
    if (parent := data.pop("extends")) is None:
        return data
    if not isinstance(parent, (str, os.PathLike)):
        raise invalid("extends", parent, "the name of a preset, or the path of a file")
    if not files.is_name(parent):
        beside = Path(trail[-1].parent if trail else "", parent)
        trail = [*trail, beside.resolve()]
        if trail[-1] in trail[:-1]:
            raise SpecError(f"extends: the files form a cycle: {' -> '.join(map(str, trail))}.")
        parent = beside if beside.is_file() or beside.suffix else parent
    try:
        base = files.resolve(parent)
    except SpecError as error:
        raise SpecError(f"extends: {error}") from None
    if not isinstance(base, Mapping):
        raise SpecError(f"extends: {os.fspath(parent)} holds no spec.")
    return _merged(_decay_spelled_as(data, _extended(base, trail)), data, _SPELLINGS)


def _is_an_option(data: Mapping[str, Any]) -> bool:
    """A user's rule may have had an option of this name before the spec had the key."""
    named = (cls for name, cls in RULES.items() if squash(name) == squash(str(data.get("name"))))
    return any("extends" in cls.__struct_fields__ for cls in named)


def _decay_spelled_as(here: Mapping[str, Any], base: Mapping[str, Any]) -> Mapping[str, Any]:
    """The key `decoupled_weight_decay` states a mode, which the other spelling must carry."""
    short, full = "decoupled_weight_decay", "weight_decay"
    if here.get(full) and base.get(short):
        return {**base, short: {**as_block(base[short]), "mode": "decoupled"}}
    if here.get(short) and _is_block(base.get(full)):
        return {**base, full: {key: x for key, x in base[full].items() if key != "mode"}}
    return base


def _merged(base: Mapping[str, Any], here: Mapping[str, Any], same: list[set[str]]) -> Any:
    merged = dict(base)
    for key, value in here.items():
        spellings = next((keys for keys in same if key in keys), {key})
        old = next((base[k] for k in sorted(spellings) if k in base), None)
        for other in spellings - here.keys():
            merged.pop(other, None)
        merged[key] = _merged_value(key, old, value)
    return merged


def _merged_value(key: str, old: Any, new: Any) -> Any:
    if key in _BLOCKS and _is_block(old) and new and not _is_block(new):
        if isinstance(new, Mapping) and "schedule" not in new:  # Keys of the value's schedule.
            return _merged(old, {"value": new}, [])
        if dropped := sorted(old.keys() - {"value"}):
            warnings.warn(
                f"extends: this {key} replaces the whole block, and so drops its "
                f"{' and '.join(dropped)}. To change only the value, write {{value: ...}}.",
                OptiframeWarning,
                stacklevel=2,
            )
    elif key in _BLOCKS and _is_block(new) and old and not _is_block(old):
        old = {"value": old}
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    kind = squash(str(old.get("schedule")))
    if "schedule" in new and squash(str(new["schedule"])) != kind:
        return new  # Another kind has other keys.
    return _merged(old, new, _schedule_spellings(kind) if "schedule" in old else [])


def _is_block(value: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() <= _BLOCK_KEYS


def _schedule_spellings(name: str) -> list[set[str]]:
    cls = next((x for kind, x in KINDS.items() if squash(kind) == name), KINDS["constant"])
    others = cls.aliases | cls.ratios | {k: x[0] for k, x in getattr(cls, "divisors", {}).items()}
    return [{key, *(k for k, x in others.items() if x == key)} for key in set(others.values())]
