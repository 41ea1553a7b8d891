"""Hands a cohort to torch's fused Adam kernel where the spec is exactly what it computes."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamw import adamw

from optiframe.base.ops import known
from optiframe.plan.plan import Cohort
from optiframe.rules import Rule
from optiframe.rules.adam import Adam, AdamW
from optiframe.schedules.blocks import reals
from optiframe.stages.decay import NO_DECAY, WeightDecay
from optiframe.stages.maximize import Maximize
from optiframe.step.scalars import ParamScalars

# All that the kernel computes. Anything else is declined.
_DEVICES = ("cpu", "cuda", "xpu")
_STAGES = (WeightDecay, Maximize)
_DECAY_MODES = ("decoupled", "l2")
_OPTIONS = ("betas", "eps", "amsgrad")


def accepts(cohort: Cohort, rule: Rule) -> bool:
    """Whether the kernel computes this cohort's update. `rule` holds the current settings."""
    return (
        type(rule) in (Adam, AdamW)
        and all(known(real.of(rule)) for real in reals(rule))
        and rule == type(rule)(**{name: getattr(rule, name) for name in _OPTIONS})
        and all(type(stage) in _STAGES for stage in cohort.stages)
        and (cohort.decay or NO_DECAY).mode in _DECAY_MODES
        and not (cohort.decay or NO_DECAY).cautious
    )


def update(
    cohort: Cohort,
    scalars: ParamScalars,
    params: list[Tensor],
    grads: list[Tensor],
    slots: dict[str, list[Tensor]],
) -> bool:
    """Update the tensors and return True, or leave them and return False."""
    rule, first = cohort.rule_with(scalars.values), params[0]
    stages = (stage.bound(scalars.values) for stage in cohort.sources.stages)
    decay: Any = next(stage for stage in stages if isinstance(stage, WeightDecay))
    if not (
        isinstance(rule, Adam)
        and accepts(cohort, rule)
        and known(decay.value)
        and first.device.type in _DEVICES
        and first.dtype == grads[0].dtype == torch.float32
        and all(
            x.is_contiguous() and not x.is_neg()
            for column in (params, grads, *slots.values())
            for x in column
        )
    ):
        return False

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
    return True
