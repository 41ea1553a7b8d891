"""The state of the optax transformation, and how it maps to the core's.

Its three fields and its `counters` are those of format 1, since flax insists on that.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optiframe.base.ops import Array
from optiframe.chain import Counters, Plan, State
from optiframe.chain.plan import SEEN, SUM
from optiframe.checkpoint import migrations
from optiframe.errors import CheckpointError
from optiframe.rules import Slots
from optiframe_jax.describe import name_of, named_leaves
from optiframe_jax.ops import JaxOps, like
from optiframe_jax.step.executor import first_state


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ParamStates(Mapping[str, Slots]):
    """What each parameter keeps. It reads as {parameter's name: {slot: array}}."""

    trees: dict[str, Any]
    """For each slot that is shaped like its parameter, a tree shaped like the parameters."""
    others: dict[str, Slots]
    """For every parameter, by name, its slots of other shapes."""
    tallies: dict[str, Array]
    """Vectors over the sorted names, and the scalars of `migrations.ADDED_COUNTERS`."""

    @property
    def names(self) -> list[str]:
        return sorted(self.others) if isinstance(self.others, Mapping) else []

    def by_name(self) -> dict[str, Slots]:
        """As format 1 held them."""
        slots = {name: dict(self.others[name]) for name in self.names}
        for slot, tree in self.trees.items():
            for name, leaf in named_leaves(tree).items():
                slots[name][slot] = leaf
        for position, found in enumerate(slots.values()):
            if SUM in found:
                found[SEEN] = jax.tree.leaves(self.tallies[SEEN])[0][..., position]
        return {name: found for name, found in slots.items() if found}

    def with_slots(self, slots: Mapping[str, Slots]) -> "ParamStates":
        def new(name: str, slot: str, old: Array) -> Array:
            return slots.get(name, {}).get(slot, old)

        trees = {
            slot: jax.tree.map_with_path(lambda at, x, slot=slot: new(name_of(at), slot, x), tree)
            for slot, tree in self.trees.items()
        }
        others = {n: {s: new(n, s, x) for s, x in self.others[n].items()} for n in self.names}
        return ParamStates(trees, others if self.names else self.others, self.tallies)

    def __getitem__(self, name: str) -> Slots:
        return self.by_name()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_name())

    def __len__(self) -> int:
        return len(self.by_name())


class OptiframeState(NamedTuple):
    """Arrays only. `lr` is the nominal rate. In a pickle of format 1, `slots` is a plain dict."""

    counters: Counters
    slots: Any
    lr: Array


def init(plan: Plan, params: Any) -> OptiframeState:
    leaves, structure = jax.tree.flatten(params)
    state, lr = first_state(plan, leaves), jnp.array(plan.nominal_lr, JaxOps().wide)
    shaped = [{n for n, x in plan.slots(i).items() if x.shape is None} for i in range(len(leaves))]
    trees = {
        slot: structure.unflatten(
            slots[slot] if slot in names else optax.MaskedNode()
            for slots, names in zip(state.slots, shaped, strict=True)
        )
        for slot in _usual_slots(plan).union(*shaped)
    }
    if not leaves:  # optax finds the trees by passing none. One leaf can stand for any subtree.
        return OptiframeState(jnp.zeros(0), ParamStates(trees, *jnp.zeros((2, 0))), lr)
    others = {
        info.name: {name: x for name, x in slots.items() if name not in names}
        for info, slots, names in zip(plan.infos, state.slots, shaped, strict=True)
    }
    counters, added = migrations.split_counters(plan, state.counters, state.tallies)
    order = sorted(range(len(leaves)), key=lambda index: plan.infos[index].name)
    tallies = {name: _taken(column, order) for name, column in state.tallies.items()}
    slots = ParamStates(trees, others, jax.tree.map(jnp.copy, tallies | added))
    return OptiframeState(counters, slots, lr)


def _usual_slots(plan: Plan) -> set[str]:
    """The trees that a spec has whatever the parameters, as far as samples can tell."""
    rules = filter(None, (plan.spec.rule, *(group.rule for group in plan.spec.groups)))
    infos = Plan.of_samples(plan.spec).infos
    every = [rule.for_param(info).slots(info.shape) for rule in rules for info in infos]
    every += [stage.slots() for stage in plan.stages]
    return {name for slots in every for name, slot in slots.items() if slot.shape is None}


def by_name(state: OptiframeState) -> dict[str, Slots]:
    return state.slots.by_name() if isinstance(state.slots, ParamStates) else state.slots


def run_counters(state: OptiframeState) -> Counters:
    tallies = getattr(state.slots, "tallies", {})
    return state.counters | {"step_high": tallies.get("step_high", 0)}


