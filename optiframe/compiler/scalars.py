"""Records arithmetic on single numbers. Counts and flags are float64 too, which is exact."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from optiframe.base.ops import Array, Ops, known
from optiframe.compiler.graph import CONSTANT, LEAVES, SCALAR, KernelGraph, Symbol, Unrecordable


class Routine(NamedTuple):
    """A computation without its inputs' values."""

    nodes: tuple[tuple[Any, ...], ...]
    """Each is an operation and its operands' numbers, or (SCALAR, n) for the n-th input."""
    outputs: tuple[int, ...]


class _Number(Symbol):
    def __floordiv__(self, other: Array) -> Array:
        return self.graph.floor(self / other)

    def __mod__(self, other: Array) -> Array:
        return self - self // other * other


class ScalarGraph(KernelGraph):
    """A graph of single numbers. It raises `Unrecordable` for what needs an array or Python."""

    def _wrapped(self, number: int) -> Symbol:
        return _Number(self, number)

    def _unrecordable(self, *args: Any, **kwargs: Any) -> Any:
        raise Unrecordable("an array or a Python function among the scalars")

    opaque = constant = call = full = reshape = _unrecordable

    def real(self, x: Array) -> Array:
        return float(x) if known(x) else x

    def count(self, flag: Array) -> Array:
        return int(flag) if known(flag) else flag

    def branch(self, flag: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return Ops.branch(self, flag, then, otherwise)

    def routines(self, every: Sequence[Sequence[Array]]) -> list[tuple[Routine, list[Any]]]:
        """For each list of outputs, the routine that computes it, and its inputs: keys and floats.

        Lists that differ only in their inputs get equal routines.
        """
        return [self._routine([self.lift(x).number for x in outputs]) for outputs in every]

    def _routine(self, outputs: list[int]) -> tuple[Routine, list[Any]]:
        kept: list[tuple[Any, ...]] = []
        inputs: list[Any] = []
        renamed: dict[int, int] = {}
        stack = outputs[::-1]
        while stack:
            name, operands, _, detail, _ = self.nodes[stack[-1]]
            if waiting := [n for n in operands if n not in renamed]:
                stack += waiting
            elif (number := stack.pop()) not in renamed:
                renamed[number] = len(kept)
                if name in LEAVES:
                    kept.append((SCALAR, len(inputs)))
                    inputs.append(self.constants[detail] if name == CONSTANT else detail)
                else:
                    kept.append((name, *(renamed[n] for n in operands)))
        return Routine(tuple(kept), tuple(renamed[n] for n in outputs)), inputs
