"""The Decision Transformer as users hold it."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.base.fields import Count, Period, Positive, choose, plain, read, read_options
from optiframe.checkpoint.flattening import Flatten
from optiframe.checkpoint.names import Names
from optiframe.errors import SpecError
from optiframe.optimizer import Optimizer
from optiframe.plan.plan import Plan
from optiframe.spec import Spec, SpecLike
from optiframe.transformer import exporting, loop, rollout, saving
from optiframe.transformer.batch import Batch, checked, form_of, parts_of
from optiframe.transformer.config import DEFAULT_LR, NATURE, Config, Settings
from optiframe.transformer.episodes import Episodes
from optiframe.transformer.learner import NetworkFactory
from optiframe.transformer.rollout import Rollouts, Sampler, StatefulWrapper, make_sampler
from optiframe.transformer.trainer import Trainer, check_action_range


class DecisionTransformer:
    """Learns from recorded episodes to act so that a given return follows.

    The network is made when the model first sees data, in `fit` or `build`. Without `optimizer`
    it trains with the GPT recipe, whose peak rate is `lr`. `network(config)` may return a network
    of your own.

    - `optimizer`: any spec. Schedules in `tokens` or `timesteps` count a batch's real steps. The
      recipe is AdamW with betas (0.9, 0.95), a decay of 0.1 that spares biases, norms and
      embeddings, and clipping at norm 1. Its rate warms up over 5% of the first `fit` and follows a
      cosine to a tenth of the peak, where it stays.
    - `width`, `layers`, `heads`: pre-norm blocks with an MLP of four times the width.
    - `max_timestep`: the longest episode in the data; rollouts stop counting there.
    - `encoder_convolutions`: (filters, kernel size, stride) for each layer, without padding, or
      "nature". `image_channels` is "first" or "last"; by default, the shorter end.
    - `encoder_units`: hidden layers that read the flattened observation.
    - `activation`: "relu" or "gelu". `embedding_activation`: "tanh" or None.
    - `position_encoding`: "timestep", or "global" for the window's last timestep plus the place in
      the window.
    - `observation_scaler`: "standard", "min_max", "pixel" or None, or one for each part, as a list
      for a tuple and a dict for a dict. `action_scaler` may be None if continuous actions lie
      within tanh's range. `reward_scale` by default gives the returns-to-go a root mean square of
      1.
    - `dtype`: "float64" needs x64 mode on JAX, and TensorFlow under Keras.
    - `seed`: decides the initial weights and batches, alike on every backend, and the dropout.
    - `device`: a torch device. Under torchrun, "cuda" is the rank's own GPU.

    A copy or pickle on Keras or JAX calls `network` again, so that must make new layers each time.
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
        encoder_convolutions: str | Sequence[Sequence[int]] = (),
        image_channels: str | None = None,
        activation: str = "relu",
        embedding_activation: str | None = None,
        position_encoding: str = "timestep",
        attention_dropout: float = 0.1,
        residual_dropout: float = 0.1,
        embedding_dropout: float = 0.1,
        observation_scaler: str | Sequence[str | None] | Mapping[str, Any] | None = "standard",
        action_scaler: str | None = "min_max",
        reward_scale: float | None = None,
        dtype: str = "float32",
        seed: int = 0,
        network: NetworkFactory | None = None,
        device: Any = None,
    ) -> None:
        if observation_scaler is None or isinstance(observation_scaler, str):
            observation_scaler = [observation_scaler]
        scaler_keys: Any = ()
        if isinstance(observation_scaler, Mapping):
            scaler_keys = form_of(observation_scaler)
            observation_scaler = parts_of(observation_scaler)
        if isinstance(encoder_convolutions, str):
            choose(encoder_convolutions, ["nature"], "encoder_convolutions")
            encoder_convolutions = NATURE
        arguments = locals()
        given = {name: arguments[name] for name in Settings.__struct_fields__}
        settings = read_options(Settings, plain(given), "", "DecisionTransformer")
        if optimizer is not None and lr is not None:
            raise SpecError("lr: it is the default optimizer's rate; put yours in the spec.")
        spec = None if optimizer is None else Spec(optimizer)
        if spec and (paths := [path for path, x in spec.schedules() if x.unit == "episodes"]):
            raise SpecError(f"{paths[0]}.unit: training passes no episodes; use updates or tokens.")
        peak = read(DEFAULT_LR if lr is None else lr, Positive, "lr")
        self.backend = backend
        self._trainer = Trainer(backend, settings, spec, peak, network, device, scaler_keys)

    @property
    def step(self) -> int:
        """Batches trained on so far."""
        return self._trainer.step

    @step.setter
    def step(self, step: int) -> None:
        self._trainer.step = step

    @property
    def config(self) -> Config:
        return self._trainer.built.config

    @property
    def network(self) -> Any:
        """The torch module or Keras model; on JAX, a copy of the NNX module."""
        return self._trainer.built.learner.view()

    @property
    def optimizer(self) -> Optimizer:
        return self._trainer.built.learner.optimizer

    def build(self, data: Episodes, n_steps: int | None = None) -> None:
        """Fit the scalers and make the network.

        The default optimizer spans `n_steps`, and so does a schedule with `steps: auto`.
        """
        trainer, n_steps = self._trainer, read(n_steps, Period | None, "n_steps")
        if trainer.held:
            raise RuntimeError("the model is built already")
        is_auto = trainer.spec is not None and Plan(trainer.spec, []).auto_units
        if not is_auto and (trainer.spec is None) == (n_steps is None):
            hint = "your own spec has no use for it" if trainer.spec else "pass it, or a spec"
            raise ValueError(f"n_steps is the length of the default optimizer's schedule: {hint}")
        trainer.build(*trainer.prepared(data), n_steps)
        if n_steps:
            trainer.begin_run(n_steps)

    def fit(
        self,
        data: Episodes,
        n_steps: int,
        *,
        n_steps_per_epoch: int = 1000,
        eval_env: Any = None,
        eval_target_return: float | Sequence[float] | None = None,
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
        `logger(row)` every epoch. A damaged checkpoint is passed by, with a warning.

        Under `accumulate`, the last update takes the mean of the gradients that are left. Under
        `moving_average.overwrite_on_finalize`, the weights end as their average. `folder` then also
        gets `unfinished_<step>.safetensors`, the state from before, for a longer run to go on from.

        `eval_env` is played after each epoch, as by `evaluate` with the other `eval_` arguments.
        Checkpoints come every `checkpoint_interval` steps, by default each epoch, and at the end.
        `folder` gets `config.json`; `metrics.csv`, with each epoch's mean `loss` and `return`, its
        last `lr` and `grad_norm`, and the updates `skipped` so far; `timings.csv`;
        `checkpoint_<step>.safetensors`; and with `tensorboard`, both tables as events. The data,
        the environment's spaces and these arguments are checked before the first step.
        """
        arguments = locals()
        options = loop.FitOptions(**{name: arguments[name] for name in loop.FitOptions._fields})
        return loop.fit(self, self._trainer, data, options.checked())

    def update(self, batch: Batch) -> float:
        """Train on one batch. Returns the mean loss of its real steps, from before the update."""
        batch = checked(batch, self.config)
        check_action_range(self.config, batch.actions)
        return self._trainer.update(batch)

    def predict(self, batch: Batch) -> np.ndarray:
        """For each step of each window, the action, or the logits of the discrete actions."""
        outputs = self._trainer.predict(checked(batch, self.config))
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
        return StatefulWrapper(self._trainer, target_return, sampler, averaged)

    def evaluate(
        self,
        env: Any,
        target_return: float | Sequence[float],
        n_episodes: int = 10,
        action_sampler: str | Sampler | None = None,
        *,
        averaged: bool = False,
        seed: int = 0,
    ) -> np.ndarray:
        """The returns of episodes in a gymnasium environment, reset with `seed`, `seed + 1`...

        It may be a vector environment, which gets the seed of each round's first episode. With a
        list of targets, the result has a row for each.
        """
        n_episodes, seed = read(n_episodes, Period, "n_episodes"), read(seed, Count, "seed")
        config, wanted = self.config, rollout.targets(target_return, "target_return")
        rollout.check_environment(env, config, self._trainer.built.scalers)

        def play(target: float) -> np.ndarray:
            sampler = make_sampler(action_sampler, config.discrete, config.seed)
            rollouts = Rollouts(self._trainer, sampler)
            return rollout.play(rollouts, config, env, target, n_episodes, seed)

        with self._weights(averaged):
            returns = np.array([*map(play, wanted)])
        return returns if rollout.is_several(target_return) else returns[0]

    def save_policy(self, path: str | os.PathLike[str], *, averaged: bool = False) -> None:
        """Write `predict`, with its scalers, in a form that runs without optiframe.

        That is a `.pt2` file of `torch.export`, a SavedModel's folder on TensorFlow, or a `.jax`
        file of `jax.export`. It takes the fields of a `Batch` that is `context_size` steps long.
        """
        with self._weights(averaged):
            exporting.write(path, self._trainer.built)

    def _weights(self, averaged: bool) -> contextlib.AbstractContextManager[Any]:
        return self.optimizer.averaged() if averaged else contextlib.nullcontext()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings, scalers, weights and optimizer as one safetensors file."""
        saving.write(path, self._trainer.saved())

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        backend: str | None = None,
        *,
        network: NetworkFactory | None = None,
        device: Any = None,
        names: Names | None = None,
        flatten: Flatten | None = None,
    ) -> "DecisionTransformer":
        """Read a file of `save`, or a checkpoint, or the last whole checkpoint in a folder.

        `backend` defaults to the one that saved it. A network of your own must be passed again.
        For a port of it, `names` and `flatten` are as in `Optimizer.load_state_dict`.
        """
        saved = saving.read(path)
        settings = {name: getattr(saved.config, name) for name in Settings.__struct_fields__}
        backend = backend or saved.optimizer["backend"]
        model = cls(backend, saved.spec, network=network, device=device, **settings)
        model._trainer.restore(saved, names=names, flatten=flatten)
        return model
