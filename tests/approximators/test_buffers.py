"""The averages of batch norm's statistics in our own loops, and on Keras and NNX models."""

import copy

import numpy as np
import pytest

import optiframe
from optiframe import Approximator, Ensemble, SpecError
from support import transformer as dt
from support.networks import data, mlp

X, Y = data(8)
SAME = {"input_shape": (3,), "seed": 0}
# NNX keeps its statistics in float32.
pytestmark = pytest.mark.filterwarnings("ignore:scatter inputs")


def spec(chain=(), **average):
    return {"name": "sgd", "lr": 0.1, "moving_average": average, **dict(chain)}


def normed(kind="torch", make=Approximator, chain=(), options=(), **average):
    optimizer = spec(chain, **average)
    return make(mlp(kind, batch_norm=True), optimizer=optimizer, **SAME | dict(options))


def ensemble(kind="torch", chain=(), **average):
    return normed(kind, Ensemble, chain, {"n_models": 2, "prediction": "all"}, **average)


def statistics(model, averaged=False):
    """The means and variances, side by side."""
    runner = model.runner
    every = runner.with_buffers(runner.buffers, runner.buffer_averages() if averaged else {})
    return np.concatenate([x for x in map(runner.read, every) if x.dtype.kind == "f"], -1)


def test_a_hard_target_is_frozen_between_its_updates(kind):
    model = normed(kind, decay=0, every=3)
    kept = model.predict(X)
    for call in range(4):
        model.fit(X, Y)
        kept = model.predict(X) if call == 2 else kept
        np.testing.assert_allclose(model.predict(X, averaged=True), kept, rtol=0, atol=1e-14)
    before = model.predict(X)
    with model.optimizer.averaged():
        np.testing.assert_allclose(model.predict(X), kept, rtol=0, atol=1e-14)
    np.testing.assert_array_equal(model.predict(X), before)


@pytest.mark.parametrize("kind", ["torch", "keras", "linen"])
def test_each_member_has_its_own_decay_count_and_overwriting(kind, float64):
    model = ensemble(kind, decay=0.5, start_step=1, overwrite_every=3)
    model.hyperparams["moving_average.decay"] = decays = [0.5, 0.75]
    expected = statistics(model)
    for call in range(2):
        model.fit(X, Y, idx=0 if call and kind == "torch" else None)
        share = 1 - np.array(decays if call else [0, 0])[:, None]
        share[1] *= not (call and kind == "torch")
        expected += share * (statistics(model) - expected)
        np.testing.assert_allclose(statistics(model, True), expected, rtol=0, atol=1e-14)
    assert np.abs(statistics(model)[0] - expected[0]).max() > 1e-3
    model.fit(X, Y)
    np.testing.assert_array_equal(statistics(model)[0], statistics(model, True)[0])
    model.optimizer.copy_member(0, 1)
    np.testing.assert_array_equal(*model.predict(X, averaged=True))


def test_it_can_be_turned_off_and_costs_nothing_without_buffers():
    model = normed(decay=0, every=9, buffers=False)
    before = model.predict(X)
    model.fit(X, Y)
    assert np.abs(model.predict(X, averaged=True) - before).max() > 1e-2
    plain = Approximator(mlp("torch"), optimizer=spec(buffers=True))
    assert plain.optimizer.driver.storage.buffers is None


def test_a_solver_moves_the_averages_with_each_of_its_updates():
    model = normed(chain={"multi_step": 2}, decay=0.5)
    first = statistics(model)
    model.fit(X, Y)
    expected = 0.25 * first + 0.75 * statistics(model)
    np.testing.assert_allclose(statistics(model, True), expected, rtol=0, atol=1e-15)


@pytest.mark.parametrize("restore_best", [False, True])
def test_a_fit_ends_on_the_averaged_statistics(restore_best):
    chain = {"maximize": restore_best}  # The first epoch is then the best.
    model, plain = (
        ensemble(chain=chain, decay=0.5, overwrite_on_finalize=True),
        ensemble(chain=chain, decay=0.5),
    )
    model.fit(X, Y, n_epochs=3, idx=1, restore_best=restore_best)
    plain.fit(X, Y, n_epochs=1 if restore_best else 3, idx=1)
    for averaged in (False, True):
        np.testing.assert_array_equal(statistics(model, averaged), statistics(plain, True))


