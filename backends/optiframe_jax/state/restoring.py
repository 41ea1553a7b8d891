"""Fills a fresh optax state from one that flax or orbax saved, in any format."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optiframe.base.ops import Array
from optiframe.errors import CheckpointError
from optiframe.plan.plan import OPTIONAL_SLOTS, SAMPLE, STEP, Plan
from optiframe.rules import Slots
from optiframe.state import compact
from optiframe.state.table import require_same_meaning, to_table
from optiframe.state.tallies import STAMP, Columns
from optiframe_jax import upgrade
from optiframe_jax.describe import name_of, named_leaves
from optiframe_jax.ops import like
from optiframe_jax.state import find_state, layout, packing
from optiframe_jax.state.layout import (
    PINNED,
    WHOLE,
    Arrays,
    OptiframeState,
    Origin,
    ParamStates,
    tally_key,
)

Place = Callable[[Array, Array], Array]
"""Given a saved array and a fresh one, it returns the array that replaces the fresh one."""


def migrate(saved: Any, fresh: Any) -> Any:
    """`fresh`, which may be any tree, with the values that `saved` has under the same names."""
    if _has_ours(saved) and not _has_ours(fresh):
        raise CheckpointError("migrate(saved, fresh) takes a tree with a new state as `fresh`")
    arrays = named_leaves(saved)

    def filled(path: Any, node: Any) -> Any:
        if isinstance(node, OptiframeState):
            return _restored(node, _under(arrays, f"{name_of(path)}/" if path else ""), like)
        name = name_of(path)
        found = arrays.get(name, arrays.get(f"{name}/value"))  # NNX appends `/value`.
        if found is None or np.shape(found) != np.shape(node):
            raise _lacks(name, node)
        return like(found, node)

    return jax.tree.map_with_path(filled, fresh, is_leaf=find_state.is_ours)


def _has_ours(tree: Any) -> bool:
    return any(map(find_state.is_ours, jax.tree.leaves(tree, find_state.is_ours)))


def _lacks(name: str, fresh: Array) -> CheckpointError:
    return CheckpointError(f"the saved state has no {name} of shape {np.shape(fresh)}")


def _under(arrays: Mapping[str, Array], start: str) -> dict[str, Array]:
    return {name.removeprefix(start): x for name, x in arrays.items() if name.startswith(start)}


def _read(arrays: Mapping[str, Array], names: Collection[str]) -> Arrays:
    """Sort a saved state's arrays. NNX and linen save a boxed array under a further `value`."""
    plain = {key.removesuffix("/value"): x for key, x in arrays.items()}
    if (header := f"counters/{WHOLE}/counts") in plain:
        plain[f"counters/{WHOLE}"] = plain.pop(header)
    if "lr" not in plain or "counters/step" not in plain:
        raise CheckpointError(
            "the saved state has no state of an optiframe transformation here. Both trees must "
            "start at the same level, such as two TrainStates or two opt_states."
        )
    has_trees = f"counters/{WHOLE}" in plain or f"slots/tallies/{STAMP}" in plain
    slots: dict[str, Slots] = {}
    start = "slots/by_param/" if f"counters/{WHOLE}" in plain else upgrade.start_of_slots(has_trees)
    for key, array in _under(plain, start).items():
        name, _, slot = key.rpartition("/")
        slots.setdefault(name, {})[slot] = array
    if not has_trees:
        return Arrays(_under(plain, "counters/"), slots, {}, plain["lr"])
    for key, array in _under(arrays, "slots/trees/").items():
        slot, _, name = key.partition("/")
        name = name if name in names else name.removesuffix("value").rstrip("/") or name_of(())
        slots.setdefault(name, {})[slot] = array
    for name, array in _under(arrays, "slots/samples/").items():
        slots.setdefault(name if name in names else name.removesuffix("/value"), {})[SAMPLE] = array
    return Arrays(_under(plain, "counters/"), slots, _under(plain, "slots/tallies/"), plain["lr"])


