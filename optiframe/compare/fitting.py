"""Fits a spec's numbers to the steps that an optimizer really took."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.compare.following import Parting
from optiframe.compare.settings import Settings, spec_of
from optiframe.compare.trial import Bench
from optiframe.dialects import curves
from optiframe.errors import SpecError
from optiframe.rules import RULES
from optiframe.schedules import Schedule, nominal
from optiframe.schedules.blocks import bounds, real_settings
from optiframe.schedules.curves import Piecewise
from optiframe.spec import optional

_OF_CHAIN = ("weight_decay", "clip_norm", "clip_value", "adaptive_clip", "lookahead.step_size")
_NUDGE, _STRIDE, _ROUNDS, _EXACT = 1e-6, 3.0, 12, 1e-9
_LATE_ROUNDS, _LATE_NUDGE, _NOISE = 5, 1e-4, 1e-10
_LEFT = 0.05
"""A setting is the cause if its two values leave less than this share of the gap."""


class Knob(NamedTuple):
    """One number of the settings. It is fitted on a log scale, and a fraction by its log odds."""

    key: str
    item: int | None = None
    is_fraction: bool = False

    def read(self, settings: Settings) -> float:
        value = settings[self.key]
        return float(nominal(value if self.item is None else value[self.item]))

    def written(self, settings: Settings, number: float) -> Settings:
        old: Any = settings[self.key]
        if isinstance(old, Schedule):
            return settings | {self.key: curves.scaled(old, number / old.nominal)}
        if self.item is None:
            return settings | {self.key: number}
        return settings | {self.key: (*old[: self.item], number, *old[self.item + 1 :])}

    def turned(self, settings: Settings, amount: float) -> Settings:
        old = self.read(settings)
        new = old * math.exp(amount)
        return self.written(settings, new / (1 - old + new) if self.is_fraction else new)


def knobs(settings: Settings) -> Iterator[Knob]:
    for real in real_settings(RULES[settings["name"]], settings):
        value = settings[real.field] if real.item is None else settings[real.field][real.item]
        if isinstance(value, float) and value:
            is_fraction = 0 < value < 1 and 0 < (bounds(real.kind)[1] or 0) <= 1
            yield Knob(real.field, real.item, is_fraction)
    yield from (Knob(key) for key in ("lr", *_OF_CHAIN) if nominal(settings.get(key) or 0.0))


class Fit(NamedTuple):
    settings: Settings
    path: np.ndarray | None
    misses: np.ndarray
    """The error of each element's move in each step."""

    @property
    def error(self) -> float:
        return float(np.linalg.norm(self.misses))


