"""Writes a level's passes as one Triton kernel. An instance runs one chunk for one member.

No atomic is involved, so a run repeats bit for bit. Multiply-adds are not fused and bfloat16 is
rounded with integers, so that the interpreter, a GPU and the CPU round alike.
"""

import functools
from collections.abc import Iterator, Sequence

from optiframe.compiler import tasks
from optiframe.compiler.graph import ARRAY, CONSTANT, SCALAR
from optiframe.compiler.program import (
    COMBINED,
    DENSE,
    GATHERED,
    PER_CHUNK,
    PER_ELEMENT,
    PER_ROW,
    ROW_MAX,
    SAME,
    Case,
    Program,
)
from optiframe_torch.step.triton.writer import Writer

TABLES = ("chunks", "tasks", "pointers", "scalars")
"""The kernel's first arguments. Those of the launch follow."""
Kind = tuple[Program, int, int]
"""A program, and the rows and columns of the block that an instance handles at a time."""


@functools.cache
def source(kinds: tuple[Kind, ...], arguments: int) -> str:
    writer = _PassWriter([*TABLES, *(f"argument{n}" for n in range(arguments))])
    writer.line("chunk = tl.program_id(0).to(tl.int64)")
    writer.line("member, members = tl.program_id(1).to(tl.int64), tl.num_programs(1)")
    for position, word in enumerate(tasks.CHUNK):
        writer.line(f"{word} = tl.load(chunks + chunk * {len(tasks.CHUNK)} + {position})")
    writer.line("words = tasks + task")
    writer.line(f"numbers = scalars + tl.load(words + {tasks.SCALARS}) + member")
    writer.line(f"is_present = tl.load(pointers + tl.load(words + {tasks.PRESENT})) != 0")
    for number, kind in enumerate(kinds):
        with writer.block(f"if kind == {number}"):
            writer.write_kind(*kind)
    return writer.source()


