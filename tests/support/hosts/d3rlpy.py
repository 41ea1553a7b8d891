# ruff: noqa: RUF012
import d3rlpy
import numpy as np

from optiframe_torch.hosts.d3rlpy import SpecFactory
from support.hosts import Outcome

ENCODER = d3rlpy.models.VectorEncoderFactory([8])


def dataset(discrete):
    rng = np.random.default_rng(0)
    return d3rlpy.dataset.MDPDataset(
        rng.normal(size=(60, 3)).astype("float32"),
        rng.integers(2, size=60) if discrete else rng.uniform(-1, 1, (60, 2)).astype("float32"),
        rng.normal(size=60),
        np.arange(60) % 10 == 9,
    )


class Dqn:
    STOCK = {"name": "adam"}
    UPDATES = 16
    discrete = True

    def config(self, factory):
        return d3rlpy.algos.DQNConfig(
            learning_rate=0.01,
            optim_factory=factory,
            encoder_factory=ENCODER,
            target_update_interval=4,  # d3rlpy's own step count restarts on loading.
        )

    def optimizers(self, modules):
        return [modules.optim.optim]

    def fit(self, algo, seed):
        d3rlpy.seed(seed)
        quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
        algo.fit(dataset(self.discrete), n_steps=8, n_steps_per_epoch=8, **quiet)
        optimizers = self.optimizers(algo.impl.modules)
        return Outcome([p for o in optimizers for p in o.param_groups[0]["params"]], optimizers)

    def run(self, spec, folder=None):
        factory = d3rlpy.optimizers.AdamFactory() if spec is None else SpecFactory(spec)
        algo = self.config(factory).create()
        self.fit(algo, 0)
        if folder:
            algo.save(folder / "algo.d3")
        return self.fit(algo, 1)

    def resume(self, spec, folder):
        return self.fit(d3rlpy.load_learnable(folder / "algo.d3"), 1)


class Iql(Dqn):
    """Its critic's optimizer gets two networks."""

    discrete = False

    def config(self, factory):
        return d3rlpy.algos.IQLConfig(
            actor_learning_rate=0.01,
            critic_learning_rate=0.02,
            actor_optim_factory=factory,
            critic_optim_factory=factory,
            actor_encoder_factory=ENCODER,
            critic_encoder_factory=ENCODER,
            value_encoder_factory=ENCODER,
        )

    def optimizers(self, modules):
        return [modules.actor_optim.optim, modules.critic_optim.optim]
