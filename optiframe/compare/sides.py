"""One side of a comparison: what the user gave, made ready to run."""

import contextlib
import copy
import dataclasses
import inspect
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe import backend
from optiframe.backend import registry
from optiframe.backend.comparing import NEEDS_LOSS, Running, StandIns
from optiframe.compare.views import View
from optiframe.dialects import incoming
from optiframe.errors import SpecError
from optiframe.plan.plan import STARTED, STEP
from optiframe.reference import ReferenceDriver
from optiframe.spec import Spec, optional
from optiframe.state import averaging, life


@dataclasses.dataclass(frozen=True)
class Side:
    """A spec, which the NumPy reference runs, or an optimizer of the backend `framework`."""

    optimizer: Any
    framework: backend.Backend | None = None
    library: str | None = None
    """The dialect that a spec was written in."""
    origin: str = ""
    """The file or preset that a spec came from."""
    make: Callable[[], Any] | None = None
    """The function without arguments that gave the optimizer."""
    memo: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, given: Any, label: str) -> "Side":
        if isinstance(given, (str, os.PathLike, Mapping, Spec)):
            spec, library, _ = incoming.read_any(given)
            origin = given if isinstance(given, (str, os.PathLike)) else ""
            return cls._of_spec(spec, library, label, origin)
        if _takes_nothing(given):
            return dataclasses.replace(cls.of(given(), label), make=given)
        for found in registry.every():
            if found.runs(given):
                return cls(given, registry.load(found.name))
        try:
            return cls._of_spec(incoming.from_native(given), None, label)
        except TypeError:
            raise TypeError(
                f"{label}: got a {type(given).__name__}; expected a spec, a config, a Keras "
                "optimizer, an optax transformation, a torch optimizer or scheduler, or a "
                "function from torch parameters to one. Of a TrainState or nnx.Optimizer, pass tx."
            ) from None

    @classmethod
    def _of_spec(cls, spec: Spec, library: str | None, label: str, origin: Any = "") -> "Side":
        if spec.needs_loss:
            raise SpecError(f"{label}: {spec.needs_loss} {NEEDS_LOSS}.")
        return cls(spec, None, library, os.fspath(origin))

    def held(self) -> Any:
        """The parameters that the optimizer was made for, if it knows them."""
        return self.framework and self.framework.held_by(self.optimizer)

    def view(self, of_model: View) -> View:
        found = self.framework
        return of_model.ported(found.name, found.habits) if found else of_model

    @contextlib.contextmanager
    def running(self, view: View, start: np.ndarray, steps: int = 0) -> Iterator[Running]:
        stand_ins = StandIns(view.infos, view.split(start), view.untrained, view.model, self.make)
        stand_ins = stand_ins._replace(positions=view.positions, memo=self.memo, steps=steps)
        if self.framework:
            with self.framework.running(self.optimizer, stand_ins) as running:
                yield running
            return
        is_the_model = not view.is_stand_in and view.positions is None
        spec = self.optimizer if is_the_model else optional.everywhere(self.optimizer)
        title = f"{spec.name} spec" + (f" in the dialect {self.library}" if self.library else "")
        title = f"{self.origin} ({title})" if self.origin else title
        yield Simulation(spec, stand_ins).running(title, self.library)


class Label(NamedTuple):
    """What a side's `Running` tells before its first step."""

    title: str
    library: str | None
    reading: Spec | None
    rounding: float
    is_whole: bool
    averaging: Spec | None = None
    skips_slowly: bool = False
    length: float = math.inf


def _takes_nothing(given: Callable[..., Any]) -> bool:
    """Whether it is a function or class that makes the optimizer without any argument."""
    try:
        signature = inspect.signature(given)
        signature.bind()
    except (TypeError, ValueError):
        return False
    return inspect.isclass(given) or not any(
        x.kind is x.VAR_POSITIONAL for x in signature.parameters.values()
    )


class Simulation:
    """A spec's run on the NumPy reference, which can skip ahead."""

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
        """A copy of the run that goes on under another spec and from other weights."""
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
