"""Counts that stay exact with 32-bit numbers, which is all that JAX has by default.

The run's counts and the schedules' boundaries are exact up to 2^52. What stays at float32's
precision is the place of a restart under `period_factor`, or with a period above 2^30.
"""

from typing import NamedTuple

from optiframe.base.ops import Array, Ops, known_zero

LIMB = 2**30
INT32_MAX = 2**31 - 1


class Clock(NamedTuple):
    """The count `high * LIMB + low`."""

    low: Array
    high: Array = 0

    def value(self, xp: Ops) -> Array:
        return xp.real(self.high) * float(LIMB) + xp.real(self.low)

    def plus(self, amount: Array) -> "Clock":
        """The sum, with `low` in [0, LIMB), so that it is negative exactly if `high` is."""
        low = self.low % LIMB + amount % LIMB
        return Clock(low % LIMB, self.high + self.low // LIMB + amount // LIMB + low // LIMB)

    def reached(self, xp: Ops, count: int) -> Array:
        return self.plus(-count).high >= 0 if xp.narrow else self.value(xp) >= count

    def since(self, xp: Ops, count: int) -> "Clock":
        """The count that has passed since `count`, or 0 before it is reached."""
        return self.plus(-count).at_least_0(xp) if count else self

    def after(self, xp: Ops, start: "Clock") -> "Clock":
        """`since`, for a count that may be traced."""
        return Clock(self.low - start.low, self.high - start.high).plus(0).at_least_0(xp)

    def at_least_0(self, xp: Ops) -> "Clock":
        """For the result of `plus`, 0 in place of a negative count."""
        return Clock(self.low * xp.count(self.high >= 0), xp.maximum(self.high, 0))

    def remainder(self, xp: Ops, period: int) -> Array:
        """The count modulo a period of at most INT32_MAX."""
        low, share = self.low % period, LIMB % period
        if known_zero(self.high):
            return low
        # The products may overflow, but their difference is near the period, and so is exact.
        wholes = xp.count(xp.floor(xp.real(self.high) * (share / period)))
        return ((self.high * share - wholes * period) % period - period + low) % period

    def periods(self, xp: Ops, period: int) -> tuple[Array, Array]:
        """How many whole periods have passed, and how much of the next."""
        n = self.value(xp)
        if xp.narrow and period <= INT32_MAX:
            rest = xp.real(self.remainder(xp, period))
            return xp.floor((n - rest) / period + 0.5), rest
        # The half keeps a boundary in place when a compiler divides by multiplying with 1/period.
        whole = xp.floor((n + 0.5) / float(period))
        return whole, n - whole * float(period)
