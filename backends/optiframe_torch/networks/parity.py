"""The parity check on torch: its built-in network, and forward hooks that watch a user's layers."""

import contextlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from optiframe.backend import Driver
from optiframe.backend.observing import Layer, Loss, Observer, OpenCall, Tap, Trace, settings_of
from optiframe.base.ops import to_numpy
from optiframe.params import wrappers
from optiframe.parity import task

_SETTINGS = {
    **dict.fromkeys(("eps", "epsilon", "variance_epsilon"), "epsilon"),
    **dict.fromkeys(("groups", "num_groups"), "groups"),
    **{name: name for name in ("momentum", "stride", "dilation", "padding", "ceil_mode")},
    "padding_mode": "padding_mode",
    "count_include_pad": "counts_padding",
    "kernel_size": "window",
    "num_heads": "heads",
}
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_STATISTICS = {"running_mean": "mean", "running_var": "var"}


@contextlib.contextmanager
def network(weights: task.Weights, dtype: str) -> Iterator[tuple[Any, Callable[..., Any]]]:
    with torch.device("meta"):  # Drawing initial weights would move the caller's random state.
        layers = OrderedDict(
            hidden=nn.Linear(task.PIXELS, task.WIDTH),
            norm=nn.LayerNorm(task.WIDTH, eps=task.NORM_EPS),
            tanh=nn.Tanh(),
            head=nn.Linear(task.WIDTH, task.CLASSES),
        )
    model = nn.Sequential(layers)
    values = [torch.tensor(x.T.astype(dtype, order="C")) for x in weights.values()]
    model.load_state_dict(dict(zip(model.state_dict(), values, strict=True)), assign=True)
    yield model, lambda m, x, y: nn.functional.cross_entropy(m(torch.tensor(x)), torch.tensor(y))


class TorchTrace(Trace):
    def is_array(self, x: Any) -> bool:
        is_dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
        return is_dense and not x.is_complex()

    def followed(self, x: Tensor, tap: Tap, is_output: bool) -> Tensor:
        if not torch.is_grad_enabled():
            tap.expects_gradient = is_output  # `no_grad` does what a stopped gradient does.
            return x
        if not x.requires_grad:
            return x
        # A view keeps what an in-place layer does to its input, but then loses its hook.
        x = x.clone() if is_output else x.view_as(x)

        def keep(gradient: Tensor | None) -> None:
            if gradient is not None:
                tap.gradients.append(np.array(to_numpy(gradient.to_dense())))

        x.register_hook(keep)
        tap.expects_gradient = True
        return x


@contextlib.contextmanager
def undisturbed(dtype: torch.dtype, params: Sequence[Tensor]) -> Iterator[None]:
    """Sets the default dtype for a while, and puts back the random generators and gradients."""
    devices = {x.device.index for x in params if x.is_cuda}
    before, gradients = torch.get_default_dtype(), [x.grad for x in params]
    try:
        torch.set_default_dtype(dtype)
        for param in params:
            param.grad = None
        with torch.random.fork_rng(devices=devices):
            yield
    finally:
        torch.set_default_dtype(before)
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Forces eager mode. If the compiler is not imported, which takes seconds, nothing is
    compiled."""
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    stance: contextlib.AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance


class TorchObserver(Observer):
    def __init__(self, driver: Driver) -> None:
        super().__init__(driver)
        self._dtype, self._params = torch.get_default_dtype(), list(driver.native.storage.params)

    def undisturbed(self) -> contextlib.AbstractContextManager[None]:
        return undisturbed(self._dtype, self._params)

    @contextlib.contextmanager
    def observing(self, loss: Loss) -> Iterator[tuple[Loss, Trace | None]]:
        model, trace = self.driver.params, TorchTrace()
        names = {x: info.name for x, info in zip(self._params, self.driver.plan.infos, strict=True)}
        with contextlib.ExitStack() as stack:
            stack.enter_context(uncompiled())
            for path, module in _watchable(model):
                params = [names[x] for x in module.parameters() if x in names]
                _hook(module, _described(path, module, params), trace, stack)
            yield loss, trace


def _watchable(model: Any) -> Iterator[tuple[str, nn.Module]]:
    """The modules to hook. Scripted ones take no hooks, and parametrizations compute weights."""
    if not isinstance(model, nn.Module):
        return
    for path, module in model.named_modules():
        is_parametrization = "parametrizations" in path.split(".")
        if not (is_parametrization or isinstance(module, torch.jit.ScriptModule)):
            yield path, module


def _described(path: str, module: nn.Module, params: Sequence[str]) -> Layer:
    settings = settings_of(module, _SETTINGS)
    if isinstance(module, _DROPOUTS):
        settings["rate"] = module.p
    if isinstance(module, nn.RMSNorm) and module.eps is None and module.weight is not None:
        settings["epsilon"] = torch.finfo(module.weight.dtype).eps
    if isinstance(settings.get("momentum"), (int, float)) and hasattr(module, "running_mean"):
        settings["decay"] = 1 - settings["momentum"]
    if "window" in settings:
        settings["channels_first"] = True
    name = ".".join(part for part in path.split(".") if part not in wrappers.INSIDE)
    return Layer(name, type(module).__name__, params, settings)


def _hook(module: nn.Module, layer: Layer, trace: Trace, stack: contextlib.ExitStack) -> None:
    calls: list[OpenCall] = []

    def statistics() -> dict[str, Any]:
        return {key: getattr(module, name, None) for name, key in _STATISTICS.items()}

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, args, kwargs = trace.enter(layer, args, kwargs, statistics)
        calls.append(call)
        return args, kwargs

    def after(_: nn.Module, args: Any, result: Any) -> Any:
        return trace.leave(calls.pop(), result)

    stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
    stack.enter_context(module.register_forward_hook(after))
