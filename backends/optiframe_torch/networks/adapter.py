"""torch modules as functions of their parameters."""

import atexit
import contextlib
import dataclasses
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from optiframe.base.trees import mapped
from optiframe.networks.adapter import Example, Networks, Processes, Standalone
from optiframe.networks.building import launched_processes
from optiframe.networks.runner import Batch, Called, Keywords, Parts
from optiframe_torch import cudnn
from optiframe_torch.describe import describe_module
from optiframe_torch.networks import transformer_layers
from optiframe_torch.networks.runner import TorchRunner, forked_rng, seed_rng
from optiframe_torch.state.buffers import persistent_buffers


class TorchNetworks(Networks):
    copies_networks = True
    index_dtype = np.int64

    def accepts(self, network: Any) -> bool:
        return isinstance(network, nn.Module)

    @contextlib.contextmanager
    def seeded(self, seed: int, device: Any = None) -> Iterator[None]:
        device = device or torch.get_default_device()
        with forked_rng(device):
            seed_rng(device, seed)
            yield

    def take_apart(self, network: nn.Module, example: Example | None, seed: int) -> Parts | None:
        network.eval()
        lazy = [p for p in (*network.parameters(), *network.buffers()) if nn.parameter.is_lazy(p)]
        if lazy:
            if example is None:
                return None
            inputs = mapped(lambda x: torch.as_tensor(x, device=lazy[0].device), example)
            inputs = mapped(lambda x: x.to(lazy[0].dtype) if x.is_floating_point() else x, inputs)
            with torch.no_grad():
                network(*inputs)
        described = describe_module(network)
        params, buffers = list(described), dict(network.named_buffers())
        # A parameter is frozen for as long as it does not require a gradient.
        trainable = [param.is_floating_point() for param in params]
        call = ModuleCall(network, [*params, *buffers.values()], len(params))
        infos = list(described.values())
        averaged = set(map(id, persistent_buffers(network)))
        names = [name if id(x) in averaged else None for name, x in buffers.items()]
        return Parts(
            ModuleRunner, network, infos, params, trainable, buffers, call, buffer_names=names
        )

    def standalone(
        self, make: Callable[[], Any], example: Example, seed: int, dtype: str, device: Any
    ) -> Standalone:
        device = _of_this_rank(torch.device(device or "cpu"))
        with self.seeded(seed, device):
            if not self.accepts(network := make()):
                raise TypeError(f"network: got {type(network)}, expected a torch module")
            parts = self.take_apart(network.to(device, getattr(torch, dtype)), example, seed)
        assert parts is not None
        trained, processes = _data_parallel(network, device)

        def call(_: Any, __: Any, batch: Batch, training: bool, keywords: Keywords) -> Called:
            """Call the module with its own tensors, as DDP requires. Nothing is stacked here."""
            if network.training != training:
                network.train(training)
            return Called((trained if training else network)(*batch.inputs, **dict(keywords)), [])

        def untrained() -> dict[str, Tensor]:
            persistent = network.state_dict()
            return {name: x for name, x in network.named_buffers() if name in persistent}

        parts = dataclasses.replace(parts, buffers={}, call=call, buffer_names=())
        return Standalone(parts, untrained, lambda: network, processes)

    def transformer(self, config: Any) -> nn.Module:
        return transformer_layers.Network(config)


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
        self._is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in module.modules())

    def _is_beyond_cudnn(self, params: Sequence[Tensor], training: bool) -> bool:
        is_lent = any(map(operator.is_not, params, self._own))
        return is_lent or (torch.is_grad_enabled() and not training)

    def __call__(
        self,
        params: Sequence[Tensor],
        buffers: Sequence[Tensor],
        batch: Batch,
        training: bool,
        options: Keywords,
    ) -> Called:
        module, given, new = self._module, [*params, *buffers], list(buffers)
        if module.training != training:
            module.train(training)
        try:
            for table, name, index in self._places:
                table[name] = given[index]
            if self._is_recurrent and self._is_beyond_cudnn(params, training):
                with cudnn.turned_off():
                    outputs = module(*batch.inputs, **dict(options))
            else:
                outputs = module(*batch.inputs, **dict(options))
            for table, name, index in self._buffer_places:  # A layer may have replaced one.
                new[index - self._n_params] = table[name]
        finally:
            for table, name, index in self._places:
                table[name] = self._own[index]
        return Called(outputs, new)


class ModuleRunner(TorchRunner):
    """Runs a torch module, which has a training mode. Keras on torch uses the base class."""

    def buffer_source(self) -> Any:
        """A standalone module runs on its own buffers, and may replace them."""
        return super().buffer_source() if self.buffers else self.parts.network

    def rest(self) -> None:
        super().rest()
        self.parts.network.eval()


def _of_this_rank(device: torch.device) -> torch.device:
    """Under torchrun, "cuda" is the rank's own GPU, unless the program has chosen one."""
    if device.type != "cuda" or "LOCAL_RANK" not in os.environ:
        return device
    if device.index is None:
        # A launcher may show each rank only its own GPU.
        own = int(os.environ["LOCAL_RANK"]) % max(1, torch.cuda.device_count())
        device = torch.device("cuda", torch.cuda.current_device() or own)
    torch.cuda.set_device(device)  # NCCL's barrier uses the current device.
    return device


def _data_parallel(network: nn.Module, device: torch.device) -> tuple[nn.Module, Processes]:
    """The module to train, and the processes that share it."""
    # Under torchrun, start the process group if the user has not.
    if launched_processes() > 1 and not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(
            lambda: distributed.is_initialized() and distributed.destroy_process_group()
        )
    started = distributed.is_available() and distributed.is_initialized()
    if not started or (size := distributed.get_world_size()) == 1:
        return network, Processes()

    def mean(value: float) -> float:
        total = torch.tensor(value, dtype=torch.float64, device=device)
        distributed.all_reduce(total)
        return float(total) / size

    # A user's network may leave parameters out of a step.
    wrapped = nn.parallel.DistributedDataParallel(
        network, find_unused_parameters=type(network) is not transformer_layers.Network
    )
    return wrapped, Processes(distributed.get_rank(), size, mean, distributed.barrier)
