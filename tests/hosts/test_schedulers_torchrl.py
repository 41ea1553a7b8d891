"""The schedulers on a real prioritized replay buffer, and against TorchRL's own."""

import pytest
import torch
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.data.replay_buffers import scheduler as theirs
from torchrl.data.replay_buffers.samplers import PrioritizedSampler, prioritized

from optiframe import schedulers as ours
from support import torchrl_trees

PRIORITIES = torch.tensor([1.0, 4.0, 16.0, 64.0])


@pytest.fixture(scope="module", autouse=True)
def segment_trees():
    module = torchrl_trees.load()
    with pytest.MonkeyPatch.context() as patch:
        for name in (f"{kind}SegmentTreeFp{bits}" for kind in ("Min", "Sum") for bits in (32, 64)):
            patch.setattr(prioritized, name, getattr(module, name))
        yield


def filled_buffer(alpha=1.0, beta=0.5):
    sampler = PrioritizedSampler(4, alpha=alpha, beta=beta)
    buffer = ReplayBuffer(storage=LazyTensorStorage(4), sampler=sampler, batch_size=200)
    buffer.update_priority(buffer.extend(torch.arange(4)), PRIORITIES)
    return buffer


@pytest.mark.parametrize("number", [float, torch.tensor])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LinearScheduler", {"final_value": 1.0, "num_steps": 4}),
        ("StepScheduler", {}),
        ("StepScheduler", {"gamma": 0.2, "n_steps": 2, "mode": "additive", "max_value": 1.0}),
        ("StepScheduler", {"gamma": -0.2, "mode": "additive", "min_value": 0}),
        ("LambdaScheduler", {"lambda_fn": lambda n: 1 / n, "min_value": 0.2, "max_value": 0.9}),
    ],
)
def test_torchrls_arguments_give_torchrls_values(name, options, number):
    buffers = [filled_buffer(), filled_buffer()]
    for buffer in buffers:
        buffer.sampler.beta = number(0.5)
    both = [
        library.SchedulerList([getattr(library, name)(obj=buffer, param_name="beta", **options)])
        for library, buffer in zip((ours, theirs), buffers, strict=True)
    ]
    for _ in range(7):
        for schedulers in both:
            schedulers.step()
        found, expected = (buffer.sampler.beta for buffer in buffers)
        assert type(found) is type(number(0.5))
        assert float(found) == pytest.approx(float(expected), abs=1e-7)


def test_annealing_reaches_the_samples_and_resumes():
    def annealed(buffer):
        alpha = ours.StepScheduler(buffer, "alpha", gamma=0.5, n_steps=2)
        return ours.SchedulerList([alpha, ours.LinearScheduler(buffer.sampler, "beta", 1, 4)])

    first = annealed(filled_buffer())
    for _ in range(3):
        first.step()
    torch.save(first.state_dict(), "schedulers.pt")
    second = annealed(buffer := filled_buffer())
    second.load_state_dict(torch.load("schedulers.pt", weights_only=True))
    for alpha, beta in [(0.5, 0.875), (0.25, 1.0)]:
        torch.manual_seed(0)
        items, info = buffer.sample(return_info=True)
        assert len(items.unique()) == 4
        torch.testing.assert_close(info["priority_weight"], PRIORITIES[items] ** (-alpha * beta))
        second.step()
