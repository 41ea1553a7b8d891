"""The counts in `optimizer.state`, where hosts read, write, copy and delete them.

A parameter's tallies are tensors in its entry, as with a stock optimizer. All are views of one
table, so a step advances them at once. The run's counters are a dict in one of the entries, so that
they go wherever `state` goes.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.ops import NUMPY, Ops
from optiframe.chain import Counters, Plan, progress
from optiframe.chain.plan import STEP
from optiframe.chain.tallies import Columns, Table
from optiframe.rules import Slots
from optiframe_torch import capture, ops
from optiframe_torch.step.device.state import Cell, DeviceState
from optiframe_torch.step.slots import fitted_slots

RUN = "run_counters"
_ADDRESS = Tensor.data_ptr


class Entry(dict[str, Any]):
    """That of a parameter without a gradient so far. Hosts take an entry to mean that there are
    slots, so asking for one makes them."""

    slots: Callable[["Entry"], Slots] | None = None

    def __missing__(self, name: str) -> Tensor:
        slots = self.slots(self) if self.slots else {}
        if name in slots:
            self.update(slots)
        return slots[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Entries:
    """Follows whatever a host has done to `state`. It keeps no entry or slot alive."""

    def __init__(self, members: int | None) -> None:
        self._members, self._lead = members, () if members is None else (members,)
        self.counters: Counters = {}
        self._plan: Plan | None = None
        self._layout: Any = None
        self._addresses: list[int] = []
        self.device: Any = None
        """A `DeviceState`, unless all parameters are on the CPU."""
        self.xp: Ops = NUMPY
        self._params: list[Tensor] = []
        self._keys: list[int] = []
        self._positions: list[int] | None = None
        self._owners: Sequence[int] = ()
        self._names: Sequence[str] = ()
        self._holder, self._first_on_cpu = 0, True
        self.slot_names: set[str] = set()

    def read(self, plan: Plan, params: list[Tensor], state: Any) -> list[dict[str, Any]]:
        """Each parameter's entry. Afterwards `xp`, `counters` and `tallies` are current."""
        if plan is not self._plan:
            self.slot_names.update(*map(plan.slots, range(len(params))))
            self._plan = plan if _layout(plan) == self._layout else self._plan
        if plan is self._plan and params is self._params and [*map(id, state)] == self._keys:
            entries = [*state.values()]
            entries = [*map(entries.__getitem__, self._positions)] if self._positions else entries
            views = map(dict.get, map(entries.__getitem__, self._owners), self._names)
            try:
                if (
                    [*map(_ADDRESS, views)] == self._addresses
                    and entries[self._holder][RUN] is self.counters
                    and params[0].is_cpu is self._first_on_cpu
                    and not (self.device and self.device.has_changed(params))
                ):
                    return entries
            except (KeyError, TypeError):  # A count was deleted, or replaced by a number.
                pass
        elif not params:
            self.xp, self.device, self.counters = NUMPY, None, plan.first_counters()
            self.tallies: Table = Table(plan.first_columns)
            return []
        capture.refuse("the first step, or the first since the state was edited,")
        entries = [state.get(param, {}) for param in params]
        return self.write(plan, params, state, columns_of(plan, entries, self._lead))

    @torch.inference_mode(False)
    def write(
        self, plan: Plan, params: list[Tensor], state: Any, columns: Columns
    ) -> list[dict[str, Any]]:
        """Put these tallies and the run's counters into the entries, and return the entries."""
        device, counters = ops.device_of(params), self._run_counters(plan, state)
        order = [index for indices in plan.cohorts.values() for index in indices]
        if device is None:
            self.xp, self.device = NUMPY, None
            self.tallies, self.counters = Table(columns, order), counters
        else:
            if not (self.device and self.device.device == device):
                self.device = DeviceState(device, self._members)
            self.device.load(plan, columns, order, counters)
            self.xp, self.tallies = self.device.xp, self.device.tallies
            self.counters = self.device.counters
        table, self._first_on_cpu = self.tallies, params[0].is_cpu
        entries = [self._entry(plan, index, param, state) for index, param in enumerate(params)]
        places = [(i, name) for i in range(len(params)) for name in plan.first_tallies(i)]
        for index, name in places:
            view = table.array[table.positions[name], table.places[index], ...]
            entries[index][name] = view.as_subclass(Cell) if device else torch.from_numpy(view)
        for entry in of_parameters(state):
            entry.pop(RUN, None)
        self._holder = holder(params)
        entries[self._holder][RUN] = self.counters
        self._plan, self._layout, self._params = plan, _layout(plan), params
        self._owners, self._names = zip(*places, strict=True)
        self._addresses = [entries[index][name].data_ptr() for index, name in places]
        self._keys = list(map(id, state))
        position = {key: number for number, key in enumerate(self._keys)}
        in_order = self._keys == [*map(id, params)]
        self._positions = None if in_order else [position[id(param)] for param in params]
        return entries

    def _entry(self, plan: Plan, index: int, param: Tensor, state: Any) -> dict[str, Any]:
        entry: dict[str, Any] = state.setdefault(param, {})
        if param.grad is None and type(entry) is dict and not entry.keys() & plan.slots(index):
            entry = state[param] = Entry(entry)
        if isinstance(entry, Entry):
            entry.slots = functools.partial(fitted_slots, plan, index, param, members=self._members)
        return entry

    def _run_counters(self, plan: Plan, state: Any) -> Counters:
        """An empty `state` is a new run, and a replaced one brings its own. Otherwise only some
        entries were edited, and the run goes on, whichever of them held its counters."""

        def is_ours(x: Any) -> bool:
            return isinstance(x, Tensor) and x.data_ptr() in addresses

        def is_unused(entry: dict[str, Any]) -> bool:  # A stock optimizer would not have it.
            step = entry.get(STEP, 0)
            return (
                is_ours(step)
                and all(map(is_ours, entry.values()))
                and not (step.is_meta or step.any())
            )

        addresses = set(self._addresses)
        entries = [entry for entry in of_parameters(state) if entry and not is_unused(entry)]
        edited = any(is_ours(entry.get(STEP)) for entry in entries)
        brought = next((entry[RUN] for entry in entries if RUN in entry), self.counters)
        if not edited and brought is self.counters and not any(RUN in x for x in entries):
            steps = (progress.to_python(x.get(STEP, 0)) for x in (*entries, brought))
            brought = brought | {"step": int(max(map(np.max, steps)))}  # A stock optimizer's.
        held = self.counters if edited else brought if entries else {}
        first = plan.first_counters()
        given = {n: x for n, x in held.items() if n in first and not getattr(x, "is_meta", False)}
        return first | {name: progress.to_python(x) for name, x in given.items()}

    def read_counters(self) -> Counters:
        return self.device.read_counters() if self.device else self.counters

    def write_counters(self, counters: Counters) -> None:
        if self.device:
            self.device.write_counters(counters)
        else:
            self.counters.update({name: progress.to_python(x) for name, x in counters.items()})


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
    return columns


def of_parameters(state: Mapping[Any, Any]) -> list[dict[str, Any]]:
    """A host may keep things of its own under other keys."""
    return [entry for key, entry in state.items() if isinstance(key, Tensor)]


def holder(params: Sequence[Tensor]) -> int:
    """Whose entry has the counters: torch.distributed.checkpoint restores only those that train."""
    return next((index for index, param in enumerate(params) if param.requires_grad), 0)


def _layout(plan: Plan) -> list[Any]:
    return [plan.first_tallies(index) for index in range(len(plan.infos))]
