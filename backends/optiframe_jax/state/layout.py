"""What each parameter keeps in an optax state."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from optiframe.base.ops import Array
from optiframe.plan.plan import IN_A_ROW, REMAINDER, SEEN, SUM
from optiframe.rules import Slots
from optiframe.state.table import BASIS
from optiframe_jax.describe import name_of, named_leaves

TABLE = "written_settings"
SKIPS = f"{IN_A_ROW}__older_states_need_tx_migrate"
"""The key of that counter. orbax refuses an older state by listing it, so it names the remedy."""

unpickled_specs: set[bytes] = set()
"""The `spec_mark` of each state that this process has unpickled."""


def spec_mark(table: Array) -> bytes:
    """It is equal for tables that were made under one spec."""
    return np.asarray(table, np.float32).reshape(-1, *table.shape[-2:])[0, BASIS].tobytes()


def tally_key(name: str) -> str:
    """Unlike any counter's, since `optax.tree.get` looks for a key at every depth."""
    return f"tally_{name}"


@jax.tree_util.register_pytree_with_keys_class
class ParamStates(Mapping[str, Slots]):
    """It reads as {parameter's name: {slot: array}}, and follows assignments to those dicts."""

    def __init__(
        self, trees: dict[str, Any], others: dict[str, Slots], tallies: dict[str, Array]
    ) -> None:
        self.trees = trees
        """For each slot that is shaped like its parameter, a tree shaped like the parameters."""
        self.others = others
        """For every parameter, by name, its slots of other shapes, and its remainder."""
        self.tallies = tallies
        """Vectors over the sorted names, `migrations.ADDED_COUNTERS`, and the settings' `TABLE`."""
        self._lent: dict[str, tuple[Slots, Slots]] = {}  # Each dict given out, and how it was.

    def fields(self) -> dict[str, Any]:
        """All that there is, with the assignments so far."""
        edits = {
            name: changed
            for name, (lent, was) in self._lent.items()
            if (changed := {slot: x for slot, x in lent.items() if x is not was.get(slot)})
        }
        for name, changed in edits.items():
            self._lent[name][1].update(changed)
        if edits:
            new = self.with_slots(edits)
            self.trees, self.others = new.trees, new.others
        return {"trees": self.trees, "others": self.others, "tallies": self.tallies}

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), x) for name, x in self.fields().items()], None

    def tree_flatten(self) -> tuple[list[Any], None]:
        return list(self.fields().values()), None

    @classmethod
    def tree_unflatten(cls, _: None, fields: Any) -> "ParamStates":
        return cls(*fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return ParamStates, tuple(self.fields().values()), True

    def __setstate__(self, _: bool) -> None:
        table = self.tallies.get(TABLE) if isinstance(self.tallies, dict) else None
        if isinstance(table, (jax.Array, np.ndarray)) and not isinstance(table, jax.core.Tracer):
            unpickled_specs.add(spec_mark(table))

    def __repr__(self) -> str:
        return f"ParamStates({self.fields()})"

    @property
    def names(self) -> list[str]:
        return sorted(self.others) if isinstance(self.others, Mapping) else []

    def by_name(self) -> dict[str, Slots]:
        """As format 1 held them."""
        others = self.fields()["others"]
        slots = {name: dict(others[name]) for name in self.names}
        for found in slots.values():
            if REMAINDER in found:
                (found[REMAINDER],) = jax.tree.leaves(found[REMAINDER]) or [found[REMAINDER]]
        for slot, tree in self.trees.items():
            for name, leaf in named_leaves(tree).items():
                slots[name][slot] = leaf
        for position, found in enumerate(slots.values()):
            if SUM in found:
                found[SEEN] = jax.tree.leaves(self.tallies[tally_key(SEEN)])[0][..., position]
        return {name: found for name, found in slots.items() if found}

    def with_slots(self, slots: Mapping[str, Slots]) -> "ParamStates":
        def new(name: str, slot: str, old: Array) -> Array:
            return slots.get(name, {}).get(slot, old)

        trees = {
            slot: jax.tree.map_with_path(lambda at, x, slot=slot: new(name_of(at), slot, x), tree)
            for slot, tree in self.fields()["trees"].items()
        }
        others = {
            n: {s: jax.tree.map(functools.partial(new, n, s), x) for s, x in self.others[n].items()}
            for n in self.names
        }
        return ParamStates(trees, others if self.names else self.others, self.tallies)

    def __getitem__(self, name: str) -> Slots:
        now = self.by_name()[name]
        lent, was = self._lent.setdefault(name, ({}, {}))
        lent.update(now)
        was.update(now)
        return lent

    def __setitem__(self, name: str, slots: Slots) -> None:
        self[name].update(slots)

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_name())

    def __len__(self) -> int:
        return len(self.by_name())
