"""Writes a side's rate as data, from a Python function or from the side's own steps."""

import bisect
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from optiframe.compare.horizon import first_where
from optiframe.compare.settings import Settings, spec_of
from optiframe.compare.trial import Bench, CannotSkipError, OutOfTimeError, Runner
from optiframe.dialects.curves import value_at
from optiframe.schedules import Function, Schedule, Value, nominal
from optiframe.schedules.composite import Sequence
from optiframe.schedules.curves import (
    Cosine,
    Exponential,
    InverseSqrt,
    Linear,
    Piecewise,
    Polynomial,
    Step,
)

_MOST_PARTS = 8
_CLOSE = 1e-10
Curve = Callable[[int], float]
SECONDS = 15
"""`probed` gives up after this many seconds of processor time."""
_FIRST_STEPS = 10
"""A backend finds an optimizer's counts by watching this many steps."""
_NOISE = 1e-12
"""Two measured rates are taken as equal if they differ by less than this share of the peak."""


def recognised(value: Value, until: int) -> Value | None:
    """A few plain curves in a row that equal `value` before the count `until`, or None."""
    curve = functools.cache(functools.partial(value_at, value))
    parts: list[Value] = []
    starts: list[int] = []
    reach = 0
    while reach < until:
        if len(parts) == _MOST_PARTS:
            return None
        # The last count of one part is often the first of the next.
        options = [x for x in (reach, reach - 1) if x > max(starts, default=-1)]
        fits = [
            (_reach(curve, x, part, until), rank, x, part)
            for x in options
            for rank, part in enumerate(_candidates(curve, x, until))
        ]
        # Of those that reach furthest, the simplest is taken, and then the one that starts first.
        reach, _, start, part = min(fits, key=lambda fit: (-fit[0], fit[1], fit[2]))
        parts.append(part)
        starts.append(start)
    if len(parts) == 1:
        return parts[0]
    if len(levels := tuple(x for x in parts if isinstance(x, float))) == len(parts):
        return Piecewise(boundaries=tuple(starts[1:]), values=levels)
    return Sequence(of=tuple(parts), boundaries=tuple(starts[1:]))


def _reach(curve: Curve, start: int, part: Value, until: int) -> int:
    """The first count at which a part that begins at `start` leaves the curve."""
    small = _CLOSE * max(value_at(part, 0), 0.0)

    def leaves(n: int) -> bool:
        return not math.isclose(curve(n), value_at(part, n - start), rel_tol=_CLOSE, abs_tol=small)

    return first_where(leaves, start, until)


def _candidates(curve: Curve, start: int, until: int) -> Iterator[Value]:
    """The curves that may describe the values from `start` on, the simplest first."""
    first = curve(start)
    yield _tidy(first)
    held = first_where(lambda n: curve(n) != first, start, until) - start
    if start + held == until:
        return
    second = curve(start + held)
    peak, ratio = _tidy(first), second / first if first else 0.0
    endless: list[Schedule] = []
    if held == 1:
        yield from _bends(curve, start, until)
        if ratio:
            endless.append(Exponential(peak=peak, rate=_tidy(ratio, digits=15)))
        if 0 < ratio < 1 and (timescale := round(1 / (ratio**-2 - 1))):
            endless.append(InverseSqrt(peak=peak, timescale=timescale))
    elif _goes_on_in_stairs(curve, start, held, until):
        if ratio:
            endless.append(Step(peak=peak, gamma=_tidy(ratio), period=held))
        endless.append(Step(peak=peak, gamma=_tidy(second - first), period=held, mode="additive"))
    yield from endless
    yield from (replace(x, min=_tidy(curve(until - 1), first)) for x in endless)


def _goes_on_in_stairs(curve: Curve, start: int, length: int, until: int) -> bool:
    """Whether the curve goes on in stairs of this length. One stair is better written as levels."""
    edges = range(start + length, until, length)[:_MOST_PARTS]
    return len(edges) > 1 and all(curve(n - length) == curve(n - 1) != curve(n) for n in edges)


