"""Writes a pass as LLVM IR: `void kernel(job, chunk, member)`, which runs one chunk."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from optiframe.base.codes import BLOCK
from optiframe.compiler import tasks
from optiframe.compiler.graph import ARRAY, CONSTANT, SCALAR
from optiframe.compiler.program import (
    COMBINED,
    DENSE,
    GATHERED,
    PER_CHUNK,
    PER_ELEMENT,
    PER_ROW,
    SAME,
    Case,
    Program,
)
from optiframe_torch.step.llvm import sweeps
from optiframe_torch.step.llvm.sweeps import Sweep
from optiframe_torch.step.llvm.vectors import REMAINDER, ROUNDINGS, Code, Vectors

JOB = ("next", "count", "members", "chunks", "tasks", "pointers", "scalars", "arguments")
"""The words of a job, which end with the addresses of its arguments."""
RUN = f"""
define void @kernel(ptr %job) nounwind {{
start:
  %words = load [4 x i64], ptr %job
  %count = extractvalue [4 x i64] %words, 1
  %members = extractvalue [4 x i64] %words, 2
  %address = extractvalue [4 x i64] %words, 3
  %chunks = inttoptr i64 %address to ptr
  br label %claim
claim:
  %claimed = atomicrmw add ptr %job, i64 1 monotonic
  %is_left = icmp slt i64 %claimed, %count
  br i1 %is_left, label %work, label %done
work:
  %number = udiv i64 %claimed, %members
  %member = urem i64 %claimed, %members
  %chunk = getelementptr [{len(tasks.CHUNK)} x i64], ptr %chunks, i64 %number
  %code = load ptr, ptr %chunk
  call void %code(ptr %job, ptr %chunk, i64 %member)
  br label %claim
done:
  ret void
}}"""
"""Any number of threads may run a job at once. A chunk's kind is the address of its code."""

PREFETCH_BYTES = 1024
STREAMS = 10
"""A core reads fastest from about this many places at once: arrays times stretches of a chunk."""
_TYPES = {"float32": "float", "float64": "double", "int8": "i8"}
_NARROW = ("i16", "i8")
_EXACT_IN = ROUNDINGS | {"dither_bfloat16": "bfloat16"}
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512"'


class Processor(NamedTuple):
    name: str
    features: str
    """The features as LLVM lists them, such as "+avx2,-avx512f"."""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


def source(program: Program, loops: int, processor: Processor) -> str:
    """A row has up to three `loops`: over single elements, vectors, and stretches side by side."""
    return _Writer(_with_remainder_from_bits(program), loops, processor).function()


def _with_remainder_from_bits(program: Program) -> Program:
    """A bfloat16 is the upper half of a float32, so its remainder needs no division."""
    nodes, cases = list(program.nodes), []
    for case in program.cases:
        remainders = [x for x, _ in case.stores if program.operands[x].dtype == "int16"]
        weights = [node for _, node in case.stores if nodes[node][0] == "round_bfloat16"]
        if remainders and weights:
            nodes.append((REMAINDER, nodes[weights[0]][1], weights[0]))
            new = dict(case.stores) | {remainders[0]: len(nodes) - 1}
            case = case._replace(stores=tuple(new.items()))
        cases.append(case)
    return program._replace(nodes=tuple(nodes), cases=tuple(cases))


