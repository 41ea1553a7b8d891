"""Checking a model against a gymnasium environment, and playing episodes in it."""

import copy
from typing import Any

import numpy as np

from optiframe.transformer.config import Config
from optiframe.transformer.rollout import StatefulWrapper, observation_parts
from optiframe.transformer.scalers import Scalers


def check_environment(env: Any, config: Config, scalers: Scalers) -> None:
    import gymnasium

    if not isinstance(env, gymnasium.Env):
        raise TypeError(f"expected one environment from gymnasium.make, got {env!r}")
    space = env.action_space
    problem = f"the environment's action space is {space}, but the data has "
    if scalers.actions is None:
        if not isinstance(space, gymnasium.spaces.Discrete) or space.start != 0:
            raise ValueError(problem + f"{config.action_size} discrete actions that count from 0")
        if space.n != config.action_size:
            hint = f". If it lacks the last ones, pass n_actions={space.n} to Episodes"
            unseen = bool(space.n > config.action_size)
            raise ValueError(problem + f"{config.action_size} discrete actions" + hint * unseen)
    elif not isinstance(space, gymnasium.spaces.Box) or space.shape != config.action_shape:
        discrete = isinstance(space, gymnasium.spaces.Discrete)
        hint = ". Discrete actions must be recorded as integers" * discrete
        raise ValueError(problem + f"continuous actions of shape {config.action_shape}" + hint)
    elif config.action_scaler:
        low, high = (scalers.actions.unscale(np.array(end)) for end in (-1.0, 1.0))
        rounding = 1e-6 * np.maximum(abs(low), abs(high))
        if np.any((low < space.low - rounding) | (high > space.high + rounding)):
            raise ValueError(
                problem + f"actions from {low} to {high}. If the environment clipped them when "
                "they were recorded, clip the data too"
            )
    try:  # A copy, since sampling moves the space's generator.
        observation_parts(copy.deepcopy(env.observation_space).sample(), config)
    except ValueError as error:
        raise ValueError(
            f"the environment's observation space {env.observation_space} does not fit: {error}"
        ) from None


def play(policy: StatefulWrapper, env: Any, seed: int) -> float:
    """The return of one episode."""
    policy.reset()
    observation, _ = env.reset(seed=seed)
    space, total, reward, done = env.action_space, 0.0, 0.0, False
    while not done:
        action = policy.predict(observation, reward)
        if isinstance(action, np.ndarray):
            action = np.clip(action, space.low, space.high).astype(space.dtype)
        observation, reward, terminated, truncated, _ = env.step(action)
        total, done = total + float(reward), terminated or truncated
    return total
