"""Filling a fresh optax state from one that flax or orbax saved, in any format."""

import collections
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optiframe.base.ops import Array
from optiframe.errors import CheckpointError
from optiframe.plan.plan import OPTIONAL_SLOTS, SEEN
from optiframe.rules import Slots
from optiframe.state.table import require_same_meaning
from optiframe.upgrade.migrations import TODAYS_ROLES
from optiframe_jax.describe import name_of, named_leaves
from optiframe_jax.ops import like
from optiframe_jax.state.layout import SKIPS, TABLE, ParamStates, tally_key


def with_room_for(fresh: ParamStates, slots: Mapping[str, Slots], is_marked: bool) -> ParamStates:
    """With these slots in place of its own, as a state under other roles has them.

    The remainders and samples stay, since a run can go on with or without them.
    """

    def in_tree(slot: str, path: Any) -> Any:
        found = slots.get(name_of(path), {}).get(slot)
        return optax.MaskedNode() if found is None else jnp.asarray(found)

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    fields = fresh.fields()
    trees = {
        slot: jax.tree.map_with_path(lambda at, _, x=slot: in_tree(x, at), tree, is_leaf=is_masked)
        for slot, tree in fields["trees"].items()
    }
    elsewhere, others = {*trees, SEEN, *OPTIONAL_SLOTS}, {}
    for name, held in fields["others"].items():
        new = {n: _boxed(fresh, x) for n, x in slots.get(name, {}).items() if n not in elsewhere}
        others[name] = new | {n: x for n, x in held.items() if n in OPTIONAL_SLOTS}
    tallies = {name: x for name, x in fresh.tallies.items() if name != TODAYS_ROLES}
    mark = {TODAYS_ROLES: _boxed(fresh, np.int32(0))} if is_marked else {}
    return ParamStates(trees, others, tallies | mark)


def with_counters(state: Any, counters: Mapping[str, Array]) -> Any:
    """What format 1 kept for each cohort is among them, and the roles decide the cohorts."""
    kept = {name: x for name, x in state.counters.items() if "@" not in name}
    new = {name: _boxed(state.slots, x) for name, x in counters.items() if "@" in name}
    return state._replace(counters=kept | new)


def _boxed(fresh: ParamStates, array: Any) -> Any:
    """`nnx.Optimizer` wraps each array."""
    return jax.tree.structure(fresh.tallies["as_of"]).unflatten([jnp.asarray(array)])


def _under(arrays: Mapping[str, Array], start: str) -> dict[str, Array]:
    """NNX and linen save a boxed array under `value`."""
    found = {name.removeprefix(start): x for name, x in arrays.items() if name.startswith(start)}
    return found | {name.removesuffix("/value"): x for name, x in found.items()}


def _fitted(fresh: ParamStates, saved: Mapping[str, Array]) -> ParamStates:
    """With room for the arrays of a saved `ParamStates`, if it rests on the other roles."""
    is_marked, is_format_1 = f"tallies/{TODAYS_ROLES}" in saved, "tallies/as_of" not in saved
    if is_marked == (TODAYS_ROLES in fresh.tallies):
        return fresh
    slots: dict[str, Slots] = {name: {} for name in fresh.names}
    for key, array in saved.items():
        if key.startswith("trees/") and not is_format_1:
            _, slot, name = key.split("/", 2)
        else:
            name, _, slot = (key if is_format_1 else key.removeprefix("others/")).rpartition("/")
        if name in slots and slot != "value":
            slots[name][slot] = array
    return with_room_for(fresh, slots, is_marked)


def _from_format_1(fresh: ParamStates, saved: Mapping[str, Slots]) -> ParamStates:
    ours, theirs = ({n: set(x) for n, x in slots.items()} for slots in (fresh.by_name(), saved))
    unlike = {name: ours.get(name, set()) ^ theirs.get(name, set()) for name in ours | theirs}
    if differing := sorted(name for name, slots in unlike.items() if slots - {*OPTIONAL_SLOTS}):
        raise CheckpointError(f"the saved slots of {differing} do not fit this optimizer")
    new = {"as_of": -jnp.ones_like(jax.tree.leaves(fresh.tallies["as_of"])[0])}
    if tally_key(SEEN) in fresh.tallies:
        seen = (jax.tree.leaves(saved.get(name, {}).get(SEEN, 0.0))[0] for name in fresh.names)
        new[tally_key(SEEN)] = jnp.stack(jnp.broadcast_arrays(*seen), -1)
    tallies = {n: jax.tree.map(lambda x, n=n: like(new[n], x), fresh.tallies[n]) for n in new}
    arrays = jax.tree.map(
        lambda x: jax.tree.leaves(x)[0], dict(saved), is_leaf=lambda x: hasattr(x, "shape")
    )
    filled = fresh.with_slots(arrays)
    return ParamStates(filled.trees, filled.others, fresh.tallies | tallies)


