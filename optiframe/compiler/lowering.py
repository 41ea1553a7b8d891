"""Turns some nodes of a graph into one pass, by pushing every view down to the arrays it reads.

The pass counts through its elements with one index. A *digit* is a part of that index, and a node's
*access* gives the digits that make up each of its axes. A view only rearranges an access, and at an
array the access becomes strides.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from optiframe.base.codes import BLOCK
from optiframe.compiler.graph import ARRAY, CONSTANT, SCALAR, Graph, Shape
from optiframe.compiler.program import (
    DENSE,
    GATHERED,
    ROW_MAX,
    SAME,
    STRIDED,
    Case,
    Operand,
    Pass,
    Program,
    Total,
)

_LANES = 16


class Digit(NamedTuple):
    """index // unit % size"""

    unit: int
    size: int


Access = tuple[tuple[Digit, ...], ...]


class Memory(NamedTuple):
    """Where an array's elements are. In C order, `shape` counts the slices and then each slice."""

    dtype: str
    shape: Shape
    strides: Shape
    is_gathered: bool = False
    """Whether a table gives each element's place."""

    @classmethod
    def dense(cls, dtype: str, size: int) -> "Memory":
        return cls.strided(dtype, [(size, 1)])

    @classmethod
    def strided(cls, dtype: str, axes: Sequence[tuple[int, int]]) -> "Memory":
        """From each axis's length and stride. Axes that continue each other become one."""
        joined = _merged([Digit(stride, length) for length, stride in axes])
        return cls(dtype, tuple(x.size for x in joined), tuple(x.unit for x in joined))


class Unplannable(Exception):
    """No nest of loops walks all of a pass's arrays."""


Source = Callable[[int, bool], Hashable | None]
"""Where a pass reads a node instead of computing it, or None. The second argument says whether the
pass is at the same element of an array as of its results."""


