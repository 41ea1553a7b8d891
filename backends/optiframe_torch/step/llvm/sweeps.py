"""Splits a case into the loops that a processor makes along one row.

Most cases need one. A case with 8-bit slots needs each block's maximum before it can encode the
block, so its first sweep puts the new slots on the stack, and its second encodes them from there.
"""

from typing import NamedTuple

from optiframe.compiler.graph import LEAVES
from optiframe.compiler.program import COMBINED, PER_ELEMENT, ROW_MAX, SAME, Case, Program
from optiframe_torch.step.llvm.vectors import LARGEST_SIZE


class Sweep(NamedTuple):
    order: tuple[int, ...]
    """The nodes to compute, operands first."""
    stores: tuple[tuple[int, int], ...]
    reduces: tuple[tuple[str, int], ...] = ()
    """Pairs of an operation and a node that it reduces along the row."""
    spills: tuple[int, ...] = ()
    """The nodes to put on the stack."""
    reloads: tuple[int, ...] = ()
    """The nodes to take from there."""


def single(program: Program, case: Case) -> Sweep:
    order = tuple(program.needed(node for _, node in case.stores))
    if program.keeps_inner:
        return Sweep(order, case.stores)
    pairs = zip(program.reductions, case.stores, strict=True)
    return Sweep(order, (), tuple(_reduced(program, op, node) for op, (_, node) in pairs))


def around_maxima(program: Program, case: Case) -> tuple[Sweep, list[int], Sweep]:
    """The first sweep, the `ROW_MAX` nodes that it finds, and the second sweep."""
    nodes, late, paces = program.nodes, program.after_maxima(), program.paces()
    order = program.needed(node for _, node in case.stores)
    maxima = [n for n in order if nodes[n][0] == ROW_MAX]
    after = tuple(n for n in order if n in late and n not in maxima)
    read = {x for n in after if nodes[n][0] not in LEAVES for x in nodes[n][1:]} - late
    crossing = tuple(x for x in sorted(read) if paces[x] == PER_ELEMENT)
    stores = [(column, n) for column, n in case.stores if program.operands[column].walk != SAME]
    first = Sweep(
        tuple(n for n in order if n not in late),
        tuple(pair for pair in stores if pair[1] not in late),
        tuple(_reduced(program, "max", nodes[n][1]) for n in maxima),
        spills=crossing,
    )
    return first, maxima, Sweep(after, tuple(x for x in stores if x[1] in late), reloads=crossing)


def _reduced(program: Program, reduction: str, node: int) -> tuple[str, int]:
    is_size = (reduction, program.nodes[node][0]) == ("max", "abs")
    return LARGEST_SIZE if is_size else COMBINED[reduction][0], node
