"""The model follows its target. benchmarks/decision_transformer_learning.py runs more seeds."""

import re

import gymnasium
import pytest

from support import transformer as dt

pytestmark = pytest.mark.long

example = dt.example()


def test_cartpole_lasts_as_long_as_it_is_asked_to(framework):
    model = example.train(example.record_cartpole(seed=0), framework, 0, 1000, show_progress=False)
    env = gymnasium.make("CartPole-v1")
    assert model.evaluate(env, 500, action_sampler="greedy").mean() >= 450
    assert 25 <= model.evaluate(env, 40, action_sampler="greedy").mean() <= 60


def test_the_example_follows_its_targets_on_pendulum(tmp_path, capsys):
    plot = tmp_path / "returns.png"
    example.main(["--env", "Pendulum-v1", "--out", str(plot)])
    achieved = dict(re.findall(r"target +(\S+): achieved +(\S+)", capsys.readouterr().out))
    for target in (-1100, -700, -200):  # The data's returns span about -1400 to 0.
        assert abs(float(achieved[str(target)]) - target) < 200
    assert plot.read_bytes().startswith(b"\x89PNG")
