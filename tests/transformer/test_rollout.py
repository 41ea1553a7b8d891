import numpy as np
import pytest

import optiframe
from optiframe.transformer import Batch, SoftmaxSampler
from support import transformer as dt

DISCRETE, CONTINUOUS = dt.data(size=3), dt.data(discrete=False, as_tuple=True)
FIRST = (np.ones(3), np.ones((2, 2)))


def scrambled(data, **options):
    model = dt.built(data, **options)
    dt.scramble(model)
    return model


def test_the_wrapper_predicts_from_the_episode_so_far():
    """Past the context and `max_timestep`, from an environment that reuses its arrays."""
    model, rng = scrambled(CONTINUOUS), np.random.default_rng(0)
    vectors, images, rewards = rng.random((15, 3)), rng.random((15, 2, 2)), rng.random(15)
    rewards[0] = 0
    policy, reused = model.as_stateful_wrapper(99), (np.empty(3), np.empty((2, 2)))
    policy.predict(FIRST, 5)
    policy.target_return = 2
    policy.reset()
    actions = np.zeros((15, 2))
    returns, timesteps = 2 - np.cumsum(rewards), np.minimum(np.arange(1, 16), 12)
    for step in range(15):
        reused[0][:], reused[1][:] = vectors[step], images[step]
        action = policy.predict(reused, rewards[step])
        rows = np.arange(max(step - 3, 0), step + 1)[None]
        window = (vectors[rows], images[rows]), actions[rows], returns[rows], timesteps[rows]
        expected = model.predict(Batch(*window, rows >= 0))[0, -1]
        np.testing.assert_allclose(action, expected, rtol=0, atol=1e-6)
        actions[step], action[:] = action, 0


def test_samplers_choose_from_the_logits():
    model, observations = scrambled(DISCRETE), DISCRETE.observations

    def actions(sampler):
        policy = model.as_stateful_wrapper(1, sampler)
        return [policy.predict(observation, 0.1) for observation in observations]

    assert actions("greedy") == actions(lambda logits: logits.argmax())
    assert actions("greedy") == actions(SoftmaxSampler(temperature=1e-9))
    assert actions(None) == actions("softmax") == actions(SoftmaxSampler(seed=0))
    assert actions("greedy") != actions("softmax") != actions(SoftmaxSampler(seed=1))
    assert {type(action) for action in actions("greedy")} == {int}


def test_softmax_draws_in_proportion():
    sampler = SoftmaxSampler(temperature=0.5, seed=0)
    draws = [sampler(1000 + np.log([1, 2, 3])) for _ in range(7000)]
    np.testing.assert_allclose(np.bincount(draws), [500, 2000, 4500], atol=120)


@pytest.mark.long
def test_averaged_weights_act_on_request(framework):
    spec = {"name": "sgd", "lr": 0.5, "moving_average": {"decay": 0.75}}
    model = dt.built(CONTINUOUS, framework, spec)
    start = dt.weights(model)
    dt.fit(model, CONTINUOUS, 1)
    end = dt.weights(model)
    averaged = model.as_stateful_wrapper(1, averaged=True).predict(FIRST)
    np.testing.assert_equal(dt.weights(model), end)
    assert np.abs(model.as_stateful_wrapper(1).predict(FIRST) - averaged).max() > 1e-3
    dt.set_weights(model, {name: 0.75 * start[name] + 0.25 * end[name] for name in end})
    np.testing.assert_allclose(model.as_stateful_wrapper(1).predict(FIRST), averaged, atol=1e-5)


def test_a_refused_step_leaves_the_history_alone():
    model = scrambled(CONTINUOUS)
    policy, undisturbed = model.as_stateful_wrapper(1), model.as_stateful_wrapper(1)
    for arguments, message in [
        ((FIRST[0], 0), "observation: got the shapes"),
        (((FIRST[0] * np.nan, FIRST[1]), 1), "observation: holds nan"),
        ((FIRST, None), "reward: got None"),
    ]:
        with pytest.raises(ValueError, match=message):
            policy.predict(*arguments)
        np.testing.assert_array_equal(policy.predict(FIRST, 1), undisturbed.predict(FIRST, 1))


def test_bad_wrappers_are_refused():
    model = dt.built(CONTINUOUS)
    with pytest.raises(ValueError, match="target_return: got None"):
        model.as_stateful_wrapper(None)
    with pytest.raises(ValueError, match="continuous actions need identity"):
        model.as_stateful_wrapper(1, "greedy")
    with pytest.raises(optiframe.SpecError, match="add moving_average"):
        model.as_stateful_wrapper(1, averaged=True)
    with pytest.raises(ValueError, match=r"sampled action: got shape \(\), expected \(2,\)"):
        model.as_stateful_wrapper(1, np.sum).predict(FIRST)
    with pytest.raises(ValueError, match="temperature: got 0"):
        SoftmaxSampler(0)
