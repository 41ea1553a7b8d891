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
    """A model that learns from recorded episodes to act so that a return of your choice follows.

    The network is made when the model first sees data, in `fit` or `build`. The scalers are fitted
    on that data too, so everything that you pass or get is in the environment's units.
    [Decision Transformer](../decision-transformer.md) is the guide.

    Args:
        backend: The framework to train on: `"torch"`, `"keras"` or `"jax"`.
        optimizer: The optimizer's [spec](../spec.md). None is the GPT recipe: AdamW with betas
            (0.9, 0.95), clipping at norm 1, and a weight decay of 0.1 that spares biases, norms and
            embeddings. In your own spec, a schedule with the unit `tokens` or `timesteps` counts
            the real steps of each batch.
        lr: The peak learning rate of the GPT recipe. None is 6e-4. The rate warms up over 5% of the
            first `fit`, follows a cosine down to a tenth of the peak, and stays there. With
            `optimizer`, put the rate in the spec instead.
        context_size: The number of steps in a window, which is how much of an episode the model
            sees at once.
        width: The size of each token's embedding.
        layers: The number of transformer blocks. They are pre-norm blocks, with an MLP of four
            times the width.
        heads: The number of attention heads. It must divide `width`.
        batch_size: The number of windows in each batch of `fit`. Under torchrun, it is the total
            over all ranks.
        max_timestep: The largest timestep that has an embedding. No episode in the data may be
            longer. When the model acts in a longer episode, the timestep stays at this value.
        encoder_units: The sizes of hidden layers that read the flattened observation before it is
            embedded.
        encoder_convolutions: Convolutions for images, as a list with (filters, kernel size, stride)
            for each layer. They use no padding. `"nature"` is the three layers of the Nature DQN.
            Each array of an observation that has three axes gets convolutions of its own.
        image_channels: Whether an image's axis of channels is `"first"` or `"last"`. None takes the
            shorter of those two axes.
        activation: `"relu"` or `"gelu"`, for the MLPs, the convolutions and the encoder's layers.
        embedding_activation: `"tanh"` to apply tanh to the tokens' embeddings, or None.
        position_encoding: `"timestep"` adds the embedding of each step's own timestep. `"global"`
            adds the embedding of the window's last timestep, and one of the place in the window.
        attention_dropout: The dropout rate of the attention weights.
        residual_dropout: The dropout rate of the output of each attention layer and each MLP.
        embedding_dropout: The dropout rate of the embedded tokens.
        observation_scaler: `"standard"` scales each feature to a mean of 0 and a standard deviation
            of 1. `"min_max"` scales it to [-1, 1], `"pixel"` divides it by 255, and None leaves it
            as it is. For a scaler for each array, give a list if observations are tuples, and a
            dict if they are dicts.
        action_scaler: `"min_max"` scales continuous actions to [-1, 1], which is the range of the
            network's tanh. None is for actions that lie in that range already.
        reward_scale: The factor by which returns-to-go are multiplied for the network. None picks
            the factor that gives the data's returns-to-go a root mean square of 1.
        dtype: `"float32"` or `"float64"`. For float64, JAX needs its x64 mode, and Keras needs its
            TensorFlow backend.
        seed: Decides the built-in network's initial weights and the batches, which are the same on
            every backend. It also decides the dropout.
        network: A function that takes a `Config` and returns
            [a network of your own](../decision-transformer.md#your-own-network), or None for the
            built-in network. On Keras and JAX, copying or pickling the model calls the function
            again, so it must make new layers each time.
        device: A torch device, or None for the CPU. Under torchrun, `"cuda"` is the rank's own GPU.
            Keras and JAX use their default device, and take only None.

    Raises:
        SpecError: A setting or the spec is invalid, both `optimizer` and `lr` are given, or a
            schedule has the unit `episodes`.
        ValueError: The backend is unknown, or cannot train networks.
        ImportError: The backend's framework is not installed.

    Examples:
        >>> import optiframe
        >>> episode = {"observations": [[0.0], [1.0]], "actions": [0, 1], "rewards": [1, 1]}
        >>> data = optiframe.Episodes([episode])
        >>> model = optiframe.DecisionTransformer(lr=0.01, context_size=2, width=8, layers=1)
        >>> history = model.fit(data, n_steps=30, show_progress=False)
        >>> policy = model.as_stateful_wrapper(target_return=2, action_sampler="greedy")
        >>> policy.predict([0.0]), policy.predict([1.0], reward=1)
        (0, 1)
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
        """The number of batches that the model has been trained on, by `fit` and by `update`."""
        return self._trainer.step

    @step.setter
    def step(self, step: int) -> None:
        self._trainer.step = step

    @property
    def config(self) -> Config:
        """The model's settings together with the shapes of its data, as a `Config`.

        Raises:
            RuntimeError: The model has seen no data yet. Call `fit` or `build` first.
        """
        return self._trainer.built.config

    @property
    def network(self) -> Any:
        """The torch module or Keras model that is trained. On JAX, it is a copy of the NNX module.

        Raises:
            RuntimeError: The model has seen no data yet. Call `fit` or `build` first.
        """
        return self._trainer.built.learner.view()

    @property
    def optimizer(self) -> Optimizer:
        """The `optiframe.Optimizer` that trains the network, for example to read its `metrics`.

        Raises:
            RuntimeError: The model has seen no data yet. Call `fit` or `build` first.
        """
        return self._trainer.built.learner.optimizer

    def build(self, data: Episodes, n_steps: int | None = None) -> None:
        """Fit the scalers and make the network, for a training loop of your own.

        `fit` builds the model by itself. Call `build` only if you train with `update`.

        Args:
            data: The episodes that decide the scalers and the shapes of observations and actions.
            n_steps: The number of batches that you will train on, which is the length of the
                schedule. It is required for the default optimizer and for a spec with
                `steps: auto`. For any other spec it must be None.

        Raises:
            RuntimeError: The model is built already.
            ValueError: `n_steps` is missing or has no use, or the data does not fit the settings.
                For example, an episode is longer than `max_timestep`.
            TypeError: `data` is not an `Episodes`.
            SpecError: The spec needs the loss, as L-BFGS does.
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
        """Train on batches of windows that are sampled from recorded episodes.

        The data, the environment's spaces and the arguments are checked before the first step.
        Under the spec's `accumulate`, the last update takes the mean of the gradients that are
        left. Under `moving_average.overwrite_on_finalize`, the run ends on the averaged weights.

        Args:
            data: The episodes to learn from.
            n_steps: The number of batches to train on. A resumed run counts the batches that it has
                had already.
            n_steps_per_epoch: The number of batches in an epoch. Each epoch ends with an evaluation
                and a row of metrics. The last epoch may be shorter.
            eval_env: A Gymnasium environment or vector environment to play in after each epoch, as
                `evaluate` does. None skips the evaluation.
            eval_target_return: The return to ask the model for in `eval_env`, or a list of returns.
                It is required with `eval_env`.
            eval_episodes: The number of episodes to play for each target.
            eval_action_sampler: How the evaluation chooses actions, as in `as_stateful_wrapper`.
            eval_averaged: Whether the evaluation uses the optimizer's averaged weights.
            folder: A folder for the run's settings, metrics and checkpoints, or None to write
                nothing. [The guide](../decision-transformer.md#logs-and-checkpoints) lists the
                files.
            checkpoint_interval: The number of batches between two checkpoints in `folder`. None is
                once for each epoch. A checkpoint is also written at the end.
            resume: Whether to go on from the last checkpoint in `folder`, if it has one. A damaged
                checkpoint is passed over with a warning, and the one before it is used.
            tensorboard: Whether to write the metrics and timings to `folder` as TensorBoard events
                too. It needs the `tensorboard` package.
            logger: A function that is called as `logger(row)` with each epoch's metrics.
            callback: A function that is called as `callback(model, epoch, step)` after each batch.
                `epoch` counts from 1, and `step` is the model's `step`.
            show_progress: Whether to show a progress bar.

        Returns:
            A dict of metrics for each epoch, including the epochs from before a resume. It has
            `epoch`, `step`, the mean `loss`, the last update's `lr` and `grad_norm`, and the number
            of updates `skipped` so far. `time_sample`, `time_update`, `time_evaluate` and
            `time_total` are in seconds. With `eval_env`, `return` is the mean return for the first
            target, and a list of targets adds a key such as `return@50` for each.

        Raises:
            ValueError: The data or the environment does not fit the model, or an argument lacks the
                `eval_env`, `eval_target_return` or `folder` that it needs.
            TypeError: `data` is not an `Episodes`, or `eval_env` is not a Gymnasium environment.
            FileExistsError: `folder` holds a run already, and `resume` is false.
            CheckpointError: The run in `folder` cannot be resumed. It had other data, settings or
                another spec, it has had more than `n_steps` batches, or every checkpoint is
                damaged.
            SpecError: A count is not a whole number >= 1, or the spec needs the loss. It is also
                raised for `eval_averaged` without an average, and for `folder` with a spec that
                holds a Python function.
            NonFiniteError: A gradient was NaN or infinite under `on_nonfinite: raise`, or
                `max_skips` times in a row.

        Examples:
            >>> import optiframe
            >>> episode = {"observations": [[0.0], [1.0]], "actions": [0, 1], "rewards": [1, 1]}
            >>> data = optiframe.Episodes([episode])
            >>> model = optiframe.DecisionTransformer(context_size=2, width=8, layers=1)
            >>> history = model.fit(data, n_steps=5, n_steps_per_epoch=2, show_progress=False)
            >>> [row["step"] for row in history]
            [2, 4, 5]
        """
        arguments = locals()
        options = loop.FitOptions(**{name: arguments[name] for name in loop.FitOptions._fields})
        return loop.fit(self, self._trainer, data, options.checked())

    def update(self, batch: Batch) -> float:
        """Train on one batch, in a training loop of your own.

        A step's loss is the cross-entropy for a discrete action. For a continuous action, it is the
        squared error of the scaled action, summed over the action's components.

        Args:
            batch: The windows to train on, such as those from `Episodes.sample`. They may have at
                most `context_size` steps. Under torchrun, pass the same batch on every rank.

        Returns:
            The mean loss of the batch's real steps, from before the update.

        Raises:
            RuntimeError: The model has seen no data yet. Call `build` first.
            TypeError: `batch` is not a `Batch`.
            ValueError: The batch does not fit the model. For example, an array has another shape, a
                value is NaN, or a timestep or a discrete action is out of range.
            NonFiniteError: A gradient was NaN or infinite under `on_nonfinite: raise`, or
                `max_skips` times in a row.
        """
        batch = checked(batch, self.config)
        check_action_range(self.config, batch.actions)
        return self._trainer.update(batch)

    def predict(self, batch: Batch) -> np.ndarray:
        """Predict the action at every step of every window in a batch.

        To act in an environment one step at a time, use `as_stateful_wrapper` instead.

        Args:
            batch: The windows, which may have at most `context_size` steps.

        Returns:
            An array shaped (windows, steps, `action_size`). It holds continuous actions in the
            environment's units, or the logits of discrete actions.

        Raises:
            RuntimeError: The model has seen no data yet. Call `fit` or `build` first.
            TypeError: `batch` is not a `Batch`.
            ValueError: The batch does not fit the model.
        """
        outputs = self._trainer.predict(checked(batch, self.config))
        return outputs[:, -np.shape(batch.masks)[1] :]

    def as_stateful_wrapper(
        self,
        target_return: float,
        action_sampler: str | Sampler | None = None,
        *,
        averaged: bool = False,
    ) -> StatefulWrapper:
        """Make a policy that acts one step at a time and remembers the episode so far.

        Args:
            target_return: The return to ask the model for, in the environment's units.
            action_sampler: How the network's output becomes an action. Discrete actions take
                `"softmax"`, which draws one, or `"greedy"`, which takes the most likely one.
                Continuous actions take `"identity"`. A function from one step's output to an
                action, such as a `SoftmaxSampler`, works too. None is `"softmax"` or `"identity"`.
            averaged: Whether to act with the optimizer's averaged weights.

        Returns:
            A policy with `predict(observation, reward)` and `reset()`. It always uses the model's
            current weights.

        Raises:
            RuntimeError: The model has seen no data yet. Call `fit` or `build` first.
            ValueError: The sampler does not suit the actions, or `target_return` is not finite.
            SpecError: `averaged` is true, but the optimizer keeps no average.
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
        """Play episodes in a Gymnasium environment, and return their returns.

        Continuous actions are clipped to the environment's action space.

        Args:
            env: An environment from `gymnasium.make` or `gymnasium.make_vec`. A vector environment
                plays in rounds whose episodes all start together.
            target_return: The return to ask the model for, or a list of different returns.
            n_episodes: The number of episodes to play for each target.
            action_sampler: How the network's output becomes an action, as in `as_stateful_wrapper`.
            averaged: Whether to act with the optimizer's averaged weights.
            seed: The episodes are reset with `seed`, `seed + 1` and so on. A vector environment is
                reset with the seed of each round's first episode.

        Returns:
            An array with the return of each episode. For a list of targets, the array has a row for
            each target.

        Raises:
            RuntimeError: The model has seen no data yet. Call `fit` or `build` first.
            TypeError: `env` is not a Gymnasium environment.
            ValueError: The environment's spaces do not fit the data, or a target or the sampler is
                invalid.
            SpecError: `averaged` is true, but the optimizer keeps no average.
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
        """Export `predict` with its scalers, in a form that runs without optiframe.

        The exported function takes the five fields of a `Batch` that is `context_size` steps long.
        [The guide](../decision-transformer.md#exporting) shows how to load and call it.

        Args:
            path: Where to write. On torch it is a `.pt2` file of `torch.export`, and on JAX a
                `.jax` file of `jax.export`. On TensorFlow it is a SavedModel's folder, whose name
                has no file extension. Keras takes the form of the framework that it runs on.
            averaged: Whether to export the optimizer's averaged weights.

        Raises:
            RuntimeError: The model has seen no data yet. Call `fit` or `build` first.
            ValueError: The extension of `path` is not the one for this backend.
            SpecError: `averaged` is true, but the optimizer keeps no average.
        """
        with self._weights(averaged):
            exporting.write(path, self._trainer.built)

    def _weights(self, averaged: bool) -> contextlib.AbstractContextManager[Any]:
        return self.optimizer.averaged() if averaged else contextlib.nullcontext()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings, scalers, weights and optimizer state to one safetensors file.

        `load` reads the file on any backend.

        Args:
            path: The file to write.

        Raises:
            RuntimeError: The model has seen no data yet. Call `fit` or `build` first.
            SpecError: The spec holds a Python function, which cannot be saved.
        """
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
        """Make a model from a saved file, on the backend that saved it or on another one.

        Args:
            path: A file that `save` wrote, a checkpoint that `fit` wrote, or the `folder` of a run.
                From a folder, the last checkpoint that is not damaged is read.
            backend: `"torch"`, `"keras"` or `"jax"`. None is the backend that saved the file.
            network: The function that makes your own network. It is required if the saved model had
                one, and must be None otherwise.
            device: A torch device, or None for the CPU. Keras and JAX take only None.
            names: For a port of your own network, a dict from the saved name of a parameter or
                layer to its name here. `"in_order"` accepts a pairing by position.
                [Checkpoints](../checkpoints.md#how-parameters-are-matched) has the rules.
            flatten: For a layer of your own network that follows a flattened feature map, the map's
                saved shape and the order of its axes here, as in `Optimizer.load_state_dict`.

        Returns:
            The model, which can act or train on.

        Raises:
            CheckpointError: The file is damaged, is not a Decision Transformer's, or comes from a
                newer release. It is also raised if `network` is missing or does not fit the file.
            FileNotFoundError: There is no such file, or the folder holds no checkpoint.

        Examples:
            >>> import optiframe
            >>> episode = {"observations": [[0.0], [1.0]], "actions": [0, 1], "rewards": [1, 1]}
            >>> model = optiframe.DecisionTransformer(context_size=2, width=8, layers=1)
            >>> history = model.fit(optiframe.Episodes([episode]), 2, show_progress=False)
            >>> model.save("model.safetensors")
            >>> optiframe.DecisionTransformer.load("model.safetensors").step
            2
        """
        saved = saving.read(path)
        settings = {name: getattr(saved.config, name) for name in Settings.__struct_fields__}
        backend = backend or saved.optimizer["backend"]
        model = cls(backend, saved.spec, network=network, device=device, **settings)
        model._trainer.restore(saved, names=names, flatten=flatten)
        return model
