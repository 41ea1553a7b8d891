"""The kernel that does a step's scalar work: the norm, the decision to skip, schedules and counts.

One instance serves one member. It runs each routine with a parameter in each lane, and finds every
number through a table of addresses, so parameters with other settings share the code.
"""

import functools
from typing import NamedTuple

from optiframe.compiler.graph import SCALAR
from optiframe.compiler.scalars import Routine
from optiframe_torch.step.triton.writer import Writer

LANES = 128
ARGUMENTS = ("table", "pointers", "active", "commits")
"""`table` begins with each total's cells: their address, number and stride. Then each task has its
number of lanes and where its part begins. That has a row for each input and output, with an address
for each lane. Unless `commits` is set, only the parameters' scalars are written, for a dry run."""


class Task(NamedTuple):
    routine: Routine
    inputs: tuple[str | int, ...]
    """How each input is read: "float64" or "int64" for a cell of each member, "constant" for one
    cell, a total's number, "active", or "has_gradient", whose address is a place in `pointers`."""
    outputs: tuple[str, ...]
    """How each output is written: "float64", "int64", or "scalar", which is float64 too."""


@functools.cache
def source(tasks: tuple[Task, ...], totals: int) -> str:
    writer = Writer(ARGUMENTS)
    writer.line("member = tl.program_id(0).to(tl.int64)")
    writer.line("is_final = tl.load(commits).to(tl.int32) != 0")
    for number in range(totals):
        cells, count, stride = (f"tl.load(table + {3 * number + at})" for at in range(3))
        cells = f"{cells}.to(tl.pointer_type(tl.float64)) + member"
        writer.line(f"total{number} = total({cells}, {count}, {stride}, 2048)")
    for number, task in enumerate(tasks):
        head = 3 * totals + 2 * number
        lanes, part = (writer.let(f"tl.load(table + {head + at})") for at in (0, 1))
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

    def load(row: int, how: str | int) -> str:
        if isinstance(how, int):
            return f"total{how}"
        if how == "active":
            return "tl.load(active + member)"
        if how == "has_gradient":
            return f"tl.load(pointers + tl.load({rows}{row})).to(tl.float64)"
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
    for row, (number, how) in enumerate(pairs, len(task.inputs)):
        dtype, own = ("float64", mask) if how == "scalar" else (how, f"({mask}) & is_final")
        value = f"{values[number]}.to(tl.{dtype})"
        writer.line(f"tl.store({cell(row, dtype)} + member, {value}, mask={own})")
