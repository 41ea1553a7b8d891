"""The Keras 3 optimizer, on whichever backend Keras has. One test reruns this on the others."""

import copy
import os
import subprocess
import sys

import keras
import numpy as np
import pytest

import optiframe
import optiframe_keras
import support
from optiframe import to_keras
from support import make, run, to_numpy
from support.problem import FULL_CHAIN, draw, relative_error

CHAIN = {"name": "nadam", **FULL_CHAIN}
X = np.sin(np.arange(48, dtype=np.float32)).reshape(16, 3)
Y = X[:, :2] * 2


def network(optimizer):
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Dense(4, "tanh"),
        keras.layers.LayerNormalization(),
        keras.layers.Dense(2),
    ]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(optimizer, "mse")
    return model


def fit(model, epochs, **options):
    model.fit(X, Y, batch_size=4, epochs=epochs, shuffle=False, verbose=0, **options)
    return np.concatenate([x.ravel() for x in model.get_weights()])


def test_fit_with_a_rate_callback_equals_stock_keras():
    spec = {"name": "adamw", "eps": 1e-7, "eps_mode": "raw", "weight_decay": 0.1, "clip_norm": 0.5}
    optimizers = to_keras(spec), keras.optimizers.AdamW(weight_decay=0.1, global_clipnorm=0.5)
    callback = keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 / (1 + epoch))
    np.testing.assert_allclose(
        *(fit(network(o), 3, callbacks=[callback]) for o in optimizers), atol=1e-5
    )
    assert int(optimizers[0].iterations.numpy()) == 12


@pytest.mark.parametrize(("bits", "tolerance"), [(64, 1e-10), (32, 1e-4)])
@pytest.mark.parametrize("name", ["nadam", "lamb", "muon"])
def test_follows_the_reference(name, bits, tolerance):
    spec, (start, grads) = CHAIN | {"name": name}, draw(200)
    grads[3]["b"], grads[8]["w"][0, 0] = None, np.nan
    with support.precision(bits), pytest.warns(optiframe.OptiframeWarning, match="skipped"):
        optimizer, reference = (
            make("keras", spec, start, f"float{bits}"),
            make("numpy", spec, start),
        )
        assert relative_error(run(optimizer, grads), run(reference, grads), start) < tolerance
        assert relative_error(to_numpy(optimizer.average), reference.average, start) < tolerance


@pytest.mark.parametrize(
    "wrap", [lambda o: o, keras.optimizers.LossScaleOptimizer], ids=["plain", "scaled"]
)
@pytest.mark.long
def test_a_saved_model_continues_exactly(wrap, tmp_path):
    model = network(wrap(to_keras(CHAIN)))
    model.optimizer.learning_rate = 0.03
    fit(model, 3)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(fit(loaded, 2), fit(model, 2))


@pytest.mark.long
def test_a_model_saved_in_format_1_continues():
    saved, unbroken = (
        keras.saving.load_model(support.ROOT / "tests/data/model_format_1.keras"),
        network(to_keras(CHAIN)),
    )
    unbroken.set_weights(
        [
            np.full_like(x, 0.5) * np.cos(np.arange(x.size)).reshape(x.shape)
            for x in unbroken.get_weights()
        ]
    )
    np.testing.assert_allclose(fit(saved, 2), fit(unbroken, 5), atol=1e-5)


def test_loss_scaling_is_undone_before_clipping():
    spec = {"name": "sgd", "lr": 0.1, "clip_norm": 1.0}
    scaled = [
        keras.optimizers.LossScaleOptimizer(to_keras(spec), 1024.0),
        optiframe_keras.Optimizer(spec, loss_scale_factor=1024.0),
    ]
    expected = fit(network(to_keras(spec)), 1)
    for optimizer in scaled:
        np.testing.assert_allclose(fit(network(optimizer), 1), expected, atol=1e-6)


