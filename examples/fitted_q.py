"""Fitted Q-iteration on the cliff walk. Only the network changes between the three frameworks."""

import gymnasium
import keras
import numpy as np
from flax import linen
from torch import nn

import optiframe

networks = {
    "torch": lambda: nn.Sequential(nn.Linear(192, 32), nn.ReLU(), nn.Linear(32, 1)),
    "keras": lambda: keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(1)]),
    "flax": lambda: linen.Sequential([linen.Dense(32), linen.relu, linen.Dense(1)]),
}
env, rng = gymnasium.make("CliffWalking-v1"), np.random.default_rng(0)
ONE_HOT = np.eye(48 * 4, dtype="float32").reshape(48, 4, -1)  # By position and action.

transitions = set()
state, _ = env.reset(seed=0)
for action in rng.integers(4, size=50_000):
    after, reward, done, _, _ = env.step(action)
    transitions.add((state, action, reward, after, done))
    state = env.reset()[0] if done else after
states, actions, rewards, afters, done = map(np.array, zip(*sorted(transitions), strict=True))


def solve(make_network):
    spec = {"name": "adam", "lr": 1e-2}
    q = optiframe.Approximator(make_network, optimizer=spec, input_shape=(192,), seed=0)
    for _ in range(40):
        best = q.predict(ONE_HOT[afters].reshape(-1, 192)).reshape(-1, 4).max(1)
        targets = rewards.clip(-3) / 10 + np.where(done, 0, best)
        q.fit(ONE_HOT[states, actions], targets[:, None], n_epochs=25)
    return q


def greedy_return(q):
    (state, _), total, done = env.reset(), 0, False
    while not done and total > -100:
        state, reward, done, _, _ = env.step(q.predict(ONE_HOT[state]).argmax())
        total += reward
    return total


for make_network in networks.values():
    assert greedy_return(solve(make_network)) == -13  # The shortest path along the cliff.