class Lowering:
    """One pass over `slices` arrays of this shape. It reduces `axes`, unless that is None."""

    def __init__(
        self,
        graph: Graph,
        shape: Shape,
        axes: Shape | None,
        slices: int,
        columns: Mapping[Hashable, int],
        source: Source,
        memory: Callable[[Hashable], Memory],
        block: int = 1,
    ) -> None:
        """A `block` above 1 is the length of the rows, whose maxima the pass finds by itself."""
        self._graph, self._shape, self._axes = graph, shape, axes
        self._columns, self._source, self._memory = columns, source, memory
        size = math.prod(shape)
        self._slice = _merged([Digit(size, slices)])
        self._flat = _merged([Digit(1, size)])
        self._block, self._blocks = block, _merged([Digit(block, size // block)])
        self._own = _regrouped(self._flat, shape) or ()
        self._nodes: dict[tuple[Any, ...], int] = {}
        self._operands: dict[tuple[Hashable, tuple[tuple[Digit, int], ...]], int] = {}
        self._constants: dict[int, int] = {}
        self._cases: list[Case] = []
        self._reductions: list[str] = []
        self._is_total = False

    def add_case(
        self, flags: Mapping[Hashable, bool], stores: Mapping[Hashable, int], is_rare: bool = False
    ) -> None:
        """Store each node in its array, or reduce it there, if the scalars are as in `flags`."""
        nodes, pairs = self._graph.nodes, []
        self._flags, self._done = flags, dict[tuple[int, Access], int]()
        for target, number in stores.items():
            own, shape = self._own, nodes[number].shape
            if self._block > 1 and math.prod(shape) * self._block == math.prod(self._shape):
                own = _regrouped(self._blocks, shape) or ()  # One number for each block.
            value = self._lower(number, _broadcast(own, shape))
            axes = enumerate(own)
            kept = tuple(digits for axis, digits in axes if axis not in (self._axes or ()))
            self._is_total = isinstance(target, Total)
            column = self._operand(target, kept)
            if self._nodes.get((ARRAY, column)) != value:
                pairs.append((column, value))
            if self._axes is not None:
                self._reductions.append(nodes[target].op if type(target) is int else "sum")
        conditions = tuple((self._columns[name], value) for name, value in flags.items())
        self._cases.append(Case(conditions, tuple(pairs), is_rare))

    def _lower(self, number: int, access: Access) -> int:
        if (number, access) not in self._done:
            self._done[number, access] = self._lowered(number, access)
        return self._done[number, access]

    def _lowered(self, number: int, access: Access) -> int:
        nodes = self._graph.nodes
        op, operands, shape, detail, _ = nodes[number]
        is_own = op == ARRAY and _merged(sum(access, ())) in (self._flat, self._blocks)
        if (source := self._source(number, is_own)) is not None:
            return self._node(ARRAY, self._operand(source, access))
        if op == SCALAR:
            return self._node(SCALAR, self._columns[detail])
        if op == CONSTANT:
            return self._node(CONSTANT, self._constants.setdefault(detail, len(self._constants)))
        if op == "transpose":
            turned = tuple(access[detail.index(axis)] for axis in range(len(shape)))
            return self._lower(operands[0], turned)
        if op == "reshape":
            if (inner := _regrouped(sum(access, ()), nodes[operands[0]].shape)) is None:
                return self._node(ARRAY, self._operand(number, access))
            return self._lower(operands[0], inner)
        if op == "max":
            if _merged(sum(access, ())) != self._blocks:
                raise Unplannable("it reads the maximum of another block")
            row = (*access[:-1], (Digit(1, self._block),))
            return self._node(ROW_MAX, self._lower(operands[0], row))
        flag = nodes[operands[0]]
        if op == "where" and flag.op == SCALAR and flag.detail in self._flags:
            op, operands = "broadcast", (operands[1 if self._flags[flag.detail] else 2],)
        values = [self._lower(n, _broadcast(access, nodes[n].shape)) for n in operands]
        return values[0] if op == "broadcast" else self._node(op, *values)

    def _node(self, *node: Any) -> int:
        return self._nodes.setdefault(node, len(self._nodes))

    def _operand(self, source: Hashable, access: Access) -> int:
        terms = []
        if not isinstance(source, Total):
            _, shape, strides, _ = self._memory(source)
            if (axes := _regrouped(sum(access, self._slice), shape)) is None:
                raise Unplannable("its slices do not follow its memory")
            for digits, stride in zip(axes, strides, strict=True):
                for digit in reversed(digits):
                    terms.append((digit, stride))
                    stride *= digit.size
        return self._operands.setdefault((source, tuple(terms)), len(self._operands))

    def finished(self, work: str) -> Pass:
        reduced = sum((self._own[axis] for axis in self._axes or ()), ())
        reduced += self._slice if self._is_total else ()
        outer = self._dimensions(reduced)
        # A short row would leave a vector's lanes empty, so a longer one is walked by its stride.
        inner = outer.pop(max(range(len(outer)), key=lambda at: (min(outer[at].size, _LANES), at)))
        if self._block > 1 and not inner.size == self._block <= BLOCK:
            raise Unplannable("its blocks are not the rows of a loop")
        outer = _joined(sorted(outer, key=lambda x: x.is_reduced))
        sources = [source for source, _ in self._operands]
        operands = []
        for source, stride in zip(sources, inner.strides, strict=True):
            memory = _CELL if isinstance(source, Total) else self._memory(source)
            walk = {0: SAME, 1: DENSE}.get(1 if inner.size == 1 else stride, STRIDED)
            operands.append(Operand(memory.dtype, GATHERED if memory.is_gathered else walk))
        count = sum(x.is_reduced for x in outer)
        program = Program(
            work,
            tuple(self._nodes),
            tuple(operands),
            tuple(self._cases),
            len(outer) - count,
            count,
            tuple(self._reductions),
            not inner.is_reduced,
            self._is_total,
        )
        sizes, strides, _ = zip(*outer, inner, strict=True)
        constants = tuple(self._graph.constants[number] for number in self._constants)
        by_operand = tuple(zip(*strides, strict=True))
        return Pass(program, sizes, tuple(sources), by_operand, constants, self._shape, self._axes)

    def _dimensions(self, reduced: Sequence[Digit]) -> list["_Dimension"]:
        """The loops, in the order of the memory of the largest array."""
        every = [terms for _, terms in self._operands]
        digits = [*self._slice, *sum(self._own, ()), *(x for terms in every for x, _ in terms)]
        cuts = sorted({at for unit, size in digits for at in (unit, unit * size)})
        found = []
        for low, high in itertools.pairwise(cuts):
            if high % low:
                raise Unplannable("it reshapes an array in two ways that do not fit together")
            strides = tuple(
                sum(step * low // x.unit for x, step in terms if _holds(x, low)) for terms in every
            )
            found.append(_Dimension(high // low, strides, any(_holds(x, low) for x in reduced)))
        names = [isinstance(source, str) for source, _ in self._operands]
        sizes = [math.prod(x.size for x, _ in terms) for terms in every]
        order = sorted(range(len(every)), key=lambda at: (-sizes[at], not names[at]))
        found.sort(key=lambda x: [x.strides[at] or math.inf for at in order], reverse=True)
        return _joined(found) or [_Dimension(1, (0,) * len(every), self._axes is not None)]


class _Dimension(NamedTuple):
    size: int
    strides: Shape
    is_reduced: bool


def _joined(dimensions: Sequence[_Dimension]) -> list[_Dimension]:
    """The dimensions, with neighbours made one where every array allows it."""
    found: list[_Dimension] = []
    for x in dimensions:
        continued = tuple(stride * x.size for stride in x.strides), x.is_reduced
        follows = bool(found) and found[-1][1:] == continued
        found.append(x._replace(size=found.pop().size * x.size) if follows else x)
    return found


def _holds(digit: Digit, unit: int) -> bool:
    return digit.unit <= unit < digit.unit * digit.size


def _merged(digits: Sequence[Digit]) -> tuple[Digit, ...]:
    """The same number in the fewest digits."""
    found: list[Digit] = []
    for unit, size in digits:
        if found and found[-1].unit == unit * size:
            size *= found.pop().size
        if size > 1:
            found.append(Digit(unit, size))
    return tuple(found)


def _regrouped(digits: Sequence[Digit], shape: Shape) -> Access | None:
    """The access to an array of this shape whose flat index has these digits, if there is one."""
    left, axes = list(_merged(digits)), []
    for length in reversed(shape):
        own: list[Digit] = []
        while length > 1:
            unit, size = left.pop()
            if size > length and size % length == 0:
                left.append(Digit(unit * length, size // length))
                size = length
            if length % size:
                return None
            own.insert(0, Digit(unit, size))
            length //= size
        axes.append(tuple(own))
    return tuple(reversed(axes))


def _broadcast(access: Access, shape: Shape) -> Access:
    own = access[len(access) - len(shape) :]
    if 1 not in shape:
        return own
    return tuple(digits if length > 1 else () for digits, length in zip(own, shape, strict=True))


_CELL = Memory.dense("float64", 1)
