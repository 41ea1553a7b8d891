"""The portable file from and into what to_torch, to_keras and to_optax return."""

import jax
import keras
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import optiframe
from optiframe import checkpoint
from support import convnets, to_numpy

pytestmark = pytest.mark.usefixtures("float64")

SPEC = convnets.FULL_CHAIN | {"weight_decay": 0.1}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def test_a_run_passes_through_the_three_native_optimizers(path):
    import tensorflow as tf

    net, forward = convnets.build("torch")
    optimizer = optiframe.to_torch(SPEC, net.parameters())  # It knows no names; the model does.
    convnets.squared_error(forward(net)).backward()
    optimizer.step()
    checkpoint.save(path, optimizer, net, params=True)

    params, forward = convnets.build("jax")
    tx = optiframe.to_optax(SPEC)
    chain = optax.chain(optax.identity(), tx)
    params, state = checkpoint.load(path, tx, params, state=chain.init(params), names="in_order")
    grads = jax.grad(lambda p: convnets.squared_error(forward(p)))(params)
    updates, state = jax.jit(chain.update)(grads, state, params)
    checkpoint.save(path, tx, optax.apply_updates(params, updates), state=state, params=True)

    model, forward = convnets.build("keras")
    unbuilt = optiframe.to_keras(SPEC)
    assert checkpoint.load(path, unbuilt, model, names="in_order") is None
    with tf.GradientTape() as tape:
        loss = convnets.squared_error(forward(model))
    unbuilt.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    assert int(unbuilt.iterations) == 3
    checkpoint.save(path, unbuilt, model, params=True)

    checkpoint.load(path, optimizer, net)
    optimizer.zero_grad()
    convnets.squared_error(convnets.build("torch")[1](net)).backward()
    optimizer.step()
    whole = convnets.Run("torch", SPEC).train(4).optimizer.params
    torch.testing.assert_close(net.state_dict(), whole.state_dict(), rtol=0, atol=1e-9)


def test_nnx_optimizer(path):
    spec = {"name": "sgd", "lr": 1, "momentum": 0.5}
    source = optiframe.Optimizer(spec, {"fc": {"kernel": np.zeros((1, 2))}})
    source.step({"fc": {"kernel": np.array([[1.0, 2.0]])}})
    source.lr = 2
    source.save(path, params=True)
    model = nnx.Linear(1, 2, use_bias=False, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optiframe.to_optax(spec), wrt=nnx.Param)
    _, optimizer.opt_state = checkpoint.load(path, optimizer.tx, model, state=optimizer.opt_state)
    optimizer.update(model, nnx.grad(lambda m: 0 * m.kernel[...].sum())(model))
    np.testing.assert_array_equal(model.kernel[...], [[-2, -4]])
    checkpoint.save(path, optimizer.tx, model, state=optimizer.opt_state)
    source.load(path)
    assert (source.metrics["step"], source.lr) == (2, 2)


def test_legacy_keras_and_a_renamed_layer_whose_type_only_the_model_knows(path):
    import tf_keras

    layer = torch.nn.ConvTranspose1d(2, 2, 3, bias=False)
    optiframe.Optimizer("adam", layer).save(path, params=True)
    up = tf_keras.layers.Conv1DTranspose(2, 3, use_bias=False, name="up")
    model = tf_keras.Sequential([tf_keras.Input((1, 2)), up])
    checkpoint.load(path, optiframe.to_keras("adam", legacy=True), model)
    x = np.array([[[1, -2]]], np.float32)
    expected = layer(torch.tensor(x).mT).mT
    np.testing.assert_allclose(model(x), to_numpy(expected), atol=1e-6)


def test_torch_groups_keep_their_written_rates_unless_they_are_made_with_others(path):
    def build(rate):
        net = torch.nn.Linear(1, 1)
        groups = [{"params": [net.weight], "lr": rate}, {"params": [net.bias], "lr": rate / 4}]
        return optiframe.to_torch("sgd", groups), net

    optimizer, net = build(1.0)
    optimizer.hyperparams["lr"] = 0.5
    checkpoint.save(path, optimizer, net)
    optimizer, net = build(1.0)
    checkpoint.load(path, optimizer, net)
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.125]
    optimizer, net = build(2.0)
    with pytest.warns(optiframe.OptiframeWarning, match=r"\[1\].lr was 0.25 and is now 0.5"):
        checkpoint.load(path, optimizer, net)
    assert [group["lr"] for group in optimizer.param_groups] == [2, 0.5]


def test_wrong_arguments_are_named(path):
    net, params = torch.nn.Linear(1, 1), {"w": jax.numpy.ones(2)}
    optimizer = optiframe.to_torch({"name": "sgd", "moving_average": True}, net)
    tx = optiframe.to_optax("adam")
    with pytest.raises(TypeError, match="result of to_torch, got a Adam"):
        checkpoint.save(path, torch.optim.Adam(net.parameters()), net)
    with pytest.raises(TypeError, match="result of to_keras, got a Adam"):
        checkpoint.save(path, keras.optimizers.Adam(), [keras.Variable(1.0)])
    with pytest.raises(ValueError, match="does not train this model"):
        checkpoint.save(path, optimizer, torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="state= is for optax"):
        checkpoint.save(path, optimizer, net, state={})
    with optimizer.averaged(), pytest.raises(RuntimeError, match="averaged"):
        checkpoint.save(path, optimizer, net)
    with pytest.raises(TypeError, match="pass it as state="):
        checkpoint.save(path, tx, params)
    with pytest.raises(ValueError, match="other parameters"):
        checkpoint.save(path, tx, {"v": params["w"]}, state=tx.init(params))
    assert not path.exists()
