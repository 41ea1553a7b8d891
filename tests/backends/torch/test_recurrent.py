"""Recurrent layers, whose kernels in cuDNN cannot do all that torch's own can."""

import numpy as np
import pytest
import torch
from torch import nn

import optiframe
from support import DEVICE

X = np.random.default_rng(0).normal(size=(6, 5, 3))
Y = X.sum(1)[:, :2]

pytestmark = [
    pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU]),
    pytest.mark.filterwarnings("ignore:.*in a loop", "ignore:the members start from the same"),
]


class AsInCudnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_training):
        ctx.is_training = is_training
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        assert ctx.is_training, "cudnn RNN backward can only be called in training mode"
        assert not torch.is_grad_enabled(), "cudnn RNNs have no double backward"
        return gradient, None


class Network(nn.Module):
    """With `is_limited`, it has cuDNN's limits on the CPU too."""

    def __init__(self, kind, is_limited):
        super().__init__()
        self.rnn, self.head = kind(3, 4, batch_first=True), nn.Linear(4, 2)
        self.is_limited, self.with_cudnn = is_limited, []

    def forward(self, x):
        self.with_cudnn.append(torch.backends.cudnn.enabled)
        states = self.rnn(x)[0]
        if self.is_limited and self.with_cudnn[-1]:
            states = AsInCudnn.apply(states, self.training)
        return self.head(states[:, -1])


def assert_as_on_the_cpu(kind, run):
    def maker(device, is_limited):
        def make():
            torch.manual_seed(0)
            return Network(kind, is_limited).to(device, torch.float64)

        return make

    found, expected = run(maker(DEVICE, DEVICE == "cpu"), DEVICE), run(maker("cpu", False), "cpu")
    assert np.abs(expected).max() > 0 and torch.backends.cudnn.enabled
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9)


def test_the_natural_gradient(kind):
    def run(make, device):
        network, x = make(), torch.tensor(X, device=device)
        old = network(x).detach()
        optimizer = optiframe.Optimizer({"name": "natural_gradient", "cg_iterations": 3}, network)
        optimizer.minimize(
            lambda net, x: net(x).square().mean(),
            x,
            divergence=lambda net, x: (net(x) - old).square().mean(),
        )
        return (network(x) - old).numpy(force=True)

    assert_as_on_the_cpu(kind, run)


def test_the_jacobian(kind):
    assert_as_on_the_cpu(kind, lambda make, _: optiframe.Approximator(make).diff(X[:2]))


def test_gradients_through_a_prediction(kind):
    def run(make, device):
        x = torch.tensor(X, device=device, requires_grad=True)
        optiframe.Approximator(make).predict(x).sum().backward()
        return x.grad.numpy(force=True)

    assert_as_on_the_cpu(kind, run)


@pytest.mark.parametrize("members", [None, 2])
def test_fits_with_averaged_predictions_between(kind, members):
    def run(make, _):
        options = {"optimizer": {"name": "adam", "moving_average": {"decay": 0.5}}, "seed": 0}
        if members:
            model = optiframe.Ensemble(make, n_models=members, **options)
        else:
            model = optiframe.Approximator(make, **options)
        for _ in range(2):
            model.fit(X, Y, n_epochs=2)
            found = model.predict(X, averaged=True)
        return found

    assert_as_on_the_cpu(kind, run)


def test_a_fit_and_a_plain_prediction_keep_cudnn(kind):
    model = optiframe.Approximator(lambda: Network(kind, False).to(DEVICE))
    model.fit(X, Y, n_epochs=1)
    model.network.with_cudnn.clear()
    model.fit(X, Y, n_epochs=1), model.predict(X)
    assert set(model.network.with_cudnn) == {True}