class Fitter:
    """Fits settings to a path. With `free_rate` only the steps' directions count, so that an
    unknown schedule hides nothing."""

    def __init__(self, bench: Bench, target: np.ndarray, free_rate: bool = False) -> None:
        self.bench, self.target, self.free_rate = bench, target, free_rate
        moves = _moves(target)
        sizes = np.linalg.norm(bench.trial.view.norms(moves), axis=0)
        self._weights = 1 / bench.trial.spread(np.where(sizes > 0, sizes, sizes.max() or 1.0))
        self._moves = moves * self._weights
        self.best: Fit | None = None
        """The best of all fits that were tried."""

    def tried(self, settings: Settings) -> Fit:
        if (path := self.bench.path(settings)) is None:
            return Fit(settings, None, np.full(1, np.inf))
        moves = _moves(path) * self._weights
        if self.free_rate:
            moves = moves * self._stretches(moves)[:, None]
        fit = Fit(settings, path, (moves - self._moves).ravel())
        self.best = min(self.best or fit, fit, key=lambda x: x.error)
        return fit

    def _stretches(self, moves: np.ndarray) -> np.ndarray:
        """For each step, the factor that brings it nearest to the target's."""
        squares = np.square(moves).sum(1)
        return np.maximum((moves * self._moves).sum(1), 0) / np.where(squares, squares, 1.0)

    def with_measured_rate(self, fit: Fit, rounds: int = _ROUNDS) -> Fit:
        """The fit with a rate for each update, measured again until the steps stop changing."""
        every = fit.settings["accumulate"]
        for _ in range(rounds):
            if fit.path is None:
                break
            stretches = self._stretches(_moves(fit.path) * self._weights)[every - 1 :: every]
            if np.allclose(stretches[stretches > 0], 1, rtol=_EXACT, atol=0):
                break
            rates = [curves.value_at(fit.settings["lr"], n) * x for n, x in enumerate(stretches)]
            rate = Piecewise(
                boundaries=tuple(range(1, len(rates))), values=tuple(map(float, rates))
            )
            fit = self.tried(fit.settings | {"lr": rate})
        return fit

    def slopes(self, fit: Fit, only: Sequence[Knob] | None = None) -> tuple[list[Knob], np.ndarray]:
        """The knobs that change anything, and the Jacobian, which has a column for each."""
        columns = {}
        for knob in knobs(fit.settings) if only is None else only:
            if not (self.free_rate and knob.key == "lr"):
                nudged = self.tried(knob.turned(fit.settings, _NUDGE))
                if nudged.path is not None and np.any(nudged.misses != fit.misses):
                    columns[knob] = (nudged.misses - fit.misses) / _NUDGE
        return list(columns), np.reshape([*columns.values()], (-1, fit.misses.size)).T

    def refined(self, fit: Fit, only: Sequence[Knob] | None = None) -> Fit:
        """Improves the fit by Gauss-Newton steps, which are shortened until they help."""
        for _ in range(_ROUNDS):
            if fit.path is None or fit.error < _EXACT:
                break
            turning, slopes = self.slopes(fit, only)
            solution = np.linalg.lstsq(slopes, -fit.misses, rcond=1e-7)[0]
            amounts = np.clip(solution, -_STRIDE, _STRIDE)
            before = fit
            for length in (1, 1 / 3, 1 / 9):
                settings = before.settings
                for knob, amount in zip(turning, amounts, strict=True):
                    settings = knob.turned(settings, length * amount)
                if (fit := self.tried(settings)).error < before.error:
                    break
            if not fit.error < 0.97 * before.error:
                return min(fit, before, key=lambda x: x.error)
        return fit


def _moves(path: np.ndarray) -> np.ndarray:
    return np.diff(path, axis=0, prepend=0.0)


class LateCause(NamedTuple):
    knob: Knob
    a: float
    b: float


def late_cause(parting: Parting, shared: Settings, bench: Bench) -> LateCause | None:
    """The setting that parts two sides late in a run, if one of them cannot be read.

    Both have run under the settings `shared` until then, so one state stands for both. From that
    state, each number is fitted to the step that each side really made.
    """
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
        """The knob's value on one side, by Gauss-Newton steps, and the error that is left."""
        value = knob.read(settings)
        nudge = _LATE_NUDGE * (min(value, 1 - value) if knob.is_fraction else value or 1.0)
        for _ in range(_LATE_ROUNDS):
            here = move(knob.written(settings, value), side)
            slope = (move(knob.written(settings, value + nudge), side) - here) / nudge
            value = max(value + float(slope @ (moves[side] - here) / (slope @ slope or 1.0)), 0.0)
        miss = np.linalg.norm(move(knob.written(settings, value), side) - moves[side])
        return value, float(miss)

    now = at_step(shared, count)
    allowed, rate = _LEFT * np.linalg.norm(moves[0] - moves[1]), Knob("lr")
    # The first steps may not have told the rate of this one.
    at_the_rate = rate.written(now, fitted(rate, now, 0)[0])
    for settings in (now, at_the_rate):
        for knob in dict.fromkeys([rate, *knobs(shared)]):
            with contextlib.suppress(SpecError):
                (a, a_miss), (b, b_miss) = (fitted(knob, settings, side) for side in (0, 1))
                if max(a_miss, b_miss) <= allowed:
                    return LateCause(knob, *(x if x > _NOISE * max(a, b) else 0.0 for x in (a, b)))
    return None


def at_step(settings: Settings, step: int) -> Settings:
    """The settings with each schedule replaced by its value in a step, counted from 0."""
    return {key: _at(x, step // settings["accumulate"]) for key, x in settings.items()}


def _at(value: object, count: int) -> object:
    if isinstance(value, Schedule):
        return curves.value_at(value, count)
    return tuple(_at(x, count) for x in value) if isinstance(value, tuple) else value
