"""Turns a traced program into machine code, through LLVM.

A kernel is `void kernel(int64 *job)`. Any number of threads may run it at once: each claims chunks
from `job` until none are left. Results do not depend on which thread takes which chunk.

Every hyperparameter is an input and each tensor has its own row of scalars, so the code depends
only on the chain's structure. Using llvmlite directly skips Numba's import and type inference, and
explicit vector code does not depend on a loop being auto-vectorised.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from optiframe.compiler.graph import ARRAY, CONSTANT, SCALAR, SUM, needed
from optiframe.compiler.program import Program
from optiframe_torch.step.cpu.conversions import Conversions

JOB = (
    "next",
    "count",
    "chunks",
    "partial",
    "pointers",
    "tensors",
    CONSTANT,
    SCALAR,
    SUM,
    "parts",
    "width",
    "gradient_dtypes",
)
"""The words of a job. A part is a tensor, or one member's share of it.

The table of pointers has a row for each array and a column for each tensor, and that of finished
sums a column for each part. The scalars have a row for each part, which begins with the mode.
Each tensor's gradient has its dtype's place in `DTYPES`, and a kernel leaves alone the tensors
whose gradient is of another dtype than it was written for.
"""
CHUNK = ("tensor", "part", "start", "stop")
DTYPES = {
    "float32": "float",
    "float64": "double",
    "bfloat16": "i16",
    "float16": "i16",
    "int16": "i16",
}
"""What an array may hold, and how LLVM reads it."""

PREFETCH_BYTES = 1024
STREAMS = 10
"""A core reads fastest from about this many places at once: arrays times stretches of a chunk."""

_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTRINSICS = {"abs": "fabs", "power": "pow"} | {
    n: n for n in ("sqrt", "exp", "log", "cos", "floor")
}
_ROUNDINGS = {"round_bfloat16": "bfloat16", "round_float16": "float16"}
_REMAINDER = "bfloat16_remainder"
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512"'
_lock = threading.Lock()
_engines: list[Any] = []  # Each owns the memory of one kernel.


class Processor(NamedTuple):
    name: str
    features: str
    """The features as LLVM lists them, such as "+avx2,-avx512f"."""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@functools.cache
def host() -> Processor:
    with _lock:
        return Processor(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def with_remainder_from_bits(program: Program, column: int) -> Program:
    """The same program, with the parameter's remainder, in array `column`, taken from its bits.

    A bfloat16 is the upper half of a float32, so its remainder needs no division.
    """
    nodes, stores = list(program.nodes), []
    for mode in map(dict, program.stores):
        if column in mode and nodes[weight := mode[0]][0] == "round_bfloat16":
            mode[column] = len(nodes)
            nodes.append((_REMAINDER, nodes[weight][1], weight))
        stores.append(tuple(mode.items()))
    return Program(tuple(nodes), tuple(stores), program.sums)


@functools.cache
def kernel(program: Program, dtypes: tuple[str, ...], summing: bool, processor: Processor) -> int:
    """The address of the code that writes `program.stores`, or that adds up `program.sums`.

    `dtypes` are those of the arrays in memory: the parameter, its gradient, then the slots. The
    arithmetic is float64 if the parameter is, and otherwise float32.
    """
    source = _Writer(program, dtypes, processor).function(summing)
    return compiled(source, processor, "kernel")[0]


def compiled(source: str, processor: Processor, *functions: str) -> list[int]:
    """The addresses of these functions of a module of LLVM's IR."""
    with _lock:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        module = llvm.parse_assembly(source)
        module.verify()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(
            cpu=processor.name, features=processor.features, opt=2, jit=True
        )
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        _engines.append(engine)
        return [int(engine.get_function_address(name)) for name in functions]


