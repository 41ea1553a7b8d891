"""Copies of a live optimizer and its scheduler, for other parameters and without their past."""

import contextlib
import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import lr_scheduler

from optiframe.backend.skipping import changed_numbers, python_numbers
from optiframe.errors import SpecError
from optiframe_torch.interop import reading, stock
from optiframe_torch.optimizer import Optimizer

Twins = Mapping[Tensor, nn.Parameter]
_BUILD_IT = "Pass a function that builds it, as in lambda params: "


def params_of(optimizer: Any) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def has_step_hooks(optimizer: Any) -> bool:
    return any(x for key, x in vars(optimizer).items() if key.startswith("_optimizer_step_"))


def unknown_start(optimizer: Any, attribute: str) -> ValueError:
    name = type(optimizer).__name__
    return ValueError(
        f"{name} may have been stepped, and the first value of its {attribute} is not known. "
        f"{_BUILD_IT}{name}(...)"
    )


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
    if has_step_hooks(optimizer):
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
        _require_first_values(new)
    if scheduler is None:
        return new, None
    if any(getattr(x, "last_epoch", 0) > 0 for x in _parts(scheduler)):
        return new, _rewound(scheduler, new)
    return new, copy.deepcopy(scheduler, memo | {id(optimizer): new})


def _require_first_values(optimizer: Any) -> None:
    """A subclass may count in an attribute, so its numbers must be those of one that is new."""
    if not (numbers := _own_numbers(optimizer)):
        return
    first, *others = inspect.signature(type(optimizer)).parameters.values()
    known = {name.lstrip("_"): x for name, x in vars(optimizer).items()} | optimizer.defaults
    names = {x.name for x in others}
    if any(x.kind is x.VAR_KEYWORD for x in others):
        names |= optimizer.defaults.keys()
    groups = [
        {key: x for key, x in group.items() if key == "params" or key in optimizer.defaults}
        for group in optimizer.param_groups
    ]
    is_wrapper = hasattr(known.get(first.name), "param_groups")
    try:
        keywords = {name: known[name] for name in names & known.keys()}
        new = type(optimizer)(known[first.name] if is_wrapper else groups, **keywords)
    except (TypeError, ValueError):
        raise unknown_start(optimizer, next(iter(numbers))) from None
    if changed := changed_numbers(numbers, _own_numbers(new)):
        raise unknown_start(optimizer, changed[0])


def _own_numbers(optimizer: Any) -> dict[str, Any]:
    """Those in the attributes that a subclass adds."""
    usual = {*vars(torch.optim.SGD([torch.zeros(())])), "step", "_opt_called"}
    own = {name: x for name, x in vars(optimizer).items() if name not in usual}
    ignored = (optimizer, optimizer.defaults, optimizer.param_groups, *params_of(optimizer))
    return python_numbers(own, {*map(id, ignored)})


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
