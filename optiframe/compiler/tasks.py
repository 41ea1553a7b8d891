"""The tables from which a kernel learns its work. They are the same for every code generator.

A *task* is one pass on one parameter, and a *chunk* is a box of a task's loops. A chunk writes only
its own elements and its own partial sums, so results do not depend on the chunks' order.
"""

import itertools
import math
import struct
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from optiframe.compiler.graph import ARRAY
from optiframe.compiler.program import DENSE, GATHERED, SAME, STRIDED, Case, Operand, Pass, Program

CHUNK = (
    "kind",
    "task",
    "split",
    "kept",
    "kept_end",
    "reduced",
    "reduced_end",
    "inner",
    "inner_end",
)
"""The words of a chunk. `split` tells apart the chunks that reduce to the same elements."""
PRESENT, SCALARS, SIZES = range(3)
"""A task's first words: the pointer that says whether it runs, where its scalars begin, and its
outer sizes. Then come its operands' words, and its constants as float64."""
POINTER, OFFSET, MEMBER, SPLIT, STRIDES = range(5)
"""An operand's words. The offset is in bytes, and the strides are in elements."""
GATHERED_ELEMENTS = 16
"""A gathered operand has this many offsets in the place of its inner stride."""
LONG_ROW = 8192
"""An inner loop of this length deserves code that takes longer to compile and to start."""
_STRIDED_COLUMNS = 1024
"""Strided rows lie between each other in memory, so a chunk takes short pieces of many."""
_LEAST_ROWS = 64
"""A chunk that keeps the inner dimension reduces this many rows, so that partial sums stay few."""


class Address(NamedTuple):
    """Where an operand is: at a pointer of the table, or in one of the launch's arguments."""

    pointer: int
    offset: int = 0
    member: int = 0
    split: int = 0
    argument: int | None = None
    gathered: Sequence[int] = ()


class Tile(NamedTuple):
    """What a target would like of a chunk."""

    elements: int
    rows: int
    """The rows that it handles at once."""
    columns: int
    """The most columns of a chunk that reduces across rows."""


def starts(program: Program) -> list[int]:
    """Where each operand's words begin in a task, and then where the constants do."""
    outer = program.kept + program.reduced
    inner = (GATHERED_ELEMENTS if x.walk == GATHERED else 1 for x in program.operands)
    lengths = (STRIDES + outer + length for length in inner)
    return list(itertools.accumulate(lengths, initial=SIZES + outer))


def words(each: Pass, present: int, scalars: int, places: Sequence[Address]) -> list[int]:
    found = [present, scalars, *each.sizes[:-1]]
    for place, strides in zip(places, each.strides, strict=True):
        found += (place.pointer, place.offset, place.member, place.split, *strides[:-1])
        found += place.gathered or strides[-1:]
    count = len(each.constants)
    return [*found, *struct.unpack(f"{count}q", struct.pack(f"{count}d", *each.constants))]


def cut(each: Pass, tile: Tile, may_split: bool = True) -> tuple[list[tuple[int, ...]], int]:
    """A task's chunks from `split` on, and the number of splits."""
    program, (*outer, inner) = each.program, each.sizes
    kept, reduced = math.prod(outer[: program.kept]), math.prod(outer[program.kept :])
    is_across = bool(program.reductions) and program.keeps_inner
    columns = max(min(inner, tile.columns if is_across else tile.elements), 1)
    if any(x.walk == STRIDED for x in program.operands):
        columns = min(columns, max(tile.elements // (kept * reduced), _STRIDED_COLUMNS))
    rows = max(tile.elements // columns, tile.rows, _LEAST_ROWS if is_across else 1)
    if not may_split:
        columns, rows = columns if is_across else inner, max(rows, reduced)
    ranges = (kept, max(rows // (reduced or 1), 1)), (reduced, rows), (inner, columns)
    of_kept, of_reduced, of_inner = (
        [(at, min(at + step, size)) for at in range(0, size or 1, step)] for size, step in ranges
    )
    pieces = 1 if program.keeps_inner else len(of_inner)
    return [
        (b * pieces + c % pieces, *first, *second, *third)
        for first in of_kept
        for b, second in enumerate(of_reduced)
        for c, third in enumerate(of_inner)
    ], len(of_reduced) * pieces


def result_size(each: Pass) -> int:
    """The number of elements that a reduction leaves."""
    program = each.program
    return math.prod(each.sizes[: program.kept]) * (each.sizes[-1] if program.keeps_inner else 1)


def finishing(each: Pass, splits: int, partials: Sequence[Hashable]) -> Pass:
    """The pass that reduces the partial results of `each`, which are shaped (splits, results)."""
    program, size, count = each.program, result_size(each), len(partials)
    ((conditions, stores, _),) = program.cases
    is_across = size > 1
    results = [Operand("float64", DENSE if is_across else SAME)] * count
    return Pass(
        Program(
            "float64",
            tuple((ARRAY, column) for column in range(count)),
            (*[Operand("float64", DENSE)] * count, *results),
            (Case(conditions, tuple((count + column, column) for column in range(count))),),
            reduced=int(is_across),
            reductions=program.reductions,
            keeps_inner=is_across,
            is_total=program.is_total,
        ),
        (splits, size) if is_across else (splits,),
        (*partials, *(each.sources[column] for column, _ in stores)),
        (*[(size, 1) if is_across else (1,)] * count, *[(0, 1) if is_across else (0,)] * count),
    )
