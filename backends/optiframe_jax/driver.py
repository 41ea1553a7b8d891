"""`optiframe.Optimizer` on JAX, for a tree of arrays or an NNX model."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optiframe.backend import Driver, Listing
from optiframe.backend.driver import Arrays, Untrained
from optiframe.base import trees
from optiframe.base.ops import Array
from optiframe.params import ParamInfo
from optiframe.plan.plan import Plan
from optiframe.spec import Spec
from optiframe.state import buffers
from optiframe.state.storage import ArrayStorage, Pin, State
from optiframe.state.table import read_table, to_table
from optiframe.state.written import Settings, Written
from optiframe_jax import equinox, ops, optimizer
from optiframe_jax.describe import describe, named_leaves
from optiframe_jax.state import untrained
from optiframe_jax.state.buffers import JaxBuffers, of_nnx
from optiframe_jax.step import alarms, executor, masks, sharding
from optiframe_jax.step.solving import hessian_products

_STATISTICS = "batch_stats"


def _nnx(params: Any) -> Any:
    """The module `flax.nnx` if `params` is an NNX model, or else None."""
    nnx = sys.modules.get("flax.nnx")
    return nnx if isinstance(params, getattr(nnx, "Module", ())) else None


def _is_state_view(params: Any) -> bool:
    """Whether `params` is a network adapter's live view of its variables."""
    return hasattr(params, "assign_leaves")


def trainable(params: Any) -> Any:
    nnx = _nnx(params)
    return nnx.state(params, nnx.Param) if nnx else equinox.trained(params)


def _order_of_use(params: Any, names: Sequence[str]) -> list[str]:
    """The order in which flax's `init` filled its dicts, or [] if JAX has since sorted them."""
    if not isinstance(params, Mapping) or _is_state_view(params):
        return []
    # The order matters only for layers with numbered names.
    if not any(re.search(r"_\d+/", name) for name in names):
        return []
    found = list(trees.flatten(params))
    return found if found != list(names) and set(found) == set(names) else []


def listing(params: Any, members: int | None) -> Listing:
    """Only shapes and dtypes are read, so `params` may be the result of `jax.eval_shape`."""
    arrays = trainable(params)
    return Listing(describe(arrays, members), [*map(jnp.result_type, jax.tree.leaves(arrays))])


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
        return [jnp.asarray(leaf) for leaf in jax.tree.leaves(trainable(self.tree))]

    def replace_params(self, arrays: Sequence[Array]) -> None:
        if _is_state_view(self.tree):
            self.tree.assign_leaves(arrays)
        elif nnx := _nnx(self.tree):
            nnx.update(self.tree, jax.tree.structure(trainable(self.tree)).unflatten(arrays))
        else:
            self.tree = equinox.with_trained(self.tree, arrays)

    def redescribe(self, infos: Sequence[ParamInfo], pin: Pin | None = None) -> None:
        super().redescribe(infos)
        self.state = sharding.beside(self.state, self.read_params())


