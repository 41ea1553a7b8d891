"""What docs/compiling.md says of `torch.compile`."""

import pytest
import torch
from torch import nn

from optiframe import to_torch

RATE = {"schedule": "cosine", "peak": 0.01, "steps": 10}
SPEC = {"name": "adamw", "lr": RATE, "clip_norm": 1.0, "moving_average": True}


@pytest.fixture(autouse=True)
def nothing_compiled():
    yield
    torch.compiler.reset()


def outputs(compiled=None, **options):
    """The outputs with the averaged and the training weights, and the graphs that training made."""
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    def maybe(name, target):
        return torch.compile(target, backend=backend, **options) if name == compiled else target

    torch.manual_seed(0)
    model, x = maybe("model", nn.Sequential(nn.Linear(4, 2), nn.Tanh())), torch.randn(8, 4)
    optimizer = to_torch(SPEC, model)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    step = maybe("step", step)
    for rate in (0.01, 0.01, 0.02, 0.02):
        optimizer.hyperparams["lr"] = rate
        step()
    with optimizer.averaged():
        averaged = model(x).detach()
    return torch.stack([averaged, model(x).detach()]), len(graphs)


@pytest.mark.parametrize("compiled", ["model", "step"])
def test_the_numbers_stay_and_a_new_rate_compiles_nothing(compiled):
    (expected, _), (found, graphs) = outputs(), outputs(compiled)
    assert torch.equal(found, expected) and not torch.equal(*found)
    assert graphs == 1


def test_a_full_graph_cannot_hold_the_step():
    (weight := nn.Parameter(torch.ones(2))).grad = torch.ones(2)
    step = torch.compile(to_torch("sgd", [weight]).step, backend="eager", fullgraph=True)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        step()
    assert weight.tolist() == [1, 1]
