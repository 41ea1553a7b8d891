"""Measures the schedule of a side that cannot be read, by skipping to the counts that tell it."""

import bisect
import dataclasses
from typing import NamedTuple

import numpy as np

from optiframe.compare.bench import Bench, OutOfTimeError
from optiframe.compare.horizon import first_where
from optiframe.compare.recognising import recognised
from optiframe.compare.settings import Settings, spec_of
from optiframe.compare.trial import CannotSkipError, Runner
from optiframe.schedules import Function, Value, nominal

SECONDS = 15
"""The measuring ends after so much processor time."""
_FIRST_STEPS = 10
"""A backend finds an optimizer's counts by watching so many steps."""
_NOISE = 1e-12
"""Two measured rates that are closer, as a share of the peak, are one."""


class Probed(NamedTuple):
    rate: Value
    until: int
    """It holds before this count, at which the side's rate may turn negative."""


def probed(runner: Runner, settings: Settings, bench: Bench, until: int) -> Probed | None:
    """The side's rate before the count `until`, if its other `settings` are known and it is plain.

    A twin at a constant rate makes each step from the same weights, so the ratio of the two moves
    is the ratio of the rates. That fails for some rules, so the result must be checked.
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
    """One of the sorted `levels` if it is that near; else it becomes one."""
    at = bisect.bisect(levels, value)
    for level in levels[max(at - 1, 0) : at + 1]:
        if abs(level - value) <= _NOISE * peak:
            return level
    levels.insert(at, value)
    return value
