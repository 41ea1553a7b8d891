"""Computes a survey, the sums over all parameters that precede an update, with the CPU kernel."""

from collections.abc import Sequence
from typing import Any

from optiframe.plan.plan import Plan
from optiframe.rules import Scalars
from optiframe.step import elementwise
from optiframe.step.survey import Job, Measure, added, record
from optiframe_torch.step import kernels
from optiframe_torch.step.route import Route


def compiled(
    plan: Plan,
    route: Route,
    measure: Measure,
    job: Job,
    grads: Sequence[Any],
    entries: Sequence[Any],
) -> Scalars | None:
    """One job's sums, or None if they need torch's operations.

    This is not for ensembles. Slots that start as copies of the weights must be filled already.
    """
    cohort, indices, scalars = job
    if route.parts[cohort].rest or scalars.flags["applies"] is not True:
        return None
    if (key := (measure, cohort)) not in plan.recordings:
        of_update = elementwise.record(plan, cohort)
        plan.recordings[key] = of_update and record(measure, cohort, of_update)
    if (found := plan.recordings[key]) is None:
        return None
    recording, names = found
    if not names:
        return {}
    totals: Scalars = {}
    present = [False] * len(grads)
    for index in indices:
        present[index] = True
    for launch, _ in route.parts[cohort].launches:
        if (kind := (measure, cohort, launch)) not in route.surveys:
            rows = [index for index in plan.cohorts[cohort] if launch.rows_of([index])]
            route.surveys[kind] = kernels.cpu_module().Launch(recording, rows, route.params, None)
        if (own := route.surveys[kind]).select(present):
            pinned = own.bind_checked(grads, entries, False)
            assert pinned, "the route has just checked these tensors"
            own.set_scalars(own.rows_of(indices), scalars)
            if plan.needs_tensor_norms:
                own.square_sum()
            totals = added(totals, dict(zip(names, own.totals(), strict=True)))
    return totals
