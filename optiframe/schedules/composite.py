"""Schedules made of other schedules. The parts share the outer schedule's unit."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, ClassVar

from optiframe.base.fields import Count, NonNegative, invalid, join
from optiframe.base.ops import NUMPY, Array, Ops
from optiframe.base.traced import Traced, holds
from optiframe.errors import SpecError
from optiframe.schedules.base import Schedule, Value, kind, nominal, read_value
from optiframe.schedules.clock import Clock


def _read_part(data: Any, path: str) -> Value:
    part = read_value(data, NonNegative, path)
    if isinstance(part, Schedule) and part.unit != "updates":
        raise invalid(join(path, "unit"), part.unit, "none: set it on the outer schedule")
    return part


class Composite(Schedule, frozen=True, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {}

    of: tuple[Value, ...]

    @classmethod
    def read(cls, data: dict[str, Any], path: str, **ready: Any) -> Schedule:
        parts, where = data.get("of"), join(path, "of")
        if not isinstance(parts, (list, tuple)) or not parts:
            raise invalid(where, parts, "a list of numbers and schedules")
        parts = tuple(_read_part(part, f"{where}[{i}]") for i, part in enumerate(parts))
        if cls is not Product and holds(parts, Traced):
            raise SpecError(f"{where}: cannot be traced; put the traced factor in a product.")
        return super().read(data, path, of=parts)

    def part_at(self, xp: Ops, part: Value, clock: Clock, start: int = 0) -> Array:
        """The value of a part that begins `start` counts after the warm-up."""
        if not isinstance(part, Schedule):
            return part
        return part.at(xp, self.after_warmup(xp, clock).since(xp, start))


@kind("sequence")
class Sequence(Composite, frozen=True, kw_only=True):
    """of[i + 1] from boundaries[i] on. Each part counts from 0, as do the boundaries."""

    boundaries: tuple[Count, ...]

    @property
    def nominal(self) -> float:
        return max(map(nominal, self.of))

    def levels(self) -> Iterator[float]:
        for part in self.of:
            yield from part.levels() if isinstance(part, Schedule) else (part,)

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        value = self.part_at(xp, self.of[0], clock)
        for start, part in zip(self.boundaries, self.of[1:], strict=True):
            begun = self.after_warmup(xp, clock).reached(xp, start)
            value = xp.where(begun, self.part_at(xp, part, clock, start), value)
        return value

    def check(self) -> None:
        super().check()
        if len(self.of) != len(self.boundaries) + 1:
            raise ValueError(
                f"{len(self.of)} parts need {len(self.of) - 1} boundaries, "
                f"got {len(self.boundaries)}"
            )
        if any(a >= b for a, b in itertools.pairwise(self.boundaries)):
            raise ValueError(f"boundaries must increase, got {list(self.boundaries)}")


@kind("product")
class Product(Composite, frozen=True, kw_only=True):
    """of[0] of[1] ..."""

    def levels(self) -> Iterator[float]:
        if not holds(self, Traced):
            yield self.nominal

    @property
    def nominal(self) -> float:
        return math.prod(map(nominal, self.of))

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        return math.prod(self.part_at(xp, part, clock) for part in self.of)


@kind("transformed")
class Transformed(Product, frozen=True, kw_only=True):
    """The parts' product y; then 1 - y if `complement`, 1/(y + eps) if `inverse`; times `scale`."""

    complement: bool = False
    inverse: bool = False
    scale: NonNegative = 1.0
    eps: NonNegative = 0.0

    @property
    def nominal(self) -> float:
        if self.inverse:
            return self.scale / self._first()
        return self.scale * (1.0 if self.complement else super().nominal)

    def _before_inverse(self, xp: Ops, n: Array, clock: Clock) -> Array:
        y = super().curve(xp, n, clock)
        return (1 - y if self.complement else y) + self.eps

    def _first(self) -> float:
        return float(self._before_inverse(NUMPY, 0.0, Clock(0)))

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        y = self._before_inverse(xp, n, clock)
        return self.scale / xp.maximum(y, 1e-30) if self.inverse else self.scale * y

    def check(self) -> None:
        super().check()
        curves = [part for part in self.of if isinstance(part, Schedule)]
        ends_at_zero = not self.complement and any(0 in part.levels() for part in curves)
        if self.eps and not self.inverse:
            raise ValueError("eps needs inverse")
        if self.inverse and (self._first() <= 0 or (ends_at_zero and not self.eps)):
            raise ValueError("inverse needs a curve that stays above 0")
