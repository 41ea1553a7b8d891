"""The OptimizerV2 on TensorFlow 2.15."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_addons as tfa
from tensorflow import keras

import optiframe
import support
from optiframe.errors import CheckpointError, OptiframeWarning
from support import release
from support.hosts import FULL_CHAIN
from support.problem import GRADIENT_RULES

RNG = np.random.default_rng(0)
START = {"dense/kernel": RNG.normal(size=(4, 3)), "dense/bias": RNG.normal(size=3)}
GRADS = [{name: RNG.normal(size=x.shape) for name, x in START.items()} for _ in range(8)]
X, Y = RNG.normal(size=(16, 4)).astype("float32"), RNG.normal(size=(16, 2)).astype("float32")
NADAM = {"name": "nadam", "lr": 0.1, "on_nonfinite": "ignore"}


def create(spec):
    return optiframe.to_keras(spec, legacy=True)


def variables(dtype="float64"):
    return {name: tf.Variable(tf.cast(x, dtype), name=name) for name, x in START.items()}


def run(optimizer, params, grads=GRADS, traced=False):
    def step(grad):
        optimizer.apply_gradients([(tf.cast(grad[n], x.dtype), x) for n, x in params.items()])

    step = tf.function(step, autograph=False) if traced else step
    for grad in grads:
        step({name: tf.constant(x) for name, x in grad.items()})
    return support.to_numpy(params)


def reference(spec, grads=GRADS):
    return support.run(support.make("numpy", spec, START), grads)


def assert_close(actual, expected, tolerance=1e-12):
    for a, b in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance)


def compiled(optimizer, dtype=None, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(2, dtype=dtype)])
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, epochs=1, **options):
    model.fit(X, Y, batch_size=4, epochs=epochs, shuffle=False, verbose=0, **options)
    return model.get_weights()


@pytest.mark.parametrize("name", sorted(GRADIENT_RULES))
def test_every_rule_matches_the_reference_in_eager_code_and_in_a_graph(name):
    spec = {"name": name, "lr": 0.1}
    params, optimizer = variables(), create(spec)
    assert_close(run(optimizer, params, GRADS[:4], traced=True), reference(spec, GRADS[:4]))
    assert_close(run(optimizer, params, GRADS[4:]), reference(spec))
    assert int(optimizer.iterations) == len(GRADS)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_full_chain_matches_the_reference(traced, accumulate):
    spec = FULL_CHAIN | {"accumulate": accumulate}
    expected = support.make("numpy", spec, START)
    params, optimizer = variables(), create(spec)
    assert_close(run(optimizer, params, traced=traced), support.run(expected, GRADS))
    with optimizer.averaged():
        assert_close(support.to_numpy(params), expected.average)
    assert optimizer.metrics == pytest.approx(expected.metrics)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("spec", "stock"),
    [
        ({"name": "adam", "eps": 1e-7, "eps_mode": "raw"}, keras.optimizers.legacy.Adam),
        ({"name": "sgd"}, keras.optimizers.legacy.SGD),
    ],
)
def test_sparse_gradients_with_repeated_rows_match_the_stock_optimizer(spec, stock, traced):
    def train(optimizer):
        table = tf.Variable(START["dense/kernel"], dtype="float32")

        def step(rows):
            optimizer.minimize(lambda: tf.reduce_sum(tf.gather(table, rows) ** 2), [table])

        step = tf.function(step, autograph=False) if traced else step
        for rows in ([0, 0, 2], [1, 2, 2], [0, 1, 1]):
            step(tf.constant(rows))
        return table.numpy()

    assert_close(train(create(spec | {"lr": 0.1})), train(stock(0.1)), 1e-5)


def test_constraints_hold_and_missing_gradients_are_skipped():
    bounded = tf.Variable([0.5], constraint=lambda x: tf.maximum(x, 0.0))
    unused = tf.Variable([0.5])
    create({"name": "adamw", "lr": 1.0}).apply_gradients([([1.0], bounded), (None, unused)])
    assert [float(bounded), float(unused)] == [0.0, 0.5]


def test_what_belongs_in_the_spec_is_refused():
    optimizer = create("adam")
    with pytest.raises(optiframe.SpecError, match="put clip_norm in the spec"):
        optimizer.global_clipnorm = 1.0
    with pytest.raises(TypeError, match="schedule in the spec"):
        optimizer.learning_rate = keras.optimizers.schedules.CosineDecay(0.1, 10)


def test_a_second_model_is_refused():
    optimizer = create("sgd")
    run(optimizer, variables(), GRADS[:1])
    with pytest.raises(ValueError, match="one optimizer per model"):
        run(optimizer, variables(), GRADS[:1])


def test_an_unused_optimizer_can_be_copied():
    original = create(FULL_CHAIN)
    assert_close(run(copy.deepcopy(original), variables()), reference(FULL_CHAIN))
    assert original.metrics["step"] == 0


def test_a_built_optimizer_is_pickled_with_its_variables():
    optimizer, params = create(FULL_CHAIN), variables()
    optimizer.build(params.values())
    assert_close(run(*pickle.loads(pickle.dumps((optimizer, params)))), reference(FULL_CHAIN))


def test_the_weights_of_a_saved_model_bring_the_counts(tmp_path):
    model, loaded = compiled(create("adam")), compiled(create("adam"))
    fit(model)
    model.save(tmp_path / "saved")
    loaded.load_weights(tmp_path / "saved").expect_partial()
    assert_close(fit(loaded), fit(model), 0)


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}, {"run_eagerly": True}])
def test_fit_with_rate_callbacks_matches_stock_adam(options):
    def train(optimizer):
        model = compiled(optimizer, **options)
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch, lr: lr * 0.8),
            keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=1e9),
        ]
        return fit(model, 3, callbacks=callbacks), float(optimizer.lr)

    ours = train(create({"name": "adam", "lr": 0.1, "eps": 1e-7, "eps_mode": "raw"}))
    assert_close(ours, train(keras.optimizers.legacy.Adam(0.1)), 1e-5)
    assert ours[1] == pytest.approx(0.1 * 0.8**3 * 0.5**2)


@pytest.mark.parametrize("traced", [False, True])
def test_loss_scaling_skips_an_overflow_without_moving_the_schedule(traced):
    inner, params = create(FULL_CHAIN), variables()
    scaled = keras.mixed_precision.LossScaleOptimizer(inner, initial_scale=8)
    overflow = {name: x * np.inf for name, x in GRADS[0].items()}
    result = run(scaled, params, [overflow, *GRADS[:3], overflow, *GRADS[3:]], traced)
    assert_close(result, reference(FULL_CHAIN))
    assert (inner.metrics["step"], float(scaled.loss_scale)) == (len(GRADS), 2)


def test_mixed_precision_fit_follows_the_float32_run():
    scaled = keras.mixed_precision.LossScaleOptimizer(create(FULL_CHAIN), initial_scale=8)
    half = fit(compiled(scaled, "mixed_float16"), 2)
    assert_close(half, fit(compiled(create(FULL_CHAIN)), 2), 1e-4)


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_checkpoint_resumes_with_the_variables_in_another_order(tmp_path, dtype, built):
    spec = FULL_CHAIN | {"name": "nadam", "accumulate": 2}
    params, optimizer = variables(dtype), create(spec)
    optimizer.lr = 0.05
    run(optimizer, params, GRADS[:3])
    path = tf.train.Checkpoint(params=params, optimizer=optimizer).write(str(tmp_path / "saved"))

    again, resumed = dict(reversed(variables(dtype).items())), create(spec)
    if built:
        resumed.build(again.values())
    status = tf.train.Checkpoint(params=again, optimizer=resumed).read(path)
    assert_close(run(resumed, again, GRADS[3:], True), run(optimizer, params, GRADS[3:]), 1e-7)
    assert resumed.metrics == pytest.approx(optimizer.metrics)
    status.assert_consumed()


def test_a_variable_that_the_checkpoint_lacks_starts_its_own_slow_weights(tmp_path):
    spec = {"name": "sgd", "lookahead": {"period": 2}}
    params, optimizer = variables(), create(spec)
    run(optimizer, params, GRADS[:1])
    path = tf.train.Checkpoint(params=params, optimizer=optimizer).write(str(tmp_path / "saved"))
    resumed, head = create(spec), tf.Variable([3.0], dtype="float64")
    tf.train.Checkpoint(params=params, optimizer=resumed).read(path)
    resumed.apply_gradients((tf.zeros_like(x), x) for x in [*params.values(), head])
    assert (resumed.metrics["step"], float(head)) == (2, 3.0)


@pytest.mark.filterwarnings("error::optiframe.errors.OptiframeWarning")
@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("model.keras", lambda optimizer: optimizer),
        ("model.h5", lambda optimizer: optimizer),
        ("scaled.h5", keras.mixed_precision.LossScaleOptimizer),
    ],
)
def test_a_saved_model_resumes(tmp_path, name, wrap):
    model = compiled(wrap(create(FULL_CHAIN | {"name": "nadam", "accumulate": 3})))
    model.optimizer.lr = 0.05
    fit(model)
    model.save(tmp_path / name)
    loaded = keras.models.load_model(tmp_path / name)
    assert_close(fit(loaded, 2), fit(model, 2), 0)
    assert int(loaded.optimizer.iterations) == 4


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("saved_model", lambda optimizer: optimizer),
        ("scaled.keras", keras.mixed_precision.LossScaleOptimizer),
        ("ahead.keras", tfa.optimizers.Lookahead),
    ],
)
def test_a_file_from_which_keras_restores_no_state_warns_of_the_restart(tmp_path, name, wrap):
    model = compiled(wrap(create(NADAM)))
    fit(model)
    model.save(tmp_path / name)
    with pytest.warns(OptiframeWarning, match="starts from step 0"):
        fit(keras.models.load_model(tmp_path / name))


@pytest.mark.parametrize("name", ["model.weights.h5", "checkpoint"])
def test_saved_weights_resume_in_an_unbuilt_optimizer_and_survive_being_saved_again(tmp_path, name):
    model = compiled(create(FULL_CHAIN))
    fit(model)
    model.save_weights(tmp_path / name)
    for _ in range(2):
        loaded = compiled(create(FULL_CHAIN))
        loaded.load_weights(tmp_path / name)
        loaded.save_weights(tmp_path / name)
    loaded.optimizer.lr = model.optimizer.lr = 0.05
    assert_close(fit(loaded), fit(model), 0)


def test_a_loaded_optimizer_asks_for_its_variables_before_it_swaps_averages_in(tmp_path):
    model = compiled(create(FULL_CHAIN))
    fit(model)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    with pytest.raises(RuntimeError, match=r"optimizer\.build"), loaded.optimizer.averaged():
        pass
    loaded.optimizer.build(loaded.trainable_variables)
    with loaded.optimizer.averaged(), model.optimizer.averaged():
        assert_close(loaded.get_weights(), model.get_weights(), 0)


def test_the_state_of_another_spec_is_refused(tmp_path):
    model, other = compiled(create(FULL_CHAIN)), compiled(create("sgd"))
    fit(model)
    model.save_weights(tmp_path / "model.weights.h5")
    other.optimizer.build(other.trainable_variables)
    with pytest.raises(CheckpointError, match="do not fit"):
        other.load_weights(tmp_path / "model.weights.h5")
    assert other.optimizer.metrics["step"] == 0


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("frozen", [[], [{"match": "bias", "frozen": True}]])
def test_addons_wrappers_do_what_the_spec_would(traced, frozen):
    spec = NADAM | {"groups": frozen, "clip_norm": {"value": 1.0, "per_tensor": True}}
    ahead = tfa.optimizers.Lookahead(create(spec), sync_period=3)
    expected = reference(spec | {"lookahead": {"period": 3}})
    assert_close(run(ahead, variables(), traced=traced), expected)

    params, average = variables(), tfa.optimizers.MovingAverage(create(spec), average_decay=0.5)
    expected = support.make("numpy", spec | {"moving_average": {"decay": 0.5}}, START)
    assert_close(run(average, params, traced=traced), support.run(expected, GRADS))
    average.assign_average_vars(params.values())
    assert_close(support.to_numpy(params), expected.average)
    assert int(ahead.iterations) == int(average.iterations) == len(GRADS)


@pytest.mark.parametrize("wrap", [tfa.optimizers.Lookahead, tfa.optimizers.MovingAverage])
def test_addons_wrappers_pass_on_sparse_gradients_and_rates(wrap):
    def train(inner):
        table, optimizer = tf.Variable(START["dense/kernel"], dtype="float32"), wrap(inner)
        optimizer.lr = 0.1
        for _ in range(7):
            optimizer.minimize(lambda: tf.reduce_sum(tf.gather(table, [0, 0, 2]) ** 2), [table])
        return table.numpy()

    ours = create({"name": "adam", "eps": 1e-7, "eps_mode": "raw", "on_nonfinite": "ignore"})
    assert_close(train(ours), train(keras.optimizers.legacy.Adam()), 1e-5)


def test_a_model_with_an_addons_wrapper_resumes_from_a_checkpoint(tmp_path):
    model, loaded = (compiled(tfa.optimizers.Lookahead(create(NADAM))) for _ in range(2))
    fit(model)
    model.save_weights(tmp_path / "checkpoint")
    loaded.load_weights(tmp_path / "checkpoint")
    assert_close(fit(loaded), fit(model), 0)


@pytest.mark.parametrize("key", ["clip_norm", "accumulate"])
def test_a_wrapper_refuses_what_needs_all_gradients(key):
    with pytest.raises(optiframe.SpecError, match=f"{key}: needs all gradients"):
        run(tfa.optimizers.Lookahead(create(NADAM | {key: 2})), variables())


def test_a_wrapper_warns_that_it_cannot_skip_a_whole_step():
    with pytest.warns(OptiframeWarning, match="per variable"):
        run(tfa.optimizers.Lookahead(create("sgd")), variables(), GRADS[:1])
    with warnings.catch_warnings():
        warnings.simplefilter("error", OptiframeWarning)
        run(tfa.optimizers.Lookahead(create(NADAM)), variables(), GRADS[:1])


def test_counts_follow_their_variables_through_a_checkpoint(tmp_path):
    grads = [grad | {"dense/bias": None} for grad in GRADS[:3]] + GRADS[3:]
    params, optimizer = variables(), create(NADAM)
    optimizer.build(params.values())
    run(optimizer, {"dense/kernel": params["dense/kernel"]}, GRADS[:3])
    path = tf.train.Checkpoint(params=params, optimizer=optimizer).write(str(tmp_path / "saved"))
    again, resumed = {"head": tf.Variable(0.0)} | dict(reversed(variables().items())), create(NADAM)
    tf.train.Checkpoint(params=again, optimizer=resumed).read(path)
    result = run(resumed, again, [grad | {"head": 1.0} for grad in GRADS[3:]])
    alone = support.run(support.make("numpy", NADAM, {"head": 0}), [{"head": 1}] * 5)
    assert_close(result.pop("head"), alone["head"], 1e-6)
    assert_close(result, reference(NADAM, grads))


@pytest.mark.parametrize("name", ["keras2-checkpoint", "keras2-mixed-checkpoint"])
def test_a_checkpoint_of_format_1_continues(name):
    case = release.RUNS[name]
    saved = case.load(release.FOLDER / name)
    case.train(saved, release.AFTER)
    assert_close(case.result(saved), np.array(release.results()[name]))


def test_zeroing_a_variables_slots_restarts_it():
    optimizer, params = create(spec := NADAM | {"name": "adam"}), variables()
    start = run(optimizer, params, GRADS[:5])
    for param in params.values():
        for slot in (optimizer.get_slot(param, name) for name in optimizer.get_slot_names()):
            slot.assign(tf.zeros_like(slot))
    expected = support.run(support.make("numpy", spec, start), GRADS[5:])
    assert_close(run(optimizer, params, GRADS[5:]), expected)


def test_an_exported_training_step_runs_and_checkpoints_still_follow(tmp_path):
    module = tf.Module()
    module.params, module.optimizer = variables(), create(NADAM)
    run(module.optimizer, module.params, GRADS[:1])

    @tf.function(input_signature=[])
    def step():
        module.optimizer.apply_gradients((GRADS[1][n], x) for n, x in module.params.items())

    module.step = step
    tf.saved_model.save(module, str(tmp_path / "exported"))
    loaded = tf.saved_model.load(str(tmp_path / "exported"))
    loaded.step()
    assert_close(support.to_numpy(dict(loaded.params)), reference(NADAM, GRADS[:2]))
    path = tf.train.Checkpoint(module=module).write(str(tmp_path / "saved"))
    assert any(
        "OPTIMIZER_SLOT" in n and "tally_step" in n for n, _ in tf.train.list_variables(path)
    )


def test_a_loss_scaling_wrapper_passes_settings_on():
    wrapper = keras.mixed_precision.LossScaleOptimizer(inner := create("adam"))
    wrapper.beta_1 = 0.25
    assert inner.hyperparams["betas"][0] == wrapper.beta_1 == 0.25


def test_a_rate_callable_is_asked_before_each_step():
    rate, w = tf.Variable(0.5), tf.Variable([0.0])
    spec = {"dialect": "keras2", "name": "SGD", "learning_rate": lambda: rate}
    optimizer = optiframe.to_keras(spec, legacy=True)

    @tf.function
    def step():
        optimizer.apply_gradients([(tf.ones(1), w)])

    step()
    rate.assign(0.25)
    step()
    assert w.numpy() == -0.75
