"""What generated kernels call. Triton's interpreter has no libdevice, so none of this uses it."""

import triton
import triton.language as tl


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """x to the power y, for float64 numbers."""
    size = tl.where(y == 0.0, 1.0, tl.where(x == 1.0, 1.0, tl.exp(y * tl.log(tl.abs(x)))))
    size = tl.where(y == 1.0, tl.abs(x), size)
    signed = tl.where(tl.floor(y * 0.5) == y * 0.5, size, -size)
    return tl.where(x < 0.0, tl.where(tl.floor(y) == y, signed, tl.log(x)), size)


@triton.jit
def bfloat16_bits(x: tl.tensor) -> tl.tensor:
    """Bits whose upper half is `x` rounded to bfloat16. The interpreter's own cast truncates."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x != x, 0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1)) & -65536


@triton.jit
def dither_bfloat16(x: tl.tensor, dither: tl.tensor) -> tl.tensor:
    bits = x.to(tl.float32).to(tl.int32, bitcast=True) + dither.to(tl.int32)
    return (tl.where(x != x, 0x7FC00000, bits) & -65536).to(tl.float32, bitcast=True).to(x.dtype)


@triton.jit
def to_level(x: tl.tensor, dither: tl.tensor) -> tl.tensor:
    size = tl.minimum(x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0x7FC00000)
    return ((size + dither.to(tl.int32)) >> 20).to(x.dtype)


@triton.jit
def from_level(level: tl.tensor) -> tl.tensor:
    return (level.to(tl.int32) << 20).to(tl.float32, bitcast=True).to(level.dtype)


@triton.jit
def largest(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The maximum along an axis. A NaN comes through, which it does not in Triton's own."""
    return tl.max(x, axis) + tl.sum(tl.where(x != x, x, 0.0), axis)


@triton.jit
def total(cells: tl.tensor, count: tl.tensor, stride: tl.tensor, lanes: tl.constexpr) -> tl.tensor:
    """The sum of `count` float64 cells, always in the same order."""
    sums = tl.zeros([lanes], tl.float64)
    done = count * 0
    while done < count:
        at = done + tl.arange(0, lanes)
        sums += tl.load(cells + at * stride, mask=at < count, other=0.0)
        done += lanes
    return tl.sum(sums, 0)