def _restored(fresh: OptiframeState, arrays: Mapping[str, Array], place: Place) -> OptiframeState:
    header, origin = fresh.header, _own_origin(fresh)
    saved = _read(arrays, header.names)
    is_todays = WHOLE in saved.counters
    needs_pins = layout.is_pinned(saved.counters) if is_todays else upgrade.needs_pins(saved)
    has_table = np.ndim(saved.lr) == np.ndim(saved.counters["step"]) + 2
    if is_todays and not (has_table and needs_pins == (PINNED in saved.counters)):
        raise CheckpointError(layout.NEEDS_MIGRATE)  # flax has filled in what the file lacks.
    pins = header.pins or upgrade.pins(origin.spec, origin.infos) if needs_pins else ()
    header = dataclasses.replace(header, pins=pins)
    if not is_todays:
        infos = sorted(header.described(origin.infos), key=lambda info: info.name)
        plan = Plan(origin.spec, infos) if origin.spec else None
        saved = upgrade.arrays(saved, header.names, plan)
    if layout.is_pinned(saved.counters) != bool(pins):
        counters = layout.without_header(packing.with_header(saved.counters, header))
        saved = saved._replace(counters=counters)
    if pins != fresh.header.pins:
        fresh = with_room(fresh, saved.slots, saved.tallies, pins)
    return _filled(fresh, saved, place)


def _own_origin(fresh: OptiframeState) -> Origin:
    """A compiled function hands on the origin of the first state that it saw, so check the spec."""
    origin, table = fresh.header.origin, find_state.unwrapped(fresh).table
    if origin.spec and layout.is_readable(table):
        mark = layout.spec_mark(to_table(Plan(origin.spec, []), {}))
        return origin if mark == layout.spec_mark(table) else Origin(None, origin.infos)
    return origin


def _filled(fresh: OptiframeState, saved: Arrays, place: Place) -> OptiframeState:
    plain, lead = find_state.unwrapped(fresh), np.shape(saved.counters["step"])
    rank, ours = np.ndim(plain.counters["step"]), plain.slots.by_name()

    def fitted(name: str, found: Array, old: Array) -> Array:
        """A stack of states may be restored into a single one, as flax allows."""
        if found is None or np.shape(found) != lead + np.shape(old)[rank:]:
            raise _lacks(name, old)
        if (found.dtype == jnp.bfloat16) != (old.dtype == jnp.bfloat16):  # Another precision.state.
            found = found.astype(old.dtype)
        return place(found, old)

    slots: dict[str, Slots] = {}
    for name in sorted(ours.keys() | saved.slots.keys()):
        held, found = ours.get(name, {}), saved.slots.get(name, {})
        if (held.keys() ^ found.keys()) - {*OPTIONAL_SLOTS}:
            theirs, own = (any(x.dtype == np.int8 for x in y.values()) for y in (found, held))
            if held and found and theirs != own:
                raise CheckpointError(compact.OTHER_PRECISION)
            raise CheckpointError(
                f"the saved slots of {name} are {sorted(found)}, which do not fit this "
                f"optimizer's {sorted(held)}"
            )
        slots[name] = {
            slot: fitted(f"{slot} of {name}", found[slot], x)
            if slot in found
            else place(np.zeros(lead + np.shape(x)[rank:], x.dtype), x)
            for slot, x in held.items()
        }
    states, tallies = plain.slots.with_slots(slots), _for_all_names(saved, plain.header.names)
    states.tallies = {key: fitted(key, tallies.get(key), x) for key, x in states.tallies.items()}
    counters = {key: fitted(key, saved.counters.get(key), x) for key, x in plain.packed.items()}
    counters[WHOLE] = dataclasses.replace(plain.header, counts=counters[WHOLE])
    table = fitted("table of settings", _checked_table(saved.lr, plain.table), plain.table)
    return find_state.wrapped_like(fresh, OptiframeState(counters, states, table))


