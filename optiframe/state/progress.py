"""Reading and moving the counters between steps, and the notices that go with them."""

import math
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.base.ops import NUMPY, Array, Ops, known_zero
from optiframe.base.traced import Traced, holds
from optiframe.errors import NON_FINITE_MESSAGE, NonFiniteError, OptiframeWarning
from optiframe.plan.plan import IN_A_ROW, Counters, Plan, run_counters
from optiframe.schedules import UNITS, Function, Schedule
from optiframe.schedules.clock import INT32_MAX, LIMB, Clock
from optiframe.solvers.line_search import SHARE
from optiframe.spec import Spec
from optiframe.spec.settings import Setting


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


def clock(xp: Ops, counters: Counters, unit: str, period: int | None = None) -> Clock:
    """A unit's count. With lookahead's `period`, the count of updates restarts in each period."""
    if unit != "updates":
        return Clock(counters[unit], counters.get(f"{unit}_high", 0))
    count = Clock(counters["step"], counters.get("step_high", 0))
    return Clock(count.remainder(xp, period)) if period else count


def clock_of(xp: Ops, counters: Counters, setting: Setting, period: int | None = None) -> Clock:
    """The count that a setting's schedule reads. Under `steps: auto` it starts with the run."""
    count = clock(xp, counters, setting.unit, period)
    if setting.is_auto and not (period and setting.unit == "updates"):
        length, end = (clock(xp, counters, name) for name in run_counters(setting.unit))
        return count.after(xp, Clock(end.low - length.low, end.high - length.high))
    return count


def updates_done(xp: Ops, counters: Counters) -> Array:
    """The number of updates as one integer. With 32 bits it stops at the largest value."""
    low, high = counters["step"], counters["step_high"]
    if known_zero(high):
        return low
    return xp.where(high > 0, INT32_MAX, low) if xp.narrow else low + high * LIMB


def metrics(xp: Ops, counters: Counters) -> dict[str, Array]:
    names = {"lr": "last_lr", "grad_norm": "grad_norm", "skipped": "skipped"}
    names |= {name: name for name in (SHARE, "d_growth") if name in counters}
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


def first_not_finite(xp: Ops, plan: Plan, grads: Sequence[Array]) -> Array:
    """The index of the first gradient whose norm is not finite, or -1. It may be traced."""
    found: Array = -1
    for index in reversed(plan.trained):
        if grads[index] is not None:
            values = xp.widen(xp.dense(grads[index]))
            found = xp.where(xp.isfinite(xp.sum(values * values)), found, index)
    return found


def skip_causes(plan: Plan, culprit: int) -> str:
    """The end of a skip's message. `culprit` is the result of `first_not_finite`."""
    if culprit >= 0:
        return f"; the first tensor that is not finite is {plan.infos[culprit].name}"
    return f"; or the cause is the value of {' or '.join(plan.unchecked)}" if plan.unchecked else ""


def report_skip(plan: Plan, skipped: int, culprit: Callable[[], Array] = lambda: -1) -> None:
    """Report a skipped update. `skipped` is the number of skips so far, or 0 if this is no skip.

    `culprit` calls `first_not_finite`, which costs a pass over the gradients.
    """
    raises = plan.spec.on_nonfinite == "raise"
    # Warn at powers of two, so that a stuck run keeps saying so.
    if not skipped or (skipped & (skipped - 1) and not raises):
        return
    with np.errstate(all="ignore"):
        causes = skip_causes(plan, int(culprit()))
    if raises:
        raise NonFiniteError(NON_FINITE_MESSAGE + causes)
    warnings.warn(
        f"skipped an update whose gradient is not finite ({skipped} so far){causes}",
        OptiframeWarning,
        stacklevel=2,
    )


class UnitWatch:
    """Warns once if a schedule's unit is never advanced. Calling `advance` with nothing to add
    turns the warning off, since it shows that the program knows of the unit."""

    PATIENCE, PATIENCE_AT_RATE_0 = 200, 3
    """The updates before a warning. A rate that starts at 0 trains nothing, so it warns sooner."""

    def __init__(self, spec: Spec) -> None:
        followed = [(path, x) for path, x in spec.schedules() if x.unit != "updates"]
        self.waiting: dict[str, str] = {x.unit: path for path, x in followed}
        """Each unit that may never have been advanced, with a setting that follows it."""
        self._at_rate_0: dict[str, str] = {
            x.unit: path for path, x in followed if _is_rate_from_0(path, x)
        }
        self.waiting |= self._at_rate_0

    def advanced(self, amounts: Mapping[str, Array]) -> None:
        for unit in [unit for unit, x in amounts.items() if not known_zero(x)] or amounts:
            self.waiting.pop(unit, None)

    def patience(self, unit: str) -> int:
        return self.PATIENCE_AT_RATE_0 if unit in self._at_rate_0 else self.PATIENCE

    def is_stuck(self, counters: Counters, unit: str) -> Array:
        idle = (counters[unit] < 1) & (counters.get(f"{unit}_high", 0) < 1)
        return (counters["step"] >= self.patience(unit)) & idle

    def look(self, counters: Counters) -> None:
        """Warn of each unit that is stuck. The counters must not be traced."""
        for unit in list(self.waiting):
            if np.any(self.is_stuck(counters, unit)):
                result = "the rate is still 0" if unit in self._at_rate_0 else "it is at its start"
                warnings.warn(
                    f"the schedule of {self.waiting.pop(unit)} counts {unit}, and none have passed "
                    f"in {self.patience(unit)} updates, so {result}. Count them with "
                    f"advance({unit}=...). If that is still to come, advance({unit}=0) says so.",
                    OptiframeWarning,
                    stacklevel=2,
                )


