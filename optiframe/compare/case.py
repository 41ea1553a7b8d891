"""Two sides on a small model: what is known of each, and what runs in its place."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence

from optiframe.backend.running import FLOAT64
from optiframe.compare.bench import Bench
from optiframe.compare.following import Follower, least_move
from optiframe.compare.horizon import Course, paces, planned
from optiframe.compare.pair import Label
from optiframe.compare.settings import Settings, flat, in_terms_of
from optiframe.compare.trial import Runner, Trial, simulated
from optiframe.compare.views import View
from optiframe.errors import SpecError
from optiframe.spec import Spec

_CONFIRMING_STEPS = 13


@dataclasses.dataclass(frozen=True)
class Case:
    view: View
    originals: Sequence[Runner]
    labels: Sequence[Label]
    tolerance: float
    horizon: int | None
    """The user's."""
    steps_per_update: int = 1
    runners: Sequence[Runner] = ()
    """Once it is `confirmed`, a side that is read whole runs as its reading, which can skip."""
    of_average: bool = False
    is_average_alone: bool = False
    """The sides cannot be read, so plain SGD carries their averages."""

    @functools.cached_property
    def course(self) -> Course:
        return planned(self.labels, self.steps_per_update, self.horizon)

    @property
    def is_read(self) -> bool:
        return all(label.is_whole for label in self.labels)

    @property
    def running(self) -> Sequence[Runner]:
        return self.runners or self.originals

    @property
    def rounding(self) -> float:
        pairs = zip(self.running, self.labels, strict=True)
        return max(x.rounding if side.framework else FLOAT64 for (side, _), x in pairs)

    def trial(self, counts: Sequence[int], scale: float = 1.0) -> Trial:
        return Trial(self.view, counts, scale, paces(self.labels), self.of_average)

    def bench(self, trial: Trial, tick: Callable[[], object] = tuple) -> Bench:
        return Bench(trial, self.tolerance, self.rounding, tick, least_move(self.running))

    def follower(self, tick: Callable[[int], object] = int) -> Follower:
        return Follower(
            self.trial(()), self.running, self.course, self.rounding, self.tolerance, tick
        )

    def confirmed(self) -> "Case":
        """A reading counts as whole only if it makes the steps that the optimizer makes."""
        trial = self.trial(range(min(_CONFIRMING_STEPS, self.course.explored)))
        bench, labels, runners = self.bench(trial), [], []
        for runner, label in zip(self.originals, self.labels, strict=True):
            if label.is_whole and label.reading and runner.side.framework:
                read = simulated(label.reading, runner.view)
                try:
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore")  # The optimizer itself has given them.
                        is_whole = bench.agree(trial.path(read), trial.path(runner))
                except SpecError:
                    is_whole = False
                runner, label = read if is_whole else runner, label._replace(is_whole=is_whole)
            labels.append(label)
            runners.append(runner)
        return dataclasses.replace(self, labels=labels, runners=runners)

    def with_spec(self, position: int, spec: Spec) -> "Case":
        """With a spec, in the common names, running in the place of one side."""
        runners, labels = list(self.running), list(self.labels)
        runners[position] = simulated(spec, self.view)
        labels[position] = Label(*labels[position][:2], spec, FLOAT64, is_whole=True)
        return dataclasses.replace(self, runners=runners, labels=labels)

    @functools.cached_property
    def readings(self) -> list[Settings | None]:
        """In the common names."""

        def common(spec: Spec | None, own: View) -> Settings | None:
            if spec is None or spec.parameters:  # Its selectors go by roles of its own.
                return None if spec is None else flat(spec)
            return in_terms_of(flat(spec), own, self.view)

        pairs = zip(self.labels, self.running, strict=True)
        return [common(label.reading, view) for label, (_, view) in pairs]
