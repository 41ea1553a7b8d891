"""The written settings in an optax state. Whatever is not written follows the spec of the call.

The rate is the state's `lr`, as in format 1, where it may be restored or replaced unannounced. So
the table keeps in its place the rate that `lr` started from.
"""

import jax.numpy as jnp
import numpy as np

from optiframe.base.ops import Array
from optiframe.base.traced import Traced
from optiframe.chain import Plan
from optiframe.chain.table import (
    TAG,
    VALUE,
    aligned,
    as_typed,
    bases,
    from_table,
    read_table,
    tag,
    to_table,
)
from optiframe.chain.written import Settings, Written
from optiframe.errors import SpecError
from optiframe_jax.ops import JaxOps, like
from optiframe_jax.param_states import TABLE, ParamStates
from optiframe_jax.pure import OptiframeState

NEEDS_FORMAT_2 = "this state is of format 1: call tx.migrate(state, tx.init(params)) first"


def _table(state: OptiframeState) -> Array | None:
    return state.slots.tallies[TABLE] if isinstance(state.slots, ParamStates) else None


def written(plan: Plan, state: OptiframeState) -> Written:
    xp, table = JaxOps(), _table(state)
    rate = xp.real(jnp.asarray(state.lr))
    if table is None:
        return Written({} if plan.settings["lr"].is_traced else {"lr": rate})
    table = jnp.asarray(table)
    values, flags, complements = read_table(xp, plan, table)
    start = xp.real(table[..., VALUE, 0])
    is_written = (table[..., TAG, 0] > 0) | (rate != start)
    # The difference is 0, but it carries the gradient with respect to `state.lr`.
    rate = jnp.where(is_written, rate, plan.nominal_lr + (rate - start))
    flags = {**flags, "lr": is_written} if "lr" in flags else flags
    return Written({**values, "lr": rate}, flags, complements)


def readable(plan: Plan, state: OptiframeState) -> Settings:
    table, rate = _table(state), np.asarray(state.lr)
    settings = {} if table is None else from_table(plan, np.asarray(table))
    if table is None or "lr" in settings or rate != table[VALUE, 0]:
        settings["lr"] = as_typed(rate) if rate.itemsize < 8 else float(rate)
    return settings


def replaced(plan: Plan, state: OptiframeState, settings: Settings) -> OptiframeState:
    """With just these written."""
    rate = like(settings.get("lr", plan.nominal_lr), state.lr)
    if (old := _table(state)) is None:
        return updated(plan, state._replace(lr=rate), settings)
    table = to_table(plan, settings)
    table[VALUE, 0] = settings.get("lr", plan.nominal_lr)
    return _with_table(state._replace(lr=rate), like(table, old))


def updated(plan: Plan, state: OptiframeState, changes: Settings) -> OptiframeState:
    """With these written too. Each is a number, a `Traced`, a vector for a stack of states, or None
    for the spec's."""
    values = {key: x.array if isinstance(x, Traced) else x for key, x in changes.items()}
    if "lr" in values:
        rate = plan.nominal_lr if values["lr"] is None else values["lr"]
        state = state._replace(lr=jnp.full_like(state.lr, rate))
    if (old := _table(state)) is None:
        if others := sorted(values.keys() - {"lr"}):
            raise SpecError(f"{others[0]}: {NEEDS_FORMAT_2}.")
        return state
    if old.shape[-1] < len(plan.settings):
        raise ValueError("the state was made for a spec with fewer settings, and has no room")
    table, columns = jnp.asarray(old), list(plan.settings)
    if values.keys() != {"lr"}:  # The rate's column is the first under any spec.
        rest = aligned(JaxOps(), plan, table)[..., 1:]
        table = table.at[..., 1:].set(0).at[..., 1 : len(columns)].set(rest)
    for key, x in values.items():
        cells = (
            (0, 0, plan.nominals[key], 0) if x is None else (tag(key), bases(plan)[key], x, 1 - x)
        )
        column = jnp.stack([jnp.full(table.shape[:-2], cell, table.dtype) for cell in cells], -1)
        table = table.at[..., columns.index(key)].set(column)
    return _with_table(state, table)


def _with_table(state: OptiframeState, table: Array) -> OptiframeState:
    fields = state.slots.fields()
    return state._replace(
        slots=ParamStates(**fields | {"tallies": fields["tallies"] | {TABLE: table}})
    )