class _Writer:
    """Writes LLVM IR: explicit vectors and no fast-math, so each element rounds the same way."""

    def __init__(self, program: Program, dtypes: Sequence[str], processor: Processor) -> None:
        self.program, self.dtypes, self.processor = program, dtypes, processor
        self.element = "double" if dtypes[0] == "float64" else "float"
        vector_bytes = 64 if processor.has("avx512f") else 32
        self.lanes = vector_bytes // (4 if self.element == "float" else 8)
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self.never_nan: set[str] = set()

    def emit(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def load(self, kind: str, base: str, index: str | int) -> str:
        return self.emit(f"load {kind}, ptr {self.address(kind, base, index)}")

    def address(self, kind: str, base: str, index: str | int) -> str:
        return self.emit(f"getelementptr {kind}, ptr {base}, i64 {index}")

    def table(self, word: str) -> str:
        return self.emit(f"inttoptr i64 {self.job[word]} to ptr")

    def cell(self, kind: str, word: str, row: int, width: str, column: str) -> str:
        offset = self.emit(f"mul i64 {self.job[width]}, {row}")
        index = self.emit(f"add i64 {offset}, {self.chunk[column]}")
        return self.load(kind, self.table(word), index)

    def scalar(self, column: int) -> str:
        offset = self.emit(f"mul i64 {self.job['width']}, {self.chunk['part']}")
        return self.load("double", self.table(SCALAR), self.emit(f"add i64 {offset}, {column}"))

    def function(self, summing: bool) -> str:
        self.job = {word: self.load("i64", "%job", i) for i, word in enumerate(JOB) if i}
        self.lines += ["br label %claim", "claim:"]
        self.claimed = self.emit("atomicrmw add ptr %job, i64 1 monotonic")
        more = self.emit(f"icmp slt i64 {self.claimed}, {self.job['count']}")
        self.lines += [f"br i1 {more}, label %work, label %done", "done:", "ret void", "work:"]
        row = self.address(f"[{len(CHUNK)} x i64]", self.table("chunks"), self.claimed)
        self.chunk = {word: self.load("i64", row, i) for i, word in enumerate(CHUNK)}
        dtype = self.load("i8", self.table("gradient_dtypes"), self.chunk["tensor"])
        is_ours = self.emit(f"icmp eq i8 {dtype}, {list(DTYPES).index(self.dtypes[1])}")
        self.lines += [f"br i1 {is_ours}, label %ours, label %claim", "ours:"]
        if summing:
            self.loop("sum", (), self.program.sums)
        else:
            mode = self.emit(f"fptosi double {self.scalar(0)} to i64")
            modes = {number: pairs for number, pairs in enumerate(self.program.stores) if pairs}
            cases = " ".join(f"i64 {number}, label %mode{number}" for number in modes)
            self.lines.append(f"switch i64 {mode}, label %claim [{cases}]")
            for number, pairs in modes.items():
                self.lines.append(f"mode{number}:")
                self.loop(f"m{number}", pairs, ())
        body = "\n".join(self.lines)
        declarations = "\n".join(sorted(self.declarations))
        return f"{declarations}\ndefine void @kernel(ptr %job) {_ATTRIBUTES} {{\n{body}\n}}"

    def loop(self, label: str, stores: Sequence[tuple[int, int]], sums: Sequence[int]) -> None:
        """Loop over equal stretches of a chunk side by side, then vectors, then single elements."""
        nodes = self.program.nodes
        order = needed(nodes, [*sums, *(number for _, number in stores)])
        columns = {nodes[n][1] for n in order if nodes[n][0] == ARRAY} | {c for c, _ in stores}
        bases = {c: self.cell("ptr", "pointers", c, "tensors", "tensor") for c in sorted(columns)}
        inputs = self.uniform(order)
        start, totals = self.chunk["start"], ["0.0"] * len(sums)
        bulk = self.bulk(len(columns), bool(stores))
        for width, stretches in dict.fromkeys([bulk, (self.lanes, 1), (1, 1)]):
            self.width, kind = width, f"<{width} x {self.element}>"
            self.convert = Conversions(self.emit, width, self.processor.has("f16c"))
            shared = {number: self.splat(value) for number, value in inputs.items()}
            left = self.emit(f"sub i64 {self.chunk['stop']}, {start}")
            turns = self.emit(f"udiv i64 {left}, {width * stretches}")
            length = self.emit(f"mul i64 {turns}, {width}")
            starts = [start]
            for _ in range(stretches):
                starts.append(self.emit(f"add i64 {starts[-1]}, {length}"))
            start, at = starts.pop(), f"{label}.{width}.{stretches}"
            self.lines += [f"br label %{at}.pre", f"{at}.pre:", f"br label %{at}", f"{at}:"]
            done = self.emit(f"phi i64 [0, %{at}.pre], [%{at}.next, %{at}.back]")
            running = [
                self.emit(f"phi {kind} [zeroinitializer, %{at}.pre], [%{at}.sum{i}, %{at}.back]")
                for i in range(len(sums))
            ]
            more = self.emit(f"icmp slt i64 {done}, {length}")
            self.lines += [f"br i1 {more}, label %{at}.body, label %{at}.end", f"{at}.body:"]
            results = [
                self.elements(order, stores, shared, bases, self.emit(f"add i64 {first}, {done}"))
                for first in starts
            ]
            for i, number in enumerate(sums):
                terms = functools.reduce(self.add, [values[number] for values in results])
                self.lines.append(f"%{at}.sum{i} = fadd {kind} {running[i]}, {terms}")
            self.lines.append(f"%{at}.next = add i64 {done}, {width}")
            self.lines += [f"br label %{at}.back", f"{at}.back:", f"br label %{at}", f"{at}.end:"]
            totals = [self.total(*pair) for pair in zip(totals, running, strict=True)]
        for i, total in enumerate(totals):
            offset = self.emit(f"mul i64 {self.job['count']}, {i}")
            place = self.address(
                "double", self.table("partial"), self.emit(f"add i64 {offset}, {self.claimed}")
            )
            self.lines.append(f"store double {total}, ptr {place}")
        self.lines.append("br label %claim")

    def bulk(self, arrays: int, updates: bool) -> tuple[int, int]:
        """The width and the number of stretches with which the main loop is fastest."""
        if updates and DTYPES[self.dtypes[0]] == "i16" and not self.processor.has("avx512f"):
            # Conversions bound it, not memory. LLVM interleaves the parts of one wide vector.
            return 4 * self.lanes, 1
        # Odd, since stretches a power of two apart would compete for the same sets of the cache.
        return self.lanes, STREAMS // max(arrays, 1) | 1

    def elements(
        self,
        order: Sequence[int],
        stores: Sequence[tuple[int, int]],
        shared: dict[int, str],
        bases: dict[int, str],
        index: str,
    ) -> dict[int, str]:
        """Load, compute and store one vector. Returns each node's value."""
        nodes, values = self.program.nodes, dict(shared)
        places = {c: self.address(DTYPES[self.dtypes[c]], base, index) for c, base in bases.items()}
        if self.width > 1:
            for place in places.values():
                ahead = self.address("i8", place, PREFETCH_BYTES)
                prefetch = "void @llvm.prefetch.p0"
                self.lines.append(f"call {prefetch}(ptr {ahead}, i32 0, i32 3, i32 1)")
                self.declarations.add(f"declare {prefetch}(ptr, i32, i32, i32)")
        flags: set[str] = set()
        for number in order:
            name, *operands = nodes[number]
            if name == ARRAY:
                values[number] = self.read(self.dtypes[operands[0]], places[operands[0]])
            elif number not in shared:
                values[number] = self.operation(name, [values[n] for n in operands], flags)
        for column, number in stores:
            value, dtype = self.number(values[number], flags), self.dtypes[column]
            self.write(dtype, places[column], value, _ROUNDINGS.get(nodes[number][0]) == dtype)
        return values

    def add(self, a: str, b: str) -> str:
        return self.emit(f"fadd <{self.width} x {self.element}> {a}, {b}")

    def read(self, dtype: str, place: str) -> str:
        stored = DTYPES[dtype]
        value = self.emit(f"load <{self.width} x {stored}>, ptr {place}, align 1")
        if stored == "i16":
            value, stored = self.convert.widen(dtype, value), "float"
        return self.resized(value, stored, self.element)

    def write(self, dtype: str, place: str, value: str, is_rounded: bool) -> None:
        stored = DTYPES[dtype]
        value = self.resized(value, self.element, "float" if stored == "i16" else stored)
        if stored == "i16":
            value = self.convert.narrow(dtype, value, is_rounded)
        self.lines.append(f"store <{self.width} x {stored}> {value}, ptr {place}, align 1")

    def resized(self, value: str, old: str, new: str) -> str:
        """Convert a vector between float and double."""
        if old == new:
            return value
        cast = "fpext" if new == "double" else "fptrunc"
        return self.emit(f"{cast} <{self.width} x {old}> {value} to <{self.width} x {new}>")

    def uniform(self, order: Sequence[int]) -> dict[int, str]:
        """The nodes that all elements share, in float64 so that 1 - beta keeps its digits."""
        wide: dict[int, str] = {}
        for number in order:
            name, *operands = self.program.nodes[number]
            if name in (CONSTANT, SCALAR, SUM):
                wide[number] = self.input(name, *operands)
            elif name in _ARITHMETIC and all(n in wide for n in operands):
                a, b = (wide[n] for n in operands)
                wide[number] = self.emit(f"{_ARITHMETIC[name]} double {a}, {b}")
        if self.element == "double":
            return wide
        return {n: self.emit(f"fptrunc double {value} to float") for n, value in wide.items()}

    def input(self, table: str, row: int) -> str:
        if table == CONSTANT:
            return self.load("double", self.table(CONSTANT), row)
        if table == SCALAR:
            return self.scalar(row + 1)
        return self.cell("double", SUM, row, "parts", "part")

    def splat(self, value: str) -> str:
        kind = f"<{self.width} x {self.element}>"
        first = self.emit(f"insertelement {kind} poison, {self.element} {value}, i64 0")
        return self.emit(
            f"shufflevector {kind} {first}, {kind} poison, <{self.width} x i32> zeroinitializer"
        )

    def total(self, start: str, vector: str) -> str:
        wide, vector = f"<{self.width} x double>", self.resized(vector, self.element, "double")
        name = f"@llvm.vector.reduce.fadd.v{self.width}f64"
        self.declarations.add(f"declare double {name}(double, {wide})")
        return self.emit(f"call double {name}(double {start}, {wide} {vector})")

    def number(self, value: str, flags: set[str]) -> str:
        """`value` as a number. A comparison's result becomes 0 or 1."""
        if value not in flags:
            return value
        return self.emit(f"uitofp <{self.width} x i1> {value} to <{self.width} x {self.element}>")

    def operation(self, name: str, args: list[str], flags: set[str]) -> str:
        kind, mask = f"<{self.width} x {self.element}>", f"<{self.width} x i1>"

        def select(condition: str, a: str, b: str) -> str:
            return self.emit(f"select {mask} {condition}, {kind} {a}, {kind} {b}")

        def flag(instruction: str) -> str:
            flags.add(result := self.emit(instruction))
            return result

        conditions = {"where": 1, "logical_not": 1, "logical_and": 2}.get(name, 0)
        for i, arg in enumerate(args[:conditions]):
            if arg not in flags:  # A flag among the scalars arrives as 0 or 1.
                args[i] = flag(f"fcmp une {kind} {arg}, zeroinitializer")
        if name == "logical_and":
            return flag(f"and {mask} {args[0]}, {args[1]}")
        if name == "logical_not":
            return flag(f"icmp eq {mask} {args[0]}, zeroinitializer")
        if name == "where":
            return select(args[0], self.number(args[1], flags), self.number(args[2], flags))
        args = [self.number(arg, flags) for arg in args]
        a, b = args[0], args[-1]
        if name in _ARITHMETIC:
            return self.emit(f"{_ARITHMETIC[name]} {kind} {a}, {b}")
        if name in ("lt", "le", "gt", "ge"):
            return flag(f"fcmp o{name} {kind} {a}, {b}")
        if name in _ROUNDINGS:
            return self.convert.round(_ROUNDINGS[name], a)
        if name == _REMAINDER:
            return self.convert.remainder(a, b)
        if name == "binade":
            self.never_nan.add(binade := self.convert.binade(a))
            return binade
        if name == "neg":
            return self.emit(f"fneg {kind} {a}")
        if name in ("maximum", "minimum"):  # A NaN on either side comes through, as in NumPy.
            wins = self.emit(f"fcmp {'ogt' if name == 'maximum' else 'olt'} {kind} {a}, {b}")
            best = select(wins, a, b)
            if a in self.never_nan:
                return best
            return select(self.emit(f"fcmp uno {kind} {a}, {a}"), a, best)
        if name == "sign":
            below, above = (
                self.emit(f"fcmp {test} {kind} {a}, zeroinitializer") for test in ("olt", "ogt")
            )
            return select(below, self.splat("-1.0"), select(above, self.splat("1.0"), a))
        return self.power(a, b) if name == "power" else self.intrinsic(name, *args)

    def intrinsic(self, name: str, *args: str) -> str:
        kind, bits = f"<{self.width} x {self.element}>", 32 if self.element == "float" else 64
        function = f"@llvm.{_INTRINSICS[name]}.v{self.width}f{bits}"
        self.declarations.add(f"declare {kind} {function}({', '.join([kind] * len(args))})")
        return self.emit(f"call {kind} {function}({', '.join(f'{kind} {arg}' for arg in args)})")

    def power(self, x: str, y: str) -> str:
        """x to the power y. A branch makes the usual exponent, 0.5, as cheap as a square root."""
        width, kind, at = self.width, f"<{self.width} x {self.element}>", f"power{len(self.lines)}"
        halves = self.emit(f"fcmp oeq {kind} {y}, {self.splat('0.5')}")
        bits = self.emit(f"bitcast <{width} x i1> {halves} to i{width}")
        is_root = self.emit(f"icmp eq i{width} {bits}, -1")
        likely = '!prof !{!"branch_weights", i32 1000, i32 1}'
        self.lines += [
            f"br i1 {is_root}, label %{at}.root, label %{at}.pow, {likely}",
            f"{at}.root:",
        ]
        root = self.intrinsic("sqrt", x)
        self.lines += [f"br label %{at}", f"{at}.pow:"]
        other = self.intrinsic("power", x, y)
        self.lines += [f"br label %{at}", f"{at}:"]
        return self.emit(f"phi {kind} [{root}, %{at}.root], [{other}, %{at}.pow]")
