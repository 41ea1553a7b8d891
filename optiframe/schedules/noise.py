"""The random schedules. Noise is a hash of the seed and the count, so it needs no state."""

import hashlib
import math
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta

from optiframe.base.fields import Count, NonNegative
from optiframe.base.ops import Array, Ops, known
from optiframe.schedules.base import Schedule, kind
from optiframe.schedules.clock import LIMB, Clock
from optiframe.schedules.curves import LinearCosine

_HALF = 2**15
_PRIME = 32749
_DIGIT = 2.0**12
ROUNDS = 6


def uniform(xp: Ops, index: Array, seed: int, stream: int = 0) -> Array:
    """A number in (0, 1) for each integer index; it repeats after 2^30 indices.

    A Feistel network with a cubic round function. Every product stays below 2^31 and the result
    has 23 bits, so each backend computes it exactly, even with 32-bit types.
    """
    digest = hashlib.sha256(f"{seed}/{stream}".encode()).digest()
    index = index % LIMB
    left, right = index // _HALF, index % _HALF
    for at in range(0, 12, 2):
        x = (right + int.from_bytes(digest[at : at + 2], "little")) % _PRIME
        left, right = right, (left + x * x % _PRIME * (x + 12345) % _PRIME) % _HALF
    return (xp.real(left * 256 + right // 128) + 0.5) / 2**23


def normal(xp: Ops, index: Array, seed: int) -> Array:
    """A standard normal number for each index, by the Box-Muller transform."""
    radius = xp.sqrt(-2 * xp.log(uniform(xp, index, seed, 1)))
    return radius * xp.cos(2 * math.pi * uniform(xp, index, seed, 2))


def keys(xp: Ops, index: Array, seed: int) -> list[Array]:
    """The round keys for `normals`: multiples of 2^-12 in [0, 1) that differ for each index."""
    found = []
    for stream in range(3, 3 + ROUNDS // 2):
        high = xp.floor(scaled := uniform(xp, index, seed, stream) * _DIGIT)
        found += [high / _DIGIT, xp.floor((scaled - high) * _DIGIT) / _DIGIT]
    return found


def normals(xp: Ops, places: Array, round_keys: Sequence[Array]) -> Array:
    """A standard normal number for each of the whole numbers `places`, which are below 2^24.

    A Feistel network on two fractions of 12 bits, whose round function is the middle of a square.
    It is exact in float32 and needs only `floor`, so it can be part of any kernel.
    """

    def fraction(x: Array) -> Array:
        return x - xp.floor(x)

    scaled = places * (1 / _DIGIT)
    halves = [xp.floor(scaled) * (1 / _DIGIT), fraction(scaled)]
    for key in round_keys:
        x = fraction(halves[-1] + key)
        halves.append(fraction(halves[-2] + xp.floor(x * x * (64 * _DIGIT)) * (1 / _DIGIT)))
    fine, coarse, angle = halves[-3:]  # The network permutes, so the last two are independent.
    radius = xp.sqrt(-2 * xp.log(1 - coarse - fine * (1 / _DIGIT)))
    return radius * xp.cos(2 * math.pi * angle)


@kind("noisy_linear_cosine")
class NoisyLinearCosine(LinearCosine, frozen=True, kw_only=True):
    """linear_cosine with noise of variance initial_variance / (1 + n)^variance_decay on 1 - x."""

    initial_variance: NonNegative = 1.0
    variance_decay: NonNegative = 0.55
    seed: Count = 0

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        age = 1 + xp.minimum(n, self.span)
        spread = xp.sqrt(self.initial_variance / xp.power(age, self.variance_decay))
        return self.shifted(xp, n, spread * normal(xp, clock.low, self.seed))


@kind("random")
class Random(Schedule, frozen=True, kw_only=True):
    """A fresh draw at each count: uniform on (low, high), or normal with `mean` and `std`."""

    aliases: ClassVar[dict[str, str]] = {}

    distribution: Literal["uniform", "normal"] = "uniform"
    low: float | None = None
    high: float | None = None
    mean: float | None = None
    std: NonNegative | None = None
    seed: Count = 0

    @property
    def nominal(self) -> float:
        return self.high or self.mean or self.std or 0.0

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        if self.low is not None and self.high is not None:
            return self.low + (self.high - self.low) * uniform(xp, clock.low, self.seed)
        return self.mean + self.std * normal(xp, clock.low, self.seed)

    def check(self) -> None:
        super().check()
        needed = ("low", "high") if self.distribution == "uniform" else ("mean", "std")
        given = tuple(k for k in ("low", "high", "mean", "std") if getattr(self, k) is not None)
        if given != needed:
            raise ValueError(
                f"a {self.distribution} distribution takes {' and '.join(needed)}, "
                f"got {', '.join(given) or 'neither'}"
            )
        if self.low is not None and self.high is not None and self.low > self.high:
            raise ValueError(f"low ({self.low}) is above high ({self.high})")


@kind("ornstein_uhlenbeck")
class OrnsteinUhlenbeck(Schedule, frozen=True, kw_only=True):
    """x(0) = mean, x(n + 1) = x(n) + theta (mean - x(n)) + sigma z(n), with z standard normal.

    Uhlenbeck and Ornstein 1930. The recursion is summed over as many past counts as still matter
    in float64, so the value depends on the count alone, not on when it was last asked for.
    """

    aliases: ClassVar[dict[str, str]] = {"mu": "mean"}

    mean: float
    sigma: NonNegative
    theta: Annotated[float, Meta(ge=1e-3, le=1)] = 0.15
    absolute: bool = False
    seed: Count = 0

    @property
    def nominal(self) -> float:
        return self.mean or self.sigma

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        keep = 1 - self.theta
        past = np.arange(math.ceil(math.log(1e-17) / math.log(keep)) if keep else 1)
        if known(n):
            noise = normal(Ops(), clock.low - 1 - past, self.seed)
            drift = float(np.sum((keep**past * noise)[past < n]))
        else:
            ages = xp.constant(past, xp.integer, n)
            noise = normal(xp, clock.low[..., None] - 1 - ages, self.seed)
            terms = xp.constant(keep**past, xp.wide, n) * noise
            drift = xp.sum(xp.where(xp.real(ages) < n[..., None], terms, 0.0), -1)[..., 0]
        value = self.mean + self.sigma * drift
        return xp.abs(value) if self.absolute else value
