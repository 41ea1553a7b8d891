"""A TRPO update against sb3-contrib's, on one batch."""

import copy

import pytest
import torch
from sb3_contrib import TRPO
from stable_baselines3.common.distributions import kl_divergence

import optiframe


@pytest.mark.parametrize(
    ("environment", "limit", "damping", "share"),
    [("CartPole-v1", 0.01, 0.1, 1), ("Pendulum-v1", 20.0, 0.01, 0.8**4)],
)
def test_an_update_is_sb3_contribs(environment, limit, damping, share, monkeypatch):
    options = {"target_kl": limit, "cg_damping": damping, "cg_max_steps": 4, "n_critic_updates": 0}
    agent = TRPO(
        "MlpPolicy", environment, n_steps=128, seed=0, policy_kwargs={"net_arch": [8]}, **options
    )
    policy = copy.deepcopy(agent.policy)
    start = torch.nn.utils.parameters_to_vector(policy.parameters()).detach()
    # Its conjugate gradients start from a little noise, and ours from 0.
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    with pytest.warns(RuntimeWarning):  # Of the mean of no critic losses.
        agent.learn(128)

    batch = next(agent.rollout_buffer.get())
    advantages = (batch.advantages - batch.advantages.mean()) / batch.advantages.std()
    actions = batch.actions.flatten() if environment == "CartPole-v1" else batch.actions
    with torch.no_grad():
        old = copy.deepcopy(policy).get_distribution(batch.observations)

    def loss(policy, states):
        ratio = (policy.get_distribution(states).log_prob(actions) - batch.old_log_prob).exp()
        return -(advantages * ratio).mean()

    def divergence(policy, states):
        return kl_divergence(policy.get_distribution(states), old).mean()

    spec = {"name": "natural_gradient", "lr": limit, "damping": damping, "cg_iterations": 4}
    optimizer = optiframe.Optimizer(spec | {"line_search": {"factor": 0.8}}, policy)
    optimizer.minimize(loss, batch.observations, divergence=divergence)
    ours, theirs = (
        torch.nn.utils.parameters_to_vector(x.parameters()) for x in (policy, agent.policy)
    )
    assert (ours - theirs).norm() < 1e-4 * (theirs - start).norm()
    assert optimizer.metrics["step_share"] == pytest.approx(share)