def _for_all_names(saved: Arrays, names: tuple[str, ...]) -> Columns:
    """A state may have tallies only for the parameters with slots. The others follow the run."""
    known = sorted(saved.slots)
    if len(known) == len(names) or any(
        np.shape(x)[-1] > len(known) for x in saved.tallies.values()
    ):
        return saved.tallies
    counts = np.repeat(np.asarray(saved.counters["step"])[..., None], len(names), -1)
    columns = {tally_key(STEP): counts}
    for key, column in saved.tallies.items():
        whole = columns.setdefault(key, np.zeros(counts.shape, column.dtype))
        whole[..., [names.index(name) for name in known]] = column
    return columns


def _checked_table(saved: Array, fresh: Any) -> Array:
    """The saved table of settings, with as much room as the fresh one."""
    if layout.is_readable(saved) and layout.is_readable(fresh):
        require_same_meaning(np.asarray(saved), np.asarray(fresh))
    if (missing := fresh.shape[-1] - saved.shape[-1]) <= 0:
        return saved
    return np.pad(saved, [*[(0, 0)] * (saved.ndim - 1), (0, missing)])


def with_room(
    fresh: OptiframeState, slots: Mapping[str, Slots], tallies: Columns, pins: Any
) -> OptiframeState:
    """`fresh` with other pins, and with room for the slots and tallies that those pins need.

    The remainders and samples stay, since a run can go on with or without them.
    """

    def in_tree(slot: str, path: Any, old: Any) -> Any:
        if (found := slots.get(name_of(path), {}).get(slot)) is None:
            return optax.MaskedNode()
        return jnp.asarray(found) if is_masked(old) else old

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    def boxed(array: Array) -> Any:
        """`nnx.Optimizer` wraps each array."""
        return jax.tree.structure(fresh.table).unflatten([jnp.asarray(array)])

    trees = {
        slot: jax.tree.map_with_path(lambda *x, s=slot: in_tree(s, *x), tree, is_leaf=is_masked)
        for slot, tree in fresh.slots.trees.items()
    }
    elsewhere, others = {*trees, *OPTIONAL_SLOTS}, {}
    for name in fresh.header.names:
        held = fresh.slots.by_param.get(name, {})
        new = {n: boxed(x) for n, x in slots.get(name, {}).items() if n not in elsewhere}
        if new := new | {n: x for n, x in held.items() if n in OPTIONAL_SLOTS}:
            others[name] = new
    count, kept = len(fresh.header.names), fresh.slots.tallies
    columns = {
        key: kept[key] if key in kept else boxed(np.zeros((*x.shape[:-1], count), x.dtype))
        for key, x in tallies.items()
    }
    header = dataclasses.replace(fresh.header, pins=pins)
    counters = packing.with_header(find_state.unwrapped(fresh).packed, header)
    states = ParamStates(trees, others, fresh.slots.samples, columns or kept)
    return OptiframeState(jax.tree.map(boxed, counters), states, fresh.table)


with contextlib.suppress(ImportError):
    from flax import serialization

    def _fields(state: OptiframeState) -> dict[str, Any]:
        counters = state.counters | {WHOLE: {"counts": state.header.counts}}
        return {"counters": counters, "slots": dict(vars(state.slots)), "lr": state.table}

    def _to_state_dict(state: OptiframeState) -> Any:
        return serialization.to_state_dict(_fields(state))

    def _from_state_dict(target: OptiframeState, saved: dict[str, Any]) -> OptiframeState:
        if not all(hasattr(x, "shape") for x in jax.tree.leaves((target.table, saved.get("lr")))):
            # The leaves may be shardings.
            fields = serialization.from_state_dict(_fields(target), saved)
            header = {WHOLE: dataclasses.replace(target.header, **fields["counters"][WHOLE])}
            slots = ParamStates(**fields["slots"])
            return OptiframeState(fields["counters"] | header, slots, fields["lr"])
        # flax and JAX may name the children of a user's own container differently.
        names = named_leaves(
            _to_state_dict(jax.tree.map_with_path(lambda x, _: name_of(x), target))
        )
        arrays = {names.get(name, name): x for name, x in named_leaves(saved).items()}
        return _restored(target, arrays, lambda found, _: found)

    serialization.register_serialization_state(OptiframeState, _to_state_dict, _from_state_dict)
