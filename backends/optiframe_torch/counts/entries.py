"""The counts in `optimizer.state`, where hosts read, write, copy, share and delete them.

A parameter's tallies are tensors in its entry, as with a stock optimizer. All are views of one
table, so a step advances them at once. The run's counters are tensors in one of the entries, so
that they go wherever `state` goes.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.codes import EightBits
from optiframe.base.ops import NUMPY, Ops, known_zero
from optiframe.plan.plan import SAMPLE, STARTED, STEP, Counters, Plan
from optiframe.rules import Slots
from optiframe.state import progress
from optiframe.state.tallies import Columns, Table
from optiframe.state.written import Written
from optiframe_torch import capture, ops
from optiframe_torch.counts import links, run_counters
from optiframe_torch.counts.cells import Cell
from optiframe_torch.counts.device import DeviceState
from optiframe_torch.counts.run_counters import PREFIX, RUN, RUN_STEP, are_wiped, counters_in
from optiframe_torch.slots import fitted_slots

_ADDRESS, _IS = Tensor.data_ptr, operator.is_
_BUFFER = "momentum_buffer"


class Entry(dict[str, Any]):
    """The entry of a parameter that has had no gradient yet.

    Hosts take an entry to mean that there are slots, so asking for a slot makes them.
    """

    slots: Callable[["Entry"], Slots] | None = None

    def __missing__(self, name: str) -> Tensor:
        slots = self.slots(self) if self.slots else {}
        if name in slots:
            self.update(slots)
        return slots[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Entries:
    """Keeps our tables of counts in step with a host's `state`. It keeps no entry or slot alive."""

    def __init__(
        self, members: int | None, written: Callable[[], Sequence[Written]] = list
    ) -> None:
        self._written = written
        self._members, self._lead = members, () if members is None else (members,)
        self.counters: Counters = {}
        """The counters that a step uses. After a change, call `shown.show` or `settle`."""
        self.shown: Any = None
        """The `ShownCounters`, or the `DeviceState`."""
        self.links: list[links.Link] = []
        self._has_taken_run = False
        """Whether another optimizer has moved our counters since the last exchange."""
        self.are_copies = False
        """Whether new tensors in `state` are copies. Then only those in shared memory get links."""
        self._plan: Plan | None = None
        self._layout: Any = None
        self._addresses: list[int] = []
        self._counts: dict[int, tuple[Tensor, int | None]] = {}
        """By id, each tensor that shows a count, and its address if that is in our own memory."""
        self.device: Any = None
        """A `DeviceState`, unless all parameters are on the CPU."""
        self.xp: Ops = NUMPY
        self._params: list[Tensor] = []
        self._keys: list[Any] = []
        self._positions: list[int] | None = None
        self._owners: Sequence[int] = ()
        self._names: Sequence[str] = ()
        self._first_on_cpu = True
        self.slot_names: set[str] = set()

    def read(self, plan: Plan, params: list[Tensor], state: Any) -> list[dict[str, Any]]:
        """Each parameter's entry. Afterwards `xp`, `counters` and `tallies` are current."""
        if plan is not self._plan:
            self.slot_names.update(*map(plan.slots, range(len(params))))
            self._plan = plan if self._layout_of(plan) == self._layout else self._plan
        has_same_keys = len(state) == len(self._keys) and all(map(_IS, state, self._keys))
        if has_same_keys and plan is self._plan and params is self._params:
            entries = [*state.values()]
            entries = [*map(entries.__getitem__, self._positions)] if self._positions else entries
            views = map(dict.get, map(entries.__getitem__, self._owners), self._names)
            try:
                is_in_place = [*map(_ADDRESS, views)] == self._addresses
            except TypeError:  # A count was deleted, or replaced by a number.
                is_in_place = False
            if is_in_place and params[0].is_cpu is self._first_on_cpu:
                if not self.device and self.shown.memory != self.shown.written:
                    self._take_edited_counters()
                if not (self.device and self.device.has_changed(params)):
                    if self.links:
                        self.settle(entries)
                    return entries
        elif not params:
            self.xp, self.device, self.counters = NUMPY, None, plan.first_counters()
            self.tallies: Table = Table(plan.first_columns)
            self.shown, self.links = None, []
            return []
        capture.refuse("the first step, or the first since the state was edited,")
        self.settle([state.get(param, {}) for param in self._params])
        entries = [state.get(param, {}) for param in params]
        columns = columns_of(plan, entries, self._lead)
        for index in self._dampened(plan):
            # torch's SGD keeps no count, and does not dampen the update that makes the buffer.
            if all(
                entries[index].get(name) is None for name in (_BUFFER, *EightBits.names(_BUFFER))
            ):
                columns[STEP][..., index] = 0
            elif entries[index].get(STEP) is None:
                columns[STEP][..., index] = 1
        return self._rebuild(plan, params, state, columns)

    def _dampened(self, plan: Plan) -> list[int]:
        """The parameters that have a momentum with `dampening`."""
        found, every = [], self._written()
        for cohort, indices in plan.cohorts.items():
            written = every[cohort.host_group].values if every else {}
            dampening = written.get("dampening", getattr(cohort.rule, "dampening", 0))
            if not known_zero(dampening) and _BUFFER in plan.declared(indices[0]):
                found += indices
        return found

    def _layout_of(self, plan: Plan) -> tuple[Any, ...]:
        """What the tables depend on. Two plans with equal layouts can use the same tables."""
        return [*map(plan.first_tallies, range(len(plan.infos)))], self._dampened(plan)

    def write(self, plan: Plan, params: list[Tensor], state: Any, columns: Columns) -> None:
        """Put these tallies into the entries."""
        self._rebuild(plan, params, state, columns)
        for link in self.links:
            if link.index is not None:
                link.overwrite(columns[link.name][..., link.index])

    @torch.inference_mode(False)
    def _rebuild(
        self, plan: Plan, params: list[Tensor], state: Any, columns: Columns
    ) -> list[dict[str, Any]]:
        """Make new tables of these tallies and the run's counters, and return the entries."""
        device, (counters, source) = ops.device_of(params), self._run_counters(plan, state)
        movable = {id(x) for x, _ in self._counts.values() if self._is_in_our_memory(x)}
        order = [index for indices in plan.cohorts.values() for index in indices]
        self._params = []  # Until all is done, the next `read` starts again.
        if device is None:
            self.xp, self.device = NUMPY, None
            self.tallies, self.counters = Table(columns, order), counters
            self.shown = run_counters.ShownCounters(counters, self._lead)
        else:
            if not (self.device and self.device.device == device):
                self.device = DeviceState(device, self._members)
            self.device.load(plan, columns, order, counters)
            self.xp, self.tallies = self.device.xp, self.device.tallies
            self.counters, self.shown = self.device.counters, self.device
            self.device.show(self.counters)
        table, self._first_on_cpu = self.tallies, params[0].is_cpu
        entries = [self._entry(plan, index, param, state) for index, param in enumerate(params)]
        holder = run_counters.holder(params)
        _move_counters(state, source, entries[holder], [*self.shown.tensors])

        self._counts, earlier_links, self.links = {}, self.links, []
        places = [(i, name) for i in range(len(params)) for name in plan.first_tallies(i)]
        for index, name in places:
            view = table.array[table.positions[name], table.places[index], ...]
            view = view.as_subclass(Cell) if device else torch.from_numpy(view)
            if self._place(entries[index], name, view, movable):
                value = columns[name][..., index]
                self.links.append(links.Link(index, name, entries[index][name], value))
        for name, view in self.shown.tensors.items():
            if self._place(entries[holder], PREFIX + name, view, movable):
                value = np.broadcast_to(counters[name], self._lead)
                self.links.append(links.Link(None, name, entries[holder][PREFIX + name], value))
        del earlier_links  # Until here, the old links kept their tensors alive.

        places.append((holder, RUN_STEP))  # A host that moves the counters moves all of them.
        self._owners, self._names = zip(*places, strict=True)
        self._addresses = [entries[index][name].data_ptr() for index, name in places]
        self._keys = list(state)
        position = {id(key): number for number, key in enumerate(self._keys)}
        in_order = [*position] == [*map(id, params)]
        self._positions = None if in_order else [position[id(param)] for param in params]
        self._plan, self._layout, self._params = plan, self._layout_of(plan), params
        return entries

    def _place(self, entry: dict[str, Any], key: str, view: Tensor, movable: set[int]) -> bool:
        """Put `view` into the entry. Return whether the entry keeps a tensor that needs a link."""
        old: Any = entry.get(key)
        is_linked = False
        if id(old) in self._counts:  # A host has put one tensor into two entries.
            old = None
        elif id(old) in movable:
            if type(old) is type(view) and old.device == view.device:
                old.data = view  # Whoever holds it goes on seeing the count.
            else:
                old = None
        elif not links.can_hold(old, view) or (self.device and self.device.captured):
            old = None
        elif links.is_shared(old):
            is_linked = True
        elif self.are_copies:
            old = None
        elif old.untyped_storage().nbytes() > old.nbytes and not isinstance(old, Cell):
            is_linked = True  # It is a view of something larger.
        else:
            # A link is slow, so it is only for a tensor that outlives its place in the entry.
            alive, entry[key], old = weakref.ref(old), view, None
            old = alive()
            is_linked = old is not None
        shown = entry[key] = view if old is None else old
        self._counts[id(shown)] = shown, None if is_linked else shown.data_ptr()
        return is_linked

    def _is_in_our_memory(self, tensor: Tensor) -> bool:
        _, address = self._counts[id(tensor)]
        return address == tensor.data_ptr() and not links.is_shared(tensor)

    def _entry(self, plan: Plan, index: int, param: Tensor, state: Any) -> dict[str, Any]:
        entry: dict[str, Any] = state.setdefault(param, {})
        if param.grad is None and type(entry) is dict and not entry.keys() & plan.slots(index):
            entry = state[param] = Entry(entry)
        if isinstance(entry, Entry):
            entry.slots = functools.partial(fitted_slots, plan, index, param, members=self._members)
        return entry

    def _run_counters(self, plan: Plan, state: Any) -> tuple[Counters, dict[str, Any]]:
        """The counters, and the entry that has them, or else an empty one.

        An empty `state` is a new run, and a replaced one brings its own. Otherwise only some
        entries were edited, and the run goes on, whichever of them held its counters.
        """

        def is_known(x: Any) -> bool:
            return id(x) in self._counts

        # A stock optimizer would not have this entry.
        def is_unused(entry: dict[str, Any]) -> bool:
            step = entry.get(STEP)
            if RUN_STEP in entry or step is None or not all(map(is_known, entry.values())):
                return False
            return not (step.is_meta or step.any())

        first = plan.first_counters()
        entries = [entry for entry in of_parameters(state) if entry and not is_unused(entry)]
        if not entries:
            return first, {}
        steps = [entry[STEP] for entry in entries if entry.get(STEP) is not None]
        is_edited = any(map(is_known, steps))
        source = next((entry for entry in entries if is_known(entry.get(RUN_STEP))), {})
        is_brought = not (source or is_edited)
        if is_brought:
            source = next((entry for entry in entries if RUN_STEP in entry or RUN in entry), {})
        own = {} if self.shown is None else counters_in({RUN: self.read_counters()})
        found = counters_in(source)
        if are_wiped(found) and RUN not in source:
            held, source = own, {} if is_brought else source
        else:
            held = found if is_brought else own | found
        held = first | {name: _like(x, first[name]) for name, x in held.items() if name in first}

        # Without counters of the run, a stock or shared `step` tells how far the run has come.
        if not (source and (is_brought or links.is_shared(source[RUN_STEP]))):
            if is_edited:
                steps = [x for x in steps if isinstance(x, Tensor) and links.is_shared(x)]
            counts = [progress.to_python(x) for x in steps if not getattr(x, "is_meta", False)]
            if (furthest := max(map(np.max, counts), default=0)) > np.max(held["step"]):
                held["step"] = int(furthest)
        return held, source

    def _take_edited_counters(self) -> None:
        found = {name: progress.to_python(x) for name, x in self.shown.tensors.items()}
        if not are_wiped(found):
            self._has_taken_run = bool(self.links)
            self.counters.update({n: _like(x, self.counters[n]) for n, x in found.items()})
        self.shown.show(self.counters)

    def settle(self, entries: Sequence[dict[str, Any]]) -> None:
        """Have `state` show our counts, and take over what others have added to linked ones."""
        if self.shown is not None and not self.shown.edited:
            if self.links:
                self._exchange(entries)
            self.shown.show(self.counters)

    def _exchange(self, entries: Sequence[dict[str, Any]]) -> None:
        capture.refuse("a step whose counts are in tensors of the host's own", "")
        columns, counters = self.tallies.columns(), counters_in({RUN: self.read_counters()})
        of_run = {link.name: link for link in self.links if link.index is None}
        if are_wiped({name: link.theirs() for name, link in of_run.items()}):
            for name, link in of_run.items():
                link.overwrite(np.broadcast_to(counters[name], self._lead))
        news, gains = {}, {}
        for link in self.links:
            index, name = link.index, link.name
            ours = counters[name] if index is None else columns[name][..., index]
            if (theirs := link.exchange(ours)) is None:
                continue
            if index is None:
                news[name] = _like(theirs, counters[name])
                continue
            self.tallies.write([index], {name: progress.to_python(theirs)})
            if name == STEP and np.any(theirs > ours):
                gains[index] = theirs - ours
        if gains and not ("step" in of_run or self._has_taken_run):
            news["step"] = _like(counters["step"] + np.max([*gains.values()], 0), 0)
            if len(entries) == len(self._params):
                for index in gains:
                    self._follow_foreign_update(index, entries[index])
        self._has_taken_run = False
        self._update_counters(news)

    def _follow_foreign_update(self, index: int, entry: dict[str, Any]) -> None:
        """Catch up with an update by another optimizer, which shares only a part of the entry."""
        assert self._plan
        if STARTED in self._plan.first_tallies(index) and _has_copies(self._plan, index, entry):
            self.tallies.write([index], {STARTED: 1})
        if SAMPLE in entry and not links.is_shared(entry[SAMPLE]):
            entry[SAMPLE].zero_()  # That update would look like a load.

    def read_counters(self) -> Counters:
        return self.device.read_counters() if self.device else self.counters

    def write_counters(self, counters: Counters) -> None:
        self._update_counters(counters)
        self.settle(())

    def _update_counters(self, counters: Counters) -> None:
        if self.device:
            self.device.write_counters(counters)
        else:
            self.counters.update({name: progress.to_python(x) for name, x in counters.items()})