def _bends(curve: Curve, start: int, until: int) -> Iterator[Schedule]:
    """Curves from `start` to the count at which the values stop rising, or stop falling."""
    first, slope = curve(start), curve(start + 1) - curve(start)
    turn = first_where(lambda n: (curve(n + 1) - curve(n)) * slope <= 0, start, until - 1)
    small = 1e-6 * abs(slope)
    kink = first_where(lambda n: abs(curve(n + 1) - curve(n) - slope) > small, start, until - 1)
    for stop in dict.fromkeys((turn, kink)):
        steps, end = stop - start, curve(stop)
        ends = {"peak": _tidy(first), "end": _tidy(end, first), "steps": steps}
        if steps > 1:
            yield from (Linear(**ends), Cosine(**ends), Cosine(**ends, hold=False))  # type: ignore[arg-type]
            with contextlib.suppress(ValueError, ZeroDivisionError):
                left = (curve(start + steps // 2) - end) / (first - end)
                if (power := math.log(left, 1 - steps // 2 / steps)) > 0:
                    yield Polynomial(**ends, power=_tidy(power, digits=9))  # type: ignore[arg-type]


def _tidy(number: float, beside: float = 0.0, digits: int = 12) -> float:
    """Rounds off the noise of arithmetic, including that of a larger number `beside` it."""
    return 0.0 if abs(number) < 1e-13 * beside else float(f"{number:.{digits}g}")


class Probed(NamedTuple):
    rate: Value
    until: int
    """The rate holds before this count, at which the side's rate may turn negative."""


def probed(runner: Runner, settings: Settings, bench: Bench, until: int) -> Probed | None:
    """Measures a side's rate before the count `until`, given its other `settings`.

    A twin at a constant rate makes each step from the same weights, so the ratio of the two moves
    is the ratio of the rates. That fails for some rules, so the caller must check the result.
    """
    if settings["accumulate"] > 1:
        return None
    trial, peak = bench.trial, float(nominal(settings["lr"]))
    view, gradient = trial.view, next(trial.gradients())
    simulation = trial.simulation(spec_of(settings | {"lr": peak}))
    twin, done, levels = simulation.running(), 0, [0.0]
    with dataclasses.replace(trial, counts=range(until)).started([runner]) as [(running, own)]:

        def measured(count: int) -> float:
            nonlocal done
            if bench.is_out_of_time:
                raise OutOfTimeError
            if count != done and (running.skips_slowly or not running.skip(count - done)):
                raise CannotSkipError
            twin.skip(count - done)
            before, done = own.join(running.weights()), count + 1
            simulation.replace_weights(view.split(before))
            running.step(own.split(gradient))
            twin.step(view.split(gradient))
            theirs, ours = (
                (x - before)[trial.spread(view.trained)]
                for x in (own.join(running.weights()), view.join(twin.weights()))
            )
            with np.errstate(all="ignore"):
                return _snapped(float(peak * (theirs @ ours) / (ours @ ours)), levels, peak)

        def curve(count: int) -> float:
            return first[count] if count < len(first) else measured(count)

        try:
            first = [*map(measured, range(min(_FIRST_STEPS, until)))]
            until = first_where(lambda n: curve(n) < 0, 0, until)
            rate = recognised(Function(function=curve, path="lr"), until) if until else None
        except (ArithmeticError, CannotSkipError, OutOfTimeError, ValueError):
            return None
    return None if rate is None else Probed(rate, until)


def _snapped(value: float, levels: list[float], peak: float) -> float:
    """The one of the sorted `levels` that `value` equals but for noise. Else `value` joins them."""
    at = bisect.bisect(levels, value)
    for level in levels[max(at - 1, 0) : at + 1]:
        if abs(level - value) <= _NOISE * peak:
            return level
    levels.insert(at, value)
    return value
