# ruff: noqa: RUF012
import os
from unittest import mock

import numpy as np
import torch
from mushroom_rl.algorithms.value import DQN
from mushroom_rl.approximators.parametric import TorchApproximator
from mushroom_rl.core import Agent, Core
from mushroom_rl.environments import CartPole
from mushroom_rl.policy import EpsGreedy

import optiframe_torch
from support.hosts import Outcome


class Network(torch.nn.Sequential):
    def __init__(self, input_shape, output_shape, **_):
        layers = torch.nn.Linear(*input_shape, 8), torch.nn.Tanh()
        super().__init__(*layers, torch.nn.Linear(8, *output_shape))

    def forward(self, state, action=None):
        values = super().forward(state.float())
        return values if action is None else values.gather(1, action.long()).squeeze(1)


def approximator_params(spec):
    ours = {"class": optiframe_torch.Optimizer, "params": {"lr": 0.01, "spec": spec}}
    return {
        "network": Network,
        "optimizer": {"class": torch.optim.Adam, "params": {"lr": 0.01}} if spec is None else ours,
        "loss": torch.nn.functional.mse_loss,
        "input_shape": (2,),
        "output_shape": (3,),
    }


class Dqn:
    STOCK = {"name": "adam"}
    UPDATES = 16

    def run(self, spec, folder=None):
        torch.manual_seed(0)
        agent = DQN(
            CartPole().info,
            EpsGreedy(0.5),
            TorchApproximator,
            approximator_params(spec) | {"n_actions": 3},
            batch_size=8,
            target_update_frequency=5,
            initial_replay_size=2,
            max_replay_size=100,
        )
        self.learn(agent, 0)
        if folder:
            agent.save(folder / "agent.msh", full_save=True)
        return self.learn(agent, 1)

    def resume(self, spec, folder):
        # MushroomRL pickles whole networks and optimizers, the stock ones too.
        with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
            return self.learn(Agent.load(folder / "agent.msh"), 1)

    def learn(self, agent, seed):
        np.random.seed(seed)
        Core(agent, CartPole()).learn(n_steps=32, n_steps_per_fit=4, quiet=True)
        model = agent.approximator.model
        return Outcome(list(model.network.parameters()), [model._optimizer])
