"""The comparison from start to end: the verdict, then the causes."""

import dataclasses
import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from optiframe.checkpoint.names import Names
from optiframe.compare import causes, horizon
from optiframe.compare.case import (
    Case,
    Pair,
    are_alike,
    compact_states,
    models_of,
    parting_conditions,
    require_the_model,
)
from optiframe.compare.following import Outcome, Parting
from optiframe.compare.report import Comparison
from optiframe.compare.sides import Side
from optiframe.compare.trial import USUAL_STEPS, Gaps, Gauge, Runner, Trial
from optiframe.errors import OptiframeWarning, require_count
from optiframe.spec import Spec

PATIENCE = 2
"""Seconds until a progress bar shows."""
_LARGER = (100.0, 1e5)
"""Sides that agree run again with these factors on the gradients, to reach a high clip limit."""
_SMALLER = (1e-6,)
"""Sides whose readings differ also run with this factor, under which a small epsilon matters."""
_BLIND = 0.01
"""A comparison that cannot see a gap of this size proves nothing."""
_PAUSED_STEPS = 3 * 1024
"""Sides that hardly move at first may accumulate, so they are watched for this many steps."""


def compare(
    a: Any,
    b: Any,
    params: Any = None,
    steps: int = 50,
    *,
    tolerance: float = 1e-5,
    names: Names | None = None,
    quiet: bool = False,
    horizon: int | None = None,
) -> Comparison:
    """Tell whether two optimizers take the same steps over a whole run, and if not, why not.

    The two optimizers, called sides, may come from different frameworks. Both run in float64, from
    the same random weights and on the same random gradients. Nothing that you pass is changed.
    [Comparing two optimizers](../comparing.md) has the details.

    Args:
        a: The reference. It may be a spec in any form, a config, a Keras optimizer, an optax
            transformation, a torch optimizer, a torch scheduler, or `(optimizer, scheduler)`. It
            may also be a function that makes one of these. A function that takes an argument is
            given torch parameters.
        b: The port, in any of the same forms. Each fix in the report changes this side.
        params: The model or tree of arrays whose names and shapes to use, or a pair with one for
            each side. With None, a live torch optimizer brings its own parameters, and otherwise
            a small built-in network stands in.
        steps: How many of the first steps run at the model's own size. The rest of the run uses
            smaller tensors if the model has more than 5,000 weights. To limit the length of the
            run, pass `horizon`.
        tolerance: The largest gap that still counts as agreement. A tensor's gap is measured both
            as a share of its move in one step and as a share of the distance that it has travelled.
        names: When `params` is a pair, this maps the names of layers in `a`'s model to those in
            `b`'s, as in `Optimizer.load`. With None, the layers are paired as for a checkpoint.
        quiet: Whether to print nothing. Otherwise long work shows a progress bar, and the place
            where the sides part goes to stderr before the search for causes starts.
        horizon: The number of steps that the verdict is to cover. With None, it covers every step
            if the settings of both sides can be read. Otherwise it covers the longest known
            schedule, and at least 10,000 steps.

    Returns:
        A `Comparison`, which is true if the sides agree and prints as a report. Sides that differ
            raise no error unless you call its `check`.

    Raises:
        ValueError: An argument is invalid, or no verdict is possible. For example, a torch
            optimizer comes without its scheduler, or the comparison needs your model or a
            `horizon`. The message says what to pass.
        TypeError: A side is not an optimizer in any of the forms above.
        SpecError: A spec or a config is invalid, or an optimizer needs the loss or a metric.

    Examples:
        >>> import optiframe, torch
        >>> def original(params):
        ...     return torch.optim.Adam(params, lr=1e-3, eps=1e-5)
        >>> optiframe.compare(original, {"name": "adam", "lr": 1e-3}, quiet=True)
        <Comparison: they part at step 1; causes: ['eps']>
        >>> optiframe.compare(original, {"name": "adam", "lr": 1e-3, "eps": 1e-5})
        <Comparison: they agree>
    """
    verdict = Verdict(a, b, params, steps, tolerance, names, quiet, horizon)
    if not (verdict.report.passed or quiet):
        print(f"{verdict.report.place} Looking for the cause.", file=sys.stderr, flush=True)
    return verdict.explained()