def test_the_averages_are_saved_and_restart_with_the_weights(tmp_path, float64):
    model, old = ensemble(decay=0.5), ensemble(decay=0.5, buffers=False)
    for each, name in ((model, "new"), (old, "old")):
        each.fit(X, Y, n_epochs=2)
        each.save(tmp_path / name)
    expected = statistics(model, True)
    assert np.abs(expected - statistics(model)).max() > 1e-2
    loaded = ensemble(decay=0.5)
    loaded.load(tmp_path / "new")
    np.testing.assert_array_equal(statistics(loaded, True), expected)
    with pytest.warns(optiframe.OptiframeWarning, match="another spec"):
        loaded.load(tmp_path / "old")
    np.testing.assert_array_equal(statistics(loaded, True), statistics(old))
    np.testing.assert_array_equal(statistics(copy.deepcopy(model), True), expected)
    model.reinitialize(idx=0)
    np.testing.assert_array_equal(statistics(model, True), [statistics(model)[0], expected[1]])


def test_the_decision_transformers_target_is_frozen_and_saved(framework, tmp_path):
    recorded, network = dt.data(), dt.NETWORKS[framework]
    model = dt.built(recorded, framework, spec(decay=0, every=2), network=network)
    batch = recorded.sample(6, 4, seed=0)
    dt.fit(model, recorded, 2)
    kept = model.predict(batch)
    dt.fit(model, recorded, 1)
    model.save(tmp_path / "model")
    for each in (model, optiframe.DecisionTransformer.load(tmp_path / "model", network=network)):
        with each.optimizer.averaged():
            np.testing.assert_array_equal(each.predict(batch), kept)
        assert np.abs(each.predict(batch) - kept).max() > 1e-3


@pytest.mark.parametrize("kind", ["keras", "nnx"])
def test_the_common_optimizer_follows_a_models_buffers(kind, float64):
    def call(model, training):
        if kind == "keras":
            return model(X, training=training)
        (model.train if training else model.eval)()
        return model(X)

    def outputs(optimizer):
        with optimizer.averaged() as model:
            return np.array(call(model, False))

    model = mlp(kind, batch_norm=True)(*[0] * (kind == "nnx"))
    optimizer = optiframe.Optimizer(spec(decay=0, every=2, buffers=True), model)
    kept, grads = outputs(optimizer), [np.ones(x.shape) for x in optimizer.driver.plan.infos]
    assert len(optimizer.average) == len(grads) + 2
    for step in range(3):
        call(model, True)
        optimizer.step(grads)
        kept = np.array(call(model, False)) if step == 1 else kept
        np.testing.assert_allclose(outputs(optimizer), kept, rtol=0, atol=1e-14)
    np.testing.assert_array_equal(outputs(copy.deepcopy(optimizer)), outputs(optimizer))
    twin = optiframe.Optimizer(optimizer.spec, mlp("torch", batch_norm=True)())
    twin.load_state_dict(saved := optimizer.state_dict(params=True))
    found = [twin.average[f"1.running_{name}"] for name in ("mean", "var")]
    np.testing.assert_array_equal(found, [*saved["buffer_averages"].values()])
    with pytest.raises(SpecError, match="shows a"):
        optimizer.native.apply(grads) if kind == "keras" else optimizer.native.init({"w": X})


def test_the_key_is_never_dropped_in_silence():
    asked = spec(buffers=True)
    for make in (
        optiframe.to_keras,
        optiframe.to_optax,
        lambda x: optiframe.Optimizer(x, {"w": X}),
    ):
        with pytest.raises(SpecError, match=r"moving_average\.buffers: "):
            make(asked)
    assert optiframe.check_parity(asked, backends=["torch"], steps=2)
    assert "moving_average.buffers" in str(optiframe.compare(asked, spec(), horizon=2))
    average = {"init": "first", "overwrite_on_finalize": True}
    optiframe.to_stock(spec(**average, buffers=False), "keras")
    with pytest.raises(SpecError, match=r"moving_average\.buffers"):
        optiframe.to_stock(spec(**average, buffers=True), "keras")
