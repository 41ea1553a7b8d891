"""Runs settings on the NumPy reference, many times over, to explain a gap."""

import dataclasses
import warnings
from collections.abc import Callable

import numpy as np

from optiframe.comparing.settings import Settings, spec_of
from optiframe.comparing.sides import Side
from optiframe.comparing.trial import Trial
from optiframe.errors import NonFiniteError, SpecError
from optiframe.spec import optional


class Bench:
    def __init__(
        self, trial: Trial, tolerance: float, rounding: float, tick: Callable[[], object]
    ) -> None:
        self.trial, self.tolerance, self._rounding, self._tick = trial, tolerance, rounding, tick
        infos = [dataclasses.replace(info, named=True) for info in trial.view.infos]
        self._view = dataclasses.replace(trial.view, infos=infos)
        """Here a position will do for a name."""

    def on(self, trial: Trial) -> "Bench":
        return Bench(trial, self.tolerance, self._rounding, self._tick)

    def path(self, settings: Settings) -> np.ndarray | None:
        """None if they are no spec, or do not stay finite."""
        self._tick()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They would be about our own guesses.
                path = self.trial.path(Side(optional.everywhere(spec_of(settings))), self._view)
        except (SpecError, NonFiniteError):
            return None
        return path if np.isfinite(path).all() else None

    def gap(self, a: np.ndarray | None, b: np.ndarray | None) -> float:
        """The largest, as the verdict measures it."""
        if a is None or b is None:
            return np.inf
        norms = self.trial.view.norms
        travels = np.maximum(norms(a), norms(b))
        return float(self.trial.relative(norms(a - b), travels, self._rounding).max())

    def agree(self, a: np.ndarray | None, b: np.ndarray | None) -> bool:
        return self.gap(a, b) <= self.tolerance
