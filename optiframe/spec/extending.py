"""`extends`: a spec that is written as its changes to a preset or a file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optiframe.base.fields import fields_of, invalid, squash, type_of, with_tuples_joined
from optiframe.errors import SpecError
from optiframe.rules.base import RULES, is_original, rule_named
from optiframe.schedules import KINDS
from optiframe.spec import files
from optiframe.spec.layers import LayerDecay
from optiframe.spec.precision import Precision
from optiframe.stages import STAGES, Stage
from optiframe.stages.base import as_block, bare_field, is_off
from optiframe.upgrade import specs

_SPELLINGS = [{"lr", "learning_rate"}, {"weight_decay", "decoupled_weight_decay"}]
"""Sets of keys for the same setting. Each key of a set overrides the others."""
_OTHER_KEYS = {
    *("lr", "learning_rate", "decoupled_weight_decay", "groups", "layer_decay", "parameters"),
    *("precision", "on_nonfinite", "count", "tensors", "max_skips"),
}


def _kind(key: str) -> type[Stage] | None:
    """The stage that a key sets, if it may be written as a dict."""
    if key in ("accumulate", "maximize"):
        return None
    return STAGES.get("weight_decay" if key == "decoupled_weight_decay" else key)


def extended(data: Any, source: str | os.PathLike[str] | None = None) -> Any:
    """`data` with all that it extends merged in. `source` is the file that it was read from."""
    return _extended(data, [Path(source).resolve()] if source and os.path.isfile(source) else [])


def resolved(source: str | os.PathLike[str]) -> Any:
    """The data of a file, a preset or a rule. A preset is refused if a part was replaced."""
    data = files.resolve(source)
    rule = rule_named(data["name"]) if files.is_name(source) else None
    if rule is None:
        return data
    replaced = [key for key in data if key in STAGES and not is_original(STAGES[key])]
    if is_original(rule) and not replaced:
        return data
    name, kind = (replaced[0], "stage") if is_original(rule) else (data["name"], "rule")
    if rule is rule_named(source):  # The program's rule comes before a preset of the same name.
        return {"name": source}
    raise SpecError(
        f"the preset {source} is for optiframe's {name}, which this program has replaced. "
        f"To run its settings on your {kind}, write {{extends: {source}, name: {rule.name}}}."
    )


def _extended(data: Any, trail: list[Path]) -> Any:
    if not isinstance(data, Mapping) or "extends" not in data:
        return specs.upgraded(data)
    data = with_tuples_joined(data)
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
        base = files.resolve(parent) if "name" in data else resolved(parent)
    except SpecError as error:
        raise SpecError(f"extends: {error}") from None
    if not isinstance(base, Mapping):
        raise SpecError(f"extends: {os.fspath(parent)} holds no spec.")
    base = _for_rule(data.get("name"), _decay_spelled_as(data, _extended(base, trail)))
    merged = _merged(base, data, _SPELLINGS)
    return merged | {key: None for key in data if data[key] is None and _means_off(key, merged)}


def _means_off(key: str, spec: Mapping[str, Any]) -> bool:
    """Whether null is a value of its own, as for adamw's decay, or a library's None."""
    rule = rule_named(spec.get("name"))
    kinds = (type_of(field.type) for field in fields_of(rule) if field.name == key) if rule else ()
    takes_null = any(getattr(kind, "includes_none", False) for kind in kinds)
    return bool(takes_null or _kind(key) or "dialect" in spec)


def _is_a_key(word: str) -> bool:
    """Whether any part of a spec has this key. Null must not hide a misspelt one."""
    parts = (*RULES.values(), *STAGES.values(), *KINDS.values(), LayerDecay, Precision)
    tables = ("__struct_fields__", "aliases", "ratios", "divisors")
    of_parts = any(word in getattr(part, table, ()) for part in parts for table in tables)
    return of_parts or word in STAGES or word in _OTHER_KEYS


def _for_rule(name: Any, base: Mapping[str, Any]) -> Mapping[str, Any]:
    """`base` without the options that the rule `name` lacks. A decay keeps a mode if it must."""
    old, new = rule_named(base.get("name")), rule_named(name)
    if old is None or new is None or "dialect" in base:
        return base
    lacking = {*old.__struct_fields__} - {*new.__struct_fields__}
    kept = {key: value for key, value in base.items() if key not in lacking}
    decay = kept.get("weight_decay")
    if decay and new.decay_mode is None and old.decay_mode in ("decoupled", "l2"):
        kept["weight_decay"] = {"mode": old.decay_mode, **as_block(decay)}
    return kept


def _decay_spelled_as(here: Mapping[str, Any], base: Mapping[str, Any]) -> Mapping[str, Any]:
    """`base`, with its decay ready to merge with `here` if the two spell its key differently."""
    short, full = "decoupled_weight_decay", "weight_decay"
    if here.get(full) and base.get(short):
        return {**base, short: {**as_block(base[short]), "mode": "decoupled"}}
    if here.get(short) and _is_block(full, base.get(full)):
        return {**base, full: {key: x for key, x in base[full].items() if key != "mode"}}
    return base


def _merged(base: Mapping[str, Any], here: Mapping[str, Any], same: list[set[str]]) -> Any:
    merged, here = dict(base), with_tuples_joined(here)  # A split tuple's end has a null too.
    if "exclude" in here:  # Only the inherited patterns were allowed to match nothing.
        merged.pop("optional", None)
    for key, value in here.items():
        spellings = next((keys for keys in same if key in keys), {key})
        old = next((base[k] for k in sorted(spellings) if k in base), None)
        for other in spellings - here.keys():
            merged.pop(other, None)
        if value is None and (old is not None or _is_a_key(key)):
            merged.pop(key, None)
        elif _kind(key):
            merged[key] = _merged_stage(key, old, value)
        else:
            merged[key] = _merged_value(old, value)
    return merged


def _merged_stage(key: str, old: Any, new: Any) -> Any:
    """Merge a stage's settings. A bare number or schedule, or `true`, keeps the other settings."""
    if is_off(old) or is_off(new) or _is_word(old, "false") or _is_word(new, "false"):
        return new
    if _is_block(key, old) and _is_word(new, "true"):
        return old
    if _is_block(key, old) and not _is_block(key, new):
        is_mixed = isinstance(new, Mapping) and "schedule" not in new and new.keys() & old.keys()
        new = new if is_mixed else _as_block(key, new)  # The reader names a misspelt key.
    elif _is_block(key, new) and not (_is_block(key, old) or _is_word(old, "true")):
        old = _as_block(key, old)
    if key == "subsample" and _is_block(key, old) and _is_block(key, new):
        return _merged(old, new, [{"fraction", "rows"}])
    return _merged_value(old, new)


