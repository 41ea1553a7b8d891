"""A graph for examining a user's code: it tells a branch on a symbol from other failures."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from optiframe.base.ops import Array, known
from optiframe.compiler.graph import ARRAY, VIEWS, Graph, Node, Symbol


class NeedsValue(TypeError):
    """Python has asked for a symbol's value. The message says how, and what to write instead."""


class _Watched(Symbol):
    graph: "Probe"

    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        raise NeedsValue(
            "branches on an array or on a scalar of k, as if, and, or, min and max do. Use "
            "xp.where, xp.both, xp.minimum or xp.maximum"
        )

    def __float__(self) -> NoReturn:
        raise NeedsValue(
            "takes an array or a scalar of k as a Python number, as float(), int() and math do. "
            "Keep it as it is, and use xp's functions, such as xp.sqrt"
        )

    __int__ = __float__

    def item(self) -> NoReturn:
        self.__float__()


def _in_place(function: Callable[[Any, Any], Any]) -> Callable[[_Watched, Array], Array]:
    def method(self: _Watched, other: Array) -> Array:
        self.graph.works_in_place |= self.node.op in (ARRAY, *VIEWS)
        return function(self, other)

    return method


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(_Watched, f"__i{_name}__", _in_place(getattr(operator, _name)))


class Probe(Graph):
    """Equal computations give the same symbol here, so symbols can be part of a key."""

    def __init__(self) -> None:
        super().__init__()
        self.works_in_place = False
        """Whether an operator such as `+=` was applied to an input, which NumPy would overwrite."""
        self.totals: set[str] = set()
        """Holds "total" once that was called."""
        self._symbols: dict[int, Symbol] = {}
        self._lifted: dict[float, Symbol] = {}

    def _wrapped(self, number: int) -> Symbol:
        if number not in self._symbols:
            self._symbols[number] = _Watched(self, number)
        return self._symbols[number]

    def lift(self, x: Array) -> Symbol:
        if not known(x):
            return super().lift(x)
        if x not in self._lifted:
            self._lifted[x] = super().lift(x)
        return self._lifted[x]

    def total(self, x: Array) -> Array:
        self.totals.add("total")
        return self.symbol(Node("total", (self.lift(x).number,)))
