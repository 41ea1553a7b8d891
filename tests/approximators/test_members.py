"""An ensemble as a population, against single models."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

from optiframe import Approximator, Ensemble
from support.networks import KINDS, data, forward, mlp, some_weights

SPEC = {"name": "adam", "lr": 0.1, "moving_average": {"decay": 0.5}}
X, Y = data(8)
on_each_kind = pytest.mark.parametrize(
    "kind",
    [pytest.param(x, marks=[pytest.mark.long] * (x != "torch")) for x in KINDS],
    indirect=True,
)


def close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, rtol=0, atol=1e-10)


def ensemble(kind, spec=SPEC, **network):
    return Ensemble(
        mlp(kind, **network), 3, optimizer=spec, input_shape=(3,), seed=[4, 5, 6], batch_size=4
    )


@on_each_kind
def test_members_with_their_own_settings_targets_and_weights(kind):
    model, rates = ensemble(kind), [0.1, 0.01, 0.03]
    targets, weights = some_weights(3, 8, 2), np.abs(some_weights(3, 8))
    model.set_learning_rate(rates)
    history = model.fit(X, targets, weights=weights, n_epochs=2, validation_split=0.5)
    for member in (0, 2):
        spec = SPEC | {"lr": rates[member]}
        alone = Approximator(mlp(kind), optimizer=spec, seed=4 + member, batch_size=4)
        own = alone.fit(
            X, targets[member], weights=weights[member], n_epochs=2, validation_split=0.5
        )
        close(model.get_weights(idx=member), alone.get_weights())
        close(history.validation_loss[:, member], own.validation_loss)


@on_each_kind
def test_a_list_of_members(kind):
    model, start = ensemble(kind), some_weights(3, 32)
    model.set_weights(start[[2, 0]], idx=[2, 0])
    model.set_weights(start[1], idx=1)
    close(model.get_weights(idx=[2, 1]), start[[2, 1]])
    each = np.stack([forward(start[member], X) for member in (2, 0)])
    close(model.predict(X, idx=np.array([2, 0])), each)
    close(model.predict(X, idx=[2, 0], prediction="min", averaged=True), each.min(0))
    whole = copy.deepcopy(model)
    whole.fit(X, Y)
    assert model.fit(X, Y, idx=[0, 2]).n_epochs.tolist() == [1, 0, 1]
    close(model.get_weights(), [whole.get_weights(idx=0), start[1], whole.get_weights(idx=2)])
    model.reinitialize(idx=[0, 1])
    assert model.optimizer.metrics["step"].tolist() == [0, 0, 2]
    close(model.get_weights(idx=2), whole.get_weights(idx=2))
    assert not np.allclose(*model.get_weights(idx=[0, 1]))


@on_each_kind
def test_a_member_is_copied_and_taken_out(kind):
    model = ensemble(kind, batch_norm=True)
    model.hyperparams.update(lr=[0.1, 0.2, 0.3], eps=[0.1, 0.1, 0.5])
    model.fit(X, Y)
    model.copy_member(2, 0)
    for averaged in (False, True):
        close(*model.predict(X, idx=[0, 2], averaged=averaged))
    alone = model.member(0)
    assert type(alone) is Approximator
    assert (alone.hyperparams["lr"], alone.hyperparams["eps"]) == (0.3, 0.5)
    alone.fit(X, Y)
    model.fit(X, Y)
    close(alone.predict(X, averaged=True), model.predict(X, idx=0, averaged=True))


@on_each_kind
def test_fit_counts_the_epochs(kind):
    lr = {"schedule": "exponential", "peak": 1, "rate": 0.5, "unit": "epochs"}
    model = ensemble(kind, {"name": "adam", "lr": lr})
    model.fit(X, Y, idx=[0, 1])
    model.fit(X, Y, n_epochs=2)
    assert model.optimizer.metrics["lr"] == pytest.approx([0.25, 0.25, 0.5])


def test_as_many_members_as_samples_share_their_targets_unless_told():
    x, targets = X[:3], some_weights(3, 3, 2)
    model, other = ensemble("torch"), ensemble("torch")
    with pytest.raises(ValueError, match="shape"):
        model.fit(x, targets)
    model.fit(x, targets, per_member=True)
    other.fit(x, targets[1])
    close(model.get_weights(idx=1), other.get_weights(idx=1))


@pytest.mark.parametrize(
    ("idx", "error", "message"),
    [([], ValueError, "idx"), ([0, 3], IndexError, "3 members"), ([0.5], ValueError, "idx")],
)
def test_a_bad_list_is_refused(idx, error, message):
    with pytest.raises(error, match=message):
        ensemble("torch").predict(X, idx=idx)
