"""The fit loop is the same on every framework, so torch, which compiles nothing, stands for all."""

import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import support
from optiframe import Approximator, CheckpointError, Ensemble, OptiframeWarning, SpecError
from optiframe.checkpoint import file
from support.networks import data, derivative, forward, mlp, some_weights
from support.problem import GRADIENT_RULES

X, Y = data(20)
SGD = {"name": "sgd", "lr": 0.1}
SMOOTHED = {"name": "adam", "lr": 0.01, "lookahead": {"period": 2}, "moving_average": True}
MAKE = mlp("torch")


def line():
    """y = w x, from w = 0."""
    layer = nn.Linear(1, 1, bias=False).double()
    nn.init.zeros_(layer.weight)
    return layer


def rows_seen(n_rows, fits=1, **options):
    """The rows of each batch of member 0 and of member 1."""
    seen = []

    def loss(output, rows):
        seen.append(rows.tolist())
        return output

    model = Ensemble(MAKE, 2, loss=loss, seed=0, **options)
    model.fit(X[:n_rows], np.arange(n_rows), idx=0)  # The first fit also rehearses.
    batches = []
    for member in (0, 1):
        seen.clear()
        for _ in range(fits):
            model.fit(X[:n_rows], np.arange(n_rows), idx=member)
        batches.append(list(seen))
    return batches


def test_each_member_shuffles_all_rows_anew_in_each_epoch():
    members = rows_seen(10, fits=2, batch_size=4)
    epochs = [np.concatenate(batches[i : i + 3]) for batches in members for i in (0, 3)]
    assert [len(batch) for batch in members[0]] == [4, 4, 2] * 2
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 4


def test_a_bootstrap_sample_is_a_members_own_and_lasts():
    (first, again), (other, _) = rows_seen(20, fits=2, bootstrap=True)
    assert first == again != other
    assert len(set(first)) < len(first) == 20


def test_a_last_batch_of_one_row_does_not_break_batch_norm():
    model = Approximator(mlp("torch", batch_norm=True), batch_size=4)
    model.fit(X[:9], Y[:9])
    assert model.optimizer.metrics["step"] == 2


def test_weights_count_like_repeated_rows():
    counts = np.arange(20) % 3
    weighted, repeated = (Approximator(MAKE, optimizer=SGD, seed=0) for _ in range(2))
    weighted.fit(X, Y, weights=counts[:, None], n_epochs=3)
    repeated.fit(X.repeat(counts, 0), Y.repeat(counts, 0), n_epochs=3)
    assert_allclose(weighted.get_weights(), repeated.get_weights(), atol=1e-14)
    assert weighted.loss_fit == pytest.approx(repeated.loss_fit, abs=1e-14)


def test_a_batch_without_weight_makes_no_step():
    model = Ensemble(MAKE, 3, batch_size=2, seed=0)
    history = model.fit(X, Y, weights=np.arange(20) == 7, n_epochs=2)
    assert model.optimizer.metrics["step"].tolist() == [2, 2, 2]
    assert np.isfinite(history.loss).all()


@pytest.mark.parametrize(
    ("options", "n_epochs", "last"),
    [
        ({}, 1, 1),
        ({"n_epochs": 9}, 9, 9),
        ({"patience": 1}, 4, 4),
        ({"patience": 3}, 6, 6),
        ({"patience": 3, "n_epochs": 5}, 5, 5),
        ({"epsilon": 0.01}, 3, 3),
        ({"patience": 3, "restore_best": True}, 6, 3),
        ({"n_epochs": 9, "restore_best": True}, 9, 3),
        ({"epsilon": 0.01, "patience": 2, "restore_best": True}, 4, 3),
    ],
)
def test_stopping(options, n_epochs, last):
    """Training moves w to 1 - 0.8^epoch. The held-out row wants 0.45, nearest after epoch 3."""
    model = Approximator(line, optimizer=SGD | {"moving_average": True})
    history = model.fit([[1.0]] * 4, [[1], [1], [1], [0.45]], validation_split=0.25, **options)
    w = 1 - 0.8 ** np.arange(n_epochs + 1)
    assert history is model.history and history.n_epochs == n_epochs
    assert_allclose(history.loss, (1 - w[:-1]) ** 2)
    assert_allclose(history.validation_loss, (0.45 - w[1:]) ** 2)
    assert model.loss_fit == history.loss[-1]
    assert_allclose(model.get_weights(), w[last])
    assert np.allclose(model.get_weights(averaged=True), w[last]) == (last < n_epochs)