class Verdict:
    """Whether and where two sides part. The arguments are those of `compare`."""

    def __init__(
        self,
        a: Any,
        b: Any,
        params: Any,
        steps: int,
        tolerance: float,
        names: Names | None,
        quiet: bool,
        horizon: int | None,
    ) -> None:
        require_count("steps", steps)
        if horizon is not None:
            require_count("horizon", horizon)
        if not 0 < tolerance < math.inf:
            raise ValueError(f"tolerance: got {tolerance!r}, expected a number above 0")
        sides = Side.of(a, "a"), Side.of(b, "b")
        models = models_of(params, sides)
        if names and len(models) == 1:
            raise ValueError("names: it pairs the layers of two models, given as params=(a's, b's)")
        self._pair, self._quiet = Pair(sides, models, names), quiet
        small = self._pair.small()
        labels = small.labels()
        per_update = max((x.reading.accumulate for x in labels if x.reading), default=1)
        self._case = Case(small.view, small.runners, labels, tolerance, horizon, per_update)
        self._steps = min(steps, self._case.course.explored)
        self._parting: Parting | None = None
        self._warnings: list[str] = []
        self.report = self._judged()
        """The verdict alone. `explained` adds the causes."""

    def explained(self) -> Comparison:
        if self.report.passed:
            for note in self._warnings:
                warnings.warn(f"the two agree, but {note}", OptiframeWarning, stacklevel=3)
            return self.report
        with self._bar("looking for causes", "run") as bar:
            report = causes.explained(
                self.report, self._case, self._steps, self._parting, bar.update
            )
        if any(finding.key == "precision.state" for finding in report.findings):
            return report
        return dataclasses.replace(report, notes=(*report.notes, *compact_states(self._case)))

    def _bar(self, title: str, unit: str, total: int | None = None) -> tqdm:
        options = {"delay": PATIENCE, "leave": False, "disable": self._quiet}
        return tqdm(desc=title, unit=unit, total=total, **options)

    def _judged(self) -> Comparison:
        """Runs the first steps at full size, then under scaled gradients, then the whole run."""
        trial = dataclasses.replace(self._case.trial(range(self._steps)), view=self._pair.view)
        gauge, gaps = self._run(trial, self._pair.runners)
        if not (first := self._of_first_steps(trial, gaps)).passed:
            return first
        self._check_resolution(gauge)
        self._case = self._case.confirmed()
        if not any(self._case.readings):
            self._case = dataclasses.replace(self._case, steps_per_update=self._per_update(gaps))
        a, b = self._case.readings
        if self._case.is_read and a and b and gauge.has_moved and are_alike(a, b):
            return self._agreed(first, Outcome(None, self._case.horizon or math.inf))
        for scale in _LARGER + _SMALLER if self._case.is_read else _LARGER:
            trial = self._case.trial(range(min(self._steps, USUAL_STEPS)), scale)
            gaps = self._run(trial, self._case.running)[1]
            other = self._of_first_steps(trial, gaps)
            if not (other.passed or gaps.are_both_lost.any()):
                return other
        with self._bar("following", "step") as bar:
            outcome = self._case.follower(bar.update).follow(self._case.horizon is not None)
            outcome = self._with_the_averages(outcome)
        if outcome.parting:
            self._parting = outcome.parting
            return self._of_parting(outcome.parting)
        if not (gauge.has_moved or outcome.has_moved):
            raise ValueError("neither side moved a weight, so there is nothing to compare")
        return self._agreed(first, outcome)

    def _run(self, trial: Trial, runners: Sequence[Runner]) -> tuple[Gauge, Gaps]:
        """Measures step by step, so that only one step's weights of a large model are in memory."""
        gauge = Gauge(trial, self._case.rounding)
        with self._bar("running", "step", len(trial.counts)) as bar, trial.started(runners) as runs:
            for moved in trial.follow(runs):
                gauge.add(moved[None])
                bar.update()
        return gauge, gauge.read()

    def _per_update(self, first: Gaps) -> int:
        """The number of steps that an update takes, as the pauses between the moves show."""
        moving = np.flatnonzero(first.liveliness)
        if len(moving) < 2:
            trial = self._case.trial(range(min(_PAUSED_STEPS, self._case.course.explored)))
            moving = np.flatnonzero(self._run(trial, self._case.running)[1].liveliness)
        return math.gcd(*(moving + 1).tolist()) if len(moving) > 1 else 1

    def _check_resolution(self, gauge: Gauge) -> None:
        if gauge.resolution > self._case.tolerance:
            least = f"{gauge.resolution:.0e}"
            note = f"one side rounds its weights so that a gap below {least} would not show"
            if gauge.resolution > _BLIND:
                raise ValueError(f"{note}. Compare at a larger rate, or on more steps.")
            self._warnings.append(note)

    def _with_the_averages(self, of_weights: Outcome) -> Outcome:
        """The outcome for the averages, if they part before the weights do."""
        case = self._case
        if not case.is_read:
            specs = [label.reading or label.averaging for label in case.labels]
            averages = [spec and spec.moving_average for spec in specs]
            if not any(averages):
                return of_weights
            if None in specs:
                keeps, hides = "ab" if averages[0] else "ba"
                self._warnings.append(
                    f"only the weights are compared: {keeps} keeps a moving average, and {hides} "
                    "shows none"
                )
                return of_weights
            for position, average in enumerate(averages):
                data = {"name": "sgd", "moving_average": average and average.to_data()}
                case = case.with_spec(position, Spec(data))
            case = dataclasses.replace(case, is_average_alone=True)
        specs = [label.reading for label in case.labels]
        if not any(x and (x.moving_average or _has_averaging_rule(x)) for x in specs):
            return of_weights
        case = dataclasses.replace(case, of_average=True)
        outcome = case.follower().follow()
        weights_part = of_weights.parting.step if of_weights.parting else math.inf
        if outcome.parting and outcome.parting.step < weights_part:
            self._case = case
            return outcome
        return of_weights

    def _of_first_steps(self, trial: Trial, gaps: Gaps) -> Comparison:
        row = gaps.crossing(self._case.tolerance)
        step = None if row is None else gaps.onset(row) + 1
        return self._report(trial, gaps, trial.counts, row, step)

    def _of_parting(self, parting: Parting) -> Comparison:
        gaps = parting.gaps.part(slice(-USUAL_STEPS, None))
        counts = parting.trial.counts[: parting.crossing + 1][-len(gaps.whole) :]
        return self._report(parting.trial, gaps, counts, len(counts) - 1, parting.step)

    def _report(
        self, trial: Trial, gaps: Gaps, counts: Sequence[int], row: int | None, step: int | None
    ) -> Comparison:
        """`row` is the row of `gaps` in which the gap exceeds the tolerance."""
        names = [info.name for info in trial.view.infos]
        return Comparison(
            titles=(self._case.labels[0].title, self._case.labels[1].title),
            tolerance=self._case.tolerance,
            gradient_scale=trial.scale,
            first_step=step,
            first_tensor=None if row is None else names[gaps.worst[row].argmax()],
            gap=float(gaps.whole[-1]),
            gaps=dict(zip(names, gaps.of_weights.T.tolist(), strict=True)),
            gap_steps=[count + 1 for count in counts],
            horizon=counts[-1] + 1,
            largest_gap=float(gaps.worst.max()),
            is_in_average=trial.of_average,
        )

    def _agreed(self, first: Comparison, outcome: Outcome) -> Comparison:
        require_the_model(self._case)
        conditions = parting_conditions(self._case)
        notes = (*self._warnings, *outcome.notes, *self._limits(outcome), *conditions)
        largest_gap = max(first.largest_gap, outcome.largest_gap)
        return dataclasses.replace(
            first, horizon=outcome.horizon, largest_gap=largest_gap, notes=notes
        )

    def _limits(self, outcome: Outcome) -> Iterator[str]:
        """Notes on what the verdict rests on, if it does not cover every step."""
        case = self._case
        if case.course.note and outcome.horizon < math.inf:
            yield case.course.note
        for unit, pace in horizon.paces(case.labels).items():
            yield f"{unit} pass at {pace} for each step here"
        pairs = zip("ab", case.labels, strict=True)
        unread = [x for x, label in pairs if not label.is_whole or horizon.has_code(label.reading)]
        if outcome.made and unread:
            how = f"each of the first {outcome.made:,} steps was made"
            if case.trial(()).with_few_tensors():
                how += " on the first and last tensor of each role"
            if outcome.made < outcome.horizon:
                how += ", and samples of the rest"
            yield f"{' and '.join(unread)} cannot be read in full, so {how}"


def _has_averaging_rule(spec: Spec) -> bool:
    return any(x and x.keeps_average for x in (spec.rule, *(group.rule for group in spec.groups)))
