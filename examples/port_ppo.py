"""Ports a PPO agent from torch to flax with five mistakes, and mends one for each report.

The agent and its loss follow CleanRL's PPO for continuous actions, with a layer norm added.
"""

import dataclasses
from collections.abc import Callable

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch import nn

import optiframe

OBSERVATIONS, ACTIONS, WIDTH, BATCH = 5, 2, 16, 64
RATE, ITERATIONS, UPDATES_PER_ITERATION = 3e-4, 10, 320


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic, self.actor = self.tower(1), self.tower(ACTIONS)
        self.actor_logstd = nn.Parameter(torch.zeros(1, ACTIONS))

    @staticmethod
    def tower(outputs):
        first, second = nn.Linear(OBSERVATIONS, WIDTH), nn.Linear(WIDTH, WIDTH)
        head = nn.Linear(WIDTH, outputs)
        return nn.Sequential(first, nn.Tanh(), second, nn.LayerNorm(WIDTH), nn.Tanh(), head)


def torch_loss(agent, observations, actions, old_log_probs, advantages, returns):
    policy = torch.distributions.Normal(agent.actor(observations), agent.actor_logstd.exp())
    ratio = (policy.log_prob(actions).sum(1) - old_log_probs).exp()
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    surrogate = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    errors = agent.critic(observations)[:, 0] - returns
    return 0.25 * (errors**2).mean() - surrogate.mean()


def torch_optimizer(params):
    optimizer = torch.optim.Adam(params, lr=RATE, eps=1e-5)
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda update: 1 - update // UPDATES_PER_ITERATION / ITERATIONS
    )


@dataclasses.dataclass(frozen=True)
class Choices:
    """The port as it was first written. Each of these defaults is a mistake."""

    activation: Callable = jax.nn.relu
    norm_epsilon: float = 1e-6
    ddof: int = 0
    adam_epsilon: float = 1e-8
    anneals: bool = False


class Port(linen.Module):
    choices: Choices

    def tower(self, x, outputs):
        x = self.choices.activation(linen.Dense(WIDTH)(x))
        x = linen.LayerNorm(self.choices.norm_epsilon)(linen.Dense(WIDTH)(x))
        return linen.Dense(outputs)(self.choices.activation(x))

    @linen.compact
    def __call__(self, x):
        value, mean = self.tower(x, 1), self.tower(x, ACTIONS)
        return mean, self.param("log_std", linen.initializers.zeros, (ACTIONS,)), value[:, 0]

    @linen.nowrap
    def loss(self, params, observations, actions, old_log_probs, advantages, returns):
        mean, log_std, values = self.apply(params, observations)
        log_probs = jax.scipy.stats.norm.logpdf(actions, mean, jnp.exp(log_std)).sum(1)
        ratio = jnp.exp(log_probs - old_log_probs)
        spread = advantages.std(ddof=self.choices.ddof)
        advantages = (advantages - advantages.mean()) / (spread + 1e-8)
        surrogate = jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
        return 0.25 * ((values - returns) ** 2).mean() - surrogate.mean()


def optax_optimizer(choices):
    def annealed(update):
        return RATE * (1 - update // UPDATES_PER_ITERATION / ITERATIONS)

    return optax.adam(annealed if choices.anneals else RATE, eps=choices.adam_epsilon)


def rollout():
    random = np.random.default_rng(0)
    observations, actions = (random.normal(size=(BATCH, n)) for n in (OBSERVATIONS, ACTIONS))
    old_log_probs = -0.5 * (actions**2 + np.log(2 * np.pi)).sum(1)
    return observations, actions, old_log_probs, *random.normal(size=(2, BATCH))


def check(agent, choices):
    port = Port(choices)
    try:
        return optiframe.check_parity(
            networks=[agent, port.init(jax.random.key(0), jnp.zeros((BATCH, OBSERVATIONS)))],
            loss=[torch_loss, port.loss],
            batch=rollout(),
            optimizers=[torch_optimizer, optax_optimizer(choices)],
            steps=3,
            horizon=ITERATIONS * UPDATES_PER_ITERATION,
        )
    except AssertionError as error:
        return error.report


def mended(choices, report):
    """What a person would change after reading the report."""
    if report.first_layer == "the loss":  # torch's std divides by n - 1, and JAX's by n.
        return dataclasses.replace(choices, ddof=1)
    cause = report.findings[0]
    if cause.key == "activation":
        return dataclasses.replace(choices, activation=getattr(jax.nn, cause.a))
    if cause.key == "epsilon":
        return dataclasses.replace(choices, norm_epsilon=cause.a)
    if cause.key == "eps":
        return dataclasses.replace(choices, adam_epsilon=cause.a)
    if cause.key == "lr":
        return dataclasses.replace(choices, anneals=True)
    raise AssertionError(report)


def main():
    torch.manual_seed(0)
    agent, choices, reports = Agent(), Choices(), []
    for attempt in range(1, 7):
        reports.append(report := check(agent, choices))
        print(f"Attempt {attempt}\n{report}\n")
        if report.passed:
            break
        choices = mended(choices, report)
    return reports


if __name__ == "__main__":
    main()
