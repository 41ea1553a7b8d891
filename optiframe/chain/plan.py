"""A spec resolved against a list of parameters: who gets which rule, and what state there is."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from optiframe.errors import OptiframeWarning, SpecError, suggestion
from optiframe.ops import NUMPY, Array, Ops
from optiframe.params import ROLES, ParamInfo, selects
from optiframe.rules import Rule, Slot, Slots
from optiframe.schedules import UNITS, Clock, evaluate, nominal
from optiframe.spec import Spec
from optiframe.spec.stages import WeightDecay

Counters = dict[str, Array]


class HostGroup(NamedTuple):
    """A host's own group of parameters, such as a torch param group, with what it has set."""

    size: int
    rule: Rule
    decay: WeightDecay | None
    decay_scale: float = 1.0


@dataclasses.dataclass(frozen=True)
class Cohort:
    """Parameters that share all per-step scalars."""

    key: str
    """Names the rule's carried scalars in the counters."""
    host_group: int
    rule: Rule
    lr_scale: float
    decay: WeightDecay | None
    decay_scale: float
    slot_layout: tuple[tuple[str, bool], ...]
    """The rule's slots, and whether each is shaped like the parameter."""

    @property
    def decay_mode(self) -> str:
        """The decay that the chain applies, where "own" leaves it to the rule."""
        mode = self.decay.mode if self.decay else "decoupled"
        return "own" if mode == self.rule.own_decay else mode


