"""The optax transformation that runs a spec."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optiframe.base.ops import Array
from optiframe.chain import Plan, State, life, progress
from optiframe.chain.storage import ArrayStorage
from optiframe.errors import OptiframeWarning
from optiframe.spec import Spec
from optiframe_jax import param_states, pure
from optiframe_jax.describe import describe, named_leaves
from optiframe_jax.ops import JaxOps, report_skip
from optiframe_jax.pure import OptiframeState
from optiframe_jax.step import executor


class Transformation(optax.GradientTransformationExtraArgs):
    """An optax transformation, with pure functions for what optax has no place for.

    Each takes the whole optimizer state, even if this transformation is inside an `optax.chain`.
    """

    spec: Spec

    def average(self, state: Any, params: Any) -> Any:
        """The averaged weights, shaped like `params` and in at least float32."""
        Plan(self.spec, describe(params)).require_average()
        storage, xp = self._storage(find(state), params), JaxOps()
        found = life.averages(storage) if storage.plan.has_average else storage.read_params()
        ours = {info.name: x for info, x in zip(storage.plan.infos, found, strict=True)}
        every = named_leaves(params).items()
        values = [ours[n] if n in ours else xp.copy(xp.widen(jnp.asarray(x))) for n, x in every]
        return jax.tree.structure(params).unflatten(values)

    def metrics(self, state: Any) -> dict[str, Array]:
        """Updates done and skipped, and the last update's rate and gradient norm."""
        return progress.metrics(JaxOps(), pure.run_counters(find(state)))

    def advance(
        self, state: Any, *, timesteps: Array = 0, episodes: Array = 0, tokens: Array = 0
    ) -> Any:
        """The state after adding to the counts that schedules may use as their unit."""
        amounts = {"timesteps": timesteps, "episodes": episodes, "tokens": tokens}
        old = find(state)
        changed = progress.advanced(old.counters, amounts).items()
        counters = {name: jnp.asarray(x, old.counters[name].dtype) for name, x in changed}
        return replace(state, old._replace(counters=old.counters | counters))

    def resync(self, state: Any, params: Any) -> Any:
        """The state with the slow weights and the average restarted from `params`."""
        storage = self._storage(old := find(state), params)
        life.resync(storage)
        return replace(state, pure.pack(storage.plan, storage.state, old))

    def with_lr(self, state: Any, lr: Array) -> Any:
        """The state with another nominal rate. A schedule keeps its shape on top of it."""
        if isinstance(lr, (int, float)):
            progress.checked_rate(lr)
        old = find(state)
        return replace(state, old._replace(lr=jnp.full_like(old.lr, lr)))

    def migrate(self, saved: Any, fresh: Any) -> Any:
        """`fresh`, a tree that holds a new state, with the values of one saved by any release.

        `saved` is what orbax restores when it is given no target.
        """
        return param_states.migrate(saved, fresh)

    def _storage(self, state: OptiframeState, params: Any) -> ArrayStorage:
        """Further parameters are fine: `optax.partition` gives them to other transformations."""
        leaves, held = named_leaves(params), pure.by_name(state)
        if missing := sorted(held.keys() - leaves.keys()):
            raise ValueError(f"the parameters lack {missing}; pass the tree that `init` was given")
        plan = Plan(self.spec, [info for info in describe(params) if info.name in held])
        arrays = [jnp.asarray(leaves[info.name]) for info in plan.infos]
        return ArrayStorage(JaxOps(), plan, arrays, state=pure.unpack(plan, state))


def create(spec: Spec) -> Transformation:
    def init(params: Any) -> OptiframeState:
        plan = Plan(spec, describe(params))
        if plan.infos:
            plan.check_selectors()
        return pure.init(plan, params)

    def update(
        updates: Any, state: OptiframeState, params: Any = None, **_: Any
    ) -> tuple[Any, OptiframeState]:
        grads = named_leaves(updates)
        plan = Plan(spec, describe(updates if params is None else params))
        names = [info.name for info in plan.infos]
        if unknown := grads.keys() - set(names):
            raise ValueError(
                f"the gradients hold {sorted(unknown)}, but the parameters are {names}"
            )
        if not names:
            return updates, state
        if len(grads) < len(names) and spec.count != "shared" and isinstance(state.slots, dict):
            warnings.warn(
                "this state is of format 1, with one count for all parameters. To count for each, "
                "call tx.migrate(state, tx.init(params)).",
                OptiframeWarning,
                stacklevel=2,
            )
        old = pure.unpack(plan, state)
        if params is None:
            _require_no_params(plan, old)
            params = jax.tree.map(jnp.zeros_like, updates)
        leaves, structure = jax.tree.flatten(params)
        new = executor.step(plan, leaves, list(map(grads.get, names)), old, state.lr)
        report_skip(plan, new.skipped)
        pairs = zip(new.changes, leaves, strict=True)
        changes = [jnp.zeros_like(p) if change is None else change for change, p in pairs]
        shape = jax.tree.structure(updates) if len(grads) == len(names) else structure
        return shape.unflatten(changes), pure.pack(plan, new.state, state)

    transformation = Transformation(init, update)
    transformation.spec = spec
    return transformation


def _require_no_params(plan: Plan, state: State) -> None:
    """optax lets `update` go without the parameters if the result does not depend on them."""
    shapes = [jax.ShapeDtypeStruct(info.shape, jnp.float32) for info in plan.infos]

    def results(params: list[Array], grads: list[Array], state: State) -> Any:
        return executor.step(plan, params, grads, state, 1.0)[1:3]

    jaxpr = jax.make_jaxpr(results)(shapes, shapes, state).jaxpr
    tainted = set(map(id, jaxpr.invars[: len(shapes)]))
    for equation in jaxpr.eqns:
        if not tainted.isdisjoint(map(id, equation.invars)):
            tainted.update(map(id, equation.outvars))
    if not tainted.isdisjoint(map(id, jaxpr.outvars)):
        raise ValueError(
            f"this optiframe spec ({plan.spec.name}) reads the parameters: "
            "call update(grads, state, params)"
        )


def _is_ours(node: Any) -> bool:
    return isinstance(node, OptiframeState)


def find(state: Any) -> OptiframeState:
    found = list(filter(_is_ours, jax.tree.leaves(state, is_leaf=_is_ours)))
    if len(found) != 1:
        raise ValueError(f"expected the state of one optiframe transformation, found {len(found)}")
    # nnx.Optimizer wraps each array in a Variable.
    arrays = jax.tree.leaves(found[0])
    return jax.tree.structure(found[0], is_leaf=lambda x: hasattr(x, "shape")).unflatten(arrays)


def replace(state: Any, new: OptiframeState) -> Any:
    arrays = jax.tree.leaves(new)
    return jax.tree.map(
        lambda node: jax.tree.structure(node).unflatten(arrays) if _is_ours(node) else node,
        state,
        is_leaf=_is_ours,
    )
