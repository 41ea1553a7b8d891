"""Checking a model against a gymnasium environment, and playing episodes in it."""

import copy
import math
from typing import Any

import numpy as np

from optiframe.transformer.batch import require_finite
from optiframe.transformer.config import Config
from optiframe.transformer.rollout import Rollouts, observation_parts
from optiframe.transformer.scalers import Scalers


def check_environment(env: Any, config: Config, scalers: Scalers) -> None:
    import gymnasium

    if not isinstance(env, (gymnasium.Env, gymnasium.vector.VectorEnv)):
        raise TypeError(f"expected an environment from gymnasium.make or make_vec, got {env!r}")
    space, observations = _spaces(env)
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
        observation_parts(copy.deepcopy(observations).sample(), config)
    except ValueError as error:
        raise ValueError(
            f"the environment's observation space {observations} does not fit: {error}"
        ) from None


def _is_vector(env: Any) -> bool:
    import gymnasium

    return isinstance(env, gymnasium.vector.VectorEnv)


def _spaces(env: Any) -> tuple[Any, Any]:
    """Of one environment's actions and observations."""
    if _is_vector(env):
        return env.single_action_space, env.single_observation_space
    return env.action_space, env.observation_space


def play(
    rollouts: Rollouts, config: Config, env: Any, target: float, n_episodes: int, seed: int
) -> np.ndarray:
    """The returns. A vector environment plays in rounds, in each of which all start together.

    Taking whichever episodes end first would favour short ones.
    """
    lead = (env.num_envs,) if _is_vector(env) else ()
    starts = range(seed, seed + n_episodes, math.prod(lead))
    rounds = [_round(rollouts, config, env, lead, target, start) for start in starts]
    return np.hstack(rounds)[:n_episodes]


def _round(
    rollouts: Rollouts, config: Config, env: Any, lead: tuple[int, ...], target: float, seed: int
) -> np.ndarray:
    space = _spaces(env)[0]
    rollouts.start(target, math.prod(lead))
    observation, _ = env.reset(seed=seed)
    totals, rewards, done = np.zeros(lead), np.zeros(lead), np.zeros(lead, bool)
    resets_itself = "disabled" not in str(env.metadata.get("autoreset_mode")).lower()
    while not done.all():
        actions: Any = rollouts.act(observation_parts(observation, config, lead), rewards)
        if not config.discrete:
            actions = np.clip(actions, space.low, space.high).astype(space.dtype)
        observation, reward, *ends, _ = env.step(np.asarray(actions) if lead else actions[0])
        rewards = np.where(done, 0.0, np.reshape(np.asarray(reward, float), lead))
        require_finite(np.atleast_1d(rewards), "reward")
        ended = np.reshape(np.logical_or(*ends), lead)
        totals, done = totals + rewards, done | ended
        if lead and ended.any() and not resets_itself:
            observation, _ = env.reset(options={"reset_mask": ended})
    return totals
