"""Training one network in several processes."""

import atexit

import torch
from torch import distributed, nn

from optiframe.networks.adapter import Processes
from optiframe.networks.building import launched_processes
from optiframe_torch.networks.transformer_layers import Network


def joined(network: nn.Module, device: torch.device) -> tuple[nn.Module, Processes]:
    """What to train, and with whom. Under torchrun, this starts the group if nobody has."""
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
        network, find_unused_parameters=type(network) is not Network
    )
    return wrapped, Processes(distributed.get_rank(), size, mean, distributed.barrier)
