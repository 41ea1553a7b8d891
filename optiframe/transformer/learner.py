"""What a backend implements so that the Decision Transformer can train its framework's network.

A backend's `part("transformer")` has a `Learner`. Its built-in network is the same everywhere:

    tokens  = dropout(norm(return, observation, action of each step, + position))
    block   : x += dropout(attention(norm(x)));  x += dropout(mlp(norm(x)))
    outputs = head(norm(x)) at the observation tokens; through tanh if actions are continuous

Chen et al. 2021, "Decision Transformer: Reinforcement Learning via Sequence Modeling".
"""

import abc
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.ops import NUMPY
from optiframe.optimizer import Optimizer
from optiframe.params import ParamInfo
from optiframe.transformer.batch import Batch
from optiframe.transformer.config import Config

NetworkFactory = Callable[[Config], Any]
NORM_EPSILON = 1e-5
OBSERVATION_TOKENS = slice(1, None, 3)
"""Actions are read there, so the last block computes no other token's output."""
_TOKEN_BIASES = ("return_to_go.bias", "observation.bias", "action.bias")
_WEIGHT_NAMES = ("kernel", "embedding", "embeddings", "scale", "gamma")
_LEAF_NAMES = dict.fromkeys(_WEIGHT_NAMES, "weight") | {"beta": "bias"}


class Learner(abc.ABC):
    """A network and its optimizer, made by `Learner(config, spec, factory, device)`.

    The factory is None for the built-in network. Inputs arrive scaled, as NumPy arrays.
    """

    _network: Any
    optimizer: Optimizer
    rank = 0
    world_size = 1

    @property
    def network(self) -> Any:
        return self._network

    @abc.abstractmethod
    def update(self, inputs: Batch, weights: np.ndarray, seed: int) -> float:
        """Step on the weighted sum of each step's loss, and return that sum.

        A step's loss is the cross-entropy, or the squared error summed over the action. `seed`
        alone decides the dropout, so that a checkpoint needs no framework's random state.
        """

    @abc.abstractmethod
    def forward(self, inputs: Batch) -> np.ndarray:
        """The outputs in evaluation mode: (window, step, action)."""

    @abc.abstractmethod
    def buffers(self) -> dict[str, np.ndarray]:
        """The network's state that is not trained, such as running statistics."""

    @abc.abstractmethod
    def set_buffers(self, buffers: Mapping[str, np.ndarray]) -> None: ...

    def barrier(self) -> None:  # noqa: B027  A single process has nothing to wait for.
        """Wait for the other processes."""

    def initialize(self, rng: np.random.Generator) -> None:
        """Draw the built-in network's weights here, so that a seed means the same everywhere."""
        infos = sorted(self.optimizer._driver.plan.infos, key=lambda info: info.name)
        weights = {i.name: i.from_canonical(NUMPY, _initial_value(i, rng)) for i in infos}
        self.optimizer.params = weights
        self.optimizer.resync()


def _initial_value(info: ParamInfo, rng: np.random.Generator) -> np.ndarray:
    shape = info.canonical_shape
    if info.name == "timestep.weight":
        # Slow waves. What a return-to-go means depends on the time, and with independent rows
        # each timestep would have to learn that alone.
        times, half_turns = np.linspace(0, 1, shape[0]), np.linspace(0.5, 4, shape[1])
        phases = rng.uniform(0, 2 * np.pi, shape[1])
        return 0.4 * np.cos(np.pi * np.outer(times, half_turns) + phases)
    if info.name == "slot.weight":
        return rng.normal(0.0, 0.02, shape)
    if info.role == "kernel":  # The variance of torch's default.
        return rng.normal(0.0, (3 * shape[1]) ** -0.5, shape)
    # A norm follows these tokens. Without a bias it would leave only the direction of an
    # observation and the sign of a return.
    if info.role == "embedding" or info.name in _TOKEN_BIASES:
        return rng.normal(0.0, 3**-0.5, shape)
    return np.full(shape, float(info.name.endswith("weight")))  # A norm's scale, or a bias.


def portable(infos: Sequence[ParamInfo]) -> list[ParamInfo]:
    """Spell names as torch does, so that specs and checkpoints mean the same on every backend."""
    taken = {info.name.replace("/", ".") for info in infos}
    renamed = []
    for info in infos:
        *path, leaf = info.name.replace("/", ".").split(".")
        name = ".".join([*path, _LEAF_NAMES.get(leaf, leaf)])
        name = ".".join([*path, leaf]) if name in taken else name
        taken.add(name)
        renamed.append(dataclasses.replace(info, name=name))
    return renamed


def example_inputs(config: Config) -> Batch:
    """One window of zeros, for building and checking a network."""
    lead = (1, config.context_size)
    parts = tuple(np.zeros(lead + shape, config.dtype) for shape in config.observation_shapes)
    return Batch(
        parts if config.is_tuple else parts[0],
        np.zeros(lead + config.action_shape, np.int32 if config.discrete else config.dtype),
        np.zeros(lead, config.dtype),
        np.ones(lead, np.int32),
        np.ones(lead, bool),
    )


def launched_processes() -> int:
    """How many processes torchrun, or a launcher like it, has started."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def refuse_torch_options(backend: str, device: Any) -> None:
    if device is not None:
        raise ValueError(f"device is for the torch backend; {backend} uses its default device")
    if launched_processes() > 1:
        raise ValueError(f"only the torch backend trains in several processes, not {backend}")
