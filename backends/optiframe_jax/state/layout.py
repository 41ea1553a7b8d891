"""The tree that an optax transformation of ours has as its state."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from optiframe.base.ops import Array
from optiframe.base.versions import STATE_FORMAT
from optiframe.errors import CheckpointError
from optiframe.params import ParamInfo
from optiframe.plan.plan import IN_A_ROW, REMAINDER, SAMPLE, Counters
from optiframe.rules import Slots
from optiframe.spec import Spec
from optiframe.state.storage import Pin
from optiframe.state.table import BASIS
from optiframe.state.tallies import STAMP, Columns
from optiframe_jax.describe import name_of, named_leaves

WHOLE = f"format_{STATE_FORMAT}__older_states_need_tx_migrate"
"""The key of the `Header`, which gives the state its version. orbax refuses an older state by
listing the keys that it lacks, so this key names the remedy."""
REAL = "reals"
PACKED = {WHOLE: ("step_high", "skipped", IN_A_ROW, STAMP), REAL: ("last_lr", "grad_norm")}
"""These counters share vectors, since each array adds to the time of a compiled call."""
PINNED = "pinned_roles__need_tx_migrate"
"""Only a pinned state has this counter, so that orbax's error names the remedy. A partial restore
would ignore a missing key, so the header's vector is one element longer too."""

NEEDS_MIGRATE = (
    "this optax state was saved in an earlier format or with pinned roles, and has not been "
    "restored whole. Restore it without a target, and call tx.migrate(restored, fresh) with a new "
    "state."
)

unpickled_specs: set[bytes] = set()
"""The `spec_mark` of each state that this process has unpickled."""


def is_readable(x: Any) -> bool:
    """Whether this process can read `x` as a NumPy array."""
    if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array):
        return isinstance(x, (np.ndarray, np.generic))
    return x.is_fully_addressable or x.is_fully_replicated


def spec_mark(table: Array) -> bytes:
    """Bytes that are equal for tables that were made under one spec."""
    return np.asarray(table, np.float32).reshape(-1, *table.shape[-2:])[0, BASIS].tobytes()


def tally_key(name: str) -> str:
    """A key that no counter has, since `optax.tree.get` searches at every depth."""
    return f"tally_{name}"