class _PassWriter(Writer):
    def write_kind(self, program: Program, rows: int, columns: int) -> None:
        self._program, self._rows, self._columns = program, rows, columns
        self._paces, self._starts = program.paces(), tasks.starts(program)
        for number in program.after_maxima():  # One turn of the inner loop takes whole rows.
            self._paces[number] = PER_ELEMENT
        self._memory = [x.dtype.replace("bfloat16", "int16") for x in program.operands]
        bases = [*map(self._base, range(len(program.operands)))]
        is_left = "is_present"
        for case in program.cases:
            tests = (f"({self._scalar(n)} {'!=' if x else '=='} 0.0)" for n, x in case.conditions)
            fits = self.let(" & ".join([is_left, *tests]))
            is_left = self.let(f"{is_left} & ({fits} == 0)")
            with self.block(f"if {fits}"):
                self._write_case(case, bases)
        if program.is_total:
            with self.block("else"):
                for column, _ in program.cases[0].stores:
                    self.line(f"tl.store({bases[column]}, 0.0)")

    def _word(self, column: int, at: int) -> str:
        return f"tl.load(words + {self._starts[column] + at})"

    def _scalar(self, column: int) -> str:
        return f"tl.load(numbers + {column} * members)"

    def _base(self, column: int) -> str:
        start = f"tl.load(pointers + {self._word(column, tasks.POINTER)})"
        if (argument := self._program.operands[column].argument) is not None:
            start = f"argument{argument}.to(tl.int64)"
        start = f"({start} + {self._word(column, tasks.OFFSET)})"
        member, split = (self._word(column, at) for at in (tasks.MEMBER, tasks.SPLIT))
        start = f"{start}.to(tl.pointer_type(tl.{self._memory[column]}))"
        return self.let(f"{start} + member * {member} + split * {split}")

    def _outer(
        self, word: str, first: int, count: int, bases: Sequence[str]
    ) -> Iterator[list[str]]:
        """Open the loop over some outer dimensions, and yield the operands' addresses in it.

        A block's rows lie along the reduced dimensions, or if there are none, along the kept ones.
        """
        if not count:
            yield list(bases)
            return
        is_tiled = self._rows > 1 and (word == "reduced" or not self._program.reduced)
        start, moved = self.let(word), list(bases)
        with self.block(f"while {start} < {word}_end"):
            index = start
            if is_tiled:  # Spare rows repeat the last one, so that loads need no mask for them.
                every = self.let(f"{start} + tl.arange(0, {self._rows})[:, None]")
                self._is_row = self.let(f"{every} < {word}_end")
                index = self.let(f"tl.minimum({every}, {word}_end - 1)")
            for dimension in reversed(range(first, first + count)):
                digit = index
                if dimension > first:
                    size = self.let(f"tl.load(words + {tasks.SIZES + dimension})")
                    digit, index = self.let(f"{index} % {size}"), self.let(f"{index} // {size}")
                for column, base in enumerate(moved):
                    if not (word == "reduced" and column in self._results):
                        stride = self._word(column, tasks.STRIDES + dimension)
                        moved[column] = self.let(f"{base} + {digit} * {stride}")
            yield moved
            self.line(f"{start} += {self._rows if is_tiled else 1}")

    def _write_case(self, case: Case, bases: Sequence[str]) -> None:
        program, work = self._program, self._program.work
        self._order, self._is_row = program.needed(node for _, node in case.stores), ""
        self._results = [column for column, _ in case.stores if program.reductions]
        wide = self._uniform(PER_CHUNK, "float64", {}, ())
        shared = {number: self.let(f"{x}.to(tl.{work})") for number, x in wide.items()}
        shape = [self._rows, self._columns] if self._rows > 1 else [self._columns]
        for outer in self._outer("kept", 0, program.kept, bases):
            firsts = (f"float('{COMBINED[op][1]}')" for op in program.reductions)
            running = [self.let(f"tl.full({shape}, {first}, tl.{work})") for first in firsts]
            for row in self._outer("reduced", program.kept, program.reduced, outer):
                uniform = self._uniform(PER_ROW, work, shared, row)
                numbers = {n: self.let(self.number(x, work)) for n, x in uniform.items()}
                for mask in self._inner(row, case):
                    self._elements(case, numbers, running, mask, row)
            for column, op, x in zip(self._results, program.reductions, running, strict=True):
                self._store_result(column, outer[column], op, x)

    def _store_result(self, column: int, place: str, op: str, running: str) -> None:
        program, is_tiled, value, mask = (
            self._program,
            self._rows > 1,
            f"{running}.to(tl.float64)",
            None,
        )
        fold = {"sum": "tl.sum", "max": "largest"}[op]
        if program.keeps_inner:  # Such a chunk is one block wide.
            at = self.let(f"inner + tl.arange(0, {self._columns})")
            place, mask = f"{place} + {self._offsets(column, at)}", f"{at} < inner_end"
            if is_tiled and program.reduced:
                value = f"{fold}({value}, 0)"
            elif is_tiled:
                mask = f"({mask}) & {self._is_row}"
        else:
            value = f"{fold}({value}, {int(is_tiled)})"
            if is_tiled and program.reduced:
                value = f"{fold}({value}, 0)"
            elif is_tiled:
                value, mask = f"{value}[:, None]", self._is_row
        self.line(f"tl.store({place}, {value}, mask={mask})")

    def _uniform(
        self, pace: int, dtype: str, earlier: dict[int, str], bases: Sequence[str]
    ) -> dict[int, str]:
        values = dict(earlier)
        for number in (n for n in self._order if self._paces[n] == pace):
            op, *operands = self._program.nodes[number]
            if op == SCALAR:
                values[number] = self.let(self._scalar(operands[0]))
            elif op == CONSTANT:
                word = f"tl.load(words + {self._starts[-1] + operands[0]})"
                values[number] = self.let(f"{word}.to(tl.float64, bitcast=True)")
            elif op == ARRAY:
                values[number] = self._load(operands[0], bases[operands[0]], None, dtype)
            else:
                values[number] = self.operation(op, [values[n] for n in operands], dtype)
        return values

    def _inner(self, bases: Sequence[str], case: Case) -> Iterator[str | None]:
        """Open a loop over whole, aligned blocks, and then one over the rest. Yield its mask.

        Only in the first does the compiler know enough to move 16 bytes at a time.
        """
        program, width = self._program, self._columns
        used = {*self._read(self._order), *(x for x, _ in case.stores if not self._results)}
        walked = [column for column in sorted(used) if program.operands[column].walk != SAME]
        is_dense = all(program.operands[column].walk == DENSE for column in walked)
        starts = {x: self.let(f"{bases[x]} + inner") for x in walked} if is_dense else {}
        length, done = self.let("inner_end - inner"), self.let("inner * 0")
        if starts and self._rows == 1 and width > 128 and not case.is_rare:
            low_bits = " | ".join(f"{start}.to(tl.int64)" for start in starts.values())
            whole = self.let(f"tl.where(({low_bits}) % 16 == 0, {length} // {width}, 0)")
            block = self.let(done)
            with self.block(f"while {block} < {whole}"):
                at = self.let(f"{block} * {width} + tl.arange(0, {width})")
                self._places = {}
                for column, start in starts.items():
                    aligned = f"{start}.to(tl.int64).to(tl.pointer_type(tl.{self._memory[column]}))"
                    self._places[column] = self.let(f"tl.multiple_of({aligned}, 16) + {at}")
                yield None
                self.line(f"{block} += 1")
            done = self.let(f"{whole} * {width}")
        with self.block(f"while {done} < {length}"):
            at = self.let(f"inner + {done} + tl.arange(0, {width}){'[None, :]' * (self._rows > 1)}")
            self._places = {x: self.let(f"{bases[x]} + {self._offsets(x, at)}") for x in walked}
            yield self.let(f"({at} < inner_end){f' & {self._is_row}' * bool(self._is_row)}")
            self.line(f"{done} += {width}")

    def _offsets(self, column: int, at: str) -> str:
        walk, word = self._program.operands[column].walk, tasks.STRIDES
        word += self._program.kept + self._program.reduced
        if walk == GATHERED:
            last = tasks.GATHERED_ELEMENTS - 1
            return f"tl.load(words + {self._starts[column] + word} + tl.minimum({at}, {last}))"
        return at if walk == DENSE else f"{at} * {self._word(column, word)}"

    def _read(self, order: Sequence[int]) -> list[int]:
        return [self._program.nodes[n][1] for n in order if self._program.nodes[n][0] == ARRAY]

    def _elements(
        self,
        case: Case,
        uniform: dict[int, str],
        running: Sequence[str],
        mask: str | None,
        row: Sequence[str],
    ) -> None:
        program, work, values = self._program, self._program.work, dict(uniform)
        for number in (n for n in self._order if self._paces[n] == PER_ELEMENT):
            op, *operands = program.nodes[number]
            if op == ARRAY:
                values[number] = self._load(operands[0], self._places[operands[0]], mask, work)
            elif op == ROW_MAX:
                sizes = f"tl.where({mask}, {self.number(values[operands[0]], work)}, 0.0)"
                values[number] = self.let(f"largest({sizes}, 1)[:, None]")
            else:
                values[number] = self.operation(op, [values[n] for n in operands], work)
        results = [self.number(values[node], work) for _, node in case.stores]
        for total, op, x in zip(running, program.reductions, results, strict=False):
            combine, neutral = COMBINED[op]
            term = self.let(f"tl.where({mask}, {x}, float('{neutral}'))") if mask else x
            self.line(f"{total} = {self.operation(combine, [total, term], work)}")
        if not running:
            if program.after_maxima() or self._may_overtake_a_load(case):
                self.line("tl.debug_barrier()")
            for (column, _), x in zip(case.stores, results, strict=True):
                if program.operands[column].dtype == "bfloat16":
                    x = f"(bfloat16_bits({x}.to(tl.float32)) >> 16)"
                value = f"{x}.to(tl.{self._memory[column]})"
                if column in self._places:
                    self.line(f"tl.store({self._places[column]}, {value}, mask={mask})")
                else:  # A block's scale.
                    place = f"{row[column]} + tl.zeros([{self._rows}, 1], tl.int32)"
                    self.line(f"tl.store({place}, {value}, mask={self._is_row or None})")

    def _may_overtake_a_load(self, case: Case) -> bool:
        """Whether a store needs a barrier, as Triton may load in one warp and store in another.

        The second warp waits for the first only if the stored value comes from that load.
        """
        read, needed = self._read(self._order), self._program.needed
        return any(x in read and x not in self._read(needed([node])) for x, node in case.stores)

    def _load(self, column: int, place: str, mask: str | None, dtype: str) -> str:
        value = f"tl.load({place}, mask={mask})"
        if self._program.operands[column].dtype == "bfloat16":
            value = f"({value}.to(tl.int32) << 16).to(tl.float32, bitcast=True)"
        return self.let(f"{value}.to(tl.{dtype})")
