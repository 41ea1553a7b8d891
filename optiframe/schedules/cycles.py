"""Smith's schedules, which rise and fall. With `peak` as the lowest level, they suit a momentum."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from optiframe.base.fields import Fraction, NonNegative, Positive, join, read
from optiframe.base.ops import Array, Ops
from optiframe.base.traced import Traced
from optiframe.errors import SpecError
from optiframe.schedules.base import Schedule, kind
from optiframe.schedules.clock import Clock
from optiframe.schedules.curves import FromPeak, Spanning, grown, half_cosine


@kind("one_cycle")
class OneCycle(Spanning, frozen=True, kw_only=True):
    """From `start` to `peak` at n = pct_start T - 1, and to `end` at n = T - 1, where it stays.

    With `three_phase`, it first goes back to `start` in as many counts as it rose.
    Smith and Topin 2019, "Super-Convergence"; the phases are those of torch's OneCycleLR.

    `start` defaults to peak / `div_factor` (25), and `end` to start / `final_div_factor` (1e4).
    """

    aliases: ClassVar[dict[str, str]] = {"max_lr": "peak", "total_steps": "steps"}
    divisors: ClassVar = {
        "div_factor": ("start", "peak", 25.0),
        "final_div_factor": ("end", "start", 1e4),
    }
    """Keys that divide one level to give another: key -> (result, dividend, default)."""

    start: float
    end: float
    pct_start: Fraction = 0.3
    anneal_strategy: Literal["cos", "linear"] = "cos"
    three_phase: bool = False

    @classmethod
    def read(cls, data: dict[str, Any], path: str, **ready: Any) -> Schedule:
        data = dict(data)
        for key, (level, whole, default) in cls.divisors.items():
            if key in data and level in data:
                raise SpecError(f"{join(path, key)}: give it or {level}, not both.")
            divisor = read(data.pop(key, default), Positive, join(path, key))
            if isinstance(given := data.get(whole), Traced):
                data.setdefault(level, Traced(given.array / divisor))
            elif given is not None:
                data.setdefault(level, read(given, float, join(path, whole)) / divisor)
        return super().read(data, path)

    def levels(self) -> Iterator[float]:
        yield from (self.start, self.peak, self.end)

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        rise = self.pct_start * self.span - 1
        back = [(2 * rise, self.start)] if self.three_phase else []
        value, (begin, level) = self.start, (0.0, self.start)
        for stop, target in ((rise, self.peak), *back, (self.span - 1, self.end)):
            x = xp.minimum((n - begin) / (stop - begin), 1.0) if stop > begin else 1.0
            left = half_cosine(xp, x) if self.anneal_strategy == "cos" else 1 - x
            value = xp.where(n >= min(begin, stop), target + (level - target) * left, value)
            begin, level = stop, target
        return value

    def check(self) -> None:
        super().check()
        if self.three_phase and 2 * self.pct_start * self.span - 2 >= self.span - 1:
            raise ValueError("three_phase needs a pct_start of at most 0.5")
        if self.pct_start == 1:
            raise ValueError("pct_start must be below 1")


@kind("cyclic")
class Cyclic(FromPeak, frozen=True, kw_only=True):
    """base + (peak - base) s y, where y rises from 0 to 1 and falls back in straight lines.

    s is 1 (`triangular`), 2^(1 - i) (`triangular2`) or gamma^i (`exp_range`). By `scale_mode`, i is
    the `cycle`, from 1, or n (`iterations`, the default of `exp_range`).
    Smith 2017, "Cyclical Learning Rates for Training Neural Networks".
    """

    aliases: ClassVar[dict[str, str]] = {"max_lr": "peak", "base_lr": "base"}

    base: float
    step_size_up: Positive = 2000.0
    step_size_down: NonNegative | None = None
    mode: Literal["triangular", "triangular2", "exp_range"] = "triangular"
    gamma: Positive = 1.0
    scale_mode: Literal["cycle", "iterations"] | None = None

    def levels(self) -> Iterator[float]:
        yield from (self.base, self.peak)

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        up = self.step_size_up
        down = up if self.step_size_down is None else self.step_size_down
        if (period := up + down).is_integer():
            done, rest = self.after_warmup(xp, clock).periods(xp, int(period))
        else:
            done = xp.floor(n / period)
            rest = n - done * period
        y = xp.minimum(rest / up, (period - rest) / down) if down else rest / up
        by_cycle = self.scale_mode == "cycle" if self.scale_mode else self.mode != "exp_range"
        i = done + 1 if by_cycle else n
        if self.mode == "exp_range":
            y = y * grown(xp, self.gamma, i)
        elif self.mode == "triangular2":
            y = y * grown(xp, 0.5, i - 1)
        return self.base + (self.peak - self.base) * y

    def check(self) -> None:
        super().check()
        if self.gamma != 1 and self.mode != "exp_range":
            raise ValueError("gamma needs mode: exp_range")
