"""A Decision Transformer's whole state, and the steps that change it. Callers check arguments."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from optiframe.base.fields import read_options
from optiframe.checkpoint import state
from optiframe.checkpoint.flattening import Alike, Flatten
from optiframe.checkpoint.names import Names
from optiframe.errors import OptiframeWarning
from optiframe.networks.building import networks_of
from optiframe.spec import Spec
from optiframe.state import run_length
from optiframe.transformer import saving
from optiframe.transformer.batch import Batch, mapped, parts_of
from optiframe.transformer.config import Config, Settings, gpt_recipe, images
from optiframe.transformer.episodes import Episodes
from optiframe.transformer.learner import Learner, NetworkFactory, example_inputs
from optiframe.transformer.scalers import Scalers

_WEIGHTS, _WINDOWS, _DROPOUT = range(3)  # Independent streams of random numbers.


class Built(NamedTuple):
    config: Config
    scalers: Scalers
    learner: Learner


class Trainer:
    """Holds the state behind a `DecisionTransformer`. `held` is None until it has seen data."""

    def __init__(
        self,
        backend: str,
        settings: Settings,
        spec: Spec | None,
        lr: float,
        factory: NetworkFactory | None,
        device: Any,
        scaler_keys: tuple[str, ...],
    ) -> None:
        """Without a spec, it trains with the default recipe, whose peak is `lr`."""
        self.backend, self._networks, self.spec = backend, networks_of(backend), spec
        self._settings, self._lr, self._factory, self._device = settings, lr, factory, device
        self._scaler_keys = scaler_keys
        self.held: Built | None = None
        self.step = 0
        self._recipe_steps: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds its own compiled steps, and loads this one's state."""
        if self.held is None:
            return vars(self)
        learner = self.held.learner
        network = learner.view() if self._networks.copies_networks else None
        return vars(self) | {"held": (self.saved(), learner.runner.frozen, network)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["held"]:
            saved, frozen, network = state["held"]
            self.restore(saved, None if network is None else lambda _: network)
            self.built.learner.runner.freeze(frozen)

    @property
    def built(self) -> Built:
        if self.held is None:
            raise RuntimeError("the model has seen no data yet: call fit or build first")
        return self.held

    def spec_for(self, n_steps: int | None) -> Spec:
        return self.spec or gpt_recipe(self._lr, n_steps or 1)

    def prepared(self, data: Episodes) -> tuple[Config, Scalers]:
        """The model's config and scalers, once `data` is known to fit. Changes nothing."""
        if not isinstance(data, Episodes):
            raise TypeError(f"expected optiframe.Episodes, got a {type(data).__name__}")
        keys = tuple(data.observations) if isinstance(data.observations, dict) else ()
        shapes = {
            "observation_shapes": tuple(x.shape[1:] for x in parts_of(data.observations)),
            "is_tuple": isinstance(data.observations, tuple),
            "observation_keys": keys,
            "discrete": data.discrete,
            "action_size": data.action_size,
        }
        config = read_options(Config, self._settings.to_data() | shapes, "")
        if self._scaler_keys not in ((), config.observation_keys):
            raise ValueError(
                f"observation_scaler: got the keys {[*self._scaler_keys]}, but the observations "
                f"have {[*config.observation_keys] or 'none'}"
            )
        is_listed = len(config.observation_scaler) > 1 and not (self._scaler_keys or self.held)
        if config.observation_keys and is_listed:
            raise ValueError(
                "observation_scaler: the observations are a dict, so give a dict with the keys "
                f"{[*config.observation_keys]}"
            )
        images(config)  # This raises if the convolutions do not fit the images.
        longest = int(data.lengths.argmax())
        if data.lengths[longest] > config.max_timestep:
            raise ValueError(
                f"episode {longest} has {data.lengths[longest]} steps, but max_timestep is "
                f"{config.max_timestep}"
            )
        check_action_range(config, data.actions)
        if self.held is None:
            return config, Scalers.fitted(config, data)
        if data.discrete and data.action_size < self.built.config.action_size:
            del shapes["action_size"]  # Later data need not use every action.
        for name, value in shapes.items():
            if value != (ours := getattr(self.built.config, name)):
                raise ValueError(f"the data has {name}={value}, but the model was built for {ours}")
        return self.held[:2]

    def build(self, config: Config, scalers: Scalers, n_steps: int | None) -> None:
        spec = self.spec_for(n_steps)
        learner = Learner(self._networks, config, spec, self._factory, self._device)
        if self._factory is None:
            learner.initialize(np.random.default_rng(self._seeds(_WEIGHTS)))
        else:
            shape = learner.forward(example_inputs(config)).shape
            if shape != (expected := (1, config.context_size, config.action_size)):
                raise ValueError(f"network: gave shape {shape} for one window, expected {expected}")
        self._recipe_steps = None if self.spec else n_steps
        self.held, self.spec = Built(config, scalers, learner), spec

    def begin_run(
        self, n_steps: int, epochs: int | None = None, done: tuple[int, int] = (0, 0)
    ) -> None:
        """`done` has the steps and the epochs of a run that resumes."""
        storage = self.built.learner.optimizer.driver.storage
        lengths = {"updates": run_length.updates_in(storage.plan, n_steps, closes_window=True)}
        if epochs:
            lengths["epochs"] = epochs
        passed = {"updates": run_length.updates_in(storage.plan, done[0]), "epochs": done[1]}
        run_length.begin(storage, "the Decision Transformer", lengths, passed)

    def _seeds(self, stream: int, rank: int = 0) -> np.random.SeedSequence:
        """All randomness follows from the seed and the step, so a checkpoint holds none of it."""
        return np.random.SeedSequence(self._settings.seed, spawn_key=(stream, self.step, rank))

    def sample(self, data: Episodes) -> Batch:
        rng = np.random.default_rng(self._seeds(_WINDOWS))
        return data.sample(self.built.config.batch_size, self.built.config.context_size, rng)

    def update(self, batch: Batch) -> float:
        config, scalers, learner = self.built
        (rank, processes, *_), real = learner.processes, int(batch.masks.sum())
        if processes > 1:
            if len(batch.masks) < processes:
                raise ValueError(f"{len(batch.masks)} windows are too few for {processes} ranks")
            batch = mapped(lambda x: x[rank::processes], batch)
        # DDP averages the ranks' gradients, whereas their parts of the loss add up.
        weights = (batch.masks * (processes / real)).astype(config.dtype)
        seed = int(self._seeds(_DROPOUT, rank).generate_state(1)[0] >> 1)
        loss = learner.update(scalers.inputs(batch, config), weights, seed)
        if learner.optimizer.driver.plan.units:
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

    def predict(self, batch: Batch) -> np.ndarray:
        config, scalers, learner = self.built
        outputs = learner.forward(scalers.inputs(batch, config))
        return scalers.actions.unscale(outputs).astype(config.dtype) if scalers.actions else outputs

    def saved(self, run: Mapping[str, Any] | None = None) -> saving.Saved:
        config, scalers, learner = self.built
        return saving.Saved(
            config=config,
            scalers=scalers,
            spec=learner.optimizer.spec,
            optimizer=learner.optimizer.state_dict(params=True) | {"backend": self.backend},
            buffers=learner.buffers(),
            own_network=self._factory is not None,
            step=self.step,
            recipe_steps=self._recipe_steps,
            run=run,
        )

    def restore(
        self,
        saved: saving.Saved,
        make: NetworkFactory | None = None,
        names: Names | None = None,
        flatten: Flatten | None = None,
    ) -> None:
        """Load into a new network, so that a failure changes nothing."""
        saved.require_network(self._factory is not None)
        make = make or self._factory
        learner = Learner(self._networks, saved.config, saved.spec, make, self._device)
        saved.require_buffers(learner.buffers())
        if self._factory is None:  # The built-in network flattens alike on every backend.
            flatten = Alike()
        # Under Keras, the optimizer's own backend may be another framework.
        driver, backend = learner.optimizer.driver, self.backend
        state.import_state(driver, backend, saved.optimizer, names, flatten, statistics_follow=True)
        learner.set_buffers(saved.buffers)
        self.held, self.spec = Built(saved.config, saved.scalers, learner), saved.spec
        self.step, self._recipe_steps = saved.step, saved.recipe_steps


def check_action_range(config: Config, actions: np.ndarray) -> None:
    if not (config.discrete or config.action_scaler) and np.abs(actions).max() > 1:
        raise ValueError(
            f"the actions reach {np.abs(actions).max():g}, but the network's tanh ends at 1: "
            "use action_scaler='min_max'"
        )
