"""Real MushroomRL agents with `MushroomApproximator`, against the same agents with their own."""

import numpy as np
import pytest
import torch
from mushroom_rl.algorithms.actor_critic import SAC, deep_actor_critic
from mushroom_rl.algorithms.value import DQN
from mushroom_rl.approximators import Regressor
from mushroom_rl.approximators.parametric import TorchApproximator
from mushroom_rl.core import Agent, Core
from mushroom_rl.environments import CartPole, InvertedPendulum
from mushroom_rl.policy import EpsGreedy
from mushroom_rl.utils.parameters import Parameter
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

from optiframe.approximators import MushroomApproximator

ADAM = {"class": torch.optim.Adam, "params": {"lr": 0.01}}
X, Y = np.random.default_rng(0).normal(size=(2, 21, 2))


class Network(nn.Module):
    def __init__(self, input_shape, output_shape, width=8, **_):
        super().__init__()
        hidden = [nn.Linear(input_shape[-1], width), nn.Tanh()]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, output_shape[0])).double()

    def forward(self, state, action=None):
        q = self.layers(state.double())
        return q if action is None else torch.squeeze(q.gather(1, action.long()))

    def weights_init(self):
        nn.init.constant_(self.layers[2].bias, 7.0)


class Critic(Network):
    def forward(self, state, action):
        return torch.squeeze(self.layers(torch.cat([state, action], 1).double()))


def params(n_in, n_out, network=Network, **more):
    shapes = {"input_shape": (n_in,), "output_shape": (n_out,)}
    return {"network": network, "optimizer": ADAM, "loss": nn.functional.mse_loss} | shapes | more


def dqn(approximator, **more):
    mdp = CartPole()
    agent = DQN(
        mdp.info,
        EpsGreedy(Parameter(0.3)),
        approximator,
        approximator_params=params(2, 3, n_actions=3, **more),
        batch_size=16,
        initial_replay_size=20,
        max_replay_size=200,
        target_update_frequency=10,
    )
    weights = np.random.default_rng(1).normal(size=agent.approximator.weights_size)
    agent.approximator.set_weights(weights)
    agent.target_approximator.set_weights(weights)
    return agent


def learn(agent, mdp, n_steps):
    np.random.seed(0)
    Core(agent, mdp).learn(n_steps=n_steps, n_steps_per_fit=1, quiet=True)


def test_dqn_learns_the_same_weights():
    ours, theirs = dqn(MushroomApproximator), dqn(TorchApproximator)
    start = ours.approximator.get_weights()
    for agent in (ours, theirs):
        learn(agent, CartPole(), 80)
    assert np.abs(ours.approximator.get_weights() - start).max() > 0.1
    assert_allclose(ours.approximator.get_weights(), theirs.approximator.get_weights(), atol=1e-8)
    assert ours.approximator.model.loss_fit == pytest.approx(theirs.approximator.model.loss_fit)


def test_a_saved_agent_with_a_spec_continues_exactly(tmp_path):
    spec = {"name": "radam", "lr": 0.01, "clip_norm": 1.0, "lookahead": True}
    agent = dqn(MushroomApproximator, optimizer=spec)
    learn(agent, CartPole(), 40)
    agent.save(tmp_path / "agent.msh", full_save=True)
    loaded = Agent.load(tmp_path / "agent.msh")
    for each in (agent, loaded):
        learn(each, CartPole(), 20)
    assert_array_equal(loaded.approximator.get_weights(), agent.approximator.get_weights())
    assert loaded.approximator.model.model.optimizer.metrics["step"] == 40


def test_sac_differentiates_through_it(monkeypatch):
    def trained(approximator):
        # SAC takes no class: it uses the name in its own module.
        monkeypatch.setattr(deep_actor_critic.sac, "TorchApproximator", approximator)
        mdp, actor = InvertedPendulum(), params(2, 1, optimizer=None, loss=None)
        options = {"initial_replay_size": 10, "max_replay_size": 100, "warmup_transitions": 10}
        options |= {"batch_size": 8, "tau": 0.1, "lr_alpha": 0.01}
        agent = SAC(mdp.info, actor, actor, ADAM, params(3, 1, Critic), **options)
        generator = np.random.default_rng(1)
        critics = [*agent._critic_approximator.model, *agent._target_critic_approximator.model]
        for part in (agent.policy, *critics):
            part.set_weights(generator.normal(size=len(part.get_weights())) / 3)
        assert isinstance(critics[0], approximator)
        torch.manual_seed(0)
        learn(agent, mdp, 30)
        return agent.policy.get_weights()

    assert_allclose(trained(MushroomApproximator), trained(TorchApproximator), atol=1e-8)


def pair(**more):
    ours, theirs = (
        Regressor(cls, **params(2, 2, **more)) for cls in (MushroomApproximator, TorchApproximator)
    )
    theirs.set_weights(ours.get_weights())
    return ours, theirs


@pytest.mark.parametrize("split", [0.6, 0.99, 1.0])
def test_validation_split_is_the_training_share(split):
    ours, theirs = pair(width=3)
    for model in (ours, theirs):
        model.fit(X, Y, epsilon=0.005, patience=2, validation_split=split)
    assert ours.weights_size == 17 and ours.model.model.history.n_epochs > 3
    assert_allclose(ours.get_weights(), theirs.get_weights(), atol=1e-8)


def test_predictions_and_diff():
    ours, theirs = pair()
    for x in (X, X[:1], X[0]):
        assert ours.predict(x).shape == theirs.predict(x).shape
        assert_allclose(ours.predict(x), theirs.predict(x))
    assert ours.predict(X, output_tensor=True).requires_grad
    assert isinstance(ours.predict(torch.tensor(X)), np.ndarray)
    assert_allclose(ours.diff(X[0]), theirs.diff(X[0]))
    assert_allclose(ours.diff(X)[1], theirs.diff(X[1]))


def test_minibatches_and_reinitialize():
    model = MushroomApproximator(**params(2, 2, batch_size=10, reinitialize=True))
    assert model.loss_fit is None
    for _ in range(2):
        model.fit(X, Y, weights=np.arange(21.0))
        assert model.model.optimizer.metrics["step"] == 3
        assert_allclose(model.get_weights()[-2:], 7, atol=0.04)
    with pytest.raises(ValueError, match="needs the parameters optimizer and loss"):
        MushroomApproximator(**params(2, 2, optimizer=None)).fit(X, Y)
