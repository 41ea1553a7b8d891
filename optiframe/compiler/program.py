"""One pass over some arrays, as the planner hands it to a code generator.

A pass is a nest of loops: over its kept dimensions, then its reduced ones, then the inner one. Each
array has a stride for each dimension, so a view or a broadcast costs nothing.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from optiframe.compiler.graph import ARRAY, LEAVES, Shape

SAME, DENSE, STRIDED, GATHERED = "same", "dense", "strided", "gathered"
"""How the inner dimension walks an array: not at all, by one, by a stride, or by a table."""
PER_CHUNK, PER_ROW, PER_ELEMENT = range(3)
"""How often a value changes. Those of a chunk come from scalars alone, and are float64, so that
1 - beta keeps its digits. The others are in the `work` dtype, and so are the same in every pass."""
ITEM_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2, "int16": 2, "int8": 1}
CONDITIONS = {"where": 1, "logical_not": 1, "logical_and": 2}
"""For each operation that takes flags, how many of its first operands are flags."""
COMBINED = {"sum": ("add", 0.0), "max": ("maximum", -math.inf)}
"""For each reduction, its operation and the value that it starts from."""
ROW_MAX = "row_max"
"""The maximum along the inner dimension, which is then one block of some 8-bit slots."""
CODING = ("dither_bfloat16", "to_level", "from_level")
"""The operations of compact slots. They work on the bits of a float32, whatever `work` is."""
_FLOAT32_ONLY = ("binade", "round_bfloat16", "round_float16", *CODING)


class Operand(NamedTuple):
    dtype: str
    walk: str
    argument: int | None = None
    """The launch's argument that holds the array. None if it is in the table of pointers."""


class Case(NamedTuple):
    conditions: tuple[tuple[int, bool], ...]
    """Pairs of a scalar's column and whether it must be set."""
    stores: tuple[tuple[int, int], ...]
    """Pairs of an operand and a node."""
    is_rare: bool = False
    """Whether short code matters more than fast code."""


class Program(NamedTuple):
    """A pass without any size or value, so that it can key the compiled code."""

    work: str
    nodes: tuple[tuple[Any, ...], ...]
    """Each is an operation and its operands' numbers, or a kind of leaf and its column."""
    operands: tuple[Operand, ...]
    cases: tuple[Case, ...]
    """The first whose conditions hold runs."""
    kept: int = 0
    reduced: int = 0
    """The numbers of outer dimensions."""
    reductions: tuple[str, ...] = ()
    """For each store, `sum` or `max`. If there are none, the pass stores each element."""
    keeps_inner: bool = True
    is_total: bool = False
    """Whether the stores are shares of totals, and so must be 0 if no case runs."""

    def needed(self, outputs: Any) -> list[int]:
        """The nodes that `outputs` depend on, operands first."""
        wanted = set(outputs)
        for number in reversed(range(len(self.nodes))):
            if number in wanted and self.nodes[number][0] not in LEAVES:
                wanted.update(self.nodes[number][1:])
        return sorted(wanted)

    def paces(self) -> list[int]:
        """For each node, how often it changes."""
        found: list[int] = []
        for op, *operands in self.nodes:
            if op == ARRAY:
                found.append(PER_ROW if self.operands[operands[0]].walk == SAME else PER_ELEMENT)
            elif op in (*LEAVES, ROW_MAX):
                found.append(PER_ROW if op == ROW_MAX else PER_CHUNK)
            else:
                least = PER_ROW if op in _FLOAT32_ONLY else PER_CHUNK
                found.append(max(least, *(found[n] for n in operands)))
        return found

    def after_maxima(self) -> set[int]:
        """The `ROW_MAX` nodes and all that depend on them. They wait until a row has been read."""
        found = set[int]()
        for number, (op, *operands) in enumerate(self.nodes):
            if op == ROW_MAX or (op not in LEAVES and not found.isdisjoint(operands)):
                found.add(number)
        return found


class Total(NamedTuple):
    """The source that stands for a total's cells."""

    name: str


class Pass(NamedTuple):
    program: Program
    sizes: Shape
    """The lengths of the kept, the reduced and the inner dimensions."""
    sources: tuple[Hashable, ...]
    """For each operand, an array's name, the number of the node that it holds, or a `Total`."""
    strides: tuple[Shape, ...]
    """For each operand, its strides in elements."""
    constants: tuple[float, ...] = ()
    shape: Shape = ()
    """The shape in the graph of what it computes or reduces."""
    axes: Shape | None = None
    """The axes of that shape that it reduces."""
