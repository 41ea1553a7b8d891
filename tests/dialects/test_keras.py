"""The Keras dialect against the installed Keras 3, and Keras 2's against tf_keras."""

import json
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras.optimizers import schedules

import optiframe
from optiframe import SpecError, from_native, to_stock
from optiframe.dialects import registry
from support import ROOT, to_numpy
from support.dialects import assert_table_matches, distance, rates
from support.problem import draw, relative_error
from support.stock import keras_run

pytestmark = pytest.mark.usefixtures("float64")
# Keras rounds its constants to float32, so these are exact in it.
MOMENTS = {"learning_rate": 0.03125, "beta_1": 0.625, "beta_2": 0.9375, "epsilon": 0.03125}
MUON = {"learning_rate": 0.03125, "adam_beta_1": 0.625, "adam_beta_2": 0.75, "epsilon": 0.125}
MUON |= {"momentum": 0.75, "weight_decay": 0.25, "adam_weight_decay": 0.25, "ns_steps": 3}
CALLS = [
    ("SGD", {"learning_rate": 0.125, "momentum": 0.625, "nesterov": True, "clipvalue": 0.75}),
    ("SGD", {"learning_rate": 0.125, "nesterov": True, "clipnorm": 0, "weight_decay": 0.25}),
    ("Adam", MOMENTS | {"amsgrad": True, "weight_decay": 0.25, "global_clipnorm": 3.0}),
    ("AdamW", MOMENTS | {"weight_decay": 0.25, "gradient_accumulation_steps": 3}),
    ("Adamax", MOMENTS | {"use_ema": True, "ema_momentum": 0.625, "ema_overwrite_frequency": 5}),
    ("Nadam", MOMENTS | {"clipnorm": 2.0}),
    ("Lamb", MOMENTS | {"weight_decay": 0.25}),
    ("Lion", {"learning_rate": 0.03125, "beta_1": 0.625, "beta_2": 0.75}),
    ("Adadelta", {"learning_rate": 0.75, "rho": 0.625, "epsilon": 0.03125}),
    ("Adagrad", {"learning_rate": 0.125, "initial_accumulator_value": 0.5, "epsilon": 0.25}),
    ("RMSprop", {"learning_rate": 0.125, "rho": 0.625, "momentum": 0.5, "centered": True}),
    ("Ftrl", {"learning_rate": 0.5, "beta": 0.5, "l1_regularization_strength": 0.25}),
    (
        "Adafactor",
        {"learning_rate": 0.5, "beta_2_decay": -0.5, "epsilon_1": 0.25, "epsilon_2": 2.0},
    ),
    ("Adafactor", {"learning_rate": 0.5, "relative_step": False, "clip_threshold": 0.5}),
    ("Muon", MUON | {"muon_a": 3.0, "muon_b": -4.0, "muon_c": 2.0, "rms_rate": None}),
    ("Muon", MUON | {"nesterov": False}),
]
ROUNDED = ("Nadam", "Ftrl", "Adafactor", "Muon")  # These keep a float32 constant of their own.


@pytest.mark.parametrize("name", registry.DIALECTS["keras"].entries)
def test_the_table_has_kerass_keywords_and_defaults(name):
    assert_table_matches("keras", name, getattr(keras.optimizers, name))


@pytest.mark.parametrize(("name", "keywords"), CALLS)
def test_keywords_live_optimizers_and_configs_follow_keras_and_go_back(name, keywords):
    stock = getattr(keras.optimizers, name)(**keywords)
    spec = from_native(stock)
    assert spec == optiframe.Spec({"dialect": "keras", "name": name, **keywords})
    assert spec == from_native(json.loads(json.dumps(keras.optimizers.serialize(stock))))
    assert spec == from_native(stock.get_config())
    back = to_stock(spec, "keras")
    assert type(back) is type(stock)
    assert from_native(back) == spec
    assert distance(spec, keras_run(stock), steps=12) < (1e-6 if name in ROUNDED else 1e-12)


