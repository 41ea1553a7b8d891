"""Translating schedules: calling a library's row, taking a schedule apart, and comparing two.

A row is a function that has the keywords and defaults of one of a library's schedules, and returns
a spec's data for it.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from optiframe.base.fields import NonNegative, join, read, refuse_unknown, too_large
from optiframe.base.ops import NUMPY
from optiframe.errors import SpecError
from optiframe.schedules import Clock, Function, Schedule, Value, evaluate, read_value
from optiframe.schedules.base import LEVELS
from optiframe.schedules.blocks import reals, stand_in, with_reals
from optiframe.schedules.composite import Product, Sequence
from optiframe.schedules.curves import Constant, FromPeak, Linear, Piecewise, Spanning
from optiframe.spec import Spec

Data = dict[str, Any]


def call(
    function: Callable[..., Any],
    keywords: Mapping[str, Any],
    path: str,
    owner: str,
    spelling: Mapping[str, str] | None = None,
    **context: Any,
) -> Any:
    """Call a row with keywords that are checked against its annotations.

    The row's keyword-only parameters are not the library's: they come from `context` and `path`.
    `spelling` gives the keyword for each parameter that `owner` calls by another name.
    """
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
    by_keyword = {(spelling or {}).get(p.name, p.name): p for p in positional}
    refuse_unknown(keywords, by_keyword, path, owner)
    values = {p.name: {**context, "path": path}[p.name] for p in parameters if p not in positional}
    for key, p in by_keyword.items():
        where = join(path, key)
        if key in keywords:
            value = keywords[key]
            values[p.name] = value if p.annotation is Any else read(value, p.annotation, where)
        elif p.default is p.empty:
            raise SpecError(f"{where}: missing; {owner} has no default.")
    try:
        return function(**values)
    except OverflowError:
        raise too_large(path) from None


def curve(kind: str, **options: Any) -> Data:
    return {"schedule": kind, **options}


def shaped(rate: Any, shape: Callable[[float], Any], path: str) -> Any:
    """`rate`, a number or a schedule, times a curve. `shape(x)` is that curve scaled by `x`."""
    if isinstance(rate, (Mapping, Schedule)) or callable(rate):
        return curve("product", of=[rate, shape(1.0)])
    return shape(read(rate, NonNegative, path))


def times_curve(rate: Any, kind: str, /, **options: Any) -> Any:
    """`rate` times a curve of this kind whose peak is 1."""
    return shaped(rate, lambda peak: curve(kind, peak=peak, **options), "learning_rate")


def stepped(first: float, factors: Mapping[int, float]) -> Data:
    """A schedule that starts at `first`, and is multiplied by each factor from its count on."""
    values = itertools.accumulate(
        (factors[n] for n in sorted(factors)), float.__mul__, initial=first
    )
    return curve("piecewise", boundaries=sorted(factors), values=list(values))


def joined(parts: list[Any], boundaries: list[int]) -> Any:
    """A schedule that runs `parts` one after another, without those that last no time."""
    starts = [0, *boundaries]
    if len(parts) == len(starts):
        kept = [i for i, start in enumerate(starts) if starts[i + 1 : i + 2] != [start]]
        parts, boundaries = [parts[i] for i in kept], [starts[i] for i in kept[1:]]
        if not boundaries:
            return parts[0]
    return curve("sequence", of=parts, boundaries=boundaries)


def value_at(value: Value, n: int) -> float:
    return float(evaluate(NUMPY, value, lambda unit: Clock(n)))


def _counts(value: Any) -> Iterator[int]:
    """The counts that a schedule's settings mention."""
    if isinstance(value, Schedule):
        value = tuple(getattr(value, name) for name in value.__struct_fields__)
    if isinstance(value, tuple):
        yield from itertools.chain.from_iterable(map(_counts, value))
    elif type(value) is int:
        yield value


