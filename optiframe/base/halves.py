"""A float32 number as a 16-bit float and a 16-bit remainder.

The remainder is what rounding to nearest-even dropped, in 65536ths of the step between 16-bit
floats. Being relative, it is at most half a step of whichever weight it is joined with.

A second bfloat16 number, as in Kahan's sum, would hold 8 more bits, and this holds 16. For bfloat16
that is a float32 exactly, except that about one value in 131,072 is off in its last bit; for
float16 it is from 2^-17 upwards. A clamp sees only the rounded weight, so with its remainder one
at its limit may be half a step beyond it.
"""

from typing import Any, NamedTuple

from optiframe.base.ops import Array, Ops

_TIE = 32768.0
"""Half a step. int16 ends one short of it, so 32767 stands for it, and is itself kept as 32766."""


class Half(NamedTuple):
    """A 16-bit floating-point type."""

    name: str
    unit: float
    """Of the remainder, for numbers from 1 to 2."""
    least_binade: float
    """Below it, the steps get no finer."""

    @property
    def epsilon(self) -> float:
        """The step between its numbers from 1 to 2."""
        return self.unit * 2 * _TIE

    @property
    def has_subnormals(self) -> bool:
        """Where float32 is still normal."""
        return self.least_binade > 2.0**-126

    def rounded(self, xp: Ops, x: Array) -> Array:
        """The nearest value of this type, in float32."""
        return getattr(xp, f"round_{self.name}")(x)

    def joined(self, xp: Ops, weight: Array, remainder: Array) -> Array:
        """In float32."""
        weight, count = xp.widen(weight), xp.widen(remainder)
        fraction = xp.where(count > _TIE - 2, _TIE, count) * self.unit
        # A weight that was rounded up to a power of two came from the binade below.
        binade = xp.binade(weight + fraction * xp.abs(weight))
        if self.has_subnormals:
            binade = xp.maximum(binade, self.least_binade)
        return weight + fraction * xp.minimum(binade, 2.0**127)  # Infinity stays infinite.

    def split(self, xp: Ops, x: Array) -> tuple[Array, Array]:
        """The weight and its remainder, still in float32. Where the weight is not finite, 0."""
        weight = self.rounded(xp, x)
        count = (x - weight) / xp.maximum(xp.binade(x), self.least_binade) * (1 / self.unit)
        if self.has_subnormals:
            count = xp.floor(count + 0.5)
        count = xp.where(xp.abs(count) <= _TIE, count, 0.0)
        return weight, xp.where(count > _TIE - 2, count - 1, count)


HALVES = {
    "bfloat16": Half("bfloat16", 2.0**-23, 2.0**-126),
    "float16": Half("float16", 2.0**-26, 2.0**-14),
}


def half_of(dtype: Any) -> Half | None:
    """For any framework's dtype, or its name. None if it is not a 16-bit float."""
    return HALVES.get(str(getattr(dtype, "name", dtype)).rpartition(".")[2])
