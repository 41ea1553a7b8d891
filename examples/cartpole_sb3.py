"""Stable-Baselines3's PPO learns CartPole with Ranger, and plays with the averaged weights."""

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from optiframe_torch.hosts.sb3 import arguments

RANGER = {"name": "ranger", "lr": 1e-2, "clip_norm": 0.5, "moving_average": {"decay": 0.95}}


def main(seed: int = 0) -> tuple[float, float]:
    """The mean return of ten episodes, before and after training. The most possible is 500."""
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", n_envs=8, seed=seed),
        n_steps=64,
        batch_size=128,
        gamma=0.98,
        gae_lambda=0.8,
        seed=seed,
        device="cpu",
        **arguments(RANGER, PPO),
    )

    def score(seed: int) -> float:
        with model.policy.optimizer.averaged():
            env = make_vec_env("CartPole-v1", n_envs=10, seed=seed)
            return float(evaluate_policy(model, env, deterministic=False)[0])

    before = score(seed + 1000)
    while model.num_timesteps < 100_000 and score(seed + 2000) <= 450:
        model.learn(5120, reset_num_timesteps=False)
    return before, score(seed + 1000)


if __name__ == "__main__":
    print("mean return: {:.0f} before, {:.0f} after".format(*main()))
