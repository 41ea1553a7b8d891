"""What a parity check found."""

import dataclasses
import os
import textwrap

import numpy as np

from optiframe.backend import registry
from optiframe.base.plotting import Panel, save_plot

_STAGES = {"forward": "the forward pass", "gradients": "the gradients", "update": "the update"}


@dataclasses.dataclass(frozen=True)
class Report:
    """The first of `losses` is the reference. `differences` are distances from its weights, over
    the distance that it travelled; for a person's own networks, the largest in any stage."""

    dtype: str
    tolerance: float
    losses: dict[str, list[float]]
    differences: dict[str, float]
    gaps: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """The differences after each step."""
    notes: tuple[str, ...] = ()
    parted_first: str | None = None
    """Of a person's own networks: "forward", "gradients" or "update"."""
    first_step: int | None = None
    first_tensor: str | None = None
    forward_tolerance: float | None = None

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
            difference = (
                f"{self.differences[name]:.1e}" if name in self.differences else "reference"
            )
            lines.append(f"{name:<8} {losses[0]:14.10f} {losses[-1]:14.10f}  {difference}")
        if self.parted_first:
            where = f", in {self.first_tensor}" * bool(self.first_tensor)
            stage = _STAGES[self.parted_first]
            lines.append(f"FAILED: {stage} parted first, at step {self.first_step}{where}")
        else:
            forward = f", forward {self.forward_tolerance:.0e}" if self.forward_tolerance else ""
            lines.append(
                f"{'OK' if self.passed else 'FAILED'}: largest difference "
                f"{np.max(list(self.differences.values())):.1e} after {self._steps} "
                f"step{'s' * (self._steps > 1)} in {self.dtype} "
                f"(tolerance {self.tolerance:.0e}{forward})"
            )
        return "\n".join([*lines, *(textwrap.fill(note, 100) for note in self.notes)])
