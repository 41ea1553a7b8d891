"""TRPO on CartPole, from one spec, on torch, Keras and JAX: python examples/cartpole_trpo.py jax"""

import sys

import gymnasium
import numpy as np

import optiframe

TRPO = {"name": "natural_gradient", "lr": 0.01, "line_search": {"factor": 0.8}}
ENVIRONMENTS, STEPS, DISCOUNT = 16, 128, 0.98


# Each of these returns a model, its log-probabilities as a function, and the array operations.
def on_torch():
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
    return model, lambda model, x: model(x).log_softmax(-1), torch.as_tensor, torch.exp, torch.mean


def on_keras():
    import keras
    from keras import layers, ops

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([4]), layers.Dense(16, "tanh"), layers.Dense(2)])
    return (
        model,
        lambda model, x: ops.log_softmax(model(x)),
        ops.convert_to_tensor,
        ops.exp,
        ops.mean,
    )


def on_jax():
    import jax.numpy as jnp
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 16, rngs=rngs), nnx.tanh, nnx.Linear(16, 2, rngs=rngs))
    return model, lambda model, x: nnx.log_softmax(model(x)), jnp.asarray, jnp.exp, jnp.mean


FRAMEWORKS = {"torch": on_torch, "keras": on_keras, "jax": on_jax}


def collect(policy, environments, rng):
    """States, log-probabilities, one-hot actions and advantages; and an episode's mean length."""
    state, _ = environments.reset(seed=int(rng.integers(2**31)))
    steps = []
    for _ in range(STEPS):
        logs = policy(state)
        action = (rng.random(ENVIRONMENTS) < np.exp(logs[:, 1])).astype(int)
        after, reward, has_fallen, _, _ = environments.step(action)
        steps.append((state, logs, np.eye(2)[action], reward, has_fallen))
        state = after
    states, logs, actions, rewards, falls = map(np.array, zip(*steps, strict=True))
    returns, ahead = np.zeros_like(rewards), 1 / (1 - DISCOUNT)
    for step in reversed(range(STEPS)):
        ahead = returns[step] = rewards[step] + DISCOUNT * ahead * ~falls[step]
    advantages = (returns - returns.mean(1, keepdims=True)) * rewards / (returns.std() + 1e-8)
    batch = (states, logs, actions, advantages[..., None])
    rows = [x.reshape(STEPS * ENVIRONMENTS, -1).astype(np.float32) for x in batch]
    return rows, rewards.sum() / (falls.sum() + ENVIRONMENTS)


def main(framework, updates=15):
    """Return the mean length of an episode before each update. It is cut off at 128."""
    model, log_policy, array, exp, mean = FRAMEWORKS[framework]()

    def loss(model, states, old, actions, advantages):
        return -mean(exp(log_policy(model, states) - old) * actions * advantages)

    def divergence(model, states, old, actions, advantages):
        return 2 * mean(exp(old) * (old - log_policy(model, states)))  # Summed over the 2 actions.

    def policy(states):
        logs = log_policy(model, array(states))
        return np.array(logs.detach() if framework == "torch" else logs)

    optimizer, lengths = optiframe.Optimizer(TRPO, model), []
    environments, rng = gymnasium.make_vec("CartPole-v1", ENVIRONMENTS), np.random.default_rng(0)
    for _ in range(updates):
        batch, length = collect(policy, environments, rng)
        optimizer.minimize(loss, *map(array, batch), divergence=divergence)
        lengths.append(length)
    return lengths


if __name__ == "__main__":
    for name in sys.argv[1:] or FRAMEWORKS:
        print(name, *(f"{length:.0f}" for length in main(name)))
