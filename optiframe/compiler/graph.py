"""Records arithmetic on arrays as a graph with shapes, by running it on symbols.

A node is a leaf, an element-wise operation, a view, a reduction or a call. A call is opaque: only a
framework can compute it, as with a matrix product or a decomposition.
"""

import math
import operator
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from optiframe.base import newton_schulz
from optiframe.base.ops import NUMPY, Array, Ops, axes_of, known

Shape = tuple[int, ...]

ARRAY, SCALAR, CONSTANT = LEAVES = ("array", "scalar", "constant")
"""The kinds of leaf: a value for each element, for each update, or for the whole run."""
REARRANGEMENTS = ("reshape", "transpose")
VIEWS = (*REARRANGEMENTS, "broadcast")
REDUCTIONS = ("sum", "max")
CALL = "call"
REAL = "real"
"""The dtype in which updates are computed. Only a call can compute with another."""

OPERATORS = {"div": operator.truediv} | {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge")
}
_MASKS = ("lt", "le", "gt", "ge", "logical_and", "logical_not")


class Node(NamedTuple):
    op: str
    operands: tuple[int, ...]
    shape: Shape = ()
    detail: Any = None
    """A leaf's name, a constant's or a call's number, or the axes of a view or a reduction."""
    dtype: str = REAL


class Unrecordable(Exception):
    """The arithmetic has used something that is not part of the array interface."""


class Symbol:
    __array_ufunc__ = None  # So that NumPy scalars defer to the operators below.

    def __init__(self, graph: "Graph", number: int) -> None:
        self.graph, self.number = graph, number
        self.node = graph.nodes[number]
        self.dtype = self.node.dtype

    @property
    def shape(self) -> Shape:
        self.graph.reads_shapes = True
        return self.node.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __neg__(self) -> "Symbol":
        return self.graph.apply("neg", self)

    def __abs__(self) -> "Symbol":
        return self.graph.apply("abs", self)

    def __pow__(self, exponent: Array) -> Array:
        if known(exponent) and exponent == 2:
            return self.graph.apply("mul", self, self)
        return self.graph.power(self, exponent)

    def __rpow__(self, base: Array) -> Array:
        return self.graph.power(base, self)

    def __eq__(self, other: Array) -> Array:
        return self.graph.both(self <= other, self >= other)

    def __ne__(self, other: Array) -> Array:
        return ~(self == other)

    def __invert__(self) -> Array:
        return self.graph.logical_not(self)

    def __and__(self, other: Array) -> Array:
        return self.graph.both(self, other)

    def __or__(self, other: Array) -> Array:
        return self.graph.where(self, True, other)

    __rand__, __ror__ = __and__, __or__

    def __matmul__(self, other: Array) -> "Symbol":
        shape = _product_shape(self.shape, self.graph.lift(other).shape)
        return self.graph.opaque("product", lambda _, a, b: a @ b, [self, other], shape)

    def __getitem__(self, index: Any) -> "Symbol":
        parts = index if isinstance(index, tuple) else (index,)
        if not all(x is None or x is ... or isinstance(x, (int, slice)) for x in parts):
            raise Unrecordable("an array as an index")
        shape = np.broadcast_to(0, self.shape)[index].shape
        if math.prod(shape) == math.prod(self.shape) and not any(
            isinstance(x, slice) and x.step for x in parts
        ):
            return self.graph.reshape(self, shape)
        return self.graph.opaque("index", lambda _, x: x[index], [self], shape)

    @property
    def T(self) -> "Symbol":
        return self.graph.transpose(self, range(self.ndim)[::-1])

    def __len__(self) -> int:
        return len(range(*self.shape[:1]))

    def __bool__(self) -> NoReturn:
        raise TypeError("a rule cannot branch on an array or a scalar of k; use xp.where")

    def __getattr__(self, name: str) -> NoReturn:
        raise Unrecordable(f"an array's .{name}")

    def __mod__(self, other: Array) -> Array:
        raise Unrecordable("% on an array")


def _operator(name: str, reflected: bool = False) -> Callable[[Symbol, Array], Symbol]:
    return lambda a, b: a.graph.apply(name, *((b, a) if reflected else (a, b)))


