"""A load gives the saved network's outputs, or is refused with what would confirm its guess."""

import jax
import keras
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import optiframe
from optiframe import CheckpointError, Optimizer, checkpoint
from support.convnets import names_in

pytestmark = pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")

X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
KEY = jax.random.key(0)


def state_of(model, spec="adam"):
    return Optimizer(spec, model).state_dict(params=True)


def loaded(target, saved, **options):
    optimizer = Optimizer("adam", target)
    optimizer.load_state_dict(saved, **options)
    return optimizer.params


def in_torch():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))


class Nested(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(4)(linen.relu(linen.Dense(4)(x)))


class InTurn(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.relu(linen.Dense(4)(x))
        return linen.Dense(4)(x)


def assert_same_outputs(module, params, model):
    np.testing.assert_allclose(module.apply(params, X), model(torch.tensor(X)).detach(), atol=1e-5)


def test_flax_numbers_an_outer_layer_first(tmp_path):
    model, params, tx = in_torch(), Nested().init(KEY, X), optiframe.to_optax("adam")
    Optimizer("adam", model).save(tmp_path / "run", params=True)

    def load(**options):
        return checkpoint.load(tmp_path / "run", tx, params, state=tx.init(params), **options)[0]

    with pytest.raises(CheckpointError, match="outer one comes first") as error:
        load()
    assert_same_outputs(Nested(), load(names=names_in(error.value)), model)
    assert_same_outputs(InTurn(), load(names="in_order"), model)
    with pytest.raises(CheckpointError, match="outer one comes first") as error:
        loaded(model, state_of(params))
    assert_same_outputs(
        Nested(), params, loaded(model, state_of(params), names=names_in(error.value))
    )
    with pytest.raises(TypeError, match="in_order"):
        load(names="inorder")


def test_numbers_that_agree_with_the_order_of_use_are_no_guess():
    model = in_torch()
    assert_same_outputs(InTurn(), loaded(InTurn().init(KEY, X), state_of(model)), model)


def test_a_sorted_tree_does_not_show_the_order_of_use():
    model, params = in_torch(), jax.tree.map(lambda x: x, InTurn().init(KEY, X))
    with pytest.raises(CheckpointError, match="only their numbers") as error:
        loaded(params, state_of(model))
    for names in (names_in(error.value), "in_order"):
        assert_same_outputs(InTurn(), loaded(params, state_of(model), names=names), model)
    loaded(params["params"], state_of(params))  # The same numbers on both sides are no guess.


def test_haiku_numbers_an_outer_layer_first():
    import haiku

    nested = haiku.transform(lambda x: haiku.Linear(4)(jax.nn.relu(haiku.Linear(4)(x))))
    module, model = haiku.without_apply_rng(nested), in_torch()
    with pytest.raises(CheckpointError, match="outer one comes first") as error:
        loaded(module.init(KEY, X), state_of(model))
    params = loaded(module.init(KEY, X), state_of(model), names=names_in(error.value))
    assert_same_outputs(module, params, model)


def test_an_approximator_refuses_a_guess_and_takes_the_same_names(tmp_path):
    source = optiframe.Approximator(in_torch, seed=0)
    source.fit(X, X)
    source.save(tmp_path / "run")
    target = optiframe.Approximator(Nested, seed=0)
    with pytest.raises(CheckpointError, match="outer one comes first") as error:
        target.load(tmp_path / "run")
    target.load(tmp_path / "run", names="in_order")
    target.load(tmp_path / "run", names=names_in(error.value))
    np.testing.assert_allclose(target.fit(X, X).loss, source.fit(X, X).loss, rtol=1e-5)
    np.testing.assert_allclose(target.predict(X), source.predict(X), atol=1e-5)


def test_compare_and_check_parity_take_in_order():
    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.head(self.hidden(x).relu())

    pair = Named(), in_torch()
    task = {"networks": list(pair), "loss": lambda net, x: net(x) ** 2, "batch": X, "steps": 2}
    assert optiframe.check_parity("sgd", **task).passed  # It tests what a load has to guess.
    assert optiframe.check_parity("sgd", **task, names="in_order").passed
    optiframe.compare("sgd", "sgd", pair, steps=2, names="in_order").check()


def upsampled(layer, images):
    """Both with channels last."""
    return layer(torch.tensor(images).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).detach()


IMAGES = np.random.default_rng(1).normal(size=(2, 3, 4, 2)).astype(np.float32)


def test_a_transposed_convolution_is_mirrored_with_its_slots_and_back():
    layer = nn.ConvTranspose2d(2, 3, (3, 2), stride=2)
    other = nnx.ConvTranspose(2, 3, (3, 2), (2, 2), padding="VALID", rngs=nnx.Rngs(0))
    ours, theirs = Optimizer("adam", layer), Optimizer("adam", other)

    def of_torch(layer):
        return layer(torch.tensor(IMAGES).permute(0, 3, 1, 2)).square().sum()

    ours.minimize(of_torch)
    theirs.load_state_dict(ours.state_dict(params=True))
    np.testing.assert_allclose(other(IMAGES), upsampled(layer, IMAGES), atol=1e-5)
    ours.minimize(of_torch)
    theirs.minimize(lambda other: (other(IMAGES) ** 2).sum())
    back = loaded(nn.ConvTranspose2d(2, 3, (3, 2), stride=2), theirs.state_dict(params=True))
    torch.testing.assert_close(back.state_dict(), layer.state_dict())

    in_keras = keras.layers.Conv2DTranspose(3, (3, 2), 2, name="up")
    in_keras(IMAGES)
    loaded(in_keras, theirs.state_dict(params=True))
    np.testing.assert_allclose(in_keras(IMAGES), other(IMAGES), atol=1e-5)


@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_equal_channels_hide_flaxs_transpose_kernel(transpose_kernel):
    layer = nn.ConvTranspose2d(2, 2, 3)
    module = linen.ConvTranspose(2, (3, 3), padding="VALID", transpose_kernel=transpose_kernel)
    with pytest.raises(CheckpointError, match=r"transpose_kernel.*\(1, 0, 2, 3\)") as error:
        loaded(module.init(KEY, IMAGES), state_of(layer))
    names = (
        {"weight": ("params/kernel", (1, 0, 2, 3))} if transpose_kernel else names_in(error.value)
    )
    params = loaded(module.init(KEY, IMAGES), state_of(layer), names=names)
    np.testing.assert_allclose(module.apply(params, IMAGES), upsampled(layer, IMAGES), atol=1e-5)


def test_haiku_and_equinox_mirror_too_and_a_depthwise_kernel_does_not():
    import equinox
    import haiku

    layer = nn.ConvTranspose2d(2, 2, 3)
    expected = upsampled(layer, IMAGES)
    module = haiku.transform(lambda x: haiku.Conv2DTranspose(2, 3, padding="VALID")(x))
    params = loaded(module.init(KEY, IMAGES), state_of(layer))
    np.testing.assert_allclose(module.apply(params, None, IMAGES), expected, atol=1e-5)
    other = loaded(equinox.nn.ConvTranspose2d(2, 2, 3, key=KEY), state_of(layer))
    outputs = other(IMAGES[0].transpose(2, 0, 1)).transpose(1, 2, 0)
    np.testing.assert_allclose(outputs, expected[0], atol=1e-5)

    layer, depthwise = nn.Conv2d(2, 2, 3, groups=2), keras.layers.DepthwiseConv2D(3, name="dw")
    depthwise(IMAGES)
    loaded(depthwise, state_of(layer))
    np.testing.assert_allclose(depthwise(IMAGES), upsampled(layer, IMAGES), atol=1e-5)


def test_a_dense_layer_between_two_maps_needs_both_stated():
    """Each map is as large as another layer is wide, so only the neighbours give it away."""
    model = nn.Sequential(
        *(nn.Conv2d(2, 2, 2), nn.Flatten(), nn.Linear(12, 12), nn.Unflatten(1, (3, 2, 2))),
        nn.Conv2d(3, 12, 1),
    )
    layers = keras.layers
    other = keras.Sequential(
        [
            *(keras.Input((3, 4, 2)), layers.Conv2D(2, 2), layers.Flatten()),
            *(layers.Dense(12, name="fc"), layers.Reshape((2, 2, 3)), layers.Conv2D(12, 1)),
        ],
        name="net",
    )
    flatten = {"net/fc": ((2, 2, 3), (1, 2, 0))}
    for given, lacking in ((None, "net/fc, net/fc/kernel"), (flatten, "net/fc/kernel")):
        with pytest.raises(CheckpointError, match=f"^{lacking} may take or give"):
            loaded(other, state_of(model), flatten=given)
    loaded(other, state_of(model), flatten=flatten | {"net/fc/kernel": ((3, 2, 2), (1, 2, 0))})
    np.testing.assert_allclose(other(IMAGES), upsampled(model, IMAGES), atol=1e-5)
