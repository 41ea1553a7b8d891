"""The dialects keras2 and tfa against TensorFlow 2.15 and Addons 0.23."""

import json

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_addons as tfa

import optiframe
from optiframe import OptiframeWarning, Spec, SpecError, from_native, to_stock
from optiframe.dialects import registry
from support import ROOT, make, recorded, run, to_numpy
from support.dialects import (
    SHAPES,
    assert_covers,
    assert_table_matches,
    distance,
    rates,
    subclasses_in,
)
from support.problem import draw, relative_error

legacy, newer, addons = tf.keras.optimizers.legacy, tf.keras.optimizers, tfa.optimizers
schedules = tf.keras.optimizers.schedules
# Keras 2 keeps its settings in float32, so these are exact in it.
MOMENTS = {"learning_rate": 0.03125, "beta_1": 0.625, "beta_2": 0.9375, "epsilon": 0.03125}
FALLING = schedules.ExponentialDecay(0.125, 5, 0.5, staircase=True)


def variables(start):
    return {name: tf.Variable(value, name=name) for name, value in start.items()}


def stock_run(optimizer, averaged=False):
    def result(start, grads):
        params = variables(start)
        for grad in grads:
            optimizer.apply_gradients([(tf.constant(grad[n]), v) for n, v in params.items()])
        if averaged:
            optimizer.assign_average_vars(list(params.values()))
        return to_numpy(params)

    return result


def extended(base, **keywords):
    return addons.extend_with_decoupled_weight_decay(base)(weight_decay=0.03125, **keywords)


def radam(**keywords):
    return addons.RectifiedAdam(**MOMENTS, **keywords)


EXACT = {
    "sgd": lambda: legacy.SGD(FALLING, 0.625, nesterov=True, clipvalue=0.75),
    "adam": lambda: legacy.Adam(**MOMENTS, amsgrad=True, decay=0.25, global_clipnorm=3.0),
    "adamax": lambda: legacy.Adamax(**MOMENTS, clipnorm=2.0),
    "adadelta": lambda: legacy.Adadelta(0.75, 0.625, 0.03125),
    "adagrad": lambda: legacy.Adagrad(0.125, 0.5, 0.25),
    "rmsprop": lambda: legacy.RMSprop(0.125, 0.625, epsilon=0.25, centered=True),
    "rmsprop with momentum": lambda: legacy.RMSprop(FALLING, 0.625, 0.5, 0.25),
    "ftrl": lambda: legacy.Ftrl(
        0.5, -0.25, 0.5, 0.25, 0.125, l2_shrinkage_regularization_strength=0.25, beta=0.5
    ),
    "adamw": lambda: addons.AdamW(0.03125, **MOMENTS, exclude_from_weight_decay=["b:0"]),
    "adamw with a decay schedule": lambda: addons.AdamW(FALLING, **MOMENTS),
    "sgdw": lambda: addons.SGDW(0.03125, 0.125, 0.625),
    "extended": lambda: extended(legacy.RMSprop, learning_rate=0.125, rho=0.5, name="mine"),
    "radam": lambda: radam(weight_decay=0.25, amsgrad=True, sma_threshold=6.5),
    "lamb": lambda: addons.LAMB(**MOMENTS, weight_decay=0.25),
    "lazyadam": lambda: addons.LazyAdam(**MOMENTS),
    "ranger": lambda: addons.Lookahead(radam(), 5, 0.75, clipnorm=2.0),
    "radam's schedule": lambda: radam(total_steps=8, warmup_proportion=0.25, min_lr=2**-7),
    "adabelief": lambda: addons.AdaBelief(
        **MOMENTS, weight_decay=0.25, amsgrad=True, sma_threshold=6.5
    ),
    "adabelief's schedule": lambda: addons.AdaBelief(
        **MOMENTS, rectify=False, total_steps=8, warmup_proportion=0.25
    ),
    "yogi": lambda: addons.Yogi(FALLING, 0.625, 0.75, 0.25, initial_accumulator_value=0.5),
    "proximal yogi": lambda: addons.Yogi(0.5, 0.0, 0.75, 0.25, 0.25, 0.5, activation="tanh"),
    "novograd": lambda: addons.NovoGrad(FALLING, 0.625, 0.75, 0.25, 0.25, grad_averaging=True),
    "cocob": lambda: addons.COCOB(4),
    "proximal adagrad": lambda: addons.ProximalAdagrad(0.5, 0.5, 0.25, 0.125),
    "proximal adagrad without penalties": lambda: addons.ProximalAdagrad(0.5, 0.5),
    "conditional gradient": lambda: addons.ConditionalGradient(0.75, 0.5, 0.25),
    "nuclear norm": lambda: addons.ConditionalGradient(0.75, 0.5, ord="nuclear"),
}
ONE_WAY = {
    "decay on a schedule": lambda: legacy.SGD(FALLING, decay=0.25),
    "a corner between updates": lambda: radam(total_steps=9, warmup_proportion=0.375, min_lr=2**-7),
    "a corner before the first": lambda: radam(total_steps=7, warmup_proportion=0.125),
    "a corner near the end": lambda: radam(total_steps=5, warmup_proportion=0.875, min_lr=2**-7),
    "only a warm-up": lambda: radam(total_steps=5, warmup_proportion=1.0, decay=0.25),
    "lamb's exclusion": lambda: addons.LAMB(
        **MOMENTS, weight_decay=0.25, exclude_from_weight_decay=["b"]
    ),
    "lamb's two exclusions": lambda: addons.LAMB(
        **MOMENTS,
        weight_decay=0.25,
        exclude_from_weight_decay=["b"],
        exclude_from_layer_adaptation=["w"],
    ),
    "novograd's maximum": lambda: addons.NovoGrad(**MOMENTS, amsgrad=True, decay=0.25),
    "extended radam": lambda: extended(addons.RectifiedAdam, **MOMENTS),
}


