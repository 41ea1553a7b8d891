"""The optimizer's state on JAX, and pure functions over it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optiframe.chain import Counters, ListStore, Plan, progress, run_step
from optiframe.driver import check_shape
from optiframe.ops import Array
from optiframe.rules import Slots
from optiframe_jax import sharding
from optiframe_jax.ops import JaxOps


class OptiframeState(NamedTuple):
    """Arrays only. Slots are keyed by parameter name, and `lr` is the nominal rate."""

    counters: Counters
    slots: dict[str, Slots]
    lr: Array


def init(plan: Plan, params: Sequence[Array]) -> OptiframeState:
    xp = JaxOps()
    counters = {
        name: jnp.array(value, xp.integer if isinstance(value, int) else xp.wide)
        for name, value in plan.first_counters().items()
    }
    slots = {}
    for index, (info, param) in enumerate(zip(plan.infos, map(jnp.asarray, params), strict=True)):
        if plan.cohort_of[index] and not jnp.issubdtype(param.dtype, jnp.floating):
            raise TypeError(
                f"{info.name} has dtype {param.dtype}; only real floating point is supported"
            )
        if own := plan.first_slots(xp, index, param):
            slots[info.name] = own
    return OptiframeState(counters, slots, jnp.array(plan.nominal_lr, xp.wide))


def step(
    plan: Plan,
    params: Sequence[Array],
    grads: Sequence[Array | None],
    state: OptiframeState,
    active: Array = True,
) -> tuple[ListStore, OptiframeState, Array]:
    """The new parameters and their changes, the new state, and whether the update was skipped."""
    mesh = sharding.explicit_mesh(params) if any(c.rule.canonical for c in plan.cohorts) else None
    if mesh is None:
        return _step(plan, params, grads, state, active)

    def as_trees(*args: Any) -> Any:
        store, state, skipped = _step(plan, *args)
        return store.params, store.changes, state, jnp.asarray(skipped)

    automatic = sharding.automatic(as_trees, mesh, (list(params), list(params), state, False))
    params, changes, state, skipped = automatic(params, grads, state, active)
    store = ListStore(params, [state.slots.get(info.name, {}) for info in plan.infos])
    store.changes = changes
    return store, state, skipped


def _step(
    plan: Plan,
    params: Sequence[Array],
    grads: Sequence[Array | None],
    state: OptiframeState,
    active: Array,
) -> tuple[ListStore, OptiframeState, Array]:
    slots = [state.slots.get(info.name, {}) for info in plan.infos]
    for index, (info, grad) in enumerate(zip(plan.infos, grads, strict=True)):
        if grad is not None:
            check_shape(info, jnp.shape(grad), None, "gradient")
        if slots[index].keys() != plan.slots(index).keys():
            raise ValueError(
                f"the state of {info.name} was made for other parameters or another spec"
            )
    store = ListStore(
        [jnp.asarray(p) for p in params], [{n: jnp.asarray(x) for n, x in s.items()} for s in slots]
    )
    _fill_copies(plan, store, state.counters["step"] < 1)
    grads = [None if g is None else jnp.asarray(g) for g in grads]
    old = {name: jnp.asarray(value) for name, value in state.counters.items()}
    tick = run_step(JaxOps(), plan, store, grads, old, jnp.asarray(state.lr), active)
    new_slots = {info.name: own for info, own in zip(plan.infos, store.slots, strict=True) if own}
    return store, OptiframeState(_merged(old, tick.counters), new_slots, state.lr), tick.skips


def _fill_copies(plan: Plan, store: ListStore, unstarted: Array) -> None:
    """Weights may be loaded after `init`, so the first update takes its copies anew."""
    places = plan.copies()
    held = [store.slots[index][name] for index, name in places]

    def fresh() -> list[Array]:
        return [store.params[i].astype(x.dtype) for (i, _), x in zip(places, held, strict=True)]

    values = jax.lax.cond(unstarted, fresh, lambda: held) if places else []
    for (index, name), value in zip(places, values, strict=True):
        store.slots[index][name] = value


def advance(state: OptiframeState, amounts: Mapping[str, Array]) -> OptiframeState:
    return state._replace(
        counters=_merged(state.counters, progress.advanced(state.counters, amounts))
    )


def averages(plan: Plan, params: Sequence[Array], state: OptiframeState) -> list[Array]:
    _require_all_params(plan, state)
    xp, started, values = JaxOps(), jnp.any(state.counters["step"] > 0), []
    for index, (info, param) in enumerate(zip(plan.infos, map(jnp.asarray, params), strict=True)):
        slots = dict(state.slots.get(info.name, {}))
        for name in slots:
            if plan.slots(index)[name].start == "param":
                slots[name] = jnp.where(started, slots[name], param)
        values.append(xp.copy(plan.averaged(xp, index, param, slots)))
    return values


def resync(plan: Plan, params: Sequence[Array], state: OptiframeState) -> OptiframeState:
    _require_all_params(plan, state)
    xp, slots = JaxOps(), dict(state.slots)
    for index, (info, param) in enumerate(zip(plan.infos, params, strict=True)):
        for name in plan.following(index) if info.name in slots else ():
            slots[info.name] = slots[info.name] | {name: xp.copy(xp.widen(jnp.asarray(param)))}
    return state._replace(slots=slots)


def _require_all_params(plan: Plan, state: OptiframeState) -> None:
    """Further parameters are fine: `optax.partition` gives them to other transformations."""
    if missing := sorted(state.slots.keys() - {info.name for info in plan.infos}):
        raise ValueError(f"the parameters lack {missing}; pass the tree that `init` was given")


def _merged(old: Counters, changed: Counters) -> Counters:
    """With unchanged dtypes, which `scan` and buffer donation insist on."""
    return old | {name: jnp.asarray(value, old[name].dtype) for name, value in changed.items()}