@pytest.mark.long
def test_state_loaded_before_the_optimizer_is_built_is_kept(tmp_path):
    model, path = network(to_keras(CHAIN)), tmp_path / "model.weights.h5"
    fit(model, 2)
    model.save_weights(path)
    fresh = network(to_keras(CHAIN))
    fresh.load_weights(path)
    fresh.save_weights(path)  # What is still waiting for its variables is saved too.
    fresh.load_weights(path)
    with (
        pytest.raises(RuntimeError, match="does not know its variables"),
        fresh.optimizer.averaged(),
    ):
        pass
    fresh.optimizer.learning_rate = model.optimizer.learning_rate = 0.05
    np.testing.assert_array_equal(fit(fresh, 1), fit(model, 1))
    other = network(to_keras("adam"))
    other.optimizer.build(other.trainable_variables)
    with pytest.raises(ValueError, match="do not fit"):
        other.load_weights(path)


def test_averaged_evaluation_after_fit():
    model = network(to_keras({"name": "sgd", "lr": 0.1, "moving_average": {"decay": 1}}))
    before = model.evaluate(X, Y, verbose=0)
    fit(model, 1)
    after = model.evaluate(X, Y, verbose=0)
    with model.optimizer.averaged():
        assert model.evaluate(X, Y, verbose=0) == before
    assert model.evaluate(X, Y, verbose=0) == after < before


def test_the_common_api_differentiates_a_model():
    model, spec = network(None), {"name": "sgd", "lr": 0.1}
    optiframe.Optimizer(spec, model).minimize(
        lambda m: keras.ops.mean(keras.losses.mean_squared_error(Y[:4], m(X[:4])))
    )
    stock = network(keras.optimizers.SGD(0.1))
    stock.train_on_batch(X[:4], Y[:4])
    for ours, theirs in zip(model.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_a_copy_of_the_common_api_trains_its_own_model():
    def loss(model):
        return keras.ops.mean(keras.ops.subtract(model(X), Y) ** 2)

    optimizer = optiframe.Optimizer(CHAIN | {"lr": 0.1}, network("sgd"))
    for _ in range(3):
        optimizer.minimize(loss)
    twin, before = copy.deepcopy(optimizer), optimizer.params.get_weights()
    for _ in range(3):
        twin.minimize(loss)
    np.testing.assert_equal(optimizer.params.get_weights(), before)
    for _ in range(3):
        optimizer.minimize(loss)
    np.testing.assert_equal(twin.params.get_weights(), optimizer.params.get_weights())
    assert not np.array_equal(twin.params.get_weights()[0], before[0])


def test_a_model_saved_while_averaged_says_what_it_lacks(tmp_path):
    model = network(to_keras(CHAIN))
    fit(model, 1)
    with model.optimizer.averaged(), pytest.warns(optiframe.OptiframeWarning, match="resumed"):
        model.save(tmp_path / "model.keras")


def test_writing_iterations_sets_every_count():
    variable, optimizer = keras.Variable(0.0), to_keras({"name": "adam", "lr": 1, "eps": 0})
    optimizer.apply([keras.ops.zeros(()) + 1e-9], [variable])
    optimizer.iterations.assign(100_000)
    optimizer.apply([keras.ops.ones(())], [variable])
    assert to_numpy(variable) == pytest.approx(-1 - 0.1 / 0.001**0.5, rel=1e-5)


def test_the_gpt_recipe_finds_roles_in_real_layers():
    layers = keras.layers
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Conv1D(4, 3, name="conv")(layers.Embedding(9, 4)(tokens))
    x = layers.GRU(4, return_sequences=True, name="gru")(layers.LayerNormalization()(x))
    variables = keras.Model(
        tokens, layers.MultiHeadAttention(2, 2, name="mha")(x, x)
    ).trainable_variables
    for variable in variables:
        variable.assign(np.ones(variable.shape))
    to_keras(optiframe.Spec("gpt2").to_dict() | {"lr": 1}).apply(
        [keras.ops.zeros(v.shape) for v in variables], variables
    )
    decayed = {variable.path for variable in variables if (to_numpy(variable) != 1).any()}
    attention = {f"mha/{part}/kernel" for part in ("query", "key", "value", "attention_output")}
    assert decayed == {
        "conv/kernel",
        "gru/gru_cell/kernel",
        "gru/gru_cell/recurrent_kernel",
        *attention,
    }


def test_the_model_tells_a_renamed_layers_layout():
    def change(name, with_model):
        model = keras.Sequential(
            [
                keras.Input((4, 4, 2)),
                keras.layers.Conv2DTranspose(
                    6, 1, use_bias=False, kernel_initializer="zeros", name=name
                ),
            ]
        )
        optimizer = to_keras(
            {"name": "muon", "adjust_lr": "original"}, model if with_model else None
        )
        optimizer.apply([keras.ops.ones((1, 1, 6, 2))], model.trainable_variables)
        return model.get_weights()[0].sum()

    assert change("up", True) == change("conv2d_transpose", False) != change("up", False)


def test_constraints_hold_and_misuse_is_refused():
    variable = keras.Variable([1.0], name="w")
    variable.constraint = keras.constraints.NonNeg()
    optimizer, grads = to_keras({"name": "sgd", "lr": 5}), [keras.ops.ones(1)]
    optimizer.apply(grads, [variable])
    assert to_numpy(variable) == 0
    with pytest.raises(ValueError, match="not one of the variables"):
        optimizer.apply(grads, [keras.Variable([1.0])])
    with pytest.raises(optiframe.SpecError, match="put clip_norm in the spec"):
        optimizer.clipnorm = 1.0
    with pytest.raises(TypeError, match="the spec schedules the rate already"):
        to_keras(CHAIN).learning_rate = keras.optimizers.schedules.CosineDecay(1.0, 10)


@pytest.mark.parametrize("scaled", [False, True])
def test_fit_adds_up_steps_that_are_too_small_for_bfloat16(scaled):
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype="bfloat16")
    model, ones = keras.Sequential([keras.Input((1,)), layer]), np.ones((8, 1), "float32")
    optimizer = optiframe.to_keras({"name": "sgd", "lr": 2**-10})
    model.compile(keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer, "mae")
    model.fit(ones, 0 * ones, batch_size=1, verbose=0)
    assert support.to_numpy(layer.kernel) == 1 - 8 * 2**-10


