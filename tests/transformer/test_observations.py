"""Observations that are dicts, and images under convolutions."""

import gymnasium
import numpy as np
import pytest

import optiframe
import support
from optiframe.transformer.config import NATURE, images
from support import transformer as dt

SEEING = dt.seeing()
SAVED = support.ROOT / "tests/data/decision-transformer-2.safetensors"


def test_a_dict_trains_as_the_tuple_of_its_sorted_keys():
    tuples = dt.episodes(as_tuple=True)
    dicts = [
        x | {"observations": dict(zip("ba", x["observations"][::-1], strict=True))} for x in tuples
    ]
    by_key = dt.model(observation_scaler={"b": "pixel", "a": "min_max"})
    by_place = dt.model(observation_scaler=["min_max", "pixel"])
    dt.fit(by_key, optiframe.Episodes(dicts), 3)
    dt.fit(by_place, optiframe.Episodes(tuples), 3)
    dt.assert_same_weights(by_key, by_place)
    vector, image = (x[0] for x in tuples[0]["observations"])
    acted = by_key.as_stateful_wrapper(1, np.argmax).predict({"b": image, "a": vector})
    assert acted == by_place.as_stateful_wrapper(1, np.argmax).predict((vector, image))
    with pytest.raises(ValueError, match=r"got the keys \['a', 'c'\], but the data has the keys"):
        by_key.as_stateful_wrapper(1).predict({"a": vector, "c": image})
    with pytest.raises(ValueError, match="got no dict"):
        by_key.predict(optiframe.Episodes(tuples).sample(2, 4))


def test_every_way_to_write_dicts_gives_the_same_data():
    rest = {"actions": [0, 1], "rewards": [1.0, 2.0]}
    columns = {"x": [1.0, 2.0], "arm": {"angle": [[3.0], [4.0]]}}
    steps = [{"x": 1.0, "arm": {"angle": [3.0]}}, {"arm": {"angle": [4.0]}, "x": 2.0}]
    for data in (
        optiframe.Episodes([rest | {"observations": columns}]),
        optiframe.Episodes([rest | {"observations": steps}]),
        optiframe.Episodes.from_arrays(columns, *rest.values(), [0, 1]),
    ):
        np.testing.assert_equal(data.observations, {"arm/angle": [[3], [4]], "x": [1, 2]})
    with pytest.raises(ValueError, match=r"episode 0, observation 1: got the keys \['x'\]"):
        optiframe.Episodes([rest | {"observations": [steps[0], {"x": 2.0}]}])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minaris_dicts_and_an_environment_with_them(tmp_path, monkeypatch):
    import minari

    def make():
        env = gymnasium.make("CartPole-v1", max_episode_steps=5)
        return gymnasium.wrappers.TimeAwareObservation(env, flatten=False)

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(make())
    env.reset(seed=0)
    for action in (0, 1, 0, 1, 0):
        env.step(action)
    data = optiframe.Episodes.from_minari(env.create_dataset("recorded/timed-v0"))
    assert data.observations["time"].ravel().tolist() == [0, 1, 2, 3, 4]
    model = dt.built(data)
    assert model.evaluate(gymnasium.vector.SyncVectorEnv([make] * 2), 5, 2).tolist() == [5, 5]


def convolved(weights, name, image):
    """From (channels, height, width), pixel by pixel."""
    for layer, (_, size, stride) in enumerate(dt.CONVOLUTIONS):
        kernel, bias = (weights[f"{name}.{layer}.{x}"] for x in ("weight", "bias"))
        rows, columns = (range(0, n - size + 1, stride) for n in image.shape[1:])
        sums = [
            [(kernel * image[:, i : i + size, j : j + size]).sum((1, 2, 3)) + bias for j in columns]
            for i in rows
        ]
        image = np.maximum(sums, 0).transpose(2, 0, 1)
    return image.transpose(1, 2, 0).ravel()


def worked(weights, config):
    """The outputs for the first window of four steps."""
    seen = SEEING.observations
    features = [
        np.r_[
            convolved(weights, "images.0", seen["camera"][i].transpose(2, 0, 1) / 255),
            convolved(weights, "images.1", seen["map"][i] / 255),
            seen["speed"][i],
        ]
        for i in range(4)
    ]
    returns = SEEING.returns_to_go[:4]
    return dt.reference(weights, config, features, SEEING.actions[:4], returns, [1, 2, 3, 4])


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.long] * (x != "torch")) for x in support.BACKENDS[1:]],
)
def test_convolutions_are_those_worked_in_numpy_and_learn(name, float64):
    model = dt.built(SEEING, name, **dt.FOR_SEEING, **dt.NO_DROPOUT, dtype="float64")
    weights, batch = dt.scramble(model), SEEING.windows([3], 4)
    np.testing.assert_allclose(model.predict(batch)[0], worked(weights, model.config), atol=1e-10)
    model.update(batch)
    assert all((dt.weights(model)[x] != weights[x]).any() for x in weights if "images" in x)


@pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")
@pytest.mark.parametrize("name", ["torch", pytest.param("jax", marks=pytest.mark.long)])
def test_format_2_still_loads(name):
    model = optiframe.DecisionTransformer.load(SAVED, name)
    expected = worked(dt.weights(model), model.config)
    np.testing.assert_allclose(model.predict(SEEING.windows([3], 4))[0], expected, atol=1e-5)
    assert (model.step, model.config.observation_keys) == (2, ("camera", "map", "speed"))
    if name == "torch":
        dt.fit(model, SEEING, 1)


def of_shape(*shape):
    episode = {
        "observations": np.zeros((2, *shape), np.uint8),
        "actions": [0, 1],
        "rewards": [0, 1],
    }
    return optiframe.Episodes([episode])


@pytest.mark.parametrize("shape", [(4, 84, 84), (84, 84, 4)])
def test_the_atari_encoder_has_its_3136_features(shape):
    model = dt.built(of_shape(*shape), encoder_convolutions="nature")
    assert model.config.encoder_convolutions == NATURE
    assert dt.weights(model)["observation.weight"].shape == (8, 3136)
    assert dt.weights(model)["images.0.0.weight"].std() == pytest.approx(
        (3 * 256) ** -0.5, rel=0.05
    )


def test_image_channels_settles_a_cube():
    options = {"encoder_convolutions": [(2, 2, 1)]}
    with pytest.raises(ValueError, match=r"shape \(3, 3, 3\) does not tell"):
        dt.built(of_shape(3, 3, 3), **options)
    for place in ("first", "last"):
        config = dt.built(of_shape(3, 3, 3), image_channels=place, **options).config
        assert images(config)[0].channels_first == (place == "first")


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (of_shape(8, 8), {"encoder_convolutions": "nature"}, "an axis of 1"),
        (of_shape(1, 9, 9), {"encoder_convolutions": "nature"}, "1 x 1 pixels are left"),
        (SEEING, {"encoder_convolutions": "impala"}, "one of nature"),
        (SEEING, {"observation_scaler": ["pixel", "pixel", None]}, "give a dict with the keys"),
        (SEEING, {"image_channels": "last"}, "needs encoder_convolutions"),
        (SEEING, {"observation_scaler": {"camera": "pixel"}}, r"got the keys \['camera'\]"),
    ],
)
def test_what_does_not_fit_is_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        dt.built(data, **options)
