"""`watch`, the rates of torch's own groups, and masks over a layer's units."""

import pytest
import torch
from torch import nn

import optiframe
from support import make, run


def test_each_param_group_shows_the_rate_that_it_had_before_its_scheduler_stepped():
    a, b = (nn.Parameter(torch.ones(1)) for _ in range(2))
    groups = [{"params": [a]}, {"params": [b], "lr": 0.5, "weight_decay": 0.0}]
    optimizer = optiframe.to_torch({"name": "sgdw", "lr": 1, "weight_decay": 0.25}, groups)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda n: 1 - n, lambda n: 1 + n])
    with optiframe.watch(optimizer) as rows:
        optimizer.step(lambda: (2 * a + 4 * b).backward())
        scheduler.step()
        optimizer.zero_grad()
    assert [row[1:] for row in rows] == [(1, 0.25, 1, 2, 1, 2.25), (0.5, 0, 1, 4, 1, 2)]
    assert [optimizer.metrics[f"param_groups[{n}].lr"] for n in (0, 1)] == [1, 0.5]


def test_watch_sees_unscaled_and_sparse_gradients():
    table, scaler = nn.Embedding(3, 1, sparse=True), torch.amp.GradScaler("cpu")
    optimizer = optiframe.to_torch({"name": "sgd", "lr": 0.5}, table)
    scaler.scale(table(torch.tensor([0, 0])).sum()).backward()
    with optiframe.watch(optimizer) as rows:
        scaler.step(optimizer)
    assert (rows["weight"].grad_norm, rows["weight"].update_norm) == pytest.approx((2, 1))


def test_a_vector_marks_a_layers_outputs_and_is_refused_where_that_is_in_doubt():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer, dormant = optiframe.to_torch("adam", model), torch.tensor([True, False])
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    with pytest.raises(ValueError, match=r"as in mask\[:, None\]"):
        optimizer.reset("1.weight", mask=dormant)
    optimizer.reset(mask={"0": dormant, "1.weight": dormant[None]})
    assert [(optimizer.state[p]["exp_avg"] == 0).tolist() for p in model.parameters()] == [
        [[True, True], [False, False]],
        [True, False],
        [[True, False], [True, False]],
        [False, False],
    ]
    assert [optimizer.state[p]["step"] for p in model.parameters()] == [0, 0, 0, 1]


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_a_skipped_window_names_a_tensor_of_an_earlier_call(backend):
    fine = {"a": 1, "b": 1, "c": 1}
    optimizer = make(backend, {"name": "sgd", "accumulate": 2}, fine)
    with pytest.warns(optiframe.OptiframeWarning, match="not finite is b$"):
        run(optimizer, [fine | {"b": torch.inf, "c": torch.nan}, fine])


def test_a_vector_marks_the_one_output_of_a_head():
    head = nn.Linear(2, 1)
    optimizer = optiframe.to_torch("adam", head)
    optimizer.step(lambda: head(torch.ones(2)).backward())
    optimizer.reset(mask=[True])
    assert not any(optimizer.state[param]["exp_avg"].any() for param in head.parameters())
