"""FSDP2 on two gloo processes, whose CPU tensors are treated as a GPU's."""

import os

import torch

from optiframe_torch import ops
from support import devices
from support.devices import torch_ranks


def main(rank):
    ops.on_host = lambda tensors: False
    mesh = torch_ranks.join(rank)
    for case in devices.SPECS:
        path = torch_ranks.run("fsdp", case, mesh).paths()["fc1.bias"]
        falls_back = os.environ["TRITON_INTERPRET"] == "0"
        assert path.startswith(("multi-tensor", "owned")) == falls_back, path
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
