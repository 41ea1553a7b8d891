"""These run on CUDA, or on the CPU in Triton's interpreter; see the Makefile."""

import pytest
import torch

from optiframe_torch.step import kernels
from support import DEVICE


@pytest.fixture
def with_kernels(request, monkeypatch):
    if DEVICE == "cpu":
        request.getfixturevalue("as_on_a_device")
    monkeypatch.setattr(kernels, "failures", {})
    assert kernels.gpu_obstacle(torch.empty(0, device=DEVICE).device) is None


@pytest.fixture(params=["kernels", "operations"])
def either_path(request, with_kernels, monkeypatch):
    if request.param == "operations":
        monkeypatch.setattr(kernels, "gpu_obstacle", lambda device: "Triton is not installed")
    return request.param
