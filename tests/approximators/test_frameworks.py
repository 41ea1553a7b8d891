"""What each backend's adapter must get right, against NumPy."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optiframe
import support
from optiframe import Approximator, Ensemble, NonFiniteError, OptiframeWarning
from support.networks import KINDS, data, derivative, forward, mlp, some_weights

CHAIN = {
    "name": "lamb",
    "lr": {"schedule": "cosine", "peak": 0.05, "warmup_steps": 2, "steps": 30},
    "clip_norm": 1.0,
    "weight_decay": {"value": 0.1, "exclude": ["bias"]},
    "lookahead": {"period": 3},
    "moving_average": {"decay": 0.8},
}
SGD = {"name": "sgd", "lr": 0.1}
# linen and NNX differ in how they are taken apart, and not in how they are run.
once_per_framework = pytest.mark.parametrize(
    "kind", [kind for kind in KINDS if kind != "nnx"], indirect=True
)
X, Y = data(16)
START = some_weights(32)


def close(actual, expected, tolerance=1e-10):
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, rtol=0, atol=tolerance)


def test_predictions_and_jacobians(kind):
    model = Approximator(mlp(kind), input_shape=(3,))
    model.set_weights(START)
    assert model.weights_size == 32
    assert [np.prod(p.shape) for p in model.parameters()] == [15, 5, 10, 2]
    assert_array_equal(model.get_weights(), START)
    assert type(model.predict(X)) is np.ndarray
    for x in (X, X[:1], X[0]):
        close(model.predict(x), forward(START, x))
    for x in (X[:3], X[0]):
        close(model.diff(x), derivative(lambda w, x=x: forward(w, x), START))


@once_per_framework
def test_native_tensors_stay_differentiable(kind):
    model = Ensemble(mlp(kind), 2, input_shape=(3,), prediction="sum")
    start = some_weights(2, 32)
    model.set_weights(start)
    if kind == "torch":
        x = support.native("torch", X[0])
        model.predict(x).sum().backward()
        slope, bias_slope = x.grad, model.parameters()[-1].grad
    elif kind == "keras":
        import tensorflow as tf

        x = tf.constant(X[0])
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = tf.reduce_sum(model.predict(x))
        slope, bias_slope = tape.gradient(total, [x, model.parameters()[-1]])
    else:
        import jax

        slope, bias_slope = jax.grad(lambda x: model.predict(x).sum())(X[0]), None
    close(
        support.to_numpy(slope), derivative(lambda x: sum(forward(w, x).sum() for w in start), X[0])
    )
    if bias_slope is not None:
        close(support.to_numpy(bias_slope), np.ones((2, 2)))


def test_a_fit_equals_the_numpy_reference(kind):
    """So the frameworks also equal each other: the same seed gives them the same batches."""
    weights = np.linspace(0.1, 2, 16)
    model = Approximator(mlp(kind), optimizer=CHAIN, batch_size=8, input_shape=(3,), seed=5)
    model.set_weights(START)
    history = model.fit(X, Y, weights=weights, n_epochs=4)

    parts = np.split(START, [15, 20, 30])
    reference = optiframe.Optimizer(
        CHAIN, [parts[0].reshape(5, 3), parts[1], parts[2].reshape(2, 5), parts[3]]
    )
    losses = []
    for rows in batches_of_seed(5, n_epochs=4):

        def loss(flat, rows=rows):
            errors = ((forward(flat, X[rows]) - Y[rows]) ** 2).mean(1)
            return errors @ weights[rows] / weights[rows].sum()

        flat = joined(reference.params)
        losses.append(loss(flat) * weights[rows].sum() / weights.sum())
        grads = np.split(derivative(loss, flat), [15, 20, 30])
        reference.step([g.reshape(p.shape) for g, p in zip(grads, reference.params, strict=True)])
    close(model.get_weights(), joined(reference.params), 1e-8)
    close(history.loss, np.reshape(losses, (4, 2)).sum(1), 1e-8)
    close(model.get_weights(averaged=True), joined(reference.average), 1e-8)
    close(model.predict(X, averaged=True), forward(joined(reference.average), X), 1e-8)


def joined(arrays):
    return np.concatenate([x.ravel() for x in arrays])


def batches_of_seed(seed, n_epochs):
    """The rows of each batch, as a spy's loss sees them."""
    seen = []

    def loss(output, rows):
        seen.append(rows.numpy().copy())
        return output

    spy = Approximator(mlp("torch"), loss=loss, batch_size=8, seed=seed)
    spy.fit(X, np.arange(16), n_epochs=n_epochs)
    return seen[-2 * n_epochs :]


