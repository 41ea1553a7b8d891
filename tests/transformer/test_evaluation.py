"""Several targets, and vector environments."""

import csv

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from support import transformer as dt

TASKS = {"CartPole-v1": (dt.data(), "greedy"), "Pendulum-v1": (dt.data(False, size=1), None)}


def scrambled(name):
    model = dt.built(TASKS[name][0], observation_scaler=None)
    dt.scramble(model)
    return model


def by_hand(model, name, target, seed):
    env, policy = gymnasium.make(name, 15), model.as_stateful_wrapper(target, TASKS[name][1])
    (observation, _), rewards, ends = env.reset(seed=seed), [0.0], ()
    while not any(ends):
        observation, reward, *ends, _ = env.step(policy.predict(observation, rewards[-1]))
        rewards.append(reward)
    return sum(rewards)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("name", TASKS)
def test_each_target_gets_the_same_episodes_in_any_environment(name, mode):
    model, env = scrambled(name), gymnasium.make(name, 15)
    if mode:
        makers = [lambda: gymnasium.make(name, 15)] * 3
        env = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)
    expected = [[by_hand(model, name, target, seed) for seed in range(7, 12)] for target in (-3, 9)]
    assert len({*expected[0]}) > 1
    returns = model.evaluate(env, [-3, 9], 5, TASKS[name][1], seed=7)
    np.testing.assert_allclose(returns, expected, rtol=1e-5)
    assert model.evaluate(env, 9, 2).shape == (2,)


def test_a_later_vector_environment_does_not_change_how_an_earlier_one_resets():
    model, makers = scrambled("CartPole-v1"), [lambda: gymnasium.make("CartPole-v1")] * 3
    env = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=AutoresetMode.DISABLED)
    expected = model.evaluate(env, 9, 3)
    assert len({*expected}) > 1
    env.metadata = gymnasium.vector.SyncVectorEnv(makers).metadata  # As gymnasium 1.2 has it.
    wrapped = gymnasium.vector.VectorWrapper(env)
    np.testing.assert_array_equal(model.evaluate(wrapped, 9, 3), expected)


def test_a_natively_vectorised_environment():
    returns = scrambled("CartPole-v1").evaluate(gymnasium.make_vec("CartPole-v1", 4), 9, 6)
    assert returns.shape == (6,) and returns.min() >= 8


def test_fit_logs_each_target(tmp_path):
    model, env = dt.model(), gymnasium.make_vec("Pendulum-v1", 2, max_episode_steps=5)
    options = {"eval_env": env, "eval_episodes": 2, "n_steps_per_epoch": 1, "folder": tmp_path}
    (row,) = dt.fit(model, TASKS["Pendulum-v1"][0], 1, eval_target_return=[-9, 2.5], **options)
    expected = model.evaluate(env, [-9, 2.5], 2).mean(1)
    assert [row["return"], row["return@-9"], row["return@2.5"]] == [expected[0], *expected]
    assert expected[0] != expected[1]
    dt.fit(model, TASKS["Pendulum-v1"][0], 2, eval_target_return=[4], resume=True, **options)
    first, second = csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines())
    assert (float(first["return@2.5"]), second["return@2.5"]) == (expected[1], "")
    assert second["return@4"] == second["return"]


@pytest.mark.parametrize("targets", [[], [1, 1], [1, None]])
def test_bad_targets_are_refused(targets):
    with pytest.raises(ValueError, match="target_return: got"):
        scrambled("CartPole-v1").evaluate(gymnasium.make("CartPole-v1"), targets)
