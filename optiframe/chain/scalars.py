"""The scalar work of one update: whether it applies, the new counts, and what the chain reads."""

from collections.abc import Sequence
from typing import NamedTuple

from optiframe.base.ops import Array, Ops
from optiframe.chain.plan import SEEN, SINCE_RESET, STARTED, STEP, Cohort, Counters, Plan
from optiframe.chain.progress import updates_done
from optiframe.rules import Scalars
from optiframe.schedules import Clock, Value, evaluate
from optiframe.schedules.clock import INT32_MAX, LIMB
from optiframe.stages.base import Flags


class ParamScalars(NamedTuple):
    """For some parameters of a cohort, with a value that they share or a vector over them."""

    k: Scalars
    flags: Flags
    """The stages' flags, `applies`, and for a cohort with copies, `first`."""
    t: Array
    lr: Array
    tallies: Scalars
    """Those that change."""


class StepScalars:
    """One update of the run. Its flags are Python bools, or arrays where they are traced.

    `rates` has each host group's nominal rate, and `square_sum` is over the summed gradients.
    `due` is False for a member of an ensemble that sits out, and while a sum is incomplete.
    """

    def __init__(
        self,
        xp: Ops,
        plan: Plan,
        counters: Counters,
        rates: Sequence[Array],
        square_sum: Array,
        due: Array,
    ) -> None:
        spec = plan.spec
        self.xp, self.summed, self.norm = xp, spec.accumulate, xp.sqrt(square_sum)
        self._plan, self._old, self._rates = plan, counters, rates
        self._shared = spec.count == "shared"
        self.applies, self.skips = due, False
        self.counters: Counters = {}
        """Those that change."""
        new = self.counters
        if plan.needs_norm:
            new["grad_norm"] = xp.where(due, self.norm / self.summed, counters["grad_norm"])
            if spec.on_nonfinite != "ignore":
                finite = xp.isfinite(self.norm)
                self.applies = xp.both(due, finite)
                self.skips = xp.both(due, xp.logical_not(finite))
                new["skipped"] = counters["skipped"] + xp.count(self.skips)
        step = counters["step"]
        if xp.narrow:
            carry = xp.count(step >= INT32_MAX)
            step, new["step_high"] = step - carry * LIMB, counters["step_high"] + carry
        new["step"] = step + xp.count(self.applies)

        self._k: Scalars = {}
        self._flags: Flags = {}
        self._restart = None
        for stage in plan.stages:
            self._k |= stage.scalars(self)
            self._flags |= stage.flags(self)
            self._restart = self._restart or stage.restart_period()
        self._scheduled = None if type(spec.lr) is float else evaluate(xp, spec.lr, self._lr_clock)
        new["last_lr"] = xp.where(self.applies, self._lr(0), counters["last_lr"])

    def value(self, setting: Value) -> Array:
        return setting if type(setting) is float else evaluate(self.xp, setting, self._clock)

    def ends_period(self, period: int) -> Array:
        return self._clock("updates").remainder(self.xp, period) >= period - 1

    def of_params(self, cohort: Cohort, tallies: Scalars, present: bool = True) -> ParamScalars:
        """For parameters with these tallies. Those that are not `present` have no gradient."""
        xp, rule = self.xp, cohort.rule
        applies = self.applies if present else False
        if SEEN in cohort.first_tallies:
            applies = xp.both(applies, tallies[SEEN] > 0)
        count = tallies[STEP]
        counted = xp.both(applies, count < INT32_MAX) if xp.narrow else applies
        new, flags = {STEP: count + xp.count(counted)}, self._flags | {"applies": applies}
        if STARTED in cohort.first_tallies:
            new[STARTED] = xp.maximum(tallies[STARTED], xp.count(applies))
            if cohort.copies:
                flags["first"] = tallies[STARTED] < 1

        done = of_rule = updates_done(xp, self._old) if self._shared else count
        restarts = False
        if self._restart:
            restarts, since = self.ends_period(self._restart), tallies[SINCE_RESET]
            new[SINCE_RESET] = xp.where(xp.both(restarts, applies), 0, since + xp.count(applies))
            of_rule = self._lr_clock("updates").low if self._shared else xp.minimum(since, count)

        t, lr = xp.real(of_rule) + 1, self._lr(cohort.host_group) * cohort.lr_scale
        carried = {name: tallies[tally] for name, tally in cohort.carried.items()}
        k = rule.scalars(xp, t, lr, carried) | rule.periodic_scalars(xp, of_rule) | self._k
        for name, tally in cohort.carried.items():
            value = xp.where(restarts, float(rule.carried[name]), k[name])
            new[tally] = xp.where(self.applies if self._shared else applies, value, tallies[tally])
        for stage in cohort.scalar_stages:
            k |= stage.param_scalars(self, rule, lr, done)
        return ParamScalars(k, flags, t, lr, new)

    def _lr(self, host_group: int) -> Array:
        rate, nominal = self._rates[host_group], self._plan.nominal_lr
        if self._scheduled is None:
            return rate
        return self._scheduled * (rate / nominal) if nominal else self._scheduled + rate

    def _clock(self, unit: str) -> Clock:
        name = "step" if unit == "updates" else unit
        return Clock(self._old[name], self._old[f"{name}_high"])

    def _lr_clock(self, unit: str) -> Clock:
        if self._restart and unit == "updates":
            return Clock(self._clock(unit).remainder(self.xp, self._restart))
        return self._clock(unit)
