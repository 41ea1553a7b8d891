"""`steps: auto` against the same schedule with the number written out."""

import numpy as np
import pytest

import optiframe
from optiframe import Spec, SpecError
from optiframe.base.ops import NUMPY
from optiframe.schedulers import Scheduler
from optiframe.schedules import Clock

LINE = {"schedule": "linear", "peak": 1, "steps": "auto"}


@pytest.mark.parametrize(
    ("auto", "written"),
    [
        (LINE | {"warmup_ratio": "0.1"}, LINE | {"steps": 20, "warmup_steps": 2}),
        (LINE | {"warmup_steps": 50}, {"schedule": "constant", "peak": 1, "warmup_steps": 50}),
        (
            {"schedule": "one_cycle", "max_lr": 1, "total_steps": "auto"},
            {"schedule": "one_cycle", "peak": 1, "steps": 20},
        ),
        (
            {"schedule": "wsd", "peak": 1, "steps": "auto", "decay_ratio": 0.25},
            {"schedule": "wsd", "peak": 1, "steps": 20, "decay_steps": 5},
        ),
        (
            {"schedule": "sequence", "of": [LINE, LINE], "boundaries": [8], "warmup_steps": 2},
            {
                "schedule": "sequence",
                "of": [LINE | {"steps": 8}, LINE | {"steps": 10}],
                "boundaries": [8],
                "warmup_steps": 2,
            },
        ),
        (
            {"schedule": "product", "of": [LINE, 2]},
            {"schedule": "product", "of": [LINE | {"steps": 20}, 2]},
        ),
    ],
)
def test_a_run_of_20_gives_the_schedule_of_20_steps(auto, written):
    spec = Spec({"name": "sgd", "lr": auto})
    assert Spec(spec.to_dict()) == spec and "'auto'" in str(spec.to_dict())
    ours, theirs = spec.lr.of(20), Spec({"name": "sgd", "lr": written}).lr
    assert [ours.at(NUMPY, Clock(n)) for n in range(20)] == [
        theirs.at(NUMPY, Clock(n)) for n in range(20)
    ]
    assert ours.to_data() == spec.lr.to_data()


def test_it_is_an_error_where_nobody_gives_the_length():
    import torch

    spec, message = {"name": "sgd", "clip_norm": LINE}, "clip_norm: steps is auto, and nothing"
    for make in (optiframe.to_optax, lambda x: optiframe.Optimizer(x, {"w": np.ones(2)})):
        with pytest.raises(SpecError, match=message):
            make(spec)
    with pytest.raises(SpecError, match="steps is auto"):
        Scheduler(torch.nn.Dropout(), "p", LINE)
    with pytest.raises(SpecError, match="steps is auto"):
        optiframe.to_stock({"name": "sgd", "lr": LINE}, "optax")

    w = torch.nn.Parameter(torch.ones(2))
    optimizer, w.grad = optiframe.to_torch(spec | {"accumulate": 2}, [w]), torch.ones(2)
    with pytest.raises(SpecError, match=message):
        optimizer.step()
    assert w.tolist() == [1, 1] and "accumulated" not in optimizer.state[w]
