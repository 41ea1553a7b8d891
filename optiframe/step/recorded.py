"""The scalar work of `run_step` as routines, for an executor that does all of it on a device.

Every setting, count and flag is an input, so one recording serves a plan for the whole run.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from optiframe.base.ops import Array, Ops
from optiframe.compiler.graph import NotElementwise
from optiframe.compiler.program import Recording, record
from optiframe.compiler.scalars import Routine, ScalarGraph
from optiframe.plan.plan import HAS_GRADIENT, Cohort, Plan
from optiframe.rules import Scalars
from optiframe.state import replacement, written
from optiframe.state.tallies import Columns, Tallies
from optiframe.step import elementwise
from optiframe.step.executor import Gradients
from optiframe.step.run import run_step
from optiframe.step.scalars import ParamScalars
from optiframe.step.survey import Job, Measure

SKIP = -1
MODE, CLEAR, FIRST, VALUES = range(4)
"""The columns of a parameter's scalars: the program's `MODE` or `SKIP`, whether to `CLEAR` the sum
of gradients afterwards, whether to take the copies `FIRST`, and the program's `VALUES`."""


class Place(NamedTuple):
    """Where a routine finds or leaves a number."""

    table: str
    """For the run: `counter`, `square_sum`, `active`, `skipped`, or a schedule's `next` value. For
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


def scalars_row(xp: Ops, recording: Recording, scalars: ParamScalars) -> list[Array]:
    """A parameter's row of scalars. `CLEAR` is off, and the kernel finds `tensor_norm` itself."""
    flags = scalars.flags
    mode = sum(xp.count(flags[name]) * 2**bit for bit, name in enumerate(recording.flags))
    values = (scalars.k[name] for name in recording.scalars if name != "tensor_norm")
    return [xp.where(flags["applies"], mode, SKIP), False, flags.get("first", False), *values]


def record_start(cohort: Cohort, of_update: Recording) -> Recording | None:
    """Record how a first update takes the copies. Return None if the cohort has no copies."""

    def arithmetic(xp: Ops, arrays: Scalars, k: Scalars) -> Any:
        return lambda _: replacement.started(xp, cohort, arrays[elementwise.PARAM], arrays, True)

    return record(arithmetic, of_update.arrays, (), ()) if cohort.copies else None


def record_restart(cohort: Cohort, of_update: Recording) -> Recording | None:
    """Record how slots restart after the weights were replaced. Return None if no slot does."""

    def arithmetic(xp: Ops, arrays: Scalars, k: Scalars) -> Any:
        return lambda _: replacement.restarted(xp, cohort, arrays[elementwise.PARAM], arrays)

    return record(arithmetic, of_update.arrays, (), ()) if cohort.is_sampled else None


def record_look() -> Recording:
    """Record `replacement.is_far` on a sample's elements. Its answer goes into the first array."""

    def arithmetic(xp: Ops, arrays: Scalars, k: Scalars) -> Any:
        now, *parts = arrays.values()
        far = replacement.is_far(xp, now, parts, k["rounding"], xp.norm)
        return lambda _: {"now": far}

    recording = record(arithmetic, ("now", "before", "left", "earlier"), ("rounding",), ())
    assert recording is not None
    return recording


def record_step(plan: Plan) -> RecordedStep | None:
    """Record a plan of element-wise rules. Return None if a schedule or a rule needs Python."""
    recorder = _Recorder(plan)
    xp = recorder.xp
    counters = {name: xp.input(Place("counter", name)) for name in plan.first_counters()}
    settings = [
        written.Written(
            {key: xp.input(Place("setting", key, group)) for key in plan.settings},
            {key: xp.input(Place("is_written", key, group)) for key in written.flagged(plan)},
        )
        for group in range(len(plan.host_rules))
    ]
    grads, active = [True] * len(plan.infos), xp.input(Place("active"))
    try:
        changed, skipped = run_step(plan, recorder, grads, counters, settings, active)
    except (NotElementwise, TypeError):  # A user's rule may branch on a count.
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
            return {n: self.outputs[cohort].get(x, self.xp.input(x)) for n, x in places.items()}

        return [(group, current(cohort)) for cohort, group in self._by_cohort(indices).items()]

    def write(self, indices: Sequence[int], values: Scalars) -> None:
        for cohort in self._by_cohort(indices):
            self.outputs[cohort] |= {Place("tally", name): x for name, x in values.items()}

    def columns(self) -> Columns:
        raise NotElementwise

    def add(self, slot: str, grads: Gradients, active: Array) -> None:
        pass

    def slot(self, slot: str, index: int) -> Array:
        return True

    def prepare(self, grads: Gradients) -> Sequence[tuple[Cohort, Sequence[int]]]:
        return list(self._plan.cohorts.items())

    def square_sum(self) -> Array:
        return self.xp.input(Place("square_sum"))

    def survey(self, measure: Measure, jobs: Sequence[Job]) -> Scalars:
        raise NotElementwise

    def update(self, cohort: Cohort, indices: Sequence[int], scalars: ParamScalars) -> None:
        if (recording := elementwise.record(self._plan, cohort)) is None:
            raise NotElementwise
        row = scalars_row(self.xp, recording, scalars)
        self.outputs[cohort] |= {Place("scalar", column): x for column, x in enumerate(row)}

    def finish(self) -> None:
        pass

    def clear(self, slot: str, indices: Sequence[int], due: Array) -> None:
        for cohort in self._by_cohort(indices):
            self.outputs[cohort][Place("scalar", CLEAR)] = due
