"""What the solvers need of torch: second derivatives, and a closure as their problem."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from optiframe.backend.driver import Arrays
from optiframe.backend.problem import StoredProblem
from optiframe.errors import SpecError
from optiframe_torch import cudnn, sharding
from optiframe_torch.describe import statistics
from optiframe_torch.state.storage import TorchStorage


def movable(storage: TorchStorage) -> list[int]:
    """A plain tensor is trained whether or not it requires a gradient."""
    plan, params = storage.plan, storage.params
    if any(map(sharding.is_sharded, params)):
        raise SpecError(f"{plan.spec.needs_loss} needs whole parameters, and these are sharded.")
    is_frozen = [isinstance(p, torch.nn.Parameter) and not p.requires_grad for p in params]
    return [index for index in plan.trained if not is_frozen[index]]


def hessian_products(
    function: Callable[[], Tensor], params: Sequence[Tensor]
) -> Callable[[Arrays], Arrays]:
    """A function that multiplies vectors by the Hessian of `function`'s sum. None stands for 0."""
    free = [index for index, param in enumerate(params) if param.requires_grad]
    inputs = [params[index] for index in free]
    # Other attention kernels, and cuDNN's recurrent layers, have no second derivative.
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        with cudnn.turned_off():
            value = function().sum()
        slopes = torch.autograd.grad(value, inputs, create_graph=True, allow_unused=True)
    curved = {i: x for i, x in zip(free, slopes, strict=True) if x is not None and x.requires_grad}

    def product(vectors: Arrays) -> Arrays:
        pairs = [(x, v.to(x.dtype)) for i, x in curved.items() if (v := vectors[i]) is not None]
        if not pairs:
            raise ValueError("the divergence has no second derivative in the parameters")
        outputs, weights = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, inputs, weights, retain_graph=True, allow_unused=True)
        return [*map(dict(zip(free, found, strict=True)).get, range(len(params)))]

    return product


class ClosureProblem(StoredProblem):
    """The closure of `step` computes the loss, calls `backward` and returns the loss.

    The model's running statistics move once for each update, however often the closure runs.
    """

    caller = "a closure"
    storage: TorchStorage

    def __init__(self, storage: TorchStorage, closure: Callable[[], Any]) -> None:
        super().__init__(storage)
        self._closure, self._has_run = closure, False

    def run(self) -> Any:
        # A solver keeps memory between steps, and inference tensors could not be written later.
        has_grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(has_grad):
            return super().run()

    def restore_statistics(self) -> None:
        for buffer, kept in self.statistics or ():
            buffer.copy_(kept)

    def movable(self) -> Sequence[int]:
        return [
            index for index in movable(self.storage) if self.storage.params[index].requires_grad
        ]

    def evaluate(self) -> Any:
        if self._has_run:
            for param in self.storage.params:
                param.grad = None
        self._has_run = True
        torch.clear_autocast_cache()  # A step may have changed the weights since the last run.
        with torch.enable_grad():
            loss = self._closure()
        model = self.storage.model.module
        if self.statistics is None and self.plan.spec.tries_steps and model is not None:
            self.statistics = [(x, x.clone()) for x in statistics(model).values()]
        if loss is None and self.plan.spec.tries_steps:
            raise TypeError(f"{self.plan.spec.needs_loss} needs the closure to return the loss")
        return loss

    def differentiate(self) -> tuple[Any, Arrays]:
        return self.evaluate(), [param.grad for param in self.storage.params]

    def apply(self, grads: Arrays) -> None:
        self.storage.step(grads, True)
