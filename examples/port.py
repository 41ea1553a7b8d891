"""A port that is not exact: optiframe diff examples/port.py:original examples/port.py:port"""

import optax
import torch


def original(params):
    return torch.optim.RMSprop(params, lr=1e-3)


port = optax.rmsprop(1e-3)
