"""What a person gives as one side of a comparison, made ready to run."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from optiframe import backend
from optiframe.backend import registry
from optiframe.backend.running import NEEDS_LOSS, Running, StandIns
from optiframe.compare.simulation import Simulation
from optiframe.compare.views import View
from optiframe.dialects import incoming
from optiframe.errors import SpecError
from optiframe.spec import Spec, optional


@dataclasses.dataclass(frozen=True)
class Side:
    """A spec, which the NumPy reference runs, or an optimizer of the backend `framework`."""

    optimizer: Any
    framework: backend.Backend | None = None
    library: str | None = None
    """The dialect that a spec was written in."""
    origin: str = ""
    """The file or preset that it came from."""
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


def _takes_nothing(given: Callable[..., Any]) -> bool:
    """Whether it is a function or class that makes the optimizer, and needs no parameters."""
    try:
        signature = inspect.signature(given)
        signature.bind()
    except (TypeError, ValueError):
        return False
    return inspect.isclass(given) or not any(
        x.kind is x.VAR_POSITIONAL for x in signature.parameters.values()
    )
