"""DQN with a hard target and ReDo (Sokar et al. 2023) balances a pole. It plots `watch`'s rows."""

import gymnasium
import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

import optiframe

TARGET = {"decay": 0, "every": 100}  # The average is the target network.
SPEC = {"name": "adam", "lr": 2e-3, "clip_norm": 10.0, "moving_average": TARGET}


@torch.no_grad()
def redo(net: nn.Sequential, optimizer: torch.optim.Optimizer, states: Tensor) -> int:
    """Draw the dormant units of the second layer anew, and silence their outputs."""
    activity = net[:4](states).mean(0)
    dormant = activity <= 0.1 * activity.mean()
    fresh = nn.Linear(64, 64)
    net[2].weight[dormant], net[2].bias[dormant] = fresh.weight[dormant], 0
    net[4].weight[:, dormant] = 0
    optimizer.reset(mask={"2": dormant, "4.weight": dormant[None]}, parts=["slots", "count"])
    return int(dormant.sum())


def main(steps: int = 5000, seed: int = 0, plot: str = "redo.png") -> tuple[list[int], int]:
    """The length of each episode, and how many units were drawn anew."""
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    optimizer = optiframe.to_torch(SPEC, net)
    env, replay = gymnasium.make("CartPole-v1"), torch.empty(steps, 11)
    state, lengths, recycled, watched = torch.tensor(env.reset(seed=seed)[0]), [0], 0, {}
    for step in range(steps):
        explores = torch.rand(()) < max(1 - step / 2000, 0.02)
        action = int(torch.randint(2, ()) if explores else net(state).argmax())
        after, reward, fell, is_cut, _ = env.step(action)
        replay[step] = torch.tensor([*state, action, reward, not fell, *after])
        lengths[-1] += 1
        if fell or is_cut:
            after = env.reset()[0]
            lengths.append(0)
        state = torch.tensor(after)

        batch = replay[torch.randint(step + 1, (128,))]
        states, actions, rewards, goes_on, afters = batch.split([4, 1, 1, 1, 4], -1)
        later = torch.func.functional_call(net, optimizer.average, afters).amax(-1, keepdim=True)
        values = net(states).gather(-1, actions.long())
        optimizer.zero_grad()
        nn.functional.smooth_l1_loss(values, rewards + 0.99 * goes_on * later).backward()
        if step % 100 != 50:
            optimizer.step()
        else:
            with optiframe.watch(optimizer) as watched[step]:
                optimizer.step()
        if step % 1000 == 999 and step < steps - 1:
            recycled += redo(net, optimizer, states)

    figure, panels = plt.subplots(1, 3, figsize=(12, 3.2), layout="constrained")
    for axes, column in zip(panels, ("grad_norm", "update_norm", "weight_norm"), strict=True):
        for name in ("0.weight", "2.weight", "4.weight"):
            axes.plot([*watched], [getattr(x[name], column) for x in watched.values()], label=name)
        axes.set(title=column, xlabel="update", yscale="log")
    panels[-1].legend()
    figure.savefig(plot)
    return lengths[:-1], recycled


if __name__ == "__main__":
    lengths, recycled = main()
    print(f"episodes: {lengths[:5]} at first, {lengths[-5:]} at last; {recycled} units drawn anew")
