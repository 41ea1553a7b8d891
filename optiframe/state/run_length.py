"""How a training loop gives its length to the schedules that have `steps: auto`.

The curves' length is not state, so a resumed run may have another. Two counters place the run on
the optimizer's counts: its length, and the count at which it ends. So a second run on the same
optimizer goes through the schedules again, and a new optimizer can join a run in its middle.
"""

import math
from collections.abc import Mapping

import numpy as np

from optiframe.base.ops import Array
from optiframe.errors import SpecError
from optiframe.plan.plan import Plan, run_counters
from optiframe.schedules.base import Auto
from optiframe.schedules.clock import LIMB
from optiframe.spec.spec import with_schedules
from optiframe.state import life, progress
from optiframe.state.storage import Storage

Lengths = Mapping[str, int | None]
"""For each unit that a host counts, the run's length, or None if the host cannot know that."""


def updates_in(plan: Plan, calls: int, closes_window: bool = False) -> int:
    """How far so many calls of the step move a schedule. A loop may close the last window."""
    spec = plan.spec
    updates = calls * (spec.multi_step.steps if spec.multi_step else 1) // plan.updates_per_count
    return math.ceil(updates / spec.accumulate) if closes_window else updates // spec.accumulate


def require_end_of_warmup(plan: Plan, lengths: Lengths) -> None:
    """For a loop that is called again and again, each time from the start of the schedules."""
    for rate in (x.value for x in plan.settings.values() if x.is_rate):
        if not (isinstance(rate, Auto) and (length := lengths.get(rate.unit))):
            continue
        if rate.of(length).sized.warmup_steps >= length:
            raise SpecError(
                f"{rate.path}: with steps: auto each fit starts the schedule again, and this one's "
                f"{length} {rate.unit} would end inside the warm-up. Fit for longer, or write "
                "steps as a number, which spans all fits."
            )


def begin(
    storage: Storage,
    host: str,
    lengths: Lengths,
    done: Mapping[str, int] | None = None,
    chosen: Array = True,
) -> None:
    """Start a run, or go on with one of which `done` has passed, in the same units.

    `chosen` is True, or has a flag for each member of an ensemble.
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
    for unit in plan.auto_units:
        _place(storage, unit, known[unit], (done or {}).get(unit, 0), chosen)


def _place(storage: Storage, unit: str, length: int, done: int, chosen: Array) -> None:
    """A run that goes on keeps its place, which skips have left behind the host's."""
    counters, (of_length, of_end) = life.read_whole_counters(storage), run_counters(unit)
    count = counters["step" if unit == "updates" else unit]
    scale = storage.plan.updates_per_count if unit == "updates" else 1
    length, done = length * scale, min(done, length) * scale
    is_ahead = count + counters[of_length] - counters[of_end] > done
    moves = chosen & (is_ahead | (counters[of_length] != length) | (done == 0))
    new: dict[str, Array] = {}
    for name, value in ((of_length, length), (of_end, count + length - done)):
        high, low = np.divmod(np.where(moves, value, counters[name]), LIMB)
        new |= {name: progress.to_python(low), f"{name}_high": progress.to_python(high)}
    storage.write_counters(new)
