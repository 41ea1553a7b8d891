"""What a backend gives so that `optiframe.Optimizer` can drive its framework."""

import abc
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.base import trees, versions
from optiframe.base.ops import Array
from optiframe.params import ParamInfo, check_shape
from optiframe.plan.plan import Plan
from optiframe.state import buffers, life
from optiframe.state.storage import Storage
from optiframe.upgrade import pickles

Arrays = Sequence[Array | None]
"""An array, or None, for each parameter of the plan."""


class Frozen(NamedTuple):
    """A parameter of the model that the optimizer does not have."""

    info: ParamInfo
    value: Array
    position: int
    """The index among all of the model's parameters, in the order of their declaration."""


class Untrained(NamedTuple):
    """What a model holds beside the optimizer's parameters and the statistics of their layers."""

    frozen: Sequence[Frozen] = ()
    frozen_statistics: Mapping[str, Array] = {}
    buffers: Mapping[str, Array] = {}
    random: Mapping[str, Array] = {}
    """The states of the model's random generators. Models that are built alike share this order."""
    unreadable: Sequence[str] = ()
    """The names of the model's state that is not an array."""


class Surroundings(NamedTuple):
    """The arrays of an optax state that are not optiframe's, by name."""

    needed: Mapping[str, Array] = {}
    """The arrays that the next step depends on."""
    optional: Mapping[str, Array] = {}
    """The arrays that belong to a host, such as the count in a `TrainState`."""


class Driver(abc.ABC):
    """One framework's optimizer with its parameters. Lists follow the order of `plan.infos`.

    A subclass must take the arguments of `Backend.driver`, so that it can be copied and pickled.
    """

    storage: Storage
    native: Any = None
    params: Any
    """The parameters as the user holds them: a model, or a tree of arrays."""
    surroundings = Surroundings()
    """The other arrays of an optax state. A load assigns those that are to change."""

    @property
    def plan(self) -> Plan:
        return self.storage.plan

    @abc.abstractmethod
    def step(self, grads: Sequence[Array | None] | None, active: np.ndarray | None) -> None:
        """Call `run_step` with an executor, and then `report_skip`.

        `grads` is None only if the framework keeps gradients on the parameters.
        """

    def observed_step(
        self, grads: Sequence[Array | None] | None, active: np.ndarray | None
    ) -> None:
        """`step`, in sight of `watch`."""
        if grads is not None:
            for observe in self.storage.observers:
                observe(grads)
        self.step(grads, active)

    @abc.abstractmethod
    def differentiate(self, loss_fn: Callable[..., Array], args: Sequence[Any]) -> tuple[Any, Any]:
        """`loss_fn(params, *args)`, and the gradients of its sum as `Optimizer.step` takes them."""

    def loss_and_gradients(
        self, loss_fn: Callable[..., Array], args: Sequence[Any]
    ) -> tuple[Any, Arrays]:
        """`differentiate`, with the gradients as `step` takes them."""
        loss, tree = self.differentiate(loss_fn, args)
        return loss, self.gradients(tree) or ()

    def evaluate(self, function: Callable[..., Array], args: Sequence[Any]) -> Any:
        return function(self.params, *args)

    def curvature(
        self, function: Callable[..., Array], args: Sequence[Any]
    ) -> Callable[[Arrays], Arrays]:
        """A function that multiplies by the Hessian of `function`, valid until the weights move."""
        raise NotImplementedError("this backend has no second derivatives")

    def from_numpy(self, array: np.ndarray) -> Any:
        """Convert an array to the type that the framework's layers take as an input."""
        return array

    def movable(self) -> Sequence[int]:
        """The parameters that a solver may move."""
        return self.plan.trained

    def follow(self, source: Any) -> None:  # noqa: B027  Most frameworks have no such tensors.
        """Keep reading the tensors that the spec's dict holds, where stock optimizers do."""

    def follow_buffers(self, source: Any) -> None:
        """Set `storage.buffers` to those of `Described.buffers`, or for None to the model's."""
        raise buffers.without_a_model()

    def training(self) -> contextlib.AbstractContextManager[None]:
        """A context with the training weights in place, if a host has left the averaged ones in."""
        return contextlib.nullcontext()

    def statistics(self) -> dict[str, Array]:
        """The running statistics of the model's norm layers, by name."""
        return {}

    def write_statistics(self, values: Mapping[str, np.ndarray]) -> None:  # noqa: B027
        """Set some of the arrays that `statistics` names."""

    def untrained(self) -> Untrained:
        return Untrained()

    def write_untrained(self, values: Mapping[str, np.ndarray]) -> None:
        """Set some of the arrays that `statistics` and `untrained` name."""
        self.write_statistics(values)

    def order_of_use(self) -> Sequence[str]:
        """The names in the order of first use in flax or Haiku; empty once JAX has sorted them."""
        return ()

    def full_products(self) -> contextlib.AbstractContextManager[None]:
        """A context in which matrix products and convolutions use their dtype's full precision."""
        return contextlib.nullcontext()

    def shaped(self, arrays: Sequence[Array]) -> Any:
        """`arrays` as a tree like the parameters; for a model, a dict by name."""
        leaves = trees.flatten(self.params)
        by_name = {info.name: x for info, x in zip(self.plan.infos, arrays, strict=True)}
        if not all(hasattr(leaf, "shape") for leaf in leaves.values()):
            return by_name
        if by_name.keys() == leaves.keys():  # A host may have put them in another order.
            arrays = [by_name[name] for name in leaves]
        return trees.unflatten(self.params, arrays)

    def flatten(self, tree: Any, what: str) -> list[Array]:
        """The inverse of `shaped`, with None for what `tree` lacks."""
        return trees.align(tree, [info.name for info in self.plan.infos], what)

    def gradients(self, tree: Any) -> list[Array | None] | None:
        """Check the gradients that a user passes to `step`, and list them in the plan's order."""
        if tree is None:
            raise TypeError("step needs the gradients; only torch keeps them on the parameters")
        grads = self.flatten(tree, "gradients")
        for info, grad in zip(self.plan.infos, grads, strict=True):
            if grad is not None and not hasattr(grad, "dense_shape"):
                check_shape(info, np.shape(grad), self.storage.members, "gradient")
        return grads

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is built anew on the copied parameters, since compiled steps hold the old ones."""
        storage = self.storage
        life.require_training_weights(storage, "copying or pickling")
        plan, snapshot, settings = self.plan, tuple(life.snapshot(storage)), storage.read_settings()
        saved: dict[str, Any] = {
            "snapshot": snapshot,
            "settings": settings,
            "format": versions.STATE_FORMAT,
        }
        if held := storage.buffers:
            averages = {name: storage.to_numpy(x) for name, x in buffers.saved(storage).items()}
            saved["buffers"] = held.source, held.is_in_loop, averages
        return type(self), (plan.spec, self.params, storage.members, plan.described), saved

    def __setstate__(self, saved: Mapping[str, Any]) -> None:
        saved = pickles.driver_state(self.storage, saved)
        life.restore(self.storage, life.Snapshot(*saved["snapshot"]))
        self.storage.write_settings(saved["settings"])
        if "buffers" in saved:
            source, is_in_loop, averages = saved["buffers"]
            self.follow_buffers(source)
            assert self.storage.buffers
            self.storage.buffers.is_in_loop = is_in_loop
            buffers.restore(self.storage, averages)
