"""LLVM IR that converts vectors between float32 and the narrower types, which it holds as integers.

LLVM's own casts would call a runtime library that the process may lack, and the instruction for
bfloat16 flushes subnormal numbers. So these work on the bits.
"""

from collections.abc import Callable

_SIGN, _MAGNITUDE, _EXPONENT = 0x80000000, 0x7FFFFFFF, 0x7F800000
_QUIET_NAN = 0x7FC00000
_HALF_BIAS = (127 - 15) << 23
"""The difference between the exponent biases of float32 and float16, in float32's bits."""


class Conversions:
    """`emit` takes an instruction and returns the name of its result."""

    def __init__(self, emit: Callable[[str], str], width: int, has_f16c: bool) -> None:
        self._emit, self._has_f16c = emit, has_f16c
        self._floats, self._halves, self._words, self._shorts, self._bytes, self._mask = (
            f"<{width} x {kind}>" for kind in ("float", "half", "i32", "i16", "i8", "i1")
        )

    def widen(self, dtype: str, x: str) -> str:
        if dtype in ("int16", "int8"):
            return self._emit(f"sitofp {self._stored(dtype)} {x} to {self._floats}")
        if dtype == "float16" and self._has_f16c:
            half = self._emit(f"bitcast {self._shorts} {x} to {self._halves}")
            return self._emit(f"fpext {self._halves} {half} to {self._floats}")
        bits = self._emit(f"zext {self._shorts} {x} to {self._words}")
        if dtype == "bfloat16":
            return self._value(self._int("shl", bits, 16))
        return self._value(self._from_float16(bits))

    def narrow(self, dtype: str, x: str, is_exact: bool = False) -> str:
        """Round to `dtype`, with ties to even. `is_exact` says that `x` needs no rounding."""
        if dtype == "float16" and self._has_f16c:
            half = self._emit(f"fptrunc {self._floats} {x} to {self._halves}")
            return self._emit(f"bitcast {self._halves} {half} to {self._shorts}")
        if dtype in ("int16", "int8"):
            bits = self._whole(x)
        elif dtype == "bfloat16":
            bits = self._int("lshr", self._bits(x) if is_exact else self._carried(x), 16)
        else:
            bits = self._to_float16(x)
        return self._emit(f"trunc {self._words} {bits} to {self._stored(dtype)}")

    def _stored(self, dtype: str) -> str:
        return self._bytes if dtype == "int8" else self._shorts

    def round(self, dtype: str, x: str) -> str:
        if dtype == "bfloat16":
            return self._value(self._int("and", self._carried(x), 0xFFFF0000))
        return self.widen(dtype, self.narrow(dtype, x))

    def binade(self, x: str) -> str:
        return self._value(self._int("and", self._bits(x), _EXPONENT))

    def dither_bfloat16(self, x: str, dither: str) -> str:
        is_nan = self._emit(f"fcmp uno {self._floats} {x}, {x}")
        bits = self._select(
            is_nan, _QUIET_NAN, self._int("add", self._bits(x), self._whole(dither))
        )
        return self._value(self._int("and", bits, 0xFFFF0000))

    def to_level(self, x: str, dither: str) -> str:
        size = self._int("and", self._bits(x), _MAGNITUDE)
        size = self._select(self._int("icmp slt", size, _QUIET_NAN), size, _QUIET_NAN)
        level = self._int("lshr", self._int("add", size, self._whole(dither)), 20)
        return self._emit(f"sitofp {self._words} {level} to {self._floats}")

    def from_level(self, level: str) -> str:
        return self._value(self._int("shl", self._whole(level), 20))

    def _whole(self, x: str) -> str:
        return self._emit(f"fptosi {self._floats} {x} to {self._words}")

    def remainder(self, x: str, bfloat16: str) -> str:
        """The bits that rounding `x` dropped, as `Half.split` counts them."""
        x, rounded = self._bits(x), self._bits(bfloat16)
        outward, inward = self._int("sub", x, rounded), self._int("sub", rounded, x)
        count = self._select(self._int("icmp slt", rounded, 0), inward, outward)
        count = self._select(
            self._int("icmp sgt", count, 0x7FFE), self._int("sub", count, 1), count
        )
        is_finite = self._int("icmp ne", self._int("and", rounded, _EXPONENT), _EXPONENT)
        count = self._select(is_finite, count, 0)
        return self.widen("int16", self._emit(f"trunc {self._words} {count} to {self._shorts}"))

    def _carried(self, x: str) -> str:
        """Bits whose upper half is `x` as a bfloat16. A NaN skips the carry, which may ruin it."""
        is_nan = self._emit(f"fcmp uno {self._floats} {x}, {x}")
        return self._select(is_nan, _QUIET_NAN, self._carry(self._bits(x), 16))

    def _carry(self, bits: str, dropped: int) -> str:
        """Add a carry, so that dropping the low bits rounds to nearest, with ties to even."""
        odd = self._int("and", self._int("lshr", bits, dropped), 1)
        return self._int("add", self._int("add", bits, 2 ** (dropped - 1) - 1), odd)

    def _from_float16(self, bits: str) -> str:
        size = self._int("and", bits, 0x7FFF)
        moved = self._int("shl", size, 13)
        units = self._emit(f"sitofp {self._words} {size} to {self._floats}")
        subnormal = self._bits(
            self._emit(f"fmul {self._floats} {units}, splat (float {2**-24:.20e})")
        )
        normal, special = self._int("add", moved, _HALF_BIAS), self._int("or", moved, _EXPONENT)
        result = self._select(self._int("icmp slt", size, 0x0400), subnormal, normal)
        result = self._select(self._int("icmp slt", size, 0x7C00), result, special)
        return self._int("or", result, self._int("and", self._int("shl", bits, 16), _SIGN))

    def _to_float16(self, x: str) -> str:
        bits = self._bits(x)
        size = self._int("and", bits, _MAGNITUDE)
        # Beside 0.5, float32 is spaced as float16's subnormal numbers are, so the sum rounds.
        beside_half = self._emit(f"fadd {self._floats} {self._value(size)}, splat (float 0.5)")
        subnormal = self._int("and", self._bits(beside_half), 0xFFFF)
        normal = self._int("lshr", self._carry(self._int("sub", size, _HALF_BIAS), 13), 13)
        special = self._select(self._int("icmp sgt", size, _EXPONENT), 0x7E00, 0x7C00)
        result = self._select(self._int("icmp slt", size, (127 - 14) << 23), subnormal, normal)
        result = self._select(self._int("icmp slt", size, (127 + 16) << 23), result, special)
        return self._int("or", result, self._int("lshr", self._int("and", bits, _SIGN), 16))

    def _bits(self, x: str) -> str:
        return self._emit(f"bitcast {self._floats} {x} to {self._words}")

    def _value(self, bits: str) -> str:
        return self._emit(f"bitcast {self._words} {bits} to {self._floats}")

    def _int(self, operation: str, a: str, b: str | int) -> str:
        return self._emit(f"{operation} {self._words} {a}, {_operand(b)}")

    def _select(self, condition: str, a: str | int, b: str | int) -> str:
        choices = ", ".join(f"{self._words} {_operand(x)}" for x in (a, b))
        return self._emit(f"select {self._mask} {condition}, {choices}")


def _operand(x: str | int) -> str:
    return x if isinstance(x, str) else f"splat (i32 {x - 2 * (x & _SIGN)})"