def test_a_16_bit_runs_weights_file_resumes_in_float32(tmp_path):
    def trained(dtype, epochs):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, dtype=dtype)])
        model.compile(optiframe.to_keras("adam"), "mse")
        model.fit(np.ones((1, 1)), np.full((1, 1), 9), epochs=epochs, verbose=0)
        return model

    trained("float16", 3).save_weights(tmp_path / "narrow.weights.h5")
    (wide := trained("float32", 1)).load_weights(tmp_path / "narrow.weights.h5")
    assert wide.optimizer.metrics["step"] == 3


@pytest.mark.parametrize("other", ["jax", "torch"])
@pytest.mark.long
def test_on_the_other_keras_backends(other):
    environment = os.environ | {"KERAS_BACKEND": other, "OPTIFRAME_TEST_BACKENDS": "numpy,keras"}
    life = "tests/conformance/test_life.py"  # An ensemble on Keras needs TensorFlow.
    attributes = "tests/backends/keras/test_attributes.py"
    halves = "tests/conformance/test_halves.py"
    chosen = "not (other_keras_backends or member or numpy or cells"
    chosen += " or rules_that_read or test_sparse_gradients)"
    files = [__file__, life, attributes, "tests/backends/keras/test_drop_in.py"]
    files.append("tests/backends/keras/test_callback.py")
    if support.EXHAUSTIVE:
        files += [halves, "tests/backends/keras/test_resuming.py"]
        files += ["tests/backends/keras/test_fit_events.py"]
    command = [sys.executable, "-m", "pytest", "-q", *files, "-k", chosen]
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, cwd=support.ROOT
    )
    assert result.returncode == 0, result.stdout[-6000:]


def test_a_loss_scale_loads_through_our_checks(tmp_path):
    def scaled(spec, steps):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        wrapper = keras.optimizers.LossScaleOptimizer(to_keras(spec), dynamic_growth_steps=2)
        model.compile(wrapper, "mse")
        for _ in range(steps):
            model.train_on_batch(np.ones((1, 2)), np.ones((1, 1)))
        return model, lambda: [x.numpy() for x in wrapper.variables]

    (source, saved), (same, loaded), (other, kept) = (
        scaled(*x) for x in (("adam", 3), ("adam", 1), ("adamax", 1))
    )
    same.optimizer.set_weights(saved())
    np.testing.assert_equal(loaded(), saved())
    source.save_weights(path := tmp_path / "adam.weights.h5")
    before = kept()
    with pytest.raises(ValueError, match="another meaning"):
        other.load_weights(path)
    np.testing.assert_equal(kept(), before)