def _checked_table(saved: Array, fresh: Any) -> Array:
    """The saved table of settings, with as much room as the fresh one."""
    if isinstance(fresh, (jax.Array, np.ndarray)) and getattr(fresh, "is_fully_addressable", True):
        require_same_meaning(np.asarray(saved), np.asarray(fresh))
    if (missing := fresh.shape[-1] - saved.shape[-1]) <= 0:
        return saved
    return np.pad(saved, [*[(0, 0)] * (saved.ndim - 1), (0, missing)])


def migrate(saved: Any, fresh: Any) -> Any:
    """`fresh` with the values that `saved` has under the same names, in any format."""

    def ours(node: Any) -> bool:
        return isinstance(node, ParamStates)

    def fill(path: Any, leaf: Array) -> Array:
        found = arrays.get(name := name_of(path), arrays.get(f"{name}/value"))  # As NNX saves it.
        if found is None and not {SKIPS, *OPTIONAL_SLOTS}.isdisjoint(name.split("/")[-2:]):
            return jnp.zeros_like(leaf)
        if found is not None and TABLE in name.split("/")[-2:]:
            found = _checked_table(found, leaf)
        if found is None or np.shape(found) != np.shape(leaf):
            raise CheckpointError(f"the saved state has no {name} of shape {np.shape(leaf)}")
        return like(found, leaf)

    def is_state(node: Any) -> bool:
        return ours(getattr(node, "slots", None))

    def with_room(path: Any, node: Any) -> Any:
        if not is_state(node):
            return node
        start = f"{name_of(path)}/" if path else ""
        if (slots := _fitted(node.slots, _under(arrays, f"{start}slots/"))) is node.slots:
            return node
        counters = _under(arrays, f"{start}counters/")
        plain = {name: x for name, x in counters.items() if "/" not in name}
        return with_counters(node._replace(slots=slots), plain)

    arrays = named_leaves(saved)
    fresh = jax.tree.map_with_path(with_room, fresh, is_leaf=is_state)
    if any("tallies/as_of" in name for name in arrays):
        return jax.tree.map_with_path(fill, fresh)
    # A plain dict would be taken for a pickle's, and upgraded.
    named = collections.OrderedDict[str, Slots]
    old = jax.tree.map(lambda x: named(x.by_name()) if ours(x) else x, fresh, is_leaf=ours)
    old = jax.tree.map_with_path(fill, old)
    return jax.tree.map(
        lambda x, y: _from_format_1(x, y) if ours(x) else y, fresh, old, is_leaf=ours
    )


with contextlib.suppress(ImportError):
    from flax import serialization

    def _restore(target: ParamStates, saved: dict[str, Any]) -> ParamStates:
        target = _fitted(target, _under(named_leaves(saved), ""))
        if "as_of" not in saved.get("tallies", ()):
            return _from_format_1(target, saved)

        def zeros(held: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
            """For what the saved run may not have kept."""
            wanted = {name: held[name] for name in names if name in held}
            return dict(serialization.to_state_dict(jax.tree.map(jnp.zeros_like, wanted)))

        others, tallies = dict(saved["others"]), zeros(target.tallies, [SKIPS]) | saved["tallies"]
        for name in others.keys() & target.names:
            others[name] = zeros(target.others[name], OPTIONAL_SLOTS) | others[name]
        if hasattr(tallies.get(TABLE), "shape"):
            tallies[TABLE] = _checked_table(tallies[TABLE], target.tallies[TABLE])
        saved = saved | {"others": others, "tallies": tallies}
        return ParamStates(**serialization.from_state_dict(target.fields(), saved))

    serialization.register_serialization_state(
        ParamStates, lambda states: serialization.to_state_dict(states.fields()), _restore
    )
