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


def test_a_misspelt_frozen_group_is_refused(backend):
    spec = {"name": "sgd", "groups": [{"match": "encodr", "frozen": True}]}
    with pytest.raises(SpecError, match="Did you mean 'encoder'"):
        make(backend, spec, {"encoder": [1], "head": [1]})
