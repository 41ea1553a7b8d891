"""`check_parity` on a person's own ports of one network."""

import copy

import flax.linen
import jax
import keras
import numpy as np
import pytest
import torch
from torch import nn

import optiframe
from optiframe import SpecError

pytestmark = pytest.mark.long

RANDOM = np.random.default_rng(0)
BATCH = RANDOM.normal(size=(16, 3)), RANDOM.normal(size=(16, 2))
SPEC = {"name": "adamw", "lr": 0.01, "weight_decay": {"value": 0.1, "exclude": ["bias", "norm"]}}


def on_torch():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 2))


def on_keras(epsilon=1e-5):
    norm = keras.layers.LayerNormalization(epsilon=epsilon)
    layers = [keras.layers.Dense(8), norm, keras.layers.ReLU(), keras.layers.Dense(2)]
    return keras.Sequential([keras.Input((3,)), *layers])


def torch_loss(model, x, y):
    return nn.functional.mse_loss(model(x), y)


def keras_loss(model, x, y):
    return keras.ops.mean((model(x) - y) ** 2)


def on_flax(between=jax.nn.relu):
    layers = [flax.linen.Dense(8), flax.linen.LayerNorm(1e-5), between, flax.linen.Dense(2)]
    module = flax.linen.Sequential(layers)
    loss = jax.jit(lambda params, x, y: ((module.apply(params, x) - y) ** 2).mean())
    return module.init(jax.random.key(0), BATCH[0]), loss


def check(networks, loss, spec=SPEC, **options):
    options = {"steps": 4, "batch": BATCH} | options
    return optiframe.check_parity(spec, networks=networks, loss=loss, **options)


def failure(*arguments, **options):
    with pytest.raises(AssertionError, match="parted first") as caught:
        check(*arguments, **options)
    report = caught.value.report
    return report.parted_first, report.first_step, report.first_tensor


def test_true_ports_pass_and_are_put_back():
    first, second, (params, flax_loss) = on_torch(), on_keras(), on_flax()
    before = copy.deepcopy(first.state_dict()), second.get_weights()
    report = check([first, second, params], [torch_loss, keras_loss, flax_loss], steps=20)
    assert (list(report.losses), report.dtype) == (["torch", "keras", "jax"], "float32")
    assert all(losses[-1] < 0.9 * losses[0] for losses in report.losses.values())
    torch.testing.assert_close(first.state_dict(), before[0], rtol=0, atol=0)
    np.testing.assert_equal(second.get_weights(), before[1])


def test_the_forward_pass_parts_under_kerass_default_epsilon():
    networks, losses = [on_torch(), on_keras(1e-3)], [torch_loss, keras_loss]
    assert failure(networks, losses) == ("forward", 1, None)
    assert check(networks, losses, tolerance=0.9).passed


def test_the_gradients_part_at_a_stopped_gradient():
    def halving(x):
        return jax.nn.relu(x / 2 + jax.lax.stop_gradient(x / 2))

    params, loss = on_flax(halving)
    stage, step, tensor = failure([on_torch(), params], [torch_loss, loss])
    assert (stage, step) == ("gradients", 1) and tensor[0] in "01"


@pytest.mark.parametrize("frozen", [0, 1])
def test_the_gradients_part_at_a_frozen_layer(frozen):
    networks = [on_torch(), on_torch()]
    networks[frozen][0].requires_grad_(False)
    assert failure(networks, torch_loss)[:2] == ("gradients", 1)


def test_a_frozen_keras_layer_is_refused():
    port = on_keras()
    port.layers[0].trainable = False
    with pytest.raises(ValueError, match="freeze them in the spec"):
        check([on_torch(), port], [torch_loss, keras_loss])


def test_outputs_whose_sum_is_constant_and_a_batch_with_words():
    losses = [lambda m, x: m(x["x"]).softmax(-1), lambda m, x: keras.ops.softmax(m(x["x"]))]
    batch = {"x": BATCH[0], "task": "walk"}
    assert check([on_torch(), on_keras()], losses, batch=batch, tolerance=1e-5).passed


def test_the_update_parts_where_a_name_selects_on_one_side_only():
    spec = SPEC | {"groups": [{"match": "3.bias", "lr_scale": 2, "optional": True}]}
    found = failure([on_torch(), on_keras()], [torch_loss, keras_loss], spec)
    assert found == ("update", 1, "3.bias")


def test_a_flattened_map_and_running_statistics():
    x = RANDOM.normal(size=(8, 4, 4, 1))
    first = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 2))
    first[1].running_var.fill_(4)
    norm = keras.layers.BatchNormalization(epsilon=1e-5)
    layers = [
        keras.layers.Conv2D(3, 3),
        norm,
        keras.layers.Flatten(),
        keras.layers.Dense(2, name="out"),
    ]
    second = keras.Sequential([keras.Input((4, 4, 1)), *layers])
    losses = [lambda m, x: m.eval()(x.permute(0, 3, 1, 2)) ** 2, lambda m, x: m(x) ** 2]
    flatten = {f"{second.name}/out": ((3, 2, 2), (1, 2, 0))}
    assert check([first, second], losses, batch=x, flatten=flatten).passed
    assert (norm.moving_variance.numpy() == 1).all()


def test_names_and_one_loss_for_all():
    first, second = (nn.ModuleDict({x: nn.Linear(3, 3) for x in names}) for names in ("ab", "ba"))

    def loss(model, x):
        inner, outer = model.values()
        return outer(inner(x)).square().mean()

    names = {"a": "a", "b": "b"}
    assert failure([first, second], loss, batch=BATCH[0], names=names)[0] == "forward"
    with pytest.warns(optiframe.OptiframeWarning, match="against their names"):
        report = check([first, second], loss, batch=BATCH[0])
    assert report.names["a.weight"] == "b.weight"
    assert list(report.losses) == ["torch 1", "torch 2"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"networks": [on_torch()]}, ValueError, "two or more"),
        ({"networks": None}, ValueError, "go with networks"),
        ({"loss": [torch_loss]}, ValueError, "one for each"),
        ({"backends": ["torch"]}, ValueError, "only one of the two"),
        ({"dtype": "float64"}, ValueError, "the networks are in float32"),
        ({"networks": [on_torch(), on_torch().double()]}, ValueError, "float32 and float64"),
        ({"networks": [on_torch(), nn.Linear(3, 2)]}, ValueError, "parameters differ"),
        ({"spec": "lbfgs"}, SpecError, "without networks"),
        ({"spec": {"name": "sgd", "lr": 0}}, ValueError, "did not move"),
    ],
)
def test_what_cannot_be_checked(options, error, message):
    with pytest.raises(error, match=message):
        check(**{"networks": [on_torch(), on_torch()], "loss": torch_loss} | options)
