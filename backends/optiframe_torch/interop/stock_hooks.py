"""The hooks by which a stock torch optimizer clips and steps its scheduler, also in a copy."""

import collections
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from optiframe.errors import CheckpointError


def attach(optimizer: Any, norm: float | None, value: float | None, scheduler: Any) -> None:
    hooks: dict[str, Callable[..., Any]] = {}
    if norm or value:
        hooks["step_pre"] = functools.partial(_clip_before_step, norm, value)
    if scheduler is not None:
        optimizer.scheduler = scheduler
        hooks["step_post"] = _step_scheduler
        hooks["state_dict_post"], hooks["load_state_dict_pre"] = _save_scheduler, _load_scheduler
    for name, hook in hooks.items():
        getattr(optimizer, f"register_{name}_hook")(hook)
    if hooks:
        # The class must stay torch's own, and both `copy` and `pickle` ask the instance first.
        optimizer.__getstate__ = functools.partial(_state_with_hooks, optimizer, hooks)


def _state_with_hooks(optimizer: Any, hooks: dict[str, Callable[..., Any]]) -> dict[str, Any]:
    """torch leaves every hook out of a copy, but keeps a table of them that it finds there."""
    cls: Any = type(optimizer)
    state: dict[str, Any] = cls.__getstate__(optimizer)
    for name, hook in hooks.items():  # A number as the key could clash with a later hook's.
        state[f"_optimizer_{name}_hooks"] = collections.OrderedDict(optiframe=hook)
    own = vars(optimizer)
    return state | {key: own[key] for key in ("scheduler", "__getstate__") if key in own}


def _step_scheduler(optimizer: Any, *_: Any) -> None:
    if optimizer.scheduler.last_epoch > 0:
        optimizer.scheduler.step()
        return
    with warnings.catch_warnings():  # A copied scheduler has not wrapped `step`, and says so once.
        warnings.filterwarnings("ignore", "Seems like `optimizer.step")
        optimizer.scheduler.step()


def _save_scheduler(optimizer: Any, state: dict[str, Any]) -> None:
    state["scheduler"] = optimizer.scheduler.state_dict()


def _load_scheduler(optimizer: Any, state: dict[str, Any]) -> None:
    if "scheduler" not in state:
        raise CheckpointError(
            "this optimizer from to_stock has a scheduler, and the state dict has no 'scheduler', "
            "so the schedule would start again. Go on with the optimizer that saved it, or give "
            "the state dict that key, with the state of a scheduler that stands at the same step."
        )
    optimizer.scheduler.load_state_dict(state["scheduler"])


def _clip_before_step(
    norm: float | None,
    value: float | None,
    optimizer: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    def clip() -> None:
        params = [p for group in optimizer.param_groups for p in group["params"]]
        if norm:
            torch.nn.utils.clip_grad_norm_(params, norm)
        if value and any(p.grad is not None for p in params):
            torch.nn.utils.clip_grad_value_(params, value)

    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        return clip()

    def then_clip() -> Any:  # The gradients do not exist until the closure has run.
        loss = closure()
        clip()
        return loss

    return args[:1], {"closure": then_clip}
