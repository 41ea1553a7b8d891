"""The deterministic schedules. In each equation, n counts from the end of the warm-up."""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from optiframe.base.fields import Count, NonNegative, Positive, PositiveCount
from optiframe.base.ops import Array, Ops, known_zero
from optiframe.schedules.base import Schedule, kind
from optiframe.schedules.clock import Clock


def half_cosine(xp: Ops, x: Array) -> Array:
    """C(x) = (1 + cos(pi x)) / 2, which falls from 1 at x = 0 to 0 at x = 1."""
    return 0.5 + 0.5 * xp.cos(math.pi * x)


class FromPeak(Schedule, frozen=True, kw_only=True):
    peak: float

    @property
    def nominal(self) -> float:
        return self.peak

    def in_periods(self, xp: Ops, n: Array, clock: Clock, period: int, whole: bool) -> Array:
        return self.after_warmup(xp, clock).periods(xp, period)[0] if whole else n / float(period)


class Spanning(FromPeak, frozen=True, kw_only=True):
    """A curve that lasts `steps` counts, the warm-up included: T = steps - warmup_steps."""

    steps: PositiveCount

    @property
    def span(self) -> float:
        return float(self.steps - self.warmup_steps)

    def check(self) -> None:
        super().check()
        if self.span <= 0:
            raise ValueError(
                f"steps ({self.steps}) includes the warm-up, so it must be above "
                f"warmup_steps ({self.warmup_steps})"
            )


class Ending(Spanning, frozen=True, kw_only=True):
    end: float = 0.0

    @property
    def nominal(self) -> float:
        return self.end if known_zero(self.peak) else self.peak

    def levels(self) -> Iterator[float]:
        yield from (self.peak, self.end)

    def remaining(self, xp: Ops, n: Array) -> Array:
        return xp.maximum(self.span - n, 0.0) / self.span


@kind("constant")
class Constant(FromPeak, frozen=True, kw_only=True):
    """peak"""

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        return self.peak


@kind("linear")
class Linear(Ending, frozen=True, kw_only=True):
    """end + (peak - end) max(1 - n/T, 0)"""

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        return self.end + (self.peak - self.end) * self.remaining(xp, n)


@kind("polynomial")
class Polynomial(Ending, frozen=True, kw_only=True):
    """end + (peak - end) max(1 - n/T, 0)^power; `cycle` stretches T to its next multiple."""

    power: Positive = 1.0
    cycle: bool = False

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        span, left = self.span, self.remaining(xp, n)
        if self.cycle:
            before = self.after_warmup(xp, clock).since(xp, 1)
            done, rest = before.periods(xp, int(span))
            left = xp.maximum(span - rest - xp.minimum(n, 1.0), 0.0) / (span * (1 + done))
        return self.end + (self.peak - self.end) * xp.power(left, self.power)


@kind("exponential")
class Exponential(FromPeak, frozen=True, kw_only=True):
    """peak rate^(n/period); `staircase` rounds the exponent down."""

    rate: Positive
    period: PositiveCount = 1
    staircase: bool = False

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        done = self.in_periods(xp, n, clock, self.period, self.staircase)
        return self.peak * grown(xp, self.rate, done)


def grown(xp: Ops, rate: float, times: Array) -> Array:
    # A rate such as 0.99999 loses most of its meaning when rounded to float32; its log does not.
    return xp.exp(xp.minimum(times * math.log(rate), 700.0))


@kind("step")
class Step(FromPeak, frozen=True, kw_only=True):
    """After each period, multiply by `gamma`, or add it if `mode` is additive."""

    gamma: float
    period: PositiveCount = 1
    mode: Literal["multiplicative", "additive"] = "multiplicative"

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        done = self.in_periods(xp, n, clock, self.period, whole=True)
        if self.mode == "additive":
            return self.peak + self.gamma * done
        return self.peak * grown(xp, self.gamma, done)

    def check(self) -> None:
        super().check()
        if self.mode == "multiplicative" and self.gamma <= 0:
            raise ValueError(f"a multiplicative gamma must be above 0, got {self.gamma}")


@kind("inverse_time")
class InverseTime(FromPeak, frozen=True, kw_only=True):
    """peak / (1 + rate n/period); `staircase` rounds n/period down."""

    rate: NonNegative
    period: PositiveCount = 1
    staircase: bool = False

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        done = self.in_periods(xp, n, clock, self.period, self.staircase)
        return self.peak / (1 + self.rate * done)


@kind("inverse_sqrt")
class InverseSqrt(FromPeak, frozen=True, kw_only=True):
    """peak sqrt(timescale / (timescale + n)), with the warm-up's length as the default timescale.

    Vaswani et al. 2017, "Attention Is All You Need". Without a warm-up the default is 10,000.
    """

    timescale: PositiveCount | None = None

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        return self.peak / xp.sqrt(1 + n / float(self.timescale or self.warmup_steps or 10_000))


Shape = Literal["cosine", "linear", "1-sqrt"]


def _fall(xp: Ops, shape: Shape, x: Array) -> Array:
    """A curve of this shape from 1 at x = 0 to 0 at x = 1."""
    return half_cosine(xp, x) if shape == "cosine" else 1 - (x if shape == "linear" else xp.sqrt(x))


