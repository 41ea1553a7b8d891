"""Cuts a graph into what each rank can do on its shard, and what needs the whole matrix.

The *middle* is every node that is not element-wise over the parameter, and all that lies between
two such nodes. One rank computes it, the matrix's *owner*.
"""

import math
from collections.abc import Callable, Collection, Container, Hashable
from typing import Any, NamedTuple

from optiframe.base.ops import Array, Ops
from optiframe.compiler.graph import (
    ARRAY,
    CALL,
    REARRANGEMENTS,
    REDUCTIONS,
    Graph,
    Shape,
    needed,
)

_FIRST_FACTOR = {
    "product": 0,
    "gram": 0,
    "quadratic": 0,
    "add_product": 3,
    "add_product_to_slot": 3,
}
"""The calls that multiply matrices, each with the position of its first factor."""
_DECOMPOSITIONS = ("eigh", "svd", "solve", "orthonormal")
PRODUCTS_IN_A_DECOMPOSITION = 10


class Cut(NamedTuple):
    """The nodes that travel. All have the parameter's shape."""

    sent: tuple[int, ...]
    """They go from the shards to the owner."""
    returned: tuple[int, ...]


def cut(
    graph: Graph,
    shape: Shape,
    like_param: Container[Hashable],
    on_shards: Collection[int],
    at_owner: Collection[int],
) -> Cut:
    """The cut for these results. The owner has the arrays that are not `like_param` already."""
    nodes = graph.nodes
    single, early, bound, late = set[int](), set[int](), set[int](), set[int]()
    for number in needed(nodes, [*on_shards, *at_owner]):
        op, operands, own, name, _ = nodes[number]
        if op == ARRAY:
            is_free = name in like_param
        elif op in (CALL, *REARRANGEMENTS, *REDUCTIONS):
            is_free = False
        elif not own and single.issuperset(operands):
            single.add(number)
            continue
        else:
            is_free = own == shape and all(n in single or nodes[n].shape == shape for n in operands)
        if not is_free:
            bound.add(number)
        (early if is_free and late.isdisjoint(operands) else late).add(number)
    middle = late.intersection(needed(nodes, [*bound, *at_owner]))
    returned = [n for n in needed(nodes, on_shards, middle) if n in middle]
    read = early.intersection(needed(nodes, [*returned, *at_owner], early))
    return Cut(_fewest(graph, read), tuple(returned))


def _fewest(graph: Graph, read: set[int]) -> tuple[int, ...]:
    """Few nodes from which the owner can compute those that it reads, such as u for u and u * u."""

    def arrays(numbers: Collection[int], given: Container[int]) -> list[int]:
        found = needed(graph.nodes, numbers, given)
        return [n for n in found if graph.nodes[n].op == ARRAY and n not in given]

    kept = [number for number in sorted(read) if arrays([number], read - {number})]
    leaves = arrays(read, ())
    return tuple(leaves if len(leaves) < len(kept) else kept)


def has_products(graph: Graph) -> bool:
    """Whether the graph multiplies or decomposes matrices, on any branch."""
    costly = (*_FIRST_FACTOR, *_DECOMPOSITIONS, "orthogonalize")
    return any(name in costly for name, _ in graph.calls)


def multiplications(graph: Graph, outputs: Collection[int]) -> int:
    """About how many these nodes take. Branches are left out, since they are for rare work."""
    total = 0
    for number in needed(graph.nodes, outputs):
        node, name = graph.nodes[number], graph.name_of(number)
        shapes = [graph.nodes[n].shape for n in node.operands]
        if name == "orthogonalize":
            total += _spelled_out(graph.calls[node.detail][1], shapes)
        elif name in _FIRST_FACTOR:
            total += math.prod(node.shape) * shapes[_FIRST_FACTOR[name]][-1]
        elif name in _DECOMPOSITIONS:
            total += PRODUCTS_IN_A_DECOMPOSITION * math.prod(shapes[0]) * min(shapes[0])
    return total


class _Products(Graph):
    """Records the products inside the Newton-Schulz iteration, as it runs by default."""

    iterate_newton_schulz: Any = Ops.iterate_newton_schulz

    def has_exact_products(self, x: Array) -> bool:
        return True


def _spelled_out(call: Callable[..., Any], shapes: list[Shape]) -> int:
    xp = _Products()
    result = call(xp, *(xp.array(at, x) if x else 1.0 for at, x in enumerate(shapes)))
    return multiplications(xp, [result.number])
