"""`check_parity` with the person's own optimizers covers their whole run."""

import copy
import math

import flax.linen as linen
import jax
import keras
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn

import optiframe

X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
MODULE = linen.Sequential([linen.Dense(4), linen.Dense(2)])


def on_torch():
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))


def on_linen():
    return MODULE.init(jax.random.key(0), X)


def loss(network, x):
    output = MODULE.apply(network, x) if isinstance(network, dict) else network(x)
    assert "float32" in str(output.dtype)  # The optimizers run in float64 meanwhile.
    return output**2


def check(networks, optimizers, spec=None, **options):
    options = {"loss": loss, "batch": X, "steps": 2, "optimizers": optimizers} | options
    try:
        return optiframe.check_parity(spec, networks=networks, **options)
    except AssertionError as error:
        return error.report


@pytest.mark.long
def test_a_forgotten_annealing_shows_at_its_update_and_a_horizon_is_stated():
    network = on_torch()
    optimizer = torch.optim.Adam(network.parameters(), eps=1e-5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 320, 0.5)
    before = copy.deepcopy((optimizer.state_dict(), scheduler.state_dict()))
    sides = [network, on_linen()], [scheduler, optax.adam(1e-3, eps=1e-5)]
    report = check(*sides)
    assert (report.parted_first, report.first_step, report.causes) == ("update", 321, ["lr"])
    report = check(*sides, horizon=100)
    assert report.passed and report.horizon == 100 and "agree in 100 updates" in str(report)
    assert (optimizer.state_dict(), scheduler.state_dict()) == before


def test_the_spec_stands_in_for_a_missing_optimizer():
    networks, own = [on_torch(), on_torch()], lambda params: torch.optim.Adam(params, eps=1e-5)
    assert check(networks, [own, None], {"name": "adam", "eps": 1e-5}).horizon == math.inf
    report = check(networks, [own, None], "adam")
    assert [x[:3] for x in report.findings] == [("eps", 1e-5, 1e-8)] and not report.comparison


def test_a_wrong_network_is_reported_before_its_optimizer():
    port = on_torch().insert(1, nn.ReLU())
    report = check([on_torch(), port], ["adam", "sgd"])
    assert (report.parted_first, report.comparison) == ("forward", None)


@pytest.mark.long
def test_a_keras_optimizer_and_a_mask_on_nnx():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dense(2)])
    optimizer = keras.optimizers.SGD(0.125, weight_decay=0.25)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    port = nnx.Sequential(*(nnx.Linear(a, b, rngs=nnx.Rngs(0)) for a, b in ((3, 4), (4, 2))))

    def tx(mask):
        return optax.chain(optax.add_decayed_weights(0.25, mask), optax.sgd(0.125))

    kernels = tx(lambda params: jax.tree.map(lambda x: x.ndim > 1, params))
    assert check([model, port], [optimizer, kernels], horizon=20).passed
    assert check([model, port], [optimizer, tx(None)], horizon=20).parted_first == "update"
    assert int(optimizer.iterations) == 0 and keras.backend.floatx() == "float32"


@pytest.mark.long
def test_two_trees_of_one_framework():
    networks = [on_linen(), on_linen()]
    assert check(networks, [optax.adam(0.1), optax.adam(0.1)], horizon=20).passed
    assert not check(networks, [optax.adam(0.1), optax.adam(0.1, 0.8)], horizon=20).passed


@pytest.mark.parametrize(
    ("optimizers", "options", "error", "message"),
    [
        (optax.sgd(0.1), {}, ValueError, "one for each network"),
        (["sgd"], {}, ValueError, "one for each network"),
        (["sgd", None], {}, ValueError, "spec: missing"),
        (["sgd", 3], {}, TypeError, "optimizers: got a int"),
        (None, {"spec": "sgd", "horizon": 5}, ValueError, "goes with optimizers"),
        (["sgd", "sgd"], {"horizon": 0}, ValueError, "whole number"),
    ],
)
def test_what_cannot_be_checked(optimizers, options, error, message):
    with pytest.raises(error, match=message):
        check([on_torch(), on_torch()], optimizers, **options)
