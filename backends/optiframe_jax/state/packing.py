"""Converts between the optax state and the core's `State`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optiframe.base.codes import EightBits
from optiframe.base.ops import Array
from optiframe.plan.plan import OPTIONAL_SLOTS, REMAINDER, SAMPLE, SUM, Counters, Plan
from optiframe.plan.treatment import declared_slots
from optiframe.rules import Slot
from optiframe.spec.precision import states_in
from optiframe.spec.probing import adapted
from optiframe.state.storage import State
from optiframe.state.table import to_table
from optiframe.state.tallies import STAMP, Columns, following_the_run
from optiframe_jax.describe import boxes
from optiframe_jax.ops import JaxOps
from optiframe_jax.state.layout import (
    PACKED,
    PINNED,
    WHOLE,
    Header,
    OptiframeState,
    Origin,
    ParamStates,
    tally_key,
)
from optiframe_jax.step.executor import first_state


def init(plan: Plan, params: Any) -> OptiframeState:
    leaves, structure = jax.tree.flatten(params)
    state, table = first_state(plan, leaves), jnp.asarray(to_table(plan, {}), JaxOps().wide)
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
        leaf: Any = jnp.zeros(())
        return OptiframeState(leaf, ParamStates(trees, leaf, leaf, leaf), table)
    others = {
        info.name: {name: x for name, x in slots.items() if name not in names}
        for info, slots, names in zip(plan.infos, state.slots, shaped, strict=True)
    }
    for name, box in boxes(params).items():  # The box tells flax how to shard the remainder.
        if REMAINDER in others[name]:
            others[name][REMAINDER] = box.unflatten([others[name][REMAINDER]])
    order = sorted(range(len(leaves)), key=lambda index: plan.infos[index].name)
    tallies = {tally_key(n): _taken(column, order) for n, column in state.tallies.items() if leaves}
    # A traced spec would keep its tracers alive.
    origin = Origin(None if plan.spec.is_traced else plan.spec, plan.described)
    header = Header(None, tuple(sorted(others)), (), origin)
    samples = {name: held.pop(SAMPLE) for name, held in others.items() if SAMPLE in held}
    slots = ParamStates(trees, {name: x for name, x in others.items() if x}, samples, tallies)
    return OptiframeState(with_header(packed_counters(state.counters), header), slots, table)


def _usual_slots(plan: Plan) -> set[str]:
    """The trees that a spec has for any parameters, as far as a few sample shapes can tell."""
    rules = filter(None, (plan.spec.rule, *(group.rule for group in plan.spec.groups)))
    infos = Plan.of_samples(plan.spec).infos
    parts = [(adapted(part, info), info) for part in (*rules, *plan.stages) for info in infos]
    every = [declared_slots(part, info) for part, info in parts if part is not None]
    if plan.spec.accumulate > 1:
        every.append({SUM: Slot()})
    shaped = [(name, slot) for slots in every for name, slot in slots.items() if slot.shape is None]
    names = {name for name, _ in shaped}
    if "8bit" in states_in(plan.spec):
        names |= {
            EightBits.names(name)[0] for name, slot in shaped if slot.kind in ("signed", "positive")
        }
    return names


def with_remainders(state: OptiframeState) -> set[str]:
    return {name for name, held in state.slots.by_param.items() if REMAINDER in held}


def packed_counters(counters: Counters) -> Counters:
    """The run's counters as the state holds them. The stamp is the count unless it is given."""
    counters = {STAMP: counters["step"], **counters}
    for key, names in PACKED.items():
        counters[key] = jnp.stack([counters.pop(name) for name in names], -1)
    return counters


def with_header(packed: Counters, header: Header) -> Counters:
    """Put packed counters into a copy of `header`, and mark them if the header has pins."""
    packed = {name: x for name, x in packed.items() if name != PINNED}
    whole = packed[WHOLE][..., : len(PACKED[WHOLE])]
    if header.pins:
        packed[PINNED] = jnp.ones_like(whole[..., 0])
        whole = jnp.concatenate([whole, packed[PINNED][..., None]], -1)
    return packed | {WHOLE: dataclasses.replace(header, counts=whole)}


def run_counters(state: OptiframeState) -> Counters:
    """The inverse of `packed_counters`."""
    counters = {name: jnp.asarray(x) for name, x in state.packed.items() if name != PINNED}
    for key, names in PACKED.items():
        counters |= zip(names, jnp.unstack(counters.pop(key), axis=-1), strict=False)
    return counters


def unpack(plan: Plan, state: OptiframeState) -> State:
    """The core's state for the plan's parameters, which may be only some of the state's."""
    xp, named = JaxOps(), state.slots.by_name()
    slots = [named.get(info.name, {}) for info in plan.infos]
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
    counters = run_counters(state)
    stamp, places = counters.pop(STAMP), _places(plan, state)
    # If a count is set on a new state, the parameters still take their first step.
    follows = ((stamp != counters["step"]) & (stamp != 0))[..., None]
    if len(places) < len(slots):  # A rule without slots may be given parameters that it never saw.
        follows |= ~np.isin(np.arange(len(slots)), list(places))
    tallies = following_the_run(xp, plan, counters, _columns(plan, state, places), follows)
    return State(slots, counters, tallies)


def _columns(plan: Plan, state: OptiframeState, places: Mapping[int, int]) -> Columns:
    """The tallies in the plan's order."""
    if not places:
        return {name: jnp.asarray(first) for name, first in plan.first_columns.items()}
    held, order = state.slots.tallies, [places.get(i, 0) for i in range(len(plan.infos))]
    for name in plan.first_columns:
        if np.shape(held.get(tally_key(name), 0))[-1:] != (len(state.header.names),):
            raise ValueError(
                f"the state lacks the {name} of its parameters, so it was made for other "
                "parameters or another spec"
            )
    return {name: _taken(held[tally_key(name)], order) for name in plan.first_columns}


def pack(plan: Plan, new: State, old: OptiframeState) -> OptiframeState:
    """`old` with the values of `new`. The structure stays, as `scan` and `cond` require."""
    names = (info.name for info in plan.infos)
    slots = old.slots.with_slots(dict(zip(names, new.slots, strict=True)))
    places, slots.tallies = _places(plan, old), dict(slots.tallies)
    columns = new.tallies if places else {}
    for name, column in columns.items():
        key, column = tally_key(name), _taken(column, list(places))
        if list(places.values()) != list(range(len(old.header.names))):
            column = jnp.asarray(slots.tallies[key]).at[..., list(places.values())].set(column)
        slots.tallies[key] = column
    counters = with_header(packed_counters(new.counters), old.header)
    return dataclasses.replace(old, counters=counters, slots=slots)


def _places(plan: Plan, state: OptiframeState) -> dict[int, int]:
    """For each of the plan's parameters that the state knows, its place in the tallies."""
    indices = {info.name: index for index, info in enumerate(plan.infos)}
    return {indices[name]: at for at, name in enumerate(state.header.names) if name in indices}


def _taken(column: Array, positions: Sequence[int]) -> Array:
    is_whole = list(positions) == list(range(column.shape[-1]))
    return jnp.asarray(column if is_whole else column[..., np.array(positions)])
