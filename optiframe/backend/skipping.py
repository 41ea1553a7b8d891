"""What a backend needs to move a foreign optimizer ahead in its run without making the steps.

That is sound only if every count of the optimizer moves. `Counts` finds the counts in its declared
state, and `python_numbers` shows whether it keeps any elsewhere.
"""

import functools
import inspect
import numbers
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np

WATCHED = 8
"""For so many steps, an optimizer is watched for numbers that it keeps outside its state."""
LONGEST_PERIOD = 256
"""`Counts` misses a count that rises less often than once in so many steps."""
_DEPTH = 6


class Counts:
    """Finds the numbers in a state that change by one amount in every k-th step."""

    def __init__(self, read: Callable[[], Mapping[Any, float]]) -> None:
        self._read, self._steps = read, 0
        self._history: list[Mapping[Any, float]] = []

    def note_step(self) -> None:
        if self._steps == len(self._history) < 2 * LONGEST_PERIOD:
            self._history.append(self._read())
        self._steps += 1

    def skip(self, steps: int) -> dict[Any, float]:
        """What each count gains in so many further steps."""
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
