"""The two tables that tie kernels to a step: the addresses of its tensors, and its scalars.

torch's multi-tensor kernels pass their pointers as arguments, and so must split a long list.
"""

import itertools
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.ops import known
from optiframe.plan.plan import Cohort, Plan
from optiframe.step.recorded import Row
from optiframe.step.recording import APPLIES, FLAGS, GRADIENT, INCOMING, PARAM, REPLACED
from optiframe.step.scalars import ParamScalars
from optiframe_torch import ops, sharding
from optiframe_torch.step.guards import guard, increment_version
from optiframe_torch.step.pointers import Pointers

IS_PRESENT, HAS_GRADIENT = "is present", "has a gradient"
"""Two flags among a parameter's pointers: whether it has anything to update with, and whether this
call brought a gradient. They differ only while gradients are summed."""
_ADDRESS, _FIRST_VALUE = Tensor.data_ptr, FLAGS.index(APPLIES)


class Tables:
    """For the parameters that take the kernels, each of which has a row. Of a DTensor, its shard.

    The caller guarantees that the tensors are laid out as they were planned. A bind must succeed
    before every use. Between steps the tables keep no slot alive.
    """

    def __init__(
        self,
        plan: Plan,
        slots: Mapping[int, Sequence[str]],
        params: Sequence[Tensor],
        members: int | None,
    ) -> None:
        """`slots` names those that the kernels use, for each parameter in the order of the rows."""
        self.rows = {index: row for row, index in enumerate(slots)}
        self.members, self._is_stacked = members or 1, members is not None
        self._every = [params[index] for index in slots]
        self.device, self.is_on_host = self._every[0].device, ops.on_host(self._every)
        self._is_sharded = any(map(sharding.is_sharded, self._every))
        self._homes = [*map(_ADDRESS, self._local(self._every))]

        self._slots = [(index, name) for index, names in slots.items() for name in names]
        self._coded = [
            (index, name)
            for index in slots
            for name in plan.codes(index)
            if name not in slots[index]
        ]
        """The 8-bit slots. A host that assigns one by its own name needs it encoded."""
        first, last = (PARAM, GRADIENT), (IS_PRESENT, HAS_GRADIENT, INCOMING)
        keys = [(index, name) for name in first for index in slots] + self._slots
        keys += [(index, name) for name in last for index in slots]
        self.places = {key: place for place, key in enumerate(keys)}
        """By a parameter and a name, the place among the pointers."""
        self.pointers = Pointers(len(keys), self.device)
        self._flags = self.pointers.host[-len(last) * len(slots) :].reshape(len(last), -1)

        layouts = {cohort: Row.of(plan, cohort) for cohort in plan.cohorts}
        width = max(len(row.names) for row in layouts.values())
        self.scalars = self.zeros(len(slots), width, self.members)
        self._layouts = {cohort: (row, *_packing(row, width)) for cohort, row in layouts.items()}
        self._bytes = self.scalars.numpy().data.cast("B") if self.is_on_host else memoryview(b"")
        self.given: dict[int, ParamScalars] | None = None
        """If this is a dict, it gets each parameter's scalars as `set_scalars` is given them."""
        self._incoming: tuple[Any, Any, Any] = (None, None, None)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self.device)

    def _local(self, tensors: list[Tensor]) -> list[Tensor]:
        return [*map(sharding.local, tensors)] if self._is_sharded else tensors

    def select(self, present: Sequence[bool]) -> bool:
        """Run on the parameters that have a gradient. False if there is none."""
        flags = [*map(present.__getitem__, self.rows)]
        self.indices = [*itertools.compress(self.rows, flags)]
        self._params = [*itertools.compress(self._every, flags)]
        self._addresses = [*itertools.compress(self._homes, flags)]
        owners, names = zip(*self._slots, strict=True) if self._slots else ((), ())
        has_slot = [*map(present.__getitem__, owners)]
        self._owners, self._names = ([*itertools.compress(x, has_slot)] for x in (owners, names))
        coded = [pair for pair in self._coded if present[pair[0]]]
        self._coded_owners, self._coded_names = [x for x, _ in coded], [x for _, x in coded]
        chosen = np.frombuffer(bytes([*flags, *flags, *has_slot]), bool)
        self._cells = slice(len(chosen)) if all(flags) else np.flatnonzero(chosen)
        named = enumerate(self._names, 2 * len(self.indices)) if "average" in names else ()
        self._averages = [position for position, name in named if name == "average"]
        self.pointers.edit()
        self._flags[:2], self._incoming = chosen[: len(flags)], (*self._incoming[:2], None)
        return bool(self.indices)

    def bind(self, grads: Sequence[Tensor], entries: Sequence[Any], guards: Any = None) -> Any:
        """Point at this step's tensors, and return them for the caller to keep alive.

        Return None if a tensor changed its layout, or if a parameter moved, since it may now
        overlap another. A caller that has checked the layouts says whether to set up the `guards`.
        This runs on every step, so it has no Python loop.
        """
        if self._coded and any(
            map(operator.contains, map(entries.__getitem__, self._coded_owners), self._coded_names)
        ):
            return None
        slots = map(dict.get, map(entries.__getitem__, self._owners), self._names)
        tensors: list[Any]
        shards = tensors = [*self._params, *map(grads.__getitem__, self.indices), *slots]
        if self._is_sharded:
            shards, layouts = self._local(tensors), [*map(sharding.layout, tensors)]
            if guards is None and layouts != self._shardings:
                return None
            self._shardings: Any = layouts
        if guards is None:
            if not self._unchanged(*shards):
                return None
        elif guards:
            self._unchanged: Callable[..., bool] = guard(shards)
        if (addresses := [*map(_ADDRESS, shards)]) != self._addresses:
            count = len(self.indices)
            if addresses[:count] != self._addresses[:count]:
                return None
            if not all(addresses) and any(x.numel() and not x.data_ptr() for x in shards):
                return None
            self._addresses = self.pointers.edit()[self._cells] = addresses
        return tensors

    def take_incoming(self, grads: Sequence[Tensor | None], fits: Any) -> bool:
        """Point at the gradients to add to the sums, if each `fits(index, grad)`."""
        indices = [index for index in self.rows if grads[index] is not None]
        tensors, (seen, unchanged, old) = [grads[index] for index in indices], self._incoming
        if self._is_sharded or seen != indices or not unchanged(*tensors):
            if not all(map(fits, indices, tensors)):
                return False
            unchanged = self._is_sharded or guard(tensors)
        addresses = [*map(_ADDRESS, self._local(tensors))]
        if seen != indices or addresses != old:
            self.pointers.edit()
            rows, self._flags[1:] = [self.rows[index] for index in indices], 0
            self._flags[1, rows], self._flags[2, rows] = 1, addresses
        self._incoming = indices, unchanged, addresses
        return True

    def note_writes(self, tensors: list[Tensor]) -> None:
        """Autograd must see the writes, also to the averages, on which a target network may run."""
        averages = self._averages and [*map(tensors.__getitem__, self._averages)]
        increment_version(self._params + averages)

    def set_scalars(self, cohort: Cohort, rows: Sequence[int], scalars: ParamScalars) -> None:
        """Fill these rows. On a device torch's operations do it, and leave the first flags."""
        layout, packed, of_k = self._layouts[cohort]
        flags = scalars.flags
        if self.given is not None:
            self.given |= dict.fromkeys(rows, scalars)
        if self.is_on_host and not self._is_stacked:
            # NumPy's indexing would be a tenth of a small model's step.
            own = map(flags.get, layout.flags)
            row = packed(0, 0, flags["applies"], flags.get("first", 0), *own, *of_k(scalars.k))
            if type(rows) is range:
                self._bytes[rows.start * len(row) : rows.stop * len(row)] = row * len(rows)
                return
            for position in rows:
                self._bytes[position * len(row) : (position + 1) * len(row)] = row
            return
        values = layout.values(scalars)
        if self.is_on_host:
            table = self.scalars.numpy()
            chosen = slice(rows.start, rows.stop) if type(rows) is range else rows
            for column, value in enumerate([0.0] * _FIRST_VALUE + values):
                table[chosen, column] = value
            return
        xp, shape = ops.TorchOps(self.device), (len(rows), self.members)
        columns = [xp.convert(float(x) if known(x) else x, self.scalars) for x in values]
        self._write(rows, _FIRST_VALUE, torch.stack([x.expand(shape) for x in columns], 1))

    def set_replaced(self, flags: Mapping[int, Tensor]) -> None:
        """Flag the replaced parameters, among those whose samples the kernels do not take."""
        if indices := [index for index in flags if index in self.rows]:
            values = torch.stack([flags[index] for index in indices]).to(self.scalars)
            self._write([self.rows[i] for i in indices], FLAGS.index(REPLACED), values[:, None])

    def _write(self, rows: Sequence[int], first: int, values: Tensor) -> None:
        cells = self.scalars[:, first : first + values.shape[1]]
        if type(rows) is range:
            cells[rows.start : rows.stop] = values
        else:  # Indexing would copy the rows from the host.
            torch._foreach_copy_([*map(cells.unbind().__getitem__, rows)], values.unbind())


def _packing(row: Row, width: int) -> tuple[Callable[..., bytes], Callable[..., Any]]:
    """A function that packs a row's values as bytes, and one that picks its values from `k`."""
    count = len(row.names)
    packed = struct.Struct(f"{count}d{8 * (width - count)}x").pack
    return packed, operator.itemgetter(*row.k) if row.k[1:] else lambda k: map(k.get, row.k)