class Plan:
    """Everything about an optimizer that is fixed once its parameters are known."""

    def __init__(
        self, spec: Spec, infos: Sequence[ParamInfo], hosts: Sequence[HostGroup] | None = None
    ) -> None:
        self.spec = spec
        self.infos = list(infos)
        hosts = hosts or [HostGroup(len(infos), spec.rule, spec.weight_decay)]
        owners = [number for number, host in enumerate(hosts) for _ in range(host.size)]
        self.cohort_of = [
            self._resolve(info, number, hosts[number])
            for info, number in zip(infos, owners, strict=True)
        ]
        """Each parameter's cohort; None if it is frozen."""
        self.cohorts: dict[Cohort, list[int]] = {}
        for index, cohort in enumerate(self.cohort_of):
            if cohort is not None:
                self.cohorts.setdefault(cohort, []).append(index)
        used = {schedule.unit for _, schedule in spec.schedules()}
        self.units = [unit for unit in UNITS[1:] if unit in used]
        self.needs_norm = spec.clip_norm is not None or spec.on_nonfinite != "ignore"
        self.nominal_lr = nominal(spec.lr)
        self._slots: dict[int, dict[str, Slot]] = {}

    def _resolve(self, info: ParamInfo, number: int, host: HostGroup) -> Cohort | None:
        rule, decay, decay_scale = host.rule, host.decay, host.decay_scale
        lr_scale, frozen, key = 1.0, False, str(number)
        for position, group in enumerate(self.spec.groups):
            if any(selects(selector, info) for selector in group.match):
                key += f"g{position}"
                rule = group.rule or rule
                lr_scale = lr_scale if group.lr_scale is None else group.lr_scale
                frozen = frozen if group.frozen is None else group.frozen
                if group.weight_decay:
                    decay, decay_scale = group.weight_decay, 1.0
        if frozen:
            return None
        rule = rule.for_param(info)
        if decay and any(selects(selector, info) for selector in decay.exclude):
            decay = None
        if decay and decay.mode == "in_trust_ratio" and rule.own_decay != decay.mode:
            raise SpecError(
                f"groups: {info.name} gets {rule.name}, which has no in_trust_ratio decay."
            )
        layout = tuple((n, s.shape is None) for n, s in rule.slots(info.canonical_shape).items())
        return Cohort(f"{rule.name}{key}", number, rule, lr_scale, decay, decay_scale, layout)

    def check_selectors(self) -> None:
        """Refuse patterns that cannot work here, and warn of those that select nothing."""
        decays = [self.spec.weight_decay, *(group.weight_decay for group in self.spec.groups)]
        lists = [d.exclude for d in decays if d] + [group.match for group in self.spec.groups]
        for selector in dict.fromkeys(selector for items in lists for selector in items):
            if selector not in ROLES and not any(info.named for info in self.infos):
                raise SpecError(
                    f"the pattern {selector!r} needs parameter names, but these parameters have "
                    "none. Pass the model, or named parameters." + suggestion(selector, ROLES)
                )
            if selector not in ROLES and not any(selects(selector, info) for info in self.infos):
                names = ", ".join(info.name for info in self.infos[:6])
                problem = f"the pattern {selector!r} matches no parameter ({names}, ...)."
                warnings.warn(problem + suggestion(selector, ROLES), OptiframeWarning, stacklevel=2)
        if all(info.bare for info in self.infos) and any(
            "embedding" in items or ("norm" in items and "bias" not in items) for items in lists
        ):
            warnings.warn(
                "the spec selects norm or embedding parameters, but without their layers every "
                "vector counts as a bias and every matrix as a kernel. Pass the model to fix this.",
                OptiframeWarning,
                stacklevel=2,
            )

    def slots(self, index: int) -> dict[str, Slot]:
        """All state of one parameter: the rule's, then the chain's."""
        if index not in self._slots:
            self._slots[index] = self._declare_slots(index)
        return self._slots[index]

    def _declare_slots(self, index: int) -> dict[str, Slot]:
        cohort = self.cohort_of[index]
        if cohort is None:
            return {}
        slots = dict(cohort.rule.slots(self.infos[index].canonical_shape))
        if clashes := {"slow", "average", "accumulated", "seen", "step"}.intersection(slots):
            raise SpecError(
                f"{cohort.rule.name}: the slot names {sorted(clashes)} are the chain's."
            )
        if self.spec.lookahead:
            slots["slow"] = Slot("param")
        if average := self.spec.moving_average:
            slots["average"] = Slot(0.0 if average.starts_at_zero else "param")
        if self.spec.accumulate > 1:
            slots["accumulated"], slots["seen"] = Slot(), Slot(shape=())
        return slots

    def first_slots(self, xp: Ops, index: int, param: Array) -> Slots:
        """Fresh state for a parameter. It shares no memory with the parameter."""
        return {name: first_value(xp, slot, param) for name, slot in self.slots(index).items()}

    def first_counters(self) -> Counters:
        """Python ints for counts and floats for the rest."""
        counters: Counters = {"step": 0, "skipped": 0}
        if self.spec.accumulate > 1:
            counters["pending"] = 0
        for unit in self.units:
            counters[unit] = counters[f"{unit}_high"] = 0
        counters["last_lr"] = evaluate(NUMPY, self.spec.lr, lambda unit: Clock(0))
        counters["grad_norm"] = 0.0 if self.needs_norm else math.nan
        for cohort in self.cohorts:
            for name, start in cohort.rule.carried.items():
                counters[f"{name}@{cohort.key}"] = float(start)
        return counters

    def averaged(self, xp: Ops, index: int, param: Array, slots: Slots) -> Array:
        """A parameter's value for evaluation, in at least float32."""
        cohort = self.cohort_of[index]
        param = xp.widen(param)
        if cohort is None or not slots:
            return param
        own = cohort.rule.evaluation(xp, param, slots)
        return slots.get("average", param) if own is None else own

    @property
    def has_average(self) -> bool:
        own = any(cohort.rule.keeps_average for cohort in self.cohorts)
        return own or self.spec.moving_average is not None

    def require_average(self) -> None:
        if not self.has_average:
            raise SpecError("there are no averaged weights: add moving_average to the spec.")

    def copies(self) -> list[tuple[int, str]]:
        """The slots that the first update fills from their parameter, by index and name."""
        every = (
            (i, name, slot) for i in range(len(self.infos)) for name, slot in self.slots(i).items()
        )
        return [(index, name) for index, name, slot in every if slot.start == "param"]

    def following(self, index: int) -> list[str]:
        """The slots that restart from the parameter when it is set from outside."""
        slots = self.slots(index).items()
        return [name for name, slot in slots if slot.start == "param" or name == "average"]


def first_value(xp: Ops, slot: Slot, param: Array) -> Array:
    param = xp.widen(param)
    if slot.start == "param":
        return xp.copy(param)
    return xp.full(slot.shape, float(slot.start), param)
