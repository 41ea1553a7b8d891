"""`optiframe.Optimizer` on JAX, for a tree of arrays or an NNX model."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optiframe import trees
from optiframe.chain import Counters, Plan, progress
from optiframe.driver import Driver, Snapshot, check_shape
from optiframe.ops import Array
from optiframe.params import ParamInfo
from optiframe.spec import Spec
from optiframe_jax import pure, sharding, transformation
from optiframe_jax.describe import describe, named_leaves
from optiframe_jax.pure import OptiframeState


def create(
    spec: Spec, params: Any, members: int | None, infos: Sequence[ParamInfo] | None
) -> Driver:
    is_model = isinstance(params, getattr(sys.modules.get("flax.nnx"), "Module", ()))
    return (NnxDriver if is_model else JaxDriver)(spec, params, members, infos)


class JaxDriver(Driver):
    def __init__(
        self, spec: Spec, params: Any, members: int | None, infos: Sequence[ParamInfo] | None
    ) -> None:
        self.params, self.members = params, members
        self.native = transformation.create(spec)
        self._names = list(named_leaves(self._tree()))
        self._plan = plan = Plan(spec, infos or describe(self._tree(), members))
        plan.check_selectors()
        self._watch = progress.RateWatch(spec)
        self._rate = plan.nominal_lr
        first = self._per_member(lambda p: pure.init(plan, p))(self._leaves())
        self.state: OptiframeState = sharding.beside(first, self._leaves())
        # The state is ours to donate; the user may still hold the parameters.
        self._compiled_step = jax.jit(self.pure_step, donate_argnums=2)

    @property
    def plan(self) -> Plan:
        return self._plan

    def pure_step(
        self, params: list[Array], grads: list[Any], state: OptiframeState, active: Array
    ) -> Any:
        """New parameters, new state and the skip flag; for use inside a larger compiled step."""

        def one(params: Any, grads: Any, state: OptiframeState, active: Array) -> Any:
            enabled = True if active is None else active
            store, state, skipped = pure.step(self._plan, params, grads, state, enabled)
            return store.params, state, jnp.asarray(skipped)

        return self._per_member(one)(params, grads, state, active)

    def _per_member(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function if self.members is None else jax.vmap(function)

    def _tree(self) -> Any:
        return self.params

    def _leaves(self) -> list[Array]:
        return [jnp.asarray(leaf) for leaf in jax.tree.leaves(self._tree())]

    def _set(self, leaves: Sequence[Array]) -> None:
        if hasattr(self.params, "assign_leaves"):  # An approximator's view of its network.
            self.params.assign_leaves(leaves)
        else:
            self.params = self.shaped(leaves)

    def step(self, grads: Any, active: np.ndarray | None) -> None:
        if grads is None:
            raise TypeError("step needs the gradients; only torch keeps them on the parameters")
        grads = self.flatten(grads)
        for info, grad in zip(self._plan.infos, grads, strict=True):
            if grad is not None:
                check_shape(info, np.shape(grad), self.members, "gradient")
        leaves, self.state, skipped = self._compiled_step(self._leaves(), grads, self.state, active)
        self._set(leaves)
        if self._plan.spec.on_nonfinite != "ignore" and np.any(np.asarray(skipped)):
            progress.report_skip(self._plan, int(self.state.counters["skipped"].max()))

    def flatten(self, tree: Any) -> list[Array]:
        by_position = isinstance(tree, list) and not any(
            isinstance(x, (dict, list, tuple)) for x in tree
        )
        return trees.align(tree if by_position else named_leaves(tree), self._names)

    def differentiate(self, loss_fn: Callable[..., Array], args: Sequence[Any]) -> tuple[Any, Any]:
        (_, loss), grads = jax.value_and_grad(_summed(loss_fn), has_aux=True)(self.params, *args)
        return loss, grads

    def arrays(self) -> list[Array]:
        return self._leaves()

    def assign(self, arrays: Sequence[Array]) -> None:
        self._set([_like(new, old) for new, old in zip(arrays, self._leaves(), strict=True)])

    def averages(self) -> list[Array]:
        return pure.averages(self._plan, self._leaves(), self.state)

    def shaped(self, arrays: Sequence[Array]) -> Any:
        return jax.tree.structure(self.params).unflatten(arrays)

    def counters(self) -> Counters:
        return self.state.counters

    def advance(self, amounts: Mapping[str, int]) -> None:
        self.state = pure.advance(self.state, amounts)

    def resync(self) -> None:
        self.state = pure.resync(self._plan, self._leaves(), self.state)

    def get_rate(self) -> float:
        return self._rate

    def set_rate(self, rate: float) -> None:
        if rate != self._rate:
            self._watch.changed()
        self._rate, self.state = rate, self.native.with_lr(self.state, rate)

    def snapshot(self) -> Snapshot:
        counters, slots, _ = jax.tree.map(np.array, self.state)
        return Snapshot(counters, [slots.get(info.name, {}) for info in self._plan.infos])

    def restore(self, snapshot: Snapshot) -> None:
        slots = {
            info.name: own
            for info, own in zip(self._plan.infos, snapshot.slots, strict=True)
            if own
        }
        self.state = jax.tree.map(
            _like, OptiframeState(snapshot.counters, slots, self.state.lr), self.state
        )


class NnxDriver(JaxDriver):
    """Optimizes the model's `nnx.Param`s in place."""

    def _tree(self) -> Any:
        nnx = sys.modules["flax.nnx"]
        return nnx.state(self.params, nnx.Param)

    def _set(self, leaves: Sequence[Array]) -> None:
        sys.modules["flax.nnx"].update(
            self.params, jax.tree.structure(self._tree()).unflatten(leaves)
        )

    def differentiate(self, loss_fn: Callable[..., Array], args: Sequence[Any]) -> tuple[Any, Any]:
        differentiated = sys.modules["flax.nnx"].value_and_grad(_summed(loss_fn), has_aux=True)
        (_, loss), grads = differentiated(self.params, *args)
        return loss, grads

    def shaped(self, arrays: Sequence[Array]) -> Any:
        return dict(zip(self._names, arrays, strict=True))


def _summed(loss_fn: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    def summed(params: Any, *args: Any) -> tuple[Array, Array]:
        loss = loss_fn(params, *args)
        return jnp.sum(loss), loss

    return summed


def _like(new: Array, old: Array) -> Array:
    """A copy of `new` with the dtype of `old` and, if `old` is committed, its sharding."""
    copy = jnp.array(new, old.dtype, copy=True)
    return jax.device_put(copy, old.sharding) if old.committed else copy
