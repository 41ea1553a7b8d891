"""The scalar work of one update: whether it applies, the new counts, and what the chain reads."""

import dataclasses
from collections.abc import Sequence

from optiframe.base.ops import Array, Ops, known_zero
from optiframe.chain.plan import SEEN, SINCE_RESET, STARTED, STEP, Cohort, Counters, Plan
from optiframe.chain.progress import updates_done
from optiframe.rules import Scalars
from optiframe.schedules import Clock, Value, evaluate
from optiframe.schedules.clock import INT32_MAX, LIMB
from optiframe.stages.base import Flags


@dataclasses.dataclass(slots=True)
class ParamScalars:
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
        self.xp, self.summed = xp, spec.accumulate
        self._plan, self._old, self._rates = plan, counters, rates
        self._shared = spec.count == "shared"
        self.applies = due
        self.skipped: Array = 0
        """The number of skipped updates if this is one, or else 0."""
        self.counters: Counters = {}
        """Those that change."""
        new = self.counters
        if plan.needs_norm:
            self.norm = xp.sqrt(square_sum)
            new["grad_norm"] = xp.where(due, self.norm / self.summed, counters["grad_norm"])
            if spec.on_nonfinite != "ignore":
                finite = xp.isfinite(self.norm)
                self.applies = xp.both(due, finite)
                if finite is not True:
                    skips = xp.count(xp.both(due, xp.logical_not(finite)))
                    new["skipped"] = counters["skipped"] + skips
                    self.skipped = skips * new["skipped"]
        step = counters["step"]
        if xp.narrow:
            carry = xp.count(step >= INT32_MAX)
            step, new["step_high"] = step - carry * LIMB, counters["step_high"] + carry
        new["step"] = step + xp.count(self.applies)

        self._k: Scalars = {}
        self._flags: Flags = {}
        for stage in plan.scalar_stages:
            self._k |= stage.scalars(self)
        for stage in plan.flag_stages:
            self._flags |= stage.flags(self)
        if type(spec.lr) is not float:
            now, nominal = evaluate(xp, spec.lr, self._lr_clock), plan.nominal_lr
            self._rates = [now * (rate / nominal) if nominal else now + rate for rate in rates]
        new["last_lr"] = xp.where(self.applies, self._rates[0], counters["last_lr"])

    def value(self, setting: Value) -> Array:
        return evaluate(self.xp, setting, self._clock)

    def ends_period(self, period: int) -> Array:
        if known_zero(self._old["step_high"]):
            return self._old["step"] % period >= period - 1
        return self._clock("updates").remainder(self.xp, period) >= period - 1

    def of_params(self, cohort: Cohort, tallies: Scalars, present: bool = True) -> ParamScalars:
        """For parameters with these tallies. Those that are not `present` have no gradient."""
        xp, rule = self.xp, cohort.rule
        applies = self.applies if present else False
        if self.summed > 1:
            applies = xp.both(applies, tallies[SEEN] > 0)
        count = tallies[STEP]
        counted = xp.both(applies, count < INT32_MAX) if xp.narrow else applies
        new, flags = {STEP: count + xp.count(counted)}, self._flags | {"applies": applies}
        if STARTED in cohort.first_tallies:
            new[STARTED] = xp.maximum(tallies[STARTED], xp.count(applies))
            if cohort.copies:
                flags["first"] = tallies[STARTED] < 1

        done = of_rule = updates_done(xp, self._old) if self._shared else count
        if period := self._plan.restart_period:
            restarts, since = self.ends_period(period), tallies[SINCE_RESET]
            new[SINCE_RESET] = xp.where(xp.both(restarts, applies), 0, since + xp.count(applies))
            of_rule = self._lr_clock("updates").low if self._shared else xp.minimum(since, count)

        t, lr = xp.real(of_rule) + 1, self._rates[cohort.host_group] * cohort.lr_scale
        carried = {}
        for name, tally in cohort.carried.items():
            carried[name] = tallies[tally]
        k = rule.scalars(xp, t, lr, carried) | self._k
        if cohort.is_periodic:
            k |= rule.periodic_scalars(xp, of_rule)
        for name, tally in cohort.carried.items():
            value = xp.where(restarts, float(rule.carried[name]), k[name]) if period else k[name]
            new[tally] = xp.where(self.applies if self._shared else applies, value, tallies[tally])
        for stage in cohort.param_scalar_stages:
            k |= stage.param_scalars(self, rule, lr, done)
        return ParamScalars(k, flags, t, lr, new)

    def _clock(self, unit: str) -> Clock:
        name = "step" if unit == "updates" else unit
        return Clock(self._old[name], self._old[f"{name}_high"])

    def _lr_clock(self, unit: str) -> Clock:
        if self._plan.restart_period and unit == "updates":
            return Clock(self._clock(unit).remainder(self.xp, self._plan.restart_period))
        return self._clock(unit)
