"""The kernels that pass over the elements, written from the same programs as the CPU's.

One instance handles one chunk of one member's share of a tensor, and writes only its own elements
and its own partial sums. Whoever needs a total adds those up in order, so no atomic is involved.

Aligned whole blocks have a loop apart from the masked rest, since only there does Triton move 16
bytes at a time. Multiply-adds are not fused and bfloat16 is rounded with integers, so that the
interpreter, a GPU and the CPU round alike.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from optiframe.compiler.graph import ARRAY, CONSTANT, SCALAR, SUM, needed
from optiframe.compiler.program import Program
from optiframe.plan.plan import SAMPLE_SIZE
from optiframe.state import replacement
from optiframe.step.recorded import CLEAR, FIRST, MODE, SKIP, VALUES, record_look
from optiframe_torch.step.gpu.writer import ARITHMETIC, Writer

BLOCK = 1024
"""Elements that an instance handles at a time."""
ARGUMENTS = {
    "chunks": "*i64",
    "pointers": "*i64",
    "constants": "*fp64",
    "scalars": "*fp64",
    "partial": "*fp64",
    "active": "*fp64",
}
"""`scalars` is (tensors, width, members), and `partial` (1 + sums, members, chunks)."""
CHUNK = ("row", "kind", "size", "start", "stop", "first_chunk", "chunk_count", "first_constant")
"""The words of a chunk. `size` is a member's share of the tensor, and `start` is in blocks."""
IS_PRESENT, HAS_GRADIENT, INCOMING, ARRAYS = range(4)
"""A tensor's row of pointers: whether it has anything to update with; whether this call brought a
gradient; that gradient, if it is still to be added to the sum; and the program's arrays.
Where the kernels take samples, it ends with the sample's address and its elements' offsets."""
SAMPLE_WORDS = 1 + SAMPLE_SIZE
_GRADIENT, _INCOMING = 1, INCOMING - ARRAYS


class Kind(NamedTuple):
    """All that the code for a tensor depends on."""

    program: Program
    start: Program | None
    """The program that fills the slots that copy the weights, at a first update."""
    dtypes: tuple[str, ...]
    """The dtypes of the arrays in memory."""
    scalars: int
    has_norm: bool
    """Whether the gradient's norm is one more scalar."""
    accumulates: bool
    restart: Program | None = None
    """The program that starts the slots again, if the tensor's last scalar says it was replaced."""
    samples: bool = False
    """Whether the kernels take the sample themselves, and set that last scalar."""


class Sources(NamedTuple):
    squares: str
    sums: str | None
    update: str
    look: str | None
    """A kernel that only compares the samples, for a step that does not run `squares`."""


def widths(kinds: Sequence[Kind]) -> tuple[int, int]:
    """The width of a row of pointers, and that of a row of scalars."""
    pointers = ARRAYS + max(len(x.dtypes) for x in kinds)
    if any(kind.samples for kind in kinds):
        pointers += SAMPLE_WORDS
    scalars = VALUES + max(x.scalars for x in kinds)
    return pointers, scalars + any(kind.restart for kind in kinds)


@functools.cache
def sources(kinds: tuple[Kind, ...], needs_squares: bool) -> Sources:
    def kernel(part: str) -> str:
        writer = _ChunkWriter(kinds)
        if part == "squares":
            with writer.block(f"if tl.load(addresses + {IS_PRESENT}) == 0"):
                writer.line("tl.store(mine, 0.0)")
        for number, kind in enumerate(kinds):
            if {"sums": kind.program.sums, "look": kind.samples}.get(part, True):
                condition = f"(kind == {number}) & (tl.load(addresses + {IS_PRESENT}) != 0)"
                with writer.block(f"if {condition}"):
                    getattr(writer.of(kind), part)()
        return writer.source()

    has_sums = any(kind.program.sums for kind in kinds)
    looks = any(kind.samples for kind in kinds) and not needs_squares
    sums, look = kernel("sums") if has_sums else None, kernel("look") if looks else None
    return Sources(kernel("squares"), sums, kernel("update"), look)


