"""Runs a schedule that has calls, on a batch of parameters of one shape.

The passes write their temporaries stacked, so each call handles the whole batch at once. A batch is
finished before the next begins, which bounds the memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optiframe.base.ops import Array, known
from optiframe.compiler.graph import ARRAY, REAL, SCALAR, needed
from optiframe.compiler.planner import Calls
from optiframe.step.paths import Path
from optiframe.step.recording import APPLIES, GRADIENT, PARAM
from optiframe_torch import batching, ops
from optiframe_torch.slots import work_dtype
from optiframe_torch.step.launch import Launch
from optiframe_torch.step.tables import Tables

_INTO_SLOT = "add_product_to_slot"


class Batch:
    def __init__(
        self,
        tables: Tables,
        path: Path,
        names: tuple[str, ...],
        indices: Sequence[int],
        launch: Launch,
    ) -> None:
        """`names` are those of a round of totals, or none for the update."""
        self._tables, self._path, self._schedule = tables, path, path.schedules[names]
        self._indices, self._rows = indices, [tables.rows[index] for index in indices]
        self._count = len(indices) * tables.members * self._schedule.slices
        self.launch, levels = launch, enumerate(self._schedule.levels)
        calls = [((at, -1), x.calls, x.calls.inputs) for at, x in levels if x.calls]
        self._steps = sorted([*calls, *launch.steps], key=lambda step: step[0])
        self._last_use = {x: at for at, (*_, read) in enumerate(self._steps) for x in read}
        self._last_use |= dict.fromkeys(self._schedule.copies.values(), len(self._steps))
        self._may_overwrite = self._count == 1 and tables.is_on_host and self._owns_slots()

    def _owns_slots(self) -> bool:
        """Whether nothing but `add_product_to_slot` reads the slot that it is to replace."""
        graph, copies = self._schedule.graph, self._schedule.copies
        read = {x for level in self._schedule.levels for each in level.passes for x in each.sources}
        outputs = [x for level in self._schedule.levels if level.calls for x in level.calls.outputs]
        uses = [x for n in needed(graph.nodes, outputs) for x in graph.nodes[n].operands]
        owned = 0
        for name, number in copies.items():
            if graph.name_of(number) == _INTO_SLOT:
                slot = graph.nodes[number].operands[1]
                owned += (
                    graph.nodes[slot].detail == name and uses.count(slot) == 1 and name not in read
                )
        return owned == sum(name == _INTO_SLOT for name, _ in graph.calls)

    @torch.no_grad()
    def run(self, params: Sequence[Tensor], grads: Sequence[Any], entries: Sequence[Any]) -> None:
        self._arrays = [entries[i] | {PARAM: params[i], GRADIENT: grads[i]} for i in self._indices]
        self._like, values = params[self._indices[0]], dict[int, Tensor]()
        self._given = [(self._tables.given or {})[row] for row in self._rows]
        is_certain = all(x.flags["applies"] is True for x in self._given)
        self._applies: Any = True if is_certain else self._scalar(APPLIES) > 0
        with ops.without_autocast(self._like.device.type):
            for at, (_, step, read) in enumerate(self._steps):
                if isinstance(step, Calls):
                    values |= zip(step.outputs, self._call(step, values), strict=True)
                else:
                    given = [self._temporary(number, values.get(number)) for number in read]
                    values = dict(zip(read, given, strict=True)) | values
                    step(*given)
                values = {x: value for x, value in values.items() if self._last_use.get(x, 0) > at}
        for name, number in self._schedule.copies.items():
            self._copy(str(name), values[number])
        self._arrays = []

    def _temporary(self, number: int, value: Tensor | None) -> Tensor:
        """A temporary as a kernel reads it. Where an update is skipped, a new one stays 0."""
        dtype = getattr(torch, self._schedule.temporaries[number].dtype)
        if value is not None:
            return value.to(dtype).contiguous()
        shape = self._count, *self._schedule.graph.nodes[number].shape
        make = torch.empty if self._applies is True else torch.zeros
        return make(shape, dtype=dtype, device=self._like.device)

    def _scalar(self, name: str) -> Array:
        first, *rest = (scalars.k.get(name) for scalars in self._given)
        if known(first) and all(known(x) and x == first for x in rest):
            return first
        column = self._tables.scalars[:, self._path.scalars.index(name)]
        rows = torch.stack([column[row] for row in self._rows]).to(work_dtype(self._like))
        return rows[..., None].expand(-1, -1, self._schedule.slices).reshape(-1)

    def _by_slice(self, name: str) -> list[Tensor]:
        """Each parameter's array of this name, with its slices in front."""
        parts = [each[name] for each in self._arrays]
        order = self._path.order if name in self._path.like_param else ()
        lead = range(parts[0].ndim - len(order))
        return [x.permute([*lead, *(len(lead) + axis for axis in order)]) for x in parts]

    def _array(self, name: str, shape: Sequence[int]) -> Tensor:
        parts = [x.reshape(-1, *shape) for x in self._by_slice(name)]
        stack = torch.cat(parts) if parts[1:] else parts[0]
        return self._masked(stack, 0.0) if name == GRADIENT else stack

    def _masked(self, new: Tensor, old: Array) -> Tensor:
        if self._applies is True:
            return new
        return torch.where(self._applies.view(-1, *[1] * (new.ndim - 1)), new, old)

    def _call(self, calls: Calls, values: dict[int, Tensor]) -> list[Tensor]:
        graph, work, inputs, lent = self._schedule.graph, work_dtype(self._like), {}, {}
        for number in calls.inputs:
            op, _, shape, name, dtype = graph.nodes[number]
            if op == SCALAR:
                inputs[number] = self._scalar(name)
                continue
            x = self._array(name, shape) if op == ARRAY else values[number]
            if op == ARRAY:
                lent[x.untyped_storage().data_ptr()] = name
            inputs[number] = x.to(work) if dtype == REAL else x
        xp = _Replaying(self._like, self._count > 1, self._may_overwrite and self._applies is True)

        def replayed(own: dict[int, Array]) -> list[Tensor]:
            results = graph.replay(xp, own, calls.outputs)
            return [xp.broadcast(x, ()) if known(x) else x for x in results]

        results = list(batching.over_stacks(replayed, inputs, self._count))
        for at, (number, x) in enumerate(zip(calls.outputs, results, strict=True)):
            # A kernel will read the raw memory, so the shape must be the one that was planned.
            x = x.reshape(self._count, *graph.nodes[number].shape)
            x = x.to(work) if graph.nodes[number].dtype == REAL else x
            # A call may hand back an array that the step is about to overwrite.
            name = lent.get(x.untyped_storage().data_ptr())
            is_safe = name is None or (
                self._schedule.copies.get(name) == number and x.is_contiguous()
            )
            results[at] = x if is_safe else x.clone()
        return results

    def _copy(self, name: str, new: Tensor) -> None:
        places = self._by_slice(name)
        if new.data_ptr() != places[0].data_ptr():
            if self._applies is not True:
                new = self._masked(new, self._array(name, new.shape[1:]).to(new.dtype))
            pieces = new.chunk(len(places))
            views = [place.view(piece.shape) for place, piece in zip(places, pieces, strict=True)]
            torch._foreach_copy_(views, pieces)


class _Replaying(ops.TorchOps):
    """Computes a graph's calls. `overwrites` allows it to update a slot in place."""

    def __init__(self, like: Tensor, vmapped: bool, overwrites: bool) -> None:
        super().__init__(like.device, vmapped)
        self._like, self._overwrites = like, overwrites

    def broadcast(self, number: Array, shape: Sequence[int]) -> Array:
        x = self.constant(number, work_dtype(self._like), self._like) if known(number) else number
        return x.expand(shape)

    def add_product_to_slot(
        self, beta: Array, slot: Array, alpha: Array, a: Array, b: Array
    ) -> Array:
        if self._overwrites and known(beta) and known(alpha) and not slot.is_inference():
            return slot.addmm_(a, b, beta=beta, alpha=alpha)
        return super().add_product_to_slot(beta, slot, alpha, a, b)
