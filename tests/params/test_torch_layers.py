"""What torch's layers, wrappers and custom modules tell."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import optiframe
from optiframe import explain, to_torch

pytestmark = pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")


def holding(title="Block", attributes=(), **shapes):
    module = type(title, (nn.Module,), {})()
    vars(module).update(attributes)
    for name, shape in shapes.items():
        module.register_parameter(name, nn.Parameter(torch.ones(shape)))
    return module


def told(model):
    return {row.name: (row.role, row.layout) for row in explain("muon", model)}


@pytest.mark.parametrize(
    ("module", "role", "layout", "guessed"),
    [
        (holding(cls_token=(1, 1, 8)), "embedding", "8", False),
        (holding(position_embeddings=(1, 5, 8)), "embedding", "5, 8", False),
        (holding("Embed", W_E=(9, 4)), "embedding", "", False),
        (holding(token_mixing_weight=(4, 4)), "embedding", "", True),
        (holding("ParallelLinear", weight=(3, 8, 4)), "kernel", "3 x (out 8, in 4)", True),
        (holding("ModConv", weight=(1, 8, 4, 3, 3)), "kernel", "out 8, in 4, window 3x3", True),
        (holding(A_log=(8, 4)), "other", "", False),
        (holding(mystery=(8, 4)), "other", "", True),
        (holding("MyRMSNorm", weight=(8,)), "norm", "", False),
        (holding("Router", {"hidden_size": 8}, weight=(3, 8)), "kernel", "out 3, in 8", False),
        (holding("Experts", {"d_in": 8}, w1=(3, 8, 4)), "kernel", "3 x (out 4, in 8)", False),
        (holding(weight=(3, 8, 4)), "kernel", "3 x (out 8, in 4)", True),
        (nn.ConvTranspose1d(2, 3, 4, bias=False), "kernel", "out 3, in 2, window 4", False),
    ],
)
def test_a_parameter_of_a_module(module, role, layout, guessed):
    (row,) = explain("muon", module)
    assert (row.role, row.layout, row.guessed) == (role, layout, guessed)
    assert (row.rule == "muon") == (role == "kernel")


def test_a_parametrized_layer_keeps_its_role_and_a_gain_is_a_norms():
    table = parametrize.register_parametrization(nn.Embedding(5, 4), "weight", nn.Identity())
    assert told(table) == {"parametrizations.weight.original": ("embedding", "")}
    normed = parametrizations.weight_norm(nn.Linear(4, 3, bias=False))
    assert [*told(normed).values()] == [("norm", "3"), ("kernel", "out 3, in 4")]
    with pytest.warns(FutureWarning):
        older = nn.utils.weight_norm(nn.Linear(4, 3, bias=False))
    assert told(older) == {"weight_g": ("norm", "3"), "weight_v": ("kernel", "out 3, in 4")}


def test_attentions_fused_matrix_is_three():
    assert told(nn.MultiheadAttention(8, 2))["in_proj_weight"] == ("kernel", "3 x (out 8, in 8)")


def test_muon_on_stacked_experts_is_torchs_muon_on_each():
    torch.manual_seed(0)
    experts = holding("Experts", {"is_transposed": False}, weight=(3, 4, 4))
    each = [nn.Parameter(x.detach().clone()) for x in experts.weight]
    spec = {"dialect": "torch", "name": "Muon", "lr": 0.1, "tensors": "by_layer"}
    ours, theirs = to_torch(spec, experts), torch.optim.Muon(each, lr=0.1)
    for _ in range(3):
        experts.weight.grad = torch.randn(3, 4, 4)
        for param, grad in zip(each, experts.weight.grad, strict=True):
            param.grad = grad.clone()
        ours.step()
        theirs.step()
    np.testing.assert_allclose(experts.weight.detach(), torch.stack(each).detach(), atol=0.01)


def test_a_dialect_takes_tensors_as_its_library_does_and_to_stock_says_so():
    def stepped(make):
        torch.manual_seed(0)
        layer = nn.MultiheadAttention(4, 2).double()
        optimizer = make(layer)
        for _ in range(3):
            for param in layer.parameters():
                param.grad = torch.randn_like(param)
            optimizer.step()
        return layer.in_proj_weight.detach()

    spec = {"dialect": "torch", "name": "Adafactor", "lr": 0.1}
    stock = stepped(lambda x: torch.optim.Adafactor(x.parameters(), 0.1))
    np.testing.assert_allclose(stepped(lambda x: to_torch(spec, x)), stock, atol=1e-12)
    by_layer = spec | {"tensors": "by_layer"}
    assert (stepped(lambda x: to_torch(by_layer, x)) - stock).abs().max() > 1e-3
    with pytest.raises(optiframe.SpecError, match=r"takes in_proj_weight.* as stored"):
        stepped(lambda x: optiframe.to_stock(by_layer, "torch", x))
    stepped(lambda x: optiframe.to_stock(spec, "torch", x))
    with pytest.raises(optiframe.SpecError, match=r"parameters: .*stacked axes"):
        stacked = by_layer | {"parameters": [{"shape": [12, 4], "stacked": 1}]}
        optiframe.to_stock(stacked, "optax")