def same(a: Value, b: Value) -> bool:
    """Whether two settings agree: early on, around every count they mention, and far beyond."""
    if a == b:
        return True
    if len({x.unit if isinstance(x, Schedule) else "" for x in (a, b)} - {""}) > 1:
        return False
    if isinstance(a, Function) or isinstance(b, Function):
        return False
    marks = {0, *_counts(a), *_counts(b)}
    marks |= {x + y for x, y in itertools.combinations(sorted(marks)[-12:], 2)}
    probes = {*range(32), *(int(1.5**i) for i in range(50))}
    probes |= {
        max(n + d, 0) for mark in marks for n in (mark // 2, mark, 2 * mark) for d in (-1, 0, 1)
    }
    pairs = [(value_at(a, n), value_at(b, n)) for n in sorted(probes)]
    floor = 1e-13 * max(x for x, _ in pairs[:32])
    return all(math.isclose(x, y, rel_tol=1e-11, abs_tol=floor) for x, y in pairs)


def reads_as(reader: Callable[[], Any], wanted: Value) -> bool:
    try:
        return same(read_value(reader(), NonNegative, ""), wanted)
    except SpecError:
        return False


def scaled(value: Value, factor: float) -> Value:
    """`value` times a number, as a schedule of the same kind where there is one."""
    if not isinstance(value, Schedule) or factor in (0, 1):
        return value if factor == 1 else 0.0 if factor == 0 else value * factor  # type: ignore[operator]
    changes: Data = {k: x * factor for k in LEVELS if (x := getattr(value, k, None)) is not None}
    if isinstance(value, Piecewise):
        changes["values"] = tuple(level * factor for level in value.values)
    elif isinstance(value, Sequence):
        changes["of"] = tuple(scaled(part, factor) for part in value.of)
    elif not isinstance(value, FromPeak) or getattr(value, "mode", "") == "additive":
        return times(value, factor)
    return replace(value, **changes)


def times(a: Value, b: Value) -> Value:
    if not isinstance(a, Schedule) and not isinstance(b, Schedule):
        return a * b
    return Product(of=(a, b), unit=next(x.unit for x in (a, b) if isinstance(x, Schedule)))


def settled(block: Any) -> Any:
    """A rule or stage with plain numbers for the settings that no library's config can schedule."""
    if not block:
        return block
    plain = [x for x in reals(block) if x.field not in getattr(block, "value_ranges", ())]
    return with_reals(block, [(real, stand_in(real.of(block))) for real in plain])


def is_constant(value: Value) -> bool:
    return not isinstance(value, Function) and same(value, value_at(value, 0))


def decay_as(spec: Spec, mode: str | None) -> Value:
    """The value that gives the spec's decay in another mode, if there is one."""
    decay = spec.weight_decay
    if decay is None:
        return 0.0
    if (decay.mode, mode) == ("unscaled", "decoupled") and is_constant(spec.lr):
        return scaled(decay.value, 1 / (value_at(spec.lr, 0) or 1.0))
    if (decay.mode, mode) == ("decoupled", "unscaled"):
        if isinstance(decay.value, float):
            return scaled(spec.lr, decay.value)
        return scaled(decay.value, value_at(spec.lr, 0))
    return decay.value


def pieces(value: Value) -> list[tuple[int, Schedule]]:
    """Split a schedule into plain curves, each with its first count. A warm-up becomes a line."""
    if not isinstance(value, Schedule):
        return [(0, Constant(peak=value))]
    if value.warmup_steps:
        changes: Data = {"warmup_steps": 0, "warmup_start": 0.0, "offset": 0}
        if isinstance(value, Spanning):
            changes["steps"] = value.span
        if isinstance(value, Piecewise):
            changes["boundaries"] = tuple(n - value.warmup_steps for n in value.boundaries)
        length = max(value.warmup_steps - value.offset, 0)
        rest = [(length + start, part) for start, part in pieces(replace(value, **changes))]
        ramp = Linear(peak=value_at(value, 0), end=value_at(value, length), steps=length)
        return [(0, ramp), *rest] if length else rest
    if isinstance(value, Sequence):
        starts = [0, *value.boundaries]
        bounds = {key: x for key in ("min", "max") if (x := getattr(value, key)) is not None}
        return [
            (start + within, replace(piece, **bounds))
            for start, stop, part in zip(starts, [*starts[1:], math.inf], value.of, strict=True)
            for within, piece in pieces(part)
            if start + within < stop
        ]
    return [(0, value)]


def as_power(schedule: Schedule) -> tuple[float, int, bool] | None:
    """The rate, period and staircase flag of an exponential curve under either of its names."""
    match schedule.to_data():
        case {"schedule": "exponential", "rate": rate, "period": period, "staircase": whole}:
            return rate, period, whole
        case {"schedule": "step", "gamma": rate, "period": period}:
            return rate, period, True
    return None
