"""FSDP2 with its shards on the CPU, in a group that exchanges only what is on the GPU."""

import pytest

from support import devices


@pytest.mark.parametrize(("group", "ranks"), [("nccl", "1"), ("cuda:gloo", "2")])
def test_offloaded_shards_end_as_one_device_does(tmp_path, group, ranks):
    """NCCL takes no two ranks on one GPU."""
    devices.launch("torch_offload", tmp_path, GROUP=group, RANKS=ranks)
