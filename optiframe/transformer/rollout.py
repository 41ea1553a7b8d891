"""Acting step by step: the history of one episode, and how outputs become actions."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.base.fields import Positive, choose, read
from optiframe.transformer.batch import (
    mapped,
    numbers,
    require_finite,
    require_indices,
)
from optiframe.transformer.config import Config
from optiframe.transformer.learner import example_inputs
from optiframe.transformer.observations import parts_in, parts_of
from optiframe.transformer.trainer import Trainer

Sampler = Callable[[np.ndarray], Any]


class SoftmaxSampler:
    """Draws a discrete action from softmax(logits / temperature), with its own generator."""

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
        kind, fitting = (
            ("discrete", "greedy or softmax") if discrete else ("continuous", "identity")
        )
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
    """`lead` has the number of environments, if there are several."""
    is_one = not (config.form or isinstance(observation, Mapping))
    given = [observation] if is_one else parts_in(config.form, observation, "observation")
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
    """An array of one element is a number."""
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
        """Each one's next action, given the rewards for the previous ones."""
        model, config = self._model, self._model.built.config
        remaining, timestep = (
            self._remaining - rewards,
            min(self._timestep + 1, config.max_timestep),
        )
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
    """A policy that remembers the episode so far. It reads the model's current weights.

    `target_return` may be set; it counts from the next `reset`.
    """

    def __init__(
        self, model: Trainer, target_return: float, sampler: Sampler, averaged: bool
    ) -> None:
        super().__init__(model, sampler, averaged)
        self.target_return = target_return
        self.reset()

    def reset(self) -> None:
        """Start a new episode."""
        self.start(finite(self.target_return, "target_return"), 1)

    def predict(self, observation: Any, reward: float = 0.0) -> Any:
        """The next action, given the reward for the previous one; 0 at an episode's start."""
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
