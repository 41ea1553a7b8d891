"""The state of the optax transformation, and how it maps to the core's.

Its three fields and its `counters` are those of format 1, since flax insists on that.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optiframe.base.ops import Array
from optiframe.errors import CheckpointError, OptiframeWarning
from optiframe.plan.plan import IN_A_ROW, OPTIONAL_SLOTS, REMAINDER, SAMPLE, SEEN, Counters, Plan
from optiframe.rules import Slots
from optiframe.state.storage import State
from optiframe.state.table import VALUE, to_table
from optiframe.upgrade import migrations
from optiframe_jax import upgrade
from optiframe_jax.describe import boxes
from optiframe_jax.ops import JaxOps
from optiframe_jax.state import restoring  # noqa: F401
from optiframe_jax.state.layout import SKIPS, TABLE, ParamStates, tally_key
from optiframe_jax.step.alarms import Alarm, armed
from optiframe_jax.step.executor import first_state


class _Fields(NamedTuple):
    counters: Counters
    slots: Any
    lr: Array


class OptiframeState(_Fields):
    """Arrays only. `lr` is the written rate. In a pickle of format 1, `slots` is a plain dict."""

    __slots__ = ()

    def __new__(cls, *fields: Any, **named: Any) -> "OptiframeState":
        if len(fields) == len(cls._fields):  # As pickle gives them.
            return super().__new__(cls, *upgrade.to_format_4(*fields[:2]), fields[2])
        state = super().__new__(cls, *fields, **named)
        # flax names the fields when it restores.
        if isinstance(state.slots, ParamStates):
            stamp = state.slots.tallies["as_of"]
            if isinstance(stamp, (jax.Array, np.ndarray)):
                armed(lost_slots_alarm(state))
        return state


def first_table(plan: Plan) -> np.ndarray:
    table = to_table(plan, {})
    table[VALUE, 0] = plan.nominal_lr
    return table


def init(plan: Plan, params: Any) -> OptiframeState:
    leaves, structure = jax.tree.flatten(params)
    state, lr = first_state(plan, leaves), jnp.array(plan.nominal_lr, JaxOps().wide)
    # The remainder gets no tree: optax expects the same trees for parameters of any dtype.
    shaped = [
        {name for name in plan.required_slots(i) if plan.slots(i)[name].shape is None}
        for i in range(len(leaves))
    ]
    trees = {
        slot: structure.unflatten(
            slots[slot] if slot in names else optax.MaskedNode()
            for slots, names in zip(state.slots, shaped, strict=True)
        )
        for slot in _usual_slots(plan).union(*shaped)
    }
    if not (leaves or params is None or isinstance(params, (Mapping, Sequence))):
        # optax finds the trees by passing a placeholder. One leaf can stand for any subtree.
        return OptiframeState(jnp.zeros(()), ParamStates(trees, *jnp.zeros(2)), lr)
    others = {
        info.name: {name: x for name, x in slots.items() if name not in names}
        for info, slots, names in zip(plan.infos, state.slots, shaped, strict=True)
    }
    for name, box in boxes(params).items():  # flax reads from the box how to shard it.
        if REMAINDER in others[name]:
            others[name][REMAINDER] = box.unflatten([others[name][REMAINDER]])
    counters, added = migrations.split_counters(plan, state.counters, state.tallies)
    order = sorted(range(len(leaves)), key=lambda index: plan.infos[index].name)
    tallies = {tally_key(n): _taken(column, order) for n, column in state.tallies.items() if leaves}
    if migrations.is_marked(plan):
        added[migrations.TODAYS_ROLES] = jnp.zeros((), jnp.int32)
        for name, first in plan.redescribed(True).first_columns.items():  # Room for a restore.
            dtype = counters["step"].dtype if first.dtype.kind == "i" else lr.dtype
            tallies.setdefault(tally_key(name), jnp.asarray(first[order], dtype))
    added[SKIPS] = added.pop(IN_A_ROW)
    added[TABLE] = jnp.asarray(first_table(plan), lr.dtype)
    slots = ParamStates(trees, others, jax.tree.map(jnp.copy, tallies | added))
    return OptiframeState(counters, slots, lr)


def _usual_slots(plan: Plan) -> set[str]:
    """The trees that a spec has whatever the parameters, as far as samples can tell."""
    rules = filter(None, (plan.spec.rule, *(group.rule for group in plan.spec.groups)))
    infos = Plan.of_samples(plan.spec).infos
    every = [rule.for_param(info).slots(info.shape) for rule in rules for info in infos]
    every += [stage.slots() for stage in plan.stages]
    return {name for slots in every for name, slot in slots.items() if slot.shape is None}


def is_unmarked(state: OptiframeState) -> bool:
    """Where the roles matter, such a state rests on the earlier ones."""
    return migrations.TODAYS_ROLES not in getattr(state.slots, "tallies", ())


def by_name(state: OptiframeState) -> dict[str, Slots]:
    return state.slots.by_name() if isinstance(state.slots, ParamStates) else state.slots


def having(state: OptiframeState, slot: str) -> set[str]:
    """The names of the parameters that have this one of the `OPTIONAL_SLOTS`."""
    slots = state.slots.others if isinstance(state.slots, ParamStates) else state.slots
    named = slots.items() if isinstance(slots, Mapping) else ()
    return {name for name, found in named if slot in found}


def run_counters(state: OptiframeState) -> Counters:
    tallies = getattr(state.slots, "tallies", {})
    added = {"step_high": tallies.get("step_high", 0), IN_A_ROW: tallies.get(SKIPS, 0)}
    return added | state.counters


def unpack(plan: Plan, state: OptiframeState) -> State:
    """The state of the plan's parameters, which may be only some of them."""
    xp, named = JaxOps(), by_name(state)
    slots = [dict(named.get(info.name, {})) for info in plan.infos]
    seen = [found.pop(SEEN, 0.0) for found in slots]
    for index, info in enumerate(plan.infos):
        for name in OPTIONAL_SLOTS:
            if (slot := plan.slots(index).get(name)) is None:
                slots[index].pop(name, None)
            elif name not in slots[index]:  # `pack` drops it again.
                dtype = xp.wide if name == SAMPLE else slot.dtype
                slots[index][name] = jnp.zeros(slot.shape or info.shape, dtype)
        if slots[index].keys() != plan.slots(index).keys():
            raise ValueError(
                f"the state of {info.name} was made for other parameters or another spec"
            )
    counters = {name: jnp.asarray(x) for name, x in run_counters(state).items()}
    if (positions := _positions(plan, state)) is not None:
        held = state.slots.tallies
        tallies = {name: _taken(held[tally_key(name)], positions) for name in plan.first_columns}
        # Under a count that came without them, new tallies stand, since the slots are new too.
        as_of = jnp.where(held["as_of"] == 0, counters["step"], held["as_of"])
    else:
        tallies, as_of = {name: jnp.asarray(x) for name, x in plan.first_columns.items()}, -1
        tallies |= {SEEN: jnp.stack(jnp.broadcast_arrays(*seen), -1)} if SEEN in tallies else {}
    tallies = migrations.current_tallies(xp, plan, counters, tallies, as_of)
    counters = {name: x for name, x in counters.items() if "@" not in name}
    return State(slots, counters, tallies)


