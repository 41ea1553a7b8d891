"""The core's step and first state on JAX's arrays, for a caller to compile."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optiframe.base.ops import Array
from optiframe.params import check_shape
from optiframe.plan.plan import Plan
from optiframe.state.constraints import Constraints
from optiframe.state.storage import State
from optiframe.state.written import Written
from optiframe.step import totals
from optiframe.step.run import Stepped, pure_step
from optiframe_jax import ops
from optiframe_jax.ops import JaxOps
from optiframe_jax.step import in_turn, owners, sharding
from optiframe_jax.step.blocks import MeshOps


def _array(param: Any) -> Array:
    """optax's `init` also takes shapes."""
    if isinstance(param, jax.ShapeDtypeStruct):
        return jnp.zeros(param.shape, param.dtype, device=param.sharding)
    return jnp.asarray(param)


def first_state(plan: Plan, params: Sequence[Array], members: int | None = None) -> State:
    params = list(map(_array, params))
    for index in plan.trained:
        if not jnp.issubdtype(params[index].dtype, jnp.floating):
            raise TypeError(
                f"{plan.infos[index].name} has dtype {params[index].dtype}; "
                "only real floating point is supported"
            )
    state = State.first(JaxOps(), plan, params, members)
    for index, (cohort, slots) in enumerate(zip(plan.cohort_of, state.slots, strict=True)):
        for name in plan.scales(index):
            slots[name] = sharding.by_blocks(slots[name], params[index])
        if cohort and cohort.canonical:
            for name, slot in plan.declared(index).items():
                if slot.shape is not None and name in slots:
                    slots[name] = sharding.spread_like(slots[name], params[index])
    # A `scan` inside `shard_map` needs the types that an update will give the arrays.
    if plan.needs_norm or totals.rounds(plan) or plan.needs_loss:
        varying: State = sharding.varying_like(state, [params[index] for index in plan.trained])
        return varying
    pairs = zip(state.slots, params, strict=True)
    return state._replace(slots=[sharding.varying_like(slots, [x]) for slots, x in pairs])


def step(
    plan: Plan,
    params: Sequence[Array],
    grads: Sequence[Any],
    state: State,
    written: Written,
    active: Array = True,
    constraints: Constraints | None = None,
    is_trial: bool = False,
) -> Stepped:
    """Run the core's step on one model. For an ensemble, the caller applies `vmap`.

    A trial is traced to see what the arithmetic reads, so it does nothing for the sake of a mesh.
    """
    for info, grad in zip(plan.infos, grads, strict=True):
        if grad is not None:
            check_shape(info, jnp.shape(grad), None, "gradient")
    arrays = jax.tree.map(jnp.asarray, (list(params), list(grads), state, written))
    whole = None if is_trial else sharding.whole_mesh(arrays[0])
    xp = JaxOps() if whole is None else MeshOps(whole.size)
    xp.narrow = arrays[2].counters["step"].dtype.itemsize < 8  # Keras's count is always 32-bit.
    run: Callable[..., Stepped]
    run = functools.partial(pure_step, xp, plan, active=active, constraints=constraints)
    # On explicit axes, JAX refuses matrix products, the cutting of a shard into blocks, and under
    # `vmap` the branch that starts copies.
    is_refused = any(x.canonical or x.copies or x.precision == "8bit" for x in plan.cohorts)
    mesh = sharding.explicit_mesh(params) if is_refused else None
    if whole is not None and any(map(owners.may_have_matrix_calls, plan.cohorts)):
        mesh = whole if whole.explicit_axes else None
        specs = [jax.typeof(x).sharding.spec for x in arrays[0]]
        make = functools.partial(owners.OwnerExecutor, mesh=whole, specs=specs)
        run = functools.partial(run, make_executor=make)
    elif in_turn.is_needed(plan, arrays[0]):
        run = functools.partial(run, make_executor=in_turn.InTurnExecutor)
    if mesh is not None:
        run = sharding.automatic(run, mesh, Stepped(arrays[0], arrays[0], arrays[2], 0))
    with ops.full_products():
        return run(*arrays)
