"""Runs any torch optimizer, with its scheduler, on stand-ins for a model's parameters."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import lr_scheduler

from optiframe.backend.running import NEEDS_LOSS, Running, StandIns
from optiframe.errors import SpecError
from optiframe.params import ParamInfo
from optiframe.params.infer import words
from optiframe.spec import Spec
from optiframe_torch import driver
from optiframe_torch.interop import reading
from optiframe_torch.interop.copying import Twins, copies, params_of
from optiframe_torch.interop.stepping import Run
from optiframe_torch.optimizer import Optimizer


def held_by(given: Any) -> Any:
    if callable(given):
        return None
    optimizer = _unpacked(given)[0]
    params = params_of(optimizer)
    names = [name for group in optimizer.param_groups for name in group.get("param_names", ())]
    return dict(zip(names, params, strict=True)) if len({*names}) == len(params) else params


@contextlib.contextmanager
def running(given: Any, stand_ins: StandIns) -> Iterator[Running]:
    infos, model = stand_ins.infos, stand_ins.model
    params = [
        nn.Parameter(torch.from_numpy(x), requires_grad=info.name not in stand_ins.untrained)
        for info, x in zip(infos, stand_ins.weights, strict=True)
    ]
    originals = [] if model is None else stand_ins.chosen(driver.tensors_of(model))
    twins = dict(zip(originals, params, strict=False))
    named = dict(zip((info.name for info in infos), params, strict=True))
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)  # Of the scalars that some optimizers keep.
        if callable(given):
            shell = _shell(model, twins) if isinstance(model, nn.Module) else _of_names(named)
            optimizer, scheduler = _unpacked(given(_listing(shell, params)))
            if not {*params}.issuperset(params_of(optimizer)):
                raise ValueError("the function must optimize the parameters that it is given")
        else:
            optimizer, scheduler = copies(*_unpacked(given), twins)
        if isinstance(optimizer, torch.optim.LBFGS):
            raise SpecError(f"torch's LBFGS {NEEDS_LOSS}.")
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            raise SpecError("ReduceLROnPlateau follows a metric, so compare without it.")
        is_copy = not callable(given)
        run = Run(optimizer, scheduler, params, originals, is_copy)
        if not run.has_scheduler and any("initial_lr" in x for x in optimizer.param_groups):
            raise ValueError(
                f"{type(optimizer).__name__} has a scheduler, and without it the verdict would be "
                "about another run. Give (optimizer, scheduler)."
            )
        spec = _spec(optimizer, scheduler, dict(zip(params, infos, strict=True)))
        is_ours = isinstance(optimizer, Optimizer)
        is_read = spec is not None and not (is_ours and scheduler is not None)
        yield Running(
            run.step,
            lambda: [x.detach().numpy() for x in params],
            spec,
            *_label(optimizer, scheduler),
            is_whole=is_read and not run.has_foreign_code,
            skip=run.skip,
            skips_slowly=run.skips_slowly,
            advance=optimizer.advance if is_ours else None,
            length=scheduler.total_steps
            if type(scheduler) is lr_scheduler.OneCycleLR
            else math.inf,
        )


def _unpacked(given: Any) -> tuple[Any, Any]:
    """The optimizer, and its scheduler or None."""
    if isinstance(given, (tuple, list)) and len(given) == 2:
        optimizer, scheduler = given
    elif isinstance(given, lr_scheduler.LRScheduler):
        optimizer, scheduler = given.optimizer, given
    else:
        optimizer, scheduler = given, None
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(
            f"got a {type(optimizer).__name__}; expected a torch optimizer, its scheduler or both. "
            "A function with arguments is given torch parameters."
        )
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ValueError("the scheduler does not belong to this optimizer")
    return optimizer, scheduler


def _spec(optimizer: Any, scheduler: Any, infos: Mapping[Tensor, ParamInfo]) -> Spec | None:
    if isinstance(optimizer, Optimizer):
        return optimizer.spec
    try:
        return reading.read_described(optimizer, scheduler, infos)
    except SpecError:
        return None


def _label(optimizer: Any, scheduler: Any) -> tuple[str, str | None]:
    beside = f" with {type(scheduler).__name__}" * (scheduler is not None)
    if isinstance(optimizer, Optimizer):
        return f"optiframe's {optimizer.spec.name} on torch{beside}", None
    if reading.is_stock(optimizer):
        return f"torch's {type(optimizer).__name__}{beside}", "torch"
    return type(optimizer).__name__ + beside, None


def _shell(module: nn.Module, twins: Twins) -> nn.Module:
    """The same layers around other parameters."""
    shell = object.__new__(type(module))
    params = {name: twins.get(x) for name, x in vars(module)["_parameters"].items()}
    layers = {name: _shell(x, twins) for name, x in module.named_children()}
    vars(shell).update(vars(module), _parameters=params, _modules=layers)
    return shell


def _of_names(named: Mapping[str, nn.Parameter]) -> nn.Module:
    root = nn.Module()
    for name, param in named.items():
        layer, (*path, leaf) = root, words.parts(name)
        for part in path:
            layer = vars(layer)["_modules"].setdefault(part, nn.Module())
        vars(layer)["_parameters"][leaf] = param
    return root


def _listing(shell: nn.Module, params: Sequence[Tensor]) -> nn.Module:
    """A module that is also the list of its parameters, so that a function may take either."""
    methods = {
        "__iter__": lambda _: iter(params),
        "__len__": lambda _: len(params),
        "__getitem__": lambda _, at: params[at],
    }
    shell.__class__ = type(type(shell).__name__, (type(shell),), methods)
    return shell
