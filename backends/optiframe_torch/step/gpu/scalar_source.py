"""The kernel that does a step's scalar work: the norm, the decision to skip, schedules and counts.

One instance serves one member. It runs each routine with a parameter in each lane, and finds every
number through a table of addresses, so parameters with other settings share the code.
"""

import functools
from typing import NamedTuple

from optiframe.compiler.graph import SCALAR
from optiframe.compiler.scalars import Routine
from optiframe_torch.step.gpu.element_source import HAS_GRADIENT
from optiframe_torch.step.gpu.writer import Writer

LANES = 128
ARGUMENTS = {"table": "*i64", "pointers": "*i64", "partial": "*fp64", "active": "*fp64"}
"""`table` holds the number of chunks, and for each task its number of lanes and where its part
begins. That has a row for each input and output, with an address for each lane."""


class Task(NamedTuple):
    routine: Routine
    inputs: tuple[str, ...]
    """How each input is read: "float64" or "int64" for a cell of each member, "constant" for one
    cell, "square_sum", "active", or "has_gradient", whose address is an offset into `pointers`."""
    outputs: tuple[str, ...]


@functools.cache
def source(tasks: tuple[Task, ...]) -> str:
    writer = Writer(list(ARGUMENTS))
    writer.line("member = tl.program_id(0).to(tl.int64)")
    if any("square_sum" in task.inputs for task in tasks):
        writer.line("chunks = tl.load(table)")
        writer.line("square_sum = total(partial + member * chunks, chunks, 2048)")
    for number, task in enumerate(tasks):
        lanes, part = (writer.let(f"tl.load(table + {2 * number + at})") for at in (1, 2))
        done = writer.let(f"{lanes} * 0")
        with writer.block(f"while {done} < {lanes}"):
            lane = writer.let(f"{done} + tl.arange(0, {LANES})")
            # Spare lanes repeat the last one, so only the stores need a mask.
            cells = writer.let(f"table + {part} + tl.minimum({lane}, {lanes} - 1)")
            _write_task(writer, task, f"{cells} + {lanes} * ", f"{lane} < {lanes}")
            writer.line(f"{done} += {LANES}")
    return writer.source()


def _write_task(writer: Writer, task: Task, rows: str, mask: str) -> None:
    def cell(row: int, dtype: str) -> str:
        return f"tl.load({rows}{row}).to(tl.pointer_type(tl.{dtype}))"

    def load(row: int, how: str) -> str:
        if how == "square_sum":
            return "square_sum"
        if how == "active":
            return "tl.load(active + member)"
        if how == "has_gradient":
            return f"tl.load(pointers + tl.load({rows}{row}) + {HAS_GRADIENT}).to(tl.float64)"
        if how == "constant":
            return f"tl.load({cell(row, 'float64')})"
        return f"tl.load({cell(row, how)} + member).to(tl.float64)"

    values: list[str] = []
    for name, *operands in task.routine.nodes:
        if name == SCALAR:
            values.append(writer.let(load(operands[0], task.inputs[operands[0]])))
        else:
            values.append(writer.operation(name, [values[n] for n in operands], "float64"))
    # No thread may overwrite a count that another has yet to read.
    writer.line("tl.debug_barrier()")
    pairs = zip(task.routine.outputs, task.outputs, strict=True)
    for row, (number, dtype) in enumerate(pairs, len(task.inputs)):
        value = f"{values[number]}.to(tl.{dtype})"
        writer.line(f"tl.store({cell(row, dtype)} + member, {value}, mask={mask})")
