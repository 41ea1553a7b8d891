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
    """One setting that makes two optimizers differ, as an item of `Comparison.findings`.

    Attributes:
        key: The setting's name as a key of a spec, such as `"eps"` or `"weight_decay.exclude"`.
        share: The part of the gap that this setting causes, where 1.0 is all of it. It is negative
            if this difference makes up for others.
        a: The setting's value in the reference.
        b: The setting's value in the port.
        difference: The difference in words.
        fix: The change to make in the port, which `compare` has tried. If it found no such change,
            this is the reason.
        is_pasteable: Whether `fix` and `code` together hold all the code that the change needs.
        code: Code to paste, where `fix` only describes the change. Otherwise it is None.
    """

    key: str
    share: float
    a: Any
    b: Any
    difference: str
    fix: str
    is_pasteable: bool = False
    code: str | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`: whether two optimizers agree, and if not, where and why they part.

    A comparison is true if the two sides agree, and `print` shows it as a report.

    Attributes:
        titles: A short description of each side, the reference first.
        tolerance: The largest gap that counted as agreement.
        gradient_scale: The factor on the gradients under which the sides part. It is 1 unless they
            part only on much larger or much smaller gradients.
        first_step: The step in which the sides first differ, counted from 1. None if they agree.
        first_tensor: The name of the parameter in which the sides part. None if they agree.
        gap: The distance between the two sides' weights after the last of `gap_steps`, as a share
            of the furthest that either side got from the start.
        gaps: For each parameter's name, its relative gap after each of `gap_steps`.
        gap_steps: The steps that `gaps` describes, counted from 1. They are the first steps of the
            run or, if the sides part later, the last steps up to that point.
        horizon: The number of steps that the verdict covers. `math.inf` stands for all steps.
        largest_gap: The largest gap in any tensor and step, in the measure that `tolerance` limits.
        is_in_average: Whether the sides' averaged weights part before their trained weights do.
        findings: A `Finding` for each setting that causes the gap, largest share first.
        unexplained: The share of the gap that no setting accounts for, from 0 to 1.
        replacement: A line of code for an optiframe optimizer or spec that runs as the reference
            does, to use in place of the port. None if the sides agree, or if there is no such line.
        notes: Remarks on the result, such as the limits of the verdict.

    Examples:
        >>> import optiframe
        >>> report = optiframe.compare({"name": "adam", "eps": 1e-5}, "adam", quiet=True)
        >>> report.passed, report.first_step, report.causes
        (False, 1, ['eps'])
        >>> report.findings[0].a, report.findings[0].b
        (1e-05, 1e-08)
    """

    titles: tuple[str, str]
    tolerance: float
    gradient_scale: float
    first_step: int | None
    first_tensor: str | None
    gap: float
    gaps: dict[str, list[float]]
    gap_steps: list[int]
    horizon: float
    largest_gap: float
    is_in_average: bool = False
    findings: tuple[Finding, ...] = ()
    unexplained: float = 0.0
    replacement: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether the two sides agree in all the steps that `horizon` covers."""
        return self.first_step is None

    @property
    def causes(self) -> list[str]:
        """The `key` of each of `findings`: the settings that cause the gap, largest share first."""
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
        """Fail unless the two sides agree. Use this in a test.

        Raises:
            AssertionError: The sides differ. The message holds the whole report.
        """
        __tracebackhide__ = True  # For pytest.
        if not self.passed:
            raise AssertionError(f"the optimizers differ:\n{self}")

    def to_dict(self) -> dict[str, Any]:
        """Give the comparison as a dict, which is what `optiframe diff --json` prints.

        Returns:
            Every attribute by its name, along with `passed` and `causes`. Each finding is a dict.
        """
        return {"passed": self.passed, "causes": self.causes, **dataclasses.asdict(self)}

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the comparison into an image file.

        One panel shows the gap by step, for the eight tensors that differ most. If the sides
        differ, a second panel shows each cause's share of the gap.

        Args:
            path: The file to write. Its suffix, such as `.png` or `.svg`, chooses the format.

        Raises:
            ImportError: matplotlib is not installed. It comes with the `plot` extra.
        """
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
