"""The measure of the gap between two runs, and the step at which it opens."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from optiframe.compare.trial import Trial
from optiframe.compare.views import relative

_ROUNDINGS = 30
"""How many of the weights' own roundings a gap may hold and still count as none."""
_USUAL_STEPS = 50
"""In a longer run, the roundings add up as a random walk does."""
LEAST_MOVE = 0.1
"""A move counts as at least this share of the largest so far. A schedule that is computed in
float32 is off by a share of its peak, however small the rate has become."""
_EXACT, _GROWTH = 1e-10, 8


class Gaps(NamedTuple):
    """Each has a row for each step."""

    of_weights: np.ndarray
    """Each tensor's gap, over the furthest that it got from its start."""
    worst: np.ndarray
    """The larger of that and of the gap between the step's two moves, over their size."""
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
        """The row in which that gap began to grow from nothing, if it did; else `crossing`."""
        onset = crossing
        for row in np.flatnonzero(self.liveliness[:crossing])[::-1].tolist():
            if self.of_moves[row] < _EXACT:
                return onset
            if self.of_moves[row] * _GROWTH < self.of_moves[onset]:
                return crossing
            onset = row
        return crossing


class Gauge:
    """Takes the steps of two runs in order, a few at a time, and keeps no weights but the last."""

    def __init__(self, trial: Trial, rounding: float, least_move: float = LEAST_MOVE) -> None:
        self._norms, self._least_move = trial.view.norms, least_move
        self._rounding, self._first_sizes = _ROUNDINGS * rounding, self._norms(trial.start)
        self._last: np.ndarray | float = 0.0
        self._rows: list[np.ndarray] = []
        self._furthest = self._largest_move = np.zeros(len(trial.view.infos))
        self._steps = 0

    def add(self, moved: np.ndarray) -> None:
        """By step, side and element, how far each weight is from its start."""
        with np.errstate(invalid="ignore"):
            moves = np.diff(moved, axis=0, prepend=self._last)
            parts = [(x[:, 0] - x[:, 1], x[:, 0], x[:, 1]) for x in (moved, moves)]
        self._rows.append(np.stack([self._norms(x) for part in parts for x in part], axis=1))
        self._last = moved[-1:]

    def read(self) -> Gaps:
        """Of the steps that were added since the last reading."""
        rows, self._rows = np.concatenate(self._rows), []
        gaps, a_travels, b_travels, move_gaps, *both_moves = rows.swapaxes(0, 1)
        travels, moves = (_finite(np.fmax(*x)) for x in ((a_travels, b_travels), both_moves))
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
        walk = np.sqrt(max(self._steps / _USUAL_STEPS, 1))
        return np.asarray(self._rounding * walk * (self._first_sizes + self._furthest))


def _finite(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), x, 0.0)


def _lengths(norms: np.ndarray) -> np.ndarray:
    """From the tensors' norms to that of them all."""
    with np.errstate(all="ignore"):
        return np.asarray(np.linalg.norm(norms, axis=-1))
