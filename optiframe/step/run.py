"""One call of an optimizer, on any backend, eager or traced."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from optiframe.base.ops import Array, Ops, known_zero
from optiframe.plan.plan import HAS_GRADIENT, SEEN, SUM, Cohort, Counters, Plan
from optiframe.rules import Slots
from optiframe.state.constraints import Constraints
from optiframe.state.progress import first_not_finite
from optiframe.state.storage import State
from optiframe.state.tallies import Table, Vectors
from optiframe.state.written import Written
from optiframe.step import totals
from optiframe.step.elementwise import FOR_ESTIMATES
from optiframe.step.executor import ArrayExecutor, Executor, Gradients, Job
from optiframe.step.scalars import StepScalars


def run_step(
    plan: Plan,
    executor: Executor,
    grads: Gradients,
    counters: Counters,
    written: Sequence[Written],
    active: Array = True,
    is_part: bool = False,
) -> tuple[Counters, Array]:
    """Accumulate, decide whether to skip, and update the executor's arrays and tallies.

    `active` is False for a member of an ensemble that sits this call out. `is_part` says that other
    processes update the rest of the model, so the call counts even with no gradient here. Returns
    the changed counters, and for `report_skip` the number of skips so far (0 if this is no skip).
    """
    if plan.lacks_length:
        plan.spec.require_lengths()
    xp, tallies, calls = executor.xp, executor.tallies, plan.spec.accumulate
    for index in plan.trained:
        if active is not False and grads[index] is not None:
            break
    else:
        if not is_part:
            return {}, 0
    rounds, due, changed = totals.rounds(plan), active, {}
    if calls > 1:
        grads = _accumulate(plan, executor, grads, active)
        due = xp.both(active, counters["pending"] >= calls - 1)
        changed["pending"] = (counters["pending"] + xp.count(active)) % calls
        if known_zero(due):
            return changed, 0

    cohorts = executor.prepare(grads)
    square_sum = executor.square_sum() if plan.needs_norm else 0.0
    step = StepScalars(xp, plan, counters, written, square_sum, due)
    if step.applies is not False:
        if rounds:
            _take_totals(rounds, executor, cohorts, step)
        for cohort, present in cohorts:
            for indices, old in tallies.groups(present):
                scalars = step.of_params(cohort, old)
                executor.update(cohort, indices, scalars)
                tallies.write(indices, scalars.tallies)
            if cohort.carried and cohort.shares_count:  # Carried scalars advance with no gradient.
                for indices, old in tallies.groups(sorted({*plan.cohorts[cohort]} - {*present})):
                    tallies.write(indices, step.of_params(cohort, old, present=False).tallies)
        executor.finish()

    if calls > 1:
        summed = [index for index in plan.trained if grads[index] is not None]
        executor.clear(SUM, summed, due)
        for indices, old in tallies.groups(summed):
            tallies.write(indices, {SEEN: xp.where(due, 0.0, old[SEEN])})
        step.counters |= changed
    return step.counters, step.skipped


def _take_totals(
    rounds: totals.Rounds,
    executor: Executor,
    cohorts: Sequence[tuple[Cohort, Sequence[int]]],
    step: StepScalars,
) -> None:
    step.take_totals({name: 1.0 for names in rounds for name in names})
    for names in rounds:
        jobs = [
            Job(cohort, indices, step.of_params(cohort, old))
            for cohort, present in cohorts
            for indices, old in executor.tallies.groups(present)
        ]
        step.take_totals(sums := executor.totals(names, jobs))
        if own := [name for name in names if name.startswith(FOR_ESTIMATES)]:
            step.revise_estimates({name.removeprefix(FOR_ESTIMATES): sums[name] for name in own})


def _accumulate(plan: Plan, executor: Executor, grads: Gradients, active: Array) -> Gradients:
    """Add the gradients to their sums, and return the sums that may hold any."""
    xp, tallies = executor.xp, executor.tallies
    executor.add(SUM, grads, active)
    for indices, old in tallies.groups([i for i in plan.trained if grads[i] is not None]):
        added = xp.both(active, old.get(HAS_GRADIENT, True))
        tallies.write(indices, {SEEN: old[SEEN] + xp.real(xp.count(added))})
    sums: list[Array] = [None] * len(grads)
    for indices, old in tallies.groups(plan.trained):
        if not known_zero(old[SEEN]):
            for index in indices:
                sums[index] = executor.slot(SUM, index)
    return sums


def culprit_of(xp: Ops, plan: Plan, grads: Gradients, slots: Sequence[Slots]) -> Array:
    """`first_not_finite` for a skipped call. `slots`, from before it, hold a window's sums."""
    if plan.spec.accumulate > 1:
        pairs = zip(grads, (each.get(SUM) for each in slots), strict=True)
        grads = [x if g is None or x is None else x + xp.dense(g) for g, x in pairs]
    return first_not_finite(xp, plan, grads)


class Stepped(NamedTuple):
    params: list[Array]
    changes: list[Array]
    """What was added to each parameter before rounding, or None for one that was left alone."""
    state: State
    skipped: Array


def pure_step(
    xp: Ops,
    plan: Plan,
    params: Sequence[Array],
    grads: Gradients,
    state: State,
    written: Written,
    active: Array = True,
    constraints: Constraints | None = None,
    make_executor: Callable[..., ArrayExecutor] = ArrayExecutor,
) -> Stepped:
    """`run_step` as a function of one model's arrays, for a framework to compile or vectorise."""
    readable = isinstance(state.counters["step"], np.ndarray)
    old = {name: x.item() if readable else x for name, x in state.counters.items()}
    tallies = Table(state.tallies) if readable else Vectors(xp, state.tallies)
    executor = make_executor(xp, plan, params, state.slots, tallies)
    if constraints:
        executor.constrain(constraints)
    changed, skipped = run_step(plan, executor, grads, old, [written], active)

    def like(old: dict[str, Array], new: dict[str, Array]) -> dict[str, Array]:
        return old | {name: xp.convert(x, old[name]) for name, x in new.items()}

    counters = like(state.counters, changed)
    new = State(executor.slots, counters, like(state.tallies, tallies.columns()))
    return Stepped(executor.params, executor.changes, new, xp.convert(skipped, counters["step"]))
