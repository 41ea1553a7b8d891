"""A float32 number as a 16-bit float and a 16-bit remainder.

The remainder is what rounding to nearest-even dropped, in 65536ths of the step between 16-bit
floats. Being relative, it is at most half a step of whichever weight it is joined with.

The remainder adds 16 bits, where a second bfloat16 number, as in Kahan's sum, would add 8. The pair
holds a float32 exactly, except that about one value in 131,072 is off in its last bit. For float16
that is true from 2^-17 upwards. A clamp sees only the rounded weight, so a weight at its limit may
lie half a step beyond it once the remainder is added.
"""

from typing import Any, NamedTuple

from optiframe.base.ops import Array, Ops

_TIE = 32768.0
"""Half a step. int16 cannot hold it, so it is stored as 32767, and 32767 is stored as 32766."""


class Half(NamedTuple):
    """A 16-bit floating-point type."""

    name: str
    unit: float
    """What a remainder of 1 is worth, for numbers from 1 to 2."""
    least_binade: float
    """The power of two below which the steps get no finer."""

    @property
    def epsilon(self) -> float:
        """The step between its numbers from 1 to 2."""
        return self.unit * 2 * _TIE

    @property
    def has_subnormals(self) -> bool:
        """Whether this type has subnormal numbers in a range where float32 is still normal."""
        return self.least_binade > 2.0**-126

    def rounded(self, xp: Ops, x: Array) -> Array:
        """The nearest value of this type, in float32."""
        return getattr(xp, f"round_{self.name}")(x)

    def joined(self, xp: Ops, weight: Array, remainder: Array) -> Array:
        """The float32 number that a weight and its remainder stand for."""
        weight, count = xp.widen(weight), xp.widen(remainder)
        fraction = xp.where(count > _TIE - 2, _TIE, count) * self.unit
        # A weight that was rounded up to a power of two came from the binade below.
        binade = xp.binade(weight + fraction * xp.abs(weight))
        if self.has_subnormals:
            binade = xp.maximum(binade, self.least_binade)
        return weight + fraction * xp.minimum(binade, 2.0**127)  # Infinity stays infinite.

    def split(self, xp: Ops, x: Array) -> tuple[Array, Array]:
        """The weight and its remainder, both in float32. A non-finite weight's remainder is 0."""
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
    """The `Half` for any framework's dtype or its name. None if that is not a 16-bit float."""
    return HALVES.get(str(getattr(dtype, "name", dtype)).rpartition(".")[2])
