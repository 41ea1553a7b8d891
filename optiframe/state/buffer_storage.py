"""The interface through which the core reads and writes a model's buffers and their averages."""

import abc
import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from optiframe.base.ops import Array

Named = dict[str, Array]


class Tentative(NamedTuple):
    """Averages that were started between steps. Like the weights' own, they start again if other
    weights are loaded before the next step."""

    names: frozenset[str]
    updates: np.ndarray
    sample: list[np.ndarray]


class BufferStorage(abc.ABC):
    """Plain reading and writing by name. In an ensemble, each array has an axis of members."""

    is_in_loop = False
    """Whether one of our own loops has the model. It starts the averages before a forward pass."""
    tentative: Tentative | None = None
    layers: tuple[Any, Any, Any] = (None, None, None)
    """What `buffers.layers` last found, after the plan and the names that it was asked for."""

    def __init__(self, source: Any = None) -> None:
        self.source = source
        """What `Driver.follow_buffers` was given."""
        self.averages: Named = {}

    @abc.abstractmethod
    def read(self) -> Named:
        """The buffers as they are now."""

    @abc.abstractmethod
    def write(self, values: Mapping[str, Array]) -> None:
        """Set some of the buffers, each in its own dtype."""

    def read_averages(self, buffers: Mapping[str, Array]) -> Named:
        """The averages that exist for these buffers."""
        return {name: self.averages[name] for name in buffers if name in self.averages}

    def write_averages(self, values: Mapping[str, Array]) -> None:
        """Set some of the averages. Nothing else holds these arrays."""
        self.averages.update(values)

    def keep(self, copies: Named) -> Any:
        """Before `lend`, turn copies of the buffers into what `give_back` needs."""
        return copies

    def lend(self, values: Named) -> None:
        """Put other values into the buffers for a while."""
        self.write(values)

    def give_back(self, kept: Any) -> None:
        """Undo `lend`, however far that got. It may be called twice."""
        self.write(kept)

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which reads and writes happen at once, even while a graph is traced."""
        return contextlib.nullcontext()


def is_real(array: Array) -> bool:
    """Whether a buffer is mixed into its average. Integers and flags are copied."""
    return "float" in (dtype := str(array.dtype)) or "complex" in dtype


def is_numeric(array: Array) -> bool:
    """False for strings and for JAX's random keys."""
    return is_real(array) or "int" in (dtype := str(array.dtype)) or "bool" in dtype
