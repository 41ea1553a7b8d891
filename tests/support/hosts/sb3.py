# ruff: noqa: RUF012
import gymnasium
import stable_baselines3

import optiframe_torch
from optiframe_torch.hosts.sb3 import arguments
from support.hosts import Outcome


class Ppo:
    STOCK = {"name": "adam", "eps": 1e-5}
    UPDATES = 16
    algorithm, task, half = stable_baselines3.PPO, "CartPole-v1", 32
    options = {"n_steps": 16, "batch_size": 8, "n_epochs": 2}

    def build(self, spec):
        policy = {"net_arch": [8]}
        if spec is not None:
            policy |= {
                "optimizer_class": optiframe_torch.Optimizer,
                "optimizer_kwargs": {"spec": spec},
            }
        return self.algorithm(
            "MlpPolicy", self.task, 0.01, policy_kwargs=policy, seed=0, device="cpu", **self.options
        )

    def run(self, spec, folder=None):
        model = self.build(spec).learn(self.half)
        if folder:
            self.save(model, folder)
        return self.finish(model)

    def resume(self, spec, folder):
        return self.finish(self.load(folder))

    def save(self, model, folder):
        model.save(folder / "model")

    def load(self, folder):
        return self.algorithm.load(folder / "model", device="cpu")

    def finish(self, model):
        model.set_env(gymnasium.make(self.task))
        model.set_random_seed(1)
        model.learn(self.half, reset_num_timesteps=False)
        return Outcome(list(model.policy.parameters()), self.optimizers(model))

    def optimizers(self, model):
        return [model.policy.optimizer]


class OffPolicy(Ppo):
    STOCK = {"name": "adam"}
    options = {"train_freq": 4, "learning_starts": 0, "batch_size": 8, "buffer_size": 100}

    def save(self, model, folder):
        super().save(model, folder)
        model.save_replay_buffer(folder / "buffer")

    def load(self, folder):
        model = super().load(folder)
        model.load_replay_buffer(folder / "buffer")
        return model


class Dqn(OffPolicy):
    algorithm = stable_baselines3.DQN


class Sac(OffPolicy):
    algorithm, task = stable_baselines3.SAC, "Pendulum-v1"

    def optimizers(self, model):
        return [model.actor.optimizer, model.critic.optimizer]


class AdaptedPpo(Ppo):
    def build(self, spec):
        line = {"schedule": "linear", "peak": 0.1, "steps": "auto", "unit": "timesteps"}
        spec = spec | {"lr": spec["lr"] | {"steps": "auto"}, "clip_norm": line | {"end": 0.05}}
        keywords = arguments(spec, self.algorithm, policy_kwargs={"net_arch": [8]}, **self.options)
        return self.algorithm("MlpPolicy", self.task, seed=0, device="cpu", **keywords)


class AdaptedSac(Sac):
    build = AdaptedPpo.build
