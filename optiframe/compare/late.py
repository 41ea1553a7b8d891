"""Finds the setting that parts two sides late in a run, where one of them cannot be read.

They have agreed until then, so one state stands for both. From that state, each number of the spec
is fitted to the step that each side really made.
"""

import contextlib
import itertools
from typing import NamedTuple

import numpy as np

from optiframe.compare.bench import Bench
from optiframe.compare.fitting import Knob, knobs
from optiframe.compare.following import Parting
from optiframe.compare.settings import Settings, spec_of
from optiframe.dialects import curves
from optiframe.errors import SpecError
from optiframe.schedules import Schedule
from optiframe.spec import optional

_ROUNDS, _NUDGE, _NOISE = 5, 1e-4, 1e-10
_LEFT = 0.05
"""A setting is the cause if its two values leave less than this share of the gap."""


class Cause(NamedTuple):
    knob: Knob
    a: float
    b: float


def cause(parting: Parting, shared: Settings, bench: Bench) -> Cause | None:
    """`shared` are the settings under which both sides have run."""
    trial = parting.trial
    view, past = trial.view, trial.simulation(spec_of(shared))
    for _ in itertools.islice(trial.follow([(past.running(), view)]), parting.crossing):
        if bench.is_out_of_time:
            return None
    gradient = next(itertools.islice(trial.gradients(), parting.crossing, None))
    count = trial.counts[parting.crossing]
    skipped = count - trial.counts[parting.crossing - 1] - 1
    before, moves = parting.weights[0] + trial.start, np.diff(parting.weights, axis=0)[0]

    def move(settings: Settings, side: int) -> np.ndarray:
        spec = optional.everywhere(spec_of(settings))
        running = past.going_on(spec, view.split(before[side])).running()
        running.skip(skipped)
        running.step(view.split(gradient))
        return np.where(trial.spread(view.trained), view.join(running.weights()) - before[side], 0)

    def fitted(knob: Knob, settings: Settings, side: int) -> tuple[float, float]:
        """Its value on a side, by Gauss-Newton steps, and by how much the move is then missed."""
        value = knob.read(settings)
        nudge = _NUDGE * (min(value, 1 - value) if knob.is_fraction else value or 1.0)
        for _ in range(_ROUNDS):
            here = move(knob.written(settings, value), side)
            slope = (move(knob.written(settings, value + nudge), side) - here) / nudge
            value = max(value + float(slope @ (moves[side] - here) / (slope @ slope or 1.0)), 0.0)
        miss = np.linalg.norm(move(knob.written(settings, value), side) - moves[side])
        return value, float(miss)

    now = at(shared, count)
    allowed, rate = _LEFT * np.linalg.norm(moves[0] - moves[1]), Knob("lr")
    # The first steps may not have told the rate of this one.
    at_the_rate = rate.written(now, fitted(rate, now, 0)[0])
    for settings in (now, at_the_rate):
        for knob in dict.fromkeys([rate, *knobs(shared)]):
            with contextlib.suppress(SpecError):
                (a, a_miss), (b, b_miss) = (fitted(knob, settings, side) for side in (0, 1))
                if max(a_miss, b_miss) <= allowed:
                    return Cause(knob, *(x if x > _NOISE * max(a, b) else 0.0 for x in (a, b)))
    return None


def at(settings: Settings, step: int) -> Settings:
    """With each schedule's value in that step, which is counted from 0."""
    return {key: _at(x, step // settings["accumulate"]) for key, x in settings.items()}


def _at(value: object, count: int) -> object:
    if isinstance(value, Schedule):
        return curves.value_at(value, count)
    return tuple(_at(x, count) for x in value) if isinstance(value, tuple) else value