class _ChunkWriter(Writer):
    def __init__(self, kinds: Sequence[Kind]) -> None:
        super().__init__(list(ARGUMENTS))
        pointers, scalars = widths(kinds)
        self._sample_column, self._replaced_column = pointers - SAMPLE_WORDS, scalars - 1
        for axis, name in enumerate(("chunk", "member")):
            self.line(f"{name} = tl.program_id({axis}).to(tl.int64)")
            self.line(f"{name}_total = tl.num_programs({axis}).to(tl.int64)")
        for position, word in enumerate(CHUNK):
            self.line(f"{word} = tl.load(chunks + chunk * {len(CHUNK)} + {position})")
        self.line(f"addresses = pointers + row * {pointers}")
        self.line(f"numbers = scalars + row * {scalars} * member_total + member")
        self.line("mine = partial + member * chunk_total + chunk")

    def of(self, kind: Kind) -> "_ChunkWriter":
        self._kind, self._work = kind, "float64" if kind.dtypes[0] == "float64" else "float32"
        return self

    def squares(self) -> None:
        """Write the gradient's sum of squares. When accumulating, first add the new gradient."""
        if self._kind.accumulates:
            adds = f"(tl.load(addresses + {INCOMING}) != 0) & (tl.load(active + member) != 0.0)"
            with self.block(f"if {adds}"):
                for _ in self._loops([_GRADIENT, _INCOMING]):
                    self._store(_GRADIENT, f"{self._load(_GRADIENT)} + {self._load(_INCOMING)}")
            self.line("tl.debug_barrier()")
        squares = Program(((ARRAY, _GRADIENT), ("mul", 0, 0)), (), (1,))
        self._add_up(squares, 0)
        if self._kind.samples:
            self.look()

    def look(self) -> None:
        """A tensor's first chunk finds out whether it was replaced, before any chunk changes it."""
        recording = record_look()
        with self.block("if chunk == first_chunk"):
            sample, offsets = self._sample()
            saved = self.let(f"tl.load({sample} + {replacement.PRECISION})")
            least = replacement.precision(self._kind.dtypes[0])
            lanes = f"{sample} + tl.arange(0, {SAMPLE_SIZE})"
            arrays = [self._sampled(offsets, None)]
            arrays += [self.let(f"tl.load({lanes} + {x.start})") for x in replacement.PARTS]
            constants = (f"tl.full([], float('{x}'), tl.{self._work})" for x in recording.constants)
            leaves = {
                ARRAY: arrays,
                SCALAR: [self.let(f"tl.maximum({saved}, {least}).to(tl.{self._work})")],
                CONSTANT: [*map(self.let, constants)],
            }
            is_far = self.number(self._evaluated(recording.program, leaves), "float64")
            cell = f"numbers + {self._replaced_column} * member_total"
            self.line(f"tl.store({cell}, tl.where({saved} > 0.0, {is_far}, 0.0))")

    def _evaluated(self, program: Program, leaves: dict[str, list[str]]) -> str:
        """What a program stores, for arrays that are short enough to be summed in one piece."""
        values: list[str] = []
        for name, *operands in program.nodes:
            if name == SUM:
                values.append(self.let(f"tl.sum({values[program.sums[operands[0]]]}, 0)"))
            elif name in leaves:
                values.append(leaves[name][operands[0]])
            else:
                values.append(self.operation(name, [values[n] for n in operands], self._work))
        (((_, result),),) = program.stores
        return values[result]

    def _sample(self) -> tuple[str, str]:
        """Where this member's sample is, and the offsets of its elements in the member's share."""
        words = f"addresses + {self._sample_column}"
        start = f"tl.load({words}).to(tl.pointer_type(tl.{self._work}))"
        sample = self.let(f"{start} + member * {replacement.PRECISION + 1}")
        return sample, self.let(f"tl.load({words} + 1 + tl.arange(0, {SAMPLE_SIZE}))")

    def _sampled(self, offsets: str, mask: str | None) -> str:
        start = f"tl.load(addresses + {ARRAYS}).to(tl.pointer_type(tl.{self._memory(0)}))"
        self._places, self._mask = {0: self.let(f"{start} + member * size + {offsets}")}, mask
        return self._load(0)

    @contextlib.contextmanager
    def _sampling(self) -> Iterator[None]:
        """Each chunk notes its own share of the sampled elements, before and after it writes."""
        sample, offsets = self._sample()
        mask = self.let(f"({offsets} >= start * {BLOCK}) & ({offsets} < stop)")

        def cells(part: slice) -> str:
            return f"{sample} + {part.start} + tl.arange(0, {SAMPLE_SIZE})"

        def note(part: slice, value: str) -> None:
            self.line(f"tl.store({cells(part)}, {value}, mask={mask})")

        note(replacement.EARLIER, self.let(f"tl.load({cells(replacement.LEFT)}, mask={mask})"))
        note(replacement.BEFORE, self._sampled(offsets, mask))
        self.line("tl.debug_barrier()")
        yield
        self.line("tl.debug_barrier()")
        note(replacement.LEFT, self._sampled(offsets, mask))
        with self.block("if chunk == first_chunk"):
            value = f"tl.full([], {replacement.precision(self._kind.dtypes[0])}, tl.{self._work})"
            self.line(f"tl.store({sample} + {replacement.PRECISION}, {value})")

    def sums(self) -> None:
        with self._unless_skipped():
            self._start()
            self._add_up(self._kind.program, 1)

    def update(self) -> None:
        with self._unless_skipped() as mode:
            if not self._kind.program.sums:
                self._start()
            with self._sampling() if self._kind.samples else contextlib.nullcontext():
                self._write(self._kind.program, mode)
        if self._kind.accumulates:
            self.line("tl.debug_barrier()")
            with self.block(f"if {self._scalar(CLEAR)} != 0.0"):
                for _ in self._loops([_GRADIENT]):
                    self._store(_GRADIENT, f"tl.zeros([{BLOCK}], tl.{self._work})")

    @contextlib.contextmanager
    def _unless_skipped(self) -> Iterator[str]:
        mode = self.let(f"{self._scalar(MODE)}.to(tl.int32)")
        with self.block(f"if {mode} != {SKIP}"):
            yield mode

    def _start(self) -> None:
        kind = self._kind
        for program, column in ((kind.restart, self._replaced_column), (kind.start, FIRST)):
            if program is not None:
                with self.block(f"if {self._scalar(column)} != 0.0"):
                    self._write(program, "")
                    self.line("tl.debug_barrier()")

    def _add_up(self, program: Program, first_row: int) -> None:
        order = needed(program.nodes, program.sums)
        uniform = self._uniform(program, order)
        totals = [self.let(f"tl.zeros([{BLOCK}], tl.{self._work})") for _ in program.sums]
        for is_whole in self._loops(_columns(program, order)):
            values = self._compute(program, order, uniform, uniform)
            for total, number in zip(totals, program.sums, strict=True):
                term = self.number(values[number], self._work)
                self.line(
                    f"{total} += {term if is_whole else f'tl.where({self._mask}, {term}, 0.0)'}"
                )
        for row, total in enumerate(totals, first_row):
            place = f"mine + {row} * member_total * chunk_total"
            self.line(f"tl.store({place}, tl.sum({total}.to(tl.float64), 0))")

    def _write(self, program: Program, mode: str) -> None:
        """Write the loop that stores results. What all modes need is computed once, up front."""
        orders = [needed(program.nodes, [n for _, n in pairs]) for pairs in program.stores]
        every = sorted(set().union(*orders))
        uniform = self._uniform(program, every)
        written = [column for pairs in program.stores for column, _ in pairs]
        for _ in self._loops([*_columns(program, every), *written]):
            shared = sorted(set(every).intersection(*orders))
            common = self._compute(program, shared, uniform, uniform)
            for number, (pairs, order) in enumerate(zip(program.stores, orders, strict=True)):
                is_alone = len(orders) == 1
                with contextlib.nullcontext() if is_alone else self.block(f"if {mode} == {number}"):
                    values = self._compute(program, order, common, uniform)
                    if _may_overtake_a_load(program, order, pairs):
                        self.line("tl.debug_barrier()")
                    for column, node in pairs:
                        self._store(column, self.number(values[node], self._work))

    def _uniform(self, program: Program, order: Sequence[int]) -> dict[int, str]:
        """The nodes that all elements share, in float64 so that 1 - beta keeps its digits."""
        wide: dict[int, str] = {}
        for number in order:
            name, *operands = program.nodes[number]
            if name in (CONSTANT, SCALAR, SUM):
                wide[number] = self.let(self._input(program, name, *operands))
            elif name in ARITHMETIC and all(n in wide for n in operands):
                wide[number] = self.operation(name, [wide[n] for n in operands], "float64")
        return {number: self.let(f"{x}.to(tl.{self._work})") for number, x in wide.items()}

    def _input(self, program: Program, table: str, column: int) -> str:
        if table == CONSTANT:  # Those of the start and the restart follow the program's.
            every = filter(None, (self._kind.program, self._kind.start, self._kind.restart))
            before = sum(
                map(_constant_count, itertools.takewhile(lambda x: x is not program, every))
            )
            return f"tl.load(constants + first_constant + {before + column})"
        if table == SUM:
            return self._total(1 + column)
        is_norm = self._kind.has_norm and column == self._kind.scalars
        return f"tl.sqrt({self._total(0)})" if is_norm else self._scalar(VALUES + column)

    def _scalar(self, column: int) -> str:
        return f"tl.load(numbers + {column} * member_total)"

    def _total(self, row: int) -> str:
        cells = f"partial + ({row} * member_total + member) * chunk_total + first_chunk"
        return f"total({cells}, chunk_count, 256)"

    def _compute(
        self, program: Program, order: Sequence[int], given: dict[int, str], uniform: dict[int, str]
    ) -> dict[int, str]:
        values = dict(given)
        for number in (n for n in order if n not in given):
            name, *operands = program.nodes[number]
            if name == ARRAY:
                values[number] = self._load(operands[0])
            elif name == "power" and operands[1] in uniform:
                values[number] = self._power(*(values[n] for n in operands))
            else:
                values[number] = self.operation(name, [values[n] for n in operands], self._work)
        return values

    def _power(self, x: str, y: str) -> str:
        """x to the power y. The usual exponent, 0.5, costs only a square root."""
        result = self.operation("sqrt", [x], self._work)
        with self.block(f"if {y} != 0.5"):
            self.line(f"{result} = {self.operation('power', [x, y], self._work)}")
        return result

    def _loops(self, columns: Iterable[int]) -> Iterator[bool]:
        """Opens a loop over whole, aligned blocks, and then one over the rest, under a mask.

        Only in the first does the compiler know enough to move 16 bytes at a time.
        """
        starts = {
            column: self.let(
                f"tl.load(addresses + {ARRAYS + column}) + "
                f"member * size * {np.dtype(self._memory(column)).itemsize}"
            )
            for column in sorted(set(columns))
        }
        is_aligned = f"({' | '.join(starts.values()) or 'start * 0'}) % 16 == 0"
        whole, block = self.let(f"tl.where({is_aligned}, stop // {BLOCK}, 0)"), self.let("start")
        for is_whole, condition in (
            (True, f"{block} < {whole}"),
            (False, f"{block} * {BLOCK} < stop"),
        ):
            with self.block(f"while {condition}"):
                at = self.let(f"{block} * {BLOCK} + tl.arange(0, {BLOCK})")
                self._mask = None if is_whole else self.let(f"{at} < stop")
                self._places = {}
                for column, start in starts.items():
                    base = f"{start}.to(tl.pointer_type(tl.{self._memory(column)}))"
                    base = f"tl.multiple_of({base}, 16)" if is_whole else base
                    self._places[column] = self.let(f"{base} + {at}")
                yield is_whole
                self.line(f"{block} += 1")

    def _dtype(self, column: int) -> str:
        return self._kind.dtypes[0 if column == _INCOMING else column]

    def _memory(self, column: int) -> str:
        return self._dtype(column).replace("bfloat16", "int16")

    def _load(self, column: int) -> str:
        value = f"tl.load({self._places[column]}, mask={self._mask})"
        if self._dtype(column) == "bfloat16":
            return self.let(f"({value}.to(tl.int32) << 16).to(tl.float32, bitcast=True)")
        return self.let(f"{value}.to(tl.{self._work})")

    def _store(self, column: int, value: str) -> None:
        if self._dtype(column) == "bfloat16":
            value = f"bfloat16_bits({value}) >> 16"
        value = f"({value}).to(tl.{self._memory(column)})"
        self.line(f"tl.store({self._places[column]}, {value}, mask={self._mask})")


def _columns(program: Program, order: Sequence[int]) -> list[int]:
    return [program.nodes[n][1] for n in order if program.nodes[n][0] == ARRAY]


def _may_overtake_a_load(
    program: Program, loaded: Sequence[int], stores: Sequence[tuple[int, int]]
) -> bool:
    """Whether a store needs a barrier, as Triton may load in one warp and store in another.

    The second warp waits for the first only if the stored value comes from that load.
    """
    read = _columns(program, loaded)
    return any(
        column in read and column not in _columns(program, needed(program.nodes, [node]))
        for column, node in stores
    )


def _constant_count(program: Program) -> int:
    return sum(node[0] == CONSTANT for node in program.nodes)
