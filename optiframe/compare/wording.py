"""A difference between two settings in words."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from optiframe.compare.settings import Settings, nested, plain
from optiframe.dialects import curves, differences
from optiframe.schedules import Schedule, Value


class Words(NamedTuple):
    difference: str
    remedy: str | None = None
    """What makes b's schedule a's, if a shift or a factor does."""
    is_shift: bool = False


def about(key: str, a: Settings, b: Settings, updates: Sequence[int]) -> Words:
    """`updates` are the counts at which the two were run."""
    units = {x[key].unit for x in (a, b) if isinstance(x.get(key), Schedule)}
    if key == "lr" and len(units) == 1:
        return _of_rates(a[key], b[key], updates)
    return Words(f"{shown(key, a)} in a, {shown(key, b)} in b")


def shown(key: str, settings: Settings) -> str:
    value = settings[key]
    if value is None or value == ():
        return "none"
    text = as_yaml(plain(nested(settings)[key] if value is True and "." not in key else value), 6)
    if key == "weight_decay" and (exclude := settings["weight_decay.exclude"]):
        return f"{text} ({settings['weight_decay.mode']}, sparing {', '.join(exclude)})"
    if key == "weight_decay":
        return f"{text} ({settings['weight_decay.mode']})"
    if key == "clip_norm" and settings["clip_norm.per_tensor"]:
        return f"{text} (per tensor)"
    meaning = differences.MEANINGS.get((key, value)) if isinstance(value, (str, bool)) else None
    return f"{text} ({meaning})" if meaning else text


def as_yaml(value: Any, digits: int = 12) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {as_yaml(x, digits)}" for key, x in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(as_yaml(x, digits) for x in value)}]"
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z_][\w./]*", value)
    return value if is_word else json.dumps(value)


def _of_rates(a: Value, b: Value, updates: Sequence[int]) -> Words:
    ours, theirs = ({n: curves.value_at(x, n) for n in updates} for x in (a, b))
    small = 1e-5 * max(*ours.values(), *theirs.values())
    followed = [n for n in updates if n + 1 in ours]
    both_move = all(max(x.values()) - min(x.values()) > small for x in (ours, theirs))

    def is_ahead(first: dict[int, float], second: dict[int, float]) -> bool:
        gaps = [abs(first[n] - second[n + 1]) for n in followed]
        return both_move and len(gaps) > 1 and max(gaps) <= small

    def are_apart(n: int) -> bool:
        return not math.isclose(ours[n], theirs[n], rel_tol=1e-7)

    apart = [*filter(are_apart, updates)] or [updates[-1]]
    factor = sum(ours.values()) / (sum(theirs.values()) or math.inf)
    if max(abs(ours[n] - theirs[n]) for n in updates) > small:
        if is_ahead(theirs, ours):
            remedy = "read the schedule one step earlier, at n - 1"
            return Words("b's schedule is one step ahead of a's", remedy, is_shift=True)
        if is_ahead(ours, theirs):
            remedy = "read the schedule one step later, at n + 1"
            return Words("b's schedule is one step behind a's", remedy, is_shift=True)
        if (
            factor
            and abs(factor - 1) > 1e-3
            and len(ours) > 1
            and all(abs(factor * theirs[n] - ours[n]) <= small for n in ours)
        ):
            return Words(
                f"b's rate is {1 / factor:.4g} times a's", f"multiply the rate by {factor:.7g}"
            )
    counts = sorted({apart[0], apart[len(apart) // 2], apart[-1]})
    unit = next(x.unit for x in (a, b) if isinstance(x, Schedule)).removesuffix("s")
    firsts: dict[str, int] = {}
    for n in counts:
        firsts.setdefault(" and ".join(apart_numbers(ours[n], theirs[n])), n)
    listed = (f"{rates} in {unit} {n + 1}" for rates, n in firsts.items())
    return Words(f"a's and b's rates are {', '.join(listed)}")


def apart_numbers(a: float, b: float) -> tuple[str, str]:
    """With enough digits to tell them apart."""
    digits = next((n for n in range(6, 12) if f"{a:.{n}g}" != f"{b:.{n}g}"), 12)
    return f"{a:.{digits}g}", f"{b:.{digits}g}"
