"""The jobs are in tests/support/hosts."""

import pytest

from support import EXHAUSTIVE, hosts

TORCH = [
    "d3rlpy:Dqn",
    "d3rlpy:Iql",
    "sb3:Ppo",
    "sb3:Dqn",
    "sb3:Sac",
    "mushroom:Dqn",
    "torchrl:Dqn",
    "tianshou:Dqn",
    "skrl:Ppo",
    "lightning:Automatic",
    "lightning:Manual",
    "transformers:Instance",
    "transformers:Factory",
]
ADAPTED = [
    "transformers:Adapted",
    "transformers:AdaptedPeft",
    "lightning:Adapted",
    "sb3:AdaptedPpo",
    "sb3:AdaptedSac",
]
OTHERS = ["keras:Keras3", "keras:TfKeras", "flax:Linen", "flax:Nnx"]
RESUMED = [*OTHERS, "keras:TfKerasH5"] if EXHAUSTIVE else ["keras:Keras3", "flax:Linen"]


@pytest.mark.parametrize("job", TORCH + OTHERS)
def test_an_equal_spec_gives_the_weights_of_the_stock_run(job):
    hosts.check_stock_run(job)


@pytest.mark.parametrize(
    "jobs",
    [[*TORCH, "torchrl:DqnInTheOlderFormat", *ADAPTED], [*RESUMED, "keras:Adapted"]],
    ids=["torch", "keras and flax"],
)
def test_the_full_chain_resumes_in_a_new_process(jobs, tmp_path, subtests):
    hosts.check_resuming(jobs, tmp_path, subtests)