def test_without_validation_the_training_loss_is_watched():
    history = Approximator(line, optimizer=SGD).fit([[1.0]], [[1.0]], epsilon=0.1)
    assert history.validation_loss is None
    assert_allclose(history.loss, 0.64 ** np.arange(5))  # The last gain is 0.094.


@pytest.mark.parametrize("restore_best", [False, True])
def test_members_stop_on_their_own(restore_best):
    options = {"optimizer": SMOOTHED, "batch_size": 5}
    fit = {"validation_split": 0.25, "patience": 2, "n_epochs": 30, "restore_best": restore_best}
    ensemble = Ensemble(MAKE, 4, seed=range(4), **options)
    history = ensemble.fit(X, Y, **fit)
    assert len(set(history.n_epochs)) > 1
    losses = ensemble.loss_fit
    ensemble.fit(X, Y)
    for member, count in enumerate(history.n_epochs):
        apart = Approximator(MAKE, seed=member, **options)
        assert_allclose(history.loss[:count, member], apart.fit(X, Y, **fit).loss)
        assert np.isnan(history.loss[count:, member]).all()
        assert losses[member] == pytest.approx(apart.loss_fit)
        apart.fit(X, Y)
        assert_allclose(ensemble.get_weights(idx=member), apart.get_weights(), atol=1e-12)


@pytest.mark.parametrize("name", sorted(GRADIENT_RULES))
def test_an_ensemble_takes_every_rule(name):
    options = {"optimizer": {"name": name, "lr": 0.01, "moving_average": True}, "batch_size": 8}
    if "moving_average" in GRADIENT_RULES[name].refuses:
        del options["optimizer"]["moving_average"]
    ensemble, apart = (
        Ensemble(MAKE, 2, seed=[0, 1], **options),
        Approximator(MAKE, seed=1, **options),
    )
    before = apart.predict(X)
    for model in (ensemble, apart):
        model.fit(X, Y, n_epochs=2)
    assert not np.array_equal(apart.predict(X), before)
    for averaged in (False, True):
        ours = ensemble.predict(X, idx=1, averaged=averaged)
        assert_allclose(ours, apart.predict(X, averaged=averaged), atol=1e-8)


def test_set_weights_restarts_lookahead_and_the_average_of_that_member_only():
    model = Ensemble(MAKE, 2, optimizer=SMOOTHED)
    model.fit(X, Y)
    averages, new = model.get_weights(averaged=True), some_weights(32) + 100
    model.set_weights(new, idx=1)
    assert_array_equal(model.get_weights(averaged=True), [averages[0], new])
    model.fit(X, Y)  # This step pulls halfway to the slow weights.
    assert_allclose(model.get_weights(idx=1), new, atol=0.1)


def test_reinitialize_as_an_option_and_for_one_member():
    model = Ensemble(MAKE, 2, optimizer=SMOOTHED, reinitialize=True, seed=0)
    model.set_learning_rate(0.0)
    first = model.get_weights()
    model.fit(X, Y, n_epochs=3, reinitialize=False)
    assert_array_equal(model.get_weights(), first)
    model.fit(X, Y, idx=0)
    assert (model.get_weights() != first).all(1).tolist() == [True, False]
    assert model.optimizer.metrics["step"].tolist() == [1, 3]
    assert model.loss_fit[0] == pytest.approx(((model.predict(X, idx=0) - Y) ** 2).mean())


def test_the_seed_decides_everything_and_global_generators_are_left_alone():
    def trained(seed):
        model = Ensemble(mlp("torch", dropout=0.5), 2, batch_size=8, seed=seed)
        model.fit(X, Y)
        return model.get_weights()

    before = torch.get_rng_state()
    first = trained(0)
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(1)
    assert_array_equal(trained(0), first)
    assert len(np.unique(np.concatenate([first, trained(1), trained(None)])[:, 0])) == 6


def test_progress_bars(capsys):
    Approximator(MAKE).fit(X, Y, n_epochs=2)
    Approximator(MAKE, quiet=False).fit(X, Y, quiet=True)
    assert capsys.readouterr() == ("", "")
    Approximator(MAKE, batch_size=5, quiet=False).fit(X, Y, n_epochs=2)
    shown = capsys.readouterr().err
    assert "8/8" in shown and "epoch=2, loss=" in shown


