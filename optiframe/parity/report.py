"""What a parity check found."""

import dataclasses
import math
import os
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from optiframe.backend import registry
from optiframe.base.plotting import Panel, save_plot
from optiframe.compare.report import Comparison

STAGES = {
    "forward": "the forward pass",
    "statistics": "the running statistics",
    "gradients": "the gradients",
    "update": "the update",
}
_WIDTH = 100


class Cause(NamedTuple):
    """A setting that differs. `a` is its value in the first network, and `b` that in the port."""

    key: str
    a: Any
    b: Any
    difference: str
    fix: str


class Place(NamedTuple):
    """Where two networks part."""

    name: str
    text: str
    causes: tuple[Cause, ...] = ()
    gap: float = 0.0


@dataclasses.dataclass(frozen=True)
class Report:
    """The result of a parity check. The first of `losses` is the reference.

    `differences` are the distances from the reference's weights, over the distance that it
    travelled. For your own networks, they are the largest gaps in any stage.
    """

    dtype: str
    tolerance: float
    losses: dict[str, list[float]]
    differences: dict[str, float]
    gaps: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """The differences after each step."""
    notes: tuple[str, ...] = ()
    parted_first: str | None = None
    """The stage in which your networks part: "forward", "statistics", "gradients" or "update"."""
    first_step: int | None = None
    first_tensor: str | None = None
    forward_tolerance: float | None = None
    first_layer: str | None = None
    """A layer of the first network, "between x and y", or "the loss"."""
    port: str | None = None
    """The key in `losses` of the network that parted first."""
    explanation: str = ""
    findings: tuple[Cause, ...] = ()
    names: Any = None
    """The pairing that ran, for `checkpoint.load`. With several ports, a list with one for each."""
    horizon: float | None = None
    """The number of updates for which the optimizers were compared; `math.inf` stands for all."""
    comparison: Comparison | None = None
    """The result of `compare` on your own optimizers."""

    @property
    def causes(self) -> list[str]:
        """The settings that were found to differ."""
        return [finding.key for finding in self.findings]

    @property
    def passed(self) -> bool:
        is_near = all(difference <= self.tolerance for difference in self.differences.values())
        return is_near and self.parted_first is None

    def plot(self, path: str | os.PathLike[str]) -> None:
        steps = range(1, self._steps + 1)
        title, limits = "distance from the reference's weights", {"tolerance": self.tolerance}
        if self.forward_tolerance is not None:
            title = "largest gap of the three stages"
            limits["of the forward pass"] = self.forward_tolerance
        panels = [
            Panel("loss", "step", steps, self.losses),
            Panel(title, "step", steps, self.gaps, True, limits),
        ]
        save_plot(path, panels, [found.name for found in registry.every()])

    @property
    def _steps(self) -> int:
        return len(next(iter(self.losses.values())))

    def __str__(self) -> str:
        lines = [f"{'backend':<8} {'first loss':>14} {'last loss':>14}  difference"]
        for name, losses in self.losses.items():
            gap = self.differences.get(name)
            difference = "reference" if gap is None else f"{gap:.1e}"
            lines.append(f"{name:<8} {losses[0]:14.10f} {losses[-1]:14.10f}  {difference}")
        if self.parted_first:
            lines += self._failure(STAGES[self.parted_first])
        else:
            forward = f", forward {self.forward_tolerance:.0e}" if self.forward_tolerance else ""
            lines.append(
                f"{'OK' if self.passed else 'FAILED'}: largest difference "
                f"{np.max(list(self.differences.values())):.1e} after {self._steps} "
                f"{'steps' if self._steps > 1 else 'step'} in {self.dtype} "
                f"(tolerance {self.tolerance:.0e}{forward})"
            )
            if self.comparison is not None:
                span = "every update" if self.horizon == math.inf else f"{self.horizon:,} updates"
                lines.append(f"The optimizers agree in {span}.")
                lines += [textwrap.fill(f"Note: {x}.", _WIDTH) for x in self.comparison.notes]
        return "\n".join([*lines, *(textwrap.fill(note, _WIDTH) for note in self.notes)])

    def _failure(self, stage: str) -> Iterator[str]:
        where = ""
        if place := self.first_layer or self.first_tensor:
            where = f", {place}" if place.startswith("between ") else f", in {place}"
        whose = f" of {self.port}" if len(self.differences) > 1 else ""
        when = f", at step {self.first_step}" if self.first_step else ""
        yield f"FAILED: {stage}{whose} parted first{when}{where}"
        yield from textwrap.wrap(self.explanation, _WIDTH, break_long_words=False)
        if self.comparison is not None and not self.comparison.passed:
            yield str(self.comparison)
            return
        for finding in self.findings:
            yield f"  {finding.key}: {finding.difference}"
            yield f"  Fix: {finding.fix}"
