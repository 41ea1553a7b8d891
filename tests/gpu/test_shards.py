"""DTensor's local shards take the kernels, and the operations that stand in for them."""

import pytest

from support import devices


@pytest.mark.parametrize("interpret", ["1", "0"], ids=["kernels", "multi-tensor"])
def test_each_rank_ends_as_one_device_does_also_after_resuming(tmp_path, interpret):
    devices.launch("torch_shards", tmp_path, TRITON_INTERPRET=interpret)
    for case in devices.SPECS:
        for route in ("unbroken", "dcp", "middle"):
            for rank in (0, 1):
                devices.assert_is_the_whole_run(case, tmp_path / f"fsdp-{case}-{route}-end-{rank}")
