"""A stock optimizer's state, as a backend reads it for the core to adopt."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optiframe.errors import CheckpointError

ADAM = ("adam", "adamw", "lazyadam")
SGD = ("sgd", "sgdw")
RADAM = ("radam", "ranger")


@dataclasses.dataclass
class Deferred:
    """A slot that is copied only when NumPy asks for it, so that not all are in memory at once."""

    array: Any
    to_numpy: Callable[[Any], np.ndarray]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "Deferred":
        return Deferred(self.array, lambda x: function(self.to_numpy(x)))

    def __neg__(self) -> "Deferred":
        return self.mapped(np.negative)

    def __truediv__(self, divisor: float) -> "Deferred":
        return self.mapped(lambda x: x / divisor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.to_numpy(self.array), dtype)


@dataclasses.dataclass
class Held:
    """What a stock optimizer holds for one parameter, under our names for it."""

    rules: tuple[str, ...]
    """The rules that can continue from these slots."""
    slots: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The slots and the rule's carried scalars, in NumPy or `Deferred`. It is empty if the
    parameter was never updated."""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The values that the rule's options need for these slots to mean the same."""
    factors: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    """Adafactor's two means, by the stored axis that each is taken over, and so lacks."""
    maxima: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    """SM3's vectors, by the stored axis that each runs along."""
    step: int | None = None
    """Its own count of updates, if the stock optimizer keeps one for each parameter."""


@dataclasses.dataclass
class Stock:
    """A stock optimizer's state."""

    name: str
    held: list[Held | None]
    """An item for each parameter of the plan. It is None if the stock optimizer lacks that one."""
    steps: set[int]
    """Every count of updates that it keeps: none, one, or one for each parameter."""
    pending: int = 0
    skipped: int = 0
    since_sync: int | None = None
    estimates: dict[str, float] = dataclasses.field(default_factory=dict)
    """The estimates of an `EstimatingRule`."""


def counterparts(
    ours: Sequence[Any],
    theirs: Sequence[Any],
    key: Callable[[Any], Any],
    value: Callable[[Any], np.ndarray],
    name: str,
) -> list[Any]:
    """For each of our parameters, the stock optimizer's (the same, or an exact copy) or None."""
    by_key = {key(param): param for param in theirs}
    if any(key(param) in by_key for param in ours):
        return [by_key.get(key(param)) for param in ours]
    if len(ours) == len(theirs) and all(
        np.array_equal(value(a), value(b)) for a, b in zip(ours, theirs, strict=True)
    ):
        return list(theirs)
    raise CheckpointError(
        f"{name} optimizes other parameters. Adopt it for the same model, or for an exact copy."
    )