@pytest.mark.parametrize("name", registry.DIALECTS["tfa"].entries)
def test_the_table_has_the_real_keywords_and_defaults(name):
    assert_table_matches("tfa", name, getattr(legacy, name, None) or getattr(addons, name))


@pytest.mark.parametrize("name", EXACT | ONE_WAY)
def test_a_live_optimizer_and_its_config_are_followed(name):
    stock = (EXACT | ONE_WAY)[name]()
    spec = from_native(stock)
    assert distance(spec, stock_run(stock), steps=12) < 1e-12
    # Renamed, one's config no longer tells its base class. The other's leaves out keywords.
    if name not in ("extended", "novograd's maximum"):
        config = json.dumps(tf.keras.optimizers.serialize(stock), default=lambda x: x.item())
        assert from_native(json.loads(config)) == spec


@pytest.mark.parametrize("name", EXACT)
def test_the_way_out_uses_stock_classes_and_follows_the_spec(name):
    spec = from_native(EXACT[name]())
    stock = to_stock(spec, "keras2")
    assert type(stock).__module__.startswith(("keras.", "tensorflow_addons."))
    assert distance(spec, stock_run(stock), steps=12) < 1e-7  # Schedules run in float32.


@pytest.mark.parametrize("scale_mode", [{}, {"scale_mode": "cycle"}, {"scale_mode": "iterations"}])
@pytest.mark.parametrize(
    ("kind", "options"), [("Triangular", {}), ("Triangular2", {}), ("Exponential", {"gamma": 0.9})]
)
def test_cyclical_rates(kind, options, scale_mode):
    cls = getattr(addons, f"{kind}CyclicalLearningRate")
    schedule = cls(np.float64(0.01), 0.5, 3.5, **options, **scale_mode)
    expected = [schedule(n) for n in range(70)]
    np.testing.assert_allclose(rates(from_native(legacy.SGD(schedule))), expected, rtol=1e-12)


