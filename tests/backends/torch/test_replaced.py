"""The ways in which torch programs set weights in mid-run, on tensors of any layout."""

import pytest
import torch
from torch import nn

from optiframe import to_torch
from optiframe.state import replacement

LOOKAHEAD = {"name": "sgd", "lr": 0.125, "lookahead": True}
WRITES = {
    "load_state_dict": lambda model: model.load_state_dict({"weight": torch.full((6, 4), 10.0)}),
    "through data": lambda model: model.weight.data.fill_(10),
    "new data": lambda model: setattr(model.weight, "data", torch.full((6, 4), 10.0)),
    "a vector": lambda model: nn.utils.vector_to_parameters(
        torch.full((24,), 10.0), [model.weight]
    ),
}


@pytest.fixture(params=["kernel", "without_llvmlite", "as_on_a_device"])
def path(request):
    if request.param != "kernel":
        request.getfixturevalue(request.param)


def step(optimizer, weight, times=1):
    for _ in range(times):
        weight.grad = torch.ones_like(weight)
        optimizer.step()


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("rule", [{}, {"name": "muon", "lr": 0.001}], ids=["sgd", "muon"])
def test_lookahead_does_not_pull_them_back(path, write, rule):
    model = nn.Linear(4, 6, bias=False)
    optimizer = to_torch(LOOKAHEAD | rule, model)
    step(optimizer, model.weight, 5)
    write(model)
    step(optimizer, model.weight)
    assert (model.weight - 10).abs().max() <= 0.0625


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "laid_out",
    [lambda x: x.contiguous(memory_format=torch.channels_last), lambda x: x[:, ::2, 1:]],
    ids=["channels last", "strided"],
)
def test_the_sample_has_the_elements_that_the_core_reads(path, dtype, laid_out):
    values = torch.linspace(-3, 3, 360).view(3, 6, 4, 5) ** 7 * 1e-4  # Some are subnormal halves.
    values[0, 0, 1:3] = -torch.inf
    weight = nn.Parameter(laid_out(values.to(dtype)))
    optimizer = to_torch(LOOKAHEAD | {"lr": 1e-6}, [weight])
    positions = replacement.positions(optimizer.storage.plan.infos[0])
    step(optimizer, weight)
    before = weight.detach().flatten()[positions].double()
    step(optimizer, weight)
    sample = optimizer.state[weight]["weight_sample"].double()
    assert before.isinf().any()
    assert torch.equal(sample[replacement.BEFORE], before)
    assert torch.equal(sample[replacement.LEFT], weight.detach().flatten()[positions].double())


def test_a_sparse_table(path):
    table = nn.Embedding(50, 4, sparse=True)
    optimizer = to_torch({"name": "lazyadam", "lr": 0.01, "lookahead": {"period": 2}}, table)
    for count in range(2):
        if count:
            nn.init.constant_(table.weight, 10)
        table.zero_grad()
        table(torch.tensor([3])).sum().backward()
        optimizer.step()
    assert table.weight[4, 0] == 10 and table.weight[3, 0].item() == pytest.approx(9.995)


def test_a_sample_that_a_host_has_removed_or_replaced(path):
    weight = nn.Parameter(torch.ones(30))
    optimizer = to_torch(LOOKAHEAD, [weight])
    step(optimizer, weight, 2)
    del optimizer.state[weight]["weight_sample"]
    step(optimizer, weight, 2)
    entry = optimizer.state[weight]
    entry["weight_sample"] = entry["weight_sample"].double().repeat_interleave(2)[::2]
    step(optimizer, weight)
    weight.data.fill_(10)
    step(optimizer, weight)
    assert weight[0] == 9.9375
