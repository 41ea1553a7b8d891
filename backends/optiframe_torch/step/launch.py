"""Runs the schedules of many parameters at once, with one kernel launch for each level.

It is the same for the CPU and a GPU. A *target* is the module that compiles and runs a level there.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optiframe.compiler import tasks
from optiframe.compiler.planner import Schedule
from optiframe.compiler.program import ITEM_BYTES, Pass, Total
from optiframe.compiler.tasks import Place
from optiframe_torch import ops, sharding
from optiframe_torch.step.tables import IS_PRESENT, Tables

_WORKSPACE, _CELLS, _OWN = range(3)
"""A level's arguments: the temporaries that stay, the totals' cells, and then the caller's own."""
PASSES, FINISHING, AFTERWARDS = range(3)
"""The steps of a level. Large reductions leave partial results, which a second launch finishes."""


class Item(NamedTuple):
    """What one parameter has to do."""

    index: int
    schedule: Schedule
    place: Callable[[str], Place]
    """Where each of its arrays is."""
    resized: tuple[tuple[int, ...] | None, int]
    """A shape in the graph, and the number of elements that such arrays really have here."""
    layout: Any
    """How it is sharded, if its sums must be added up over the ranks."""


class Launch:
    """`steps` has the launches in their order, each with its level and the temporaries it takes."""

    def __init__(
        self,
        target: Any,
        tables: Tables,
        items: Sequence[Item],
        totals: Sequence[str] = (),
        present: str = IS_PRESENT,
        shared: Sequence[Tensor] = (),
    ) -> None:
        """If there are calls, the items are a batch, and the caller stacks their temporaries.

        A `Place` may name one of the `shared` tensors, as the argument `shared_argument(n)`.
        """
        self._target, self._tables, self._totals, self._present = target, tables, totals, present
        self._first_own = _OWN + len(shared)
        self._used, self._cell_count = 0, 0
        self._levels: dict[tuple[int, int], _Level] = {}
        self._across_ranks: dict[tuple[int, Any, int], list[int]] = {}
        self._elements = tables.members * sum(
            max((math.prod(x.sizes) for x in self._passes(item, -1)), default=0) for item in items
        )
        last = max(len(item.schedule.levels) for item in items) - 1
        for position, item in enumerate(items):
            self._item, self._position, self._held = item, position, dict[Hashable, Place]()
            for level in range(count := len(item.schedule.levels)):
                for each in self._passes(item, level):
                    self._add(last if level == count - 1 else level, each)
        self._workspace = tables.zeros(self._used + 1)
        self.cells = tables.zeros(self._cell_count or 1, len(totals) or 1, tables.members)
        """The totals in parts, shaped (parts, totals, members)."""
        arguments = [self._workspace, self.cells, *shared]
        steps = {key: x.compiled(target, tables, arguments) for key, x in self._levels.items()}
        self.levels = [steps[key] for key in sorted(steps)]
        self.steps = [(key, steps[key].run, [*self._levels[key].own]) for key in sorted(steps)]
        for (level, layout, argument), cells in self._across_ranks.items():
            where = ops.TorchOps(tables.device).constant(cells, torch.int64, self.cells)
            run = functools.partial(_sum_over_ranks, arguments[argument].view(-1), where, layout)
            self.steps.append(((level, AFTERWARDS), run, []))
        self.steps.sort(key=lambda step: step[0])
        self._runs = [run for _, run, _ in self.steps]
        self.until_writes = self._runs[:-1]
        """All but the last level, which alone changes any tensor."""
        self.parts: Any = self.cells.numpy().reshape(-1).data if tables.is_on_host else None
        """The cells as Python can read them."""

    @staticmethod
    def shared_argument(number: int) -> int:
        return _OWN + number

    def run(self) -> None:
        for run in self._runs:
            run()

    @staticmethod
    def _passes(item: Item, level: int) -> list[Pass]:
        shape, size = item.resized
        passes = item.schedule.levels[level].passes
        return [x._replace(sizes=(size,)) if x.shape == shape else x for x in passes]

    def _add(self, level: int, each: Pass) -> None:
        program, members, layout = each.program, self._tables.members, self._item.layout
        tile = self._target.tile(each, self._elements)
        chunks, splits = tasks.cut(each, tile)
        is_shard = bool(layout and program.reductions and each.shape == self._item.resized[0])
        # Each part of a total has a cell of its own. A shard has one, as it must on every rank.
        if not (is_shard or (splits > 1 and not program.is_total)):
            self._add_task((level, PASSES), each, tile, chunks, splits)
            return
        size, columns = tasks.result_size(each), [column for column, _ in program.cases[0].stores]
        partials, sources = [object() for _ in columns], list(each.sources)
        for column, partial in zip(columns, partials, strict=True):
            sources[column] = partial
            self._held[partial] = self._allocate(splits * size, 8)._replace(split=size)
        first = each._replace(program=program._replace(is_total=False), sources=tuple(sources))
        self._add_task((level, PASSES), first, tile, chunks, splits)
        second = tasks.finishing(each, splits, partials)
        tile = self._target.tile(second, self._elements)
        places = self._add_task((level, FINISHING), second, tile, *tasks.cut(second, tile, False))
        for _, offset, _, _, argument, _ in places[len(partials) :] if is_shard else ():
            cells = self._across_ranks.setdefault((level, layout, argument or 0), [])
            cells += range(offset // 8, offset // 8 + members)

    def _add_task(
        self, key: tuple[int, int], each: Pass, tile: tasks.Tile, chunks: list[Any], splits: int
    ) -> list[Place]:
        tables, index = self._tables, self._item.index
        level = self._levels.setdefault(key, _Level())
        places = [self._place(source, level) for source in each.sources]
        self._cell_count += splits if each.program.is_total else 0
        pairs = zip(each.program.operands, places, strict=True)
        operands = tuple(x._replace(argument=place.argument) for x, place in pairs)
        kind = each.program._replace(operands=operands), each.sizes[-1], tile
        scalars = tables.rows[index] * tables.scalars.stride(0)
        level.add(
            kind, tasks.words(each, tables.places[index, self._present], scalars, places), chunks
        )
        return places

    def _place(self, source: Hashable, level: "_Level") -> Place:
        members, schedule = self._tables.members, self._item.schedule
        if isinstance(source, str):
            return self._item.place(source)
        if isinstance(source, Total):
            first = self._cell_count * len(self._totals) + self._totals.index(source.name)
            return Place(0, 8 * first * members, 1, len(self._totals) * members, _CELLS)
        if type(source) is int and source not in self._held:
            memory = schedule.temporaries[source]
            size, width = math.prod(memory.shape), ITEM_BYTES[memory.dtype]
            if schedule.has_calls:
                argument = self._first_own + level.own.setdefault(source, len(level.own))
                return Place(0, self._position * members * size * width, size, 0, argument)
            self._held[source] = self._allocate(size, width)
        return self._held[source]

    def _allocate(self, size: int, width: int) -> Place:
        start = self._used
        self._used += -(-size * width * self._tables.members // 16) * 2
        return Place(0, 8 * start, size, 0, _WORKSPACE)


class _Level:
    def __init__(self) -> None:
        self.own: dict[int, int] = {}
        self._kinds: dict[Any, int] = {}
        self._words: list[int] = []
        self._chunks: list[tuple[int, ...]] = []

    def add(self, kind: Any, words: list[int], chunks: list[tuple[int, ...]]) -> None:
        head = self._kinds.setdefault(kind, len(self._kinds)), len(self._words)
        self._chunks += [head + chunk for chunk in chunks]
        self._words += words

    def compiled(self, target: Any, tables: Tables, arguments: list[Tensor]) -> Any:
        chunks, words = np.array(self._chunks, np.int64), np.array(self._words, np.int64)
        stand_ins = arguments[:1] * len(self.own)
        return target.Level(tables, [*self._kinds], chunks, words, [*arguments, *stand_ins])


def _sum_over_ranks(cells: Tensor, where: Tensor, layout: Any) -> None:
    cells.index_copy_(0, where, sharding.summed(cells.index_select(0, where), layout))
