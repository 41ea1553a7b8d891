"""TD3 (Fujimoto et al. 2018) swings up a pendulum. Its target networks are the moving averages."""

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

import optiframe

ACTOR = {"name": "adam", "lr": 3e-3, "moving_average": {"decay": 0.98}}
# The actor learns in every second update, and only then do the targets move.
CRITIC = {"name": "adam", "lr": 3e-3, "moving_average": {"decay": 0.98, "every": 2}}
RANDOM_STEPS, DISCOUNT = 1000, 0.98


def mlp(inputs: int, *last: nn.Module) -> nn.Module:
    layers = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    return nn.Sequential(*layers, *last)


class Twins(nn.ModuleList):
    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        return torch.stack([critic(torch.cat([state, action], -1)) for critic in self])


def main(steps: int = 7000, seed: int = 0) -> tuple[float, float]:
    """The mean return of five episodes, before and after training."""
    torch.manual_seed(seed)
    actor, critics = mlp(3, nn.Tanh()), Twins([mlp(4), mlp(4)])
    actor_opt, critic_opt = optiframe.to_torch(ACTOR, actor), optiframe.to_torch(CRITIC, critics)

    def learn(batch: Tensor, with_actor: bool) -> None:
        state, action, reward, after = batch.split([3, 1, 1, 3], -1)
        with torch.no_grad():
            noise = (0.2 * torch.randn_like(action)).clamp(-0.5, 0.5)
            next_action = (functional_call(actor, actor_opt.average, after) + noise).clamp(-1, 1)
            values = functional_call(critics, critic_opt.average, (after, next_action))
        critic_opt.zero_grad()
        (critics(state, action) - reward - DISCOUNT * values.amin(0)).square().mean().backward()
        critic_opt.step()
        if with_actor:
            actor_opt.zero_grad()
            (-critics(state, actor(state))[0].mean()).backward()
            actor_opt.step()

    def act(state: np.ndarray, noise: float) -> np.ndarray:
        return (actor(torch.tensor(state)).detach() + noise * torch.randn(1)).clamp(-1, 1).numpy()

    def episode(seed: int) -> float:
        state, total = env.reset(seed=seed)[0], 0.0
        for _ in range(200):
            state, reward, *_ = env.step(2 * act(state, 0.0))
            total += reward
        return total

    env, replay = gymnasium.make("Pendulum-v1"), torch.empty(steps, 8)
    before = np.mean([episode(1000 + n) for n in range(5)])
    state = env.reset(seed=seed)[0]
    for step in range(steps):
        action = act(state, 1.0 if step < RANDOM_STEPS else 0.1)
        after, reward, _, is_cut, _ = env.step(2 * action)
        replay[step] = torch.tensor([*state, *action, reward / 10, *after])
        state = env.reset()[0] if is_cut else after
        if step >= RANDOM_STEPS:
            learn(replay[torch.randint(step + 1, (128,))], with_actor=step % 2 == 1)
    return float(before), float(np.mean([episode(1000 + n) for n in range(5)]))


if __name__ == "__main__":
    print("mean return: {:.0f} before, {:.0f} after".format(*main()))
