"""`optiframe.Optimizer` on JAX, for a tree of arrays or an NNX model."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optiframe.backend import Attached, Driver
from optiframe.base import trees
from optiframe.base.ops import Array
from optiframe.chain import Plan, State
from optiframe.chain.storage import ArrayStorage
from optiframe.chain.table import read_table, to_table
from optiframe.chain.written import Settings, Written
from optiframe.params import ParamInfo
from optiframe.spec import Spec
from optiframe_jax import ops, pure, settings, transformation, within
from optiframe_jax.describe import describe, named_leaves
from optiframe_jax.step import executor, sharding


def _nnx(params: Any) -> Any:
    """flax's `nnx` if `params` is a model of its, or else None."""
    nnx = sys.modules.get("flax.nnx")
    return nnx if isinstance(params, getattr(nnx, "Module", ())) else None


def _is_state_view(params: Any) -> bool:
    """Whether it is a network adapter's mapping of its variables, which changes as they do."""
    return hasattr(params, "assign_leaves")


def _arrays(params: Any) -> Any:
    nnx = _nnx(params)
    return nnx.state(params, nnx.Param) if nnx else params


class JaxStorage(ArrayStorage):
    """An NNX model's `nnx.Param`s change in place. A tree is replaced."""

    like = staticmethod(ops.like)

    @functools.cached_property
    def table(self) -> Array:
        """The settings, as a compiled step takes them."""
        with jax.ensure_compile_time_eval():
            return jnp.asarray(to_table(self.plan, self.settings, self.lead), self.xp.wide)

    def write_settings(self, written: Sequence[Settings]) -> None:
        super().write_settings(written)
        vars(self).pop("table", None)

    def read_params(self) -> list[Array]:
        return [jnp.asarray(leaf) for leaf in jax.tree.leaves(_arrays(self.tree))]

    def replace_params(self, arrays: Sequence[Array]) -> None:
        if _is_state_view(self.tree):
            self.tree.assign_leaves(arrays)
        elif nnx := _nnx(self.tree):
            nnx.update(self.tree, jax.tree.structure(_arrays(self.tree)).unflatten(arrays))
        else:
            self.tree = jax.tree.structure(self.tree).unflatten(arrays)


class JaxDriver(Driver):
    storage: JaxStorage

    def __init__(
        self, spec: Spec, params: Any, members: int | None, infos: Sequence[ParamInfo] | None
    ) -> None:
        self.native, leaves = transformation.create(spec), named_leaves(_arrays(params))
        self._names, arrays = list(leaves), list(map(jnp.asarray, leaves.values()))
        infos = infos or describe(_arrays(params), members)
        plan = Plan(spec, infos, dtypes=[x.dtype for x in arrays])
        plan.check_selectors()
        state = sharding.beside(executor.first_state(plan, arrays, members), arrays)
        self.storage = JaxStorage(ops.JaxOps(), plan, params, members, state)
        # The state is ours to donate; the user may still hold the parameters.
        self._compiled_step = jax.jit(self._step_by_table, donate_argnums=2)

    @property
    def params(self) -> Any:
        tree = self.storage.tree
        return dict(tree) if _is_state_view(tree) else tree

    def __reduce__(self) -> tuple[Any, ...]:
        make, (spec, _, *rest), saved = super().__reduce__()
        return make, (spec, self.storage.tree, *rest), saved

    def written(self, table: Array) -> Written:
        """From `storage.table`, inside a compiled function."""
        return read_table(ops.JaxOps(), self.plan, table)

    def _step_by_table(self, params: Any, grads: Any, state: State, table: Any, active: Any) -> Any:
        return self.pure_step(params, grads, state, self.written(table), active)

    def pure_step(
        self, params: Any, grads: Any, state: State, written: Written, active: Array
    ) -> Any:
        """New parameters, new state and what `report_skip` takes; for a larger compiled step."""

        def one(params: Any, grads: Any, state: State, written: Written, active: Array) -> Any:
            enabled = True if active is None else active
            new = executor.step(self.plan, params, grads, state, written, enabled)
            return new.params, new.state, new.skipped

        every = one if self.storage.members is None else jax.vmap(one)
        params, state, skipped = every(params, grads, state, written, active)
        return params, state, jnp.max(skipped)

    def step(self, grads: Sequence[Any] | None, active: np.ndarray | None) -> None:
        storage = self.storage
        params, storage.state, skipped = self._compiled_step(
            storage.read_params(), grads, storage.state, storage.table, active
        )
        storage.replace_params(params)
        ops.report_skip(self.plan, skipped)

    def flatten(self, tree: Any, what: str) -> list[Array]:
        flat = isinstance(tree, list) and not any(isinstance(x, (dict, list, tuple)) for x in tree)
        return trees.align(tree if flat else named_leaves(tree), self._names, what)

    def shaped(self, arrays: Sequence[Array]) -> Any:
        if _nnx(self.params) or _is_state_view(self.storage.tree):
            return dict(zip(self._names, arrays, strict=True))
        return jax.tree.structure(self.params).unflatten(arrays)

    def differentiate(self, loss_fn: Callable[..., Array], args: Sequence[Any]) -> tuple[Any, Any]:
        differentiated = (_nnx(self.params) or jax).value_and_grad(_summed(loss_fn), has_aux=True)
        (_, loss), grads = differentiated(self.params, *args)
        return loss, grads


def attach(optimizer: Any, model: Any, state: Any) -> Attached:
    if not isinstance(optimizer, transformation.Transformation):
        raise TypeError(f"expected the result of to_optax, got a {type(optimizer).__name__}")
    if state is None:
        raise TypeError("an optax transformation holds no state: pass it as state=")
    driver, (old, *others) = JaxDriver(optimizer.spec, model, None, None), within.find(state, None)
    if others:
        raise ValueError(
            f"expected the state of one optiframe transformation, found {1 + len(others)}"
        )
    storage, plan = driver.storage, driver.plan
    held, names = pure.unpack(plan, old), {info.name for info in plan.infos}
    shapes = [jax.tree.map(np.shape, x) for x in (held, storage.state)]
    if shapes[0] != shapes[1] or not names.issuperset(pure.by_name(old)):
        raise ValueError("the state was made for other parameters or another spec")
    storage.state, storage.settings = held, settings.readable(plan, old)

    def result() -> tuple[Any, Any]:
        new = settings.replaced(plan, pure.pack(plan, storage.state, old), storage.settings)
        return driver.params, within.mapped(lambda _: new, state, None)

    return Attached(driver, plan.infos, result)


def _summed(loss_fn: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    def summed(params: Any, *args: Any) -> tuple[Array, Array]:
        loss = loss_fn(params, *args)
        return jnp.sum(loss), loss

    return summed
