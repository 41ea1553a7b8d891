"""Runs settings on the NumPy reference, many times over, to explain a gap."""

import dataclasses
import math
import time
import warnings
from collections.abc import Callable

import numpy as np

from optiframe.compare.gauge import LEAST_MOVE, Gauge
from optiframe.compare.settings import Settings, spec_of
from optiframe.compare.trial import Trial, simulated
from optiframe.errors import NonFiniteError, SpecError


class OutOfTimeError(Exception):
    """A bench has passed its deadline."""


@dataclasses.dataclass(frozen=True)
class Bench:
    trial: Trial
    tolerance: float
    rounding: float
    tick: Callable[[], object]
    least_move: float = LEAST_MOVE
    deadline: float = math.inf
    """In this thread's processor time, so that a busy machine finds the same causes."""

    def on(self, trial: Trial) -> "Bench":
        return dataclasses.replace(self, trial=trial)

    def limited(self, seconds: float) -> "Bench":
        return dataclasses.replace(self, deadline=time.thread_time() + seconds)

    @property
    def is_out_of_time(self) -> bool:
        return time.thread_time() > self.deadline

    def path(self, settings: Settings) -> np.ndarray | None:
        """None if they are no spec, or do not stay finite."""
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
        """The largest, as the verdict measures it."""
        if a is None or b is None:
            return np.inf
        gauge = Gauge(self.trial, self.rounding, self.least_move)
        gauge.add(np.stack([a, b], axis=1))
        return float(gauge.read().worst.max())

    def agree(self, a: np.ndarray | None, b: np.ndarray | None) -> bool:
        return self.gap(a, b) <= self.tolerance
