"""What all schedules share: the unit, warm-up and bounds."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal, TypeVar

from optiframe.base.fields import Count, Options, read_options
from optiframe.base.ops import Array, Ops
from optiframe.errors import SpecError
from optiframe.schedules.clock import LIMB, Clock

UNITS = ("updates", "timesteps", "episodes", "tokens")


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
        """The value `n` counts after the warm-up; `clock` is the exact count, warm-up included."""
        raise NotImplementedError

    @property
    def nominal(self) -> float:
        """The value that a host's written rate replaces."""
        raise NotImplementedError

    def levels(self) -> Iterator[float]:
        """Values that the curve is told to reach, for range checks."""
        yield self.nominal

    def after_warmup(self, xp: Ops, clock: Clock) -> Clock:
        """`n` of `curve`, exactly."""
        return clock.since(xp, self.warmup_steps - self.offset)

    def at(self, xp: Ops, clock: Clock) -> Array:
        n, warmup = clock.value(xp) + float(self.offset), float(self.warmup_steps)
        if warmup:
            value = self.curve(xp, xp.maximum(n - warmup, 0.0), clock)
            ramp = self.warmup_start + (value - self.warmup_start) * (n / warmup)
            value = xp.where(n < warmup, ramp, value)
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
        return xp.call(self.function, clock.low + clock.high * LIMB)

    @property
    def nominal(self) -> float:
        return float(self.function(0)) or 1.0

    def to_data(self) -> dict[str, Any]:
        raise SpecError(
            f"{self.path}: a Python callable cannot be saved, because specs and checkpoints are "
            f"data. Use a schedule instead: {', '.join(KINDS)}."
        )
