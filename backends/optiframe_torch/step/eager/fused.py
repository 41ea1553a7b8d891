"""Hands a cohort to torch's fused Adam kernel where the spec is exactly what it computes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamw import adamw

from optiframe.base.ops import known
from optiframe.plan.plan import Cohort
from optiframe.rules import Slots
from optiframe.rules.adam import Adam, AdamW
from optiframe.schedules.blocks import reals
from optiframe.stages.decay import WeightDecay
from optiframe.stages.maximize import Maximize
from optiframe.step.recording import GRADIENT, PARAM
from optiframe.step.scalars import ParamScalars

# All that the kernel computes. Anything else is declined.
_DEVICES = ("cpu", "cuda", "xpu")
_STAGES = (WeightDecay, Maximize)
_DECAY_MODES = ("decoupled", "l2")
_OPTIONS = ("betas", "eps", "amsgrad")


def _settings(cohort: Cohort, scalars: ParamScalars) -> tuple[Any, Any]:
    """The rule and the decay, with the values in force."""
    stages = (stage.bound(scalars.values) for stage in cohort.sources.stages)
    return cohort.rule_with(scalars.values), next(x for x in stages if isinstance(x, WeightDecay))


def accepts(cohort: Cohort, scalars: ParamScalars) -> bool:
    """Whether the kernel computes this cohort's update."""
    if type(cohort.rule) not in (Adam, AdamW) or any(type(x) not in _STAGES for x in cohort.stages):
        return False
    rule, decay = _settings(cohort, scalars)
    return (
        cohort.precision == "float32"
        and all(known(real.of(rule)) for real in reals(rule))
        and rule == type(rule)(**{name: getattr(rule, name) for name in _OPTIONS})
        and known(decay.value)
        and decay.mode in _DECAY_MODES
        and not decay.cautious
    )


def takes(arrays: Slots) -> bool:
    return arrays[PARAM].device.type in _DEVICES and all(
        x.dtype == torch.float32 and x.is_contiguous() and not x.is_neg() for x in arrays.values()
    )


def update(cohort: Cohort, scalars: ParamScalars, arrays: Sequence[Slots]) -> None:
    (rule, decay), first = _settings(cohort, scalars), arrays[0][PARAM]
    slots = {name: [each[name] for each in arrays] for name in arrays[0]}
    params, grads = slots[PARAM], slots[GRADIENT]

    def on_device(value: float | Tensor) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(first.device, torch.float32)
        return torch.full((), value, dtype=torch.float32, device=first.device)

    applies = scalars.flags["applies"]
    (adamw if decay.mode == "decoupled" else adam)(
        params,
        grads,
        slots["exp_avg"],
        slots["exp_avg_sq"],
        slots.get("max_exp_avg_sq", []),
        list(on_device(scalars.t - 1).reshape(-1).expand(len(params)).clone().unbind()),
        fused=True,
        found_inf=None if known(applies) else on_device(~applies),
        amsgrad=rule.amsgrad,
        beta1=rule.betas[0],
        beta2=rule.betas[1],
        lr=scalars.lr if known(scalars.lr) else on_device(scalars.lr),
        weight_decay=decay.value,
        eps=rule.eps,
        maximize=Maximize() in cohort.stages,
    )
    torch.autograd.graph.increment_version(params)
