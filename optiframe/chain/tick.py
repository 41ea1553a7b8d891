"""The scalar work of one call: whether to update, the new counters, and each cohort's scalars."""

from collections.abc import Sequence
from typing import NamedTuple

from optiframe.chain.plan import Cohort, Counters, Plan
from optiframe.ops import Array, Ops
from optiframe.rules.base import Scalars, bias_correction
from optiframe.schedules import Clock, evaluate
from optiframe.spec.stages import MovingAverage


class Events(NamedTuple):
    """What happens on some updates only."""

    sync: Array = False
    """Lookahead pulls the parameters back."""
    overwrite: Array = False
    """The average replaces the parameters."""


class Tick:
    """One call of an optimizer. Its flags are Python bools, or arrays where they are traced.

    `rates` has each host group's nominal rate, and `square_sum` is over the summed gradients.
    `active` is False for a member of an ensemble that sits this call out.
    """

    def __init__(
        self,
        xp: Ops,
        plan: Plan,
        counters: Counters,
        rates: Sequence[Array],
        square_sum: Array,
        active: Array = True,
    ) -> None:
        self._xp, self._plan, self._old, self._rates = xp, plan, counters, rates
        spec = plan.spec
        step = self._inner = counters["step"]
        self.counters: Counters = {}
        """The counters that this call changes; `scalars` adds what rules carry."""
        new = self.counters

        self.due = is_due(xp, plan, counters, active)
        if spec.accumulate > 1:
            new["pending"] = (counters["pending"] + xp.count(active)) % spec.accumulate
        self.applies, self.skips = self.due, False
        if plan.needs_norm:
            norm = xp.sqrt(square_sum) / spec.accumulate
            new["grad_norm"] = xp.where(self.due, norm, counters["grad_norm"])
            if spec.on_nonfinite != "ignore":
                finite = xp.isfinite(norm)
                self.applies = xp.both(self.due, finite)
                self.skips = xp.both(self.due, xp.logical_not(finite))
                new["skipped"] = counters["skipped"] + xp.count(self.skips)
        new["step"] = step + xp.count(self.applies)

        sync = overwrite = False
        self._shared: Scalars = {}
        if spec.lookahead:
            sync = (step + 1) % spec.lookahead.period < 1
            if spec.lookahead.reset_state:
                self._inner = step % spec.lookahead.period
        if average := spec.moving_average:
            self._shared["average_weight"] = self._average_weight(average)
            if average.overwrite_every:
                overwrite = (step + 1) % average.overwrite_every < 1
        self.events = Events(sync, overwrite)

        self._scale = (-1.0 if spec.maximize else 1.0) / spec.accumulate
        if spec.clip_norm:
            self._limit = evaluate(xp, spec.clip_norm.value, self._clock)
            per_tensor = spec.clip_norm.per_tensor
            self._shared["gradient_scale"] = 1.0 if per_tensor else self.gradient_scale(square_sum)
        elif self._scale != 1:
            self._shared["gradient_scale"] = self._scale
        if spec.clip_value is not None:
            self._shared["clip_value"] = evaluate(xp, spec.clip_value, self._clock)

        self.t = xp.real(self._inner) + 1
        self._scheduled = (
            None if type(spec.lr) is float else evaluate(xp, spec.lr, self._inner_clock)
        )
        new["last_lr"] = xp.where(self.applies, self._lr(0), counters["last_lr"])

    def gradient_scale(self, square_sum: Array) -> Array:
        """What turns a summed gradient with this squared norm into the clipped mean."""
        xp, clip = self._xp, self._plan.spec.clip_norm
        assert clip is not None
        norm = xp.sqrt(square_sum) * abs(self._scale) + clip.eps
        over = norm > self._limit
        return self._scale * xp.where(over, self._limit / xp.where(over, norm, 1.0), 1.0)

    def scalars(self, cohort: Cohort) -> Scalars:
        """All numbers that the element-wise chain needs for a cohort."""
        xp, rule = self._xp, cohort.rule
        lr = self.lr(cohort)
        carried = {name: self._old[f"{name}@{cohort.key}"] for name in rule.carried}
        k = rule.scalars(xp, self.t, lr, carried) | self._shared
        lookahead = self._plan.spec.lookahead
        for name, old in carried.items():
            value = k[name]
            if lookahead and lookahead.reset_state:
                value = xp.where(self.events.sync, float(rule.carried[name]), value)
            self.counters[f"{name}@{cohort.key}"] = xp.where(self.applies, value, old)

        decay, mode = self.decay(cohort), cohort.decay_mode
        if rule.own_decay:
            k["weight_decay"] = decay if mode == "own" else 0.0
        if mode == "l2":
            k["l2_decay"] = decay
        elif mode != "own":
            unscaled = mode == "unscaled" or cohort.decay is None
            k["shrink"] = -decay if unscaled else -decay * lr
        return k

    def lr(self, cohort: Cohort) -> Array:
        return self._lr(cohort.host_group) * cohort.lr_scale

    def decay(self, cohort: Cohort) -> Array:
        if cohort.decay is None:
            return 0.0
        return evaluate(self._xp, cohort.decay.value, self._clock) * cohort.decay_scale

    def _lr(self, host_group: int) -> Array:
        rate, nominal = self._rates[host_group], self._plan.nominal_lr
        if self._scheduled is None:
            return rate
        return self._scheduled * (rate / nominal) if nominal else self._scheduled + rate

    def _clock(self, unit: str) -> Clock:
        if unit == "updates":
            return Clock(self._old["step"])
        return Clock(self._old[unit], self._old[f"{unit}_high"])

    def _inner_clock(self, unit: str) -> Clock:
        return Clock(self._inner) if unit == "updates" else self._clock(unit)

    def _average_weight(self, average: MovingAverage) -> Array:
        """1 - decay: the share of the new parameters in the average."""
        xp = self._xp
        n = xp.real(self._old["step"])
        if average.debias:  # The slot holds A / (1 - decay^t), so reading it needs no counter.
            assert isinstance(average.decay, float)
            return (1 - average.decay) / bias_correction(xp, average.decay, n + 1)
        weight = xp.maximum(1 - evaluate(xp, average.decay, self._clock), 0.0)
        if average.dynamic_decay or average.equal_weight:
            age = xp.maximum(n - average.start_step, 0.0)
            weight = 1 / (age + 1) if average.equal_weight else xp.maximum(weight, 9 / (age + 10))
        start = max(average.start_step, int(average.init == "first"))
        return xp.where(n < start, 1.0, weight) if start else weight


def is_due(xp: Ops, plan: Plan, counters: Counters, active: Array = True) -> Array:
    """Whether this call completes an accumulation."""
    if plan.spec.accumulate == 1:
        return active
    return xp.both(active, counters["pending"] >= plan.spec.accumulate - 1)
