"""The tables that point the element kernels at a list of tensors, of any programs and dtypes.

torch's multi-tensor kernels pass their pointers as arguments, and so must split a long list.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.ops import known
from optiframe.compiler.program import Recording
from optiframe.plan.plan import SAMPLE, SUM, Cohort, Plan
from optiframe.step import elementwise, recorded
from optiframe.step.scalars import ParamScalars
from optiframe_torch.ops import TorchOps
from optiframe_torch.step import sampling, sharding
from optiframe_torch.step.gpu import element_source, jit
from optiframe_torch.step.gpu.element_source import (
    ARRAYS,
    BLOCK,
    HAS_GRADIENT,
    INCOMING,
    IS_PRESENT,
    SAMPLE_WORDS,
    Kind,
)
from optiframe_torch.step.gpu.pointers import Pointers
from optiframe_torch.step.guards import guard, increment_version
from optiframe_torch.step.slots import slot_dtype, work_dtype

CHUNK_BLOCKS = 8
"""Blocks per chunk, enough to repay its start. A small model gets fewer, to fill the device."""
ENOUGH_CHUNKS = 1024
"""This many chunks fill a device. No tensor gets more, as each chunk may add up all their sums."""
_ADDRESS = Tensor.data_ptr


class DeviceLaunch:
    """The GPU's counterpart of the CPU's `Launch`. It works on a DTensor's local shard."""

    def __init__(
        self, plan: Plan, indices: Sequence[int], params: Sequence[Tensor], members: int | None
    ) -> None:
        self._plan, self._members = plan, members
        self.rows = {index: row for row, index in enumerate(indices)}
        self._every = [params[i] for i in indices]
        self._is_sharded = any(map(sharding.is_sharded, self._every))
        self._homes = [*map(_ADDRESS, self._local(self._every))]
        self.device = self._every[0].device
        self._xp = xp = TorchOps(self.device)

        describe = functools.cache(functools.partial(_describe, plan))
        # Shards are sampled across the ranks, and a survey needs the flags before any kernel runs.
        can_sample = not (self._is_sharded or plan.needs_survey)
        self.sampled = {
            index: sampling.offsets(plan.infos[index], params[index], members)[0]
            for index in indices
            if can_sample and SAMPLE in plan.slots(index)
        }
        """The parameters whose samples the kernels take, each with its elements' offsets."""
        described = [
            describe(plan.cohort_of[i], params[i].dtype, i in self.sampled) for i in indices
        ]
        self._recordings = [recording for recording, _, _ in described]
        self.kinds = tuple(dict.fromkeys(kind for _, kind, _ in described))
        self.sources = element_source.sources(self.kinds, plan.needs_norm)
        offsets: dict[tuple[float, ...], int] = {}
        for _, _, constants in described:
            offsets.setdefault(constants, sum(map(len, offsets)))
        chunks = self._cut([(self.kinds.index(kind), offsets[each]) for _, kind, each in described])

        pointers, scalars = element_source.widths(self.kinds)
        sums, count = max(len(kind.program.sums) for kind in self.kinds), members or 1
        zeros = functools.partial(torch.zeros, dtype=torch.float64, device=self.device)
        self.scalars = zeros(len(indices), scalars, count)
        self.partial = zeros(1 + sums, count, len(chunks))
        self.everyone = zeros(count) + 1
        self._chunks = xp.constant(chunks, torch.int64, self.scalars)
        self._constants = xp.convert(np.array([*itertools.chain(*offsets), 0.0]), self.scalars)
        self._grid = len(chunks), count
        self.pointers = Pointers((len(indices), pointers), self.device)
        self._incoming_guard: tuple[Any, Any] = (None, None)

    def _local(self, tensors: list[Tensor]) -> list[Tensor]:
        return [*map(sharding.local, tensors)] if self._is_sharded else tensors

    def _cut(self, words: Sequence[tuple[int, int]]) -> np.ndarray:
        """Cut the tensors into chunks: as many on every rank, and grouped by their sharding."""
        count = self._members or 1
        blocks = [-(-sharding.mean_size(x) // (count * BLOCK)) for x in self._every]
        length = min(max(sum(blocks) * count // (4 * ENOUGH_CHUNKS), 1), CHUNK_BLOCKS)
        layouts: dict[Any, list[int]] = {}
        for row in sorted(range(len(blocks)), key=lambda row: -blocks[row]):  # Long ones first.
            layouts.setdefault(sharding.layout(self._every[row]), []).append(row)
        chunks: list[tuple[int, ...]] = []
        self._shared_spans: list[tuple[Any, slice]] = []
        for layout, rows in layouts.items():
            begin = len(chunks)
            for row in rows:
                size, first = sharding.local(self._every[row]).numel() // count, len(chunks)
                number = min(max(-(-blocks[row] // length), 1), ENOUGH_CHUNKS)
                step, (kind, constants) = -(-size // (number * BLOCK)), words[row]
                for start in (step * n for n in range(number)):
                    stop = min((start + step) * BLOCK, size)
                    chunks.append((row, kind, size, start, stop, first, number, constants))
            if layout:
                self._shared_spans.append((layout, slice(begin, len(chunks))))
        return np.array(chunks, np.int64)

    def select(self, present: Sequence[bool]) -> bool:
        """Run on the parameters that have a gradient. False if there is none."""
        chosen = [(index, row) for index, row in self.rows.items() if present[index]]
        self._indices, self._chosen = [i for i, _ in chosen], [row for _, row in chosen]
        self._params = [self._every[row] for row in self._chosen]
        slots: list[Any] = [
            (index, name, row, column)
            for index, row in chosen
            for column, name in enumerate(self._recordings[row].arrays[2:], ARRAYS + 2)
        ]
        start, sampled = self.pointers.width - SAMPLE_WORDS, self.sampled.keys() & self._indices
        slots += [(index, SAMPLE, self.rows[index], start) for index in sorted(sampled)]
        self._slot_owners, self._slot_names = ([slot[n] for slot in slots] for n in (0, 1))
        cells = [(row, ARRAYS + n) for n in (0, 1) for row in self._chosen]
        self._cells = tuple(np.array([*cells, *(x[2:] for x in slots)], int).reshape(-1, 2).T)
        named = enumerate(self._slot_names, 2 * len(chosen))
        self._averages = [position for position, name in named if name == "average"]
        self._addresses = [self._homes[row] for row in self._chosen]
        table = self.pointers.edit()
        table[:] = 0
        table[self._chosen, IS_PRESENT] = table[self._chosen, HAS_GRADIENT] = 1
        for index in sampled:
            table[self.rows[index], start + 1 :] = self.sampled[index]
        self._incoming: list[int] = []
        return bool(chosen)

    def _tensors(self, grads: Sequence[Tensor], entries: Sequence[dict[str, Any]]) -> list[Tensor]:
        slots = map(dict.get, map(entries.__getitem__, self._slot_owners), self._slot_names)
        return [*self._params, *map(grads.__getitem__, self._indices), *slots]

    def bind(self, grads: Sequence[Tensor], entries: Sequence[dict[str, Any]]) -> Any:
        """Point at this step's tensors, and return them. None if any has changed its layout."""
        tensors = self._tensors(grads, entries)
        if self._is_sharded and [*map(sharding.layout, tensors)] != self._layouts:
            return None
        shards = self._local(tensors)
        return self._pointed_at(tensors, shards) if self._unchanged(*shards) else None

    def bind_checked(
        self, grads: Sequence[Tensor], entries: Sequence[dict[str, Any]], is_steady: bool
    ) -> Any:
        """Bind tensors that the caller has checked. `is_steady` prepares the guard of `bind`."""
        for index in self.sampled.keys() & self._indices:
            param = self._every[self.rows[index]]
            sampling.held(self._plan, index, param, entries[index], self._members)
        shards = self._local(tensors := self._tensors(grads, entries))
        if is_steady:
            self._unchanged, self._layouts = guard(shards), [*map(sharding.layout, tensors)]
        return self._pointed_at(tensors, shards)

    def _pointed_at(self, tensors: list[Tensor], shards: list[Tensor]) -> list[Tensor] | None:
        if (addresses := [*map(_ADDRESS, shards)]) != self._addresses:
            count = len(self._indices)
            if addresses[:count] != self._addresses[:count]:
                return None
            if not all(addresses) and any(x.numel() and not x.data_ptr() for x in shards):
                return None
            self._addresses = addresses
            self.pointers.edit()[self._cells] = addresses
        return tensors

    def take_incoming(self, grads: Sequence[Tensor | None], fits: Any) -> bool:
        """Have the next `add_up_gradients` add these to the sums, if each `fits(index, grad)`."""
        indices = [index for index in self.rows if grads[index] is not None]
        tensors = [grads[index] for index in indices]
        seen, unchanged = self._incoming_guard
        if self._is_sharded or seen != indices or not unchanged(*tensors):
            if not all(map(fits, indices, tensors)):
                return False
            self._incoming_guard = indices, self._is_sharded or guard(tensors)
        addresses = [*map(_ADDRESS, self._local(tensors))]
        if seen != indices or addresses != self._incoming:
            table, rows = self.pointers.edit(), [self.rows[index] for index in indices]
            table[:, [HAS_GRADIENT, INCOMING]] = 0
            table[rows, HAS_GRADIENT], table[rows, INCOMING] = 1, addresses
            self._incoming = addresses
        return True

    def add_up_gradients(self, active: Tensor) -> None:
        """Leave the sums of squares in the first row of `partial`."""
        self._run(self.sources.squares, active)
        self._sum_over_shards(self.partial[:1])

    def square_sum(self) -> Tensor:
        self.add_up_gradients(self.everyone * 0 if self._incoming else self.everyone)
        return self.partial[0].sum(-1) if self._members else self.partial[0].sum()

    def rows_of(self, indices: Sequence[int]) -> list[int]:
        """The rows of those parameters in `indices` that this launch holds."""
        return [self.rows[index] for index in indices if index in self.rows]

    def set_scalars(self, rows: Sequence[int], scalars: ParamScalars) -> None:
        """Set the scalars with torch's operations, in a step where no kernel computes them."""
        if not rows:
            return
        shape, like = (len(rows), self._members or 1), self.scalars
        row = recorded.scalars_row(self._xp, self._recordings[rows[0]], scalars)
        columns = [self._xp.convert(float(x) if known(x) else x, like).expand(shape) for x in row]
        every = self.scalars[:, : len(row)].unbind()
        torch._foreach_copy_([every[row] for row in rows], torch.stack(columns, 1).unbind())

    def set_replaced(self, flags: Mapping[int, Tensor]) -> None:
        """Flag the replaced parameters, among those whose samples the kernels do not take."""
        if indices := [index for index in flags if index in self.rows]:
            cells = self.scalars[:, -1].unbind()
            values = torch.stack([flags[index] for index in indices]).to(self.scalars.dtype)
            torch._foreach_copy_([cells[self.rows[index]] for index in indices], values.unbind())

    def get_ready(self) -> None:
        """Do nothing. Only the CPU's launch has work to do before `update`."""

    def update(self, tensors: list[Tensor]) -> None:
        """Update the tensors that the last bind returned."""
        if self.sources.look:
            self._run(self.sources.look, self.everyone)
        if self.sources.sums:
            self._run(self.sources.sums, self.everyone)
            self._sum_over_shards(self.partial[1:])
        self._run(self.sources.update, self.everyone)
        # Autograd must see the writes, also to the averages, on which a target network may run.
        increment_version([*self._params, *map(tensors.__getitem__, self._averages)])

    def _run(self, source: str, active: Tensor) -> None:
        tables = self._chunks, self.pointers.on_device(), self._constants, self.scalars
        jit.launch(source, self._grid, *tables, self.partial, active)

    def _sum_over_shards(self, partial: Tensor) -> None:
        for layout, span in self._shared_spans:
            partial[..., span] = sharding.summed(partial[..., span].contiguous(), layout)


def _describe(
    plan: Plan, cohort: Cohort, dtype: torch.dtype, samples: bool
) -> tuple[Recording, Kind, tuple[float, ...]]:
    recording, like = elementwise.record(plan, cohort), torch.empty(0, dtype=dtype, device="meta")
    assert recording is not None
    start, slots = recorded.record_start(cohort, recording), plan.slots(plan.cohorts[cohort][0])
    restart = recorded.record_restart(cohort, recording)
    dtypes = [dtype, work_dtype(like) if SUM in slots else dtype]
    dtypes += [slot_dtype(slots[name], like) for name in recording.arrays[2:]]
    kind = Kind(
        recording.program,
        start.program if start else None,
        tuple(str(x).removeprefix("torch.") for x in dtypes),
        len(recording.scalars) - plan.needs_tensor_norms,
        plan.needs_tensor_norms,
        SUM in slots,
        restart.program if restart else None,
        samples,
    )
    constants = (x for each in (recording, start, restart) if each for x in each.constants)
    return recording, kind, tuple(constants)