class _Writer(Code):
    def __init__(self, program: Program, loops: int, processor: Processor) -> None:
        super().__init__()
        self.program, self.loops, self.processor = program, loops, processor
        self.element, self.paces, self.starts = (
            _TYPES[program.work],
            program.paces(),
            tasks.starts(program),
        )
        self.lanes = (64 if processor.has("avx512f") else 32) // (
            4 if self.element == "float" else 8
        )
        self.wide, self.variables = Vectors(self, 1, "double"), list[str]()
        self.types = [_TYPES.get(x.dtype, "i16") for x in program.operands]

    def vectors(self, width: int, element: str = "") -> Vectors:
        return Vectors(self, width, element or self.element, self.processor.has("f16c"))

    def address(self, kind: str, base: str, index: str | int) -> str:
        return self.emit(f"getelementptr {kind}, ptr {base}, i64 {index}")

    def load(self, kind: str, base: str, index: str | int) -> str:
        return self.emit(f"load {kind}, ptr {self.address(kind, base, index)}")

    def integer(self, operation: str, a: str | int, b: str | int) -> str:
        return self.emit(f"{operation} i64 {a}, {b}")

    def word(self, column: int, at: int) -> str:
        return self.load("i64", self.task, self.starts[column] + at)

    def allocated(self, kind: str) -> str:
        name = f"%variable{len(self.variables)}"
        self.variables.append(f"{name} = alloca {kind}")
        return name

    def variable(self, kind: str, first: str) -> str:
        name = self.allocated(kind)
        self.lines.append(f"store {kind} {first}, ptr {name}")
        return name

    @contextlib.contextmanager
    def when(self, condition: str) -> Iterator[None]:
        at = f"when{len(self.lines)}"
        self.lines += [f"br i1 {condition}, label %{at}, label %{at}.end", f"{at}:"]
        yield
        self.lines += [f"br label %{at}.end", f"{at}.end:"]

    @contextlib.contextmanager
    def loop(
        self, start: str, stop: str, step: int = 1, carried: Sequence[tuple[str, str]] = ()
    ) -> Iterator[list[str]]:
        """Yields the index and the `carried` values, which are pairs of a type and a variable.

        The body replaces them in that list. In the loop they stay in registers.
        """
        at, kinds = f"loop{len(self.lines)}", ["i64", *(kind for kind, _ in carried)]
        firsts = [start, *(self.emit(f"load {kind}, ptr {name}") for kind, name in carried)]
        self.lines += [f"br label %{at}.pre", f"{at}.pre:", f"br label %{at}", f"{at}:"]
        pairs = enumerate(zip(kinds, firsts, strict=True))
        before = [
            self.emit(f"phi {k} [{x}, %{at}.pre], [%{at}.{n}, %{at}.back]") for n, (k, x) in pairs
        ]
        more = self.integer("icmp slt", before[0], stop)
        self.lines += [f"br i1 {more}, label %{at}.body, label %{at}.end", f"{at}.body:"]
        yield (values := list(before))
        values[0] = self.integer("add", before[0], step)
        for n, (kind, x) in enumerate(zip(kinds, values, strict=True)):
            self.lines.append(f"%{at}.{n} = bitcast {kind} {x} to {kind}")
        self.lines += [f"br label %{at}.back", f"{at}.back:", f"br label %{at}", f"{at}.end:"]
        for (kind, name), x in zip(carried, before[1:], strict=True):
            self.lines.append(f"store {kind} {x}, ptr {name}")

    def function(self) -> str:
        program = self.program
        self.chunk = {word: self.load("i64", "%chunk", i) for i, word in enumerate(tasks.CHUNK)}
        table = {word: self.load("ptr", "%job", JOB.index(word)) for word in JOB[4:7]}
        self.task = self.address("i64", table["tasks"], self.chunk["task"])
        self.members = self.load("i64", "%job", JOB.index("members"))
        first = self.integer("add", self.load("i64", self.task, tasks.SCALARS), "%member")
        self.scalars = self.address("double", table["scalars"], first)
        self.bases = [self.base(column, table["pointers"]) for column in range(len(self.types))]
        if program.is_total:
            for column, _ in program.cases[0].stores:
                self.lines.append(f"store double 0.0, ptr {self.bases[column]}")
        present = self.load("i64", table["pointers"], self.load("i64", self.task, tasks.PRESENT))
        for case in program.cases:
            fits = self.integer("icmp ne", present, 0)
            for column, is_set in case.conditions:
                test = (
                    f"fcmp {'une' if is_set else 'oeq'} double {self.scalar(column, 'double')}, 0.0"
                )
                fits = self.emit(f"and i1 {fits}, {self.emit(test)}")
            with self.when(fits):
                self.rows(case)
                self.lines += ["ret void", f"after{len(self.lines)}:"]
        head = f"define void @kernel(ptr %job, ptr %chunk, i64 %member) {_ATTRIBUTES} {{"
        return "\n".join(
            [*sorted(self.declarations), head, *self.variables, *self.lines, "ret void}"]
        )

    def scalar(self, column: int, kind: str) -> str:
        place = self.address("double", self.scalars, self.integer("mul", self.members, column))
        return self.emit(f"load {kind}, ptr {place}, align 8")

    def base(self, column: int, pointers: str) -> str:
        if (argument := self.program.operands[column].argument) is None:
            start = self.load("ptr", pointers, self.word(column, tasks.POINTER))
        else:
            start = self.load("ptr", "%job", JOB.index("arguments") + argument)
        start = self.address("i8", start, self.word(column, tasks.OFFSET))
        for index, at in (("%member", tasks.MEMBER), (self.chunk["split"], tasks.SPLIT)):
            offset = self.integer("mul", index, self.word(column, at))
            start = self.address(self.types[column], start, offset)
        return start

    def moved(self, bases: Sequence[str], index: str, first: int, count: int) -> list[str]:
        """The operands' addresses at a flat index into these outer dimensions."""
        bases = list(bases)
        for dimension in reversed(range(first, first + count)):
            digit = index
            if dimension > first:
                size = self.load("i64", self.task, tasks.SIZES + dimension)
                digit, index = self.integer("urem", index, size), self.integer("udiv", index, size)
            for column, base in enumerate(bases):
                offset = self.integer("mul", digit, self.word(column, tasks.STRIDES + dimension))
                bases[column] = self.address(self.types[column], base, offset)
        return bases

    def rows(self, case: Case) -> None:
        program, chunk, one = self.program, self.chunk, self.vectors(1)
        sweep, self.is_rare = sweeps.single(program, case), case.is_rare
        wide = self.uniform(self.wide, sweep.order, PER_CHUNK, {}, ())
        shared = {n: one.resized(x, "double", self.element) for n, x in wide.items()}
        with self.loop(chunk["kept"], chunk["kept_end"]) as (kept,):
            outer = self.moved(self.bases, kept, 0, program.kept)
            if program.after_maxima():
                self.block(case, shared, outer)
                return
            self.start_reducing(sweep)
            with self.loop(chunk["reduced"], chunk["reduced_end"]) as (reduced,):
                bases = self.moved(outer, reduced, program.kept, program.reduced)
                self.is_first_row = self.integer("icmp eq", reduced, chunk["reduced"])
                self.row(sweep, self.uniform(one, sweep.order, PER_ROW, shared, bases), bases)
            for (column, _), total in zip(case.stores, self.results(sweep), strict=False):
                self.lines.append(f"store <1 x double> {total}, ptr {outer[column]}")

    def block(self, case: Case, shared: dict[int, str], bases: list[str]) -> None:
        """Update one block of some 8-bit slots."""
        one, (first, maxima, second) = self.vectors(1), sweeps.around_maxima(self.program, case)
        self.stack = {
            n: self.allocated(f"[{BLOCK} x {self.element}], align 64") for n in first.spills
        }
        uniform = self.uniform(one, first.order, PER_ROW, shared, bases)
        self.start_reducing(first)
        self.row(first, uniform, bases)
        for number, x in zip(maxima, self.results(first), strict=True):
            uniform[number] = one.resized(x, "double", self.element)
        uniform = self.uniform(one, second.order, PER_ROW, uniform, bases)
        self.start_reducing(second)
        self.row(second, uniform, bases)
        for column, node in case.stores:
            if self.program.operands[column].walk == SAME:
                self.write(one, column, bases[column], uniform[node], False)

    def start_reducing(self, sweep: Sweep) -> None:
        self.running: dict[int, tuple[Vectors, list[str]]] = {}
        # Single elements add up in double, since one lane may get all of a chunk.
        for x in [self.vectors(self.lanes), self.wide][-self.loops :] if sweep.reduces else ():
            firsts = (
                x.splat(COMBINED["sum" if op == "add" else "max"][1]) for op, _ in sweep.reduces
            )
            self.running[x.width] = x, [self.variable(x.kind, first) for first in firsts]

    def results(self, sweep: Sweep) -> Iterator[str]:
        """What a sweep has reduced, each as one double."""
        for at, (name, _) in enumerate(sweep.reduces):
            parts = [self.folded(name, x, variables[at]) for x, variables in self.running.values()]
            yield functools.reduce(functools.partial(self.wide, name), parts)

    def folded(self, name: str, running: Vectors, variable: str) -> str:
        """A running vector as one double, by halves. Only a sum needs the double's digits."""
        element = "double" if name == "add" else running.element
        x = self.vectors(width := running.width, element)
        value = x.resized(
            self.emit(f"load {running.kind}, ptr {variable}"), running.element, element
        )
        while width := width // 2:
            halves = [x.shuffled(value, range(at, at + width)) for at in (0, width)]
            value = (x := self.vectors(width, element))(name, *halves)
        return x.resized(value, element, "double")

    def uniform(
        self,
        x: Vectors,
        order: Sequence[int],
        pace: int,
        earlier: dict[int, str],
        bases: Sequence[str],
    ) -> dict[int, str]:
        values = dict(earlier)
        for number in (n for n in order if self.paces[n] == pace):
            op, *operands = self.program.nodes[number]
            if op == SCALAR:
                values[number] = self.scalar(operands[0], x.kind)
            elif op == CONSTANT:
                values[number] = self.load(x.kind, self.task, self.starts[-1] + operands[0])
            elif op == ARRAY:
                values[number] = self.read(x, operands[0], bases[operands[0]])
            else:
                values[number] = x(op, *(values[n] for n in operands))
        return {number: x.number(value) for number, value in values.items()}

    def row(self, sweep: Sweep, uniform: dict[int, str], bases: list[str]) -> None:
        """Loop over equal stretches of a row side by side, then vectors, then single elements."""
        nodes, start = self.program.nodes, self.chunk["inner"]
        computed = (n for n in sweep.order if self.paces[n] == PER_ELEMENT and nodes[n][0] != ARRAY)
        used = {x for n in computed for x in nodes[n][1:]}
        used |= {node for _, node in (*sweep.stores, *sweep.reduces)}
        single = f"extractelement <1 x {self.element}> {{}}, i64 0"
        singles = {n: self.emit(single.format(x)) for n, x in uniform.items() if n in used}
        loops = [self.bulk(sweep), (self.lanes, 1), (1, 1)][-self.loops :]
        for width, stretches in dict.fromkeys(loops):
            x = self.vectors(width)
            shared = {number: x.splat(value) for number, value in singles.items()}
            left = self.integer("sub", self.chunk["inner_end"], start)
            length = self.integer("mul", self.integer("udiv", left, width * stretches), width)
            starts = [start]
            for _ in range(stretches):
                starts.append(self.integer("add", starts[-1], length))
            start, (total, variables) = starts.pop(), self.running.get(width, (x, []))
            with self.loop(
                "0", length, width, [(total.kind, name) for name in variables]
            ) as values:
                indices = (self.integer("add", first, values[0]) for first in starts)
                results = [self.elements(x, sweep, shared, bases, at) for at in indices]
                for n, (name, _) in enumerate(sweep.reduces):
                    term = functools.reduce(functools.partial(x, name), [r[n] for r in results])
                    term = x.resized(term, x.element, total.element)
                    values[n + 1] = total(name, values[n + 1], term)

    def bulk(self, sweep: Sweep) -> tuple[int, int]:
        """The width and the number of stretches with which the main loop is fastest."""
        nodes, operands, order = self.program.nodes, self.program.operands, sweep.order
        read = {nodes[n][1] for n in order if nodes[n][0] == ARRAY and self.paces[n] == PER_ELEMENT}
        written = {column for column, _ in sweep.stores}
        is_dense = all(operands[column].walk == DENSE for column in read | written)
        if self.is_rare or not is_dense:
            return self.lanes, 1
        if any(self.types[x] in _NARROW for x in written) and not self.processor.has("avx512f"):
            # Conversions bound it, not memory. LLVM interleaves the parts of one wide vector.
            return 4 * self.lanes, 1
        # Odd, since stretches a power of two apart would compete for the same sets of the cache.
        return self.lanes, 1 if len(order) > 150 else STREAMS // max(len(read | written), 1) | 1

    def elements(
        self, x: Vectors, sweep: Sweep, shared: dict[int, str], bases: Sequence[str], index: str
    ) -> list[str]:
        """Load, compute and store one vector. Returns what is to be reduced along the row."""
        program, values = self.program, dict(shared)

        @functools.cache
        def place(column: int) -> str | list[str]:
            return self.places(x.width, column, bases[column], index)

        for number in sweep.reloads:
            held = self.address(x.element, self.stack[number], index)
            values[number] = self.emit(f"load {x.kind}, ptr {held}, align 4")
        for number in (n for n in sweep.order if self.paces[n] == PER_ELEMENT):
            op, *operands = program.nodes[number]
            if op == ARRAY:
                values[number] = self.read(x, operands[0], place(operands[0]))
            else:
                values[number] = x(op, *(values[n] for n in operands))
        for number in sweep.spills:
            held = self.address(x.element, self.stack[number], index)
            self.lines.append(f"store {x.kind} {x.number(values[number])}, ptr {held}, align 4")
        results = [x.number(values[node]) for _, node in sweep.stores]
        for at, (column, node) in enumerate(sweep.stores):
            if program.reductions:
                wide = self.vectors(x.width, "double")
                value = wide.resized(results[at], self.element, "double")
                old = self.read(wide, column, place(column))
                new = wide(COMBINED[program.reductions[at]][0], old, value)
                choice = f"select i1 {self.is_first_row}, {wide.kind} {value}, {wide.kind} {new}"
                self.write(wide, column, place(column), self.emit(choice), False)
            else:
                is_rounded = _EXACT_IN.get(program.nodes[node][0]) == program.operands[column].dtype
                self.write(x, column, place(column), results[at], is_rounded)
        return [x.number(values[node]) for _, node in sweep.reduces]

    def places(self, width: int, column: int, base: str, index: str) -> str | list[str]:
        """The address of a vector, or of each of its elements if they are not neighbours."""
        kind, walk = self.types[column], self.program.operands[column].walk
        if walk == DENSE:
            place = self.address(kind, base, index)
            if width > 1:
                ahead, prefetch = (
                    self.address("i8", place, PREFETCH_BYTES),
                    "void @llvm.prefetch.p0",
                )
                self.lines.append(f"call {prefetch}(ptr {ahead}, i32 0, i32 3, i32 1)")
                self.declarations.add(f"declare {prefetch}(ptr, i32, i32, i32)")
            return place
        at = self.starts[column] + tasks.STRIDES + self.program.kept + self.program.reduced
        if walk == GATHERED:
            words = (self.integer("add", index, at + lane) for lane in range(width))
            return [self.address(kind, base, self.load("i64", self.task, word)) for word in words]
        stride = self.load("i64", self.task, at)
        places = [self.address(kind, base, self.integer("mul", index, stride))]
        for _ in range(width - 1):
            places.append(self.address(kind, places[-1], stride))
        return places

    def read(self, x: Vectors, column: int, place: str | list[str]) -> str:
        stored = self.types[column]
        kind, value = f"<{x.width} x {stored}>", "poison"
        if isinstance(place, str):
            value = self.emit(f"load {kind}, ptr {place}, align 1")
        else:
            for lane, each in enumerate(place):
                element = self.emit(f"load {stored}, ptr {each}, align 1")
                value = self.emit(f"insertelement {kind} {value}, {stored} {element}, i64 {lane}")
        if stored in _NARROW:
            value, stored = x.convert.widen(self.program.operands[column].dtype, value), "float"
        return x.resized(value, stored, x.element)

    def write(
        self, x: Vectors, column: int, place: str | list[str], value: str, is_rounded: bool
    ) -> None:
        stored = self.types[column]
        kind = f"<{x.width} x {stored}>"
        value = x.resized(value, x.element, "float" if stored in _NARROW else stored)
        if stored in _NARROW:
            value = x.convert.narrow(self.program.operands[column].dtype, value, is_rounded)
        if isinstance(place, str):
            self.lines.append(f"store {kind} {value}, ptr {place}, align 1")
        else:
            for lane, each in enumerate(place):
                element = self.emit(f"extractelement {kind} {value}, i64 {lane}")
                self.lines.append(f"store {stored} {element}, ptr {each}, align 1")
