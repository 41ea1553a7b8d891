"""All the launches of a step, for the parameters that take the kernels."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optiframe.compiler.lowering import Memory
from optiframe.compiler.planner import Schedule, scheduled
from optiframe.compiler.tasks import Place
from optiframe.plan.plan import SAMPLE, SAMPLE_LENGTH, SAMPLE_SIZE, Plan
from optiframe.state import replacement
from optiframe.step import recording, totals
from optiframe.step.recording import (
    ACTIVE,
    ANY_LENGTH,
    FLAGS,
    FOUND,
    GRADIENT,
    INCOMING,
    PARAM,
    PRECISION,
    REPLACED,
    SAMPLE_PARTS,
    SAMPLED,
    SQUARES,
    Work,
)
from optiframe_torch import sharding
from optiframe_torch.slots import work_dtype
from optiframe_torch.step.eager import sampling
from optiframe_torch.step.launch import Item, Launch
from optiframe_torch.step.matrices import Batch
from optiframe_torch.step.planner import Path, name_of
from optiframe_torch.step.tables import HAS_GRADIENT, IS_PRESENT, Tables

_SHARED = (REPLACED, FOUND, ACTIVE)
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
        slots = {i: (*x.chain.slots, *[SAMPLE][: i in self.sampled]) for i, x in paths.items()}
        tables = self.tables = Tables(plan, slots, params, members)
        self.active = tables.zeros(tables.members) + 1
        found = tables.zeros(len(paths) if self.sampled else 1, tables.members, SAMPLE_SIZE)
        self._shared = [tables.scalars, found, self.active]
        self.launches = {names: self._without_calls(names) for names in (*totals.rounds(plan), ())}
        """For each round of totals and for the update, the launch of all that has no calls."""
        self.has_calls = any(
            x.has_calls for path in paths.values() for x in path.schedules.values()
        )
        tables.given = {} if self.has_calls else None
        self.batches: dict[tuple[str, ...], list[Batch]] = {}
        self._batches: dict[Any, Batch] = {}
        self.squares: Any = plan.needs_norm and self._chore(recording.squares, [SQUARES.name])
        self.look, self.take = (self._sampling(x) for x in (recording.look, recording.take))
        last = (update := self.launches[()], self.take)
        self.until_writes = update.until_writes if update else []
        self.writes = [launch.levels[-1] for launch in last if launch]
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
            param = self._params[index]
            schedule = _scheduled(work, None, param.dtype, path.gradient_dtype)
            items.append(self._item(index, schedule, ANY_LENGTH))
        return Launch(self._target, self.tables, items, names, present, self._shared)

    def _sampling(self, work: Callable[[float], Work]) -> Launch | None:
        items = []
        for index in sorted(self.sampled):
            dtype = self._params[index].dtype
            items.append(
                self._item(index, _scheduled(work, replacement.precision(dtype), dtype, dtype))
            )
        return Launch(self._target, self.tables, items, shared=self._shared) if items else None

    def _without_calls(self, names: tuple[str, ...]) -> Launch | None:
        items = []
        for index, path in self.paths.items():
            if names in path.schedules and not path.schedules[names].has_calls:
                shape = path.chain.info.shape if sharding.is_split(self._params[index]) else None
                items.append(self._item(index, path.schedules[names], shape))
        return Launch(self._target, self.tables, items, names) if items else None

    def _item(self, index: int, schedule: Schedule, flat: tuple[int, ...] | None = None) -> Item:
        """`flat` is the shape in the graph that stands for all the elements that are here."""
        param, members, places = self._params[index], self.tables.members, self.tables.places
        size, row = sharding.local(param).numel() // members, self.tables.rows[index]

        def place(name: str) -> Place:
            if name in _SHARED:
                argument = Launch.shared_argument(_SHARED.index(name))
                if name == FOUND:
                    return Place(0, 8 * row * members * SAMPLE_SIZE, SAMPLE_SIZE, 0, argument)
                cell = row * self.tables.scalars.stride(0) + FLAGS.index(REPLACED) * members
                return Place(0, 8 * cell if name == REPLACED else 0, 1, 0, argument)
            if name == SAMPLED:
                offsets = sampling.offsets(self._plan.infos[index], param, self._members)
                return Place(places[index, PARAM], member=size, gathered=offsets)
            if name == PRECISION or name in SAMPLE_PARTS:
                start = replacement.PRECISION if name == PRECISION else SAMPLE_PARTS[name].start
                return Place(
                    places[index, SAMPLE], start * work_dtype(param).itemsize, SAMPLE_LENGTH
                )
            slot = self._plan.slots(index).get(name)
            own = size if slot is None or slot.shape is None else math.prod(slot.shape)
            return Place(places[index, name], member=own)

        layout = sharding.layout(param) if sharding.is_split(param) else None
        return Item(index, schedule, place, (flat, size), layout)

    def select(self, present: Sequence[bool]) -> bool:
        """Run on the parameters that have a gradient. False if there is none."""
        is_any, old, self._batches = self.tables.select(present), self._batches, {}
        for names in self.launches if self.has_calls else ():
            alike: dict[int, list[int]] = {}
            for index in self.tables.indices:
                path = self.paths[index]
                if names in path.schedules and path.schedules[names].has_calls:
                    alike.setdefault(id(path), []).append(index)
            self.batches[names] = []
            for indices in alike.values():
                most = max(self._target.BATCH_ELEMENTS // self._params[indices[0]].numel(), 1)
                for at in range(0, len(indices), most):
                    key = names, tuple(indices[at : at + most])
                    self._batches[key] = old.get(key) or self._batch(*key)
                    self.batches[names].append(self._batches[key])
        return is_any

    @torch.inference_mode(False)
    def _batch(self, names: tuple[str, ...], indices: tuple[int, ...]) -> Batch:
        path = self.paths[indices[0]]
        items = [self._item(index, path.schedules[names]) for index in indices]
        return Batch(self._target, self.tables, path, items, names)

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
            cells.append(batch.cells)
        return cells


@functools.cache
def _scheduled(
    work: Any, rounding: float | None, dtype: torch.dtype, grad: torch.dtype
) -> Schedule:
    own, wide = name_of(dtype), name_of(torch.promote_types(dtype, torch.float32))
    length = math.prod(ANY_LENGTH)
    arrays: dict[Hashable, Memory] = {
        GRADIENT: Memory.dense(name_of(grad), length),
        INCOMING: Memory.dense(own, length),
        SAMPLED: Memory(own, (SAMPLE_SIZE,), (1,), is_gathered=True),
        FOUND: Memory.dense("float64", SAMPLE_SIZE),
        PRECISION: Memory.dense(wide, 1),
        **dict.fromkeys(SAMPLE_PARTS, Memory.dense(wide, SAMPLE_SIZE)),
        **dict.fromkeys((REPLACED, ACTIVE), Memory.dense("float64", 1)),
    }
    return scheduled(*(work() if rounding is None else work(rounding)), arrays, FLAGS, wide)
