"""A person's own optimizer at work on stand-ins for their parameters, as `compare` runs it."""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.params import ParamInfo
from optiframe.spec import Spec

FLOAT64 = float(np.finfo(np.float64).eps)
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
    positions: Sequence[int] | None = None
    """Those of `infos` among the model's parameters, if some of these are left out."""
    memo: dict[str, Any] | None = None
    """It lasts for all runs of this optimizer in one comparison, and may hold compiled code."""
    steps: int = 0
    """About how many will be made, which tells whether compiling pays."""

    def chosen(self, of_model: Sequence[Any]) -> Sequence[Any]:
        """From an item for each of the model's parameters to one for each of `infos`."""
        return of_model if self.positions is None else [of_model[i] for i in self.positions]


def _never(steps: int) -> bool:
    return False


class Running(NamedTuple):
    step: Callable[[Sequence[np.ndarray]], None]
    """Takes a gradient for each of the stand-ins."""
    weights: Callable[[], Sequence[np.ndarray]]
    reading: Spec | None
    """The spec that its settings tell before the first step, if they can be read."""
    title: str
    library: str | None
    """The dialect of its keywords, unless it is optiframe's own."""
    rounding: float = FLOAT64
    """Of the weights."""
    is_whole: bool = False
    """`reading` tells all that it does: no hook or other code of the user's has a say."""
    averaging: Spec | None = None
    """Where there is no `reading`, a spec with its moving average, if that much is known."""
    skip: Callable[[int], bool] = _never
    """Moves its counts on by so many steps, or returns False if that would not be sound."""
    skips_slowly: bool = False
    """A skip takes time in proportion to its length."""
    advance: Callable[..., None] | None = None
    """As `Optimizer.advance`, if it is optiframe's own."""
    average: Callable[[], Sequence[np.ndarray]] | None = None
    length: float = math.inf
    """The number of steps after which it refuses to go on."""
