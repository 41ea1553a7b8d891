"""All the launches of a step, for the parameters that take the kernels."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optiframe.compiler.levels import SHARED, Item
from optiframe.compiler.planner import Schedule
from optiframe.compiler.tasks import Address
from optiframe.plan.plan import SAMPLE, SAMPLE_LENGTH, SAMPLE_SIZE, Plan
from optiframe.state import replacement
from optiframe.step import recording, totals
from optiframe.step.paths import Path, chore
from optiframe.step.recording import FLAGS, FOUND, PARAM, PRECISION, REPLACED, SAMPLE_PARTS, Work
from optiframe_torch import sharding
from optiframe_torch.batching import grouped
from optiframe_torch.slots import work_dtype
from optiframe_torch.step.eager import sampling
from optiframe_torch.step.launch import Launch
from optiframe_torch.step.matrices import Batch
from optiframe_torch.step.planner import name_of
from optiframe_torch.step.tables import HAS_GRADIENT, IS_PRESENT, Tables

_SHARED = (REPLACED, FOUND, recording.ACTIVE)
"""The arrays that are parts of one tensor for all parameters."""


class Compiled:
    def __init__(
        self,
        target: Any,
        plan: Plan,
        paths: Mapping[int, Path],
        params: Sequence[Tensor],
        members: int | None,
    ) -> None:
        self._target, self._plan, self.paths, self._params = target, plan, paths, params
        self._members = members
        self.sampled = {
            i for i in paths if SAMPLE in plan.slots(i) and not sharding.is_sharded(params[i])
        }
        """The parameters whose samples the kernels take. Shards are sampled across the ranks."""
        slots = {i: (*path.chain.slots,) for i, path in paths.items()}
        slots |= {i: (*slots[i], SAMPLE) for i in self.sampled}
        tables = self.tables = Tables(plan, slots, params, members)
        self.active = tables.zeros(tables.members).add_(1)
        found = tables.zeros(len(paths) if self.sampled else 1, tables.members, SAMPLE_SIZE)
        self._shared = [tables.scalars, found, self.active]
        self.launches = {names: self._without_calls(names) for names in (*totals.rounds(plan), ())}
        """For each round of totals and for the update, the launch of all that has no calls."""
        self.has_calls = any(
            x.has_calls for path in paths.values() for x in path.schedules.values()
        )
        tables.given = {} if self.has_calls else None
        self.batches: dict[tuple[str, ...], list[Batch]] = {}
        self._made: dict[Any, Batch] = {}
        self.squares: Any = plan.needs_norm and self._chore(
            recording.squares, [recording.SQUARES.name]
        )
        self.look, self.take = (self._sampling(x) for x in (recording.look, recording.take))
        update = self.launches[()]
        self.until_writes = update.runs[: -len(update.writes)] if update else []
        self.writes = [runner for x in (update, self.take) if x for runner in x.writes]
        """The levels that change tensors, beside those in the batches."""

    @functools.cached_property
    def add(self) -> Launch:
        return self._chore(recording.add, present=HAS_GRADIENT)

    @functools.cached_property
    def clear(self) -> Launch:
        return self._chore(recording.clear)

    def _chore(
        self, work: Callable[[], Work], names: Sequence[str] = (), present: str = IS_PRESENT
    ) -> Launch:
        """A launch of the same element-wise work on every parameter's gradient."""
        items = []
        for index, path in self.paths.items():
            schedule = chore(work, name_of(self._params[index].dtype), path.gradient_dtype)
            items.append(self._item(index, schedule, recording.ANY_LENGTH, present))
        return Launch(self._target, self.tables, items, names, self._shared)

    def _sampling(self, work: Callable[[float], Work]) -> Launch | None:
        items = []
        for index in sorted(self.sampled):
            dtype = name_of(self._params[index].dtype)
            items.append(self._item(index, chore(work, dtype, dtype, replacement.precision(dtype))))
        return Launch(self._target, self.tables, items, (), self._shared) if items else None

    def _without_calls(self, names: tuple[str, ...]) -> Launch | None:
        items = []
        for index, path in self.paths.items():
            if names in path.schedules and not path.schedules[names].has_calls:
                shape = path.chain.info.shape if sharding.is_split(self._params[index]) else None
                items.append(self._item(index, path.schedules[names], shape))
        is_shared = names or any(item.sharding for item in items)
        group = math.inf if is_shared else self._target.GROUP_ELEMENTS
        return Launch(self._target, self.tables, items, names, group=group) if items else None

    def _item(
        self, index: int, schedule: Schedule, flat: Any = None, present: str = IS_PRESENT
    ) -> Item:
        """`flat` is the shape in the graph that stands for all the elements that are here."""
        param, members, places = self._params[index], self.tables.members, self.tables.places
        size, row = sharding.local(param).numel() // members, self.tables.rows[index]
        scalars = row * self.tables.scalars.stride(0)

        def place(name: str) -> Address:
            if name in _SHARED:
                argument = SHARED + _SHARED.index(name)
                if name == FOUND:
                    return Address(0, 8 * row * members * SAMPLE_SIZE, SAMPLE_SIZE, 0, argument)
                cell = scalars + FLAGS.index(REPLACED) * members
                return Address(0, 8 * cell if name == REPLACED else 0, 1, 0, argument)
            if name == recording.SAMPLED:
                offsets = sampling.offsets(self._plan.infos[index], param, self._members)
                return Address(places[index, PARAM], member=size, gathered=offsets)
            if name == PRECISION or name in SAMPLE_PARTS:
                start = replacement.PRECISION if name == PRECISION else SAMPLE_PARTS[name].start
                return Address(
                    places[index, SAMPLE], start * work_dtype(param).itemsize, SAMPLE_LENGTH
                )
            slot = self._plan.slots(index).get(name)
            own = size if slot is None or slot.shape is None else math.prod(slot.shape)
            return Address(places[index, name], member=own)

        layout = sharding.layout(param) if sharding.is_split(param) else None
        return Item(schedule, place, places[index, present], scalars, (flat, size), layout)

    def select(self, present: Sequence[bool]) -> bool:
        """Run on the parameters that have a gradient. False if there is none."""
        is_any = self.tables.select(present)
        for names in self.launches if self.has_calls else ():
            kinds: dict[int, int] = {}
            for index in self.tables.indices:
                path = self.paths[index]
                if names in path.schedules and path.schedules[names].has_calls:
                    kinds[index] = id(path)
            self.batches[names] = []
            for indices in grouped(kinds):
                slots = self._plan.slots(indices[0]).values()
                sizes = [self._plan.infos[indices[0]].shape, *(x.shape or () for x in slots)]
                largest = self.tables.members * max(map(math.prod, sizes))
                most = max(self._target.BATCH_ELEMENTS // largest, 1)
                for at in range(0, len(indices), most):
                    self.batches[names].append(self._batch(names, (*indices[at : at + most],)))
        return is_any

    @torch.inference_mode(False)
    def _batch(self, names: tuple[str, ...], indices: tuple[int, ...]) -> Batch:
        """Batches are kept for a while, since two sets of gradients often take turns."""
        if (names, indices) not in self._made:
            if len(self._made) > 2 * len(self.paths) * len(self.launches):
                self._made.clear()
            path = self.paths[indices[0]]
            items = [self._item(index, path.schedules[names]) for index in indices]
            launch = Launch(self._target, self.tables, items, names)
            self._made[names, indices] = Batch(self.tables, path, names, indices, launch)
        return self._made[names, indices]

    def totals(self, names: tuple[str, ...], *tensors: Any) -> list[Tensor]:
        """Run a round of totals, and return its tables of cells. `tensors` are for the batches."""
        if self.look:
            self.look.run()
        cells = []
        if launch := self.launches[names]:
            launch.run()
            cells.append(launch.cells)
        for batch in self.batches.get(names, ()):
            batch.run(*tensors)
            cells.append(batch.launch.cells)
        return cells