@kind("wsd")
class WarmupStableDecay(Ending, frozen=True, kw_only=True):
    """peak, until the last `decay_steps` of `steps` take it to `end`.

    With x the share of the decay that has passed, the height is C(x), 1 - x or 1 - sqrt(x).
    Hu et al. 2024, "MiniCPM"; Haegele et al. 2024, "Scaling Laws and Compute-Optimal Training
    Beyond Fixed Training Durations".
    """

    ratios: ClassVar = Schedule.ratios | {"decay_ratio": "decay_steps"}

    decay_steps: Count
    decay_type: Shape = "cosine"
    warmup_type: Shape = "linear"

    def ramp(self, xp: Ops, x: Array) -> Array:
        return _fall(xp, self.warmup_type, xp.maximum(1 - x, 0.0))

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        elapsed, span = self.after_warmup(xp, clock), int(self.span)
        x = elapsed.since(xp, span - self.decay_steps).value(xp) / float(self.decay_steps or 1)
        height = xp.where(elapsed.reached(xp, span), 0.0, _fall(xp, self.decay_type, x))
        return self.end + (self.peak - self.end) * height

    def check(self) -> None:
        super().check()
        if self.decay_steps > self.span:
            raise ValueError(
                f"the warm-up ({self.warmup_steps}) and the decay ({self.decay_steps}) "
                f"do not fit into {self.steps} steps"
            )
        if self.warmup_type != "linear" and not self.warmup_steps:
            raise ValueError("warmup_type needs warmup_steps")


@kind("piecewise")
class Piecewise(Schedule, frozen=True, kw_only=True):
    """values[i + 1] from boundaries[i] on. Boundaries count the warm-up too."""

    aliases: ClassVar[dict[str, str]] = {}

    boundaries: tuple[Count, ...]
    values: tuple[float, ...]

    @property
    def nominal(self) -> float:
        return max(self.values)

    def levels(self) -> Iterator[float]:
        yield from self.values

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        value, elapsed = self.values[0], self.after_warmup(xp, clock)
        for boundary, later in zip(self.boundaries, self.values[1:], strict=True):
            value = xp.where(elapsed.reached(xp, boundary - self.warmup_steps), later, value)
        return value

    def check(self) -> None:
        super().check()
        if len(self.values) != len(self.boundaries) + 1:
            raise ValueError(
                f"{len(self.boundaries)} boundaries need {len(self.boundaries) + 1} values, "
                f"got {len(self.values)}"
            )
        if any(a >= b for a, b in itertools.pairwise(self.boundaries)):
            raise ValueError(f"boundaries must increase, got {list(self.boundaries)}")
        if self.boundaries and self.boundaries[0] < self.warmup_steps:
            raise ValueError(f"the boundary {self.boundaries[0]} lies inside the warm-up")


@kind("cosine")
class Cosine(Ending, frozen=True, kw_only=True):
    """end + (peak - end) C(2 cycles n/T). After T it stays there, or goes on without `hold`.

    With `restart`, each of the `cycles` falls from the peak, and after T the value is `end`.
    """

    hold: bool = True
    cycles: NonNegative = 0.5
    restart: bool = False

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        if self.restart:  # The nudge keeps a count that is on a restart from rounding to before it.
            begun = xp.floor(self.cycles * (n + 1e-3) / self.span)
            x = xp.where(n < self.span, self.cycles * n / self.span - begun, 1.0)
        else:
            x = 2 * self.cycles * (xp.minimum(n / self.span, 1.0) if self.hold else n / self.span)
        return self.end + (self.peak - self.end) * half_cosine(xp, x)

    def check(self) -> None:
        super().check()
        if self.restart and not self.hold:
            raise ValueError("restart ends after its cycles, so it excludes hold: false")


@kind("cosine_restarts")
class CosineRestarts(FromPeak, frozen=True, kw_only=True):
    """Cosine cycles; cycle i lasts period period_factor^i and has its height times peak_factor^i.

    Loshchilov and Hutter 2017, "SGDR: Stochastic Gradient Descent with Warm Restarts".
    """

    period: PositiveCount
    end: float = 0.0
    period_factor: Annotated[float, Meta(ge=1)] = 1.0
    peak_factor: Positive = 1.0

    def levels(self) -> Iterator[float]:
        yield from (self.peak, self.end)

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        growth, period = self.period_factor, float(self.period)
        if growth == 1:
            cycle, rest = self.after_warmup(xp, clock).periods(xp, self.period)
            x = rest / period
        else:
            # Rounding may put a count that is on a restart just before it: nudge it forward.
            nudged = n + (0.5 if growth.is_integer() else 1e-3)
            cycle = xp.floor(xp.log(1 + nudged / period * (growth - 1)) / math.log(growth))
            length = xp.power(growth, cycle)
            x = (n / period - (length - 1) / (growth - 1)) / length
        height = (self.peak - self.end) * grown(xp, self.peak_factor, cycle)
        return self.end + height * half_cosine(xp, x)


@kind("linear_cosine")
class LinearCosine(Spanning, frozen=True, kw_only=True):
    """peak ((alpha + 1 - x) C(2 periods x) + beta) with x = min(n/T, 1).

    Bello et al. 2017, "Neural Optimizer Search with Reinforcement Learning".
    """

    periods: NonNegative = 0.5
    alpha: float = 0.0
    beta: float = 0.001

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        return self.shifted(xp, n, 0.0)

    def shifted(self, xp: Ops, n: Array, noise: Array) -> Array:
        x = xp.minimum(n / self.span, 1.0)
        wave = half_cosine(xp, 2 * self.periods * x)
        return self.peak * ((self.alpha + 1 - x + noise) * wave + self.beta)