ON_JAX = f"""
import keras, optiframe
from support.dialects import distance
from support.stock import keras_run
keras.backend.set_floatx("float64")
stock = keras.optimizers.ScheduleFreeAdamW(**{MOMENTS}, warmup_steps=5)
# On JAX, Keras adds and divides in float32 whatever the operands are.
assert keras.ops.add(*[keras.ops.ones(1, "float64")] * 2).dtype == "float32"
assert distance(optiframe.from_native(stock), keras_run(stock), steps=8) < 1e-5
"""


@pytest.mark.long
def test_schedule_free_follows_keras_on_jax():
    settings = {"KERAS_BACKEND": "jax", "JAX_ENABLE_X64": "1", "PYTHONPATH": str(ROOT / "tests")}
    subprocess.run([sys.executable, "-c", ON_JAX], env=os.environ | settings, check=True)


def test_the_defect_of_schedule_free_on_tensorflow_is_told():
    stock = keras.optimizers.ScheduleFreeAdamW(**MOMENTS)
    with pytest.warns(optiframe.OptiframeWarning, match="as if beta_1 were 1"):
        spec = from_native(stock)
    assert distance(spec.to_dict() | {"betas": [1 - 1e-9, 0.9375]}, keras_run(stock)) < 1e-8
    with pytest.raises(SpecError, match="as if beta_1 were 1"):
        to_stock(spec, "keras")


@pytest.mark.parametrize(
    "schedule",
    [
        schedules.ExponentialDecay(0.5, 7, 0.6),
        schedules.ExponentialDecay(0.5, 7, 0.6, staircase=True),
        schedules.InverseTimeDecay(0.5, 7, 0.6, staircase=True),
        schedules.PolynomialDecay(0.5, 23),
        schedules.PolynomialDecay(0.5, 13, 0.1, 1.7, cycle=True),
        schedules.PiecewiseConstantDecay([0, 9], [0.5, 0.1, 0.3]),
        schedules.CosineDecay(0.5, 23, 0.2, warmup_steps=5),
        schedules.CosineDecay(0.1, 23, 0.2, warmup_target=0.5, warmup_steps=5),
        schedules.CosineDecayRestarts(0.5, 7, 1.0, 0.6, 0.1),
        schedules.CosineDecayRestarts(0.5, 7, 1.5),
    ],
    ids=lambda schedule: type(schedule).__name__,
)
def test_schedules_come_in_and_go_out(schedule):
    expected = [float(schedule(n)) for n in range(40)]
    spec = from_native(keras.optimizers.SGD(schedule))
    np.testing.assert_allclose(rates(spec, 40), expected, atol=2e-7, rtol=0)
    assert spec == optiframe.Spec({"dialect": "keras", "name": "sgd", "learning_rate": schedule})
    back = to_stock(spec, "keras").get_config()["learning_rate"]
    assert [float(schedules.deserialize(back)(n)) for n in (3, 9, 39)] == pytest.approx(
        [expected[n] for n in (3, 9, 39)], abs=1e-7
    )


def network():
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Embedding(5, 3, name="table", dtype="float64"),
        keras.layers.Conv1D(4, 2, name="conv", dtype="float64"),
        keras.layers.LayerNormalization(name="norm", dtype="float64"),
        keras.layers.Dense(3, name="bias_head", dtype="float64"),
        keras.layers.Dense(2, name="last", dtype="float64"),
    ]
    return keras.Sequential([keras.Input((4,), dtype="int32"), *layers], name="net")


def train(model, optimizer):
    variables = model.trainable_variables
    start, grads = draw(3, {v.path: tuple(v.shape) for v in variables})
    for variable in variables:
        variable.assign(start[variable.path])
    for grad in grads:
        optimizer.apply([keras.ops.array(g, "float64") for g in grad.values()], variables)
    return {v.path: to_numpy(v) for v in variables}, start


