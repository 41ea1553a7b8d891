"""Training a Decision Transformer's network on torch, in one process or under DDP."""

import atexit
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from optiframe.optimizer import Optimizer
from optiframe.spec import Spec
from optiframe.transformer import learner
from optiframe.transformer.batch import Batch, mapped
from optiframe.transformer.config import Config
from optiframe_torch.describe import describe_module
from optiframe_torch.transformer_network import Network


class Learner(learner.Learner):
    def __init__(
        self, config: Config, spec: Spec, factory: learner.NetworkFactory | None, device: Any
    ) -> None:
        self._discrete, self._device = config.discrete, torch.device(device or "cpu")
        with self._seeded(config.seed):
            self._network = (factory or Network)(config)
            if not isinstance(self.network, nn.Module):
                raise TypeError(f"network: got {type(self.network)}, expected a torch module")
            self.network.to(self._device, getattr(torch, config.dtype))
            self.forward(learner.example_inputs(config))  # Lazy layers get their parameters.
        described = describe_module(self.network)
        infos = learner.portable(list(described.values()))
        params = {info.name: param for info, param in zip(infos, described, strict=True)}
        self.optimizer = Optimizer._described(spec, params, infos)
        self._trained = self.network
        if _join_process_group(self._device):
            self.rank, self.world_size = distributed.get_rank(), distributed.get_world_size()
            self._trained = nn.parallel.DistributedDataParallel(
                self.network, find_unused_parameters=factory is not None
            )

    def update(self, inputs: Batch, weights: np.ndarray, seed: int) -> float:
        if not self.network.training:
            self.network.train()
        with self._seeded(seed):
            loss = self.optimizer.minimize(self._loss, self._tensors(inputs), self._tensor(weights))
        if self.world_size > 1:
            distributed.all_reduce(loss)
        return loss.item() / self.world_size

    def _loss(self, _: Any, inputs: dict[str, Any], weights: Tensor) -> Tensor:
        outputs, actions = self._trained(inputs), inputs["actions"]
        if self._discrete:
            losses = functional.cross_entropy(outputs.mT, actions, reduction="none")
        else:
            losses = functional.mse_loss(outputs, actions, reduction="none").sum(-1)
        return (losses * weights).sum()

    @torch.no_grad()
    def forward(self, inputs: Batch) -> np.ndarray:
        if self.network.training:
            self.network.eval()
        return self.network(self._tensors(inputs)).cpu().numpy()

    def buffers(self) -> dict[str, np.ndarray]:
        return {name: x.cpu().numpy().copy() for name, x in self._buffers().items()}

    @torch.no_grad()
    def set_buffers(self, buffers: Mapping[str, np.ndarray]) -> None:
        for name, buffer in self._buffers().items():
            buffer.copy_(torch.tensor(buffers[name]))

    def barrier(self) -> None:
        if self.world_size > 1:
            distributed.barrier()

    def _buffers(self) -> dict[str, Tensor]:
        persistent = self.network.state_dict()
        return {name: x for name, x in self.network.named_buffers() if name in persistent}

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array).to(self._device)
        return tensor.long() if array.dtype.kind == "i" else tensor

    def _tensors(self, inputs: Batch) -> dict[str, Any]:
        return mapped(self._tensor, inputs)._asdict()

    @contextlib.contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """Seed torch's generators, and give the user's random state back afterwards."""
        kind = self._device.type
        if kind == "cpu":  # `manual_seed` visits every kind of device, which a small step feels.
            before = torch.get_rng_state()
            torch.default_generator.manual_seed(seed)
            try:
                yield
            finally:
                torch.set_rng_state(before)
        else:
            with torch.random.fork_rng([self._device], device_type=kind):
                torch.manual_seed(seed)
                yield


def _join_process_group(device: torch.device) -> bool:
    """Whether there are other processes. Under torchrun, start the group if nobody has."""
    if learner.launched_processes() > 1 and not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(
            lambda: distributed.is_initialized() and distributed.destroy_process_group()
        )
    started = distributed.is_available() and distributed.is_initialized()
    return started and distributed.get_world_size() > 1
