"""A step on a device that has no kernel."""

from unittest import mock

import pytest
import torch
from torch import nn

from optiframe import to_torch
from optiframe.rules import RULES
from optiframe_torch.step.eager import executor
from support.gpu import Recording
from support.problem import full_chain

BLOCK = [(30, 10), (30,), (10, 10), (10,), (40, 10), (10, 40)]


@mock.patch.object(executor, "HOST_BATCH_ELEMENTS", 2**24)
def operations(spec, blocks, dtype):
    params = [nn.Parameter(torch.ones(x, dtype=dtype)) for x in BLOCK * blocks]
    optimizer = to_torch(spec, params)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step(), optimizer.step()
    with Recording.made() as recording:
        optimizer.step(), optimizer.step()
    return recording.calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "spec",
    [
        full_chain(RULES["adamw"]),
        {"name": "adam", "clip_norm": {"value": 1, "per_tensor": True}},
        {"name": "lamb"},
        {"name": "adafactor", "clip_update": 1},
        {"name": "normuon"},
    ],
    ids=["chain", "per tensor", "lamb", "totals", "matrices"],
)
def test_more_tensors_of_the_same_shapes_take_no_more_operations(as_on_a_device, spec, dtype):
    few, many = (operations(spec, blocks, dtype) for blocks in (2, 5))
    assert [call[0] for call in few] == [call[0] for call in many]