def _merged_value(old: Any, new: Any) -> Any:
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    kind = squash(str(old.get("schedule")))
    if "schedule" in new and squash(str(new["schedule"])) != kind:
        return new  # A schedule of another kind has other keys.
    return _merged(old, new, _schedule_spellings(kind) if "schedule" in old else [])


def _is_word(value: Any, word: str) -> bool:
    return isinstance(value, bool | str) and str(value).strip().lower() == word


def _is_block(key: str, value: Any) -> bool:
    kind = _kind(key)
    return isinstance(value, Mapping) and value.keys() <= {
        *(kind.__struct_fields__ if kind else ())
    }


def _as_block(key: str, value: Any) -> Any:
    """The dict that a bare number or schedule stands for, if the stage has such a short form."""
    if key == "subsample" and type(value) is int and value > 1:
        return {"rows": value}
    field = (kind := _kind(key)) and bare_field(kind)
    return {field: value} if field else value


def _schedule_spellings(name: str) -> list[set[str]]:
    cls = next((x for kind, x in KINDS.items() if squash(kind) == name), KINDS["constant"])
    others = cls.aliases | cls.ratios | {k: x[0] for k, x in getattr(cls, "divisors", {}).items()}
    return [{key, *(k for k, x in others.items() if x == key)} for key in set(others.values())]
