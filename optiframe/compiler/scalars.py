"""Records arithmetic on single numbers. Counts and flags are float64 too, which is exact."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from optiframe.base.ops import Array, Ops, known
from optiframe.compiler.graph import CONSTANT, LEAVES, SCALAR, Graph, Node, NotElementwise, Symbol


class Routine(NamedTuple):
    """A computation without its inputs' values. The leaf (SCALAR, n) is its n-th input."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]


class _Number(Symbol):
    shape = ()

    def __floordiv__(self, other: Array) -> Array:
        return self.graph.floor(self / other)

    def __mod__(self, other: Array) -> Array:
        return self - self // other * other

    def __and__(self, other: Array) -> Array:
        return self.graph.both(self, other)

    def __or__(self, other: Array) -> Array:
        return self.graph.maximum(self, other)

    def __rpow__(self, other: Array) -> Array:
        return self.graph.power(other, self)

    __rand__, __ror__ = __and__, __or__


class ScalarGraph(Graph):
    """A graph of single numbers. It raises `NotElementwise` for what needs an array or Python."""

    def symbol(self, *node: Any) -> Symbol:
        return _Number(self, self.nodes.setdefault(node, len(self.nodes)))

    def input(self, key: Hashable) -> Symbol:
        return self.symbol(SCALAR, key)

    def apply(self, name: str, *args: Array) -> Symbol:
        if name == "isfinite":
            return super().apply("lt", abs(args[0]), math.inf)
        if name in ("expm1", "log1p"):
            return self.symbol(name, args[0].number)
        return super().apply(name, *args)

    def real(self, x: Array) -> Array:
        return float(x) if known(x) else x

    def count(self, flag: Array) -> Array:
        return int(flag) if known(flag) else flag

    def cond(self, condition: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return Ops.cond(self, condition, then, otherwise)

    def call(self, function: Callable[[Any], Any], index: Array) -> Array:
        raise NotElementwise

    def routines(self, every: Sequence[Sequence[Array]]) -> list[tuple[Routine, list[Any]]]:
        """For each list of outputs, the routine that computes it, and its inputs: keys and floats.

        Lists that differ only in their inputs get equal routines.
        """
        numbers = [[self.lift(x).number for x in outputs] for outputs in every]
        nodes = list(self.nodes)
        return [self._routine(nodes, outputs) for outputs in numbers]

    def _routine(self, nodes: list[Node], outputs: list[int]) -> tuple[Routine, list[Any]]:
        kept: list[Node] = []
        inputs: list[Any] = []
        renamed: dict[int, int] = {}
        stack = outputs[::-1]
        while stack:
            name, *operands = nodes[stack[-1]]
            if name not in LEAVES and (waiting := [n for n in operands if n not in renamed]):
                stack += waiting
            elif (number := stack.pop()) not in renamed:
                renamed[number] = len(kept)
                if name in LEAVES:
                    kept.append((SCALAR, len(inputs)))
                    inputs.append(self.constants[operands[0]] if name == CONSTANT else operands[0])
                else:
                    kept.append((name, *(renamed[n] for n in operands)))
        return Routine(tuple(kept), tuple(renamed[n] for n in outputs)), inputs