class JaxDriver(Driver):
    storage: JaxStorage

    def __init__(
        self,
        spec: Spec,
        params: Any,
        members: int | None,
        infos: Sequence[ParamInfo] | None,
        checked: bool = False,
    ) -> None:
        self.native, leaves = optimizer.create(spec), named_leaves(trainable(params))
        self._names, arrays = list(leaves), list(map(jnp.asarray, leaves.values()))
        self._used = _order_of_use(params, self._names)
        infos = infos or describe(trainable(params), members)
        plan = Plan(
            masks.resolved(spec, trainable(params)), infos, dtypes=[x.dtype for x in arrays]
        )
        if not checked:
            plan.check_selectors()
        state = sharding.beside(executor.first_state(plan, arrays, members), arrays)
        self.storage = JaxStorage(ops.JaxOps(), plan, params, members, state)
        # The state is ours to donate; the user may still hold the parameters.
        # jit remembers a function's traces, so a plan that a load brings needs a new function.
        self._compiled_step = functools.lru_cache(1)(
            lambda plan: jax.jit(functools.partial(self._step_by_table), donate_argnums=2)
        )
        self.beside: dict[str, Any] = {}
        """flax's other collections, if the parameters came as `params` among them."""

    @property
    def params(self) -> Any:
        tree = self.storage.tree
        return dict(tree) if _is_state_view(tree) else tree

    def __reduce__(self) -> tuple[Any, ...]:
        make, (spec, _, *rest), saved = super().__reduce__()
        return make, (spec, self.storage.tree, *rest), saved

    def statistics(self) -> dict[str, Array]:
        nnx = _nnx(tree := self.storage.tree)
        apart = named_leaves(
            nnx.state(tree, nnx.BatchStat) if nnx else self.beside.get(_STATISTICS)
        )
        found = {name: x for name, x in apart.items() if name.endswith(("/mean", "/var"))}
        pairs = () if nnx else zip(self.plan.described, self.storage.read_params(), strict=True)
        return found | {info.name: x for info, x in pairs if (info.unpinned or info).is_statistic}

    def write_statistics(self, values: Mapping[str, np.ndarray]) -> None:
        if nnx := _nnx(tree := self.storage.tree):
            nnx.update(tree, untrained.written(nnx.state(tree, nnx.Not(nnx.Param)), values))
        elif self.beside:
            for collection, names in self._names_beside().items():
                own = {name: values[known] for name, known in names.items() if known in values}
                self.beside[collection] = untrained.written(self.beside[collection], own)
        elif values:
            self.storage.tree = untrained.written(tree, values)

    def untrained(self) -> Untrained:
        leaves: dict[str, Any] = {}
        random: dict[str, Any] = {}
        if nnx := _nnx(tree := self.storage.tree):
            held = nnx.Not((nnx.Param, nnx.Intermediate))  # What a call has sown is its output.
            random, leaves = map(named_leaves, nnx.state(tree, nnx.RngState, held))
        elif equinox.has_modules(tree):
            arrays = {name: x for name, x in named_leaves(tree).items() if untrained.is_array(x)}
            leaves = {name: x for name, x in arrays.items() if name not in self._names}
        for collection, names in self._names_beside().items():
            leaves |= {names[name]: x for name, x in named_leaves(self.beside[collection]).items()}
        statistics = self.statistics()
        return untrained.sorted_out(
            {n: x for n, x in leaves.items() if n not in statistics}, random
        )

    def _names_beside(self) -> dict[str, dict[str, str]]:
        """A unique name for each leaf of each collection. The name starts with the leaf's layer."""
        found: dict[str, dict[str, str]] = {}
        taken = set(self._names)
        for collection in sorted(
            self.beside.keys() - {"params", "intermediates"}, key=lambda x: (x != _STATISTICS, x)
        ):
            names = named_leaves(self.beside[collection])
            found[collection] = {x: f"{x}:{collection}" if x in taken else x for x in names}
            taken.update(names)
        return found

    def follow_buffers(self, source: Any) -> None:
        if source is not None:
            self.storage.buffers = JaxBuffers(source, source)
        elif nnx := _nnx(self.storage.tree):
            self.storage.buffers = JaxBuffers(None, of_nnx(nnx, self.storage.tree))
        else:
            raise buffers.without_a_model()

    def order_of_use(self) -> Sequence[str]:
        return self._used

    def full_products(self) -> contextlib.AbstractContextManager[None]:
        return ops.full_products()

    def written(self, table: Array) -> Written:
        """Read the written settings from `storage.table`, inside a compiled function."""
        return read_table(ops.JaxOps(), self.plan, table)

    def _step_by_table(self, params: Any, grads: Any, state: State, table: Any, active: Any) -> Any:
        return self.pure_step(params, grads, state, self.written(table), active)

    def pure_step(
        self, params: Any, grads: Any, state: State, written: Written, active: Array
    ) -> Any:
        """A step to trace. It returns the parameters, the state and what `report_skip` takes."""

        def one(params: Any, grads: Any, state: State, written: Written, active: Array) -> Any:
            enabled = True if active is None else active
            new = executor.step(self.plan, params, grads, state, written, enabled)
            return new.params, new.state, new.skipped

        every = one if self.storage.members is None else jax.vmap(one)
        params, state, skipped = every(params, grads, state, written, active)
        return params, state, jnp.max(skipped)

    def step(self, grads: Sequence[Any] | None, active: np.ndarray | None) -> None:
        storage = self.storage
        with buffers.following(storage):
            params, storage.state, skipped = self._compiled_step(storage.plan)(
                storage.read_params(), grads, storage.state, storage.table, active
            )
            storage.replace_params(params)
        alarms.report_skip(self.plan, skipped, grads or ())

    def flatten(self, tree: Any, what: str) -> list[Array]:
        flat = isinstance(tree, list) and not any(isinstance(x, (dict, list, tuple)) for x in tree)
        return trees.align(tree if flat else named_leaves(equinox.trained(tree)), self._names, what)

    def shaped(self, arrays: Sequence[Array]) -> Any:
        if _nnx(self.params) or _is_state_view(self.storage.tree):
            return dict(zip(self._names, arrays, strict=True))
        return equinox.with_trained(self.params, arrays)

    def differentiate(self, loss_fn: Callable[..., Array], args: Sequence[Any]) -> tuple[Any, Any]:
        value_and_grad = (_nnx(self.params) or jax).value_and_grad
        if equinox.has_modules(self.params):
            value_and_grad = sys.modules["equinox"].filter_value_and_grad
        (_, loss), grads = value_and_grad(_summed(loss_fn), has_aux=True)(self.params, *args)
        return loss, grads

    def curvature(
        self, function: Callable[..., Array], args: Sequence[Any]
    ) -> Callable[[Arrays], Arrays]:
        def value(arrays: list[Array]) -> Array:
            if nnx := _nnx(self.params):
                graph, state, rest = nnx.split(self.params, nnx.Param, ...)
                state = jax.tree.structure(state).unflatten(arrays)
                return function(nnx.merge(graph, state, rest, copy=True), *args)
            return function(self.shaped(arrays), *args)

        return hessian_products(value, self.storage.read_params())


def _summed(loss_fn: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    def summed(params: Any, *args: Any) -> tuple[Array, Array]:
        loss = loss_fn(params, *args)
        return jnp.sum(loss), loss

    return summed
