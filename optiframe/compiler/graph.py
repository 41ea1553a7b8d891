"""Records element-wise arithmetic as an expression graph, by running it on symbols."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from optiframe.base.ops import Array, Ops, known

Node = tuple[Any, ...]
"""An operation and its operands' node numbers, or a leaf: (table, column)."""

ARRAY, SCALAR, CONSTANT, SUM = LEAVES = ("array", "scalar", "constant", "sum")
"""The kinds of leaf: a value per element, per update or per run, or a sum over a tensor."""

OPERATORS = {"div": operator.truediv} | {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge")
}
_FUNCTIONS = ("sqrt", "abs", "sign", "exp", "log", "cos", "floor", "power", "maximum", "minimum")
_HALVES = ("binade", "round_bfloat16", "round_float16")
_LOGIC = ("where", "logical_and", "logical_not")


class NotElementwise(Exception):
    """The rule needs more than one element at a time."""


class Symbol:
    __array_ufunc__ = None  # So that NumPy scalars defer to the operators below.

    def __init__(self, graph: "Graph", number: int) -> None:
        self.graph, self.number = graph, number

    def __neg__(self) -> "Symbol":
        return self.graph.apply("neg", self)

    def __abs__(self) -> "Symbol":
        return self.graph.apply("abs", self)

    def __pow__(self, exponent: Array) -> Array:
        if known(exponent) and exponent == 2:
            return self.graph.apply("mul", self, self)
        return self.graph.power(self, exponent)

    def __bool__(self) -> NoReturn:
        raise TypeError("a rule cannot branch on an array or a scalar of k; use xp.where")

    def __getattr__(self, name: str) -> NoReturn:
        raise NotElementwise

    def _unsupported(self, other: Any) -> NoReturn:
        raise NotElementwise

    __matmul__ = __getitem__ = __mod__ = __rpow__ = _unsupported
    __eq__ = __ne__ = __and__ = __or__ = _unsupported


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
        if name not in (*OPERATORS, *_FUNCTIONS, *_HALVES, *_LOGIC):
            raise NotElementwise
        return self.symbol(name, *(self.lift(arg).number for arg in args))

    def sum_squares(self, x: Array) -> Array:
        return self.total(x * x)

    def total(self, x: Symbol) -> Array:
        nodes = list(self.nodes)
        if any(nodes[n][0] == SUM for n in needed(nodes, [x.number])):
            raise NotElementwise  # A norm of something that depends on another norm.
        self.sums.append(x.number)
        return self.symbol(SUM, len(self.sums) - 1)

    def rms(self, x: Array) -> Array:
        return self.sqrt(self.sum_squares(x) / self.sum_squares(self.where(x > 0, 1.0, 1.0)))

    def replay(
        self,
        xp: Ops,
        inputs: dict[int, Array],
        outputs: Sequence[int],
        adjust: Callable[[int, Array], Array],
    ) -> list[Array]:
        """Compute nodes with `xp`. Whatever reads a node reads `adjust(number, value)` instead."""
        nodes, values = list(self.nodes), dict(inputs)
        for number in needed(nodes, outputs):
            name, *operands = nodes[number]
            if name == CONSTANT:
                values[number] = self.constants[operands[0]]
            elif name not in LEAVES:
                function = OPERATORS.get(name) or getattr(xp, name.replace("logical_and", "both"))
                values[number] = adjust(number, function(*(values[n] for n in operands)))
        return [values[number] for number in outputs]

    def full(self, shape: Sequence[int] | None, value: float, like: Array) -> Array:
        return self.lift(value)

    def binade(self, x: Array) -> Array:
        return self.apply("binade", x)

    def round_bfloat16(self, x: Array) -> Array:
        return self.apply("round_bfloat16", x)

    def round_float16(self, x: Array) -> Array:
        return self.apply("round_float16", x)

    def as_stored(self, x: Array, like: Array, half: str | None) -> Array:
        return self.apply(f"round_{half}", x) if half else x

    def _apply(self, name: str, *args: Array) -> Array:
        return self.apply(name, *args)

    def _lift_pair(self, a: Array, b: Array) -> tuple[Array, Array]:
        return a, b

    def _same(self, x: Array, like: Array = None) -> Array:
        return x

    def _unsupported(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotElementwise

    widen = cast = copy = _same
    sum = mean = reshape = transpose = take = cond = constant = astype = to_bfloat16 = _unsupported
    max = argsort = eigh = orthonormal = _unsupported


def needed(nodes: Sequence[Node], outputs: Sequence[int]) -> list[int]:
    """The nodes that `outputs` depend on, in an order in which they can be computed."""
    wanted = set(outputs)
    for number in reversed(range(len(nodes))):
        if number in wanted and nodes[number][0] not in LEAVES:
            wanted.update(nodes[number][1:])
    return sorted(wanted)