def test_torchs_own_losses_take_weights_and_modules():
    weights = np.arange(20.0)
    models = [Approximator(MAKE, loss=f, seed=0) for f in ("huber", nn.functional.huber_loss)]
    for model in models:
        model.fit(X, Y, weights=weights, n_epochs=2)
    assert_allclose(*(model.get_weights() for model in models), atol=1e-14)
    model = Approximator(MAKE, loss=nn.CrossEntropyLoss(), seed=0)
    named = Approximator(MAKE, loss="cross_entropy", seed=0)
    labels = np.arange(20) % 2
    assert_allclose(model.fit(X, labels).loss, named.fit(X, np.eye(2)[labels]).loss)


def spoiled(array, value):
    array = array.copy()
    array[3, 1] = value
    return array


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((X,), {}, "at least one input and then 1 target"),
        ((X, Y[:5]), {}, "input 0 has 20, target 0 has 5"),
        ((X[:0], Y[:0]), {}, "empty"),
        ((X, 1.0), {}, "target 0 is a scalar"),
        ((X, None), {}, "target 0 must be an array of real numbers"),
        (([[1.0], [1.0, 2.0]], Y[:2]), {}, "input 0 is not a rectangular array"),
        ((X[:, :2], Y), {}, r"network fails on samples shaped \(2,\)"),
        ((X, Y[:, :1]), {}, r"shape \(n, 1\), but the network's output has \(n, 2\)"),
        ((X[:2], Y[:2, 0]), {}, "never broadcast"),
        ((spoiled(X, np.nan), Y), {}, r"input 0 holds nan at \[3, 1\]"),
        ((X, spoiled(Y, np.inf)), {}, r"target 0 holds inf at \[3, 1\]"),
        ((X, Y), {"weights": np.ones(3)}, "weights has 3"),
        ((X, Y), {"weights": np.ones((20, 2))}, "one number per sample"),
        ((X, Y), {"weights": np.arange(20) - 1}, "negative, but row 0"),
        ((X, Y), {"weights": np.full(20, np.nan)}, "weights holds nan"),
        ((X, Y), {"weights": np.zeros(20)}, "training samples are all 0"),
        ((X, Y), {"weights": np.arange(20) < 5, "validation_split": 0.5}, "validation samples"),
        ((X, Y), {"validation_split": 1}, "validation_split: got 1"),
        ((X, Y), {"validation_split": 0.01}, "leaves none for validation"),
        ((X, Y), {"n_epochs": 0}, "n_epochs: got 0"),
        ((X, Y), {"patience": 1.5}, "patience: got 1.5"),
        ((X, Y), {"epsilon": -1}, "epsilon: got -1"),
        ((X, Y), {"idx": 2}, "there are 2 members"),
        ((X, Y), {"network_kwargs": {"scale": 2}}, "unexpected keyword argument 'scale'"),
    ],
)
def test_bad_data_change_nothing(arrays, options, message):
    model, twin = (Ensemble(MAKE, 2, batch_size=2, reinitialize=True, seed=0) for _ in range(2))
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        model.fit(*arrays, **options)
    assert_array_equal(model.get_weights(), twin.get_weights())
    assert_array_equal(model.fit(X, Y).loss, twin.fit(X, Y).loss)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Approximator(MAKE()), "function that returns a fresh network"),
        (lambda: Approximator(lambda: None), "returned a NoneType"),
        (lambda: Approximator(nn.Tanh), "no parameters to train"),
        (lambda: Approximator(MAKE, loss="mes"), "Did you mean 'mse'"),
        (lambda: Approximator(MAKE, batch_size=-1), "batch_size: got -1"),
        (lambda: Approximator(MAKE, input_shape=3), "input_shape: got 3"),
        (lambda: Approximator(MAKE, input_shape=(3,)).predict(Y), r"input_shape says \(3,\)"),
        (lambda: Approximator(MAKE).fit(X, Y, idx=0), "single network"),
        (lambda: Approximator(MAKE).predict(X, X[:2]), "numbers of samples differ"),
        (lambda: Approximator(MAKE).set_weights(np.ones(3)), r"expected \(32,\)"),
        (lambda: Approximator(MAKE).set_weights(np.full(32, np.nan)), "holds nan"),
        (lambda: Approximator(MAKE, n_fit_targets=2).fit(X, Y, Y), "n_fit_targets is 2"),
        (lambda: Approximator(lambda: nn.Linear(3, 2)).fit(X, Y * 1e99), "finite as float32"),
        (lambda: Approximator(MAKE, loss="cross_entropy").fit(X, [2] * 20), "from 0 to 1"),
        (lambda: Approximator(MAKE, loss="binary_cross_entropy").fit(X, Y), "probabilities"),
        (lambda: Approximator(line, loss=torch.sub).fit(X[:, :1], Y[:, 0]), "never broadcast"),
        (lambda: Approximator(MAKE, loss=nn.MSELoss()).fit(X, Y, weights=X[:, 0] ** 2), "each"),
        (lambda: Ensemble(MAKE, 0), "n_models: got 0"),
        (lambda: Ensemble(MAKE, 2, seed=[1]), "1 seeds for 2 members"),
        (lambda: Ensemble(MAKE, 2, prediction="avg"), "prediction: got 'avg'"),
        (lambda: Ensemble(MAKE, 2).predict(X, idx=0, prediction="std"), "not both"),
        (lambda: Ensemble(lambda seed: nn.Linear(1, 1 + seed % 99), 2, seed=0), "other shapes"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_averaged_needs_an_average_and_fit_the_training_weights():
    with pytest.raises(SpecError, match="add moving_average"):
        Approximator(MAKE).predict(X, averaged=True)
    model = Approximator(MAKE, optimizer=SMOOTHED)
    with model.optimizer.averaged(), pytest.raises(RuntimeError, match="fit cannot be used"):
        model.fit(X, Y)


def test_members_that_start_alike_get_a_warning():
    with pytest.warns(OptiframeWarning, match="start from the same weights"):
        Ensemble(line, 2)


def test_views_and_tensors_are_data_too():
    models = [Approximator(MAKE, seed=0) for _ in range(2)]
    models[0].fit(X[::-1], np.broadcast_to(Y[0], Y.shape))
    with torch.no_grad():
        models[1].fit(support.native("torch", X[::-1]), [Y[0].tolist()] * 20)
    assert_array_equal(models[0].get_weights(), models[1].get_weights())


def test_an_outside_optimizer_can_train_an_ensemble():
    model = Ensemble(MAKE, 2)
    start = model.get_weights()
    model.predict(torch.tensor(X)).view(-1).sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    moved = [w - 0.01 * derivative(lambda w: forward(w, X).sum(), w) for w in start]
    assert_allclose(model.predict(X), [forward(w, X) for w in moved])


def small():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_continues_alike_and_apart(duplicate):
    model = Approximator(small, optimizer=SMOOTHED, batch_size=8)
    model.fit(X, Y)
    twin = duplicate(model)
    for each in (model, twin):
        each.fit(X, Y)
    assert_array_equal(twin.predict(X, averaged=True), model.predict(X, averaged=True))
    assert model.optimizer.metrics["step"] == 6


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: Ensemble(MAKE, 2, optimizer=SMOOTHED), "a single network, but this is an ens"),
        (lambda: Approximator(mlp("torch", (3, 6, 2)), optimizer=SMOOTHED), "shape"),
        (lambda: Approximator(MAKE, optimizer=SGD), "rule adam"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(other, message, tmp_path):
    Approximator(MAKE, optimizer=SMOOTHED).save(tmp_path / "model")
    model = other()
    before = model.get_weights()
    with pytest.raises(CheckpointError, match=message):
        model.load(tmp_path / "model")
    assert_array_equal(model.get_weights(), before)


def test_the_first_format_still_loads_and_a_later_one_is_refused(tmp_path):
    path = support.ROOT / "tests/data/approximator-1.safetensors"
    model = Ensemble(small, 2, optimizer=SMOOTHED, batch_size=8)
    model.load(path)
    saved, _ = file.read(path, "approximator")
    assert model.optimizer.metrics["step"].tolist() == [3, 3]
    assert_array_equal(model.get_weights()[:, -2:], saved["params"]["3.bias"]["value"])
    assert_allclose(
        model.predict(X[0], prediction="mean"), [0.322191, 0.21471], atol=1e-5
    )  # When saved.
    file.write(tmp_path / "later", "approximator", saved | {"format": 2}, {})
    with pytest.raises(CheckpointError, match="upgrade optiframe"):
        model.load(tmp_path / "later")
