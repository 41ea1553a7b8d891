"""The counts on a device. They change in place, so a captured graph goes on finding them."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.ops import Ops, known
from optiframe.errors import OptiframeWarning
from optiframe.plan.plan import Counters, Plan
from optiframe.rules import Scalars
from optiframe.state.tallies import Columns, Table
from optiframe_torch import ops
from optiframe_torch.counts.cells import CounterCopies
from optiframe_torch.counts.device_settings import DeviceSettings
from optiframe_torch.counts.run_counters import shown_names
from optiframe_torch.ops import TorchOps


class DeviceTable(Table):
    """Tallies that Python must not read.

    Parameters that are known to have equal ones share their scalars. Otherwise each tally comes as
    a tensor of shape (parameters, members or 1), so differing counts add no operations.
    """

    def __init__(self, columns: Columns, order: Sequence[int], xp: Ops, device: Any) -> None:
        super().__init__(columns, order)
        self._labels: list[Any] = [self.array[:, place].tobytes() for place in self.places]
        """Parameters with equal labels are known to have equal tallies."""
        self.array = torch.tensor(self.array, dtype=xp.wide, device=device)
        self._xp, self._seen_version = xp, self.array._version

    @property
    def edited(self) -> bool:
        return bool(self.array._version != self._seen_version)

    def forget(self) -> None:
        """Forget which tallies are equal, since they are about to change without Python."""
        self._labels = []

    def move_into(self, old: "DeviceTable") -> bool:
        """Take over the memory of a table that is laid out alike."""
        if old.positions != self.positions or not np.array_equal(old.places, self.places):
            return False
        self.array = old.array.copy_(self.array)
        self._seen_version = self.array._version
        return True

    def take_version(self, old: "DeviceTable") -> None:
        """Take over the old table's tensor, whose `_version` counts edits through its cells."""
        old.array.data = self.array
        self.array, self._seen_version = old.array, old.array._version

    def groups(self, indices: Sequence[int]) -> Sequence[tuple[Sequence[int], Scalars]]:
        if not indices:
            return ()
        if self._labels and len({self._labels[index] for index in indices}) == 1:
            rows = self.array[:, self.places[indices[0]]].clone()
        else:
            every = self._cells().unbind(1)
            rows = torch.stack([every[place] for place in self.places[[*indices]]], 1)
        return [(indices, dict(zip(self.positions, rows, strict=True)))]

    def write(self, indices: Sequence[int], values: Scalars) -> None:
        places = self.places[[*indices]]
        for name, value in values.items():
            cells, value = self._cells()[self.positions[name]], self._xp.convert(value, self.array)
            if np.all(np.diff(places) == 1):
                cells[places[0] : places[-1] + 1] = value
            else:  # Indexing would copy the places from the host.
                every, value = cells.unbind(), value.expand(len(places), cells.shape[1])
                torch._foreach_copy_([every[place] for place in places], value.unbind())
        self._seen_version = self.array._version
        moved: dict[Any, Any] = {}
        if self._labels:
            for index in indices:
                self._labels[index] = moved.setdefault(self._labels[index], object())

    def _cells(self) -> Tensor:
        return self.array.view(*self.array.shape[:2], -1)


class DeviceState:
    """The tallies, counters and settings of one optimizer, as a step on a device reads them."""

    def __init__(self, device: torch.device, members: int | None) -> None:
        self.device, self.xp, self.members = device, TorchOps(device), members
        self.settings = DeviceSettings(self.xp, device, members)
        self.tallies: Any = None
        self.counters: dict[str, Tensor] = {}
        self._copies = CounterCopies(device, self.xp.wide)
        self.tensors: dict[str, Tensor] = {}
        """The copies of the counters that `state` shows."""
        self._known: dict[str, tuple[int, Any]] = {}
        """Counters that Python has followed, with the version of the tensor that held each."""
        self.captured: list[Any] = []
        """What graphs point at, to be kept alive. Empty until one is captured."""

    def has_changed(self, params: Sequence[Tensor]) -> bool:
        """Whether a host has edited a count, or moved the model."""
        return self.tallies.edited or self.edited or ops.device_of(params) != self.device

    @property
    def edited(self) -> bool:
        return self._copies.edited

    def show(self, counters: Counters) -> None:
        """Bring `tensors` up to date. The argument is always this object's own `counters`."""
        self._copies.refresh(overwrites_edits=True)

    def load(self, plan: Plan, columns: Columns, order: Sequence[int], counters: Counters) -> None:
        old, self.tallies = self.tallies, DeviceTable(columns, order, self.xp, self.device)
        if self.captured:
            self.tallies.forget()
            if not self.tallies.move_into(old):
                self.warn_of_stale_graphs()
        else:
            if old is not None:
                self.tallies.take_version(old)
            self._make_counters(plan.first_counters())
        self.write_counters(counters)

    def _make_counters(self, first: Counters) -> None:
        def zeros(dtype: Any, *rows: int) -> Tensor:
            return torch.zeros((*rows, *lead), dtype=dtype, device=self.device)

        lead, shown = () if self.members is None else (self.members,), shown_names(first)
        whole = [name for name in shown if isinstance(first[name], int)]
        others = [name for name in shown if name not in whole]
        blocks = [zeros(self.xp.integer, len(whole)), zeros(self.xp.wide, len(others))]
        # Through `data`, each row counts its own versions.
        rows = (row.data for block in blocks for row in block)
        cells = dict(zip([*whole, *others], rows, strict=True))
        self.counters = {n: cells[n] if n in cells else zeros(self.xp.integer) for n in first}
        self._known, self.tensors = {}, dict(zip(cells, self._copies.follow(blocks), strict=True))

    def warn_of_stale_graphs(self) -> None:
        warnings.warn(
            "the optimizer's parameters or groups, or the tensors that hold its settings, have "
            "changed since its step was captured in a CUDA graph. A replay would not see that; "
            "capture the step again.",
            OptiframeWarning,
            stacklevel=2,
        )

    def read_counters(self) -> Counters:
        """The counters, as Python numbers where those are certain, which spares a step branches."""
        known_now = {
            n: x for n, (seen, x) in self._known.items() if seen == self.counters[n]._version
        }
        return self.counters | known_now

    def write_counters(self, counters: Counters) -> None:
        old = self.read_counters()
        for name, value in counters.items():
            cell = self.counters[name]
            if not known(value):
                cell.copy_(value if isinstance(value, Tensor) else self.xp.convert(value, cell))
            elif not known(old[name]) or old[name] != value:
                cell.fill_(value)
                if not self.captured:
                    self._known[name] = cell._version, value

    def forget(self, counters: Sequence[str]) -> None:
        """Forget these counters and the tallies, which are about to change without Python."""
        self.tallies.forget()
        for name in counters:
            self._known.pop(name, None)

    def begin_capture(self) -> None:
        self.forget(list(self.counters))
        self.captured += [self.tallies.array, self.settings.table, self.settings.live]