def _like(value: Any, like: Any) -> Any:
    """A value read from a tensor of floats, as an integer again if `like` is one."""
    is_count = np.asarray(like).dtype.kind in "iu"
    return progress.to_python(np.asarray(value, np.int64 if is_count else float))


def _move_counters(
    state: Any, source: dict[str, Any], target: dict[str, Any], names: Sequence[str]
) -> None:
    """Move the named counters from `source` to `target`, and delete all others from `state`."""
    kept = {PREFIX + name: source[PREFIX + name] for name in names if PREFIX + name in source}
    for entry in of_parameters(state):
        for key in [*filter(run_counters.is_counter, entry)]:
            if entry is not target or key not in kept:
                del entry[key]
    target.update(kept)


def columns_of(plan: Plan, entries: Sequence[Mapping[str, Any]], lead: tuple[int, ...]) -> Columns:
    """The tallies in the entries, checked. Those that are missing start afresh."""
    columns = {name: np.tile(x.astype(float), (*lead, 1)) for name, x in plan.first_columns.items()}
    for index, entry in enumerate(entries):
        for name, start in plan.first_tallies(index).items():
            if entry.get(name) is not None and not getattr(entry[name], "is_meta", False):
                value = np.squeeze(progress.to_python(entry[name]))
                if isinstance(start, int) and not np.all((value >= 0) & (value % 1 == 0)):
                    what = f"the {name} of {plan.infos[index].name}"
                    raise ValueError(f"{what} is {value}, expected a whole number >= 0")
                columns[name][..., index] = value
            elif name == STARTED and _has_copies(plan, index, entry):
                columns[name][..., index] = columns[STEP][..., index] > 0
    return columns


def _has_copies(plan: Plan, index: int, entry: Mapping[str, Any]) -> bool:
    cohort = plan.cohort_of[index]
    return cohort is not None and all(name in entry for name in cohort.copies)


def of_parameters(state: Mapping[Any, Any]) -> list[dict[str, Any]]:
    """The parameters' entries in `state`. A host may keep its own things under other keys."""
    return [entry for key, entry in state.items() if isinstance(key, Tensor)]
