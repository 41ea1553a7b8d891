"""Hands a cohort to torch's fused Adam kernel where the spec is exactly what it computes."""

import torch
from torch import Tensor
from torch.optim.adam import adam

from optiframe.chain import Cohort, Tick
from optiframe.ops import known
from optiframe.rules.adam import Adam, AdamW
from optiframe.spec import Spec

_DEVICES = ("cpu", "cuda", "xpu")


def update(
    spec: Spec,
    cohort: Cohort,
    tick: Tick,
    params: list[Tensor],
    grads: list[Tensor],
    slots: dict[str, list[Tensor]],
) -> bool:
    """Update the tensors and return True, or leave them and return False."""
    rule, first = cohort.rule, params[0]
    if not isinstance(rule, Adam) or type(rule) not in (Adam, AdamW):
        return False
    stages = (spec.clip_norm, spec.clip_value, spec.lookahead, spec.moving_average)
    decay = tick.decay(cohort)
    if (
        (rule.eps_mode, rule.eps_root, rule.amsgrad_mode, spec.accumulate)
        != ("outside", 0, "raw", 1)
        or any(stage is not None for stage in stages)
        or cohort.decay_mode not in ("decoupled", "l2")
        or not known(decay)
        or first.device.type not in _DEVICES
        or not first.dtype == grads[0].dtype == torch.float32
        or not all(x.is_contiguous() for column in (params, grads, *slots.values()) for x in column)
    ):
        return False

    def on_device(value: float | Tensor) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(first.device, torch.float32)
        return torch.full((), value, dtype=torch.float32, device=first.device)

    lr = tick.lr(cohort)
    adam(
        params,
        grads,
        slots["exp_avg"],
        slots["exp_avg_sq"],
        slots.get("max_exp_avg_sq", []),
        list(on_device(tick.t - 1).repeat(len(params)).unbind()),
        fused=True,
        found_inf=None if known(tick.skips) else on_device(tick.skips),
        decoupled_weight_decay=cohort.decay_mode == "decoupled",
        amsgrad=rule.amsgrad,
        beta1=rule.betas[0],
        beta2=rule.betas[1],
        lr=lr if known(lr) else on_device(lr),
        weight_decay=decay,
        eps=rule.eps,
        maximize=spec.maximize,
    )
    torch.autograd.graph.increment_version(params)
    return True
