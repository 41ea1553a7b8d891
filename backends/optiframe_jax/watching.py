"""The rows of `tx.watch`, as a pytree that a compiled function can return."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optiframe.base.ops import Array
from optiframe.plan.plan import IN_A_ROW, STEP
from optiframe.state import rates
from optiframe.state.storage import Storage
from optiframe.state.watching import Row, Rows, norm, rate_and_decay
from optiframe.state.written import Written


def _flatten(rows: Rows) -> tuple[list[Any], tuple[str, ...]]:
    return [row[1:] for row in rows], tuple(row.name for row in rows)


def _unflatten(names: Sequence[str], numbers: Sequence[Any]) -> Rows:
    return Rows([Row(name, *x) for name, x in zip(names, numbers, strict=True)])


jax.tree_util.register_pytree_node(Rows, _flatten, _unflatten)


def rows_of(
    storage: Storage, written: Written, grads: Mapping[str, Array], updates: Mapping[str, Array]
) -> list[Row]:
    """`storage` has the state after the step, and the parameters before it."""
    xp, plan, counters = storage.xp, storage.plan, storage.read_counters()
    has_updated = (counters[IN_A_ROW] < 1) & (counters.get("pending", 0) < 1)
    values = rates.of_last_call(xp, plan, counters, written, has_updated)
    counts, rows = storage.read_tallies()[STEP], []
    for index, (info, param) in enumerate(zip(plan.infos, storage.read_params(), strict=True)):
        grad, update = grads.get(info.name), updates.get(info.name, 0.0)
        lr, decay = (jnp.asarray(x, xp.wide) for x in rate_and_decay(plan, index, values))
        grad_norm = None if grad is None else norm(xp, jnp.asarray(grad))
        norms = norm(xp, param), norm(xp, jnp.asarray(update))
        rows.append(Row(info.name, lr, decay, counts[index], grad_norm, *norms))
    return rows
