"""Gathers the schedules of many parameters into one table of chunks for each level."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from optiframe.compiler import tasks
from optiframe.compiler.graph import Shape
from optiframe.compiler.planner import Schedule
from optiframe.compiler.program import ITEM_BYTES, Pass, Program, Total
from optiframe.compiler.tasks import Address, Tile

WORKSPACE, CELLS, SHARED = range(3)
"""A level's arguments: the temporaries that stay, the totals' cells, and from `SHARED` on the
caller's. If the schedule has calls, the level's `own` temporaries come last."""
PASSES, FINISHING, AFTERWARDS = range(3)
"""The steps of a level. Large reductions leave partial results, which a second launch finishes."""


class Item(NamedTuple):
    """What one parameter has to do."""

    schedule: Schedule
    place: Callable[[str], Address]
    """Where each of its arrays is."""
    present: int
    scalars: int
    """The pointer that says whether it takes part, and where its scalars begin."""
    resized: tuple[Shape | None, int]
    """A shape in the graph, and the number of elements that such arrays really have here."""
    sharding: Any = None
    """How it is sharded, if its sums must be added up over the ranks."""

    def passes(self, level: int) -> list[Pass]:
        return [
            x._replace(sizes=(self.share(x.sizes[0]), *x.sizes[1:])) if x.shape else x
            for x in self.schedule.levels[level].passes
        ]

    def share(self, count: int) -> int:
        """How many are here, of so many elements or blocks of an array in the graph."""
        shape, size = self.resized
        return count if shape is None else count * size // math.prod(shape)


class Table:
    def __init__(self) -> None:
        self.kinds: dict[tuple[Program, int, Tile], int] = {}
        """The number of each program, with the length of its rows and the size of its chunks."""
        self.chunks: list[tuple[int, ...]] = []
        self.words: list[int] = []
        self.own: dict[int, int] = {}

    def add(self, kind: Any, words: list[int], chunks: list[tuple[int, ...]]) -> None:
        head = self.kinds.setdefault(kind, len(self.kinds)), len(self.words)
        self.chunks += [head + chunk for chunk in chunks]
        self.words += words


class Levels:
    """If there are calls, the items are a batch, and the caller stacks their temporaries."""

    def __init__(
        self,
        items: Sequence[Item],
        tile: Callable[[Pass, int], Tile],
        members: int,
        totals: Sequence[str],
        shared: int,
        group: float = math.inf,
    ) -> None:
        """About `group` elements go through all their levels before the next ones do."""
        self._tile, self._members, self._totals = tile, members, totals
        self._first_own = SHARED + shared
        self.levels: dict[tuple[int, int], Table] = {}
        self.workspace = self.cells = 0
        """The workspace's length in float64, and the number of cells for each total and member."""
        self._free = 0
        """Where the next temporary goes. Each group uses the workspace from its start."""
        self.across_ranks: dict[tuple[int, Any, int], list[int]] = {}
        """For a level, a sharding and an argument, the numbers to add up over the ranks."""
        sizes = [
            members * max((math.prod(x.sizes) for x in y.passes(-1)), default=0) for y in items
        ]
        depth = max(len(item.schedule.levels) for item in items)
        self._elements = int(min(sum(sizes), group if depth > 1 else math.inf))
        self.first_write, first, filled = depth - 1, 0, 0
        for position, (item, size) in enumerate(zip(items, sizes, strict=True)):
            if filled >= group and depth > 1:
                first, filled, self._free = first + depth, 0, 0
            self._item, self._position, self._held = item, position, dict[Hashable, Address]()
            for level in range(count := len(item.schedule.levels)):
                for each in item.passes(level):
                    self._add(first + (depth - 1 if level == count - 1 else level), each)
            filled += size

    def _add(self, level: int, each: Pass) -> None:
        program, members, sharding = each.program, self._members, self._item.sharding
        tile = self._tile(each, self._elements)
        chunks, splits = tasks.cut(each, tile)
        is_shard = bool(
            sharding and "sum" in program.reductions and each.shape == self._item.resized[0]
        )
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
        tile = self._tile(second, self._elements)
        places = self._add_task((level, FINISHING), second, tile, *tasks.cut(second, tile, False))
        for _, offset, _, _, argument, _ in places[len(partials) :] if is_shard else ():
            cells = self.across_ranks.setdefault((level, sharding, argument or 0), [])
            cells += range(offset // 8, offset // 8 + members)

    def _add_task(
        self, key: tuple[int, int], each: Pass, tile: tasks.Tile, chunks: list[Any], splits: int
    ) -> list[Address]:
        level = self.levels.setdefault(key, Table())
        places = [self._place(source, level) for source in each.sources]
        self.cells += splits if each.program.is_total else 0
        pairs = zip(each.program.operands, places, strict=True)
        operands = tuple(x._replace(argument=place.argument) for x, place in pairs)
        kind = each.program._replace(operands=operands), each.sizes[-1], tile
        level.add(kind, tasks.words(each, self._item.present, self._item.scalars, places), chunks)
        return places

    def _place(self, source: Hashable, level: Table) -> Address:
        members, schedule = self._members, self._item.schedule
        if isinstance(source, str):
            return self._item.place(source)
        if isinstance(source, Total):
            first = self.cells * len(self._totals) + self._totals.index(source.name)
            return Address(0, 8 * first * members, 1, len(self._totals) * members, CELLS)
        if type(source) is int and source not in self._held:
            memory = schedule.temporaries[source]
            size, width = math.prod(memory.shape), ITEM_BYTES[memory.dtype]
            if schedule.has_calls:
                argument = self._first_own + level.own.setdefault(source, len(level.own))
                return Address(0, self._position * members * size * width, size, 0, argument)
            self._held[source] = self._allocate(self._item.share(size) if size > 1 else size, width)
        return self._held[source]

    def _allocate(self, size: int, width: int) -> Address:
        start = self._free
        self._free += -(-size * width * self._members // 16) * 2
        self.workspace = max(self.workspace, self._free)
        return Address(0, 8 * start, size, 0, WORKSPACE)
