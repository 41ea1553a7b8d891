"""Follows two sides through their whole run on a small model, to the step at which they part."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from optiframe.backend.comparing import LONGEST_PERIOD
from optiframe.compare.horizon import LEAST, Course, has_code, spread
from optiframe.compare.trial import LEAST_MOVE, CannotSkipError, Gaps, Gauge, Runner, Trial

MOST = 1_000_000
"""Sides that cannot skip make at most this many steps, unless the user asks for more."""
_CHUNK, _KEPT, _REHEARSED = 100, 2000, 13
_SAMPLED_TENSORS, _SAMPLES = 6000, (60, 600)
"""The number of samples is `_SAMPLED_TENSORS` over that of tensors, kept within `_SAMPLES`."""
_RUN_OUT = 1e-3
"""A cosine that rises again after its end moves by less than this share of its largest move."""
_FORWARD = 10
"""This many first blocks of steps show which way is forward."""


class Parting(NamedTuple):
    step: int
    """The step in which the sides part, counted from 1."""
    trial: Trial
    """The trial that shows the parting."""
    gaps: Gaps
    """The gaps of the trial's last steps, up to `crossing`."""
    crossing: int
    """The position in the trial at which the gap exceeds the tolerance."""
    weights: np.ndarray
    """Each weight's distance from its start before and after that step, by side and element."""

    @property
    def moving(self) -> list[int]:
        """The positions of the sides that move in that step."""
        return np.flatnonzero((self.weights[0] != self.weights[1]).any(axis=1)).tolist()


class Outcome(NamedTuple):
    parting: Parting | None
    horizon: float
    """The number of steps that the outcome covers."""
    made: int = 0
    """The number of first steps of which none was skipped."""
    largest_gap: float = 0.0
    has_moved: bool = True
    notes: tuple[str, ...] = ()


def are_data(runners: Sequence[Runner]) -> bool:
    """Whether all are specs without functions, which are exact and hide nothing."""
    return not any(x.side.framework or has_code(x.side.optimizer) for x in runners)


def least_move(runners: Sequence[Runner]) -> float:
    return 0.0 if are_data(runners) else LEAST_MOVE


