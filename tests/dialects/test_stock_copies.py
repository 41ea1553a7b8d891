"""What `to_stock` and `from_native` do with what stands beside a library's optimizer."""

import copy
import pickle

import pytest
import torch
from torch import nn

from optiframe import CheckpointError, SpecError, from_native, to_stock, to_torch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HALVING = {"schedule": "exponential", "peak": 1, "rate": 0.5}
SPEC = {"name": "sgd", "lr": HALVING, "clip_value": 1}


def weight_after(optimizer, steps):
    (weight,) = optimizer.param_groups[0]["params"]
    for _ in range(steps):
        weight.grad = torch.full_like(weight, 100)
        optimizer.step()
    return weight.item()


@pytest.mark.parametrize("done", [0, 2])
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_clips_and_follows_its_own_schedule(copied, done):
    stock = to_stock(SPEC, "torch", [nn.Parameter(torch.zeros(1))])
    weight_after(stock, done)
    other = copied(copied(stock))
    assert type(other) is torch.optim.SGD
    assert weight_after(other, 4 - done) == weight_after(stock, 4 - done) == -1.875
    assert other.state_dict()["scheduler"]["last_epoch"] == 4


def test_a_state_dict_that_would_restart_the_schedule_is_refused():
    ours, stock = (
        to_torch(SPEC, [nn.Parameter(torch.zeros(1))]),
        to_stock(SPEC, "torch", [nn.Parameter(torch.zeros(1))]),
    )
    weight_after(ours, 2)
    with pytest.raises(CheckpointError, match="schedule would start again"):
        stock.load_state_dict(ours.state_dict())
    assert weight_after(stock, 2) == -1.5


def test_a_scheduler_that_is_not_passed_is_missed():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with pytest.raises(SpecError, match=r"from_native\(optimizer, scheduler\)"):
        from_native(optimizer)
    assert from_native(optimizer, scheduler).lr.peak == 1


def test_keras_refuses_a_copy_that_would_lose_its_exclusions():
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    spec = {"dialect": "keras", "name": "AdamW", "weight_decay": {"value": 1, "exclude": "bias"}}
    for copied in (copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="exclude_from_weight_decay"):
            copied(to_stock(spec, "keras", model))
