"""torch modules as approximators."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from optiframe.approximators.adapter import Batch, Called, Options, Parts, Task
from optiframe.approximators.building import Example
from optiframe.spec import Spec
from optiframe_torch.describe import describe_module
from optiframe_torch.network_runner import TorchRunner, forked_rng, seed_rng
from optiframe_torch.network_vmap import add_shortcuts


def accepts(network: Any) -> bool:
    return isinstance(network, nn.Module)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    device = torch.get_default_device()
    with forked_rng(device):
        seed_rng(device, seed)
        yield


def take_apart(network: nn.Module, example: Example | None, seed: int) -> Parts | None:
    network.eval()
    lazy = [p for p in (*network.parameters(), *network.buffers()) if nn.parameter.is_lazy(p)]
    if lazy:
        if example is None:
            return None
        inputs = [torch.as_tensor(x, device=lazy[0].device) for x in example]
        with torch.no_grad():
            network(*(x.to(lazy[0].dtype) if x.is_floating_point() else x for x in inputs))
    described = describe_module(network)
    params, buffers = list(described), dict(network.named_buffers())
    # A parameter is frozen for as long as it does not require a gradient.
    trainable = [param.is_floating_point() for param in params]
    call = ModuleCall(network, [*params, *buffers.values()], len(params))
    return Parts(ModuleRunner, network, list(described.values()), params, trainable, buffers, call)


class ModuleCall:
    """Calls a module with other tensors in the place of its own.

    `torch.func.functional_call` does the same, but looks every place up again on each call, which
    takes as long as a small network's forward pass.
    """

    def __init__(self, module: nn.Module, tensors: Sequence[Tensor], n_params: int) -> None:
        self._module, self._own, self._n_params = module, list(tensors), n_params
        positions = {id(tensor): index for index, tensor in enumerate(tensors)}
        self._places = [
            (table, name, positions[id(tensor)])
            for layer in module.modules()
            for table in (layer._parameters, layer._buffers)
            for name, tensor in table.items()
            if tensor is not None
        ]
        self._buffer_places = [place for place in self._places if place[2] >= n_params]

    def __call__(
        self,
        params: Sequence[Tensor],
        buffers: Sequence[Tensor],
        batch: Batch,
        training: bool,
        options: Options,
    ) -> Called:
        module, given, new = self._module, [*params, *buffers], list(buffers)
        if module.training != training:
            module.train(training)
        try:
            for table, name, index in self._places:
                table[name] = given[index]
            outputs = module(*batch.inputs, **dict(options))
            for table, name, index in self._buffer_places:  # A layer may have replaced one.
                new[index - self._n_params] = table[name]
        finally:
            for table, name, index in self._places:
                table[name] = self._own[index]
        return Called(outputs, new)


class ModuleRunner(TorchRunner):
    def __init__(self, parts: Sequence[Parts], members: int | None, spec: Spec) -> None:
        super().__init__(parts, members, spec)
        self._shortcuts = [] if members is None else add_shortcuts(self.parts.network)

    def vectorise(self, task: Task, params: Any, buffers: Any, batch: Batch) -> Any:
        try:
            return super().vectorise(task, params, buffers, batch)
        except RuntimeError as error:
            if not self._shortcuts or "view" not in str(error):
                raise
        while self._shortcuts:
            del self._shortcuts.pop().forward
        return super().vectorise(task, params, buffers, batch)

    @contextlib.contextmanager
    def fitting(self) -> Iterator[None]:
        try:
            with super().fitting():
                yield
        finally:
            self.parts.network.eval()
