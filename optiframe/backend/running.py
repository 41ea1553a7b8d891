"""A person's own optimizer at work on stand-ins for their parameters, as `compare` runs it."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.params import ParamInfo
from optiframe.spec import Spec

NEEDS_LOSS = "needs the loss, and a comparison has only gradients"


class Habits(NamedTuple):
    """How a framework's layers name and store their parameters."""

    separator: str
    kernel: str
    embedding: str
    gain: str
    shift: str
    """A norm's bias."""
    outputs_first: bool


class StandIns(NamedTuple):
    """Parameters to make in float64. They may be smaller than the model's."""

    infos: Sequence[ParamInfo]
    weights: Sequence[np.ndarray]
    untrained: Container[str] = ()
    model: Any = None
    """What `infos` describes, if it is of this framework."""
    make: Callable[[], Any] | None = None
    """Gives the optimizer again, and may spare copying it."""


class Running(NamedTuple):
    step: Callable[[Sequence[np.ndarray]], None]
    """Takes a gradient for each of the stand-ins."""
    weights: Callable[[], Sequence[np.ndarray]]
    reading: Spec | None
    """The spec that its settings tell before the first step, if they can be read."""
    title: str
    library: str | None
    """The dialect of its keywords, unless it is optiframe's own."""
    rounding: float = float(np.finfo(np.float64).eps)
    """Of the weights."""
