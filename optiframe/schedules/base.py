"""What all schedules share: the unit, warm-up and bounds."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

from optiframe.errors import SpecError
from optiframe.fields import Count, Options, read_options
from optiframe.ops import Array, Ops

UNITS = ("updates", "timesteps", "episodes", "tokens")
LIMB = 2**30


class Clock(NamedTuple):
    """A count held as `high * LIMB + low`, since JAX has only 32-bit integers by default."""

    low: Array
    high: Array = 0

    def value(self, xp: Ops) -> Array:
        return xp.real(self.high) * float(LIMB) + xp.real(self.low)


class Schedule(Options, frozen=True, kw_only=True):
    """A curve over a count n = 0, 1, ..., after a linear warm-up and within bounds."""

    kind: ClassVar[str]
    aliases: ClassVar[dict[str, str]] = {"start": "peak", "value": "peak"}

    warmup_steps: Count = 0
    warmup_start: float = 0.0
    offset: Count = 0
    min: float | None = None
    max: float | None = None
    unit: Literal["updates", "timesteps", "episodes", "tokens"] = "updates"

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        """The value `n` counts after the warm-up; `clock` is the exact count, for seeding."""
        raise NotImplementedError

    @property
    def nominal(self) -> float:
        """The value that a host's written rate replaces."""
        raise NotImplementedError

    def levels(self) -> Iterator[float]:
        """Values that the curve is told to reach, for range checks."""
        yield self.nominal

    def at(self, xp: Ops, clock: Clock) -> Array:
        n = clock.value(xp) + self.offset
        if self.warmup_steps:
            value = self.curve(xp, xp.maximum(n - self.warmup_steps, 0.0), clock)
            ramp = self.warmup_start + (value - self.warmup_start) * (n / self.warmup_steps)
            value = xp.where(n < self.warmup_steps, ramp, value)
        else:
            value = self.curve(xp, n, clock)
        if self.min is not None:
            value = xp.maximum(value, self.min)
        return value if self.max is None else xp.minimum(value, self.max)

    @classmethod
    def read(cls, data: dict[str, Any], path: str) -> "Schedule":
        return read_options(cls, data, path, f"the {cls.kind} schedule")

    def check(self) -> None:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        if self.warmup_start and not self.warmup_steps:
            raise ValueError("warmup_start needs warmup_steps")

    def to_data(self) -> dict[str, Any]:
        data = super().to_data()
        shared = {key: data.pop(key) for key in Schedule.__struct_fields__}
        return {"schedule": self.kind, **data, **shared}


KINDS: dict[str, type[Schedule]] = {}
S = TypeVar("S", bound=type[Schedule])


def kind(name: str) -> Callable[[S], S]:
    def register(cls: S) -> S:
        cls.kind = name
        KINDS[name] = cls
        return cls

    return register


class Function(Schedule, frozen=True, kw_only=True):
    """A Python callable of the update count."""

    kind: ClassVar[str] = "callable"

    function: Callable[[Any], Any]
    path: str

    def at(self, xp: Ops, clock: Clock) -> Array:
        return xp.call(self.function, clock.low)

    @property
    def nominal(self) -> float:
        return float(self.function(0)) or 1.0

    def to_data(self) -> dict[str, Any]:
        raise SpecError(
            f"{self.path}: a Python callable cannot be saved, because specs and checkpoints are "
            f"data. Use a schedule instead: {', '.join(KINDS)}."
        )
