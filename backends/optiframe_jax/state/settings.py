"""The written settings in an optax state. Whatever is not written follows the spec of the call."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np

from optiframe.base.ops import Array
from optiframe.base.traced import Traced
from optiframe.errors import SpecError
from optiframe.plan.plan import Plan
from optiframe.state import resuming
from optiframe.state.table import (
    BASIS,
    COMPLEMENT,
    TAG,
    VALUE,
    Statement,
    aligned,
    bases,
    from_table,
    read_table,
    tag,
    to_table,
)
from optiframe.state.written import Settings, Written
from optiframe_jax.ops import JaxOps, like
from optiframe_jax.state.layout import OptiframeState, spec_mark, unpickled_specs
from optiframe_jax.step.alarms import Alarm


def written(plan: Plan, state: OptiframeState) -> Written:
    return read_table(JaxOps(), plan, jnp.asarray(state.lr))


def readable(plan: Plan, state: OptiframeState) -> Settings:
    return from_table(plan, np.asarray(state.lr))


def under_spec(plan: Plan, state: OptiframeState) -> OptiframeState:
    """One model's state as this spec's own, without the written values that gave way to it."""
    if (old := state.lr).shape[-1] < len(plan.settings):
        return state
    fresh = _fresh(plan, old)
    kept = aligned(JaxOps(), plan, jnp.asarray(old))
    kept = jnp.pad(kept, [(0, 0), (0, old.shape[-1] - kept.shape[-1])])
    is_kept = (kept[TAG] > 0) & (np.arange(len(fresh)) != BASIS)[:, None]
    return dataclasses.replace(state, lr=jnp.where(is_kept, kept, fresh))


def _fresh(plan: Plan, like: Array) -> np.ndarray:
    table = to_table(plan, {})[:, : like.shape[-1]]
    return np.pad(table, [(0, 0), (0, like.shape[-1] - table.shape[-1])]).astype(like.dtype)


class SpecWatch:
    """Says once that a state comes from another spec.

    A program may also make the transformation anew for each step, as `inject_hyperparams` does.
    Such a one gets no call of `init`, whereas a restore needs a fresh state, unless it unpickles.
    """

    def __init__(self) -> None:
        self.has_made_a_state = False
        self._told: set[bytes] = set()

    def alarm(self, plan: Plan, state: OptiframeState) -> Alarm:
        table, fresh = state.lr, _fresh(plan, state.lr)
        due = (abs(table[TAG]) != abs(fresh[TAG])) | (table[BASIS] != fresh[BASIS])
        return Alarm(due.any(), functools.partial(self._report, Statement.of(plan)), table)

    def _report(self, spec: Statement, table: np.ndarray) -> None:
        sentences, mark = spec.changes(table).sentences, spec_mark(table)
        if (self.has_made_a_state or mark in unpickled_specs) and mark not in self._told:
            resuming.announce(sentences)
            self._told.add(mark)
            unpickled_specs.discard(mark)


def range_alarm(plan: Plan, state: OptiframeState) -> Alarm:
    """For settings that are traced, or were written while traced, which Python could not check.

    A write is not checked at once, since its result may be the side of a `where` that is dropped.
    """
    xp, kinds = JaxOps(), [setting.real.kind for setting in plan.settings.values()]
    traced = {x.key: x.peak(xp) for x in plan.moving if x.is_traced and not x.is_scheduled}
    table = aligned(xp, plan, xp.real(state.lr))
    is_checked, values, rests = table[TAG] > 0, table[VALUE], table[COMPLEMENT]
    for key, x in traced.items():
        takes = np.array([other == key for other in plan.settings]) & ~is_checked
        values, rests = jnp.where(takes, x, values), jnp.where(takes, 1 - x, rests)
        is_checked |= takes
    # An open lower bound is let through, as it is for a schedule.
    low = np.array([next(x for x in (k.ge, k.gt, -np.inf) if x is not None) for k in kinds])
    high = np.array([next(x for x in (k.le, k.lt, np.inf) if x is not None) for k in kinds])
    is_one = np.array([kind.lt == 1 for kind in kinds]) & (rests <= 0)
    is_outside = is_checked & ((values < low) | (values > high) | is_one)
    keys = list(plan.settings)

    def report(found: tuple[np.ndarray, np.ndarray]) -> None:
        place = tuple(np.argwhere(found[0])[0])
        signs = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}
        bounds = {sign: getattr(kinds[place[-1]], name) for name, sign in signs.items()}
        wanted = " and ".join(f"{sign} {x:g}" for sign, x in bounds.items() if x is not None)
        raise SpecError(
            f"{keys[place[-1]]}: got the traced value {found[1][place]:g}, expected a number "
            f"{wanted}."
        )

    return Alarm(is_outside.any(), report, (is_outside, values))


def replaced(plan: Plan, state: OptiframeState, settings: Settings) -> OptiframeState:
    """The state with exactly these settings written."""
    return dataclasses.replace(state, lr=like(to_table(plan, settings), state.lr))


def updated(plan: Plan, state: OptiframeState, changes: Settings) -> OptiframeState:
    """With these written too. Each is a number, a `Traced`, a vector for a stack of states, or None
    for the spec's."""
    values = {key: x.array if isinstance(x, Traced) else x for key, x in changes.items()}
    if state.lr.shape[-1] < len(plan.settings):
        raise ValueError("the state was made for a spec with fewer settings, and has no room")
    table, every = jnp.asarray(state.lr), bases(plan)
    for key, x in values.items():
        sign, x = (-1, plan.nominals[key]) if x is None else (1, x)
        cells = (sign * tag(key), every[key], x, 1 - x)
        column = jnp.stack([jnp.full(table.shape[:-2], cell, table.dtype) for cell in cells], -1)
        table = jnp.where(_place(table, key)[..., None, :], column[..., None], table)
    return dataclasses.replace(state, lr=table)


def _place(table: Array, key: str) -> Array:
    """A flag for each column. The others stay, since they tell which spec the state comes from."""
    columns, tags = np.arange(table.shape[-1]), table[..., TAG, :]
    if key == "lr":  # Its column is the first under any spec.
        return columns == 0
    # The key's own column is best, then an empty one, and then one that is not written.
    merit = (4 * (abs(tags) == tag(key)) + 2 * (tags == 0) + (tags < 0)) * (columns > 0)
    return columns == merit.argmax(-1, keepdims=True)
