"""The written settings in an optax state. Whatever is not written follows the spec of the call."""

import dataclasses
from typing import Any, NamedTuple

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
    read_aligned,
    read_table,
    tag,
    to_table,
)
from optiframe.state.written import Settings, Written
from optiframe_jax.ops import JaxOps, like
from optiframe_jax.state.layout import OptiframeState, spec_mark, unpickled_specs
from optiframe_jax.step.alarms import Alarm


def readable(plan: Plan, state: OptiframeState) -> Settings:
    return from_table(plan, np.asarray(state.table))


def written(plan: Plan, state: OptiframeState) -> Written:
    return read_table(JaxOps(), plan, jnp.asarray(state.table))


def under_spec(plan: Plan, state: OptiframeState) -> tuple[OptiframeState, Written]:
    """One model's state with this spec's own table, and the settings that its step takes.

    Written values that the spec overrides are left out of that table.
    """
    xp, old = JaxOps(), jnp.asarray(state.table)
    if old.shape[-1] < len(plan.settings):
        return state, written(plan, state)
    fresh, kept = _fresh(plan, old), aligned(xp, plan, old)
    wide = jnp.pad(kept, [(0, 0), (0, old.shape[-1] - kept.shape[-1])])
    is_kept = (wide[TAG] > 0) & (np.arange(len(fresh)) != BASIS)[:, None]
    new = dataclasses.replace(state, table=jnp.where(is_kept, wide, fresh))
    return new, read_aligned(xp, plan, xp.real(kept))


def _fresh(plan: Plan, like: Array) -> np.ndarray:
    table = to_table(plan, {})[:, : like.shape[-1]]
    return np.pad(table, [(0, 0), (0, like.shape[-1] - table.shape[-1])]).astype(like.dtype)


class SpecWatch:
    """Warns once that a restored state comes from another spec.

    `inject_hyperparams` makes a new transformation for each step, which must not warn. So a state
    counts as restored only if `init` was called, as a restore needs, or if it was unpickled.
    """

    def __init__(self) -> None:
        self.has_made_a_state = False
        self._told: set[bytes] = set()

    def alarm(self, plan: Plan, old: Array, new: Array) -> Alarm:
        """An alarm for a table from another spec, and for settings outside their ranges.

        `old` is the table that the step was given, and `new` is the one from `under_spec`. One
        alarm serves both, since each adds to the time of a compiled step.
        """
        xp, fresh, ranges = JaxOps(), _fresh(plan, old), _Ranges.of(plan, old.shape[-1])
        traced = {x.key: x.peak(xp) for x in plan.moving if x.is_traced and not x.is_scheduled}
        is_foreign = (abs(old[TAG]) != abs(fresh[TAG])) | (old[BASIS] != fresh[BASIS])
        statement, in_force = Statement.of(plan), jnp.asarray(new)
        for column, key in enumerate(ranges.keys):
            if key in traced:
                cells = jnp.stack([1, 0, traced[key], 1 - traced[key]]).astype(in_force.dtype)
                is_written = in_force[TAG, column] > 0
                in_force = jnp.where(
                    ~is_written & (np.arange(len(fresh[TAG])) == column), cells[:, None], in_force
                )

        def report(tables: tuple[np.ndarray, np.ndarray]) -> None:
            self._report(statement, tables[0])
            ranges.require_inside(tables[1])

        return Alarm((is_foreign | ranges.is_outside(in_force)).any(), report, (old, in_force))

    def _report(self, spec: Statement, table: np.ndarray) -> None:
        sentences, mark = spec.changes(table).sentences, spec_mark(table)
        if (self.has_made_a_state or mark in unpickled_specs) and mark not in self._told:
            resuming.announce(sentences)
            self._told.add(mark)
            unpickled_specs.discard(mark)


class _Ranges(NamedTuple):
    """The allowed ranges, for checking settings that are traced or were written while traced.

    A write is not checked at once, since its result may be the side of a `where` that is dropped.
    """

    keys: list[str]
    kinds: list[Any]
    width: int
    unmovable: dict[str, tuple[float, str]]
    """For each setting that must keep the spec's number, that number and the error's message."""

    @classmethod
    def of(cls, plan: Plan, width: int) -> "_Ranges":
        kinds = [setting.real.kind for setting in plan.settings.values()]
        unmovable = {x: (plan.nominals[x], str(plan.cannot_move(x))) for x in plan.unmovable}
        return cls(list(plan.settings)[:width], kinds[:width], width, unmovable)

    def is_outside(self, table: Array) -> Array:
        """A flag for each column. An open lower bound is let through, as it is for a schedule."""
        low, high = np.full(self.width, -np.inf), np.full(self.width, np.inf)
        is_fraction = np.zeros(self.width, bool)
        for column, kind in enumerate(self.kinds):
            low[column] = next(x for x in (kind.ge, kind.gt, -np.inf) if x is not None)
            high[column] = next(x for x in (kind.le, kind.lt, np.inf) if x is not None)
            is_fraction[column] = kind.lt == 1
            if self.keys[column] in self.unmovable:
                low[column] = high[column] = table.dtype.type(self.unmovable[self.keys[column]][0])
        values, is_one = table[..., VALUE, :], (table[..., COMPLEMENT, :] <= 0) & is_fraction
        return (table[..., TAG, :] > 0) & ((values < low) | (values > high) | is_one)

    def require_inside(self, table: np.ndarray) -> None:
        for *member, column in np.argwhere(self.is_outside(table)):
            if self.keys[column] in self.unmovable:
                raise SpecError(self.unmovable[self.keys[column]][1])
            signs = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}
            bounds = {sign: getattr(self.kinds[column], name) for name, sign in signs.items()}
            wanted = " and ".join(f"{sign} {x:g}" for sign, x in bounds.items() if x is not None)
            raise SpecError(
                f"{self.keys[column]}: got the traced value {table[(*member, VALUE, column)]:g}, "
                f"expected a number {wanted}."
            )


def replaced(plan: Plan, state: OptiframeState, settings: Settings) -> OptiframeState:
    """The state with exactly these settings written."""
    return dataclasses.replace(state, table=like(to_table(plan, settings), state.table))


def updated(plan: Plan, state: OptiframeState, changes: Settings) -> OptiframeState:
    """The state with `changes` written too. Each value is a number, a `Traced`, a vector for a
    stack of states, or None for the spec's value."""
    values = {key: x.array if isinstance(x, Traced) else x for key, x in changes.items()}
    if state.table.shape[-1] < len(plan.settings):
        raise ValueError("the state was made for a spec with fewer settings, and has no room")
    table, every = jnp.asarray(state.table), bases(plan)
    for key, x in values.items():
        sign, x = (-1, plan.nominals[key]) if x is None else (1, x)
        cells = (sign * tag(key), every[key], x, 1 - x)
        column = jnp.stack([jnp.full(table.shape[:-2], cell, table.dtype) for cell in cells], -1)
        table = jnp.where(_place(table, key)[..., None, :], column[..., None], table)
    return dataclasses.replace(state, table=table)


def _place(table: Array, key: str) -> Array:
    """A mask of the column for `key`. The other columns stay, since they identify the spec."""
    columns, tags = np.arange(table.shape[-1]), table[..., TAG, :]
    if key == "lr":  # The rate has the first column under any spec.
        return columns == 0
    # The key's own column is best, then an empty one, and then one that is not written.
    merit = (4 * (abs(tags) == tag(key)) + 2 * (tags == 0) + (tags < 0)) * (columns > 0)
    return columns == merit.argmax(-1, keepdims=True)
