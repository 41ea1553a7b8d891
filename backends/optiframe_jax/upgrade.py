"""Upgrades the optax states that earlier releases saved.

They had the rate as `lr`, and each counter as an array of its own. In format 1, `slots` was a plain
dict by name. Formats 2 and 3 had today's trees, and kept the later counters and the table of
settings among the tallies.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optiframe.base.ops import Array
from optiframe.errors import CheckpointError
from optiframe.params import ParamInfo
from optiframe.plan import treatment
from optiframe.plan.plan import (
    IN_A_ROW,
    REMAINDER,
    SAMPLE_LENGTH,
    SEEN,
    SINCE_RESET,
    STARTED,
    STEP,
    TALLIES,
    Counters,
    Plan,
)
from optiframe.rules import Slots
from optiframe.spec import Spec
from optiframe.state import resuming, table
from optiframe.state.storage import Pin
from optiframe.state.tallies import STAMP, Columns
from optiframe.upgrade import roles, state
from optiframe_jax.describe import describe, named_leaves
from optiframe_jax.state import packing
from optiframe_jax.state.layout import (
    Arrays,
    Header,
    OptiframeState,
    Origin,
    ParamStates,
    tally_key,
)

_TABLE = "written_settings"
_SAMPLED_SLOTS = ("slow", "z", "ax", "p0", "linear", "reward", REMAINDER)
"""A pickle has no spec. Each of these slots shows that its parameter keeps a sample today."""


def start_of_slots(has_trees: bool) -> str:
    """In the path of each slot that is kept by its parameter's name."""
    return "slots/others/" if has_trees else "slots/"


def needs_pins(saved: Arrays) -> bool:
    return state.MARK_OF_FORMAT_3 not in saved.tallies


def pins(spec: Spec | None, infos: Sequence[ParamInfo]) -> tuple[ParamInfo, ...] | Pin:
    """For a state that needs pins. Without a spec, any difference from today counts."""
    if not infos:
        return roles.pinned
    pinned = roles.pinned(infos)
    if spec is None:
        return tuple(pinned) if any(map(treatment.differ, pinned, infos)) else ()
    return tuple(pinned) if treatment.changed_by_pins(spec, pinned) else ()


def arrays(saved: Arrays, names: Sequence[str], plan: Plan | None) -> Arrays:
    """Today's arrays for the parameters of these sorted names. `plan` is in the same order."""
    slots = {name: dict(held) for name, held in saved.slots.items()}
    counters = {name: np.asarray(x) for name, x in saved.counters.items()}
    zero = np.zeros_like(counters["step"])
    counters |= {IN_A_ROW: zero, "step_high": np.asarray(saved.tallies.get("step_high", zero))}
    tallies = {key: x for key, x in saved.tallies.items() if key.startswith(tally_key(""))}
    stamp = saved.tallies.get(STAMP, zero - 1)
    if np.any((stamp != counters["step"]) & (stamp != 0)):  # Only format 1's counters are current.
        stamp, columns = zero - 1, _from_counters(counters, len(names), plan)
        if SEEN in columns or any(SEEN in held for held in slots.values()):
            seen = np.broadcast_arrays(*(slots.get(name, {}).pop(SEEN, 0.0) for name in names))
            columns[SEEN] = saved.tallies.get(tally_key(SEEN), np.stack(seen, -1))
        for name, column in columns.items():
            dtype = zero.dtype if column.dtype.kind == "i" else np.asarray(saved.lr).dtype
            tallies[tally_key(name)] = jnp.asarray(column, dtype)
    counters = {name: x for name, x in counters.items() if "@" not in name} | {STAMP: stamp}
    return Arrays(packing.packed_counters(counters), slots, tallies, _table(saved, plan))


class _NeedsSpecError(CheckpointError):
    pass


