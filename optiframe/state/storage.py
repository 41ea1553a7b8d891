"""The interface through which the core reads and writes the arrays that a backend keeps."""

import abc
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.base import trees
from optiframe.base.ops import Array, Ops, to_numpy
from optiframe.errors import CheckpointError
from optiframe.params import ParamInfo
from optiframe.plan.plan import Counters, Plan
from optiframe.rules import Slots
from optiframe.spec import Spec
from optiframe.state.buffer_storage import BufferStorage
from optiframe.state.progress import RateWatch, RunWatch
from optiframe.state.tallies import Columns
from optiframe.state.written import Settings, Written

Pin = Callable[[Sequence[ParamInfo]], list[ParamInfo]]
"""Pins the descriptions of parameters that the saved state did not show."""
_NOT_COPIED = ("lock", "swap_ended", "observers")


class Storage(abc.ABC):
    """Plain reading and writing, in the order of `plan.infos`. `life` decides what to write.

    In an ensemble, all but the settings have a leading axis of members. A write takes NumPy's or
    the framework's arrays, of any dtype, for some or all names. It shares no memory with them.
    """

    plan: Plan
    xp: Ops
    members: int | None = None
    swapped = False
    """Whether the parameters hold the averaged weights."""
    swapped_by: int | None = None
    """The thread that is inside `averaged()`."""
    while_swapped = "inside `with optimizer.averaged()`"
    is_solving = False
    """Whether a solver is making the steps."""
    in_place = False
    """Whether the arrays that a read returns go on changing with later steps."""
    ending: Any = None
    """The `hosting.Ending` of the last run under an adapter."""
    observers: tuple[Callable[[Sequence[Array]], None], ...] = ()
    """Inside `watch`, each is shown the gradients before a step."""
    buffers: BufferStorage | None = None
    """The model's buffers, if the average takes them in."""

    @functools.cached_property
    def watch(self) -> RunWatch:
        return RunWatch(self.plan.spec)

    @functools.cached_property
    def lock(self) -> Any:
        """The lock held during a step, a load, and each of the two swaps of `averaged()`."""
        return vars(self).setdefault("lock", threading.RLock())

    @functools.cached_property
    def swap_ended(self) -> threading.Condition:
        condition: threading.Condition = threading.Condition(self.lock)
        return condition

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in _NOT_COPIED}

    @abc.abstractmethod
    def read_params(self) -> list[Array]: ...

    @abc.abstractmethod
    def write_params(self, values: Iterable[Array]) -> None: ...

    @abc.abstractmethod
    def read_slots(self, index: int) -> Slots: ...

    @abc.abstractmethod
    def write_slots(self, index: int, slots: Slots) -> None: ...

    @abc.abstractmethod
    def read_counters(self) -> Counters: ...

    @abc.abstractmethod
    def write_counters(self, counters: Counters) -> None: ...

    @abc.abstractmethod
    def read_tallies(self) -> Columns: ...

    @abc.abstractmethod
    def write_tallies(self, columns: Columns) -> None:
        """Write the tallies. `columns` always has every one of them."""

    @abc.abstractmethod
    def read_settings(self) -> list[Settings]:
        """Each host group's written settings."""

    @abc.abstractmethod
    def write_settings(self, settings: Sequence[Settings]) -> None:
        """Replace all written settings by checked ones. A missing key gets the spec's value."""

    def has_slots(self, index: int) -> bool:
        """Whether a parameter's slots exist yet. `write_slots` makes them if they do not."""
        return True

    def swappable(self) -> Sequence[int]:
        """The parameters that `return_params` puts back."""
        return range(len(self.plan.infos))

    def keep_params(self) -> list[Array]:
        """Before `lend_params`, keep what `return_params` needs. This changes no state."""
        return [self.xp.copy(param) for param in self.read_params()]

    def lend_params(self, values: Sequence[Array]) -> None:
        """Put other values into the parameters for a while."""
        self.write_params(values)

    def return_params(self, kept: Sequence[Array]) -> None:
        """Undo `lend_params`, however far that got. It may be called twice."""
        self.write_params(kept)

    def write_slot_rows(self, index: int, name: str, rows: Array, axis: int, first: int) -> None:
        """Replace a part of a slot along an axis, from `first` on."""
        slot, lead = self.read_slots(index)[name], [slice(None)] * axis
        before, after = (
            slot[(*lead, x)] for x in (slice(first), slice(first + rows.shape[axis], None))
        )
        self.write_slots(index, {name: self.xp.concatenate([before, rows, after], axis)})

    def redescribe(self, infos: Sequence[ParamInfo], pin: Pin | None = None) -> None:
        """Take other descriptions of the parameters. The caller then writes all of the state."""
        raise CheckpointError("this backend cannot go on under the roles that the state pins")

    def take_spec(self, spec: Spec) -> None:
        """Go on under a spec that keeps the same state, and whose settings have the same keys."""
        self.plan = self.plan.under(spec)

    def traced_settings(self) -> Written | None:
        """The written settings while they are traced and `read_settings` cannot give them."""
        return None

    def last_settings(self) -> list[Written]:
        """The written settings as the last step found them, or else as they are now."""
        return [*map(Written, self.read_settings())]

    def in_sight(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which steps run in Python, so that the `observers` see them."""
        return contextlib.nullcontext()

    def first_settings(self) -> list[Settings]:
        """The settings that each host group was made with."""
        return [{}]

    def scheduler_starts(self) -> dict[int, float]:
        """For each host group whose rate a scheduler of the host's writes, its starting rate."""
        return {}

    def rebase_schedulers(self, old_starts: Mapping[int, float]) -> None:  # noqa: B027
        """After a load, keep the host's schedulers from going back to these starting rates."""

    def proportions(self, key: str) -> list[float]:
        """Each host group's relative value of `key`, which is the rate or the decay."""
        return [1.0]

    def to_numpy(self, array: Array) -> np.ndarray:
        """A copy of the whole array; bfloat16 comes as float32."""
        return np.array(to_numpy(array))

    @property
    def lead(self) -> tuple[int, ...]:
        return () if self.members is None else (self.members,)


class State(NamedTuple):
    """The state apart from the settings, as arrays that a framework can trace and vectorise."""

    slots: list[Slots]
    counters: Counters
    tallies: Columns

    @classmethod
    def first(
        cls, xp: Ops, plan: Plan, params: Sequence[Array], members: int | None = None
    ) -> "State":
        def array(value: Any) -> Array:
            value = np.full(
                np.shape(value) if members is None else (members, *np.shape(value)), value
            )
            return xp.constant(value, xp.integer if value.dtype.kind == "i" else xp.wide)

        slots = [
            {name: slot.first_value(xp, param, members) for name, slot in plan.slots(index).items()}
            for index, param in enumerate(params)
        ]
        counters, tallies = (
            {name: array(value) for name, value in values.items()}
            for values in (plan.first_counters(), plan.first_columns)
        )
        return cls(slots, counters, tallies)


class ArrayStorage(Storage):
    """Holds a tree of parameters and a `State`, whose arrays are replaced and never modified."""

    def __init__(
        self, xp: Ops, plan: Plan, tree: Any, members: int | None = None, state: State | None = None
    ) -> None:
        self.xp, self.plan, self.tree, self.members = xp, plan, tree, members
        self.state = state or State.first(xp, plan, self.read_params(), members)
        self.settings: Settings = {}
        self._watch = RateWatch(plan.spec)

    def redescribe(self, infos: Sequence[ParamInfo], pin: Pin | None = None) -> None:
        self.plan = self.plan.redescribed(infos)
        self.state = State.first(self.xp, self.plan, self.read_params(), self.members)

    def like(self, new: Array, old: Array) -> Array:
        """A copy of `new` that can take the place of `old`."""
        return self.xp.copy(self.xp.convert(new, old))

    def _merged(self, old: dict[str, Array], new: dict[str, Array]) -> dict[str, Array]:
        return old | {name: self.like(value, old[name]) for name, value in new.items()}

    def read_params(self) -> list[Array]:
        return list(trees.flatten(self.tree).values())

    def replace_params(self, arrays: Sequence[Array]) -> None:
        """Make these arrays the parameters, without copying them."""
        self.tree = trees.unflatten(self.tree, arrays)

    def write_params(self, values: Iterable[Array]) -> None:
        self.replace_params(list(map(self.like, values, self.read_params())))

    def read_slots(self, index: int) -> Slots:
        return self.state.slots[index]

    def write_slots(self, index: int, slots: Slots) -> None:
        self.state.slots[index] = self._merged(self.state.slots[index], slots)

    def read_counters(self) -> Counters:
        return self.state.counters

    def write_counters(self, counters: Counters) -> None:
        self.state = self.state._replace(counters=self._merged(self.state.counters, counters))

    def read_tallies(self) -> Columns:
        return self.state.tallies

    def write_tallies(self, columns: Columns) -> None:
        self.state = self.state._replace(tallies=self._merged(self.state.tallies, columns))

    def read_settings(self) -> list[Settings]:
        return [dict(self.settings)]

    def write_settings(self, settings: Sequence[Settings]) -> None:
        old, new = (x.get("lr", self.plan.nominal_lr) for x in (self.settings, *settings))
        self._watch.written(old, new)
        self.settings = dict(settings[0])
