"""Runs and trains networks whose variables are torch tensors."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.atomic import replacing
from optiframe.base.trees import mapped
from optiframe.networks.runner import Batch, Math, Runner, Step, Task, leaves
from optiframe_torch.batching import vmap

_NO_GENERATOR = ("cpu", "meta")  # These devices have no generator but the default one.


def _reduce(kind: str, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if kind == "std":
        return x.std(axes, correction=0)
    return getattr(x, f"a{kind}" if kind in ("min", "max") else kind)(axes)


def _one_hot(labels: Tensor, logits: Tensor) -> Tensor:
    return (labels[..., None] == torch.arange(logits.shape[-1], device=logits.device)).to(logits)


def forked_rng(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Leave the global generators as they were."""
    if device.type in _NO_GENERATOR:
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


def seed_rng(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type not in _NO_GENERATOR:
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


class TorchRunner(Runner):
    """Runs an ensemble with a vectorised forward pass, followed by an ordinary backward pass."""

    math = Math(
        torch.where,
        Tensor.type_as,
        lambda x: -torch.nn.functional.logsigmoid(-x),  # softplus turns linear too early.
        lambda x: torch.log_softmax(x, -1),
        _one_hot,
        _reduce,
        lambda members: torch.stack(list(members)),
    )
    export_suffix = ".pt2"
    averages_buffers = True
    _fitting = False

    @staticmethod
    def stack(variables: Sequence[Tensor]) -> Tensor:
        stacked = torch.stack([variable.detach() for variable in variables])
        if isinstance(variables[0], torch.nn.Parameter):
            return torch.nn.Parameter(stacked, variables[0].requires_grad)
        return stacked

    @staticmethod
    def write(variable: Tensor, value: np.ndarray) -> None:
        variable.detach().copy_(torch.from_numpy(np.array(value)))

    @staticmethod
    def is_native(x: Any) -> bool:
        return isinstance(x, Tensor)

    @contextlib.contextmanager
    def fitting(self) -> Iterator[None]:
        with forked_rng(self.params[0].device), torch.enable_grad():
            self._fitting = True
            try:
                yield
            finally:
                self._fitting = False

    def rest(self) -> None:
        for param in self.params:
            param.grad = None

    @property
    def frozen(self) -> list[int]:
        return [index for index in self.trained if not self.params[index].requires_grad]

    def freeze(self, indices: Sequence[int]) -> None:
        for index in self.trained:
            self.params[index].requires_grad_(index not in indices)

    def _convert(self, batch: Batch) -> Batch:
        like = self.params[self.trained[0]]
        device, dtype = like.device, like.dtype

        def tensor(x: Any) -> Tensor:
            if isinstance(x, np.ndarray):  # torch shares only memory that it could write to.
                x = torch.from_numpy(x if x.flags.carray else x.copy())
            if x.dtype is not dtype and x.is_floating_point():
                x = x.to(dtype)
            return x if x.device == device else x.to(device)

        inputs, targets, weights = [tuple(map(tensor, arrays)) for arrays in batch[:3]]
        return Batch(inputs, targets, weights, batch.seed)

    def _seeded(self, batch: Batch, seed: Any) -> Batch:
        if self._fitting:
            seed_rng(self.params[0].device, int(seed))
        return Batch(*batch[:3], int(seed))

    def over_members(self, task: Task, params: Any, buffers: Any, batch: Batch, idx: Any) -> Any:
        if self.members is None or idx is not None:
            batch = self._seeded(batch, batch.seed)
        return super().over_members(task, params, buffers, batch, idx)

    def vectorise(self, task: Task, params: Any, buffers: Any, batch: Batch) -> Any:
        seed = self._seeded(batch, np.bitwise_xor.reduce(batch.seed)).seed

        def member(params: Any, buffers: Any, inputs: Any, targets: Any, weights: Any) -> Any:
            return task(params, buffers, Batch(inputs, targets, weights, seed))

        return vmap(member, (params, [buffer.clone() for buffer in buffers], *batch[:3]))

    def loop(self, task: Task, params: Any, buffers: Any, batch: Batch) -> Any:
        rows, results = [param.unbind() for param in params], []
        for i, seed in enumerate(batch.seed):
            inputs, targets, weights = (tuple(x[i] for x in arrays) for arrays in batch[:3])
            seeded = self._seeded(Batch(inputs, targets, weights, None), seed)
            results.append(task([row[i] for row in rows], [b[i].clone() for b in buffers], seeded))
        return mapped(lambda *members: torch.stack(members), *results)

    def run(
        self,
        task: Task,
        batch: Batch,
        idx: int | None,
        *,
        averaged: bool = False,
        differentiable: bool = False,
        own_rows: bool = False,
    ) -> Any:
        params, buffers, batch = self.params, self.buffers, self._convert(batch)
        if averaged:  # A layer may write to its buffers even in evaluation mode.
            params = self.with_trained(params, self.averages())
            buffers = self.with_buffers(buffers, mapped(Tensor.clone, self.buffer_averages()))
        if self.members is not None and idx is None and not own_rows:
            inputs, targets, weights = mapped(lambda x: x.expand(self.members, *x.shape), batch[:3])
            batch = Batch(inputs, targets, weights, batch.seed)
        with torch.set_grad_enabled(differentiable and torch.is_grad_enabled()):
            return mapped(Tensor.contiguous, self.over_members(task, params, buffers, batch, idx))

    def probe(self, task: Task, batch: Batch) -> None:
        buffers = [buffer.clone() for buffer in self.buffers]
        with torch.no_grad(), forked_rng(self.params[0].device):
            self.over_members(task, self.params, buffers, self._convert(batch), 0)

    def train(self, task: Task, steps: Iterable[Step], idx: int | None) -> np.ndarray:
        self.start_averages()
        losses = [self._step(task, batch, idx, active) for batch, active in steps]
        return self.read(torch.stack(losses)).reshape(len(losses), -1)

    def _step(self, task: Task, batch: Batch, idx: int | None, active: np.ndarray | None) -> Tensor:
        # One member's layers would change a view of the stack in place, which autograd forbids.
        buffers = self.buffers if idx is None else [buffer.clone() for buffer in self.buffers]
        loss, buffers = self.over_members(task, self.params, buffers, self._convert(batch), idx)
        if not loss.requires_grad:
            raise ValueError("the loss depends on no parameter that requires a gradient")
        for param in self.params:
            param.grad = None
        loss.backward(torch.ones_like(loss) if loss.ndim else None)
        active = None if active is None or active.all() else active
        for old, new in zip(self.buffers, buffers, strict=True):
            if active is not None:
                flags = torch.as_tensor(active, device=old.device)
                new = torch.where(flags.reshape(-1, *[1] * (old.ndim - 1)), new, old)
            if new is not old:
                old.detach().copy_(new.detach())
        self.optimizer.step(active=active)
        return loss.detach()

    def export(
        self, function: Callable[..., Any], constants: Any, example: Any, path: Path
    ) -> None:
        params, buffers, device = self.params, self.buffers, self.params[0].device
        constants = mapped(lambda x: torch.tensor(x, device=device), constants)

        class Policy(torch.nn.Module):
            def forward(self, *arguments: Any) -> Tensor:
                return function(params, buffers, constants, *arguments)

        # An example of one row would fix that length.
        arguments = mapped(lambda x: torch.tensor(x.repeat(2, 0), device=device), example)
        lengths = mapped(lambda _: {0: torch.export.Dim.DYNAMIC}, example)
        policy = Policy()
        policy.network = self.parts.network  # So that its weights are saved under their names.
        with torch.no_grad():
            program = torch.export.export(
                policy, arguments, dynamic_shapes=(lengths,), strict=False
            )
        with replacing(path) as scratch, scratch.open("wb") as file:
            torch.export.save(program, file)

    def jacobian(self, task: Task, batch: Batch, idx: int | None) -> list[np.ndarray]:
        params, buffers = (
            [x.detach() if idx is None else x.detach()[idx] for x in group]
            for group in (self.params, self.buffers)
        )

        def outputs(params: list[Tensor], sample: Sequence[Tensor]) -> Tensor:
            one = Batch(tuple(x[None] for x in sample), (), (), int(batch.seed))
            return torch.cat([x.reshape(-1) for x in leaves(task(params, buffers, one))])

        inputs = self._convert(batch).inputs
        try:
            per_sample = torch.vmap(torch.func.jacrev(outputs), (None, 0), randomness="different")
            return [self.read(x) for x in per_sample(params, inputs)]
        except RuntimeError:  # Some layer has no rule for vmap.
            rows = [
                torch.autograd.functional.jacobian(
                    lambda *params, sample=sample: outputs(list(params), sample), tuple(params)
                )
                for sample in zip(*inputs, strict=True)
            ]
        return [self.read(torch.stack(column)) for column in zip(*rows, strict=True)]
