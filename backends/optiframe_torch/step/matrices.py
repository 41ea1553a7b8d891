"""Runs a schedule that has calls, on a batch of parameters of one shape.

The passes write their temporaries stacked, so each call handles the whole batch at once. A batch is
finished before the next begins, which bounds the memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optiframe.base.ops import Array, known
from optiframe.compiler.graph import ARRAY, REAL, SCALAR
from optiframe.compiler.planner import Calls
from optiframe.step.paths import Path
from optiframe.step.recording import APPLIES, GRADIENT, PARAM
from optiframe_torch import batching, ops
from optiframe_torch.slots import work_dtype
from optiframe_torch.step.launch import Launch
from optiframe_torch.step.tables import Tables


class Batch:
    """The parameters at `indices`. `names` are a round of totals, or none for the update."""

    def __init__(
        self, tables: Tables, path: Path, names: Any, indices: Sequence[int], launch: Launch
    ) -> None:
        self.tables, self.path, self.launch = tables, path, launch
        self.schedule = schedule = path.schedules[names]
        self.indices, self.rows = indices, [tables.rows[index] for index in indices]
        count = len(indices) * tables.members * schedule.slices
        self.lead = (count,) if count > 1 else ()
        """The axis in front of every array. A single matrix needs none."""
        self.may_overwrite = not self.lead and tables.is_on_host and schedule.owns_slots()
        levels = enumerate(schedule.levels)
        calls = [((at, -1), x.calls, x.calls.inputs) for at, x in levels if x.calls]
        steps = sorted([*calls, *launch.steps], key=lambda step: step[0])
        last = {number: at for at, (*_, read) in enumerate(steps) for number in read}
        last |= dict.fromkeys(schedule.copies.values(), len(steps))
        self._steps = [
            (step, read, [number for number in read if last[number] == at])
            for at, (_, step, read) in enumerate(steps)
        ]

    @torch.no_grad()
    def run(self, params: Sequence[Tensor], grads: Sequence[Any], entries: Sequence[Any]) -> None:
        run = _Run(
            self, [entries[i] | {PARAM: params[i], GRADIENT: grads[i]} for i in self.indices]
        )
        with ops.without_autocast(self.tables.device.type):
            for step, read, spent in self._steps:
                if isinstance(step, Calls):
                    run.compute(step)
                else:
                    step(*map(run.temporary, read))
                for number in spent:
                    run.values.pop(number, None)
        for name, number in self.schedule.copies.items():
            run.store(str(name), run.values[number])


class _Run(ops.Replaying):
    """One step of a batch. It is also the `xp` that computes the graph's calls."""

    def __init__(self, batch: Batch, arrays: Sequence[dict[str, Tensor]]) -> None:
        self._like, self._work = arrays[0][PARAM], work_dtype(arrays[0][PARAM])
        super().__init__(self._like.device, self._work, vmapped=bool(batch.lead))
        self._batch, self._arrays, self._graph = batch, arrays, batch.schedule.graph
        self._given = [(batch.tables.given or {})[row] for row in batch.rows]
        is_certain = all(x.flags["applies"] is True for x in self._given)
        self._applies: Any = True if is_certain else self._scalar(APPLIES) > 0
        self.values: dict[int, Array] = {}
        self._lent: dict[int, str] = {}
        """The arrays that calls have been given as they lie in memory, by their addresses."""

    def temporary(self, number: int) -> Tensor:
        """A node as a kernel reads it. Where an update is skipped, a new one stays 0."""
        dtype = getattr(torch, self._batch.schedule.temporaries[number].dtype)
        if number not in self.values:
            make = torch.empty if self._applies is True else torch.zeros
            shape = self._batch.lead + self._graph.nodes[number].shape
            self.values[number] = make(shape, dtype=dtype, device=self._like.device)
        x = self.values[number]
        return x if x.dtype == dtype and x.is_contiguous() else x.to(dtype).contiguous()

    def _scalar(self, name: str) -> Array:
        first, *rest = (scalars.k.get(name) for scalars in self._given)
        if known(first) and all(known(x) and x == first for x in rest):
            return first
        batch = self._batch
        column = batch.tables.scalars[:, batch.path.scalars.index(name)]
        rows = torch.stack([column[row] for row in batch.rows]).to(self._work)
        return rows[..., None].expand(-1, -1, batch.schedule.slices).reshape(batch.lead)

    def _by_slice(self, name: str) -> list[Tensor]:
        """Each parameter's array of this name, with its slices in front."""
        parts, path = [each[name] for each in self._arrays], self._batch.path
        if name not in path.like_param or path.order == tuple(sorted(path.order)):
            return parts
        lead = range(parts[0].ndim - len(path.order))
        return [x.permute([*lead, *(len(lead) + axis for axis in path.order)]) for x in parts]

    def _array(self, name: str, shape: tuple[int, ...]) -> Tensor:
        parts = self._by_slice(name)
        x = torch.cat([x.reshape(-1, *shape) for x in parts]) if parts[1:] else parts[0]
        x = self.reshape(x, self._batch.lead + shape)
        if not parts[1:]:
            self._lent[x.untyped_storage().data_ptr()] = name
        return self._masked(x, 0.0) if name == GRADIENT else x  # A call may refuse a NaN.

    def _masked(self, new: Tensor, old: Array) -> Tensor:
        if self._applies is True:
            return new
        lead = self._batch.lead
        return torch.where(self._applies.view(lead + (1,) * (new.ndim - len(lead))), new, old)

    def compute(self, calls: Calls) -> None:
        nodes, lead, inputs = self._graph.nodes, self._batch.lead, {}
        for number in calls.inputs:
            op, _, shape, name, dtype = nodes[number]
            if op in (ARRAY, SCALAR):
                x = self._scalar(name) if op == SCALAR else self._array(name, shape)
            else:
                x = self.values[number]
            inputs[number] = (
                x if known(x) or dtype != REAL or x.dtype == self._work else x.to(self._work)
            )

        def replayed(own: dict[int, Array]) -> list[Tensor]:
            results = self._graph.replay(self, own, calls.outputs)
            return [self.broadcast(x, ()) if known(x) else x for x in results]

        results = batching.over_stacks(replayed, inputs, *lead) if lead else replayed(inputs)
        for number, x in zip(calls.outputs, results, strict=True):
            # A kernel will read the raw memory, so the shape must be the one that was planned.
            x = self.reshape(x, lead + nodes[number].shape)
            self.values[number] = x.clone() if self._is_at_risk(number, x) else x

    def _is_at_risk(self, number: int, x: Tensor) -> bool:
        """Whether a call has handed back a part of an array that the step may overwrite first."""
        if (name := self._lent.get(x.untyped_storage().data_ptr())) is None:
            return False
        is_itself = x.data_ptr() == self._arrays[0][name].data_ptr() and x.is_contiguous()
        return not (is_itself and self._batch.schedule.copies.get(name) == number)

    def store(self, name: str, new: Tensor) -> None:
        places = self._by_slice(name)
        if new.data_ptr() != places[0].data_ptr():
            if self._applies is not True:
                old = self._array(name, new.shape[len(self._batch.lead) :])
                new = self._masked(new.to(old.dtype), old)
            pieces = new.chunk(len(places)) if places[1:] else [new]
            pairs = zip(places, pieces, strict=True)
            torch._foreach_copy_(places, [self.reshape(x, place.shape) for place, x in pairs])

    def add_product_to_slot(
        self, beta: Array, slot: Array, alpha: Array, a: Array, b: Array
    ) -> Array:
        is_free = self._batch.may_overwrite and self._applies is True and not slot.is_inference()
        if is_free and known(beta) and known(alpha):
            return slot.addmm_(a, b, beta=beta, alpha=alpha)
        return super().add_product_to_slot(beta, slot, alpha, a, b)
