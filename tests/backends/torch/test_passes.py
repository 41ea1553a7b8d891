"""The planner and the CPU's kernels, on rules with reductions, views and calls."""

import numpy as np
import pytest
import torch
from torch import nn

import optiframe
from support import EXHAUSTIVE, falling_back, make, random_rules, run
from support.problem import draw, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:the role or layout")


@pytest.mark.parametrize("seed", range(150 if EXHAUSTIVE else 12))
def test_a_rule_that_nobody_has_seen(seed):
    error, fallen = random_rules.error_on_torch(seed)
    assert error < 1e-12 and not fallen


@pytest.mark.parametrize("seed", range(3))
def test_in_float32(seed):
    error, fallen = random_rules.error_on_torch(seed, "float32")
    assert error < 1e-5 and not fallen


@pytest.mark.parametrize("seed", range(6))
def test_on_torchs_operations(seed, without_llvmlite):
    error, fallen = random_rules.error_on_torch(seed)
    assert error < 1e-12 and len(fallen) == len(random_rules.SHAPES)


@pytest.mark.parametrize("shape", [(700, 130), (3, 70_001), (20_000, 5), (5, 900, 3, 3)])
@pytest.mark.parametrize("spec", ["adafactor", "sm3", {"name": "lamb", "centralize": True}])
def test_reductions_that_are_split_among_chunks(spec, shape):
    start, grads = draw(2, {"w": shape})
    results = (run(make(backend, spec, start), grads) for backend in ("torch", "numpy"))
    assert relative_error(*results, start) < 1e-12


def test_a_nan_comes_through_a_maximum():
    start, (grad,) = draw(1, {"w": (40, 50)})
    grad["w"][3, 20], spec = np.nan, {"name": "sm3", "on_nonfinite": "ignore"}
    run(optimizer := make("torch", spec, start), [grad])
    slots = optimizer.state_dict()["params"]["w"]["slots"]
    assert [np.flatnonzero(np.isnan(slots[x])).tolist() for x in ("max_0", "max_1")] == [[3], [20]]


@pytest.mark.parametrize(
    ("spec", "passes"),
    [
        ("adamw", "one-pass"),
        ("lamb", "2 passes: sum, update"),
        ("novograd", "2 passes: sum, update"),
        ("prodigy", "2 passes: total, update"),
        ("sm3", "3 passes: max over axis 1, max over axis 0, update"),
        ("adafactor", "5 passes: sum over axis 1, sum over axis 0, sum, sum, update"),
        ("muon", "3 passes: sum, element-wise, [orthogonalize], update"),
        ({"name": "adamw", "centralize": True}, "2 passes: sum over axis 1, update"),
        ({"name": "adamw", "adaptive_clip": True}, "2 passes: sum over axis 1, update"),
        ({"name": "lamb", "cautious": True}, "3 passes: sum, sum, update"),
    ],
)
def test_the_passes_over_a_transformers_fused_projection(spec, passes):
    optimizer = optiframe.to_torch(spec, nn.TransformerEncoderLayer(8, 2, 16))
    assert optimizer.paths()["self_attn.in_proj_weight"] == passes
    assert not falling_back(optimizer)


def test_a_parameter_that_changed_its_shape_is_never_walked_as_before():
    param = nn.Parameter(torch.ones(4, 3))
    optimizer = optiframe.to_torch({"name": "sgd", "lr": 1}, [param])
    for shape in [(4, 3), (2, 3)]:
        param.data = torch.ones(shape)
        param.grad = torch.ones(shape)
        optimizer.step()
    assert not param.any() and optimizer.paths() == {"0": "multi-tensor: its shape has changed"}
