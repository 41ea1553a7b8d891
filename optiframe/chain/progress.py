"""Reading and moving the counters between steps, and the notices that go with them."""

import math
import numbers
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from optiframe.base.ops import Array, Ops, known_zero
from optiframe.chain.plan import Counters, Plan
from optiframe.errors import NonFiniteError, OptiframeWarning
from optiframe.schedules import UNITS, Schedule
from optiframe.schedules.clock import INT32_MAX, LIMB, Clock
from optiframe.spec import Spec


def advanced(counters: Counters, amounts: Mapping[str, Array]) -> Counters:
    """The counters that change when `amounts` pass. Units that no schedule reads are not kept."""
    changed = {}
    for unit, amount in amounts.items():
        if unit not in UNITS[1:]:
            raise TypeError(f"advance takes {', '.join(UNITS[1:])}; got {unit!r}")
        if isinstance(amount, numbers.Real):
            if not (0 <= float(amount) < 2**60 and amount == math.floor(amount)):
                raise ValueError(f"{unit} must be a whole number >= 0, got {amount!r}")
            amount = math.floor(amount)
        if unit in counters:
            clock = Clock(counters[unit], counters[f"{unit}_high"])
            changed[unit], changed[f"{unit}_high"] = clock.plus(amount)
    return changed


def updates_done(xp: Ops, counters: Counters) -> Array:
    """As one integer, which with 32 bits stops at its largest value."""
    low, high = counters["step"], counters["step_high"]
    if known_zero(high):
        return low
    return xp.where(high > 0, INT32_MAX, low) if xp.narrow else low + high * LIMB


def metrics(xp: Ops, counters: Counters) -> dict[str, Array]:
    names = {"lr": "last_lr", "grad_norm": "grad_norm", "skipped": "skipped"}
    return {"step": updates_done(xp, counters)} | {n: counters[key] for n, key in names.items()}


def to_python(value: Any) -> Any:
    """A Python number, or a NumPy array with one value for each member of an ensemble."""
    value = np.array(value.tolist() if hasattr(value, "tolist") else value)
    return value if value.ndim else value.item()


def checked_rate(value: Any) -> float:
    rate = float(value)
    if not 0 <= rate < math.inf:
        raise ValueError(f"lr: got {value!r}, expected a finite number >= 0")
    return rate


def report_skip(plan: Plan, skipped: int) -> None:
    """Tell the user that an update was skipped, the `skipped`-th so far; 0 if it was not."""
    if not skipped:
        return
    if plan.spec.on_nonfinite == "raise":
        raise NonFiniteError
    if skipped & (skipped - 1) == 0:  # Powers of two: a run that is stuck keeps saying so.
        warnings.warn(
            f"skipped an update whose gradient is not finite ({skipped} so far)",
            OptiframeWarning,
            stacklevel=2,
        )


class RateWatch:
    """Warns once if a host keeps changing the rate while the spec schedules it too."""

    def __init__(self, spec: Spec) -> None:
        varies = isinstance(spec.lr, Schedule) and (
            spec.lr.kind != "constant" or spec.lr.warmup_steps
        )
        self._changes_left = 2 if varies else 0  # One change is a setting, not a schedule.

    def changed(self) -> None:
        self._changes_left -= 1
        if self._changes_left == 0:
            warnings.warn(
                "the learning rate is scheduled twice, by the spec and from outside. The written "
                "rate replaces the schedule's peak, so the two shapes multiply.",
                OptiframeWarning,
                stacklevel=2,
            )
