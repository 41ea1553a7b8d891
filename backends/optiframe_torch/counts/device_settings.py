"""The settings in a device's memory, where a kernel and a captured graph read them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.ops import Ops, known
from optiframe.plan.plan import Plan
from optiframe.state.written import Written, flagged
from optiframe_torch import capture

VALUE, IS_WRITTEN = range(2)
Live = Sequence[Mapping[str, Tensor]]
"""For each group, the settings that a host keeps in tensors on the device."""


class DeviceSettings:
    def __init__(self, xp: Ops, device: torch.device, members: int | None) -> None:
        self._xp, self._members = xp, members
        self.table = torch.zeros(0, dtype=xp.wide, device=device)
        """The settings, shaped (host group, VALUE or IS_WRITTEN, setting, members or 1)."""
        self.columns: dict[str, int] = {}
        self.written: Sequence[Written] = ()
        self.live: Live = ()
        self._uploaded: np.ndarray = np.zeros(0)

    @property
    def followed(self) -> list[dict[str, int]]:
        """Which tensors are `live`, in a form that can be compared."""
        return [{key: id(x) for key, x in each.items()} for each in self.live]

    def upload(self, plan: Plan, written: Sequence[Written], live: Live) -> None:
        """Send the settings to the device if one has changed, in place where the shape allows."""
        if written is self.written:
            return
        self.columns = {key: column for column, key in enumerate(plan.settings)}
        array = np.zeros((len(written), 2, len(self.columns), self._members or 1))
        array[:, VALUE] = np.array([*plan.nominals.values()])[:, None]
        for rows, each, tensors in zip(array, written, live, strict=True):
            for key, value in {**each.values, **dict.fromkeys(tensors, 0.0)}.items():
                rows[VALUE, self.columns[key]], rows[IS_WRITTEN, self.columns[key]] = value, 1
        if not np.array_equal(array, self._uploaded):
            capture.refuse(
                "a step whose settings have changed since the last one",
                "Write them through optimizer.hyperparams, outside the graph.",
            )
            with torch.inference_mode(False):
                new = self._xp.convert(array, self.table)
                self.table = self.table.copy_(new) if new.shape == self.table.shape else new
            self._uploaded = array
        self.written, self.live = written, live

    def follow_tensors(self) -> None:
        """Copy the hosts' own tensors in, on the device."""
        pairs = [(group, *item) for group, each in enumerate(self.live) for item in each.items()]
        if pairs:
            cells = [self.table[group, VALUE, self.columns[key]] for group, key, _ in pairs]
            values = [x.detach().reshape(-1).expand(self._members or 1) for *_, x in pairs]
            torch._foreach_copy_(cells, values)

    def for_operations(self, plan: Plan, capturing: bool) -> Sequence[Written]:
        """The settings for torch's operations: Python numbers, unless a graph would keep them."""
        every = []
        for group, (each, live) in enumerate(zip(self.written, self.live, strict=True)):
            varying = (key for key, value in each.values.items() if not known(value))
            keys = plan.settings if capturing else [*live, *varying]
            values = {key: self._cell(group, VALUE, key) for key in keys}
            flags = flagged(plan) if capturing else ()
            asked = {key: self._cell(group, IS_WRITTEN, key) > 0 for key in flags}
            every.append(Written({**each.values, **values}, asked))
        return every

    def _cell(self, group: int, row: int, key: str) -> Any:
        cell = self.table[group, row, self.columns[key]]
        return cell if self._members else cell[0]
