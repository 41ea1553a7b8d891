"""The Decision Transformer as users hold it."""

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe import backends
from optiframe.errors import OptiframeWarning, SpecError
from optiframe.fields import Count, Period, Positive, plain, read, read_options
from optiframe.optimizer import Optimizer
from optiframe.spec import Spec, SpecLike
from optiframe.transformer import evaluation, loop, saving
from optiframe.transformer.batch import Batch, checked, mapped, parts_of
from optiframe.transformer.config import DEFAULT_LR, Config, Settings, gpt_recipe
from optiframe.transformer.episodes import Episodes
from optiframe.transformer.learner import Learner, NetworkFactory, example_inputs
from optiframe.transformer.rollout import Sampler, StatefulWrapper, make_sampler
from optiframe.transformer.scalers import Scalers

_WEIGHTS, _WINDOWS, _DROPOUT = range(3)  # Independent streams of random numbers.


class _Built(NamedTuple):
    config: Config
    scalers: Scalers
    learner: Learner


class DecisionTransformer:
    """Learns from recorded episodes to act so that a given return follows.

    The network is made when the model first sees data, in `fit` or `build`. Without `optimizer`
    it trains with the GPT recipe, whose peak rate is `lr`. `network(config)` may return a network
    of your own. docs/decision-transformer.md describes every argument.
    """

    def __init__(
        self,
        backend: str = "torch",
        optimizer: SpecLike | None = None,
        *,
        lr: float | None = None,
        context_size: int = 20,
        width: int = 256,
        layers: int = 3,
        heads: int = 1,
        batch_size: int = 64,
        max_timestep: int = 1000,
        encoder_units: Sequence[int] = (),
        activation: str = "relu",
        embedding_activation: str | None = None,
        position_encoding: str = "timestep",
        attention_dropout: float = 0.1,
        residual_dropout: float = 0.1,
        embedding_dropout: float = 0.1,
        observation_scaler: str | Sequence[str | None] | None = "standard",
        action_scaler: str | None = "min_max",
        reward_scale: float | None = None,
        dtype: str = "float32",
        seed: int = 0,
        network: NetworkFactory | None = None,
        device: Any = None,
    ) -> None:
        if observation_scaler is None or isinstance(observation_scaler, str):
            observation_scaler = [observation_scaler]
        arguments = locals()
        settings = {name: arguments[name] for name in Settings.__struct_fields__}
        self._settings = read_options(Settings, plain(settings), "", "DecisionTransformer")
        if optimizer is not None and lr is not None:
            raise SpecError("lr: it is the default optimizer's rate; put yours in the spec.")
        self._spec = None if optimizer is None else Spec(optimizer)
        for path, schedule in self._spec.schedules() if self._spec else ():
            if schedule.unit == "episodes":
                raise SpecError(f"{path}.unit: training passes no episodes; use updates or tokens.")
        self._lr = read(DEFAULT_LR if lr is None else lr, Positive, "lr")
        self._backend = backends.load(backend)
        self._factory, self._device = network, device
        self._held: _Built | None = None
        self._recipe_steps: int | None = None
        self.backend = backend
        self.step = 0
        """Batches trained on so far."""

    @property
    def config(self) -> Config:
        return self._built.config

    @property
    def network(self) -> Any:
        """The torch module or Keras model; on JAX, a copy of the NNX module."""
        return self._built.learner.network

    @property
    def optimizer(self) -> Optimizer:
        return self._built.learner.optimizer

    def build(self, data: Episodes, n_steps: int | None = None) -> None:
        """Fit the scalers and make the network. The default optimizer spans `n_steps`."""
        if self._held:
            raise RuntimeError("the model is built already")
        if (self._spec is None) == (n_steps is None):
            raise ValueError(
                "n_steps is the length of the default optimizer's schedule: "
                + ("your own spec has no use for it" if self._spec else "pass it, or a spec")
            )
        self._build(*self._prepared(data), read(n_steps, Period | None, "n_steps"))

    def fit(
        self,
        data: Episodes,
        n_steps: int,
        *,
        n_steps_per_epoch: int = 1000,
        eval_env: Any = None,
        eval_target_return: float | None = None,
        eval_episodes: int = 10,
        eval_action_sampler: str | Sampler | None = None,
        eval_averaged: bool = False,
        folder: str | os.PathLike[str] | None = None,
        checkpoint_interval: int | None = None,
        resume: bool = False,
        tensorboard: bool = False,
        logger: Callable[[dict[str, float]], Any] | None = None,
        callback: Callable[["DecisionTransformer", int, int], Any] | None = None,
        show_progress: bool = True,
    ) -> list[dict[str, float]]:
        """Train on exactly `n_steps` batches, and return one row of metrics for each epoch.

        With `resume`, go on from the last checkpoint in `folder`, if it has one, until the run
        has had its `n_steps`. `callback(model, epoch, step)` follows every step, and
        `logger(row)` every epoch.
        """
        arguments = locals()
        options = loop.Options(**{name: arguments[name] for name in loop.Options._fields})
        return loop.fit(self, data, options.checked())

    def update(self, batch: Batch) -> float:
        """Train on one batch. Returns the mean loss of its real steps, from before the update."""
        batch = checked(batch, self.config)
        _check_action_range(self.config, batch.actions)
        return self._update(batch)

    def predict(self, batch: Batch) -> np.ndarray:
        """For each step of each window, the action, or the logits of the discrete actions."""
        outputs = self._predict(checked(batch, self.config))
        return outputs[:, -np.shape(batch.masks)[1] :]

    def as_stateful_wrapper(
        self,
        target_return: float,
        action_sampler: str | Sampler | None = None,
        *,
        averaged: bool = False,
    ) -> StatefulWrapper:
        """A policy with `predict(observation, reward)` and `reset()`.

        The sampler is "identity" (the default for continuous actions), "softmax" (the default for
        discrete ones), "greedy", or a function from the network's output to an action.
        """
        sampler = make_sampler(action_sampler, self.config.discrete, self.config.seed)
        return StatefulWrapper(self, target_return, sampler, averaged)

    def evaluate(
        self,
        env: Any,
        target_return: float,
        n_episodes: int = 10,
        action_sampler: str | Sampler | None = None,
        *,
        averaged: bool = False,
        seed: int = 0,
    ) -> np.ndarray:
        """The returns of episodes in a gymnasium environment, reset with `seed`, `seed + 1`..."""
        n_episodes, seed = read(n_episodes, Period, "n_episodes"), read(seed, Count, "seed")
        evaluation.check_environment(env, self.config, self._built.scalers)
        policy = self.as_stateful_wrapper(target_return, action_sampler)
        with self.optimizer.averaged() if averaged else contextlib.nullcontext():
            return np.array([evaluation.play(policy, env, seed + i) for i in range(n_episodes)])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings, scalers, weights and optimizer as one safetensors file."""
        saving.write(path, self._saved())

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        backend: str | None = None,
        *,
        network: NetworkFactory | None = None,
        device: Any = None,
    ) -> "DecisionTransformer":
        """Read a file of `save`, or a checkpoint, or the last checkpoint in a folder.

        `backend` defaults to the one that saved it. A network of your own must be passed again.
        """
        saved = saving.read(path)
        settings = {name: getattr(saved.config, name) for name in Settings.__struct_fields__}
        backend = backend or saved.optimizer["backend"]
        model = cls(backend, saved.spec, network=network, device=device, **settings)
        model._restore(saved)
        return model

    @property
    def _built(self) -> _Built:
        if self._held is None:
            raise RuntimeError("the model has seen no data yet: call fit or build first")
        return self._held

    def _spec_for(self, n_steps: int | None) -> Spec:
        return self._spec or gpt_recipe(self._lr, n_steps or 1)

    def _prepared(self, data: Episodes) -> tuple[Config, Scalers]:
        """The model's config and scalers, once `data` is known to fit. Changes nothing."""
        if not isinstance(data, Episodes):
            raise TypeError(f"expected optiframe.Episodes, got a {type(data).__name__}")
        shapes = {
            "observation_shapes": tuple(x.shape[1:] for x in parts_of(data.observations)),
            "is_tuple": isinstance(data.observations, tuple),
            "discrete": data.discrete,
            "action_size": data.action_size,
        }
        config = read_options(Config, self._settings.to_data() | shapes, "")
        longest = int(data.lengths.argmax())
        if data.lengths[longest] > config.max_timestep:
            raise ValueError(
                f"episode {longest} has {data.lengths[longest]} steps, but max_timestep is "
                f"{config.max_timestep}"
            )
        _check_action_range(config, data.actions)
        if self._held is None:
            return config, Scalers.fitted(config, data)
        if data.discrete and data.action_size < self.config.action_size:
            del shapes["action_size"]  # Later data need not use every action.
        for name, value in shapes.items():
            if value != getattr(self.config, name):
                ours = getattr(self.config, name)
                raise ValueError(f"the data has {name}={value}, but the model was built for {ours}")
        return self._held[:2]

    def _new_learner(self, config: Config, spec: Spec) -> Learner:
        create = self._backend.part("transformer").Learner
        return create(config, spec, self._factory, self._device)

    def _build(self, config: Config, scalers: Scalers, n_steps: int | None) -> None:
        spec = self._spec_for(n_steps)
        learner = self._new_learner(config, spec)
        if self._factory is None:
            learner.initialize(np.random.default_rng(self._seeds(_WEIGHTS)))
        else:
            shape = learner.forward(example_inputs(config)).shape
            if shape != (expected := (1, config.context_size, config.action_size)):
                raise ValueError(f"network: gave shape {shape} for one window, expected {expected}")
        self._recipe_steps = None if self._spec else n_steps
        self._held, self._spec = _Built(config, scalers, learner), spec

    def _seeds(self, stream: int, rank: int = 0) -> np.random.SeedSequence:
        """All randomness follows from the seed and the step, so a checkpoint holds none of it."""
        return np.random.SeedSequence(self._settings.seed, spawn_key=(stream, self.step, rank))

    def _sample(self, data: Episodes) -> Batch:
        rng = np.random.default_rng(self._seeds(_WINDOWS))
        return data.sample(self.config.batch_size, self.config.context_size, rng)

    def _update(self, batch: Batch) -> float:
        config, scalers, learner = self._built
        rank, processes, real = learner.rank, learner.world_size, int(batch.masks.sum())
        if processes > 1:
            if len(batch.masks) < processes:
                raise ValueError(f"{len(batch.masks)} windows are too few for {processes} ranks")
            batch = mapped(lambda x: x[rank::processes], batch)
        # DDP averages the ranks' gradients, whereas their parts of the loss add up.
        weights = (batch.masks * (processes / real)).astype(config.dtype)
        seed = int(self._seeds(_DROPOUT, rank).generate_state(1)[0] >> 1)
        learner.optimizer._require_training_weights("update")
        loss = learner.update(scalers.inputs(batch, config), weights, seed)
        if learner.optimizer._driver.plan.units:
            learner.optimizer.advance(tokens=real, timesteps=real)
        self.step += 1
        if self.step - 1 == self._recipe_steps:
            warnings.warn(
                f"the default optimizer's schedule ended after {self._recipe_steps} steps, so "
                "training goes on at a tenth of the peak rate, which is model.optimizer.lr",
                OptiframeWarning,
                stacklevel=3,
            )
        return loss

    def _predict(self, batch: Batch) -> np.ndarray:
        config, scalers, learner = self._built
        outputs = learner.forward(scalers.inputs(batch, config))
        return scalers.actions.unscale(outputs).astype(config.dtype) if scalers.actions else outputs

    def _saved(self, run: Mapping[str, Any] | None = None) -> saving.Saved:
        config, scalers, learner = self._built
        return saving.Saved(
            config=config,
            scalers=scalers,
            spec=learner.optimizer.spec,
            optimizer=learner.optimizer.state_dict(params=True),
            buffers=learner.buffers(),
            own_network=self._factory is not None,
            step=self.step,
            recipe_steps=self._recipe_steps,
            run=run,
        )

    def _restore(self, saved: saving.Saved) -> None:
        """Load into a new network, so that a failure changes nothing."""
        saved.require_network(self._factory is not None)
        learner = self._new_learner(saved.config, saved.spec)
        saved.require_buffers(learner.buffers())
        learner.optimizer.load_state_dict(saved.optimizer)
        learner.set_buffers(saved.buffers)
        self._held, self._spec = _Built(saved.config, saved.scalers, learner), saved.spec
        self.step, self._recipe_steps = saved.step, saved.recipe_steps


def _check_action_range(config: Config, actions: np.ndarray) -> None:
    if not (config.discrete or config.action_scaler) and np.abs(actions).max() > 1:
        raise ValueError(
            f"the actions reach {np.abs(actions).max():g}, but the network's tanh ends at 1: "
            "use action_scaler='min_max'"
        )