class _ReadOnly(dict[str, Array]):
    """One parameter's slots. They are gathered from the trees, so a write would be lost."""

    def __setitem__(self, *_: Any, **__: Any) -> None:
        raise TypeError(
            "state.slots cannot be written to. optax.tree.set(state, exp_avg=tree) gives a state "
            "with other values for a slot, and tx.reset one with fresh slots."
        )

    update = clear = __delitem__ = __setitem__
    pop = popitem = setdefault = __ior__ = __setitem__  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Origin:
    """The spec and descriptions from `init`, kept because flax gives a restore only the state.

    All origins are equal, so that states of one structure can be stacked and compared.
    """

    def __init__(self, spec: Spec | None = None, infos: Sequence[ParamInfo] = ()) -> None:
        self.spec, self.infos = spec, infos

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "Origin()"

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, ()  # A spec may hold functions that cannot be pickled.

    def __deepcopy__(self, memo: Any) -> "Origin":
        return self


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Header:
    """The integer counters, and all of the state's static data.

    Static data is kept here because optax compares the rest with a state for no parameters.
    """

    counts: Array
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    """The parameters' names, sorted."""
    pins: tuple[ParamInfo, ...] | Pin = dataclasses.field(metadata={"static": True})
    """The pinned descriptions, or a function that pins them if a pickle lacked the shapes."""
    origin: Origin = dataclasses.field(metadata={"static": True})

    def described(self, infos: Sequence[ParamInfo]) -> list[ParamInfo]:
        """`infos`, with the pinned descriptions in their places."""
        if callable(self.pins):
            return self.pins(infos)
        pins = {info.name: info for info in self.pins}
        return [pins.get(info.name, info).resized(info.shape) for info in infos]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class ParamStates:
    """The slots and tallies of all parameters. `states[name][slot]` reads one array.

    This class is not a `Mapping`, since orbax would then try to build one from its items.
    """

    trees: dict[str, Any]
    """For each slot that is shaped like its parameter, a tree shaped like the parameters."""
    by_param: dict[str, Slots]
    """Each parameter's remainder and its slots of other shapes, by name, if it has any."""
    samples: dict[str, Array]
    """Each parameter's `SAMPLE`, by name, if it keeps one."""
    tallies: Columns
    """A vector under each `tally_key`, with one element for each of the `Header`'s names."""

    def by_name(self) -> dict[str, Slots]:
        """The slots of each parameter that has any."""
        slots = {name: dict(held) for name, held in self.by_param.items()}
        for found in slots.values():
            if REMAINDER in found:  # The remainder may be in one of flax's boxes.
                (found[REMAINDER],) = jax.tree.leaves(found[REMAINDER]) or [found[REMAINDER]]
        for name, sample in self.samples.items():
            slots.setdefault(name, {})[SAMPLE] = sample
        for slot, tree in self.trees.items():
            for name, leaf in named_leaves(tree).items():
                slots.setdefault(name, {})[slot] = leaf
        return {name: slots[name] for name in sorted(slots) if slots[name]}

    def with_slots(self, slots: Mapping[str, Slots]) -> "ParamStates":
        """A copy with new values for some of the slots that it has."""

        def new(name: str, slot: str, old: Array) -> Array:
            return slots.get(name, {}).get(slot, old)

        trees = {
            slot: jax.tree.map_with_path(lambda at, x, slot=slot: new(name_of(at), slot, x), tree)
            for slot, tree in self.trees.items()
        }
        others = {
            n: {s: jax.tree.map(functools.partial(new, n, s), x) for s, x in held.items()}
            for n, held in self.by_param.items()
        }
        samples = {name: new(name, SAMPLE, x) for name, x in self.samples.items()}
        return ParamStates(trees, others, samples, self.tallies)

    def __getitem__(self, name: str) -> Mapping[str, Array]:
        return _ReadOnly(self.by_name()[name])

    def items(self) -> list[tuple[str, Mapping[str, Array]]]:
        return [(name, _ReadOnly(slots)) for name, slots in self.by_name().items()]

    def get(self, name: str, default: Any = None) -> Any:
        return dict(self.items()).get(name, default)

    def keys(self) -> list[str]:
        return list(self)

    def values(self) -> list[Mapping[str, Array]]:
        return [slots for _, slots in self.items()]

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_name())

    def __len__(self) -> int:
        return len(self.by_name())


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass
class OptiframeState:
    """One transformation's state. It is not a named tuple, for which flax has no restore hook."""

    counters: Counters
    """`step`, the `PACKED` vectors, and the counters that only some specs have."""
    slots: ParamStates
    table: Array
    """The rate and the other written settings, encoded. Its key in the tree is `lr`, where earlier
    formats had one number, so a partial restore of one of those shows in the shape."""

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return (self.counters, self.slots, self.table), None

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        keys = map(jax.tree_util.GetAttrKey, ("counters", "slots", "lr"))
        return list(zip(keys, self.tree_flatten()[0], strict=True)), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "OptiframeState":
        return cls(*children)

    @property
    def lr(self) -> NoReturn:
        raise AttributeError(
            "the state has no plain rate: read tx.hyperparams(state)['lr'] or "
            "tx.metrics(state)['lr'], and write with tx.with_lr"
        )

    @property
    def header(self) -> Header:
        header: Header = self.counters[WHOLE]
        return header

    @property
    def packed(self) -> Counters:
        """`counters`, with the header's array in its place."""
        return without_header(self.counters)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        if is_readable(self.table):
            unpickled_specs.add(spec_mark(self.table))


class Arrays(NamedTuple):
    """A state's arrays by their names alone, as a file gives them."""

    counters: Counters
    slots: dict[str, Slots]
    tallies: Columns
    lr: Array


def without_header(counters: Counters) -> Counters:
    return counters | {WHOLE: counters[WHOLE].counts}


def is_pinned(counters: Counters) -> bool:
    return bool(np.shape(counters[WHOLE])[-1] > len(PACKED[WHOLE]))


def require_whole(state: Any) -> None:
    """Refuse a state of an earlier format, and one that a restore has filled only in part."""
    if not (isinstance(state, OptiframeState) and isinstance(state.slots, ParamStates)):
        raise CheckpointError(
            f"expected this transformation's state, got a {type(state).__name__}. For one that was "
            "restored without a target or saved in an earlier format, call "
            "tx.migrate(restored, fresh) with a new state."
        )
    has_table = np.ndim(state.table) == np.ndim(state.counters["step"]) + 2
    if not has_table or is_pinned(state.packed) != bool(state.header.pins):
        raise CheckpointError(NEEDS_MIGRATE)