@pytest.mark.filterwarnings("ignore:skipped an update", "ignore:overflow")
@once_per_framework
def test_an_ensemble_equals_members_trained_apart(kind):
    """Member 1's gradients are huge and clipped; member 2's overflow and are skipped."""
    seeds, make = [11, 12, 13], mlp(kind)
    options = {"optimizer": CHAIN, "batch_size": 6, "input_shape": (3,)}
    ensemble = Ensemble(make, 3, seed=seeds, **options)
    start = ensemble.get_weights()
    start[1:, -12:-2] *= [[1e8], [1e200]]
    ensemble.set_weights(start)
    with pytest.warns(OptiframeWarning, match="skipped an update"):
        history = ensemble.fit(X, Y, n_epochs=4, validation_split=0.25)
    metrics = ensemble.optimizer.metrics
    assert ensemble.vectorised
    assert metrics["step"].tolist() == [8, 8, 0]
    assert metrics["skipped"].tolist() == [0, 0, 8]
    assert metrics["grad_norm"][1] > 1e10
    assert_array_equal(ensemble.get_weights(idx=2), start[2])
    for member in (0, 1):
        apart = Approximator(make, seed=seeds[member], **options)
        close(apart.get_weights()[:15], start[member, :15], 0)
        apart.set_weights(start[member])
        own = apart.fit(X, Y, n_epochs=4, validation_split=0.25)
        for averaged in (False, True):
            ours = ensemble.get_weights(averaged=averaged)[member]
            assert_allclose(ours, apart.get_weights(averaged=averaged), rtol=1e-8, atol=1e-8)
        assert_allclose(history.loss[:, member], own.loss, rtol=1e-8)
        assert_allclose(history.validation_loss[:, member], own.validation_loss, rtol=1e-8)


def test_batch_norm_learns_in_fit_only_and_idx_fits_one_member(kind):
    model = Ensemble(mlp(kind, (3, 2), batch_norm=True), 3, optimizer=SGD, input_shape=(3,))
    start = np.concatenate([some_weights(3, 8), np.ones((3, 2)), np.zeros((3, 2))], 1)
    model.set_weights(start)
    hidden = np.stack([forward(w, X, (3, 2)) for w in start])
    model.fit(X, Y, idx=1)
    assert (model.get_weights() != start).any(1).tolist() == [False, True, False]
    assert model.optimizer.metrics["step"].tolist() == [0, 1, 0]
    assert np.isnan(model.loss_fit).tolist() == [True, False, True]
    model.set_weights(start[1], idx=1)
    expected = hidden / np.sqrt(1 + 1e-5)
    variance = hidden[1].var(0, ddof=kind == "torch")
    expected[1] = (hidden[1] - hidden[1].mean(0) / 2) / np.sqrt((1 + variance) / 2 + 1e-5)
    for _ in range(2):
        close(model.predict(X), expected, 1e-6)  # NNX keeps its statistics in float32.
    close(model.predict(X, idx=1), expected[1], 1e-6)

    model.fit(X, Y)  # Now all at once: each member gathers its own statistics.
    model.set_weights(start)
    share = np.reshape([0.5, 0.75, 0.5], (3, 1, 1))
    variance = 1 - share + share * hidden.var(1, ddof=kind == "torch", keepdims=True)
    expected = (hidden - share * hidden.mean(1, keepdims=True)) / np.sqrt(variance + 1e-5)
    close(model.predict(X), expected, 1e-6)


@pytest.mark.filterwarnings("ignore:the learning rate is scheduled twice")
@pytest.mark.long
def test_dropout_masks_differ_by_member_and_step_and_a_fit_resumes_exactly(kind, tmp_path):
    make = mlp(kind, dropout=0.5, batch_norm=True)
    model = Ensemble(make, 2, optimizer=CHAIN, input_shape=(3,), seed=0)
    model.set_weights(np.tile(model.get_weights(idx=0), (2, 1)))
    model.set_learning_rate(0.0)
    assert len(np.unique(model.fit(X, Y, n_epochs=2).loss)) == 4
    assert_array_equal(model.predict(X), model.predict(X))

    model.set_learning_rate(0.02)
    model.fit(X, Y, n_epochs=2)
    model.save(tmp_path / "model.safetensors")
    resumed = Ensemble(make, 2, optimizer=CHAIN, seed=1)
    resumed.load(tmp_path / "model.safetensors")
    assert_array_equal(resumed.loss_fit, model.loss_fit)
    model.fit(X, Y, n_epochs=3)
    resumed.fit(X, Y)
    resumed.fit(X, Y, n_epochs=2)
    assert_array_equal(resumed.get_weights(), model.get_weights())
    assert_array_equal(resumed.predict(X, averaged=True), model.predict(X, averaged=True))


