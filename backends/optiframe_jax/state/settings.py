"""The written settings in an optax state. Whatever is not written follows the spec of the call.

The rate is the state's `lr`, as in format 1, where it may be restored or replaced unannounced. So
the table keeps in its place the rate that `lr` started from.
"""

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
    as_typed,
    bases,
    from_table,
    holds_under,
    read_table,
    tag,
    to_table,
)
from optiframe.state.written import Settings, Written
from optiframe_jax.ops import JaxOps, like
from optiframe_jax.state.layout import TABLE, ParamStates, spec_mark, unpickled_specs
from optiframe_jax.state.packing import OptiframeState, first_table
from optiframe_jax.step.alarms import Alarm

NEEDS_FORMAT_2 = "this state is of format 1: call tx.migrate(state, tx.init(params)) first"


def _table(state: OptiframeState) -> Array | None:
    return state.slots.tallies[TABLE] if isinstance(state.slots, ParamStates) else None


def _known_rate(plan: Plan) -> float | None:
    return None if plan.settings["lr"].is_traced else plan.nominal_lr


def _started_elsewhere(rate: float | None, table: Array) -> Array:
    """All that formats 2 and 3 tell of their spec is its rate, where none was written."""
    differs = rate is not None and table[..., VALUE, 0].astype(np.float32) != np.float32(rate)
    return (table[..., TAG, 0] == 0) & differs


def _rate(plan: Plan, state: OptiframeState, table: Array) -> tuple[Array, Array]:
    """The nominal rate in force, and whether it is a written one."""
    xp = JaxOps()
    rate, start = xp.real(jnp.asarray(state.lr)), xp.real(table[..., VALUE, 0])
    holds = holds_under(xp, plan, table)[..., 0, 0] & ~_started_elsewhere(_known_rate(plan), table)
    is_written = holds & ((table[..., TAG, 0] > 0) | (rate != start))
    # The difference is 0, but it carries the gradient with respect to `state.lr`.
    unwritten = plan.nominal_lr + jnp.where(holds, rate - start, 0)
    return jnp.where(is_written, rate, unwritten), is_written


def written(plan: Plan, state: OptiframeState) -> Written:
    xp, table = JaxOps(), _table(state)
    if table is None:
        rate = xp.real(jnp.asarray(state.lr))
        return Written({} if plan.settings["lr"].is_traced else {"lr": rate})
    table = jnp.asarray(table)
    values, flags, complements = read_table(xp, plan, table)
    rate, is_written = _rate(plan, state, table)
    flags = {**flags, "lr": is_written} if "lr" in flags else flags
    return Written({**values, "lr": rate}, flags, complements)


def readable(plan: Plan, state: OptiframeState) -> Settings:
    table, rate = _table(state), np.asarray(state.lr)
    settings = {} if table is None else from_table(plan, np.asarray(table))
    if table is None or _rate(plan, state, jnp.asarray(table))[1]:
        settings["lr"] = as_typed(rate) if rate.itemsize < 8 else float(rate)
    return settings


def under_spec(plan: Plan, state: OptiframeState, rate: Array) -> OptiframeState:
    """One model's state as this spec's own, without the written values that gave way to the spec.

    `rate` is the one that `written` gives.
    """
    if (old := _table(state)) is None or old.shape[-1] < len(plan.settings):
        return state
    fresh = jnp.asarray(_fresh(plan, old))
    kept = aligned(JaxOps(), plan, jnp.asarray(old))
    kept = jnp.pad(kept, [(0, 0), (0, old.shape[-1] - kept.shape[-1])])
    is_kept = (kept[TAG] > 0) & (np.arange(len(fresh)) != BASIS)[:, None]
    rate = rate.astype(jnp.result_type(state.lr))
    return _with_table(state._replace(lr=rate), jnp.where(is_kept, kept, fresh))


def _fresh(plan: Plan, like: Array) -> np.ndarray:
    table = first_table(plan)[:, : like.shape[-1]]
    return np.pad(table, [(0, 0), (0, like.shape[-1] - table.shape[-1])]).astype(like.dtype)


class SpecWatch:
    """Says once that a state comes from another spec.

    A program may also make the transformation anew for each step, as `inject_hyperparams` does.
    Such a one gets no call of `init`, whereas a restore needs a fresh state, unless it unpickles.
    """

    def __init__(self) -> None:
        self.has_made_a_state = False
        self._told: set[bytes] = set()

    def alarm(self, plan: Plan, state: OptiframeState) -> Alarm | None:
        if (table := _table(state)) is None:
            return None
        fresh = _fresh(plan, table)
        due = (abs(table[TAG]) != abs(fresh[TAG])) | (table[BASIS] != fresh[BASIS])
        report = functools.partial(self._report, Statement.of(plan), _known_rate(plan))
        return Alarm(due.any(), report, table)

    def _report(self, spec: Statement, rate: float | None, table: np.ndarray) -> None:
        sentences, mark = dict(spec.changes(table).sentences), spec_mark(table)
        if np.all(_started_elsewhere(rate, table)):
            sentences["lr"] = resuming.sentence("lr", as_typed(table[..., VALUE, 0].flat[0]), rate)
        if (self.has_made_a_state or mark in unpickled_specs) and mark not in self._told:
            resuming.announce(sentences)
            self._told.add(mark)
            unpickled_specs.discard(mark)


def range_alarm(plan: Plan, state: OptiframeState) -> Alarm | None:
    """For settings that are traced, or were written while traced, which Python could not check.

    A write is not checked at once, since its result may be the side of a `where` that is dropped.
    """
    if (table := _table(state)) is None:
        return None
    xp, kinds = JaxOps(), [setting.real.kind for setting in plan.settings.values()]
    traced = {x.key: x.peak(xp) for x in plan.moving if x.is_traced and not x.is_scheduled}
    table = aligned(xp, plan, xp.real(table))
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
    table, every = jnp.asarray(old), bases(plan)
    for key, x in values.items():
        sign, x = (-1, plan.nominals[key]) if x is None else (1, x)
        cells = (sign * tag(key), every[key], x, 1 - x)
        column = jnp.stack([jnp.full(table.shape[:-2], cell, table.dtype) for cell in cells], -1)
        table = jnp.where(_place(table, key)[..., None, :], column[..., None], table)
    return _with_table(state, table)


def _place(table: Array, key: str) -> Array:
    """A flag for each column. The others stay, since they tell which spec the state comes from."""
    columns, tags = np.arange(table.shape[-1]), table[..., TAG, :]
    if key == "lr":  # Its column is the first under any spec.
        return columns == 0
    # The key's own column is best, then an empty one, and then one that is not written.
    merit = (4 * (abs(tags) == tag(key)) + 2 * (tags == 0) + (tags < 0)) * (columns > 0)
    return columns == merit.argmax(-1, keepdims=True)


def _with_table(state: OptiframeState, table: Array) -> OptiframeState:
    fields = state.slots.fields()
    return state._replace(
        slots=ParamStates(**fields | {"tallies": fields["tallies"] | {TABLE: table}})
    )
