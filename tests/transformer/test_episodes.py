import tracemalloc

import numpy as np
import pytest

import optiframe
from support import transformer as dt

TWO = [
    {"observations": [[1.0], [2.0], [3.0]], "actions": [0, 2, 1], "rewards": [1, 10, 100]},
    {"observations": [[4.0], [5.0]], "actions": [1, 1], "rewards": [-1, 0.5]},
]


def assert_same(a, b):
    for name in ("observations", "actions", "returns_to_go", "timesteps", "action_size"):
        np.testing.assert_equal(getattr(a, name), getattr(b, name))


def test_windows_end_at_their_step_and_never_cross_episodes():
    data = optiframe.Episodes(TWO)
    batch = data.windows([0, 2, 4], 3)
    assert batch.observations[..., 0].tolist() == [[0, 0, 1], [1, 2, 3], [0, 4, 5]]
    assert batch.actions.tolist() == [[0, 0, 0], [0, 2, 1], [0, 1, 1]]
    assert batch.returns_to_go.tolist() == [[0, 0, 111], [111, 110, 100], [0, -0.5, 0.5]]
    assert batch.timesteps.tolist() == [[0, 0, 1], [1, 2, 3], [0, 1, 2]]
    assert batch.masks.tolist() == [[0, 0, 1], [1, 1, 1], [0, 1, 1]]
    assert (len(data), data.returns.tolist(), data.action_size) == (2, [111, -0.5], 3)


def test_sampling_is_seeded_and_uniform_over_steps():
    data = optiframe.Episodes(TWO)
    ends = data.sample(10_000, 7, seed=0).observations[:, -1, 0]
    np.testing.assert_allclose(np.bincount(ends.astype(int))[1:], [2000] * 5, atol=150)
    np.testing.assert_equal(data.sample(9, 2, seed=1), data.sample(9, 2, seed=1))


def test_the_data_is_a_copy():
    episode = dt.episodes()[1]
    data = optiframe.Episodes([episode])
    episode["observations"][:] = 0
    assert data.observations.all()


def test_flat_arrays_are_split_at_terminals_and_timeouts():
    episodes = dt.episodes(as_tuple=True)
    whole = optiframe.Episodes(episodes)
    rewards = np.concatenate([episode["rewards"] for episode in episodes])
    terminals, timeouts = np.zeros((2, len(rewards)))
    terminals[[1, 15]] = timeouts[[10, 16]] = 1  # The last episode is left unfinished.
    arrays = (whole.observations, whole.actions, rewards)
    assert_same(optiframe.Episodes.from_arrays(*arrays, terminals, timeouts), whole)
    assert optiframe.Episodes.from_arrays(*arrays, terminals, n_actions=5).action_size == 5
    with pytest.raises(ValueError, match="terminals: expected 29 flags"):
        optiframe.Episodes.from_arrays(*arrays, terminals[1:])


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for authors and links.
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_a_minari_dataset_gives_the_recorded_episodes(name, tmp_path, monkeypatch):
    import gymnasium
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gymnasium.make(name, max_episode_steps=12))
    # Only action 0 occurs, so the number of actions has to come from the dataset's space.
    action = np.float32([0.5]) if name == "Pendulum-v1" else 0
    played = [dt.example().play(env, lambda _: action, seed) for seed in range(3)]
    dataset = env.create_dataset("recorded/tiny-v0")
    if name == "Blackjack-v1":
        for episode in played:
            episode["observations"] = tuple(zip(*episode["observations"], strict=True))
    expected = optiframe.Episodes(played, n_actions=None if name == "Pendulum-v1" else 2)
    assert_same(optiframe.Episodes.from_minari(dataset), expected)
    data = optiframe.Episodes.from_minari("recorded/tiny-v0")
    assert_same(data, expected)
    (row,) = dt.fit(dt.model(), data, 1, eval_env=env.env, eval_target_return=1, eval_episodes=1)
    assert np.isfinite(row["return"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": [0]}, r"episode 1 is ragged: it has 2 rewards, but actions of shape \(1,\)"),
        ({"observations": [[1.0]] * 3}, "episode 1 is ragged.*Leave out the final observation"),
        ({"observations": [[1.0], [1.0, 2.0]]}, "episode 1, observations: ragged"),
        ({"observations": [[1, 2], [3, 4]]}, r"episode 1 has observations of shape \(2,\)"),
        ({"observations": {"a": [1, 2]}}, r"episode 1 has observations of shape {'a': \(\)}"),
        ({"observations": ["a", "b"]}, "observations: expected an array of numbers"),
        ({"observations": [], "actions": [], "rewards": []}, "episode 1 is empty"),
        ({"observations": [[1.0], [np.nan]]}, r"1, observations: holds nan at index \[1, 0\]"),
        ({"rewards": [np.inf, 0]}, "episode 1, rewards: holds inf"),
        ({"rewards": [[1, 2], [3, 4]]}, r"rewards: got shape \(2, 2\)"),
        ({"actions": [0.5, np.nan]}, "episode 1, actions: holds nan"),
        ({"actions": [0.5, 1.0]}, "actions of 1 floats, but episode 0 has .* discrete actions"),
        ({"actions": [[0, 1], [1, 0]]}, "expected one integer per step"),
        ({"actions": [0, -1]}, "actions: got -1, expected whole numbers from 0 to 2"),
    ],
)
def test_a_bad_episode_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        optiframe.Episodes([TWO[0], TWO[1] | change])


def test_bad_collections_are_refused():
    with pytest.raises(ValueError, match="no episodes"):
        optiframe.Episodes([])
    with pytest.raises(ValueError, match=r"episode 0 lacks \['rewards'\]"):
        optiframe.Episodes([{"observations": [1], "actions": [1]}])
    with pytest.raises(TypeError, match="from_arrays"):
        optiframe.Episodes(TWO[0])
    with pytest.raises(ValueError, match="got 2, expected whole numbers from 0 to 1"):
        optiframe.Episodes(TWO, n_actions=2)
    with pytest.raises(ValueError, match="n_actions is for discrete actions"):
        optiframe.Episodes(dt.episodes(discrete=False), n_actions=2)


def test_memory_follows_the_data_and_not_the_context():
    rng = np.random.default_rng(0)
    episode = {"actions": np.zeros(1000, int), "rewards": np.ones(1000)}
    episodes = [episode | {"observations": rng.random((1000, 64), "f4")} for _ in range(200)]
    size = sum(episode["observations"].nbytes for episode in episodes)
    dt.fit(dt.model(), dt.data(), 1)  # Imports are not the subject.
    tracemalloc.start()
    try:
        dt.fit(dt.model(context_size=100, max_timestep=1000), optiframe.Episodes(episodes), 2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size < peak < 1.6 * size
