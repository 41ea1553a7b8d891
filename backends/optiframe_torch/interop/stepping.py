"""Steps a torch optimizer and its scheduler as a training loop does, or skips ahead."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import lr_scheduler

from optiframe.backend.skipping import WATCHED, Counts, changed_numbers, python_numbers
from optiframe_torch.interop import reading
from optiframe_torch.interop.copying import has_step_hooks, unknown_start
from optiframe_torch.optimizer import Optimizer


class Run:
    """`originals` are the parameters of the user's model, which `params` stand in for."""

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
            or has_step_hooks(optimizer)
            or step is not inspect.unwrap(type(optimizer).step)
        )
        self.has_scheduler = scheduler is not None or has_step_hooks(optimizer)
        """A hook may step one."""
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
            for name, value in (state.items() if isinstance(state, dict) else ())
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
                    raise unknown_start(optimizer, name)


@contextlib.contextmanager
def _guarding(originals: Sequence[Tensor]) -> Iterator[None]:
    """A hook may clip the real model's gradients by mistake. It finds only a decoy there."""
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