def _from_counters(counters: Counters, count: int, plan: Plan | None) -> Columns:
    """Without a plan the counts are 0. The stamp then makes them follow the run's count."""
    if plan is not None:
        return state.tally_columns(plan, counters)
    shape = (*counters["step"].shape, count)
    columns = dict.fromkeys((STEP, STARTED, SINCE_RESET), np.zeros(shape, int))
    for key in filter(lambda key: "@" in key, counters):
        name, column = key.partition("@")[0], np.broadcast_to(counters[key][..., None], shape)
        found = columns.setdefault(f"rule_{name}" if name in TALLIES else name, column)
        if not np.array_equal(found, column):
            raise _NeedsSpecError(
                f"the saved groups differ in {name}, and only the spec tells which is whose. Call "
                "tx.migrate(restored, fresh) with a new state whose spec has no traced values."
            )
    return columns


def _table(saved: Arrays, plan: Plan | None) -> np.ndarray:
    """The rate joins the table, whose first column had the rate that the run started from."""
    rate = np.asarray(saved.lr)
    cells = np.array(saved.tallies.get(_TABLE, np.zeros((*rate.shape, 4, 32), rate.dtype)))
    column, nominal = cells[..., 0], np.array(plan.nominal_lr if plan else np.nan, rate.dtype)
    start = column[..., table.VALUE].copy() if _TABLE in saved.tallies else nominal
    is_written = column[..., table.TAG] > 0
    if plan and np.any(~is_written & (np.float32(start) != np.float32(nominal))):
        was = table.as_typed(np.ravel(start)[0])
        resuming.announce({"lr": resuming.sentence("lr", was, plan.nominal_lr)})
    else:
        is_written = is_written | (rate != start)
    cell = (table.tag("lr"), table.any_basis("lr"), rate, 1 - rate)
    cells[..., 0] = np.where(is_written[..., None], np.stack(np.broadcast_arrays(*cell), -1), 0)
    return cells


class EarlierState(NamedTuple):
    """A pickled state that only `tx.migrate` can upgrade."""

    counters: Any
    slots: Any
    lr: Any


def unpickled(counters: Any, slots: Any, lr: Any) -> OptiframeState | EarlierState:
    """Today's state from a pickle's fields, without the spec."""
    old = EarlierState(counters, slots, lr)
    if not isinstance(lr, (jax.Array, np.ndarray)):  # flax's boxes, or a tree of shardings.
        return old
    is_format_1 = STAMP not in slots.get("tallies", ())
    held = ParamStates({}, slots, {}, {}) if is_format_1 else ParamStates(**slots, samples={})
    saved, names = Arrays(counters, held.by_name(), held.tallies, lr), tuple(sorted(held.by_param))
    try:
        new = arrays(saved, names, None)
    except _NeedsSpecError:
        return old
    pinned = pins(None, _described(held, np.shape(lr))) if needs_pins(saved) else ()
    others = {name: x for name, x in (new.slots if is_format_1 else held.by_param).items() if x}
    samples = _first_samples(new.slots, np.shape(lr))
    states = ParamStates(held.trees, others, samples, new.tallies if names else {})
    counters = packing.with_header(new.counters, Header(None, names, pinned, Origin()))
    return OptiframeState(jax.tree.map(jnp.asarray, counters), states, jnp.asarray(new.lr))


def _described(held: ParamStates, lead: tuple[int, ...]) -> list[ParamInfo]:
    """Today's descriptions, if a slot shows every parameter."""
    trees = (x for x in held.trees.values() if len(named_leaves(x)) == len(held.by_param))
    tree = next(trees, None)
    return [] if tree is None or len(lead) > 1 else describe(tree, *lead)


def _first_samples(slots: Mapping[str, Slots], lead: tuple[int, ...]) -> dict[str, Array]:
    samples = {}
    for name, held in slots.items():
        like = next((held[slot] for slot in _SAMPLED_SLOTS if slot in held), None)
        if like is not None and like.size:
            dtype = jnp.promote_types(like.dtype, jnp.float32)
            samples[name] = jnp.zeros((*lead, SAMPLE_LENGTH), dtype)
    return samples
