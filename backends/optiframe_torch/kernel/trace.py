"""Records the element-wise chain as an expression graph, by running it on symbols."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from optiframe.chain import Cohort, elementwise
from optiframe.chain.tick import Events
from optiframe.ops import Array, Ops, known
from optiframe.params import ParamInfo
from optiframe.spec import Spec

Node = tuple[Any, ...]
"""An operation and its operands' node numbers, or a leaf: (table, column)."""

ARRAY, SCALAR, CONSTANT, SEGMENT = LEAVES = ("array", "scalar", "constant", "segment")
PARAM, GRADIENT = 0, 1
"""The first two arrays; the slots follow."""
OPERATIONS = frozenset(
    [
        "add",
        "sub",
        "mul",
        "div",
        "neg",
        "lt",
        "le",
        "gt",
        "ge",
        "sqrt",
        "abs",
        "sign",
        "exp",
        "log",
        "cos",
        "floor",
        "power",
        "maximum",
        "minimum",
        "where",
        "logical_and",
        "logical_not",
    ]
)


class NotElementwise(Exception):
    """The rule needs more than one element at a time."""


@dataclasses.dataclass(frozen=True)
class Program:
    """A chain's structure. It holds no hyperparameter's value, so it keys the compiled code."""

    nodes: tuple[Node, ...]
    stores: tuple[tuple[tuple[int, int], ...], ...]
    """For each mode (sync + 2 overwrite), the pairs (array, node) to write."""
    sums: tuple[int, ...]
    """Nodes to sum over each tensor first; sum i is then segment column i + 1."""


class Symbol:
    __array_ufunc__ = None  # So that NumPy scalars defer to the operators below.

    def __init__(self, graph: "Graph", number: int) -> None:
        self.graph, self.number = graph, number

    def __neg__(self) -> "Symbol":
        return self.graph.apply("neg", self)

    def __abs__(self) -> "Symbol":
        return self.graph.apply("abs", self)

    def __pow__(self, exponent: Array) -> Array:
        return (
            self * self if known(exponent) and exponent == 2 else self.graph.power(self, exponent)
        )

    def __bool__(self) -> NoReturn:
        raise TypeError("a rule cannot branch on an array or a scalar of k; use xp.where")

    def __getattr__(self, name: str) -> NoReturn:
        raise NotElementwise

    def _unsupported(self, other: Any) -> NoReturn:
        raise NotElementwise

    __matmul__ = __getitem__ = __eq__ = __ne__ = __mod__ = __rpow__ = __and__ = __or__ = (
        _unsupported
    )


def _operator(name: str, reflected: bool = False) -> Callable[[Symbol, Array], Symbol]:
    return lambda a, b: a.graph.apply(name, *((b, a) if reflected else (a, b)))


for _method, _name in {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div"}.items():
    setattr(Symbol, f"__{_method}__", _operator(_name))
    setattr(Symbol, f"__r{_method}__", _operator(_name, reflected=True))
for _name in ("lt", "le", "gt", "ge"):
    setattr(Symbol, f"__{_name}__", _operator(_name))


class Graph(Ops):
    """An `Ops` that records. Every Python number becomes an input, never part of the code."""

    def __init__(self) -> None:
        self.nodes: dict[Node, int] = {}
        self.constants: list[float] = []
        self.sums: list[int] = []

    def symbol(self, *node: Any) -> Symbol:
        return Symbol(self, self.nodes.setdefault(node, len(self.nodes)))

    def lift(self, x: Array) -> Symbol:
        if isinstance(x, Symbol):
            return x
        self.constants.append(float(x))
        return self.symbol(CONSTANT, len(self.constants) - 1)

    def apply(self, name: str, *args: Array) -> Symbol:
        if name not in OPERATIONS:
            raise NotElementwise
        return self.symbol(name, *(self.lift(arg).number for arg in args))

    def sum_squares(self, x: Array) -> Symbol:
        square = (x * x).number
        nodes = list(self.nodes)
        if any(nodes[n][0] == SEGMENT and nodes[n][1] for n in needed(nodes, [square])):
            raise NotElementwise  # A norm of something that depends on another norm.
        self.sums.append(square)
        return self.symbol(SEGMENT, len(self.sums))

    def full(self, shape: Sequence[int] | None, value: float, like: Array) -> Array:
        return self.lift(value)

    def _apply(self, name: str, *args: Array) -> Array:
        return self.apply(name, *args)

    def _lift_pair(self, a: Array, b: Array) -> tuple[Array, Array]:
        return a, b

    def _same(self, x: Array, like: Array = None) -> Array:
        return x

    def _unsupported(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotElementwise

    widen = cast = copy = _same
    sum = reshape = transpose = take = cond = constant = astype = to_bfloat16 = _unsupported
    argsort = eigh = orthonormal = _unsupported


def needed(nodes: Sequence[Node], outputs: Sequence[int]) -> list[int]:
    """The nodes that `outputs` depend on, in an order in which they can be computed."""
    wanted = set(outputs)
    for number in reversed(range(len(nodes))):
        if number in wanted and nodes[number][0] not in LEAVES:
            wanted.update(nodes[number][1:])
    return sorted(wanted)


@dataclasses.dataclass(frozen=True)
class Traced:
    program: Program
    constants: tuple[float, ...]
    scalars: tuple[str, ...]
    """Scalar column i + 1 holds k[scalars[i]]; column 0 holds the mode."""
    slots: tuple[str, ...]


@functools.lru_cache(maxsize=256)
def trace(
    spec: Spec, cohort: Cohort, scalars: tuple[str, ...], slots: tuple[str, ...]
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
    info = ParamInfo.of_bare("", (1,))
    syncs = [False, True] if spec.lookahead else [False]
    overwrites = (
        [False, True] if spec.moving_average and spec.moving_average.overwrite_every else [False]
    )
    stores: list[tuple[tuple[int, int], ...]] = [()] * 4
    try:
        moved = elementwise.descend(graph, cohort, info, arrays[PARAM], arrays[GRADIENT], old, k)
        for sync, overwrite in itertools.product(syncs, overwrites):
            events = Events(sync, overwrite)
            param, _, new = elementwise.follow(graph, spec, cohort, info, moved, old, k, events)
            written = {PARAM: param} | {2 + slots.index(name): x for name, x in new.items()}
            pairs = ((column, graph.lift(x).number) for column, x in written.items())
            stores[sync + 2 * overwrite] = tuple(pairs)
    except NotElementwise:
        return None
    program = Program(tuple(graph.nodes), tuple(stores), tuple(graph.sums))
    return Traced(program, tuple(graph.constants), scalars, slots)


GRADIENT_SQUARES = Program(((ARRAY, GRADIENT), ("mul", 0, 0)), (), (1,))
