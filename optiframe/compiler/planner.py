"""Cuts a graph into passes, at its reductions and its calls.

What crosses a cut is held in a *temporary*, which is known by its node's number. Element-wise work
is repeated in each pass that needs it, since that is cheaper than a trip through memory. Passes
that do not depend on each other share a *level*. Only the last level changes any array.
"""

import contextlib
import math
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import NamedTuple

from optiframe.compiler.graph import (
    ARRAY,
    CALL,
    LEAVES,
    REARRANGEMENTS,
    REDUCTIONS,
    SCALAR,
    VIEWS,
    Graph,
    Shape,
    needed,
)
from optiframe.compiler.lowering import Lowering, Memory, Unplannable
from optiframe.compiler.program import Pass, Total


class Stores(NamedTuple):
    """What to store if the scalars that `flags` names have these values."""

    flags: Mapping[Hashable, bool]
    nodes: Mapping[Hashable, int]
    """For each array or `Total`, its node."""
    is_rare: bool = False


class Calls(NamedTuple):
    """Nodes for the framework to compute, from leaves, temporaries and earlier calls."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Level(NamedTuple):
    calls: Calls | None
    """They come before the passes."""
    passes: tuple[Pass, ...]


class Schedule(NamedTuple):
    graph: Graph
    levels: tuple[Level, ...]
    temporaries: dict[int, Memory]
    copies: dict[Hashable, int]
    """The arrays that take a call's result as it is, after the last level."""
    slices: int

    @property
    def has_calls(self) -> bool:
        return any(level.calls for level in self.levels)

    def owns_slots(self) -> bool:
        """Whether each `add_product_to_slot` is the only reader of the slot that it replaces."""
        nodes, into_slot = self.graph.nodes, "add_product_to_slot"
        read = {x for level in self.levels for each in level.passes for x in each.sources}
        outputs = [x for level in self.levels if level.calls for x in level.calls.outputs]
        uses, owned = [x for n in needed(nodes, outputs) for x in nodes[n].operands], 0
        for name, number in self.copies.items():
            if self.graph.name_of(number) == into_slot:
                slot = nodes[number].operands[1]
                is_read = uses.count(slot) > 1 or name in read or slot in read
                owned += nodes[slot].detail == name and not is_read
        return owned == sum(name == into_slot for name, _ in self.graph.calls)


def scheduled(
    graph: Graph,
    cases: Sequence[Stores],
    arrays: Mapping[Hashable, Memory],
    scalars: Sequence[Hashable],
    work: str,
    slices: int = 1,
) -> Schedule:
    """The passes that run the first of the `cases` that fits, on each slice of the arrays.

    Nothing runs unless the flags that all cases share fit. Raises `Unplannable`.
    """
    given = graph, cases, arrays, scalars, work, slices
    if (planner := _Planner(*given)).block_maxima:
        with contextlib.suppress(Unplannable):  # Otherwise the maxima take a pass of their own.
            return planner.schedule(holds_reshapes=False, in_blocks=True)
        planner = _Planner(*given)
    try:
        return planner.schedule(holds_reshapes=False)
    except Unplannable:  # Reshapes that do not fit together each go through memory.
        return _Planner(*given).schedule(holds_reshapes=True)


