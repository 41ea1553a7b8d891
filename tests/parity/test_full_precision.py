"""A CPU multiplies at full precision anyway, so these look at what the frameworks are asked."""

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import optiframe
from optiframe.parity import task


def rounds_products():
    return {
        "jax": jax.config.jax_default_matmul_precision != "highest",
        "keras": tf.config.experimental.tensor_float_32_execution_enabled(),
        "torch": torch.backends.cudnn.allow_tf32,
    }


def test_your_own_networks_run_at_full_precision():
    before, seen = rounds_products(), []

    def loss(network, x):
        seen.extend(rounds_products().values())
        return x @ network["kernel"] + network["bias"] if isinstance(network, dict) else network(x)

    tree = {"kernel": jax.numpy.ones((2, 3)), "bias": jax.numpy.ones(3)}
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, dtype="float32")])
    networks = [torch.nn.Linear(2, 3), model, tree]
    optiframe.check_parity("sgd", networks=networks, loss=loss, batch=np.ones((1, 2)), steps=1)
    assert seen and not any(seen)
    assert rounds_products() == before and all(before.values())


@pytest.mark.parametrize("name", ["jax", "keras"])
def test_the_built_in_network_runs_at_full_precision(name):
    weights = task.initial_weights(0)
    with optiframe.backend.load(name).parity_network(weights, "float32"):
        assert not rounds_products()[name]
    assert rounds_products()[name]