def test_exclusions_from_weight_decay_come_in_and_go_out():
    model = network()
    stock = keras.optimizers.AdamW(**MOMENTS, weight_decay=0.5)
    stock.exclude_from_weight_decay(model.layers[0].weights, ["^bias", "gam"])
    with pytest.raises(SpecError, match="pass model="):
        from_native(stock)
    spec = from_native(stock, model=model)
    expected, start = train(model, stock)
    for optimizer in (optiframe.to_keras(spec), to_stock(spec, "keras", model)):
        assert relative_error(train(model, optimizer)[0], expected, start) < 1e-12
    with pytest.raises(SpecError, match=r"weight_decay\.exclude"):
        to_stock(spec, "keras")


@pytest.mark.parametrize("keywords", [{"exclude_layers": ["last"]}, {"exclude_embeddings": False}])
def test_muon_chooses_the_matrices_that_keras_chooses(keywords):
    model, stock = network(), keras.optimizers.Muon(**MUON, **keywords)
    expected, start = train(model, stock)
    ours, _ = train(model, optiframe.to_keras(from_native(stock)))
    assert relative_error(ours, expected, start) < 1e-6


@pytest.mark.parametrize(
    "keywords",
    [
        {"weight_decay": 0.1},
        MUON | {"adam_weight_decay": 0.75, "adam_lr_ratio": 0.375, "exclude_embeddings": False},
        MUON | {"weight_decay": None, "adam_lr_ratio": 0.25, "exclude_layers": ["last"]},
    ],
)
def test_muon_whose_adam_has_another_decay_or_rate(keywords):
    model, stock = network(), keras.optimizers.Muon(**keywords)
    if "exclude_layers" in keywords:
        stock.exclude_from_weight_decay(var_names=["gamma"])
    spec = from_native(stock)
    expected, start = train(model, stock)
    ours, _ = train(model, optiframe.to_keras(spec))
    for name in expected:  # Each on its own, since the matrices travel much further.
        error = relative_error(*({name: x[name]} for x in (ours, expected, start)))
        assert error < (1e-6 if "momentum" in keywords else 2e-5), name  # 0.999 is rounded.
    if "exclude_layers" not in keywords:
        assert to_stock(spec, "keras").get_config() | {"name": stock.name} == stock.get_config()


def test_a_loss_scale_optimizer_gives_the_optimizer_inside():
    inner = keras.optimizers.RMSprop(rho=0.5)
    wrapped = keras.optimizers.LossScaleOptimizer(inner)
    assert (
        from_native(wrapped)
        == from_native(keras.optimizers.serialize(wrapped))
        == from_native(inner)
    )


def test_our_own_optimizer_gives_its_spec():
    assert from_native(optiframe.to_keras("lion")) == optiframe.Spec("lion")


class Adam(keras.optimizers.Adam):
    pass


class CosineDecay(schedules.CosineDecay):
    pass


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (Adam, "not one of the library's own"),
        (lambda: keras.optimizers.serialize(Adam()), "custom class"),
        (lambda: keras.optimizers.SGD(CosineDecay(1.0, 5)), "CosineDecay is Python code"),
        (
            lambda: keras.optimizers.serialize(keras.optimizers.SGD(CosineDecay(1.0, 5))),
            "custom class",
        ),
        (lambda: keras.optimizers.SGD(lambda: 0.1), "^learning_rate"),
        (lambda: keras.optimizers.SGD(loss_scale_factor=8.0), "^loss_scale_factor"),
        (
            lambda: keras.optimizers.SGD(gradient_accumulation_steps=2, use_ema=True),
            "^gradient_acc",
        ),
        (lambda: keras.optimizers.Muon(adam_lr_ratio=0), "^adam_lr_ratio"),
        (lambda: keras.optimizers.ScheduleFreeAdamW(weight_decay=0.1), "^weight_decay"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(build, message):
    with pytest.raises(SpecError, match=message):
        from_native(build())


def test_tf_keras_optimizers_come_in_and_go_out():
    import tf_keras

    stock = tf_keras.optimizers.legacy.RMSprop(0.125, rho=0.625, epsilon=0.25, clipnorm=2.0)
    spec = from_native(stock)
    assert spec.rule.eps_mode == "outside"
    back = to_stock(spec, "keras2")
    assert type(back) is type(stock)
    assert back.get_config() == stock.get_config()
