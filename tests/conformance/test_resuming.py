"""A resume under another spec. Settings come from the spec that the person has now."""

import warnings

import numpy as np
import pytest

from optiframe import CheckpointError, OptiframeWarning
from support import make, run

OLD = {
    "name": "adamw",
    "lr": {"schedule": "linear", "start": 1e-2, "steps": 10},
    "betas": [0.5, 0.6],
    "weight_decay": 0.3,
    "clip_norm": 2,
}
NEW = {
    "name": "adamw",
    "lr": {"schedule": "linear", "start": 1e-4, "steps": 1000},
    "betas": [0.8, 0.6],
    "weight_decay": 0.1,
    "clip_norm": 5,
}
WRITTEN = {"lr": 0.5, "betas": (0.1, 0.2), "weight_decay": 0.7, "clip_norm": 9}


def saved(spec, written):
    source = make("numpy", spec, {"w": 1})
    source.hyperparams.update(written)
    run(source, [{"w": 1}] * 5)
    return source.state_dict(params=True)


@pytest.mark.parametrize(("written", "beta"), [({}, 0.6), (WRITTEN, 0.2)], ids=["plain", "written"])
def test_the_new_spec_wins_where_it_differs_with_one_warning(backend, written, beta):
    optimizer = make(backend, NEW, {"w": 0})
    with pytest.warns(OptiframeWarning) as caught:
        optimizer.load_state_dict(saved(OLD, written))
    (message,) = (str(x.message) for x in caught)
    keys = ("lr.peak", "lr.steps", "betas", "weight_decay", "clip_norm")
    assert [key for key in keys if f"{key} was" not in message] == []
    run(optimizer, [{"w": 1}])
    assert optimizer.metrics["lr"] == pytest.approx(9.95e-5)
    found = [optimizer.hyperparams[key] for key in ("betas", "weight_decay", "clip_norm")]
    assert found == [(0.8, beta), 0.1, 5]


def test_under_the_same_spec_written_values_stay(backend):
    optimizer = make(backend, OLD, {"w": 0})
    with warnings.catch_warnings():
        warnings.simplefilter("error", OptiframeWarning)
        optimizer.load_state_dict(saved(OLD, WRITTEN))
    assert {key: optimizer.hyperparams[key] for key in WRITTEN} == WRITTEN


def test_a_spec_with_a_python_function_is_compared_too():
    old, new = ({"name": "sgd", "lr": lambda n: 0.1, "momentum": x} for x in (0.5, 0.9))
    optimizer = make("numpy", new, {"w": 0})
    with pytest.warns(OptiframeWarning, match=r"spec: momentum was 0.5 and is now 0.9$"):
        optimizer.load_state_dict(saved(old, {"momentum": 0.7}))
    assert optimizer.hyperparams["momentum"] == 0.9


def test_a_groups_slots_do_not_change_their_meaning():
    def spec(inside):
        rule = {"name": "sgd", "momentum": 0.9, "lr_in_momentum": inside}
        return {"name": "adam", "groups": [{"match": "w", "rule": rule}]}

    optimizer = make("numpy", spec(True), {"w": 0})
    with pytest.raises(CheckpointError, match=r"groups\[0\].rule.lr_in_momentum.*another meaning"):
        optimizer.load_state_dict(saved(spec(False), {}))
    assert np.all(optimizer.params["w"] == 0)