def test_nadam_keeps_its_schedule_decay():
    stock = legacy.Nadam(**MOMENTS, schedule_decay=0.25)
    spec = from_native(stock)
    assert distance(spec, stock_run(stock)) < 1e-7  # Its 0.96 is float32.
    assert distance(spec, stock_run(to_stock(spec, "keras2"))) < 1e-7


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: addons.MovingAverage(inner, 0.75, start_step=3, dynamic_decay=True),
        lambda inner: addons.MovingAverage(inner, 0.875, num_updates=6),
        lambda inner: addons.SWA(inner, start_averaging=4, average_period=1),
        lambda inner: addons.SWA(inner, start_averaging=2, average_period=4),
        lambda inner: addons.SWA(inner, average_period=5),
    ],
)
def test_averages_are_followed(wrap):
    start, grads = draw(12, SHAPES)
    stock = wrap(legacy.Adam(**MOMENTS))
    ours = make("numpy", from_native(stock), start)
    run(ours, grads)
    if isinstance(stock, addons.SWA):  # It mixes in float32.
        start, grads = (
            {n: np.float32(x) for n, x in start.items()},
            [{n: np.float32(x) for n, x in grad.items()} for grad in grads],
        )
    for each in (stock, to_stock(ours.spec, "tfa")):
        assert relative_error(ours.average, stock_run(each, True)(start, grads), start) < 1e-5


def test_a_multi_optimizer_is_read_built_and_adopted():
    start, grads = draw(8, {"w": (3, 4), "b": (4,), "idle": (2,)})
    inner = {"w:0": addons.LAMB(**MOMENTS, weight_decay=0.25), "b:0": legacy.SGD(FALLING, 0.5)}
    parts = [{"optimizer": x, "weights": [name]} for name, x in inner.items()]
    stock, params = addons.MultiOptimizer(optimizer_specs=parts), variables(start)
    spec = from_native(stock)
    for step, grad in enumerate(grads):
        if step == 4:
            (adopted := optiframe.Optimizer(spec, params)).adopt(stock)
            (resumed := make("numpy", spec, start)).load_state_dict(adopted.state_dict(params=True))
        stock.apply_gradients([(tf.constant(grad[n]), v) for n, v in params.items()])
    built = stock_run(to_stock(spec, "tfa", list(params.values())))(start, grads)
    for result in (run(make("numpy", spec, start), grads), run(resumed, grads[4:]), built):
        assert relative_error(result, to_numpy(params), start) < 1e-7


def test_all_of_addons_is_read():
    names = subclasses_in(addons, legacy.Optimizer)
    wrappers = ("Lookahead", "MovingAverage", "SWA", "MultiOptimizer")
    assert_covers("tfa", names - {*wrappers}, "11 of 11")
    assert {*wrappers} <= names  # Each has a test here.


def multi(*optimizers, weights=("w:0", "b:0")):
    parts = [
        {"optimizer": x, "weights": [name]} for x, name in zip(optimizers, weights, strict=True)
    ]
    return addons.MultiOptimizer(optimizer_specs=parts)


def test_the_way_out_repairs_the_counter_of_nested_wrappers():
    stages = {"lookahead": {"sync_period": 4}, "moving_average": {"average_decay": 0.75}}
    spec = Spec({"dialect": "tfa", "name": "Adam", **MOMENTS, **stages})
    assert distance(spec, stock_run(to_stock(spec, "tfa"))) < 1e-12
    start, grads = draw(12, SHAPES)
    run(ours := make("numpy", spec, start), grads)
    theirs = stock_run(to_stock(spec, "tfa"), averaged=True)(start, grads)
    assert relative_error(ours.average, theirs, start) < 1e-12

    by_hand = addons.MovingAverage(addons.Lookahead(legacy.Adam(**MOMENTS), 4), 0.75)
    with pytest.warns(OptiframeWarning, match="counter at 0"):
        assert from_native(by_hand) == spec
    assert distance(spec, stock_run(by_hand)) > 0.1