class _Planner:
    def __init__(
        self,
        graph: Graph,
        cases: Sequence[Stores],
        arrays: Mapping[Hashable, Memory],
        scalars: Sequence[Hashable],
        work: str,
        slices: int,
    ) -> None:
        self._graph, self._nodes, self._cases = graph, graph.nodes, cases
        self._arrays, self._work, self._slices = arrays, work, slices
        self._columns = {name: column for column, name in enumerate(scalars)}
        flags = cases[0].flags.items()
        self._guard = {n: x for n, x in flags if all(case.flags.get(n) is x for case in cases)}
        self._written = {target for case in cases for target in case.nodes}
        order = needed(self._nodes, (n for case in cases for n in case.nodes.values()))
        if any(0 in self._nodes[number].shape for number in order):
            raise Unplannable("its rule or a stage makes an empty array")
        self._is_heavy = set[int]()
        """The nodes that read an array, other than through a reduction."""
        for number in order:
            op, operands, *_ = self._nodes[number]
            if op in (ARRAY, CALL) or (op not in REDUCTIONS and self._is_heavy & {*operands}):
                self._is_heavy.add(number)
        self._calls = [number for number in order if self._nodes[number].op == CALL]
        self._for_calls = {x for call in self._calls for x in self._inputs(call)}
        levels = (self._nodes[n].operands[0] for n in order if self._nodes[n].op == "to_level")
        self.block_maxima = {number for number in levels if self._nodes[number].op == "max"}
        """The largest size in each block of an 8-bit slot."""
        self._alone: dict[int, Pass] = {}
        self._levels: dict[int, int] = {}

    def _inputs(self, call: int) -> list[int]:
        """The arrays that a call reads. The framework takes views, and works on single numbers."""
        found, seen, waiting = [], set[int](), list(self._nodes[call].operands)
        while waiting:
            if (number := waiting.pop()) in seen:
                continue
            seen.add(number)
            op, operands, shape, *_ = self._nodes[number]
            is_single = not shape and op not in (ARRAY, CALL, *REDUCTIONS)
            if op in REARRANGEMENTS or is_single:
                waiting += operands
            else:
                found.append(number)
        return found

    def schedule(self, holds_reshapes: bool, in_blocks: bool = False) -> Schedule:
        """With `in_blocks`, the pass that stores an 8-bit slot also finds its blocks' maxima."""
        self._holds_reshapes = holds_reshapes
        self._in_rows = self.block_maxima if in_blocks else set()
        copies = {
            target: number
            for target, number in self._cases[0].nodes.items()
            if self._nodes[number].op == CALL
            and self._arrays.get(target) == self._memory(number)
            and all(case.nodes.get(target) == number for case in self._cases)
        }
        last = self._last_passes(copies)
        read = [*copies.values(), *(x for each in last for x in each.sources if type(x) is int)]
        count = 1 + max(map(self._level, read), default=-1)
        alike: dict[tuple[int, Shape, Shape | None], list[int]] = {}
        for number, alone in self._alone.items():
            alike.setdefault((self._levels[number], alone.shape, alone.axes), []).append(number)
        passes: list[list[Pass]] = [*([] for _ in range(count)), last]
        for (level, *_), numbers in alike.items():
            passes[level].append(self._holding(numbers) if numbers[1:] else self._alone[numbers[0]])
        used = {x for level in passes for each in level for x in each.sources} | {*copies.values()}
        levels = [Level(self._calls_before(n, used), tuple(x)) for n, x in enumerate(passes)]
        temporaries = {number: self._memory(number) for number in self._levels}
        return Schedule(self._graph, tuple(levels), temporaries, copies, self._slices)

    def _level(self, number: int) -> int:
        """The level after which a temporary is ready. A call's is that of its latest input."""
        if number not in self._levels:
            if self._nodes[number].op == CALL:
                inputs = (x for x in self._inputs(number) if self._nodes[x].op != ARRAY)
                self._levels[number] = max(map(self._level, inputs), default=-1)
            else:
                alone = self._alone[number] = self._holding([number])
                read = (x for x in alone.sources if type(x) is int and x != number)
                self._levels[number] = 1 + max(map(self._level, read), default=-1)
        return self._levels[number]

    def _calls_before(self, level: int, used: set[Hashable]) -> Calls | None:
        calls = [call for call in self._calls if self._levels.get(call) == level - 1]
        later = (call for call in self._calls if self._levels.get(call, -1) >= level)
        used = used | {x for call in later for x in self._inputs(call)}
        outputs = tuple(call for call in calls if call in used)
        given = {x for call in calls for x in self._inputs(call)} - {*calls}
        order = needed(self._nodes, outputs, given)
        leaves = (n for n in order if self._nodes[n].op in (ARRAY, SCALAR))
        return Calls(tuple(sorted({*given, *leaves})), outputs) if outputs else None

    def _holding(self, numbers: Sequence[int]) -> Pass:
        """The pass that fills these temporaries, which are all of one shape and kind."""
        first = self._nodes[numbers[0]]
        stores: dict[Hashable, int] = {}
        for number in numbers:
            # A dense array is the same in any shape, so a reshape is held in its operand's.
            node = self._nodes[number]
            stores[number] = node.operands[0] if node.op in (*REDUCTIONS, "reshape") else number
        axes = first.detail if first.op in REDUCTIONS else None
        lowering = self._lowering(self._nodes[stores[numbers[0]]].shape, axes, {*numbers}, False)
        lowering.add_case(self._guard, stores)
        return lowering.finished(self._work)

    def _last_passes(self, copies: Mapping[Hashable, int]) -> list[Pass]:
        """One pass for the arrays of each shape, or for the totals over arrays of each shape."""
        shapes = {node.detail: node.shape for node in self._nodes if node.op == ARRAY}
        alike: dict[Shape, list[dict[Hashable, int]]] = {}
        blocks: dict[Shape, int] = {}
        for at, case in enumerate(self._cases):
            for maximum in self._in_rows:  # A slot's scales are stored by the pass over its codes.
                both = [x for x, n in case.nodes.items() if maximum in needed(self._nodes, [n])]
                if both:
                    shape = max(map(shapes.__getitem__, both), key=math.prod)
                    shapes |= dict.fromkeys(both, shape)
                    blocks[shape] = math.prod(shape) // math.prod(self._nodes[maximum].shape)
            for target, number in case.nodes.items():
                node = self._nodes[number]
                if isinstance(target, Total) and node.op == "sum":
                    (number,) = node.operands
                shape = self._nodes[number].shape if isinstance(target, Total) else shapes[target]
                if target not in copies:
                    alike.setdefault(shape, [{} for _ in self._cases])[at][target] = number
        passes = []
        for shape, every in alike.items():
            targets = {target for stores in every for target in stores}
            is_total = any(isinstance(target, Total) for target in targets)
            axes = (*range(len(shape)),) if is_total else None
            lowering = self._lowering(shape, axes, targets, True, blocks.get(shape, 1))
            for case, stores in zip(self._cases, every, strict=True):
                lowering.add_case(case.flags, stores, case.is_rare)
            passes.append(lowering.finished(self._work))
        return passes

    def _lowering(
        self,
        whole: Shape,
        axes: Shape | None,
        targets: Container[Hashable],
        is_last: bool,
        block: int = 1,
    ) -> Lowering:
        def source(number: int, is_own: bool) -> Hashable | None:
            op, _, shape, name, _ = self._nodes[number]
            if op == ARRAY:
                # The last level may read an array that it writes only where it is about to write.
                is_at_risk = is_last and name in self._written and not (is_own and name in targets)
                return number if is_at_risk else name
            if number in self._in_rows:
                return None
            if number in targets or op in (*LEAVES, *VIEWS):
                return number if op == "reshape" and self._holds_reshapes else None
            is_repeated = number in self._is_heavy and math.prod(shape) < math.prod(whole)
            is_held = op in (CALL, *REDUCTIONS) or number in self._for_calls or is_repeated
            return number if is_held else None

        arrays = self._columns, source, self._memory
        return Lowering(self._graph, whole, axes, self._slices, *arrays, block)

    def _memory(self, source: Hashable) -> Memory:
        if type(source) is not int:
            return self._arrays[source]
        node = self._nodes[source]
        dtype = "float64" if node.op in REDUCTIONS else self._work
        return Memory.dense(dtype, self._slices * math.prod(node.shape))
