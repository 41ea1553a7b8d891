"""Runs any torch optimizer and scheduler for `compare`, on stand-ins for a model's parameters."""

import contextlib
import copy
import inspect
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import lr_scheduler

from optiframe.backend.comparing import (
    NEEDS_LOSS,
    WATCHED,
    Counts,
    Running,
    StandIns,
    changed_numbers,
    python_numbers,
)
from optiframe.errors import SpecError
from optiframe.params import ParamInfo
from optiframe.params.infer import words
from optiframe.spec import Spec
from optiframe_torch import driver
from optiframe_torch.interop import reading, stock
from optiframe_torch.interop.reading import params_of
from optiframe_torch.optimizer import Optimizer

Twins = Mapping[Tensor, nn.Parameter]
_BUILD_IT = "Pass a function that builds it, as in lambda params: "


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
            optimizer, scheduler = _copies(*_unpacked(given), twins)
        if isinstance(optimizer, torch.optim.LBFGS):
            raise SpecError(f"torch's LBFGS {NEEDS_LOSS}.")
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            raise SpecError("ReduceLROnPlateau follows a metric, so compare without it.")
        run = _Run(optimizer, scheduler, params, originals, is_copy=not callable(given))
        if not run.has_scheduler and any("initial_lr" in x for x in optimizer.param_groups):
            raise ValueError(
                f"{type(optimizer).__name__} has a scheduler, and without it the verdict would be "
                "about another run. Give (optimizer, scheduler)."
            )
        spec = _spec(optimizer, scheduler, dict(zip(params, infos, strict=True)))
        is_ours = isinstance(optimizer, Optimizer)
        is_read = spec is not None and not (is_ours and scheduler is not None)
        has_end = type(scheduler) is lr_scheduler.OneCycleLR
        yield Running(
            run.step,
            lambda: [x.detach().numpy() for x in params],
            spec,
            *_label(optimizer, scheduler),
            is_whole=is_read and not run.has_foreign_code,
            skip=run.skip,
            skips_slowly=run.skips_slowly,
            advance=optimizer.advance if is_ours else None,
            length=scheduler.total_steps if has_end else math.inf,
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
    beside = "" if scheduler is None else f" with {type(scheduler).__name__}"
    if isinstance(optimizer, Optimizer):
        return f"optiframe's {optimizer.spec.name} on torch{beside}", None
    if reading.is_stock(optimizer):
        return f"torch's {type(optimizer).__name__}{beside}", "torch"
    return type(optimizer).__name__ + beside, None


def _shell(module: nn.Module, twins: Twins) -> nn.Module:
    """A copy of the module's layers that holds the stand-ins as its parameters."""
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


class _Run:
    """Steps as a training loop does, or skips ahead. `params` stand in for `originals`."""

    def __init__(
        self,
        optimizer: Any,
        scheduler: Any,
        params: Sequence[Tensor],
        originals: Sequence[Tensor],
        is_copy: bool,
    ) -> None:
        self._optimizer, self._scheduler = optimizer, scheduler
        self._params, self._originals, self._is_copy = params, originals, is_copy
        self._steps, self._counts = 0, Counts(self._numbers_in_state)
        self._is_ours = isinstance(optimizer, Optimizer)
        self._has_hidden_state = False
        # A scheduler wraps the instance's `step`, and so may the user.
        step = inspect.unwrap(vars(optimizer).get("step", type(optimizer).step))
        is_known = reading.is_stock(optimizer) or type(optimizer) is Optimizer
        self.has_foreign_code = (
            not is_known
            or _has_step_hooks(optimizer)
            or step is not inspect.unwrap(type(optimizer).step)
        )
        self.has_scheduler = scheduler is not None or _has_step_hooks(optimizer)
        """Whether there may be a scheduler. A hook may step one that we cannot see."""
        self.skips_slowly = scheduler is not None and type(scheduler) is not lr_scheduler.LambdaLR

    def step(self, grads: Sequence[np.ndarray]) -> None:
        if self._steps:  # Not after the step: a schedule need not have a value beyond its last.
            self._step_scheduler(1)
        is_sparse = isinstance(self._optimizer, torch.optim.SparseAdam)
        for param, grad in zip(self._params, grads, strict=True):
            if param.requires_grad:
                dense = torch.from_numpy(grad)
                param.grad = dense.to_sparse() if is_sparse else dense
        with contextlib.ExitStack() as stack:
            if self.has_foreign_code:
                stack.enter_context(_guarding(self._originals))
                if self._steps < WATCHED and not self._is_ours:
                    stack.enter_context(self._watching())
            self._optimizer.step()
        self._steps += 1
        self._counts.note_step()

    def skip(self, steps: int) -> bool:
        if self._has_hidden_state or self._is_ours:
            return False
        for (param, name), gain in self._counts.skip(steps).items():
            self._optimizer.state[param][name] += gain
        if self.skips_slowly:
            self._step_scheduler(steps)
        elif self._scheduler is not None:
            self._scheduler.last_epoch += steps
        return True

    def _step_scheduler(self, times: int) -> None:
        if self._scheduler is None:
            return
        with warnings.catch_warnings():  # A copied scheduler has not wrapped `step`.
            warnings.filterwarnings("ignore", "Seems like `optimizer.step")
            for _ in range(times):
                self._scheduler.step()

    def _numbers_in_state(self) -> dict[Any, float]:
        return {
            (param, name): value.item() if hasattr(value, "item") else value
            for param, state in self._optimizer.state.items()
            if isinstance(state, dict)
            for name, value in state.items()
            if isinstance(value, (int, float)) or getattr(value, "shape", None) in ((), (1,))
        }

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Notes whether the step changes a number outside the parameters' state."""
        optimizer = self._optimizer
        roots = {"optimizer": optimizer, "step": inspect.unwrap(type(optimizer).step)}

        def numbers() -> dict[str, Any]:
            states = (x for x in optimizer.state.values() if isinstance(x, dict))
            found = python_numbers(roots, {*map(id, (*states, *self._params))})
            return {path: x for path, x in found.items() if not path.endswith("._opt_called")}

        before, first = numbers(), python_numbers(getattr(optimizer, "defaults", {}))
        yield
        changed = changed_numbers(before, numbers())
        self._has_hidden_state |= bool(changed)
        if self._is_copy and not self._steps:
            for path in changed:
                name = path.rpartition(".")[2]
                is_as_made = ".param_groups." in path and before.get(path) == first.get(name)
                if before.get(path) and path.startswith("optimizer.") and not is_as_made:
                    raise _unknown_start(optimizer, name)


@contextlib.contextmanager
def _guarding(originals: Sequence[Tensor]) -> Iterator[None]:
    """Refuses a hook that clips the real model's gradients by mistake. It finds a decoy there."""
    trained = [x for x in originals if x.requires_grad and x.is_leaf and x.numel()]
    before = [x.grad for x in trained]
    smallest = min(trained, key=Tensor.numel, default=torch.zeros(1))
    try:
        for param in trained:
            param.grad = None
        decoy = smallest.grad = torch.ones_like(smallest)
        yield
    finally:
        for param, grad in zip(trained, before, strict=True):
            param.grad = grad
    if decoy._version:
        raise ValueError(
            "the optimizer's step changes the gradients of your model, and not those of the "
            "parameters that the function was given"
        )


def _has_step_hooks(optimizer: Any) -> bool:
    return any(x for key, x in vars(optimizer).items() if key.startswith("_optimizer_step_"))


def _unknown_start(optimizer: Any, attribute: str) -> ValueError:
    name = type(optimizer).__name__
    return ValueError(
        f"{name} may have been stepped, and the first value of its {attribute} is not known. "
        f"{_BUILD_IT}{name}(...)"
    )


def _copies(optimizer: Any, scheduler: Any, twins: Twins) -> tuple[Any, Any]:
    """Copies of the optimizer and scheduler for the stand-ins, as before their first step."""
    name, params = type(optimizer).__name__, params_of(optimizer)
    if not all(param in twins for param in params):
        if [x.shape for x in params] != [x.shape for x in twins]:
            raise ValueError(
                f"params: {name} trains other parameters. Pass its model, or one for each side "
                "as params=(a's, b's)."
            )
        twins = dict(zip(params, twins.values(), strict=True))
    if _has_step_hooks(optimizer):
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
    parts = [scheduler, *vars(scheduler).get("_schedulers", ())]
    if any(getattr(x, "last_epoch", 0) > 0 for x in parts):
        return new, _rewound(scheduler, new)
    return new, copy.deepcopy(scheduler, memo | {id(optimizer): new})


def _require_first_values(optimizer: Any) -> None:
    """A subclass may count in an attribute, so its numbers must be those of a new instance."""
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
        raise _unknown_start(optimizer, next(iter(numbers))) from None
    if changed := changed_numbers(numbers, _own_numbers(new)):
        raise _unknown_start(optimizer, changed[0])


def _own_numbers(optimizer: Any) -> dict[str, Any]:
    """The numbers in the attributes that a subclass adds."""
    usual = {*vars(torch.optim.SGD([torch.zeros(())])), "step", "_opt_called"}
    own = {name: x for name, x in vars(optimizer).items() if name not in usual}
    ignored = (optimizer, optimizer.defaults, optimizer.param_groups, *params_of(optimizer))
    return python_numbers(own, {*map(id, ignored)})


def _rewound(scheduler: Any, optimizer: Any) -> Any:
    """A scheduler like the given one but at its start, for the copy of its optimizer."""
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
