"""FSDP2 with its shards on the CPU, in a group that exchanges only what is on the GPU."""

import pytest
import torch

from support import devices


@pytest.mark.parametrize("ranks", [1, 2])
def test_offloaded_shards_end_as_one_device_does(tmp_path, ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip("NCCL needs a GPU for each rank")
    devices.launch("torch_offload", tmp_path, GROUP="nccl", RANKS=str(ranks))
