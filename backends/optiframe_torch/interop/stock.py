"""Builds a spec from torch.optim's own classes. A pickled optimizer names the hooks here."""

import collections
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.optim import lr_scheduler

from optiframe.dialects import outgoing
from optiframe.dialects.libraries import torch_schedulers
from optiframe.errors import CheckpointError
from optiframe.params import ParamInfo
from optiframe.rules.muon import Muon
from optiframe.spec import Spec
from optiframe_torch.interop.reading import infos_of, params_of

_OUTSIDE = ("name", "lr_scheduler", "clip_norm", "clip_value")


def build(spec: Spec, params: Any) -> torch.optim.Optimizer:
    """Clipping and the scheduler, `optimizer.scheduler`, run as hooks of `step`."""
    infos = _describe(params)
    tensors = list(infos)
    outgoing.check_precision(spec, "torch", (x.dtype for x in tensors if x.requires_grad))
    outgoing.check_tensors(spec, "torch", list(infos.values()))
    parts = outgoing.split(spec, list(infos.values()))
    if not parts:
        raise ValueError("there are no parameters to optimize")
    configs = [
        outgoing.exact(_resolved(part, [tensors[i] for i in at]), "torch") for part, at in parts
    ]
    names = list(dict.fromkeys(config["name"] for config in configs))
    if len(names) > 1:
        reason = f"groups: a torch optimizer is of one class, and these need {' and '.join(names)}"
        raise outgoing.lacking("torch", [reason])
    schedulers = [config.get("lr_scheduler") for config in configs]
    if len({tuple(torch_schedulers.floors(x)) for x in schedulers}) > 1:
        reason = "groups: lr_scale scales the schedule's end, but eta_min is one for all groups"
        raise outgoing.lacking("torch", [reason])
    # A part whose rate is 0 stays there under any scheduler.
    moving = [x for x, config in zip(schedulers, configs, strict=True) if config["lr"]]
    if not all(_alike(moving[0], other) for other in moving):
        raise outgoing.lacking("torch", ["groups: their rates need different schedulers"])

    settings = [{k: v for k, v in config.items() if k not in _OUTSIDE} for config in configs]
    settings = [{k: tuple(v) if isinstance(v, list) else v for k, v in s.items()} for s in settings]
    cls = getattr(torch.optim, names[0])
    if len(parts) == 1:
        optimizer = cls([tensors[i] for i in parts[0][1]], **settings[0])
    else:
        named = all(info.named for info in infos.values())
        items = [(info.name, param) if named else param for param, info in infos.items()]
        members = ([items[i] for i in indices] for _, indices in parts)
        optimizer = cls([{"params": m, **s} for m, s in zip(members, settings, strict=True)])
    scheduler = next((c["lr_scheduler"] for c in configs if "lr_scheduler" in c), None)
    _attach_hooks(
        optimizer,
        configs[0].get("clip_norm"),
        configs[0].get("clip_value"),
        make_scheduler(optimizer, scheduler) if scheduler else None,
    )
    return optimizer


def _alike(a: Any, b: Any) -> bool:
    """Whether two schedulers' configs are equal but for rounding."""
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_alike(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_alike, a, b))
    return math.isclose(a, b) if isinstance(a, float) and isinstance(b, float) else bool(a == b)


def _resolved(part: Spec, params: Sequence[Tensor]) -> Spec:
    """Resets Muon's options for choosing matrices, which mean nothing once they are chosen."""
    if not isinstance(part.rule, Muon):
        return part
    if any(param.ndim != 2 for param in params):
        raise outgoing.lacking("torch", ["name: torch's Muon takes matrices only"])
    others = {key: getattr(Muon(), key) for key in Muon.__struct_fields__ if "adamw_" in key}
    return outgoing.changed(part, rule=replace(part.rule, orthogonalize="matrices", **others))


def _describe(params: Any) -> dict[Tensor, ParamInfo]:
    if params is None or isinstance(params, Tensor):
        raise TypeError("to_stock(spec, 'torch', params) needs a module or its parameters")
    if isinstance(params, (torch.nn.Module, Mapping)):
        return infos_of(params)
    items = list(params)
    if any(isinstance(item, Mapping) for item in items):
        raise TypeError("to_stock makes the param groups itself: write them as the spec's groups")
    if all(isinstance(item, tuple) for item in items):
        return infos_of(items)
    return {p: ParamInfo.of_bare(str(i), p.shape, named=False) for i, p in enumerate(items)}


def make_scheduler(optimizer: Any, config: Mapping[str, Any]) -> Any:
    keywords = {key: value for key, value in config.items() if key != "name"}
    if "schedulers" in keywords:
        keywords["schedulers"] = [
            make_scheduler(optimizer, part) for part in keywords["schedulers"]
        ]
    return getattr(lr_scheduler, config["name"])(optimizer=optimizer, **keywords)


def _attach_hooks(optimizer: Any, norm: float | None, value: float | None, scheduler: Any) -> None:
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
    """The optimizer's state with our hooks, which torch would leave out of a copy or a pickle."""
    cls: Any = type(optimizer)
    state: dict[str, Any] = cls.__getstate__(optimizer)
    # torch keeps a table of hooks that it finds in the state.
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
        params = params_of(optimizer)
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