def lost_slots_alarm(state: OptiframeState) -> Alarm | None:
    """A partial restore of format 1 brings a run's counters, and leaves the slots new."""
    if not (isinstance(state.slots, ParamStates) and state.slots.by_name()):
        return None
    step, norm = state.counters["step"], state.counters["grad_norm"]
    # A count that was set by hand comes with no gradient norm.
    is_lost = (state.slots.tallies["as_of"] == 0) & (step > 0) & (norm != 0)
    return Alarm(is_lost, _report_lost_slots, norm)


def _report_lost_slots(norm: np.ndarray) -> None:
    message = (
        "this state has a run's count but new slots, as a partial restore leaves a checkpoint "
        "of format 1. Restore without a target, and call tx.migrate(restored, fresh). To start "
        "the slots anew on purpose, call tx.reset."
    )
    if not np.isnan(norm).all():
        raise CheckpointError(message)
    warnings.warn(message, OptiframeWarning, stacklevel=2)  # The spec takes no norm to tell by.


def pack(plan: Plan, new: State, old: OptiframeState) -> OptiframeState:
    """`old` with new values. It keeps its format, since `scan` and `cond` insist on that."""
    counters, added = migrations.split_counters(plan, new.counters, new.tallies)
    slots: Any = {
        info.name: found for info, found in zip(plan.infos, new.slots, strict=True) if found
    }
    if not isinstance(old.slots, ParamStates):
        for index in plan.trained if SEEN in new.tallies else ():
            name = plan.infos[index].name
            seen = new.tallies[SEEN][..., index].astype(old.slots[name][SEEN].dtype)
            slots[name] = slots[name] | {SEEN: seen}
        kept = {n: {s: slots.get(n, x).get(s, x[s]) for s in x} for n, x in old.slots.items()}
        return OptiframeState(old.counters | counters | {IN_A_ROW: added[IN_A_ROW]}, kept, old.lr)
    added[SKIPS] = added.pop(IN_A_ROW)
    slots = old.slots.with_slots(slots)
    if (positions := _positions(plan, old)) is not None:
        tallies = slots.tallies | jax.tree.map(jnp.copy, added)
        whole = positions == list(range(len(slots.names)))
        for name, column in new.tallies.items():
            key = tally_key(name)
            tallies[key] = (
                column if whole else jnp.asarray(tallies[key]).at[..., positions].set(column)
            )
        slots = ParamStates(slots.trees, slots.others, tallies)
    counters = {name: counters.get(name, x) for name, x in old.counters.items()}
    return OptiframeState(counters, slots, old.lr)


def _positions(plan: Plan, state: OptiframeState) -> list[int] | None:
    """Where the parameters are in the tallies. A rule without slots may be given any others."""
    names = state.slots.names if isinstance(state.slots, ParamStates) else ()
    found = {name: position for position, name in enumerate(names)}
    known = plan.infos and found.keys() >= {info.name for info in plan.infos}
    return [found[info.name] for info in plan.infos] if known else None


def _taken(column: Array, positions: Sequence[int]) -> Array:
    whole = list(positions) == list(range(column.shape[-1]))
    return jnp.asarray(column if whole else column[..., np.array(positions)])
