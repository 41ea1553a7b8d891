"""What a comparison found, as data, as text and as a picture."""

import dataclasses
import math
import os
import textwrap
from collections.abc import Iterator
from typing import Any

from optiframe.base.plotting import Bars, Panel, save_plot

_DRAWN = 8
_LATE = 10
"""If the sides part after this many steps, the report says that the run may end earlier."""


@dataclasses.dataclass(frozen=True)
class Finding:
    """One cause of a gap. `a` and `b` are the two values of the spec's `key`."""

    key: str
    share: float
    """Its share of the gap, which is negative if this difference makes up for others."""
    a: Any
    b: Any
    difference: str
    fix: str
    """A change to b, which has been run, or else the reason why there is none."""
    is_pasteable: bool = False
    """Whether `fix` and `code` have all the code that the change needs."""
    code: str | None = None
    """What to paste, where `fix` only describes the change."""


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """True if the two sides agree. It prints as a report."""

    titles: tuple[str, str]
    tolerance: float
    gradient_scale: float
    """The factor on the gradients under which they part. It is 1 unless that takes another."""
    first_step: int | None
    """The step after which they first differ, counted from 1."""
    first_tensor: str | None
    gap: float
    """Their distance after the last of `gap_steps`, over the furthest that either got."""
    gaps: dict[str, list[float]]
    """Each tensor's relative distance after each of `gap_steps`."""
    gap_steps: list[int]
    """The first steps, or the last ones before the sides part."""
    horizon: float
    """The number of steps that the verdict covers; `math.inf` stands for all."""
    largest_gap: float
    """The largest gap in any tensor and step, as `tolerance` measures it."""
    is_in_average: bool = False
    """Whether their averages part before their weights do."""
    findings: tuple[Finding, ...] = ()
    unexplained: float = 0.0
    """The share of the gap that no option accounts for."""
    replacement: str | None = None
    """The line of optiframe that gives b the arithmetic of a."""
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return self.first_step is None

    @property
    def causes(self) -> list[str]:
        """The spec's keys that explain the gap, largest first."""
        return [finding.key for finding in self.findings]

    @property
    def place(self) -> str:
        """The sentence that says where they part."""
        what = "Their averages part" if self.is_in_average else "They part"
        kind = "parameter " if str(self.first_tensor).isdigit() else ""
        return f"{what} at step {self.first_step}, in {kind}{self.first_tensor}."

    @property
    def needs_replacement(self) -> bool:
        """Whether the fixes leave a part of the gap without code to paste."""
        return bool(self.unexplained) or not all(x.is_pasteable for x in self.findings)

    def check(self) -> None:
        """Raise `AssertionError`, with the report, unless they agree."""
        __tracebackhide__ = True  # For pytest.
        if not self.passed:
            raise AssertionError(f"the optimizers differ:\n{self}")

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, "causes": self.causes, **dataclasses.asdict(self)}

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the gaps of the tensors that part most, and the causes' shares."""
        widest = sorted(self.gaps, key=lambda name: -max(self.gaps[name]))[:_DRAWN]
        lines = {x: self.gaps[x] for x in self.gaps if x in widest}
        steps, limit = self.gap_steps, {"tolerance": self.tolerance}
        panels: list[Panel | Bars] = [
            Panel("gap, over the distance travelled", "step", steps, lines, True, limit)
        ]
        if not self.passed:
            shares = {finding.key: 100 * finding.share for finding in self.findings}
            if self.unexplained:
                shares["unexplained"] = 100 * self.unexplained
            panels.append(Bars("causes", "share of the gap, %", shares))
        save_plot(path, panels)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        if self.passed:
            return "<Comparison: they agree>"
        return f"<Comparison: they part at step {self.first_step}; causes: {self.causes}>"

    def __str__(self) -> str:
        return "\n".join([*self.verdict_lines(), *self.cause_lines()])

    def verdict_lines(self) -> Iterator[str]:
        yield from (f"a: {self.titles[0]}", f"b: {self.titles[1]}")
        if self.passed:
            span = "in every step" if self.horizon == math.inf else f"over {self.horizon:,} steps"
            gap = f"{self.largest_gap:.0e}" if self.largest_gap else "within rounding"
            yield f"They agree {span}. The largest gap is {gap} (tolerance {self.tolerance:g})."
            return
        if self.gradient_scale != 1:
            yield f"They agree until the gradients are made {self.gradient_scale:g} times as large."
        yield self.place
        if self.gap_steps[0] == 1 and (steps := self.gap_steps[-1]) > 1:
            share = _percent(self.gap) if math.isfinite(self.gap) else "more than all"
            yield f"After {steps} steps they are apart by {share} of the distance travelled."
        elif self.first_step == 1:
            yield f"They are then apart by {_percent(self.gap)} of the distance travelled."
        if (agreed := (self.first_step or 1) - 1) >= _LATE:
            yield f"If the run ends by step {agreed}, a horizon of {agreed} leaves the rest out."

    def cause_lines(self) -> Iterator[str]:
        for finding in self.findings:
            head = f"{_percent(finding.share):>6}  "
            yield from ("", *_wrapped(f"{finding.key}: {finding.difference}", head))
            # A fix stays on one line and ends without a full stop, so that it can be pasted.
            yield f"{' ' * len(head)}Fix: {finding.fix}"
            if finding.code:
                yield f"{' ' * len(head)}     {finding.code}"
        if self.unexplained and self.findings:
            yield from ("", f"{_percent(self.unexplained):>6}  No option closes the rest.")
        elif self.unexplained:
            yield from ("", "No option of a spec closes the gap.")
        if self.replacement and self.needs_replacement:
            yield from ("", "In place of b, this runs as a does:", f"    {self.replacement}")
        if self.notes:
            yield ""
        for note in self.notes:
            yield from _wrapped(f"{note}.", "Note: ")


def _percent(share: float) -> str:
    return f"{100 * share:.0f}%" if abs(share) >= 0.0995 else f"{100 * share:.2g}%"


def _wrapped(text: str, head: str) -> list[str]:
    indent = " " * len(head)
    return textwrap.wrap(
        text,
        100,
        initial_indent=head,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
