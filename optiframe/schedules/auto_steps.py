"""`steps: auto` in a schedule's plain data, and the number that takes its place."""

import math
from collections.abc import Mapping
from typing import Any

AUTO = "auto"
LONG = 2**40
"""The length that stands in until the run's is known. Any warm-up fits into it."""
_KEYS = ("steps", "total_steps")
_RATIOS = {"warmup_ratio": "warmup_steps", "decay_ratio": "decay_steps"}


def _parts(data: Any) -> list[Any]:
    parts = data.get("of") if isinstance(data, Mapping) else None
    return list(parts) if isinstance(parts, (list, tuple)) else []


def _key(data: Any) -> str | None:
    """The key under which this schedule itself says `auto`."""
    return next((x for x in _KEYS if isinstance(data, Mapping) and data.get(x) == AUTO), None)


def is_in(data: Any) -> bool:
    return bool(_key(data)) or any(map(is_in, _parts(data)))


def endless(data: Any) -> Any:
    """The data as a person wrote it, with `LONG` for each `auto`."""
    if not is_in(data):
        return data
    if key := _key(data):
        return {**data, key: LONG}
    return {**data, "of": [*map(endless, _parts(data))]}


def template(spelled: Any, given: Any) -> Any:
    """`spelled`, the full data of `endless(given)`, with `auto` and its shares put back."""
    if not is_in(given):
        return spelled
    if not _key(given):
        return spelled | {"of": [*map(template, _parts(spelled), _parts(given))]}
    shares = {ratio: float(given[ratio]) for ratio in _RATIOS if ratio in given}
    derived = [_RATIOS[ratio] for ratio in shares]
    return {key: x for key, x in spelled.items() if key not in derived} | shares | {"steps": AUTO}


def filled(data: Any, length: int) -> Any:
    """A `template` for a run of this length. A part of a sequence lasts until the next begins."""
    if not is_in(data):
        return data
    warmup = data.get("warmup_steps") or math.ceil(length * data.get("warmup_ratio", 0))
    if _key(data):  # A short run ends inside its warm-up.
        return data | {"steps": max(length, warmup + 1)}
    lengths = [length - warmup] * len(data["of"])
    if "boundaries" in data:
        starts, ends = [0, *data["boundaries"]], [*data["boundaries"], length - warmup]
        lengths = [end - start for start, end in zip(starts, ends, strict=True)]
    return data | {"of": [*map(filled, data["of"], lengths)]}
