"""The scalar work of one update: whether it applies, the new counts, and what the chain reads."""

import dataclasses
import math
import operator
from collections.abc import Sequence

from optiframe.base import codes
from optiframe.base.ops import Array, Ops, known, known_zero
from optiframe.errors import MethodError
from optiframe.plan.plan import (
    HAS_GRADIENT,
    IN_A_ROW,
    ORIGIN,
    RULE,
    SEEN,
    SINCE_RESET,
    STARTED,
    STEP,
    Cohort,
    Counters,
    Plan,
    has_scalars,
    passed_name,
)
from optiframe.rules import Scalars
from optiframe.rules.base import ESTIMATED
from optiframe.schedules import Clock
from optiframe.schedules.clock import INT32_MAX, LIMB
from optiframe.spec.settings import Values
from optiframe.stages.base import PREVIEW, Flags, Stage
from optiframe.state import compact
from optiframe.state.progress import clock, updates_done
from optiframe.state.written import Written, in_force, scheduled
from optiframe.step import calling

_VALUES = operator.attrgetter("values")


@dataclasses.dataclass(slots=True)
class ParamScalars:
    """The scalars of some of a cohort's parameters. Each is one value, or a vector over them."""

    k: Scalars
    flags: Flags
    """The stages' flags, `applies`, and for a cohort with copies, `first`."""
    t: Array
    lr: Array
    tallies: Scalars
    """The new values of the tallies that this update changes."""
    values: Values
    """The settings in force."""


