"""Acting step by step: samplers, an episode's history, and play in a gymnasium environment."""

import contextlib
import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.base.fields import Positive, choose, read
from optiframe.transformer.batch import (
    mapped,
    numbers,
    parts_in,
    parts_of,
    require_finite,
    require_indices,
)
from optiframe.transformer.config import Config
from optiframe.transformer.learner import example_inputs
from optiframe.transformer.scalers import Scalers
from optiframe.transformer.trainer import Trainer

Sampler = Callable[[np.ndarray], Any]


class SoftmaxSampler:
    """An `action_sampler` that draws a discrete action from `softmax(logits / temperature)`.

    Calling the sampler with one step's logits returns the index of the action.

    Args:
        temperature: A number above 0. A lower temperature favours the most likely action more.
        seed: The seed of the sampler's own random generator. None gives other draws in each run.

    Raises:
        SpecError: `temperature` is not above 0.

    Examples:
        >>> import numpy as np
        >>> from optiframe.transformer import SoftmaxSampler
        >>> SoftmaxSampler(temperature=0.1, seed=0)(np.array([0.0, 5.0, 1.0]))
        1
    """

    def __init__(self, temperature: float = 1.0, seed: int | None = None) -> None:
        self.temperature = read(temperature, Positive, "temperature")
        self._rng = np.random.default_rng(seed)

    def __call__(self, logits: np.ndarray) -> int:
        # The largest logit after adding Gumbel noise has that distribution, and cannot overflow.
        return int(np.argmax(logits / self.temperature + self._rng.gumbel(size=len(logits))))


def make_sampler(choice: str | Sampler | None, discrete: bool, seed: int) -> Sampler:
    if callable(choice):
        return choice
    if choice is None:
        choice = "softmax" if discrete else "identity"
    name = choose(choice, ("identity", "greedy", "softmax"), "action_sampler")
    if (name == "identity") == discrete:
        kind = "discrete" if discrete else "continuous"
        fitting = "greedy or softmax" if discrete else "identity"
        raise ValueError(f"action_sampler: got {name!r}, but {kind} actions need {fitting}")
    if name == "softmax":
        return SoftmaxSampler(seed=seed)
    return np.argmax if name == "greedy" else np.asarray


def finite(value: Any, what: str) -> float:
    try:
        number = float(np.reshape(value, ()))
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{what}: got {value!r}, expected a finite number")
    return number


def observation_parts(
    observation: Any, config: Config, lead: tuple[int, ...] = ()
) -> list[np.ndarray]:
    """One step's observation as checked arrays. `lead` is (environments,) for a vector of them."""
    is_array = not (config.form or isinstance(observation, Mapping))
    given = [observation] if is_array else parts_in(config.form, observation, "observation")
    parts = [numbers(part, "observation") for part in given]
    shapes, expected = [x.shape for x in parts], [lead + x for x in config.observation_shapes]
    if shapes != expected:
        raise ValueError(f"observation: got the shapes {shapes}, but the data's are {expected}")
    for part in parts:
        require_finite(part, "observation")
    return parts


def targets(given: Any, what: str) -> list[float]:
    if not is_several(given):
        return [finite(given, what)]
    found = [finite(x, what) for x in given]
    if not found or len({*found}) < len(found):
        raise ValueError(f"{what}: got {given!r}, expected a number or a list of different ones")
    return found


def is_several(given: Any) -> bool:
    """Whether `given` lists several targets. An array of one element counts as a number."""
    is_array = isinstance(given, np.ndarray)
    return given.size != 1 if is_array else isinstance(given, (list, tuple, range))


class Rollouts:
    """Episodes that start together and advance in step. They read the model's current weights."""

    def __init__(self, model: Trainer, sampler: Sampler, averaged: bool = False) -> None:
        if averaged:
            model.built.learner.optimizer.driver.plan.require_average()
        self._model, self._sampler, self._averaged = model, sampler, averaged

    def start(self, target_return: float, count: int) -> None:
        self._remaining: Any = target_return
        self._timestep = 0
        self._window = mapped(
            lambda x: np.zeros((count, *x.shape[1:]), float if x.dtype.kind == "f" else x.dtype),
            example_inputs(self._model.built.config),
        )

    def act(self, parts: Sequence[np.ndarray], rewards: Any) -> list[Any]:
        """Each episode's next action, given the rewards for the previous actions."""
        model, config = self._model, self._model.built.config
        remaining = self._remaining - rewards
        timestep = min(self._timestep + 1, config.max_timestep)
        # A new window, so that a call that fails leaves the history as it was.
        window = mapped(lambda x: np.concatenate([x[:, 1:], x[:, :1]], axis=1), self._window)
        arrays = (*parts_of(window.observations), *window[1:])
        for array, value in zip(arrays, (*parts, 0, remaining, timestep, True), strict=True):
            array[:, -1] = value
        optimizer = model.built.learner.optimizer
        with optimizer.averaged() if self._averaged else contextlib.nullcontext():
            outputs = model.predict(window)[:, -1]
        actions = [_checked_action(self._sampler(x), config) for x in outputs]
        window.actions[:, -1] = actions
        self._window, self._remaining, self._timestep = window, remaining, timestep
        return actions


