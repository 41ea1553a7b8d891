"""The Decision Transformer's network and loss, on the adapter that the approximators use too.

Each backend writes the built-in network in its own layers. It is the same everywhere:

    observation = layers(its parts side by side, images after their convolutions)
    tokens  = dropout(norm(return, observation, action of each step, + position))
    block   : x += dropout(attention(norm(x)));  x += dropout(mlp(norm(x)))
    outputs = head(norm(x)) at the observation tokens; through tanh if actions are continuous

Chen et al. 2021, "Decision Transformer: Reinforcement Learning via Sequence Modeling".
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.base.ops import NUMPY, Array
from optiframe.errors import SpecError
from optiframe.networks import ending, runner
from optiframe.networks.adapter import Networks
from optiframe.params import ParamInfo
from optiframe.spec import Spec
from optiframe.transformer.batch import Batch, joined, mapped, parts_of
from optiframe.transformer.config import Config

NetworkFactory = Callable[[Config], Any]
NORM_EPSILON = 1e-5
OBSERVATION_TOKENS = slice(1, None, 3)
"""Actions are predicted from these tokens, so the last block computes no other token's output."""
_TOKEN_BIASES = ("return_to_go.bias", "observation.bias", "action.bias")
_WEIGHT_NAMES = ("kernel", "embedding", "embeddings", "scale", "gamma")
_LEAF_NAMES = dict.fromkeys(_WEIGHT_NAMES, "weight") | {"beta": "bias"}


class Learner:
    """A network and its optimizer. Inputs arrive scaled, as NumPy arrays."""

    def __init__(
        self,
        networks: Networks,
        config: Config,
        spec: Spec,
        factory: NetworkFactory | None,
        device: Any,
    ) -> None:
        self._config, self._index_dtype = config, networks.index_dtype
        make, example = factory or networks.transformer, self.example()
        parts, self._untrained, self.view, self.processes = networks.standalone(
            lambda: make(config), (example._asdict(),), config.seed, config.dtype, device
        )
        if spec.needs_loss:
            raise SpecError(
                f"{spec.needs_loss} needs minimize, which this training loop does not call."
            )
        self.runner = parts.runner(
            [dataclasses.replace(parts, infos=portable(parts.infos))], None, spec
        )
        self.runner.fixed_shapes, self.optimizer = True, self.runner.optimizer

    def update(self, inputs: Batch, weights: np.ndarray, seed: int) -> float:
        """Step on the weighted sum of each step's loss, and return that sum.

        `seed` alone decides the dropout, so that a checkpoint needs no framework's random state.
        """
        self.runner.require_training_weights("update")
        batch = runner.Batch(_flat(self._typed(inputs)), (), (weights,), np.int32(seed))
        with self.runner.fitting():
            loss = self.runner.train(self._loss, [runner.Step(batch, None)], None)
        self._constrain()
        return self.processes.mean(loss.item())

    def finish(self) -> None:
        """End a `fit`: apply what is left of an accumulation, and take the average if asked to."""
        if ending.changes_weights(self.optimizer):
            for end in (ending.apply_last_window, ending.take_average):
                end(self.optimizer, np.ones(1, bool))
                self._constrain()

    def _constrain(self) -> None:
        for constrain in self.runner.parts.constraints.values():
            constrain()

    def forward(self, inputs: Batch) -> np.ndarray:
        """The outputs in evaluation mode: (window, step, action)."""
        batch = runner.Batch(_flat(self._typed(inputs)), (), (), np.int32(0))
        return self.runner.read(self.runner.run(self._outputs, batch, None))

    def outputs(self, params: Any, buffers: Any, inputs: Batch) -> Array:
        """`forward` as a function of the framework's arrays."""
        return self._outputs(params, buffers, runner.Batch(_flat(inputs), (), (), np.int32(0)))

    def example(self) -> Batch:
        """One window, in the dtypes that the network takes."""
        return self._typed(example_inputs(self._config))

    def buffers(self) -> dict[str, np.ndarray]:
        """The network's state that is not trained, such as running statistics."""
        return {name: self.runner.read(x) for name, x in self._untrained().items()}

    def set_buffers(self, buffers: Mapping[str, np.ndarray]) -> None:
        for name, variable in self._untrained().items():
            self.runner.write(variable, buffers[name])
        self.runner.parts.after_load()

    def initialize(self, rng: np.random.Generator) -> None:
        """Draw the built-in network's weights here, so that a seed means the same everywhere."""
        infos = sorted(self.optimizer.driver.plan.infos, key=lambda info: info.name)
        weights = {i.name: i.from_canonical(NUMPY, _initial_value(i, rng)) for i in infos}
        self.optimizer.params = weights
        self.optimizer.resync()

    def _typed(self, inputs: Batch) -> Batch:
        return mapped(lambda x: x.astype(self._index_dtype) if x.dtype.kind == "i" else x, inputs)

    def _call(
        self, params: Any, buffers: Any, batch: runner.Batch, training: bool
    ) -> runner.Called:
        *observations, actions, returns, timesteps, masks = batch.inputs
        named = Batch(joined(observations, self._config.form), actions, returns, timesteps, masks)
        batch = batch._replace(inputs=(named._asdict(),))
        return self.runner.parts.call(params, buffers, batch, training, ())

    def _outputs(self, params: Any, buffers: Any, batch: runner.Batch) -> Array:
        return self._call(params, buffers, batch, False).outputs

    def _loss(self, params: Any, buffers: Any, batch: runner.Batch) -> tuple[Array, list[Array]]:
        """A step's loss is the cross-entropy, or the squared error summed over the action."""
        math, actions = self.runner.math, batch.inputs[-4]
        outputs, buffers, penalty = self._call(params, buffers, batch, True)
        if self._config.discrete:
            losses = runner.cross_entropy(math, outputs, actions)
        else:
            losses = math.reduce("sum", (outputs - actions) ** 2, (2,))
        loss = math.reduce("sum", losses * batch.weights[0], (0, 1))
        return (loss if penalty is None else loss + math.cast_like(penalty, loss)), buffers


def _flat(inputs: Batch) -> tuple[Array, ...]:
    return (*parts_of(inputs.observations), *inputs[1:])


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
        return rng.normal(0.0, float(3 * np.prod(shape[1:])) ** -0.5, shape)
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
        joined(parts, config.form),
        np.zeros(lead + config.action_shape, np.int32 if config.discrete else config.dtype),
        np.zeros(lead, config.dtype),
        np.ones(lead, np.int32),
        np.ones(lead, bool),
    )