def unpack(plan: Plan, state: OptiframeState) -> State:
    """The state of the plan's parameters, which may be only some of them."""
    xp, named = JaxOps(), by_name(state)
    slots = [dict(named.get(info.name, {})) for info in plan.infos]
    seen = [found.pop(SEEN, 0.0) for found in slots]
    for index, info in enumerate(plan.infos):
        if slots[index].keys() != plan.slots(index).keys():
            raise ValueError(
                f"the state of {info.name} was made for other parameters or another spec"
            )
    counters = {name: jnp.asarray(x) for name, x in run_counters(state).items()}
    if (positions := _positions(plan, state)) is not None:
        held = state.slots.tallies
        tallies, as_of = {n: _taken(held[n], positions) for n in plan.first_columns}, held["as_of"]
    else:
        tallies, as_of = {name: jnp.asarray(x) for name, x in plan.first_columns.items()}, -1
        tallies |= {SEEN: jnp.stack(jnp.broadcast_arrays(*seen), -1)} if SEEN in tallies else {}
    tallies = migrations.current_tallies(xp, plan, counters, tallies, as_of)
    counters = {name: x for name, x in counters.items() if "@" not in name}
    return State(slots, counters, tallies)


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
        return OptiframeState(old.counters | counters, old.slots | slots, old.lr)
    slots = old.slots.with_slots(slots)
    if (positions := _positions(plan, old)) is not None:
        tallies = slots.tallies | jax.tree.map(jnp.copy, added)
        for name, column in new.tallies.items():
            whole = positions == list(range(len(slots.names)))
            tallies[name] = (
                column if whole else jnp.asarray(tallies[name]).at[..., positions].set(column)
            )
        slots = dataclasses.replace(slots, tallies=tallies)
    counters = {name: counters.get(name, x) for name, x in old.counters.items()}
    return OptiframeState(counters, slots, old.lr)


def _positions(plan: Plan, state: OptiframeState) -> list[int] | None:
    """Where the parameters are in the tallies. A rule without slots may be given any others."""
    names = state.slots.names if isinstance(state.slots, ParamStates) else ()
    found = {name: position for position, name in enumerate(names)}
    known = found.keys() >= {info.name for info in plan.infos}
    return [found[info.name] for info in plan.infos] if known else None


def _taken(column: Array, positions: Sequence[int]) -> Array:
    whole = list(positions) == list(range(column.shape[-1]))
    return jnp.asarray(column if whole else column[..., np.array(positions)])


def _from_format_1(fresh: ParamStates, saved: Mapping[str, Slots]) -> ParamStates:
    ours, theirs = ({n: set(x) for n, x in slots.items()} for slots in (fresh.by_name(), saved))
    if differing := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        raise CheckpointError(f"the saved slots of {differing} do not fit this optimizer")
    new = {"as_of": -jnp.ones_like(jax.tree.leaves(fresh.tallies["as_of"])[0])}
    if SEEN in fresh.tallies:
        seen = (jax.tree.leaves(saved.get(name, {}).get(SEEN, 0.0))[0] for name in fresh.names)
        new[SEEN] = jnp.stack(jnp.broadcast_arrays(*seen), -1)
    tallies = {n: jax.tree.map(lambda x, n=n: like(new[n], x), fresh.tallies[n]) for n in new}
    arrays = jax.tree.map(
        lambda x: jax.tree.leaves(x)[0], saved, is_leaf=lambda x: hasattr(x, "shape")
    )
    return dataclasses.replace(fresh.with_slots(arrays), tallies=fresh.tallies | tallies)


def migrate(saved: Any, fresh: Any) -> Any:
    """`fresh` with the values that `saved` has under the same names, in either format."""

    def ours(node: Any) -> bool:
        return isinstance(node, ParamStates)

    def fill(path: Any, leaf: Array) -> Array:
        found = arrays.get(name := name_of(path), arrays.get(f"{name}/value"))  # As NNX saves it.
        if found is None or np.shape(found) != np.shape(leaf):
            raise CheckpointError(f"the saved state has no {name} of shape {np.shape(leaf)}")
        return like(found, leaf)

    arrays = named_leaves(saved)
    if any("tallies/as_of" in name for name in arrays):
        return jax.tree.map_with_path(fill, fresh)
    old = jax.tree.map(lambda x: x.by_name() if ours(x) else x, fresh, is_leaf=ours)
    old = jax.tree.map_with_path(fill, old)
    return jax.tree.map(
        lambda x, y: _from_format_1(x, y) if ours(x) else y, fresh, old, is_leaf=ours
    )


with contextlib.suppress(ImportError):
    from flax import serialization

    def _restore(target: ParamStates, saved: dict[str, Any]) -> ParamStates:
        if "as_of" not in saved.get("tallies", ()):
            return _from_format_1(target, saved)
        return ParamStates(**serialization.from_state_dict(vars(target), saved))

    serialization.register_serialization_state(
        ParamStates, lambda states: serialization.to_state_dict(vars(states)), _restore
    )
