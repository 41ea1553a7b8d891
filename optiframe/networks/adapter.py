"""What a backend gives so that its networks can be trained: the result of `Backend.networks`."""

import abc
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from optiframe.networks.runner import Parts, Variable

Example = tuple[Any, ...]
"""A network's arguments: NumPy batches, or trees of them."""


class Processes(NamedTuple):
    """The processes that train one network together, each on its share of a batch."""

    rank: int = 0
    size: int = 1
    mean: Callable[[float], float] = float
    barrier: Callable[[], Any] = lambda: None


class Standalone(NamedTuple):
    """One network that is never stacked, with names that are the same in every process."""

    parts: Parts
    untrained: Callable[[], dict[str, Variable]]
    """The state to save beside the trained parameters, such as running statistics."""
    view: Callable[[], Any]
    """The network as a user gets to see it."""
    processes: Processes = Processes()


class Networks(abc.ABC):
    index_dtype: Any = np.int32
    copies_networks = False
    """Whether copying a model copies its network. Otherwise the copy makes a new network."""

    @abc.abstractmethod
    def accepts(self, network: Any) -> bool: ...

    def seeded(self, seed: int) -> contextlib.AbstractContextManager[None]:
        """A context in which new networks draw their weights from `seed`."""
        return contextlib.nullcontext()

    def seeds(self, network: Any) -> bool:
        """Whether `seeded`, or the seed of `take_apart`, decides the weights of such a network."""
        return True

    @abc.abstractmethod
    def take_apart(self, network: Any, example: Example | None, seed: int) -> Parts | None:
        """The network's `Parts`, or None if it has no weights until it has seen an example."""

    @abc.abstractmethod
    def standalone(
        self, make: Callable[[], Any], example: Example, seed: int, dtype: str, device: Any
    ) -> Standalone:
        """Make a network from the seed, in this dtype and on this device, and take it apart."""

    @abc.abstractmethod
    def transformer(self, config: Any) -> Any:
        """The Decision Transformer's built-in network for an `optiframe.transformer.Config`."""
