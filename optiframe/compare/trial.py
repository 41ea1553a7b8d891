"""Runs optimizers on fixed weights and gradients, and measures the gap between two runs."""

import contextlib
import dataclasses
import functools
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from optiframe.backend.comparing import Running, StandIns
from optiframe.compare.settings import Settings, spec_of
from optiframe.compare.sides import Side, Simulation
from optiframe.compare.views import View, relative
from optiframe.errors import NonFiniteError, SpecError
from optiframe.spec import Spec, optional

_SMALLEST = 1e-6
"""A gradient's elements go down to this share of its largest, so that epsilons matter."""
_NORMS = (10.0, 0.1)
"""The gradients' norms span this range at any model size, so that clipping matters."""
_TURN = 100
"""The gradients' mean changes its sign after this many steps, or a long run would overflow."""
_ROUNDINGS = 30
"""A gap counts as none up to this many roundings of the weights."""
USUAL_STEPS = 50
"""The length of a short trial. In a longer one, roundings add up as a random walk does."""
LEAST_MOVE = 0.1
"""A move counts as at least this share of the largest so far. A schedule that is computed in
float32 is off by a share of its peak, however small the rate has become."""
_EXACT, _GROWTH = 1e-10, 8


class Runner(NamedTuple):
    """A side, with the names and the layout in which it sees the weights."""

    side: Side
    view: View


def simulated(spec: Spec, view: View) -> Runner:
    """A runner for a spec that we made up, whose patterns need not match anything."""
    return Runner(Side(optional.everywhere(spec)), view.all_named())


