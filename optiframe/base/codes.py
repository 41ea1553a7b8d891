"""The two compact forms of a slot: bfloat16, and 8 bits with a scale for each block.

Both keep the leading bits of a float32. Rounding to nearest would stall a second moment, whose
decay of 0.1% is less than half a spacing. So a *dither* is added to the bits that are dropped. It
follows from the count of updates, and is the same for all elements, so it needs no random state and
depends on no layout.

A number's *level* is its exponent and the first three bits of its fraction, read as one integer. A
block's *scale* is its largest level minus 127, and each code is a level's distance from the scale.
A signed code has 127 steps, which span a factor of about 60,000, and below them the dither chooses
between the lowest and zero. A positive code has 255 steps and stays at the lowest, so a denominator
never rounds to zero.

Every value is exact in bfloat16, and encoding it again, with any dither, gives the same value.
"""

import dataclasses
import math
from typing import Any

from optiframe.base.ops import Array, Ops

Shape = tuple[int, ...]

DITHERS = 2**16
"""A dither is a whole number below this."""
NEAREST = DITHERS / 2
"""The dither that rounds to nearest."""
_STRIDE = 25033
"""`DITHERS` over the golden ratio squared, whose multiples spread most evenly and fit 31 bits."""
_WINDOW = 128
"""After so many updates the dither jumps ahead. Otherwise a gradient that recurs with some periods,
such as 233, would meet nearly the same dither each time."""
_STEPS, _NEGATIVE = 127.0, -128.0
LEAST_ELEMENTS, LEAST_VECTOR = 4096, 2**16
"""Smaller arrays stay in bfloat16. They weigh little, and the shards of a vector may cut blocks."""
BLOCK, _LEAST_BLOCK = 256, 32
_LANES = 16


def dither(xp: Ops, count: Array) -> Array:
    """The dither of a parameter that has had `count` updates before this one."""
    window = count // _WINDOW % 2**15
    return xp.real((count % DITHERS + window * window + 1) % DITHERS * _STRIDE % DITHERS)


@dataclasses.dataclass(frozen=True)
class Bfloat16:
    def names(self, slot: str) -> tuple[str, ...]:
        """The names of the arrays that hold a slot."""
        return (slot,)

    def encode(self, xp: Ops, x: Array, dither: Array) -> tuple[Array, ...]:
        """The arrays' values, in the dtype of `x`. Each is exact in its array's dtype."""
        return (xp.dither_bfloat16(x, dither),)

    def decode(self, xp: Ops, values: Array) -> Array:
        """The slot, from its arrays in the dtype of the arithmetic."""
        return values


@dataclasses.dataclass(frozen=True)
class EightBits:
    """A block is `size` neighbouring elements. It lies within an array's last `axes` axes."""

    is_signed: bool
    size: int
    axes: int
    unset: float | None = None
    """The one negative value that a positive slot can hold, if it starts from one."""

    @classmethod
    def for_shape(cls, shape: Shape, is_signed: bool, start: float) -> "EightBits | None":
        """The code for an array of this shape, or None if no blocks suit it.

        A block stays within one index of the first axis, where FSDP2 and sparse gradients cut. It
        is a box, so a kernel can walk it in any layout, such as `channels_last`.
        """
        if math.prod(shape) < (LEAST_ELEMENTS if shape[1:] else LEAST_VECTOR):
            return None
        axes, whole = 1, 1
        while axes < len(shape) - 1 and whole * shape[-axes] < _LEAST_BLOCK:
            axes, whole = axes + 1, whole * shape[-axes]
        length = shape[-axes]
        low = [n for n in range(1, math.isqrt(length) + 1) if length % n == 0]
        sizes = [whole * n for n in (*low, *(length // n for n in low))]
        if not (sizes := [size for size in sizes if size >= _LEAST_BLOCK]):
            return None
        size = min(sizes, key=lambda n: (max(n, BLOCK), n % _LANES > 0, -n))
        return cls(is_signed, size, axes, start if start < 0 and not is_signed else None)

    @staticmethod
    def names(slot: str) -> tuple[str, ...]:
        """Neither is the slot's own name, so that no reader can take the codes for its numbers."""
        return f"{slot}_codes", f"{slot}_scales"

    def shape_of_scales(self, shape: Any) -> Shape:
        lead = (-1 if size is None else size for size in shape[: -self.axes])  # Sparse rows.
        return *lead, math.prod(shape[-self.axes :]) // self.size

    def encode(self, xp: Ops, x: Array, dither: Array) -> tuple[Array, ...]:
        shape = self.shape_of_scales(tuple(x.shape))
        blocks, dither = xp.in_blocks(x, (*shape, self.size)), dither * 16 + 8
        sizes = xp.abs(blocks) if self.unset is None else xp.maximum(blocks, 0.0)
        scales = _at_least(xp, xp.to_level(xp.block_max(sizes, shape), dither) - _STEPS, 0.0)
        codes = xp.to_level(blocks, dither) - xp.over_blocks(scales, blocks)
        if self.is_signed:
            # Without a dither below the lowest code, a slow average could never leave zero.
            enough = xp.from_level(scales + 1.0) * xp.cast(1 - dither * 2.0**-20, scales)
            lowest = xp.where(
                sizes > xp.over_blocks(enough, blocks), xp.full(None, 1.0, sizes), 0.0
            )
            codes = xp.where(codes > lowest, codes, lowest)
            codes = xp.where(blocks < 0.0, -codes, codes)
        else:
            codes = _at_least(xp, codes, -_STEPS)
            if self.unset is not None:
                codes = xp.where(blocks < 0.0, _NEGATIVE, codes)
        return _shaped_like(xp, codes, x), xp.reshape(scales, shape)

    def decode(self, xp: Ops, codes: Array, scales: Array) -> Array:
        shape = self.shape_of_scales(tuple(codes.shape))
        blocks = xp.in_blocks(codes, (*shape, self.size))
        scales = xp.over_blocks(xp.reshape(scales, (*shape, 1)), blocks)
        if self.is_signed:
            one = xp.constant(1.0, blocks.dtype, blocks)
            sign = _at_least(xp, xp.where(blocks < one, blocks, one), -1.0)
            x = sign * xp.from_level(scales + xp.abs(blocks))
        else:
            x = xp.from_level(scales + blocks)
            if self.unset is not None:
                x = xp.where(blocks > _NEGATIVE, x, self.unset)
        return _shaped_like(xp, x, codes)


Code = Bfloat16 | EightBits


def _at_least(xp: Ops, x: Array, least: float) -> Array:
    """`maximum` for numbers that are never NaN, which a processor does in one instruction."""
    bound = xp.constant(least, x.dtype, x)
    return xp.where(x > bound, x, bound)


def _shaped_like(xp: Ops, x: Array, like: Array) -> Array:
    return xp.reshape(x, tuple(-1 if size is None else size for size in like.shape))
