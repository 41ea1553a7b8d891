"""The scalar work of `run_step` as routines, for an executor that does all of it on a device.

Every setting, count and flag is an input, so one recording serves a plan for the whole run.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from optiframe.base.ops import Array
from optiframe.compiler.graph import Unrecordable
from optiframe.compiler.scalars import Routine, ScalarGraph
from optiframe.plan.plan import HAS_GRADIENT, Cohort, Plan
from optiframe.rules import Scalars
from optiframe.state import written
from optiframe.state.tallies import Columns, Tallies
from optiframe.step import recording, totals
from optiframe.step.executor import Gradients, Job
from optiframe.step.recording import APPLIES, CLEARS, FLAGS, SQUARES
from optiframe.step.run import run_step
from optiframe.step.scalars import ParamScalars


class Place(NamedTuple):
    """Where a routine finds or leaves a number."""

    table: str
    """For the run: `counter`, `total`, `active`, `skipped`, or a schedule's `next` value. For
    a host group: `setting` or `is_written`. For a parameter: `tally`, `has_gradient` or
    `scalar`."""
    name: Any = None
    group: int = 0


class Bound(NamedTuple):
    routine: Routine
    inputs: list[Place | float]
    outputs: list[Place]


class RecordedStep(NamedTuple):
    of_cohorts: dict[Cohort, Bound]
    """For each cohort, the routine that runs once for each of its parameters."""
    of_run: Bound
    """The routine that runs once, and last, since it changes the counters that the others read."""


class Row(NamedTuple):
    """The scalars that a kernel reads for a parameter: the `FLAGS`, and then these."""

    flags: tuple[str, ...]
    k: tuple[str, ...]

    @classmethod
    def of(cls, plan: Plan, cohort: Cohort) -> "Row":
        key = (cls, cohort.rule, cohort.stages, cohort.passed_on, cohort.precision)
        if key not in plan.recordings:
            first = recording.first_scalars(plan, cohort)
            flags = tuple(name for name in first.flags if name not in ("applies", "first"))
            plan.recordings[key] = cls(flags, sum(totals.rounds(plan), tuple(first.k)))
        row: Row = plan.recordings[key]
        return row

    @property
    def names(self) -> tuple[str, ...]:
        return *FLAGS, *(f"flag {name}" for name in self.flags), *self.k

    def values(self, scalars: ParamScalars) -> list[Array]:
        """The scalars from `APPLIES` on."""
        flags, k = scalars.flags, map(scalars.k.__getitem__, self.k)
        return [flags["applies"], flags.get("first", False), *map(flags.get, self.flags), *k]


def record_step(plan: Plan) -> RecordedStep | None:
    """Record a step's scalars. Return None if a schedule or a rule needs Python."""
    recorder = _Recorder(plan)
    xp = recorder.xp
    counters = {name: xp.scalar(Place("counter", name)) for name in plan.first_counters()}
    settings = [
        written.Written(
            {key: xp.scalar(Place("setting", key, group)) for key in plan.settings},
            {key: xp.scalar(Place("is_written", key, group)) for key in written.flagged(plan)},
        )
        for group in range(len(plan.host_rules))
    ]
    grads, active = [True] * len(plan.infos), xp.scalar(Place("active"))
    try:
        changed, skipped = run_step(plan, recorder, grads, counters, settings, active)
    except (Unrecordable, TypeError):  # A user's rule may branch on a count.
        return None
    of_run = {Place("counter", name): x for name, x in changed.items()}
    of_run[Place("skipped")] = skipped
    coming = written.scheduled(xp, plan, counters | changed)
    of_run |= {Place("next", key): coming[key] for key in written.flagged(plan) if key in coming}
    every = [*recorder.outputs.values(), of_run]
    routines = xp.routines([list(outputs.values()) for outputs in every])
    pairs = zip(routines, every, strict=True)
    *bound, last = (Bound(routine, inputs, list(x)) for (routine, inputs), x in pairs)
    return RecordedStep(dict(zip(recorder.outputs, bound, strict=True)), last)


class _Recorder:
    """An executor and its tallies, in which one symbol stands for each parameter of a cohort."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.tallies: Tallies = self
        self.xp: Any = ScalarGraph()
        self.outputs: dict[Cohort, dict[Place, Array]] = {cohort: {} for cohort in plan.cohorts}

    def _by_cohort(self, indices: Sequence[int]) -> dict[Any, list[int]]:
        found: dict[Any, list[int]] = {}
        for index in indices:
            found.setdefault(self._plan.cohort_of[index], []).append(index)
        return found

    def groups(self, indices: Sequence[int]) -> Sequence[tuple[Sequence[int], Scalars]]:
        def current(cohort: Cohort) -> Scalars:
            places = {name: Place("tally", name) for name in cohort.first_tallies}
            places[HAS_GRADIENT] = Place("has_gradient")
            return {n: self.outputs[cohort].get(x, self.xp.scalar(x)) for n, x in places.items()}

        return [(group, current(cohort)) for cohort, group in self._by_cohort(indices).items()]

    def write(self, indices: Sequence[int], values: Scalars) -> None:
        for cohort in self._by_cohort(indices):
            self.outputs[cohort] |= {Place("tally", name): x for name, x in values.items()}

    def columns(self) -> Columns:
        raise Unrecordable("all tallies at once")

    def add(self, slot: str, grads: Gradients, active: Array) -> None:
        pass

    def slot(self, slot: str, index: int) -> Array:
        return True

    def prepare(self, grads: Gradients) -> Sequence[tuple[Cohort, Sequence[int]]]:
        return list(self._plan.cohorts.items())

    def square_sum(self) -> Array:
        return self.xp.scalar(Place("total", SQUARES.name))

    def totals(self, names: Sequence[str], jobs: Sequence[Job]) -> Scalars:
        return {name: self.xp.scalar(Place("total", name)) for name in names}

    def update(self, cohort: Cohort, indices: Sequence[int], scalars: ParamScalars) -> None:
        values = enumerate(Row.of(self._plan, cohort).values(scalars), FLAGS.index(APPLIES))
        self.outputs[cohort] |= {Place("scalar", column): x for column, x in values}

    def finish(self) -> None:
        pass

    def clear(self, slot: str, indices: Sequence[int], due: Array) -> None:
        for cohort in self._by_cohort(indices):
            self.outputs[cohort][Place("scalar", FLAGS.index(CLEARS))] = due