@dataclasses.dataclass(frozen=True)
class Follower:
    trial: Trial
    runners: Sequence[Runner]
    course: Course
    rounding: float
    tolerance: float
    tick: Callable[[int], object]

    def follow(self, may_be_long: bool = False) -> Outcome:
        """`may_be_long` says that the user has asked for the horizon."""
        outcome = self._followed(may_be_long)
        parting = outcome.parting
        if parting and len(parting.moving) == 1 and self._goes_back(parting):
            name, end = "ab"[parting.moving[0]], parting.step - 1
            note = f"{name}'s rate is negative after step {end:,}, so the run ends there"
            return Outcome(None, end, min(outcome.made, end), notes=(note,))
        return outcome

    def _goes_back(self, parting: Parting) -> bool:
        """Whether the side that still moves then goes the other way on the same gradient."""
        block = self.course.block
        last = parting.trial.counts[parting.crossing] // block
        if last < _FORWARD:
            return False
        counts = self.course.steps_of([*range(_FORWARD), last])
        trial = dataclasses.replace(self.trial, counts=counts, is_steady=True)
        try:
            path = trial.path(self.runners[parting.moving[0]])
        except CannotSkipError:
            return False
        forward = path[_FORWARD * block - 1]
        return bool(forward @ (path[-1] - forward) < 0)

    def _followed(self, may_be_long: bool) -> Outcome:
        course, made, first = self.course, 0, Outcome(None, 0, has_moved=False)
        if not are_data(self.runners):
            first = self.each_step(made := min(LEAST, course.required))
            if first.parting or first.horizon < made:
                return first
        rest = self.sampled(after=made)
        if rest is None and made < course.required:
            if course.required > MOST and not may_be_long:
                raise ValueError(
                    f"they agree for {made:,} steps, but a schedule lasts {course.required:,}, and "
                    f"a side cannot skip ahead. Pass horizon={course.required} to make them all, "
                    "which takes long, or a lower horizon for a verdict on fewer."
                )
            return self.each_step(course.required)
        if rest is None:
            return first
        return rest._replace(
            made=made,
            largest_gap=max(first.largest_gap, rest.largest_gap),
            has_moved=first.has_moved or rest.has_moved,
        )

    def sampled(self, after: int = 0) -> Outcome | None:
        """Makes a sample of the steps, and skips the rest.

        Returns None if the sides cannot skip, or if skipping makes them part within the first
        `after` steps, in which they are known to agree.
        """
        course, tensors = self.course, max(int(self.trial.view.trained.sum()), 1)
        number = int(np.clip(_SAMPLED_TENSORS // tensors, *_SAMPLES))
        if course.explored <= after and not self.trial.with_few_tensors():
            return Outcome(None, after, has_moved=False)
        if course.per_update > LONGEST_PERIOD and not are_data(self.runners):
            return None
        try:
            outcome = self._run(dataclasses.replace(self.trial, counts=course.samples(number)))
            if outcome.parting is None:
                return outcome
            parting = self._narrowed(outcome.parting, number)
        except CannotSkipError:
            return None
        if parting.step <= after and self._was_followed(parting):
            return None
        if parting.step > course.required and self._has_run_out(parting):
            note = f"their schedules have run out by step {parting.step - 1:,}, so the run ends"
            return Outcome(None, parting.step - 1, notes=(note,))
        return outcome._replace(parting=parting)

    def _has_run_out(self, parting: Parting) -> bool:
        """Whether both rates had fallen to 0, and one stays there while the other creeps on."""
        before, now = parting.gaps.liveliness[-2:]
        return len(parting.moving) == 1 and before <= LEAST_MOVE * self.tolerance and now < _RUN_OUT

    def _was_followed(self, parting: Parting) -> bool:
        """Whether they part in one of the few tensors that `each_step` follows."""
        followed = (self.trial.with_few_tensors() or self.trial).view.trained
        return bool((parting.gaps.worst[-1, followed] > self.tolerance).any())

    def each_step(self, steps: int) -> Outcome:
        trial = dataclasses.replace(self.trial, counts=range(steps))
        if (few := trial.with_few_tensors()) is None:
            return self._run(trial)._replace(made=steps)
        runners = [Runner(x.side, x.view.training_only(few.view)) for x in self.runners]
        follower = dataclasses.replace(self, trial=few, runners=runners)
        if steps > _CHUNK and (cut := follower._cut()):
            outcome = cut._run(cut.trial)
            if outcome.parting is None:
                return outcome._replace(made=steps)
            sampled = self.sampled() if outcome.parting.step > _KEPT else None
            if sampled and sampled.parting and sampled.parting.step == outcome.parting.step:
                return sampled
        return follower._run(few)._replace(made=steps)

    def _cut(self) -> "Follower | None":
        """A quicker follower without the untrained tensors. None if that changes a side's steps."""
        view = self.trial.view
        runners = [Runner(x.side, x.view.cut_to(view)) for x in self.runners]
        whole = dataclasses.replace(self.trial, counts=range(_REHEARSED))
        is_kept = whole.spread(view.trained)
        cut = dataclasses.replace(self.trial, view=view.cut_to(view))
        for before, after in zip(self.runners, runners, strict=True):
            try:
                path = dataclasses.replace(cut, counts=whole.counts).path(after)
            except Exception:  # The user's code may ask for a tensor that is left out.
                return None
            if not np.allclose(path, whole.path(before)[:, is_kept], rtol=1e-9, atol=1e-13):
                return None
        return dataclasses.replace(self, trial=cut, runners=runners)

    def _narrowed(self, parting: Parting, number: int) -> Parting:
        """Runs again with more steps before the parting, until none is skipped just before it."""
        block = self.course.block
        while True:
            blocks = sorted({n // block for n in parting.trial.counts[: parting.crossing + 1]})
            high = (parting.step - 1) // block
            low = max((x for x in blocks if x < high), default=high - 1)
            if high - low <= 1:
                return parting
            between = np.linspace(low, high, max(number // block, 30)).astype(int).tolist()
            later = [x + high for x in spread(blocks[-1] - high + 3, 10)]
            counts = self.course.steps_of([*blocks, *between, *later])
            again = self._run(dataclasses.replace(parting.trial, counts=counts)).parting
            if again is None:
                return parting
            parting = again

    def _run(self, trial: Trial) -> Outcome:
        gauge = Gauge(trial, self.rounding, least_move(self.runners))
        recent: list[Gaps] = []
        largest, done, last = 0.0, 0, np.zeros((1, 2, trial.start.size))
        for chunk in self._chunks(trial):
            gauge.add(chunk)
            recent = [*recent[-_KEPT // _CHUNK :], gauge.read()]
            if (row := recent[-1].crossing(self.tolerance)) is not None:
                at = done + row
                if recent[-1].are_both_lost[row]:
                    note = f"the weights of both overflow in step {trial.counts[at] + 1:,}"
                    return Outcome(None, trial.counts[at], notes=(note,))
                gaps = Gaps.joined([*recent[:-1], recent[-1].part(slice(row + 1))])
                end = len(gaps.whole) - 1
                step = trial.counts[at - (end - gaps.onset(end))] + 1
                weights = np.concatenate([last, chunk])[row : row + 2]
                return Outcome(Parting(step, trial, gaps, at, weights), trial.counts[at] + 1)
            largest = max(largest, float(recent[-1].worst.max()))
            done, last = done + len(chunk), chunk[-1:]
        horizon: float = trial.counts[done - 1] + 1
        if self.course.is_endless and horizon >= self.course.explored:
            horizon = math.inf
        return Outcome(None, horizon, 0, largest, gauge.has_moved)

    def _chunks(self, trial: Trial) -> Iterator[np.ndarray]:
        """Yields both sides' weights for `_CHUNK` steps at a time. It ends if a side fails."""
        with trial.started(self.runners) as runs:
            steps, done = trial.follow(runs), 0
            while done < len(trial.counts):
                chunk: list[np.ndarray] = []
                try:
                    chunk.extend(itertools.islice(steps, _CHUNK))
                except (ArithmeticError, AssertionError, LookupError, ValueError) as error:
                    if chunk:
                        yield np.stack(chunk)
                    count = trial.counts[done + len(chunk)]
                    if count >= self.course.required:
                        return
                    raise ValueError(
                        f"a side fails in step {count + 1:,} with {type(error).__name__}: {error}. "
                        f"If the run ends before that, pass its length as horizon."
                    ) from error
                done += len(chunk)
                self.tick(len(chunk))
                yield np.stack(chunk)
