"""Weights that must stay where they are, on every backend."""

import numpy as np
import pytest

from optiframe import SpecError
from support import make, run


@pytest.mark.parametrize("delayed", [False, True])
def test_rprop_rests_while_its_rate_is_0(backend, delayed):
    spec, grad = {"name": "rprop", "lr": 0.25, "etas": [0.5, 2], "delayed": delayed}, {"w": [1]}
    optimizer = make(backend, spec, {"w": [0]})
    before = run(optimizer, [grad] * (1 + delayed))["w"].tolist()
    optimizer.lr = 0
    assert run(optimizer, [grad] * 2)["w"].tolist() == before == [-0.25]
    optimizer.lr = 0.25
    assert run(optimizer, [grad])["w"].tolist() == [-0.75]


@pytest.mark.parametrize("mode", ["decoupled", "l2"])
def test_decay_leaves_an_infinite_weight_as_it_is(backend, mode):
    spec = {"name": "adamw", "lr": 0.25, "eps": 0.5, "weight_decay": {"value": 0.5, "mode": mode}}
    optimizer = make(backend, spec, {"w": [-np.inf, np.inf, 1]})
    after = run(optimizer, [{"w": [0, 1, 0]}])["w"]
    np.testing.assert_allclose(after, [-np.inf, np.inf, 0.875], rtol=1e-12)


@pytest.mark.filterwarnings("ignore:invalid value encountered")
def test_lookahead_and_the_average_leave_an_infinite_weight_as_it_is(backend):
    spec = {"name": "sgd", "lr": 1, "lookahead": {"period": 2}}
    spec["moving_average"] = {"decay": 0.5, "overwrite_every": 3}
    optimizer = make(backend, spec, {"w": [-np.inf, np.inf, 0]})
    assert run(optimizer, [{"w": [0, 1, 1]}] * 3)["w"].tolist() == [-np.inf, np.inf, -1.375]
    with optimizer.averaged():
        assert run(optimizer, [])["w"].tolist() == [-np.inf, np.inf, -1.375]


def test_a_rate_that_rprop_would_ignore_is_refused(backend):
    optimizer = make(backend, "rprop", {"w": 0})
    optimizer.lr = 1
    run(optimizer, [{"w": 1}])
    with pytest.raises(SpecError, match=r"no effect.*reset"):
        optimizer.hyperparams["lr"] = 0.5
    optimizer.reset()
    optimizer.lr = 0.5
    assert run(optimizer, [{"w": 1}])["w"] == -1.5


def test_a_misspelt_frozen_group_is_refused(backend):
    spec = {"name": "sgd", "groups": [{"match": "encodr", "frozen": True}]}
    with pytest.raises(SpecError, match="Did you mean 'encoder'"):
        make(backend, spec, {"encoder": [1], "head": [1]})
