"""How a training loop gives its length to the schedules that have `steps: auto`.

The length is not state, so a resumed run may have another. The count at which the run began is
state, so a second run on the same optimizer goes through the schedules again.
"""

import math
from collections.abc import Mapping

import numpy as np

from optiframe.base.ops import NUMPY, Array
from optiframe.errors import SpecError
from optiframe.plan.plan import Plan, start_of
from optiframe.schedules.base import Auto
from optiframe.spec.spec import with_schedules
from optiframe.state import progress
from optiframe.state.storage import Storage


def updates_in(plan: Plan, calls: int, closes_window: bool = False) -> int:
    """How far so many calls of the step move a schedule. A loop may close the last window."""
    spec = plan.spec
    updates = calls * (spec.multi_step.steps if spec.multi_step else 1) // plan.updates_per_count
    return math.ceil(updates / spec.accumulate) if closes_window else updates // spec.accumulate


def begin(
    storage: Storage, host: str, lengths: Mapping[str, int | None], is_new: Array = True
) -> None:
    """Give the run's length in each unit that `host` counts, or None if it cannot know that.

    `is_new` is False on a resume, and may have a flag for each member of an ensemble.
    """
    plan = storage.plan
    storage.watch.units.advanced(dict.fromkeys(lengths, 0))  # The host will count these.
    if not plan.auto_units:
        return
    known = {unit: length for unit, length in lengths.items() if length is not None}
    for path, schedule in plan.spec.schedules():
        if isinstance(schedule, Auto) and schedule.unit not in known:
            others = f", or give the schedule the unit {' or '.join(known)}" if known else ""
            raise SpecError(
                f"{path}: steps is auto, but {host} does not know how many {schedule.unit} this "
                f"run has. Write the number{others}."
            )
    spec = with_schedules(plan.spec, lambda x: x.of(known[x.unit]) if isinstance(x, Auto) else x)
    if spec != plan.spec:
        storage.take_spec(spec)
    if np.any(is_new):
        _start_here(storage, is_new)


def _start_here(storage: Storage, chosen: Array) -> None:
    counters = {name: progress.to_python(x) for name, x in storage.read_counters().items()}
    starts = {}
    for unit in storage.plan.auto_units:
        names = (start_of(unit), f"{start_of(unit)}_high")
        for name, now in zip(names, progress.clock(NUMPY, counters, unit), strict=True):
            starts[name] = progress.to_python(np.where(chosen, now, counters[name]))
    # Hosts take a torch optimizer for new while its state is empty, so write nothing needlessly.
    if any(np.any(start != counters[name]) for name, start in starts.items()):
        storage.write_counters(starts)
