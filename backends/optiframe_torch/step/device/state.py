"""The counts on a device. They change in place, so a captured graph goes on finding them."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.ops import Ops, known
from optiframe.chain import Counters, Plan
from optiframe.chain.tallies import Columns, Table
from optiframe.errors import OptiframeWarning
from optiframe.rules import Scalars
from optiframe_torch import ops
from optiframe_torch.ops import TorchOps
from optiframe_torch.step.device.settings import DeviceSettings


class Cell(Tensor):
    """A view of a `DeviceTable`. A write through an ordinary `.data` would leave no trace."""

    __torch_function__: Any = torch.nn.Parameter.__torch_function__
    data: Any = property(Tensor.detach, Tensor.data.__set__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


class DeviceTable(Table):
    """Tallies that Python must not read.

    Parameters that are known to have equal ones share their scalars. Otherwise each tally comes as
    a tensor of shape (parameters, members or 1), so differing counts add no operations.
    """

    def __init__(self, columns: Columns, order: Sequence[int], xp: Ops, device: Any) -> None:
        super().__init__(columns, order)
        self._labels: list[Any] = [self.array[:, place].tobytes() for place in self.places]
        """Equal for parameters whose tallies were equal and have moved alike."""
        self.array = torch.tensor(self.array, dtype=xp.wide, device=device)
        self._xp, self._seen_version = xp, self.array._version

    @property
    def edited(self) -> bool:
        return bool(self.array._version != self._seen_version)

    def forget(self) -> None:
        """The tallies are about to move without Python."""
        self._labels = []

    def move_into(self, old: "DeviceTable") -> bool:
        """Take over the memory of a table that is laid out alike."""
        if old.positions != self.positions or not np.array_equal(old.places, self.places):
            return False
        self.array = old.array.copy_(self.array)
        self._seen_version = self.array._version
        return True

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
        for index in indices if self._labels else ():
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
        self._cells: dict[str, Tensor] = {}
        """`counters` is among the entries, where a host may replace a value."""
        self._known: dict[str, tuple[int, Any]] = {}
        """Counters that Python has followed, with the version of the tensor that held each."""
        self.captured: list[Any] = []
        """What graphs point at, to be kept alive. Empty until one is captured."""

    def has_changed(self, params: Sequence[Tensor]) -> bool:
        """Whether a host has edited a count, or moved the model."""
        same = [*map(id, self.counters.values())] == [*map(id, self._cells.values())]
        return self.tallies.edited or not same or ops.device_of(params) != self.device

    def load(self, plan: Plan, columns: Columns, order: Sequence[int], counters: Counters) -> None:
        old, self.tallies = self.tallies, DeviceTable(columns, order, self.xp, self.device)
        if self.captured:
            self.tallies.forget()
            if not self.tallies.move_into(old):
                self.warn_of_stale_graphs()
        else:
            lead = () if self.members is None else (self.members,)
            self._known, self._cells = {}, {}
            for name, first in plan.first_counters().items():
                dtype = self.xp.integer if isinstance(first, int) else self.xp.wide
                self._cells[name] = torch.zeros(lead, dtype=dtype, device=self.device)
        self.counters = dict(self._cells)
        self.write_counters(counters)

    def warn_of_stale_graphs(self) -> None:
        warnings.warn(
            "the optimizer's parameters or groups, or the tensors that hold its settings, have "
            "changed since its step was captured in a CUDA graph. A replay would not see that; "
            "capture the step again.",
            OptiframeWarning,
            stacklevel=2,
        )

    def read_counters(self) -> Counters:
        """As Python numbers where they are certain, which spares a step whole branches."""
        known_now = {
            n: x for n, (seen, x) in self._known.items() if seen == self._cells[n]._version
        }
        return self._cells | known_now

    def write_counters(self, counters: Counters) -> None:
        old = self.read_counters()
        for name, value in counters.items():
            cell = self._cells[name]
            if not known(value):
                cell.copy_(value if isinstance(value, Tensor) else self.xp.convert(value, cell))
            elif not known(old[name]) or old[name] != value:
                cell.fill_(value)
                if not self.captured:
                    self._known[name] = cell._version, value

    def forget(self, counters: Sequence[str]) -> None:
        """These, and the tallies, are about to move without Python."""
        self.tallies.forget()
        for name in counters:
            self._known.pop(name, None)

    def begin_capture(self) -> None:
        self.forget(list(self._cells))
        self.captured += [self.tallies.array, self.settings.table, self.settings.live]