def _is_rate_from_0(path: str, schedule: Schedule) -> bool:
    is_rate = path.rpartition(".")[2] == "lr"
    return is_rate and not holds(schedule, (Traced, Function)) and not schedule.at(NUMPY, Clock(0))


class RunWatch:
    """Reports a run that does not train, because every update is skipped or a unit never moves.

    It judges by the counters alone. Python asks for them only when `countdown` runs out, since
    that may stall a device. Compiled code calls `look` on the host where `is_due` holds.
    """

    def __init__(self, spec: Spec) -> None:
        self.units = UnitWatch(spec)
        self._max_skips = spec.max_skips if spec.on_nonfinite == "skip" else math.inf
        self._told: set[int] = set()
        """The members that are known to skip without end; 0 stands for a single model."""
        self.countdown = self._calls_until_due(0, 0)
        """The number of calls of the step before an alarm could be due."""

    def _calls_until_due(self, updates: int, skips: int) -> float:
        units = [self.units.patience(unit) - updates for unit in self.units.waiting]
        return max(min([self._max_skips - skips, *(x for x in units if x > 0)]), 1)

    def is_due(self, counters: Counters) -> Array:
        """Whether to call `look` after this step, which is rare. The counters may be traced."""
        due = counters[IN_A_ROW] < 0
        if self._max_skips < math.inf:
            due = (counters[IN_A_ROW] > 0) & (counters[IN_A_ROW] % self._max_skips < 1)
        for unit in self.units.waiting:
            is_now = counters["step"] % self.units.patience(unit) < 1
            due = due | (self.units.is_stuck(counters, unit) & is_now)
        return due

    def look(self, counters: Counters, raises: bool = True) -> None:
        """Raise if the run is stuck, or only warn without `raises`. Nothing may be traced."""
        skips = np.ravel(counters[IN_A_ROW])
        self.countdown = self._calls_until_due(int(np.max(counters["step"])), int(skips.min()))
        self.units.look(counters)
        stuck = np.flatnonzero(skips >= self._max_skips).tolist()
        is_news, self._told = not self._told.issuperset(stuck), set(stuck)
        if not stuck:
            return
        whose = "the run" if len(stuck) == len(skips) else f"the members {stuck}"
        message = self.message(whose, skips[stuck].min())
        if raises and len(stuck) == len(skips):
            raise NonFiniteError(message)
        if is_news:
            warnings.warn(message, OptiframeWarning, stacklevel=2)

    def message(self, whose: str, skips: int) -> str:
        return (
            f"{whose} skipped the last {skips} updates, whose gradients were not finite, and so "
            f"stopped training (max_skips: {self._max_skips}). Look for a NaN or an infinity in "
            "the data, the weights or the loss."
        )


class RateWatch:
    """Warns once if a host keeps changing the rate while the spec schedules it too."""

    def __init__(self, spec: Spec) -> None:
        varies = isinstance(spec.lr, Schedule) and (
            spec.lr.kind != "constant" or spec.lr.warmup_steps
        )
        self._changes_left = 2 if varies else 0  # One change is a setting, not a schedule.

    @property
    def is_active(self) -> bool:
        return self._changes_left > 0

    def written(self, old: Array, new: Array) -> None:
        """Count a change of the rate, unless it pauses or copies another member's or group's rate.

        A rate of 0 is a pause, such as the step by which torch's checkpoints make the slots.
        """
        if not (np.any(old) and np.any(new)) or np.isin(new, old).all():
            return
        self._changes_left -= 1
        if self._changes_left == 0:
            warnings.warn(
                "the learning rate is scheduled twice, by the spec and from outside. The written "
                "rate replaces the schedule's peak, so the two shapes multiply.",
                OptiframeWarning,
                stacklevel=2,
            )