class StatefulWrapper(Rollouts):
    """A policy that acts one step at a time and remembers the episode so far.

    `DecisionTransformer.as_stateful_wrapper` makes it. The policy keeps the last `context_size`
    steps, and subtracts each reward from the return that is still to come. It always uses the
    model's current weights.

    Attributes:
        target_return: The return to ask the model for. You may set it, and the new value applies
            from the next `reset`.
    """

    def __init__(
        self, model: Trainer, target_return: float, sampler: Sampler, averaged: bool
    ) -> None:
        super().__init__(model, sampler, averaged)
        self.target_return = target_return
        self.reset()

    def reset(self) -> None:
        """Forget the episode so far, and start a new one that aims at `target_return`.

        Raises:
            ValueError: `target_return` is not a finite number.
        """
        self.start(finite(self.target_return, "target_return"), 1)

    def predict(self, observation: Any, reward: float = 0.0) -> Any:
        """Choose the next action, and add this step to the episode that the policy remembers.

        Args:
            observation: One observation, in the form and the units of the data's observations.
            reward: The reward for the previous action. It is 0 at the start of an episode.

        Returns:
            An integer if the actions are discrete, and otherwise an array in the environment's
            units.

        Raises:
            ValueError: The observation has other shapes or keys than the data's, a value is NaN or
                infinite, or the sampler returned an invalid action. The step is not remembered
                then.
        """
        parts = observation_parts(observation, self._model.built.config)
        return self.act(parts, finite(reward, "reward"))[0]


def _checked_action(sampled: Any, config: Config) -> Any:
    what = "the sampled action"
    action = numbers(sampled, what)
    if action.shape != config.action_shape:
        raise ValueError(f"{what}: got shape {action.shape}, expected {config.action_shape}")
    require_finite(action, what)
    if not config.discrete:
        return action
    require_indices(action, what, 0, config.action_size - 1)
    return int(action)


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
            problem += f"{config.action_size} discrete actions"
            if space.n > config.action_size:
                problem += f". If it lacks the last ones, pass n_actions={space.n} to Episodes"
            raise ValueError(problem)
    elif not isinstance(space, gymnasium.spaces.Box) or space.shape != config.action_shape:
        problem += f"continuous actions of shape {config.action_shape}"
        if isinstance(space, gymnasium.spaces.Discrete):
            problem += ". Discrete actions must be recorded as integers"
        raise ValueError(problem)
    elif config.action_scaler:
        low, high = (scalers.actions.unscale(np.array(end)) for end in (-1.0, 1.0))
        rounding = 1e-6 * np.maximum(abs(low), abs(high))
        if np.any((low < space.low - rounding) | (high > space.high + rounding)):
            raise ValueError(
                problem + f"actions from {low} to {high}. If the environment clipped them when "
                "they were recorded, clip the data too"
            )
    try:  # Sampling moves the space's generator, so a copy is sampled.
        observation_parts(copy.deepcopy(observations).sample(), config)
    except ValueError as error:
        raise ValueError(
            f"the environment's observation space {observations} does not fit: {error}"
        ) from None


def _is_vector(env: Any) -> bool:
    import gymnasium

    return isinstance(env, gymnasium.vector.VectorEnv)


def _spaces(env: Any) -> tuple[Any, Any]:
    """The action space and the observation space of a single environment."""
    if _is_vector(env):
        return env.single_action_space, env.single_observation_space
    return env.action_space, env.observation_space


def _resets_itself(env: Any) -> bool:
    """Vector environments may share one `metadata`, which then has the mode of the last made."""
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return "disabled" not in str(mode).lower()


def play(
    rollouts: Rollouts, config: Config, env: Any, target: float, n_episodes: int, seed: int
) -> np.ndarray:
    """Play episodes and return their returns.

    A vector environment plays in rounds whose episodes all start together. Taking whichever
    episodes end first would favour short ones.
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
    while not done.all():
        actions: Any = rollouts.act(observation_parts(observation, config, lead), rewards)
        if not config.discrete:
            actions = np.clip(actions, space.low, space.high).astype(space.dtype)
        observation, reward, *ends, _ = env.step(np.asarray(actions) if lead else actions[0])
        rewards = np.where(done, 0.0, np.reshape(np.asarray(reward, float), lead))
        require_finite(np.atleast_1d(rewards), "reward")
        ended = np.reshape(np.logical_or(*ends), lead)
        totals, done = totals + rewards, done | ended
        if lead and ended.any() and not _resets_itself(env):
            observation, _ = env.reset(options={"reset_mask": ended})
    return totals
