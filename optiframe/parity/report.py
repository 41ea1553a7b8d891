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
    """One setting that differs between a network and its port, as an item of `Report.findings`.

    Attributes:
        key: The kind of setting, such as `"epsilon"`, `"padding"` or `"activation"`. If the
            optimizers differ, it is a key of a spec, such as `"lr"`.
        a: The setting's value in the original. None if the cause has no single value.
        b: The setting's value in the port. None if the cause has no single value.
        difference: The difference in words.
        fix: What to change, in words.
    """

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
    """The result of `check_parity`: whether the networks agree, and if not, where they part.

    `check_parity` returns the report if the check passes. Otherwise the report is the attribute
    `report` of the `AssertionError`. `print` shows a report as text.
    [Reading the report](../parity.md#reading-the-report) explains the stages, places and causes.

    A check without `networks` fills in only the attributes from `dtype` to `notes`. Its reference
    is the NumPy implementation, and each framework counts as a port.

    Attributes:
        dtype: The dtype in which the networks ran, `"float32"` or `"float64"`.
        tolerance: The largest relative gap that counted as agreement. If the stages had different
            tolerances, it is the widest of them.
        losses: For each network, its loss in each step. The first entry is the reference. A key is
            the name of the network's backend, with a number if several networks share a backend.
        differences: For each port, its largest relative gap in any stage and step. Without
            `networks`, it is the final distance from the reference's weights, as a share of the
            distance that the reference travelled.
        gaps: For each port, its difference in each step.
        notes: Remarks on the result, such as the parameters that the batch gave no gradient.
        parted_first: The stage in which the networks first differ: `"forward"`, `"statistics"`,
            `"gradients"` or `"update"`. None if they agree.
        first_step: The step in which the networks first differ, counted from 1. None if they
            agree, or if they differ in a Keras constraint.
        first_tensor: The parameter whose gradient or update differs most in that step. None if the
            networks agree, or if they part in an earlier stage.
        forward_tolerance: The tolerance of the forward pass, which is tighter than `tolerance`.
        first_layer: The place where the networks part: the name of a layer of the original,
            `"between x and y"`, or `"the loss"`. None if no place is known.
        port: The key in `losses` of the port that parted first. None if all ports agree.
        explanation: A few sentences on what differs at that place.
        findings: A `Cause` for each setting that was found to differ.
        names: The pairing of layers that the check ran with, to pass as `names` to
            `checkpoint.load`. With several ports, it is a list with a pairing for each.
        horizon: The number of steps for which the optimizers were compared. `math.inf` stands for
            all steps.
        comparison: The result of `compare` on the optimizers, in a check with `optimizers` or a
            recording. None if `compare` did not run.
    """

    dtype: str
    tolerance: float
    losses: dict[str, list[float]]
    differences: dict[str, float]
    gaps: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    parted_first: str | None = None
    first_step: int | None = None
    first_tensor: str | None = None
    forward_tolerance: float | None = None
    first_layer: str | None = None
    port: str | None = None
    explanation: str = ""
    findings: tuple[Cause, ...] = ()
    names: Any = None
    horizon: float | None = None
    comparison: Comparison | None = None

    @property
    def causes(self) -> list[str]:
        """The `key` of each of `findings`: the settings that were found to differ."""
        return [finding.key for finding in self.findings]

    @property
    def passed(self) -> bool:
        """Whether every port agrees with the reference."""
        is_near = all(difference <= self.tolerance for difference in self.differences.values())
        return is_near and self.parted_first is None

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw each network's loss and each port's gap, step by step, into an image file.

        Args:
            path: The file to write. Its suffix, such as `.png` or `.svg`, chooses the format.

        Raises:
            ImportError: matplotlib is not installed. It comes with the `plot` extra.
        """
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
