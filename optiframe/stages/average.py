"""The moving average of the parameters."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from optiframe.base.fields import Count, Fraction, Period, join, read_options
from optiframe.base.ops import Array, Ops, known_zero
from optiframe.rules import Rule, Scalars, Slot
from optiframe.rules.arithmetic import bias_correction
from optiframe.schedules import Schedule, Value, read_value
from optiframe.stages.base import Flags, ParamUpdate, Stage, Step, read_switch


class MovingAverage(Stage, frozen=True, kw_only=True):
    """After every `every`-th update: average = decay average + (1 - decay) p.

    Polyak and Juditsky 1992, "Acceleration of Stochastic Approximation by Averaging".

    - `init`: start from the weights that the first update finds (`params`), from those that it
      leaves (`first`), or from `zero`, which `debias` divides by 1 - decay^t.
    - `start_step`: for this many updates, the average just copies the weights.
    - `dynamic_decay`: use min(decay, (1 + n)/(10 + n)), with n counted from `start_step`.
    - `equal_weight`: the plain mean, as in stochastic weight averaging.
    - `every` counts the run's updates, and a parameter that had no gradient when it was due moves
      at its next update. Under `debias`, `dynamic_decay`, `equal_weight` and `init: first` it
      counts the parameter's own, and t and n count the average's moves. With `from_start`, as in
      Addons' SWA, it counts from the first update after `start_step`, which is averaged.
    - `overwrite_every`: replace the weights by the average after every so many updates.
      `overwrite_on_finalize` does so when Keras's `fit` or one of ours ends, as `use_ema` does.
    - `buffers`: average the model's buffers too, such as batch norm's statistics. Unless it is
      given, it is on in the approximators and the Decision Transformer, and off elsewhere.
    """

    key: ClassVar = "moving_average"
    has_shorthand: ClassVar = False
    slot_prefix: ClassVar = ""
    value_ranges: ClassVar = {"decay": Fraction}

    decay: Value = 0.99
    init: Literal["params", "first", "zero"] = "params"
    start_step: Count = 0
    dynamic_decay: bool = False
    debias: bool = False
    equal_weight: bool = False
    overwrite_every: Period | None = None
    every: Period = 1
    overwrite_on_finalize: bool = False
    from_start: bool = False
    buffers: bool | None = None

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> "MovingAverage | None":
        block = read_switch(data.get(cls.key), cls.key)
        if block is None:
            return None
        decay = read_value(block.get("decay", 0.99), Fraction, join(cls.key, "decay"))
        return read_options(cls, block, cls.key, decay=decay)

    def check(self) -> None:
        shaped = self.dynamic_decay or self.start_step or isinstance(self.decay, Schedule)
        if self.debias and (self.init != "zero" or shaped or self.decay == 1):
            raise ValueError(
                "debias needs init: zero and a constant decay below 1, "
                "without start_step or dynamic_decay"
            )
        if self.equal_weight and (self.decay != 0.99 or self.dynamic_decay or self.init == "zero"):
            raise ValueError("equal_weight excludes decay, dynamic_decay and init: zero")
        if self.buffers and self.init == "zero" and not (self.debias or self.start_step):
            raise ValueError(
                "buffers with init: zero needs debias, since constant buffers would shrink"
            )

    def to_data(self) -> dict[str, Any]:
        data = super().to_data()
        if self.buffers is None:  # A resume compares this with data from before the key existed.
            del data["buffers"]
        return data

    @property
    def counts_moves(self) -> bool:
        """Whether `weight` needs the number of moves, which only a parameter's own count tells."""
        return self.debias or self.dynamic_decay or self.equal_weight or self.init == "first"

    @property
    def reads_count(self) -> bool:
        """Whether the share of new weights depends on how many updates a parameter has had."""
        return self.counts_moves or self.start_step > 0

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        from_zero = self.init == "zero" and not self.debias  # A debiased average forgets its start.
        pulls = bool(self.overwrite_every or self.overwrite_on_finalize)
        return {"average": Slot(0.0 if from_zero else "param", pulls=pulls)}

    def flags(self, step: Step) -> Flags:
        period = self.overwrite_every
        return {f"{self.key}.overwrite": step.ends_period(period)} if period else {}

    def param_flags(self, xp: Ops, done: Array, of_run: Array, missed: Array) -> Flags:
        if self.every == 1:
            return {}
        return {f"{self.key}.due": self.is_due(done, of_run, missed)}

    def is_due(self, done: Array, of_run: Array, missed: Array) -> Array:
        if self.every == 1:
            return True
        if self.counts_moves:
            of_run, missed = done, 0
        shift = (-self.start_step - 1) % self.every if self.from_start else 0
        phase = (of_run % self.every + shift) % self.every
        return (phase >= self.every - 1) | (missed > phase) | (done < self.start_step)

    def param_scalars(self, step: Step, rule: Rule, lr: Array, done: Array) -> Scalars:
        return {f"{self.key}.weight": self.weight(step.xp, done)}

    def weight(self, xp: Ops, done: Array) -> Array:
        """1 - decay: the share of the new parameters in the average."""
        weight = xp.complement(self.decay)
        if self.debias:  # The slot holds A / (1 - decay^t), so reading it needs no count.
            return weight / bias_correction(xp, self.decay, self._times(xp, xp.real(done)) + 1)
        if self.dynamic_decay or self.equal_weight:
            age = self._times(xp, xp.maximum(xp.real(done) - float(self.start_step), 0.0))
            weight = 1 / (age + 1) if self.equal_weight else xp.maximum(weight, 9 / (age + 10))
        if not self.start_step and self.init != "first":
            return weight
        first = 1 if self.from_start else self.every
        start = max(self.start_step, first) if self.init == "first" else self.start_step
        return xp.where(xp.real(done) < float(start), 1.0, weight)

    def _times(self, xp: Ops, updates: Array) -> Array:
        """How often the average has moved before an update in which it moves, after `updates`."""
        return updates if self.every == 1 else xp.floor((updates + 0.5) / self.every)

    @staticmethod
    def mixed(xp: Ops, average: Array, p: Array, weight: Array) -> Array:
        mixed = xp.lerp(average, p, xp.cast(weight, p))
        # Mixing an infinite weight with its average would give NaN.
        return xp.where(xp.abs(p) < math.inf, mixed, p)

    def after_rule(self, xp: Ops, u: ParamUpdate, k: Scalars, flags: Flags) -> None:
        due, average = flags.get(f"{self.key}.due", True), u.old["average"]
        if not known_zero(due):
            p = xp.widen(u.param(xp))
            weight = xp.where(xp.both(due, flags["applies"]), k[f"{self.key}.weight"], 0.0)
            average = u.new["average"] = self.mixed(xp, average, p, weight)
        overwrite = xp.both(flags.get(f"{self.key}.overwrite", False), flags["applies"])
        if not known_zero(overwrite):
            u.jump(xp, overwrite, u.allowed(average))