@pytest.mark.long
def test_reinitialize_equals_a_new_model_and_the_network_is_the_one_trained(kind):
    make = mlp(kind, batch_norm=True)
    model = Approximator(make, optimizer=CHAIN, input_shape=(3,), seed=0)
    first = model.get_weights()
    model.fit(X, Y, n_epochs=4)
    model.reinitialize()
    assert model.optimizer.metrics["step"] == 0
    assert not np.allclose(model.get_weights(), first)
    new = Approximator(make, optimizer=CHAIN, input_shape=(3,))
    new.set_weights(model.get_weights())
    for each in (model, new):
        each.fit(X, Y, n_epochs=4)
    close(model.predict(X, averaged=True), new.predict(X, averaged=True), 0)
    if kind != "linen":
        x = support.native("torch", X) if kind == "torch" else X
        close(support.to_numpy(model.network(x)), model.predict(X), 1e-6)
        with model.optimizer.averaged():
            close(support.to_numpy(model.network(x)), new.predict(X, averaged=True), 1e-6)


@once_per_framework
def test_raise_stops_at_the_first_bad_gradient(kind):
    model = Approximator(mlp(kind), optimizer=SGD | {"on_nonfinite": "raise"}, input_shape=(3,))
    model.set_weights(START)
    model.fit(X, Y)
    expected = START - 0.1 * derivative(lambda w: ((forward(w, X) - Y) ** 2).mean(), START)
    close(model.get_weights(), expected)
    with pytest.raises(NonFiniteError):
        model.fit(X, Y * 1e200, n_epochs=3)
    assert model.optimizer.metrics["skipped"] == 1
    close(model.get_weights(), expected)


def test_a_file_from_torch_continues_here(kind, tmp_path):
    origin = Approximator(mlp("torch"), optimizer=CHAIN, batch_size=8, seed=3)
    origin.fit(X, Y, n_epochs=2)
    origin.save(tmp_path / "model.safetensors")
    model = Approximator(mlp(kind), optimizer=CHAIN, batch_size=8)
    model.load(tmp_path / "model.safetensors")
    twin = copy.deepcopy(model)
    for each in (origin, model):
        each.fit(X, Y, n_epochs=2)
    close(model.get_weights(), origin.get_weights(), 1e-8)
    assert twin.optimizer.metrics["step"] == 4
    assert not np.allclose(twin.get_weights(), model.get_weights())


@once_per_framework
def test_all_named_losses_and_reductions(kind):
    """Evaluated as a step at rate 0, against formulas."""
    out, labels = forward(START, X), np.arange(16) % 2
    log_p = out - np.log(np.exp(out).sum(1, keepdims=True))
    error, p = np.abs(out - Y), 1 / (1 + np.exp(-out))
    cases = {
        "mae": (Y, error.mean()),
        "huber": (Y, np.where(error < 1, error**2 / 2, error - 0.5).mean()),
        "cross_entropy": (labels, -log_p[np.arange(16), labels].mean()),
        "binary_cross_entropy": (Y > 0, -np.log(np.where(Y > 0, p, 1 - p)).mean()),
    }
    for name, (target, expected) in cases.items():
        model = Approximator(mlp(kind), optimizer=SGD, loss=name, input_shape=(3,))
        model.set_weights(START)
        model.fit(X, target)
        close(model.loss_fit, expected)
        assert model.fit(X, target).loss[0] < expected

    ensemble, start = Ensemble(mlp(kind), 3, input_shape=(3,)), some_weights(3, 32)
    ensemble.set_weights(start)
    every = np.stack([forward(w, X[:1]) for w in start])
    close(ensemble.predict(X[:1]), every)
    close(ensemble.predict(X[0]), every[:, 0])
    for name in ("mean", "min", "max", "sum", "std"):
        close(ensemble.predict(X[:1], prediction=name), getattr(every, name)(0))
    jacobians = np.stack([derivative(lambda w: forward(w, X[:2]), w) for w in start])
    close(ensemble.diff(X[:2]), jacobians)
    close(ensemble.diff(X[:2], idx=-1), jacobians[2])
