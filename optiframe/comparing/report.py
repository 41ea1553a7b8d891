"""What a comparison found, as data, as text and as a picture."""

import dataclasses
import math
import os
import textwrap
from collections.abc import Iterator
from typing import Any

from optiframe.base.plotting import Bars, Panel, save_plot

_DRAWN = 8


@dataclasses.dataclass(frozen=True)
class Finding:
    """One cause of a gap. `a` and `b` are the two values of the spec's `key`."""

    key: str
    share: float
    """Of the gap. It is negative if this difference makes up for others."""
    a: Any
    b: Any
    difference: str
    fix: str
    is_closable: bool
    """Whether b's library has the option."""


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """True if the two sides agree. It prints as a report."""

    titles: tuple[str, str]
    tolerance: float
    gradient_scale: float
    """1, or 100 if they part only under gradients so much larger."""
    first_step: int | None
    """The step after which they first differ, counted from 1."""
    first_tensor: str | None
    gap: float
    """Their distance at the end, over the furthest that either got from the start."""
    gaps: dict[str, list[float]]
    """The same for each tensor, after each step."""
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
        steps, limit = range(1, self._steps + 1), {"tolerance": self.tolerance}
        panels: list[Panel | Bars] = [
            Panel("gap, over the distance travelled", "step", steps, lines, True, limit)
        ]
        if not self.passed:
            shares = {finding.key: 100 * finding.share for finding in self.findings}
            shares |= {"unexplained": 100 * self.unexplained} if self.unexplained else {}
            panels.append(Bars("causes", "share of the gap, %", shares))
        save_plot(path, panels)

    @property
    def _steps(self) -> int:
        return len(next(iter(self.gaps.values())))

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        if self.passed:
            return "<Comparison: they agree>"
        return f"<Comparison: they part at step {self.first_step}; causes: {self.causes}>"

    def __str__(self) -> str:
        lines = [f"a: {self.titles[0]}", f"b: {self.titles[1]}", *self._verdict()]
        for finding in self.findings:
            head = f"{_percent(finding.share):>6}  "
            lines += ["", *_wrapped(f"{finding.key}: {finding.difference}", head)]
            lines += _wrapped(f"Fix: {finding.fix}.", " " * len(head))
        if self.unexplained and self.findings:
            lines += ["", f"{_percent(self.unexplained):>6}  No option closes the rest."]
        elif self.unexplained:
            lines += ["", "No option of a spec closes the gap."]
        if self.replacement and (self.unexplained or not all(x.is_closable for x in self.findings)):
            lines += ["", "In place of b, this runs as a does:", f"    {self.replacement}"]
        notes = [line for note in self.notes for line in _wrapped(f"{note}.", "Note: ")]
        return "\n".join([*lines, *[""] * bool(notes), *notes])

    def _verdict(self) -> Iterator[str]:
        if self.passed:
            worst = max(map(max, self.gaps.values()))
            yield (
                f"They agree over {self._steps} steps: the largest gap is {worst:.0e} of the "
                f"distance travelled (tolerance {self.tolerance:g})."
            )
            return
        if self.gradient_scale != 1:
            yield f"They agree until the gradients are made {self.gradient_scale:g} times as large."
        share = _percent(self.gap) if math.isfinite(self.gap) else "more than all"
        yield f"They part at step {self.first_step}, in {self.first_tensor}."
        yield f"After {self._steps} steps they are apart by {share} of the distance travelled."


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
