"""Padded sequences, against sums over the real steps."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

from optiframe import Approximator, Ensemble
from support.networks import derivative, forward, mlp, some_weights

MAKE, SGD = mlp("torch"), {"name": "sgd", "lr": 0.1}
X, Y = some_weights(8, 4, 3, seed=2), some_weights(8, 4, 2, seed=3)
MASK = np.arange(4) < np.array([4, 1, 0, 3, 2, 4, 0, 2])[:, None]
PADDED = np.where(MASK[..., None], Y, np.nan)
START = some_weights(32)


def close(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=1e-10, equal_nan=False)


def started(optimizer=SGD, **options):
    model = Approximator(MAKE, optimizer=optimizer, seed=0, **options)
    model.set_weights(START)
    return model


def mse(flat, mask=MASK):
    return ((forward(flat, X[mask]) - Y[mask]) ** 2).mean()


@pytest.mark.parametrize("padding", [np.nan, np.inf, 1e300])
def test_a_step_follows_the_mean_over_the_real_steps(padding):
    model, targets = started(), np.where(MASK[..., None], Y, padding)
    given = targets.copy()
    close(model.fit(X, targets, mask=MASK.astype(float)).loss, mse(START))
    close(model.get_weights(), START - 0.1 * derivative(mse, START))
    assert_array_equal(targets, given)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_reported_losses_weigh_each_real_step_by_its_row(batch_size):
    model, weights = started(SGD | {"lr": 0}, batch_size=batch_size), np.arange(1.0, 9)
    history = model.fit(X, PADDED, mask=MASK, weights=weights, validation_split=0.5)
    errors, counts = ((forward(START, X) - Y) ** 2).mean(-1), MASK * weights[:, None]
    close(history.loss, np.average(errors[:4], weights=counts[:4]))
    close(history.validation_loss, np.average(errors[4:], weights=counts[4:]))


def test_a_batch_without_a_real_step_makes_no_update():
    single, ensemble = started(batch_size=1), Ensemble(MAKE, 2, batch_size=1, seed=0)
    for model in (single, ensemble):
        assert np.isfinite(model.fit(X, PADDED, mask=MASK).loss).all()
        assert np.all(model.optimizer.metrics["step"] == 6)


def test_labels_in_masked_steps_need_not_be_classes():
    labels, logits = (Y[..., 0] > 0).astype(int), forward(START, X[MASK])
    expected = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), labels[MASK]]
    history = started(loss="cross_entropy").fit(X, np.where(MASK, labels, -100), mask=MASK)
    close(history.loss, expected.mean())


def test_a_loss_that_is_not_finite_in_masked_steps():
    def expected(flat):
        return ((forward(flat, X[MASK]) - np.log(Y[MASK] ** 2)) ** 2).mean()

    model = started(loss=lambda output, target: (output - target.log()) ** 2)
    close(model.fit(X, PADDED**2, mask=MASK).loss, expected(START))
    close(model.get_weights(), START - 0.1 * derivative(expected, START))


def test_torchs_own_loss_and_a_solver():
    spec = {"name": "lbfgs", "max_iter": 3}
    masked, flat = started(spec, loss=nn.functional.mse_loss), started(spec)
    masked.fit(X, PADDED, mask=MASK)
    flat.fit(X[MASK], Y[MASK])
    close(masked.get_weights(), flat.get_weights())


def test_a_recurrent_network_sees_the_masked_steps_of_its_burn_in():
    class Memory(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0]

    model = Approximator(lambda: Memory(3, 2, batch_first=True).double())
    outputs = model.network(torch.tensor(X)).detach().numpy()
    history = model.fit(X, Y, mask=np.tile([False, False, True, True], (8, 1)))
    close(history.loss, ((outputs - Y)[:, 2:] ** 2).mean())


@pytest.mark.parametrize(("own_targets", "own_masks"), [(True, False), (False, True), (True, True)])
def test_members_with_their_own_targets_or_masks(own_targets, own_masks):
    masks = np.stack([MASK, ~MASK if own_masks else MASK])
    targets = np.where(masks[..., None], Y, np.nan) if own_targets else Y
    model = Ensemble(MAKE, 2, optimizer=SGD)
    model.set_weights([START, START])
    history = model.fit(X, targets, mask=masks if own_masks else MASK, validation_split=0.25)
    held_out = np.arange(8)[:, None] >= 6
    for member, mask in enumerate(masks):
        end = START - 0.1 * derivative(lambda w, mask=mask: mse(w, mask & ~held_out), START)
        close(model.get_weights(idx=member), end)
        close(history.validation_loss[0, member], mse(end, mask & held_out))


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((X, Y), {"mask": MASK.sum(1)}, "mask holds 4"),
        ((X, Y), {"mask": MASK[:, 0]}, r"shape \(8,\), expected \(rows, steps\)"),
        ((X, Y), {"mask": MASK[..., None]}, r"expected \(rows, steps\)"),
        ((X, Y), {"mask": MASK[:5]}, "mask has 5"),
        ((X, Y), {"mask": MASK[:, :3]}, r"3 steps, but target 0 has samples shaped \(4, 2\)"),
        ((X, Y), {"mask": MASK & False}, "no step of the training samples"),
        ((X[:7], Y[:7]), {"mask": MASK[:7], "validation_split": 0.2}, "no step of the validation"),
        ((X, Y), {"mask": [MASK, MASK & False]}, "member 1 no step"),
        ((X, Y), {"mask": MASK, "weights": ~MASK[:, 0]}, "that have real steps are all 0"),
        ((X, Y), {"weights": MASK}, "pass mask"),
        ((X, PADDED), {"mask": MASK | True}, r"target 0 holds nan at \[1, 1, 0\]"),
        ((X + PADDED[..., :1], Y), {"mask": MASK}, "pad its inputs with 0"),
    ],
)
def test_bad_data_change_nothing(arrays, options, message):
    model = Ensemble(MAKE, 2, reinitialize=True)
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        model.fit(*arrays, **options)
    assert_array_equal(model.get_weights(), before)


def test_a_masks_axes_tell_sequences_from_members_before_any_shape_is_known():
    model = Ensemble(MAKE, 2)
    with pytest.raises(ValueError, match="pass own_inputs=True"):
        model.fit([X, X], [Y, Y], mask=[MASK, MASK])
    expected = [mse(w, MASK & (np.arange(8) < 2)[:, None]) for w in model.get_weights()]
    close(model.fit(X[:2], Y[:2], mask=MASK[:2]).loss[0], expected)


def test_a_loss_or_an_output_without_steps_is_refused():
    model = started(loss=lambda output, target: (output - target).mean((1, 2)))
    model.fit(X, Y, weights=np.ones(8))
    with pytest.raises(ValueError, match="a value for each step"):
        model.fit(X, Y, mask=MASK)
    model = Approximator(lambda: nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), loss=torch.sub)
    with pytest.raises(ValueError, match=r"output 0 has the shape \(2, 2\)"):
        model.fit(X, Y, mask=MASK)
