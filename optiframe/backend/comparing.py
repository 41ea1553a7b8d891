"""What `compare` needs of a backend: a user's optimizer that runs on stand-in parameters.

To skip ahead in a run is sound only if every count of the optimizer moves. `Counts` finds the
counts in its declared state, and `python_numbers` shows whether it keeps any elsewhere.
"""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.params import ParamInfo
from optiframe.spec import Spec

FLOAT64 = float(np.finfo(np.float64).eps)
NEEDS_LOSS = "needs the loss, and a comparison has only gradients"
WATCHED = 8
"""For this many steps, an optimizer is watched for numbers that it keeps outside its state."""
LONGEST_PERIOD = 256
"""`Counts` misses a count that rises less often than once in this many steps."""
_DEPTH = 6


class Habits(NamedTuple):
    """How a framework's layers name and store their parameters."""

    separator: str
    kernel: str
    embedding: str
    gain: str
    shift: str
    """The name of a norm's bias."""
    outputs_first: bool


class StandIns(NamedTuple):
    """The float64 parameters that a backend is to make. They may be smaller than the model's."""

    infos: Sequence[ParamInfo]
    weights: Sequence[np.ndarray]
    untrained: Container[str] = ()
    model: Any = None
    """The model that `infos` describes, if it is of this framework."""
    make: Callable[[], Any] | None = None
    """A function that makes the optimizer anew, which spares copying it."""
    positions: Sequence[int] | None = None
    """The positions of `infos` among the model's parameters, if some are left out."""
    memo: dict[str, Any] | None = None
    """A cache, as for compiled code, that lasts for all runs of this side in one comparison."""
    steps: int = 0
    """About how many steps will be made, which tells whether compiling pays."""

    def chosen(self, of_model: Sequence[Any]) -> Sequence[Any]:
        """Picks the items of `infos` from a list with one for each of the model's parameters."""
        return of_model if self.positions is None else [of_model[i] for i in self.positions]


def _never(steps: int) -> bool:
    return False


class Running(NamedTuple):
    step: Callable[[Sequence[np.ndarray]], None]
    """Makes a step, given a gradient for each stand-in."""
    weights: Callable[[], Sequence[np.ndarray]]
    reading: Spec | None
    """The spec that its settings tell before the first step, if they can be read."""
    title: str
    library: str | None
    """The dialect of its keywords, unless it is optiframe's own."""
    rounding: float = FLOAT64
    """The machine epsilon of the weights."""
    is_whole: bool = False
    """Whether `reading` tells all that the optimizer does, so no hook or user's code has a say."""
    averaging: Spec | None = None
    """Where there is no `reading`, a spec with its moving average, if that much is known."""
    skip: Callable[[int], bool] = _never
    """Moves the counts on by a number of steps. It returns False if that would not be sound."""
    skips_slowly: bool = False
    """Whether a skip takes time in proportion to its length."""
    advance: Callable[..., None] | None = None
    """The optimizer's `advance`, if it is optiframe's own."""
    average: Callable[[], Sequence[np.ndarray]] | None = None
    length: float = math.inf
    """The number of steps after which it refuses to go on."""


class Counts:
    """Finds the counts in a state: the numbers that gain a fixed amount in every k-th step."""

    def __init__(self, read: Callable[[], Mapping[Any, float]]) -> None:
        self._read, self._steps = read, 0
        self._history: list[Mapping[Any, float]] = []

    def note_step(self) -> None:
        if self._steps == len(self._history) < 2 * LONGEST_PERIOD:
            self._history.append(self._read())
        self._steps += 1

    def skip(self, steps: int) -> dict[Any, float]:
        """What each count gains in this many further steps."""
        before, self._steps = self._steps, self._steps + steps
        paces = self._paces.items()
        return {key: gain * (self._steps // k - before // k) for key, (gain, k) in paces}

    @functools.cached_property
    def _paces(self) -> dict[Any, tuple[float, int]]:
        """For each count, its gain and the number of steps that this takes."""
        paces, steps = {}, np.arange(2, len(self._history) + 1)
        for key in self._history[-1]:
            gains = np.diff([noted.get(key, 0) for noted in self._history])
            if len(rises := np.flatnonzero(gains)) > 1:
                gain, period = float(gains[rises[0]]), int(rises[1] - rises[0])
                if np.allclose(gains, gain * (steps % period == 0), rtol=1e-9, atol=0):
                    paces[key] = int(gain) if gain.is_integer() else gain, period
        return paces


def python_numbers(roots: Mapping[str, Any], ignored: Container[int] = ()) -> dict[str, Any]:
    """By path, the numbers in the roots' attributes, items and closures.

    `ignored` has the ids of objects to pass by. An iterator counts as a number that always changes.
    """
    found: dict[str, Any] = {}
    seen: dict[int, Any] = {}
    level = list(roots.items())
    for _ in range(_DEPTH):
        parents, level = level, []
        for path, value in parents:
            if id(value) in ignored or inspect.ismodule(value) or inspect.isclass(value):
                continue
            if isinstance(value, numbers.Real):
                found[path] = value if value == value else "nan"
            elif isinstance(value, Iterator):
                found[path] = object()
            elif hasattr(value, "shape") and hasattr(value, "dtype"):
                if np.prod(tuple(value.shape)) == 1:
                    found[path] = (value if hasattr(value, "item") else value.numpy()).item()
            elif id(value) not in seen:
                seen[id(value)] = value
                level += [(f"{path}.{key}", part) for key, part in _parts(value).items()]
    return found


def changed_numbers(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [path for path in {**before, **after} if before.get(path) != after.get(path)]


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return {key if isinstance(key, (str, int)) else id(key): x for key, x in value.items()}
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if inspect.ismethod(value):
        return {"self": value.__self__, "func": value.__func__}
    if inspect.isfunction(value):
        variables = inspect.getclosurevars(value)
        return {**variables.globals, **variables.nonlocals, **vars(value)}
    return getattr(value, "__dict__", {})
