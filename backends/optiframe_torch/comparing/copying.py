"""Copies of a live optimizer and its scheduler, for other parameters and without their past."""

import contextlib
import copy
import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import lr_scheduler

from optiframe.errors import SpecError
from optiframe_torch.interop import reading, stock
from optiframe_torch.optimizer import Optimizer

Twins = Mapping[Tensor, nn.Parameter]
_BUILD_IT = "Pass a function that builds it, as in lambda params: "


def params_of(optimizer: Any) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def copies(optimizer: Any, scheduler: Any, twins: Twins) -> tuple[Any, Any]:
    """As they were before their first step."""
    name, params = type(optimizer).__name__, params_of(optimizer)
    if not all(param in twins for param in params):
        if [x.shape for x in params] != [x.shape for x in twins]:
            raise ValueError(
                f"params: {name} trains other parameters. Pass its model, or one for each side "
                "as params=(a's, b's)."
            )
        twins = dict(zip(params, twins.values(), strict=True))
    if any(hooks for key, hooks in vars(optimizer).items() if key.startswith("_optimizer_step_")):
        raise ValueError(f"{name} has step hooks, which cannot be copied. {_BUILD_IT}{name}(...)")
    memo = {id(old): new for old, new in twins.items()}
    if reading.is_stock(optimizer):
        keywords = inspect.signature(type(optimizer)).parameters.keys() & optimizer.defaults.keys()
        groups = copy.deepcopy(optimizer.param_groups, memo)
        for group in groups:  # The stand-ins are on the CPU.
            group.update({key: False for key in ("fused", "capturable") if group.get(key)})
        keywords -= {"fused", "capturable"}
        new = type(optimizer)(groups, **{key: optimizer.defaults[key] for key in keywords})
    elif any(optimizer.state.values()):
        raise ValueError(f"{name} has state, and only it knows the start. {_BUILD_IT}{name}(...)")
    elif isinstance(optimizer, Optimizer):
        new = copy.deepcopy(optimizer, memo)
    else:  # torch's own way to copy would drop a subclass's attributes.
        new = memo[id(optimizer)] = object.__new__(type(optimizer))
        own = {key: x for key, x in vars(optimizer).items() if key != "step"}
        vars(new).update(copy.deepcopy(own, memo))
    if scheduler is None:
        return new, None
    if any(getattr(x, "last_epoch", 0) > 0 for x in _parts(scheduler)):
        return new, _rewound(scheduler, new)
    return new, copy.deepcopy(scheduler, memo | {id(optimizer): new})


def _parts(scheduler: Any) -> list[Any]:
    return [scheduler, *vars(scheduler).get("_schedulers", ())]


def _rewound(scheduler: Any, optimizer: Any) -> Any:
    """A new one like it, for the copy of its optimizer."""
    groups = optimizer.param_groups
    for group in groups:
        group["lr"] = group.pop("initial_lr", group["lr"])
    if type(scheduler) is lr_scheduler.LambdaLR:
        return lr_scheduler.LambdaLR(optimizer, scheduler.lr_lambdas)
    with contextlib.suppress(SpecError, AttributeError, TypeError):
        first, *rest = (reading.scheduler_config(scheduler, i) for i in range(len(groups)))
        if all(config == first for config in rest):
            return stock.make_scheduler(optimizer, first)
    name = type(scheduler).__name__
    raise ValueError(f"{name} has been stepped, and cannot be rewound. {_BUILD_IT}{name}(...)")
