"""Element-wise arithmetic as a program for a code generator."""

import dataclasses
from collections.abc import Callable, Sequence

from optiframe.base.ops import Array, Ops
from optiframe.compiler.graph import ARRAY, SCALAR, SUM, Graph, Node, NotElementwise

Named = dict[str, Array]
Arithmetic = Callable[[Ops, Named, Named], Callable[[Named], Named]]
"""A step in two parts. The outer function takes arrays and scalars, and does what no flag affects.
The function that it returns takes the flags, and gives the arrays' new values."""


@dataclasses.dataclass(frozen=True)
class Program:
    """A computation without any hyperparameter's value, so that it can key the compiled code."""

    nodes: tuple[Node, ...]
    stores: tuple[tuple[tuple[int, int], ...], ...]
    """For each mode, the pairs (array, node) to write. Flag i adds 2^i to the mode."""
    sums: tuple[int, ...]
    """The nodes that are summed over each tensor before anything is stored."""


@dataclasses.dataclass(frozen=True)
class Recording:
    """A program, the names of its inputs in the order of their columns, and its constants."""

    program: Program
    arrays: tuple[str, ...]
    scalars: tuple[str, ...]
    flags: tuple[str, ...]
    constants: tuple[float, ...]


def record(
    arithmetic: Arithmetic, arrays: Sequence[str], scalars: Sequence[str], flags: Sequence[str]
) -> Recording | None:
    """Record the arithmetic for each combination of flags. None if it is not element-wise."""
    graph, stores = Graph(), []
    inputs = _inputs(graph, arrays, scalars)
    try:
        finish = arithmetic(graph, *inputs)
        for mode in range(2 ** len(flags)):
            new = finish({name: bool(mode >> bit & 1) for bit, name in enumerate(flags)})
            stores.append(tuple((arrays.index(n), graph.lift(x).number) for n, x in new.items()))
    except NotElementwise:
        return None
    program = Program(tuple(graph.nodes), tuple(stores), tuple(graph.sums))
    return Recording(program, tuple(arrays), tuple(scalars), tuple(flags), tuple(graph.constants))


class _Summing(Graph):
    def sum(self, x: Array, axis: int | tuple[int, ...] | None = None) -> Array:
        if axis is not None:
            raise NotElementwise
        return self.total(x)


def record_sums(
    function: Callable[[Ops, Named, Named], Named], like: Recording
) -> tuple[Recording, list[str]] | None:
    """A program that stores nothing, on the inputs of `like`, and the names of its sums.

    None unless each of the function's results is the sum of something element-wise.
    """
    graph = _Summing()
    try:
        results = function(graph, *_inputs(graph, like.arrays, like.scalars))
    except NotElementwise:
        return None
    nodes = tuple(graph.nodes)
    if [nodes[x.number] for x in results.values()] != [(SUM, at) for at in range(len(graph.sums))]:
        return None
    program = Program(nodes, (), tuple(graph.sums))
    return Recording(program, like.arrays, like.scalars, (), tuple(graph.constants)), [*results]


def _inputs(graph: Graph, arrays: Sequence[str], scalars: Sequence[str]) -> list[Named]:
    return [
        {name: graph.symbol(table, column) for column, name in enumerate(names)}
        for table, names in ((ARRAY, arrays), (SCALAR, scalars))
    ]