class StepScalars:
    """One update of the run. Its flags are Python bools, or arrays where they are traced.

    `written` has each host group's settings, and `square_sum` is over the summed gradients.
    `due` is False for a member of an ensemble that sits out, and while a sum is incomplete.
    """

    def __init__(
        self,
        xp: Ops,
        plan: Plan,
        counters: Counters,
        written: Sequence[Written],
        square_sum: Array,
        due: Array,
        values: Values | None = None,
    ) -> None:
        """`values` stand for the settings in force, in a trial that must evaluate no schedule."""
        spec = plan.spec
        self.xp, self.summed = xp, spec.accumulate
        self._plan, self._old = plan, counters
        if values is not None:
            self._values = [values] * len(plan.host_rules)
        elif plan.moving or plan.group_rates or written[0].complements:
            now, self._values = scheduled(xp, plan, counters), []
            for each in written:
                self._values.append(in_force(xp, plan, now, each))
        else:
            self._values = [written[0].values] if len(written) == 1 else [*map(_VALUES, written)]
        shared = self._values[0]
        if plan.unmovable:  # A host may have written one past `hyperparams`.
            for values in self._values:
                plan.require_unmoved({key: x for key, x in values.items() if known(x)})
        self.applies = due
        self.skipped: Array = 0
        """The number of skips so far if this update is skipped, or else 0."""
        new: Counters = {}
        self.counters = new
        """The new values of the counters that this update changes."""
        if plan.needs_norm:
            is_usual = due is True and type(square_sum) is float and square_sum < math.inf
            if is_usual and not plan.unchecked:  # Calls of `xp` would slow a small model's step.
                self.norm: Array = math.sqrt(square_sum)
                new["grad_norm"] = self.norm / self.summed
                if spec.on_nonfinite != "ignore":
                    new[IN_A_ROW] = 0
            else:
                self._take_norm(xp.sqrt(square_sum), due)
        step = counters["step"]
        if xp.narrow:
            carry = xp.count(step >= INT32_MAX)
            step, new["step_high"] = step - carry * LIMB, counters["step_high"] + carry
        is_certain = self.applies is True
        new["step"] = step + (1 if is_certain else xp.count(self.applies))

        self._k: Scalars = {}
        self._flags: Flags = {}
        for name in plan.estimates:
            self._k[ESTIMATED + name] = counters[name]
        for block in plan.scalar_stages:
            self._k |= (block.bound(shared) if shared else block.options).step_scalars(self)
        for stage in plan.flag_stages:
            self._flags |= stage.flags(self)
        rate = shared.get("lr", plan.nominal_lr)
        new["last_lr"] = rate if is_certain else xp.where(self.applies, rate, counters["last_lr"])

    def _take_norm(self, norm: Array, due: Array) -> None:
        """Keep the gradient's norm, and decide from it whether the update applies."""
        xp, old, new = self.xp, self._old, self.counters
        self.norm = norm
        new["grad_norm"] = xp.where(due, norm / self.summed, old["grad_norm"])
        if self._plan.spec.on_nonfinite != "ignore":
            finite = xp.isfinite(norm)
            for key in self._plan.unchecked:
                finite = xp.both(finite, xp.isfinite(self._values[0][key]))
            self.applies = xp.both(due, finite)
            skips = xp.count(xp.both(due, xp.logical_not(finite)))
            new["skipped"] = old["skipped"] + skips
            self.skipped = skips * new["skipped"]
            new[IN_A_ROW] = xp.where(self.applies, 0, old[IN_A_ROW] + skips)

    def norm_for(self, stage: Stage) -> Array | None:
        return self.norm if stage.key in self._plan.see_raw_gradients else None

    def counter(self, name: str) -> Array:
        return self._old[name]

    def take_totals(self, totals: Scalars) -> None:
        """Hand these sums over all parameters to the chain, as scalars."""
        self._k |= totals

    def revise_estimates(self, totals: Scalars) -> None:
        old = {name: self._old[name] for name in self._plan.estimates}
        rule = self._plan.host_rules[0].bound(self._values[0])
        for name, value in rule.estimate(self.xp, old, totals).items():
            self.counters[name] = self.xp.where(self.applies, value, old[name])
            self._k[ESTIMATED + name] = value

    def ends_period(self, period: int) -> Array:
        old = self._old
        if known_zero(high := old["step_high"]):
            ends = old["step"] % period >= period - 1
        else:
            ends = Clock(old["step"], high).remainder(self.xp, period) >= period - 1
        return self.xp.both(ends, old[PREVIEW] < 1) if PREVIEW in old else ends

    def of_params(self, cohort: Cohort, tallies: Scalars, present: bool = True) -> ParamScalars:
        """The scalars for parameters with these tallies. `present` is False with no gradient."""
        xp, rule, sources = self.xp, cohort.rule, cohort.sources
        values, shared = self._values[cohort.host_group], cohort.shares_count
        binding = cohort.bindings[RULE]
        if values and not binding.block.keys.isdisjoint(values):
            rule = binding.bound(values, cohort.sample)
        applies = self.applies if present else False
        if self.summed > 1:
            applies = xp.both(applies, tallies[SEEN] > 0)
        elif HAS_GRADIENT in tallies:
            applies = xp.both(applies, tallies[HAS_GRADIENT])
        count = tallies[STEP]
        counted = xp.both(applies, count < INT32_MAX) if xp.narrow else applies
        new = {STEP: count + (1 if counted is True else xp.count(counted))}
        flags = self._flags | {"applies": applies}
        if STARTED in cohort.first_tallies:
            if (first := tallies[STARTED] < 1) is not False:
                new[STARTED] = xp.maximum(tallies[STARTED], xp.count(applies))
            if cohort.copies:
                flags["first"] = first

        done = of_rule = (updates_done(xp, self._old) - tallies[ORIGIN]) if shared else count
        if cohort.flag_stages:
            of_run, stamp = updates_done(xp, self._old), tallies[STARTED]
            missed = xp.where(stamp > 1, of_run - (stamp - 1), 0)
            new[STARTED] = xp.where(applies, xp.minimum(of_run, INT32_MAX - 2) + 2, stamp)
            for stage in cohort.flag_stages:
                flags |= stage.param_flags(xp, done, of_run, missed)
        if period := cohort.restart_period:
            restarts, since = self.ends_period(period), tallies[SINCE_RESET]
            new[SINCE_RESET] = xp.where(xp.both(restarts, applies), 0, since + xp.count(applies))
            if shared:
                since = clock(xp, self._old, "updates", self._plan.restart_period).low
            of_rule = xp.minimum(since, done)

        t = (of_rule if type(of_rule) is float else xp.real(of_rule)) + 1
        lr = sources.rate_under(values, self._plan.nominals)
        carried = {}
        for name in rule.carried:
            carried[name] = tallies[cohort.carried[name]]
        for name in self._plan.estimates:
            carried[name] = self._old[name]
        k = calling.scalars(rule.name, rule, binding.use, xp, t, lr, carried)
        if cohort not in self._plan.checked:
            self._check_names(cohort, k, lr, done)
        k = k | self._k
        if cohort.precision != "float32":
            k[compact.DITHER] = codes.dither(xp, count)
        for real in binding.use.passed_on:
            k[passed_name(RULE, real)] = real.of(rule)
        for key, binding in cohort.scalar_stages:
            stage = binding.bound(values, cohort.sample)
            if has_scalars(stage):
                carried = {x: tallies[cohort.carried[f"{key}.{x}"]] for x in stage.carried}
                own = calling.scalars(key, stage, binding.use, xp, t, lr, carried)
                for name, value in own.items():
                    k[f"{key}.{name}"] = value
            for real in binding.use.passed_on:
                k[passed_name(key, real)] = real.of(stage)
        for name, tally in cohort.carried.items():
            value = xp.where(restarts, cohort.carried_starts[name], k[name]) if period else k[name]
            new[tally] = xp.where(self.applies if shared else applies, value, tallies[tally])
        if cohort.is_periodic:
            k |= rule.periodic_scalars(xp, of_rule)
        for block in sources.stages:
            stage = block.bound(values) if values else block.options
            k |= stage.param_scalars(self, rule, lr, done)
        return ParamScalars(k, flags, t, lr, new, values)

    def _check_names(self, cohort: Cohort, own: Scalars, lr: Array, done: Array) -> None:
        """The rule shares `k` with the chain, so one name would stand for two numbers."""
        rule, values = cohort.rule, self._values[cohort.host_group]
        taken = {*self._k, compact.DITHER, *calling.of_decay(rule)}
        for block in cohort.sources.stages:
            taken |= block.bound(values).param_scalars(self, rule, lr, done).keys()
        starts = ("self.", "total.", ESTIMATED, *(f"{stage.key}." for stage in cohort.stages))
        for name in own:
            if name in taken or str(name).startswith(starts):
                raise MethodError(
                    f"{rule.name}.scalars returns {name!r}, a name that the weight decay or "
                    "another part of the chain uses in k. Give your scalar another name."
                )
        self._plan.checked.add(cohort)
