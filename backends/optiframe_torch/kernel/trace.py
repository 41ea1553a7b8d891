"""The element-wise chain as a program for the code generator."""

import dataclasses
import functools
import itertools

from optiframe.chain import Cohort, elementwise
from optiframe.chain.graph import ARRAY, SCALAR, SEGMENT, Graph, Node, NotElementwise
from optiframe.chain.tick import Events
from optiframe.params import ParamInfo
from optiframe.spec import Spec

PARAM, GRADIENT = 0, 1
"""The first two arrays; the slots follow."""


@dataclasses.dataclass(frozen=True)
class Program:
    """A chain's structure. It holds no hyperparameter's value, so it keys the compiled code."""

    nodes: tuple[Node, ...]
    stores: tuple[tuple[tuple[int, int], ...], ...]
    """For each mode (sync + 2 overwrite), the pairs (array, node) to write."""
    sums: tuple[int, ...]
    """Nodes to sum over each tensor first; sum i is then segment column i + 1."""


@dataclasses.dataclass(frozen=True)
class Traced:
    program: Program
    constants: tuple[float, ...]
    scalars: tuple[str, ...]
    """Scalar column i + 1 holds k[scalars[i]]; column 0 holds the mode."""
    slots: tuple[str, ...]


@functools.lru_cache(maxsize=256)
def trace(
    spec: Spec,
    cohort: Cohort,
    scalars: tuple[str, ...],
    slots: tuple[str, ...],
    shape: tuple[int, ...],
) -> Traced | None:
    """The cohort's chain as a program, or None if its rule is not element-wise."""
    if cohort.rule.canonical:
        return None
    graph = Graph()
    arrays = [graph.symbol(ARRAY, column) for column in range(2 + len(slots))]
    old = dict(zip(slots, arrays[2:], strict=True))
    k = {name: graph.symbol(SCALAR, column) for column, name in enumerate(scalars, 1)}
    if spec.clip_norm and spec.clip_norm.per_tensor:
        k["gradient_scale"] = graph.symbol(SEGMENT, 0)
    info = ParamInfo.of_bare("", shape)
    syncs = [False, True] if spec.lookahead else [False]
    overwrites = (
        [False, True] if spec.moving_average and spec.moving_average.overwrite_every else [False]
    )
    stores: list[tuple[tuple[int, int], ...]] = [()] * 4
    try:
        descent = elementwise.descend(graph, cohort, info, arrays[PARAM], arrays[GRADIENT], old, k)
        for sync, overwrite in itertools.product(syncs, overwrites):
            events = Events(sync, overwrite)
            param, _, new = elementwise.follow(graph, spec, cohort, info, descent, old, k, events)
            written = {PARAM: param} | {2 + slots.index(name): x for name, x in new.items()}
            pairs = ((column, graph.lift(x).number) for column, x in written.items())
            stores[sync + 2 * overwrite] = tuple(pairs)
    except NotElementwise:
        return None
    program = Program(tuple(graph.nodes), tuple(stores), tuple(graph.sums))
    return Traced(program, tuple(graph.constants), scalars, slots)


GRADIENT_SQUARES = Program(((ARRAY, GRADIENT), ("mul", 0, 0)), (), (1,))