@pytest.mark.parametrize(
    ("keyword", "value"), [("clipnorm", 0.125), ("exclude_from_weight_decay", ["b"])]
)
def test_what_a_wrapper_silently_ignores_is_warned_of(keyword, value):
    stock = addons.Lookahead(addons.AdamW(0.03125, **MOMENTS, **{keyword: value}))
    with pytest.warns(OptiframeWarning, match=f"ignores {keyword}"):
        spec = from_native(stock)
    without = from_native(addons.Lookahead(addons.AdamW(0.03125, **MOMENTS)))
    assert spec != without
    assert distance(without, stock_run(stock)) < 1e-12


@pytest.mark.parametrize("rule", [{"name": "adamw", "eps_mode": "raw"}, {"name": "lamb"}])
def test_roles_and_a_scheduled_decay_go_out_to_addons(rule):
    lr = {"schedule": "cosine", "peak": 0.05, "steps": 20, "warmup_steps": 3}
    spec = {**rule, "lr": lr, "weight_decay": {"value": 0.5, "exclude": ["bias"]}}
    model = list(variables(draw(0, SHAPES)[0]).values())
    assert distance(spec, stock_run(to_stock(spec, "tfa", model))) < 1e-5  # 0.999 in float32.


@pytest.mark.parametrize(
    "stock",
    [
        newer.AdamW(
            **MOMENTS, weight_decay=0.25, use_ema=True, ema_momentum=0.75, ema_overwrite_frequency=5
        ),
        newer.RMSprop(FALLING, 0.625, 0.5, 0.25, centered=True, clipnorm=2.0),
        newer.SGD(FALLING, 0.625, nesterov=True),
        newer.Adagrad(0.125, 0.5, 0.25),
        newer.Adamax(**MOMENTS),
        newer.Nadam(**MOMENTS),
        newer.Adafactor(0.5, -0.5, 0.25, 2.0),
        newer.Lion(0.125, 0.5, 0.75),
    ],
    ids=lambda stock: stock.name,
)
def test_the_newer_optimizers_of_tensorflow_2_15_are_followed(stock):
    if isinstance(stock, newer.AdamW):
        stock.exclude_from_weight_decay(var_names=["b"])
    assert distance(from_native(stock), stock_run(stock), steps=12) < 1e-7


def test_the_saved_config_is_what_addons_writes():
    inner = addons.RectifiedAdam(total_steps=10000, min_lr=1e-5)
    saved = ROOT / "tests" / "data" / "addons-ranger.json"
    assert from_native(saved) == from_native(addons.Lookahead(inner))


@pytest.mark.parametrize(
    "case",
    [c for c in recorded.CASES if c["dialect"] == "tfa" and "wrappers" in c][::3],
    ids=recorded.label,
)
def test_the_keras_2_backend_reproduces_recorded_addons_runs(case):
    params = variables(recorded.START)
    optimizer = optiframe.to_keras(recorded.spec_of(case), legacy=True)
    for step, grad in enumerate(recorded.gradients(case), 1):
        optimizer.apply_gradients([(tf.constant(grad[n]), v) for n, v in params.items()])
        recorded.check(case, step, to_numpy(params))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: addons.Lookahead(multi(legacy.SGD(), legacy.SGD())), "around each"),
        (lambda: multi(legacy.SGD(), legacy.SGD(), weights=["w:0"] * 2), "in two of them"),
        (
            lambda: multi(legacy.SGD(), legacy.SGD(clipvalue=1)),
            "^clip_value: the optimizers differ",
        ),
        (lambda: multi(*[legacy.SGD(global_clipnorm=1)] * 2), "^global_clipnorm"),
        (lambda: addons.Lookahead(addons.MovingAverage(legacy.SGD())), "outside it"),
        (lambda: legacy.SGD(lambda: 0.1), "^learning_rate"),
        (lambda: addons.AdamW(lambda: 0.1), "^weight_decay"),
        (lambda: legacy.SGD(gradient_transformers=[list]), "^gradient_transformers"),
        (lambda: legacy.SGD(addons.CyclicalLearningRate(0.1, 1.0, 5, abs)), "CyclicalLearning"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(build, message):
    with pytest.raises(SpecError, match=message):
        from_native(build())
