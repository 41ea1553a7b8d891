"""LLVM IR for a graph's operations. It has no fast-math, so each element rounds the same way."""

import functools
import math
import struct
from collections.abc import Callable, Sequence

from optiframe.compiler.program import CODING, CONDITIONS
from optiframe_torch.step.llvm.conversions import Conversions

REMAINDER = "bfloat16_remainder"
LARGEST_SIZE = "largest_size"
"""`maximum` of absolute values. Their bits are in the same order, and a NaN's are the largest."""
ROUNDINGS = {"round_bfloat16": "bfloat16", "round_float16": "float16"}
_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTRINSICS = {"abs": "fabs", "power": "pow"}
_LN2_HIGH = 0.693359375
"""The first bits of log(2). Its product with any exponent is exact."""


class Code:
    """The body of one function."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()

    def emit(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name


class Vectors:
    """Operations on vectors of one width and element type. A comparison gives a mask."""

    def __init__(self, code: Code, width: int, element: str, has_f16c: bool = False) -> None:
        self._code, self.emit, self.width, self.element = code, code.emit, width, element
        self.kind, self._mask = f"<{width} x {element}>", f"<{width} x i1>"
        self.convert = Conversions(code.emit, width, has_f16c)
        self._flags, self._never_nan = set[str](), set[str]()

    def splat(self, value: str | float) -> str:
        if not isinstance(value, str):  # LLVM takes a float's constant as the bits of a double.
            exact = (
                value
                if self.element == "double"
                else struct.unpack("f", struct.pack("f", value))[0]
            )
            return f"splat ({self.element} 0x{struct.pack('>d', exact).hex()})"
        first = self.emit(f"insertelement {self.kind} poison, {self.element} {value}, i64 0")
        return self.shuffled(first, [0] * self.width)

    def shuffled(self, x: str, lanes: Sequence[int]) -> str:
        order = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.emit(f"shufflevector {self.kind} {x}, {self.kind} poison, {order}")

    def resized(self, x: str, old: str, new: str) -> str:
        """Convert a vector between float and double."""
        cast = "fpext" if new == "double" else "fptrunc"
        wanted = f"{cast} <{self.width} x {old}> {x} to <{self.width} x {new}>"
        return x if old == new else self.emit(wanted)

    def number(self, x: str) -> str:
        """`x` as a number. A mask becomes zeros and ones."""
        return self.emit(f"uitofp {self._mask} {x} to {self.kind}") if x in self._flags else x

    def _flag(self, instruction: str) -> str:
        self._flags.add(result := self.emit(instruction))
        return result

    def _select(self, condition: str, a: str, b: str) -> str:
        return self.emit(f"select {self._mask} {condition}, {self.kind} {a}, {self.kind} {b}")

    def __call__(self, name: str, *operands: str | float) -> str:
        args = [x if isinstance(x, str) else self.splat(x) for x in operands]
        count, kind = CONDITIONS.get(name, 0), self.kind
        flags = [
            x if x in self._flags else self._flag(f"fcmp une {kind} {x}, zeroinitializer")
            for x in args[:count]
        ]
        args = [*map(self.number, args[count:])]
        if name == "logical_and":
            return self._flag(f"and {self._mask} {flags[0]}, {flags[1]}")
        if name == "logical_not":
            return self._flag(f"icmp eq {self._mask} {flags[0]}, zeroinitializer")
        a, b = args[0], args[-1]
        if name == "where":
            return self._select(flags[0], a, b)
        if name in _ARITHMETIC:
            return self.emit(f"{_ARITHMETIC[name]} {kind} {a}, {b}")
        if name in ("lt", "le", "gt", "ge", "eq"):
            return self._flag(f"fcmp o{name} {kind} {a}, {b}")
        if name in ROUNDINGS:
            return self.convert.round(ROUNDINGS[name], a)
        if name == REMAINDER:
            return self.convert.remainder(a, b)
        if name in CODING:
            coded = getattr(self.convert, name)(
                *(self.resized(x, self.element, "float") for x in args)
            )
            return self.resized(coded, "float", self.element)
        if name == LARGEST_SIZE:
            whole = f"<{self.width} x {self._bits[0]}>"
            x, y = (self.emit(f"bitcast {kind} {each} to {whole}") for each in args)
            is_larger = self.emit(f"icmp sgt {whole} {x}, {y}")
            best = self.emit(f"select {self._mask} {is_larger}, {whole} {x}, {whole} {y}")
            return self.emit(f"bitcast {whole} {best} to {kind}")
        if name == "binade":
            self._never_nan.add(binade := self.convert.binade(a))
            return binade
        if name == "neg":
            return self.emit(f"fneg {kind} {a}")
        if name in ("maximum", "minimum"):  # A NaN on either side comes through, as in NumPy.
            best = self._select(self("gt" if name == "maximum" else "lt", a, b), a, b)
            if a in self._never_nan:
                return best
            return self._select(self.emit(f"fcmp uno {kind} {a}, {a}"), a, best)
        if name == "sign":
            return self(
                "where", self("lt", a, 0.0), -1.0, self("where", self("gt", a, 0.0), 1.0, a)
            )
        by_library = functools.partial(self._intrinsic, _INTRINSICS.get(name, name), *args)
        is_float = self.element == "float"
        if name == "power":  # The usual exponent, 0.5, is as cheap as a square root.
            other = functools.partial(self._by_logs, a, b) if is_float else by_library
            return self._either(self("eq", b, 0.5), lambda: self("sqrt", a), other)
        if name == "cos" and is_float:
            return self._either(self("lt", self("abs", a), 1e6), lambda: self._cos(a), by_library)
        if name in ("exp", "log") and is_float:
            return self._exp(a) if name == "exp" else self._log(a)
        return by_library()

    def _intrinsic(self, name: str, *args: str) -> str:
        kind, bits = self.kind, 32 if self.element == "float" else 64
        function = f"@llvm.{name}.v{self.width}f{bits}"
        self._code.declarations.add(f"declare {kind} {function}({', '.join([kind] * len(args))})")
        return self.emit(f"call {kind} {function}({', '.join(f'{kind} {arg}' for arg in args)})")

    def _either(self, mask: str, usual: Callable[[], str], other: Callable[[], str]) -> str:
        """`usual` if the mask is set in every lane. Only one of the two runs."""
        lines, width, at = self._code.lines, self.width, f"either{len(self._code.lines)}"
        bits = self.emit(f"bitcast {self._mask} {mask} to i{width}")
        is_usual = self.emit(f"icmp eq i{width} {bits}, -1")
        likely = '!prof !{!"branch_weights", i32 1000, i32 1}'
        lines += [f"br i1 {is_usual}, label %{at}.0, label %{at}.1, {likely}"]
        results = []
        for number, compute in enumerate((usual, other)):
            lines.append(f"{at}.{number}:")
            results.append(f"[{compute()}, %{at}.{number}]")
            lines.append(f"br label %{at}")
        lines.append(f"{at}:")
        return self.emit(f"phi {self.kind} {', '.join(results)}")

    # LLVM would call the C library for each element. These series are exact enough for float32.
    def _by_logs(self, x: str, y: str) -> str:
        """A power of floats, in doubles, since the exponent amplifies the logarithm's error."""
        wide = Vectors(self._code, self.width, "double")
        base, exponent = (self.resized(each, "float", "double") for each in (self("abs", x), y))
        size = wide._exp(wide("mul", exponent, wide._log(base)))
        size = self.resized(size, "double", "float")
        size = self("where", self("eq", y, 0.0), 1.0, self("where", self("eq", x, 1.0), 1.0, size))
        half = self("mul", y, 0.5)
        signed = self("where", self("eq", self("floor", half), half), size, self("neg", size))
        signed = self("where", self("eq", self("floor", y), y), signed, math.nan)
        return self("where", self("lt", x, 0.0), signed, size)

    def _cos(self, x: str) -> str:
        """sin(2 pi (1/4 - |t|)), where t is the distance from a whole number of turns."""
        wide = Vectors(self._code, self.width, "double")
        turns = wide("mul", self.resized(x, "float", "double"), 0.5 / math.pi)
        turns = wide("abs", wide("sub", turns, wide("floor", wide("add", turns, 0.5))))
        angle = self.resized(wide("mul", wide("sub", 0.25, turns), 2 * math.pi), "double", "float")
        coefficients = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
        return self("mul", angle, self._series(self("mul", angle, angle), coefficients))

    def _series(self, x: str, coefficients: Sequence[float]) -> str:
        last, *rest = map(self.splat, reversed(coefficients))
        return functools.reduce(lambda total, c: self("add", self("mul", total, x), c), rest, last)

    @property
    def _bits(self) -> tuple[str, int, int]:
        """The integers of the same size, the bits of the fraction, and the exponent's bias."""
        return ("i32", 23, 127) if self.element == "float" else ("i64", 52, 1023)

    def _exp(self, x: str) -> str:
        """2^n exp(x - n log 2). The power is two factors, so that it may overflow or underflow."""
        (integer, fraction, bias), whole = self._bits, f"<{self.width} x {self._bits[0]}>"
        near = self("where", self("gt", x, -110.0), self("minimum", x, 90.0), -110.0)
        n = self("floor", self("add", self("mul", near, 1 / math.log(2)), 0.5))
        rest = self("sub", near, self("mul", n, _LN2_HIGH))
        rest = self("sub", rest, self("mul", n, math.log(2) - _LN2_HIGH))
        result = self._series(rest, [1 / math.factorial(power) for power in range(9)])
        half = self("floor", self("mul", n, 0.5))
        for part in (half, self("sub", n, half)):
            bits = self.emit(
                f"fptosi {self.kind} {self('add', part, float(bias))} to <{self.width} x i32>"
            )
            if integer == "i64":
                bits = self.emit(f"zext <{self.width} x i32> {bits} to {whole}")
            bits = self.emit(f"shl {whole} {bits}, splat ({integer} {fraction})")
            result = self("mul", result, self.emit(f"bitcast {whole} {bits} to {self.kind}"))
        return self("where", self("eq", x, x), result, x)

    def _log(self, x: str) -> str:
        """n log 2 + 2 artanh((m - 1)/(m + 1)), where x = 2^n m and m is near 1."""
        (integer, fraction, bias), whole = self._bits, f"<{self.width} x {self._bits[0]}>"
        is_tiny = self("lt", x, 2.0**-100)
        normal = self("where", is_tiny, self("mul", x, 2.0**40), x)
        bits = self.emit(f"bitcast {self.kind} {normal} to {whole}")
        least = int((bias - 1 + math.sqrt(2) - 1) * 2**fraction)  # About the bits of sqrt(1/2).
        n = self.emit(f"sub {whole} {bits}, splat ({integer} {least})")
        n = self.emit(f"ashr {whole} {n}, splat ({integer} {fraction})")
        scale = self.emit(f"shl {whole} {n}, splat ({integer} {fraction})")
        m = self.emit(f"bitcast {whole} {self.emit(f'sub {whole} {bits}, {scale}')} to {self.kind}")
        if integer == "i64":
            n = self.emit(f"trunc {whole} {n} to <{self.width} x i32>")
        n = self.emit(f"sitofp <{self.width} x i32> {n} to {self.kind}")
        n = self("sub", n, self("where", is_tiny, 40.0, 0.0))
        s = self("div", self("sub", m, 1.0), self("add", m, 1.0))
        result = self("mul", s, self._series(self("mul", s, s), [2 / k for k in range(1, 13, 2)]))
        result = self("add", result, self("mul", n, math.log(2) - _LN2_HIGH))
        result = self("add", result, self("mul", n, _LN2_HIGH))
        special = self("where", self("eq", x, 0.0), -math.inf, math.nan)
        result = self("where", self("lt", x, math.inf), result, x)
        return self("where", self("gt", x, 0.0), result, special)