class CannotSkipError(Exception):
    """A side keeps a count that cannot be moved, so it must make each step."""


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    view: View
    """The view in whose order the flat vector is."""
    counts: Sequence[int]
    """The steps that are made, in order and counted from 0. The sides skip the others."""
    scale: float = 1.0
    """A factor on all gradients."""
    paces: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """For each unit of a schedule, such as epochs, how many pass in one step."""
    of_average: bool = False
    """Whether to follow a side's average in place of its weights, if it keeps one."""
    is_steady: bool = False
    """Whether every step has the gradient of the first."""

    @functools.cached_property
    def start(self) -> np.ndarray:
        """Random first weights. The model's own have biases of 0, which would hide a decay."""
        random, is_trained = np.random.default_rng(0), self.spread(self.view.trained)
        start = np.empty(is_trained.size)
        for where in (is_trained, ~is_trained):
            start[where] = random.normal(size=where.sum())
        return start

    def with_few_tensors(self) -> "Trial | None":
        """The trial on only each role's first and last tensor, if that halves their number."""
        by_role: dict[str, list[str]] = {}
        for info in itertools.compress(self.view.infos, self.view.trained):
            by_role.setdefault(info.role, []).append(info.name)
        kept = {name for names in by_role.values() for name in (names[0], names[-1])}
        if self.view.trained.sum() < 2 * len(kept):
            return None
        others = {info.name for info in self.view.infos} - kept
        return dataclasses.replace(self, view=dataclasses.replace(self.view, untrained=others))

    def gradients(self) -> Iterator[np.ndarray]:
        """Each step's gradient. Cutting out the untrained tensors does not change the rest."""
        random, is_trained = np.random.default_rng(1), self.spread(self.view.trained)
        norms = self.scale * random.permutation(np.geomspace(*_NORMS, len(self.counts)))
        lengths = itertools.compress(self.view.sizes, self.view.trained)
        spans = (random.permutation(np.geomspace(1, _SMALLEST, n)) for n in lengths)
        sizes = np.concatenate([[], *(x / (np.linalg.norm(x) or 1) for x in spans)])
        for position, norm in enumerate(norms):
            drawn = random.normal(0.3 * (-1) ** (position // _TURN), 1, sizes.size) * sizes
            gradient = np.zeros(is_trained.size)
            gradient[is_trained] = drawn * (norm / (np.linalg.norm(drawn) or 1))
            yield gradient

    def follow(self, runs: Sequence[tuple[Running, View]]) -> Iterator[np.ndarray]:
        """Makes the steps, and yields how far each run's weights are from their start."""
        trained, done = self.spread(self.view.trained), 0
        gradients = itertools.repeat(next(self.gradients())) if self.is_steady else self.gradients()
        for count, gradient in zip(self.counts, gradients, strict=False):
            weights = []
            for running, view in runs:
                if count > done and not running.skip(count - done):
                    raise CannotSkipError
                self._advance(running, count - done)
                running.step(view.split(gradient))
                self._advance(running, 1)
                shown = (running.average if self.of_average else None) or running.weights
                weights.append(view.join(shown()))
            done = count + 1
            yield np.where(trained, weights - self.start, 0.0)

    def _advance(self, running: Running, steps: int) -> None:
        if steps and self.paces and running.advance:
            running.advance(**{unit: pace * steps for unit, pace in self.paces.items()})

    @contextlib.contextmanager
    def started(self, runners: Sequence[Runner]) -> Iterator[list[tuple[Running, View]]]:
        with contextlib.ExitStack() as stack:
            runs = ((x.running(view, self.start, len(self.counts)), view) for x, view in runners)
            yield [(stack.enter_context(running), view) for running, view in runs]

    def simulation(self, spec: Spec) -> Simulation:
        """A run of a made-up spec, for a caller that makes the steps itself."""
        view = self.view.all_named()
        stand_ins = StandIns(view.infos, view.split(self.start), view.untrained)
        return Simulation(optional.everywhere(spec), stand_ins)

    def path(self, runner: Runner) -> np.ndarray:
        with self.started([runner]) as runs:
            return np.concatenate([*self.follow(runs)])

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Repeats each tensor's value for all of its elements."""
        return np.repeat(values, self.view.sizes)


class Gaps(NamedTuple):
    """The gaps between two runs. Each array has a row for each step."""

    of_weights: np.ndarray
    """Each tensor's gap, over the furthest that it got from its start."""
    worst: np.ndarray
    """For each tensor, `of_weights` or the relative gap of the moves, whichever is larger."""
    of_moves: np.ndarray
    """The gap between the moves over their own size, in the tensor where that is largest."""
    whole: np.ndarray
    """The gap of all weights, over the furthest that either side got."""
    liveliness: np.ndarray
    """The size of the move, over the largest so far."""
    are_both_lost: np.ndarray
    """Whether neither side is finite."""

    @classmethod
    def joined(cls, parts: Iterable["Gaps"]) -> "Gaps":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def part(self, rows: slice) -> "Gaps":
        return Gaps(*(x[rows] for x in self))

    def crossing(self, tolerance: float) -> int | None:
        """The first row in which a gap is above the tolerance."""
        return next(iter(np.flatnonzero((self.worst > tolerance).any(axis=1)).tolist()), None)

    def onset(self, crossing: int) -> int:
        """The row in which the gap at `crossing` began to grow from nothing, or else `crossing`."""
        onset = crossing
        for row in np.flatnonzero(self.liveliness[:crossing])[::-1].tolist():
            if self.of_moves[row] < _EXACT:
                return onset
            if self.of_moves[row] * _GROWTH < self.of_moves[onset]:
                return crossing
            onset = row
        return crossing


class Gauge:
    """Measures the gaps of two runs, a few steps at a time. It keeps only the last weights."""

    def __init__(self, trial: Trial, rounding: float, least_move: float = LEAST_MOVE) -> None:
        self._norms, self._least_move = trial.view.norms, least_move
        self._rounding, self._first_sizes = _ROUNDINGS * rounding, self._norms(trial.start)
        self._last: np.ndarray | float = 0.0
        self._rows: list[np.ndarray] = []
        self._furthest = self._largest_move = np.zeros(len(trial.view.infos))
        self._steps = 0

    def add(self, moved: np.ndarray) -> None:
        """`moved` says how far each weight is from its start, by step, side and element."""
        with np.errstate(invalid="ignore"):
            moves = np.diff(moved, axis=0, prepend=self._last)
            parts = [(x[:, 0] - x[:, 1], x[:, 0], x[:, 1]) for x in (moved, moves)]
        self._rows.append(np.stack([self._norms(x) for part in parts for x in part], axis=1))
        self._last = moved[-1:]

    def read(self) -> Gaps:
        """The gaps of the steps that were added since the last call."""
        rows, self._rows = np.concatenate(self._rows), []
        gaps, a_travels, b_travels, move_gaps, *both_moves = rows.swapaxes(0, 1)
        larger = np.fmax(a_travels, b_travels), np.fmax(*both_moves)
        travels, moves = (np.nan_to_num(x, posinf=0.0) for x in larger)
        self._furthest = np.maximum(self._furthest, travels.max(axis=0))
        largest = np.maximum(self._largest_move, np.maximum.accumulate(moves, axis=0))
        self._largest_move, self._steps = largest[-1], self._steps + len(rows)
        of_weights = relative(gaps, self._furthest, self._floor())
        floor = self._rounding * (self._first_sizes + travels)
        of_moves = relative(move_gaps, np.maximum(moves, self._least_move * largest), floor)
        return Gaps(
            of_weights,
            np.maximum(of_weights, of_moves),
            relative(move_gaps, moves, floor).max(axis=1),
            relative(_lengths(gaps), _lengths(self._furthest), 0.0),
            relative(_lengths(moves), _lengths(largest), 0.0),
            ~(np.isfinite(a_travels).all(axis=1) | np.isfinite(b_travels).all(axis=1)),
        )

    @property
    def has_moved(self) -> bool:
        return bool(self._furthest.any())

    @property
    def resolution(self) -> float:
        """The least gap of the weights that rounding would not hide."""
        moved = self._furthest > 0
        return float((self._floor()[moved] / self._furthest[moved]).max(initial=0))

    def _floor(self) -> np.ndarray:
        walk = np.sqrt(max(self._steps / USUAL_STEPS, 1))
        return np.asarray(self._rounding * walk * (self._first_sizes + self._furthest))


def _lengths(norms: np.ndarray) -> np.ndarray:
    """The norm of all tensors together, from the norm of each."""
    with np.errstate(all="ignore"):
        return np.asarray(np.linalg.norm(norms, axis=-1))


class OutOfTimeError(Exception):
    """A bench has passed its deadline."""


@dataclasses.dataclass(frozen=True)
class Bench:
    """Runs many candidate settings through one trial on the NumPy reference."""

    trial: Trial
    tolerance: float
    rounding: float
    tick: Callable[[], object]
    least_move: float = LEAST_MOVE
    deadline: float = math.inf
    """A deadline in this thread's processor time, so that a busy machine finds the same causes."""

    def limited(self, seconds: float) -> "Bench":
        return dataclasses.replace(self, deadline=time.thread_time() + seconds)

    @property
    def is_out_of_time(self) -> bool:
        return time.thread_time() > self.deadline

    def path(self, settings: Settings) -> np.ndarray | None:
        """The path under these settings. None if they are invalid, or the weights overflow."""
        if self.is_out_of_time:
            raise OutOfTimeError
        self.tick()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They would be about our own guesses.
                path = self.trial.path(simulated(spec_of(settings), self.trial.view))
        except (SpecError, NonFiniteError):
            return None
        return path if np.isfinite(path).all() else None

    def gap(self, a: np.ndarray | None, b: np.ndarray | None) -> float:
        """The largest gap between two paths, as the verdict measures it."""
        if a is None or b is None:
            return np.inf
        gauge = Gauge(self.trial, self.rounding, self.least_move)
        gauge.add(np.stack([a, b], axis=1))
        return float(gauge.read().worst.max())

    def agree(self, a: np.ndarray | None, b: np.ndarray | None) -> bool:
        return self.gap(a, b) <= self.tolerance