for _method, _name in {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div"}.items():
    setattr(Symbol, f"__{_method}__", _operator(_name))
    setattr(Symbol, f"__r{_method}__", _operator(_name, reflected=True))
for _name in ("lt", "le", "gt", "ge"):
    setattr(Symbol, f"__{_name}__", _operator(_name))


class Graph(Ops):
    """An `Ops` that records. Every Python number becomes an input, never part of the code."""

    wide, integer = REAL, "integer"

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: list[float] = []
        self.calls: list[tuple[str, Callable[..., Any]]] = []
        """Each call's name, and its function of an `Ops` and the operands."""
        self.reads_shapes = False
        """Whether the arithmetic has asked for a shape. If not, it is the same for any shape."""
        self._numbers: dict[Node, int] = {}
        self._orders: dict[Any, list[int]] = {}

    @property
    def lib(self) -> NoReturn:
        raise Unrecordable("xp.lib")

    @property
    def is_elementwise(self) -> bool:
        """Whether each element of a result depends only on the same element of each array."""
        shapes = {node.shape for node in self.nodes if node.op == ARRAY}
        others = (CALL, *REARRANGEMENTS, *REDUCTIONS)
        return len(shapes) < 2 and not any(node.op in others for node in self.nodes)

    def symbol(self, node: Node) -> Symbol:
        if (number := self._numbers.setdefault(node, len(self.nodes))) == len(self.nodes):
            self.nodes.append(node)
        return self._wrapped(number)

    def _wrapped(self, number: int) -> Symbol:
        return Symbol(self, number)

    def array(self, name: Hashable, shape: Sequence[int]) -> Array:
        return self.symbol(Node(ARRAY, (), tuple(shape), name))

    def scalar(self, name: Hashable) -> Symbol:
        return self.symbol(Node(SCALAR, (), (), name))

    def unknown(self, name: str, like: Array) -> Array:
        return self.scalar(name)

    def lift(self, x: Array) -> Symbol:
        if isinstance(x, Symbol):
            return x
        if not (known(x) or isinstance(x, np.generic)):
            raise Unrecordable(f"a {type(x).__name__} as an operand")
        self.constants.append(float(x))
        return self.symbol(Node(CONSTANT, (), (), len(self.constants) - 1))

    def apply(self, name: str, *args: Array) -> Symbol:
        operands = [*map(self.lift, args)]
        if any(x.dtype != REAL for x in operands) and self._makes_real(name, operands):
            operands = [*map(self.widen, operands)]
        shapes = {x.node.shape for x in operands} - {()}
        shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
        return self._added(name, operands, shape)

    def _makes_real(self, name: str, operands: Sequence[Symbol]) -> bool:
        """Whether an operation leaves an unusual dtype. Indices stay whole, and bfloat16 narrow."""
        reals = [x.node for x in operands if x.dtype == REAL]
        if all(x.dtype != self.integer for x in operands):
            return any(node.shape for node in reals)
        are_whole = all(x.op == CONSTANT and self.constants[x.detail] % 1 == 0 for x in reals)
        return not (are_whole and name in ("add", "sub", "mul", "neg", "maximum", "minimum"))

    def _added(self, op: str, operands: Sequence[Symbol], shape: Shape, axes: Any = None) -> Symbol:
        node = Node(op, tuple(x.number for x in operands), shape, axes)
        if dtype := next((x.dtype for x in operands if x.dtype != REAL), None):

            def function(xp: Ops, *xs: Array) -> Array:
                return computed(
                    xp, node, [int(x) if known(x) and dtype == self.integer else x for x in xs]
                )

            return self.opaque(op, function, operands, shape, dtype)
        return self.symbol(node)

    def opaque(
        self,
        name: str,
        function: Callable[..., Any],
        args: Sequence[Array],
        shape: Sequence[int],
        dtype: str | None = None,
    ) -> Symbol:
        """Record `function(xp, *args)` as a call. By default it keeps an unusual dtype."""
        operands = [*map(self.lift, args)]
        dtype = dtype or next((x.dtype for x in operands if x.dtype != REAL), REAL)
        self.calls.append((name, function))
        numbers = tuple(x.number for x in operands)
        return self.symbol(Node(CALL, numbers, tuple(shape), len(self.calls) - 1, dtype))

    def _method(self, name: str, args: Sequence[Array], shape: Sequence[int], **kw: Any) -> Symbol:
        return self.opaque(name, lambda xp, *xs: getattr(xp, name)(*xs), args, shape, **kw)

    def _items(self, call: Symbol, shapes: Iterable[Sequence[int]]) -> Any:
        """The results of a call that returns several."""
        return tuple(
            self.opaque("item", lambda _, x, at=at: x[at], [call], shape)
            for at, shape in enumerate(shapes)
        )

    def name_of(self, number: int) -> str | None:
        """The name of a node that is a call."""
        node = self.nodes[number]
        return self.calls[node.detail][0] if node.op == CALL else None

    def calls_for(self, inputs: Container[int], outputs: Iterable[int]) -> list[str]:
        """The names of the calls between these nodes, each once."""
        names = (self.name_of(n) for n in needed(self.nodes, outputs, inputs) if n not in inputs)
        return [name for name in dict.fromkeys(names) if name and name != "item"]

    def replay(
        self,
        xp: Ops,
        inputs: Mapping[int, Array],
        outputs: Sequence[int],
        adjust: Callable[[int, Array], Array] = lambda _, value: value,
    ) -> list[Array]:
        """Compute nodes with `xp`. Whatever reads a node reads `adjust(number, value)` instead."""
        values = dict(inputs)
        if (key := (tuple(outputs), *inputs)) not in self._orders:
            self._orders[key] = [n for n in needed(self.nodes, outputs, inputs) if n not in inputs]
        for number in self._orders[key]:
            node = self.nodes[number]
            if node.op == CONSTANT:
                values[number] = self.constants[node.detail]
            else:
                operands = [values[n] for n in node.operands]
                if node.op == CALL:
                    values[number] = self.calls[node.detail][1](xp, *operands)
                else:
                    values[number] = adjust(number, computed(xp, node, operands))
        return [values[number] for number in outputs]

    # Element-wise.
    def _apply(self, name: str, *args: Array) -> Array:
        return self.apply(name, *args)

    def _lift_pair(self, a: Array, b: Array) -> tuple[Array, Array]:
        return a, b

    def binade(self, x: Array) -> Array:
        return self.apply("binade", x)

    def round_bfloat16(self, x: Array) -> Array:
        return self.apply("round_bfloat16", x)

    def round_float16(self, x: Array) -> Array:
        return self.apply("round_float16", x)

    def dither_bfloat16(self, x: Array, dither: Array) -> Array:
        return self.apply("dither_bfloat16", x, dither)

    def to_level(self, x: Array, dither: Array) -> Array:
        return self.apply("to_level", x, dither)

    def from_level(self, level: Array) -> Array:
        return self.apply("from_level", level)

    def as_stored(self, x: Array, like: Array, half: str | None) -> Array:
        return self.apply(f"round_{half}", x) if half else x

    def astype(self, x: Array, dtype: Any) -> Array:
        if dtype == REAL and x.dtype != REAL:
            return self.opaque(
                "cast", lambda xp, x: xp.cast(x, xp.broadcast(0.0, ())), [x], x.shape, REAL
            )
        if dtype == "bfloat16" != x.dtype:
            return self._method("to_bfloat16", [x], x.shape, dtype="bfloat16")
        if dtype != x.dtype:
            raise Unrecordable(f"the dtype {dtype}")
        return x

    def to_bfloat16(self, x: Array) -> Array:
        return self.astype(x, "bfloat16")

    def widen(self, x: Array) -> Array:
        return self.astype(x, REAL)

    def copy(self, x: Array) -> Array:
        return x

    # Views and reductions.
    def full(self, shape: Sequence[int] | None, value: float, like: Array) -> Array:
        shape = like.node.shape if shape is None else tuple(shape)
        return self._added("broadcast", [self.lift(value)], shape)

    def reshape(self, x: Array, shape: Sequence[int]) -> Symbol:
        shape = np.broadcast_to(0, x.shape).reshape(shape).shape
        return x if shape == x.shape else self._added("reshape", [x], shape)

    def transpose(self, x: Array, axes: Sequence[int] = (1, 0)) -> Symbol:
        shape = np.broadcast_to(0, x.shape).transpose(axes).shape
        return self._added("transpose", [x], shape, tuple(axis % x.ndim for axis in axes))

    def _reduced(self, op: str, x: Array, axis: int | tuple[int, ...] | None) -> Array:
        if not (axes := axes_of(x := self.lift(x), axis)):
            return x
        kept = tuple(1 if at in axes else size for at, size in enumerate(x.shape))
        return self._added(op, [x], () if axis is None else kept, axes)

    def sum(self, x: Array, axis: int | tuple[int, ...] | None = None) -> Array:
        return self._reduced("sum", x, axis)

    def max(self, x: Array, axes: int | tuple[int, ...] | None = None) -> Array:
        return self._reduced("max", x, axes)

    # Calls.
    def constant(self, value: Any, dtype: Any, like: Array = None) -> Array:
        if known(value):
            return self.lift(value)
        if dtype not in (REAL, self.integer) or like is None:
            raise Unrecordable(f"a constant of dtype {dtype}")

        def made(xp: Ops, like: Array) -> Array:
            return xp.constant(value, like.dtype if dtype == REAL else xp.integer, like)

        return self.opaque("constant", made, [like], np.shape(value), dtype)

    def take(self, x: Array, indices: Array, axis: int = 0) -> Array:
        axis %= x.ndim
        shape = (*x.shape[:axis], *self.lift(indices).shape, *x.shape[axis + 1 :])
        return self.opaque(
            "take", lambda xp, x, at: xp.take(x, at, axis), [x, indices], shape, x.dtype
        )

    def stack(self, arrays: Sequence[Array]) -> Array:
        shape = (len(arrays), *arrays[0].shape)
        return self.opaque("stack", lambda xp, *xs: xp.stack(xs), arrays, shape)

    def concatenate(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        shape = [*arrays[0].shape]
        shape[axis] = sum(x.shape[axis] for x in arrays)
        return self.opaque("concatenate", lambda xp, *xs: xp.concatenate(xs, axis), arrays, shape)

    def add_product(self, beta: Array, x: Array, alpha: Array, a: Array, b: Array) -> Array:
        return self._method("add_product", [beta, x, alpha, a, b], _product_shape(a.shape, b.shape))

    def add_product_to_slot(
        self, beta: Array, slot: Array, alpha: Array, a: Array, b: Array
    ) -> Array:
        return self._method("add_product_to_slot", [beta, slot, alpha, a, b], slot.shape)

    def gram(self, x: Array) -> Array:
        return self._method("gram", [x], x.shape[:1] * 2)

    def quadratic(self, x: Array, a: Array, b: Array, c: Array) -> Array:
        return self._method("quadratic", [x, a, b, c], x.shape)

    def diagonal(self, x: Array) -> Array:
        return self._method("diagonal", [x], [min(x.shape)])

    def diagonal_matrix(self, x: Array) -> Array:
        return self._method("diagonal_matrix", [x], x.shape * 2)

    def argsort(self, x: Array) -> Array:
        return self._method("argsort", [x], x.shape, dtype=self.integer)

    def eigh(self, x: Array) -> tuple[Array, Array]:
        return tuple(self._items(self._method("eigh", [x], ()), [x.shape[:-1], x.shape]))

    def svd(self, x: Array) -> tuple[Array, Array, Array]:
        (rows, columns), rank = x.shape, min(x.shape)
        shapes = [(rows, rank), (rank,), (rank, columns)]
        return tuple(self._items(self._method("svd", [x], ()), shapes))

    def solve(self, a: Array, b: Array) -> Array:
        return self._method("solve", [a, b], _product_shape(a.shape, b.shape))

    def orthonormal(self, x: Array) -> Array:
        return self._method("orthonormal", [x], (x.shape[0], min(x.shape)))

    def has_exact_products(self, x: Array) -> bool:
        return False  # The framework's precision may change after the recording.

    def iterate_newton_schulz(
        self, x: Array, triples: newton_schulz.Triples, scale: Array, in_bfloat16: bool
    ) -> Array:
        def iterated(xp: Ops, x: Array, scale: Array, *numbers: Array) -> Array:
            triples = [numbers[at : at + 3] for at in range(0, len(numbers), 3)]
            return xp.iterate_newton_schulz(x, triples, scale, in_bfloat16)

        numbers = [number for triple in triples for number in triple]
        return self.opaque("orthogonalize", iterated, [x, scale, *numbers], x.shape)

    def branch(self, flag: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """One call, which replays the branch that is taken on the nodes that came before it."""
        earlier = range(len(self.nodes))
        pairs = [[*map(self.lift, pair)] for pair in zip(then(), otherwise(), strict=True)]
        first, second = ([self._like_both(pair, at).number for pair in pairs] for at in (0, 1))
        read = [n for n in needed(self.nodes, [*first, *second], earlier) if n in earlier]

        def taken(xp: Ops, flag: Array, *values: Array) -> Any:
            def replayed(outputs: list[int]) -> Callable[[], Any]:
                return lambda: tuple(self.replay(xp, dict(zip(read, values, strict=True)), outputs))

            return xp.cond(flag, replayed(first), replayed(second))

        call = self.opaque("cond", taken, [flag, *map(self._wrapped, read)], (), REAL)
        return tuple(
            self.opaque("item", lambda _, x, at=at: x[at], [call], node.shape, node.dtype)
            for at, node in enumerate(map(self.nodes.__getitem__, first))
        )

    def _like_both(self, pair: Sequence[Symbol], at: int) -> Symbol:
        x, shape = pair[at], np.broadcast_shapes(*(each.node.shape for each in pair))
        return x if x.node.shape == shape else self._added("broadcast", [x], shape)


class KernelGraph(Graph):
    """A graph for code generators. It spells the rarer functions with those that they all have."""

    def _apply(self, name: str, *args: Array) -> Array:
        x = args[0]
        if name == "isfinite":
            return abs(x) < math.inf
        if name == "expm1":  # Kahan's form: dividing by log(u) cancels the rounding of u.
            u = self.exp(x)
            small = self.where(abs(u - 1.0) > 0.0, (u - 1.0) * x / self.log(u), x)
            return self.where(abs(x) > 0.5, u - 1.0, small)
        if name == "log1p":
            u = 1.0 + x
            small = self.where(abs(u - 1.0) > 0.0, self.log(u) * x / (u - 1.0), x)
            return self.where(x > 1.0, self.log(u), small)
        if name == "tanh":
            return self._tanh(x)
        if name == "power" and known(exponent := args[1]) and exponent * 16 in range(-128, 129):
            return self._by_products(x, exponent)
        return self.apply(name, *args)

    def _by_products(self, x: Array, exponent: float) -> Array:
        """A power whose exponent is a whole number of sixteenths."""
        if exponent <= 0:
            return 1.0 / self._by_products(x, -exponent) if exponent else self.full(None, 1.0, x)
        if exponent < 1:
            return self._by_products(self.sqrt(x), 2 * exponent)
        return x if exponent == 1 else x * self._by_products(x, exponent - 1)

    def _tanh(self, x: Array) -> Array:
        """Lambert's continued fraction near 0, where the form with exp would cancel."""
        is_small, square, rest = abs(x) < 0.55, x * x, self.exp(-2.0 * abs(x))
        over = x * (2027025.0 + square * (270270.0 + square * (6930.0 + square * 36.0)))
        under = 2027025.0 + square * (945945.0 + square * (51975.0 + square * (630.0 + square)))
        over = self.where(is_small, over, self.sign(x) * (1.0 - rest))
        return over / self.where(is_small, under, 1.0 + rest)


def computed(xp: Ops, node: Node, operands: Sequence[Array]) -> Array:
    """The value of a node that is neither a leaf nor a call."""
    op, x = node.op, operands[0]
    if op in REDUCTIONS:
        return getattr(xp, op)(x, node.detail if node.shape else None)
    if op == "broadcast":
        return xp.broadcast(x, node.shape)
    if op in VIEWS:
        x = xp.broadcast(x, ()) if known(x) else x
        return getattr(xp, op)(x, node.shape if op == "reshape" else node.detail)
    if all(map(known, operands)):  # Python would raise where a kernel gets an infinity or a NaN.
        with np.errstate(all="ignore"):
            return float(computed(NUMPY, node, [*map(np.float64, operands)]))
    result = (OPERATORS.get(op) or getattr(xp, op.replace("logical_and", "both")))(*operands)
    return xp.as_number(result) if op in _MASKS else result


def needed(nodes: Sequence[Node], outputs: Iterable[int], given: Container[int] = ()) -> list[int]:
    """The nodes that `outputs` depend on, operands first. The search stops at the `given` ones."""
    found, waiting = set[int](), list(outputs)
    while waiting:
        if (number := waiting.pop()) not in found:
            found.add(number)
            if number not in given:
                waiting += nodes[number].operands
    return sorted(found)


def _product_shape(a: Shape, b: Shape) -> Shape:
    if not (a and b) or a[-1] != b[-min(len(b), 2)]:
        raise ValueError(f"cannot multiply matrices of shapes {a} and {b}")
    return (*np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
