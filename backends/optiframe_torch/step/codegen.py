"""Turns a traced program into machine code, through LLVM.

A kernel is `void kernel(int64 *job)`. Any number of threads may run it at once: each claims chunks
from `job` until none are left. Results do not depend on which thread takes which chunk.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from optiframe.compiler.graph import ARRAY, CONSTANT, SCALAR, SUM, needed
from optiframe.compiler.program import Program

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
)
"""The words of a job. A part is a tensor, or one member's share of it.

The table of pointers has a row for each array and a column for each tensor, and that of finished
sums a column for each part. The scalars have a row for each part, which begins with the mode.
"""
CHUNK = ("tensor", "part", "start", "stop")

PREFETCH_BYTES = 1024

_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTRINSICS = {"abs": "fabs", "power": "pow"} | {
    n: n for n in ("sqrt", "exp", "log", "cos", "floor")
}
_lock = threading.Lock()
_engines: list[Any] = []  # Each owns the memory of one kernel.


@functools.cache
def kernel(program: Program, element: str, summing: bool) -> int:
    """The address of the code that writes `program.stores`, or that adds up `program.sums`."""
    with _lock:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features()
        vector_bytes = 64 if features.get("avx512f") else 32
        lanes = vector_bytes // (4 if element == "float" else 8)
        module = llvm.parse_assembly(_Writer(program, element, lanes).function(summing))
        module.verify()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=features.flatten(), opt=2, jit=True
        )
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        _engines.append(engine)
        return int(engine.get_function_address("kernel"))


class _Writer:
    """Writes LLVM IR: explicit vectors and no fast-math, so each element rounds the same way."""

    def __init__(self, program: Program, element: str, lanes: int) -> None:
        self.program, self.element, self.lanes = program, element, lanes
        self.lines: list[str] = []
        self.declarations: set[str] = set()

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
        attributes = 'nounwind "min-legal-vector-width"="512"'
        declarations = "\n".join(sorted(self.declarations))
        return f"{declarations}\ndefine void @kernel(ptr %job) {attributes} {{\n{body}\n}}"

    def loop(self, label: str, stores: Sequence[tuple[int, int]], sums: Sequence[int]) -> None:
        """Whole vectors first, then the remaining elements one at a time."""
        nodes = self.program.nodes
        order = needed(nodes, [*sums, *(number for _, number in stores)])
        columns = {nodes[n][1] for n in order if nodes[n][0] == ARRAY} | {c for c, _ in stores}
        bases = {c: self.cell("ptr", "pointers", c, "tensors", "tensor") for c in sorted(columns)}
        inputs = {n: self.input(*nodes[n]) for n in order if nodes[n][0] in (CONSTANT, SCALAR, SUM)}
        start, totals = self.chunk["start"], ["0.0"] * len(sums)
        for width in (self.lanes, 1):
            self.width, kind, at = width, f"<{width} x {self.element}>", f"{label}.{width}"
            values = {number: self.splat(value) for number, value in inputs.items()}
            self.lines += [f"br label %{at}.pre", f"{at}.pre:", f"br label %{at}", f"{at}:"]
            index = self.emit(f"phi i64 [{start}, %{at}.pre], [%{at}.next, %{at}.body]")
            running = [
                self.emit(f"phi {kind} [zeroinitializer, %{at}.pre], [%{at}.sum{i}, %{at}.body]")
                for i in range(len(sums))
            ]
            self.lines.append(f"%{at}.next = add i64 {index}, {width}")
            fits = self.emit(f"icmp sle i64 %{at}.next, {self.chunk['stop']}")
            self.lines += [f"br i1 {fits}, label %{at}.body, label %{at}.end", f"{at}.body:"]
            places = {c: self.address(self.element, base, index) for c, base in bases.items()}
            for place in places.values() if width > 1 else ():
                ahead = self.address("i8", place, PREFETCH_BYTES)
                self.lines.append(f"call void @llvm.prefetch.p0(ptr {ahead}, i32 0, i32 3, i32 1)")
                self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
            flags: set[str] = set()
            for number in order:
                name, *operands = nodes[number]
                if name == ARRAY:
                    values[number] = self.emit(f"load {kind}, ptr {places[operands[0]]}, align 1")
                elif number not in inputs:
                    values[number] = self.operation(name, [values[n] for n in operands], flags)
            for column, number in stores:
                value = self.number(values[number], flags)
                self.lines.append(f"store {kind} {value}, ptr {places[column]}, align 1")
            for i, number in enumerate(sums):
                self.lines.append(f"%{at}.sum{i} = fadd {kind} {running[i]}, {values[number]}")
            self.lines += [f"br label %{at}", f"{at}.end:"]
            start, totals = index, [self.total(*pair) for pair in zip(totals, running, strict=True)]
        for i, total in enumerate(totals):
            offset = self.emit(f"mul i64 {self.job['count']}, {i}")
            place = self.address(
                "double", self.table("partial"), self.emit(f"add i64 {offset}, {self.claimed}")
            )
            self.lines.append(f"store double {total}, ptr {place}")
        self.lines.append("br label %claim")

    def input(self, table: str, row: int) -> str:
        if table == CONSTANT:
            value = self.load("double", self.table(CONSTANT), row)
        elif table == SCALAR:
            value = self.scalar(row + 1)
        else:
            value = self.cell("double", SUM, row, "parts", "part")
        return value if self.element == "double" else self.emit(f"fptrunc double {value} to float")

    def splat(self, value: str) -> str:
        kind = f"<{self.width} x {self.element}>"
        first = self.emit(f"insertelement {kind} poison, {self.element} {value}, i64 0")
        return self.emit(
            f"shufflevector {kind} {first}, {kind} poison, <{self.width} x i32> zeroinitializer"
        )

    def total(self, start: str, vector: str) -> str:
        wide = f"<{self.width} x double>"
        if self.element == "float":
            vector = self.emit(f"fpext <{self.width} x float> {vector} to {wide}")
        name = f"@llvm.vector.reduce.fadd.v{self.width}f64"
        self.declarations.add(f"declare double {name}(double, {wide})")
        return self.emit(f"call double {name}(double {start}, {wide} {vector})")

    def number(self, value: str, flags: set[str]) -> str:
        """A comparison's result may be used as 0 or 1."""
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
        if name == "neg":
            return self.emit(f"fneg {kind} {a}")
        if name in ("maximum", "minimum"):  # A NaN on either side comes through, as in NumPy.
            wins = self.emit(f"fcmp {'ogt' if name == 'maximum' else 'olt'} {kind} {a}, {b}")
            return select(self.emit(f"fcmp uno {kind} {a}, {a}"), a, select(wins, a, b))
        if name == "sign":
            below, above = (
                self.emit(f"fcmp {test} {kind} {a}, zeroinitializer") for test in ("olt", "ogt")
            )
            return select(below, self.splat("-1.0"), select(above, self.splat("1.0"), a))
        function = (
            f"@llvm.{_INTRINSICS[name]}.v{self.width}f{32 if self.element == 'float' else 64}"
        )
        self.declarations.add(f"declare {kind} {function}({', '.join([kind] * len(args))})")
        return self.emit(f"call {kind} {function}({', '.join(f'{kind} {arg}' for arg in args)})")
