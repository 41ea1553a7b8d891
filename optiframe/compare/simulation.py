"""A spec on the NumPy reference, which can skip ahead in its run."""

import copy
from collections.abc import Sequence

import numpy as np

from optiframe.backend.running import Running, StandIns
from optiframe.plan.plan import STARTED, STEP
from optiframe.reference import ReferenceDriver
from optiframe.spec import Spec
from optiframe.state import averaging, life


class Simulation:
    def __init__(self, spec: Spec, stand_ins: StandIns) -> None:
        self._driver = ReferenceDriver(spec, list(stand_ins.weights), None, stand_ins.infos)
        self._stand_ins, self._storage = stand_ins, self._driver.storage
        self._is_trained = [info.name not in stand_ins.untrained for info in stand_ins.infos]

    def running(self, title: str = "", library: str | None = None) -> Running:
        plan = self._driver.plan
        return Running(
            self._step,
            self._storage.read_params,
            plan.spec,
            title,
            library,
            is_whole=True,
            skip=self._skip,
            advance=lambda **amounts: life.advance(self._storage, amounts),
            average=(lambda: averaging.copies(self._storage)) if plan.has_average else None,
        )

    def going_on(self, spec: Spec, weights: Sequence[np.ndarray]) -> "Simulation":
        """A copy of the run from here on, under other numbers and from other weights."""
        other = Simulation(spec, self._stand_ins._replace(weights=weights))
        old, new = self._storage.state, other._storage.state
        slots = [first | copy.copy(now) for first, now in zip(new.slots, old.slots, strict=True)]
        other._storage.state = old._replace(slots=slots)
        return other

    def replace_weights(self, weights: Sequence[np.ndarray]) -> None:
        self._storage.write_params(weights)

    def _step(self, grads: Sequence[np.ndarray]) -> None:
        pairs = zip(grads, self._is_trained, strict=True)
        self._driver.step([grad if is_trained else None for grad, is_trained in pairs], None)

    def _skip(self, steps: int) -> bool:
        updates, storage = steps // self._driver.plan.spec.accumulate, self._storage
        storage.write_counters({"step": storage.read_counters()["step"] + updates})
        tallies = dict(storage.read_tallies())
        tallies[STEP] = tallies[STEP] + updates * (tallies[STEP] > 0)
        if STARTED in tallies:  # Above 1, it is the place in the run of the last update.
            tallies[STARTED] = tallies[STARTED] + updates * (tallies[STARTED] > 1)
        storage.write_tallies(tallies)
        return True
