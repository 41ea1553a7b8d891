"""What a backend implements so that `optiframe.Optimizer` can drive its framework."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.chain import Plan
from optiframe.ops import Array
from optiframe.params import ParamInfo
from optiframe.trees import align


@dataclasses.dataclass
class Snapshot:
    """An optimizer's state as NumPy copies, in the framework's own layout.

    In an ensemble every counter and slot has a leading member axis.
    """

    counters: dict[str, np.ndarray]
    slots: list[dict[str, np.ndarray]]
    """For each parameter of the plan, every slot that `Plan.slots` lists."""


class Driver(abc.ABC):
    """One framework's optimizer with its parameters. Lists follow the order of `plan.infos`."""

    native: Any
    members: int | None
    finds_initial_weights = False
    """The first update itself fills the slow weights and the average from the parameters."""
    params: Any
    """The parameters as the user holds them: a model, or a tree of arrays."""

    @property
    @abc.abstractmethod
    def plan(self) -> Plan: ...

    @abc.abstractmethod
    def step(self, grads: Any, active: np.ndarray | None) -> None:
        """Apply gradients shaped like the parameters. Warn of or raise for a skipped update."""

    @abc.abstractmethod
    def differentiate(self, loss_fn: Callable[..., Array], args: Sequence[Any]) -> tuple[Any, Any]:
        """`loss_fn(params, *args)`, and the gradients of its sum in a form that `step` takes."""

    @abc.abstractmethod
    def arrays(self) -> list[Array]:
        """Copies of the parameters, as the framework's arrays."""

    @abc.abstractmethod
    def assign(self, arrays: Sequence[Array]) -> None:
        """Set the parameters from the framework's or NumPy's arrays, leaving the state alone."""

    @abc.abstractmethod
    def averages(self) -> list[Array]:
        """Copies of the averaged parameters, in at least float32."""

    @abc.abstractmethod
    def shaped(self, arrays: Sequence[Array]) -> Any:
        """`arrays` as a tree like the parameters; for a model, a dict by name."""

    @abc.abstractmethod
    def counters(self) -> Mapping[str, Array]: ...

    @abc.abstractmethod
    def advance(self, amounts: Mapping[str, int]) -> None: ...

    @abc.abstractmethod
    def resync(self) -> None: ...

    @abc.abstractmethod
    def get_rate(self) -> float: ...

    @abc.abstractmethod
    def set_rate(self, rate: float) -> None: ...

    @abc.abstractmethod
    def snapshot(self) -> Snapshot: ...

    @abc.abstractmethod
    def restore(self, snapshot: Snapshot) -> None:
        """Take over a snapshot that the caller has already checked against the plan."""

    def to_numpy(self, array: Array) -> np.ndarray:
        """A NumPy copy; bfloat16 comes as float32."""
        copy = np.array(array)
        return copy.astype(np.float32) if copy.dtype.name == "bfloat16" else copy

    def flatten(self, tree: Any) -> list[Array]:
        """The inverse of `shaped`."""
        return align(tree, [info.name for info in self.plan.infos], "values")

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        return self._swapped()

    @contextlib.contextmanager
    def _swapped(self) -> Iterator[None]:
        training = self.arrays()
        self.assign(self.averages())
        try:
            yield
        finally:
            self.assign(training)


def member_shape(name: str, shape: Sequence[int], members: int | None) -> tuple[int, ...]:
    """One member's shape, given a parameter that may be stacked for an ensemble."""
    shape = tuple(shape)
    if members is None:
        return shape
    if shape[:1] != (members,):
        raise ValueError(f"{name} has shape {shape}, but {members} members need that leading axis")
    return shape[1:]


def check_shape(info: ParamInfo, shape: Sequence[Any], members: int | None, what: str) -> None:
    expected = info.shape if members is None else (members, *info.shape)
    shape = tuple(shape)
    if len(shape) != len(expected) or any(
        a not in (None, b) for a, b in zip(shape, expected, strict=True)
    ):
        raise ValueError(f"the {what} of {info.name} has shape {shape}, expected {expected}")
