"""`from_native` of several torch optimizers over the parts of one model."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, Muon
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR

import optiframe
from optiframe import SpecError, from_native


def network():
    torch.manual_seed(0)
    layers = nn.Embedding(5, 4), nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 3), nn.Linear(3, 2)
    return nn.Sequential(*layers).double()


def muon_and_adamw(params, is_hidden):
    params = list(params)
    return [
        Muon([p for p in params if is_hidden(p)], lr=0.02, weight_decay=0.5, momentum=0.8),
        AdamW([p for p in params if not is_hidden(p)], 3e-3, (0.8, 0.9), weight_decay=0.1),
    ]


def assert_follows(spec, model, steppers):
    """Each parameter ends within 1e-10 of its own path under the stock optimizers."""
    start, twin = copy.deepcopy(model), copy.deepcopy(model)
    ours = optiframe.to_torch(spec, twin)
    for _ in range(8):
        for a, b in zip(model.parameters(), twin.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for stepper in (ours, *steppers):
            stepper.step()
    for first, a, b in zip(*(x.parameters() for x in (start, model, twin)), strict=True):
        assert (a - b).norm() <= 1e-10 * (a - first).norm()


@pytest.fixture(autouse=True)
def exact_iteration(monkeypatch):
    """Both sides orthogonalize in bfloat16; lifting that shows the rest to be exact."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    monkeypatch.setattr("optiframe_torch.ops.TorchOps.to_bfloat16", lambda self, x: x)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("scheduled", [(), (0,), (0, 1)])
def test_muon_on_the_hidden_matrices_and_adamw_on_the_rest(order, scheduled):
    model = network()
    stock = muon_and_adamw(model.parameters(), {model[1].weight, model[3].weight}.__contains__)
    makers = (lambda x: CosineAnnealingLR(x, 10), lambda x: StepLR(x, 3, 0.5))
    schedulers = [makers[at](stock[at]) for at in scheduled]
    spec = from_native(stock[::order], schedulers or None, model=model)
    assert_follows(optiframe.Spec(spec.to_dict()), model, [*stock, *schedulers])


def test_ranks_tell_the_parts_without_the_model():
    model = network()
    stock = muon_and_adamw(model.parameters(), lambda p: p.ndim == 2)
    assert_follows(from_native(stock), model, stock)


def test_what_no_optimizer_holds_is_frozen():
    model = network()
    stock = (SGD(model[1].parameters(), 0.1, momentum=0.5), AdamW(model[3].parameters()))
    assert_follows(from_native(stock, model=model), model, stock)


def test_what_cannot_be_one_spec_is_refused():
    model = network()
    a, b = SGD(model[1].named_parameters(), 0.1), AdamW(model[3].named_parameters())
    with pytest.raises(SpecError, match="several have a parameter named 'weight'"):
        from_native([a, b])
    with pytest.raises(SpecError, match="share a parameter"):
        from_native([a, AdamW(model.parameters())], model=model)
    with pytest.raises(SpecError, match=r"^maximize"):
        from_native([a, AdamW(model[3].parameters(), maximize=True)], model=model)
    with pytest.raises(SpecError, match=r"not one of torch\.optim's own"):
        from_native([a, optiframe.to_torch("adam", model[3])], model=model)
    for given in ([], [a, "adam"], ["adam", a]):
        with pytest.raises(TypeError, match="from_native takes"):
            from_native(given)
    first, second = StepLR(a, 1), StepLR(b, 1)
    for given in (None, first, [first, None]):
        with pytest.raises(SpecError, match="this optimizer has one"):
            from_native([a, b], given, model=model)
    with pytest.raises(SpecError, match="ChainedScheduler"):
        from_native([a, b], [first, second, StepLR(b, 2)], model=model)
    with pytest.raises(SpecError, match="does not belong"):
        from_native([a, b], [first, second, StepLR(SGD(model.parameters()), 2)], model=model)
