"""A difference in words, and the change that closes it in the library's own terms."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import asdict

from optiframe import backend
from optiframe.comparing.pair import Label
from optiframe.comparing.settings import (
    SLIGHT,
    Settings,
    brief,
    changed,
    differing,
    flat,
    nested,
    plain,
    spec_of,
)
from optiframe.comparing.sides import Side
from optiframe.dialects import curves, differences, outgoing, recipes, registry
from optiframe.dialects.table import Dialect
from optiframe.errors import SpecError
from optiframe.rules import RULES
from optiframe.schedules import Schedule, Value
from optiframe.schedules.curves import Piecewise
from optiframe.spec import Spec, chain_keys

_LISTED = 8
"""A piecewise rate with more values is a measured curve, and no use as code."""


class Party(NamedTuple):
    settings: Settings
    label: Label


class Words(NamedTuple):
    a: Any
    b: Any
    difference: str
    fix: str
    is_closable: bool = True
    """Whether b's library has the option."""


def about(key: str, a: Party, b: Party, steps: int) -> Words:
    ours, theirs = a.settings[key], b.settings[key]
    difference = f"{_shown(key, a.settings)} in a, {_shown(key, b.settings)} in b"
    fix = _change(key, b, a)
    if key == "lr" and any(isinstance(x, Schedule) for x in (ours, theirs)):
        difference, simple = _of_rates(ours, theirs, steps // a.settings["accumulate"] or 1)
        is_measured = isinstance(ours, Piecewise) and len(ours.values) > _LISTED
        fix = (
            simple
            or (None if is_measured else fix)
            or "take over a's schedule, as a function of the count"
        )
    if fix:
        return Words(plain(ours), plain(theirs), difference, f"in b, {fix}")
    fix = f"{registry.DIALECTS[str(b.label.library)].title} has no option for this"
    if other := _change(key, a, b):
        fix += f"; in a, {other}"
    return Words(plain(ours), plain(theirs), difference, fix, is_closable=False)


def _shown(key: str, settings: Settings) -> str:
    value = settings[key]
    if value is None or value == ():
        return "none"
    text = _text(plain(nested(settings)[key] if value is True and "." not in key else value))
    if key == "weight_decay" and (exclude := settings["weight_decay.exclude"]):
        return f"{text} ({settings['weight_decay.mode']}, sparing {', '.join(exclude)})"
    if key == "weight_decay":
        return f"{text} ({settings['weight_decay.mode']})"
    if key == "clip_norm" and settings["clip_norm.per_tensor"]:
        return f"{text} (per tensor)"
    meaning = differences.MEANINGS.get((key, value)) if isinstance(value, (str, bool)) else None
    return f"{text} ({meaning})" if meaning else text


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_text(x)}" for key, x in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _of_rates(a: Value, b: Value, updates: int) -> tuple[str, str | None]:
    """How two schedules differ, and the fix if it is a simple one."""
    ours, theirs = ([curves.value_at(x, n) for n in range(updates)] for x in (a, b))
    small = 1e-5 * max(*ours, *theirs)

    def alike(x: list[float], y: list[float]) -> bool:
        return len(x) > 1 and all(abs(p - q) <= small for p, q in zip(x, y, strict=True))

    factor = sum(ours) / (sum(theirs) or math.inf)
    if alike(theirs[:-1], ours[1:]):
        return (
            "b's schedule is one step ahead of a's",
            "read the schedule one step earlier, at n - 1",
        )
    if alike(theirs[1:], ours[:-1]):
        return "b's schedule is one step behind a's", "read the schedule one step later, at n + 1"
    if factor and alike([factor * x for x in theirs], ours):
        return f"b's rate is {1 / factor:.4g} times a's", f"multiply the rate by {factor:.4g}"
    first = next((n for n in range(updates) if abs(ours[n] - theirs[n]) > 2 * small), 0)
    counts = sorted({first, (first + updates) // 2, updates - 1})
    pairs = (f"{ours[n]:.6g} and {theirs[n]:.6g} in update {n + 1}" for n in counts)
    return f"a's and b's rates are {', '.join(pairs)}", None


def _change(key: str, party: Party, other: Party) -> str | None:
    """What gives one side the other's setting; None if its library cannot."""
    if party.label.library is None:
        return _in_a_spec(key, party, other)
    dialect, wanted = registry.DIALECTS[party.label.library], _spec_with(key, party, other)
    if recipe := recipes.of(dialect.name, key, wanted):
        return recipe
    try:
        old, new = (
            outgoing.translate(_named(x), dialect) for x in (spec_of(party.settings), wanted)
        )
    except SpecError:
        return None
    lacked, lacks = ({reason.partition(":")[0] for reason in x.lacks} for x in (old, new))
    if key in lacks or lacks - lacked:
        return None
    before, after = (dialect.flatten(dict(x.config)) for x in (old, new))
    keywords = {k: x for k, x in after.items() if before.get(k) != x}
    is_another = keywords.pop("name", None) is not None
    if not is_another:
        keywords |= {k: _off(dialect, after["name"], k) for k in before.keys() - after.keys()}
    known = {dialect.rate_key, *dialect.entries[after["name"]].keys}
    if any(k in chain_keys() and k not in known for k in keywords):  # It stands for a wrapper.
        return f"make its {key} {_shown(key, other.settings)}"
    code = ", ".join(f"{k}={_call(x)}" for k, x in keywords.items())
    if is_another:
        return f"use {after['name']} with {code}" if code else f"use {after['name']}"
    return f"pass {code}" if code else None


def _in_a_spec(key: str, party: Party, other: Party) -> str:
    """With what must be written together with the key."""
    if key == "name" or len(differing(party.settings, other.settings)[key]) == 1:
        value = other.settings[key]
    else:
        value = brief(other.settings).get(key, other.settings[key])
    return f"set {key} to {'null' if value is None else _text(plain(value))}"


def _spec_with(key: str, party: Party, other: Party) -> Spec:
    try:
        return spec_of(changed(party.settings, differing(party.settings, other.settings)[key]))
    except SpecError:  # It goes only together with another of the changes.
        return spec_of(other.settings)


def _named(spec: Spec) -> Spec:
    """Libraries call Adam with decoupled decay AdamW."""
    if spec.name == "adam" and spec.weight_decay and spec.weight_decay.mode == "decoupled":
        return outgoing.changed(spec, rule=RULES["adamw"](**asdict(spec.rule)))
    return spec


def _off(dialect: Dialect, name: str, keyword: str) -> Any:
    """A config leaves a keyword out where its default is nothing."""
    return getattr(dialect.entries[name].keys.get(keyword), "default", None)


def _call(value: Any) -> str:
    """As Python code."""
    if isinstance(value, Mapping) and (name := value.get("class_name") or value.get("name")):
        keywords = value.get("config") or {k: x for k, x in value.items() if k != "name"}
        return f"{name}({', '.join(f'{k}={_call(x)}' for k, x in keywords.items())})"
    if isinstance(value, list):
        return f"({', '.join(map(_call, value))}{',' * (len(value) == 1)})"
    return repr(float(f"{value:.12g}") if isinstance(value, float) else value)


def replacement(wanted: Settings, side: Side, label: Label) -> str:
    """The line that gives b's framework a's arithmetic."""
    data = brief({**wanted, **{key: x for key, x in flat(Spec("sgd")).items() if key in SLIGHT}})
    backends = (x for x in backend.registry.every() if label.library in x.libraries)
    found = side.framework or next(backends, None)
    return (found.call if found else "optiframe.Spec({})").format(data)
