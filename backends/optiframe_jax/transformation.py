"""The optax transformation that runs a spec."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optiframe.chain import Plan, progress
from optiframe.ops import Array
from optiframe.spec import Spec
from optiframe_jax import pure
from optiframe_jax.describe import describe, named_leaves
from optiframe_jax.ops import raise_if
from optiframe_jax.pure import OptiframeState


class Transformation(optax.GradientTransformationExtraArgs):
    """An optax transformation, with pure functions for what optax has no place for.

    Each takes the whole optimizer state, even if this transformation is inside an `optax.chain`.
    """

    spec: Spec

    def average(self, state: Any, params: Any) -> Any:
        """The averaged weights, shaped like `params` and in at least float32."""
        plan = Plan(self.spec, describe(params))
        plan.require_average()
        leaves, structure = jax.tree.flatten(params)
        return structure.unflatten(pure.averages(plan, leaves, _find(state)))

    def metrics(self, state: Any) -> dict[str, Array]:
        """Updates done and skipped, and the last update's rate and gradient norm."""
        return progress.metrics(_find(state).counters)

    def advance(
        self, state: Any, *, timesteps: Array = 0, episodes: Array = 0, tokens: Array = 0
    ) -> Any:
        """The state after adding to the counts that schedules may use as their unit."""
        amounts = {"timesteps": timesteps, "episodes": episodes, "tokens": tokens}
        return _replace(state, lambda own: pure.advance(own, amounts))

    def resync(self, state: Any, params: Any) -> Any:
        """The state with the slow weights and the average restarted from `params`."""
        plan = Plan(self.spec, describe(params))
        return _replace(state, lambda own: pure.resync(plan, jax.tree.leaves(params), own))

    def with_lr(self, state: Any, lr: Array) -> Any:
        """The state with another nominal rate. A schedule keeps its shape on top of it."""
        if isinstance(lr, (int, float)):
            progress.checked_rate(lr)
        return _replace(state, lambda own: own._replace(lr=jnp.full_like(own.lr, lr)))


def create(spec: Spec) -> Transformation:
    def init(params: Any) -> OptiframeState:
        plan = Plan(spec, describe(params))
        plan.check_selectors()
        return pure.init(plan, jax.tree.leaves(params))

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
        if params is None:
            _require_no_params(plan, state)
            params = jax.tree.map(jnp.zeros_like, updates)
        leaves, structure = jax.tree.flatten(params)
        store, new_state, skipped = pure.step(plan, leaves, list(map(grads.get, names)), state)
        if spec.on_nonfinite == "raise":
            raise_if(skipped)
        elif not isinstance(skipped, jax.core.Tracer) and skipped:
            progress.report_skip(plan, int(new_state.counters["skipped"]))
        pairs = zip(store.changes, leaves, strict=True)
        changes = [jnp.zeros_like(p) if change is None else change for change, p in pairs]
        shape = jax.tree.structure(updates) if len(grads) == len(names) else structure
        return shape.unflatten(changes), new_state._replace(slots=state.slots | new_state.slots)

    transformation = Transformation(init, update)
    transformation.spec = spec
    return transformation


def _require_no_params(plan: Plan, state: OptiframeState) -> None:
    """optax lets `update` go without the parameters if the result does not depend on them."""
    shapes = [jax.ShapeDtypeStruct(info.shape, jnp.float32) for info in plan.infos]

    def results(params: list[Array], grads: list[Array], state: OptiframeState) -> Any:
        store, new_state, _ = pure.step(plan, params, grads, state)
        return store.changes, new_state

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


def _find(state: Any) -> OptiframeState:
    found = list(filter(_is_ours, jax.tree.leaves(state, is_leaf=_is_ours)))
    if len(found) != 1:
        raise ValueError(f"expected the state of one optiframe transformation, found {len(found)}")
    # nnx.Optimizer wraps each array in a Variable.
    arrays = jax.tree.leaves(found[0])
    return jax.tree.structure(found[0], is_leaf=lambda x: hasattr(x, "shape")).unflatten(arrays)


def _replace(state: Any, change: Callable[[OptiframeState], OptiframeState]) -> Any:
    arrays = jax.tree.leaves(change(_find(state)))
    return jax.tree.map(
        lambda node: jax.tree.structure(node).unflatten(arrays) if _is_ours(node) else node,
        state,
        is_leaf=_is_ours,
    )
