"""adaptive_clip, centralize, cautious, clip_update and gradient_noise."""

import functools

import numpy as np
import optax
import pytest
import torch

import optiframe
from optiframe import OptiframeWarning, SpecError
from support import make, run
from support.problem import FURTHER_STAGES, draw, relative_error
from support.stock import optax_run

pytestmark = pytest.mark.usefixtures("float64")
SHAPES = {"w": (5, 7), "b": (7,), "conv": (3, 2, 4, 5)}
ADAMW = {"name": "adamw", "lr": 0.05, "weight_decay": 0.2}
SGD = {"name": "sgd", "lr": 1}
adamw = functools.partial(optax.adamw, 0.05, weight_decay=0.2)


def difference(spec, stock):
    start, grads = draw(8, SHAPES)
    return relative_error(run(make("numpy", spec, start), grads), stock(start, grads), start)


@pytest.mark.parametrize(
    ("stage", "before", "after"),
    [
        (
            {"adaptive_clip": {"value": 0.5, "eps": 2, "bare_outputs": "last"}},
            optax.adaptive_grad_clip(0.5, 2),
            None,
        ),
        ({"centralize": {"bare_outputs": "first"}}, optax.centralize(), None),
        ({"clip_update": 0.3}, None, optax.clip_by_global_norm(0.3)),
        ({"clip_update": {"value": 0.03, "mode": "value"}}, None, optax.clip(0.03)),
        ({"clip_update": {"value": 0.03, "mode": "rms"}}, None, optax.clip_by_block_rms(0.03)),
    ],
)
def test_they_follow_optax(stage, before, after):
    stock = optax_run(optax.chain(*filter(None, (before, adamw(), after))))
    assert difference(ADAMW | stage, stock) < 1e-12 < 1e-2 < difference(ADAMW, stock)


@pytest.mark.parametrize(
    ("stage", "end"),
    [
        ({"clip_update": {"value": 2.5, "mode": "norm"}}, [[1.5, 2], [4, 3]]),
        ({"adaptive_clip": {"value": 0.5, "bare_outputs": "first"}}, [[1.5, 2], [4, 3]]),
        ({"adaptive_clip": {"value": 0.25 * 2**0.5, "per_tensor": True}}, [[1.5, 2], [4, 3]]),
        ({"centralize": {"bare_outputs": "last"}}, [[1.5, 2], [5.5, 5]]),
        ({"centralize": {"exclude": "w"}}, [[0, 0], [4, 3]]),
        ({"adaptive_clip": {"exclude": ["kernel"]}}, [[0, 0], [4, 3]]),
    ],
)
def test_by_hand(stage, end):
    optimizer = make("numpy", SGD | stage, {"w": [[3, 4], [4, 3]]})
    np.testing.assert_allclose(run(optimizer, [{"w": [[3, 4], [0, 0]]}])["w"], end)


@pytest.mark.parametrize(("eps", "moved"), [(1e-3, 4), (0.5, 2)])
def test_cautious_by_hand(eps, moved):
    optimizer = make("numpy", SGD | {"cautious": {"eps": eps}}, {"w": [0] * 4})
    assert run(optimizer, [{"w": [-1, 0, 0, 0]}])["w"].tolist() == [moved, 0, 0, 0]


@pytest.mark.parametrize("stage", ["adaptive_clip", "centralize"])
def test_a_guess_at_the_outputs_is_said_aloud(stage):
    with pytest.warns(OptiframeWarning, match=f"{stage}: .* which axis of w holds the outputs"):
        make("numpy", SGD | {stage: True}, {"w": np.ones((2, 3)), "b": np.ones(3)})


def test_centralize_spares_what_it_would_stop_from_learning():
    model = torch.nn.Sequential(torch.nn.Linear(1, 3), torch.nn.LayerNorm((2, 3)))
    assert {*optiframe.to_torch(SGD | {"centralize": True}, model).paths().values()} == {"one-pass"}


def noise(options, steps=3, size=2**16):
    optimizer = make(
        "numpy", SGD | {"gradient_noise": options}, {"a": np.zeros(size), "b": np.zeros(size)}
    )
    ends = [run(optimizer, [{"a": np.zeros(size), "b": np.zeros(size)}]) for _ in range(steps)]
    return np.diff([np.concatenate([*end.values()]) for end in ends], axis=0, prepend=0)


def test_the_noise_has_the_size_of_optaxs():
    stock, zeros = optax.add_noise(0.3, 0.8, 0), np.zeros(2**17)
    state = stock.init(zeros)
    for ours in noise({"eta": 0.3, "gamma": 0.8}):
        theirs, state = stock.update(zeros, state)
        assert ours.std() == pytest.approx(float(theirs.std()), rel=0.01)


def test_the_noise_is_normal_and_independent():
    first, second = noise({"eta": 1, "gamma": 0}, 2)
    (other_seed,) = noise({"eta": 1, "seed": 1}, 1)
    shares = [(first < x).mean() for x in (-3, -2, -1, 0, 1, 2, 3)]
    expected = [0.00135, 0.02275, 0.15866, 0.5, 0.84134, 0.97725, 0.99865]
    np.testing.assert_allclose(shares, expected, atol=0.004)
    others = [second, other_seed, *(np.roll(first, by) for by in (1, 2, 64, 4096, 2**16))]
    for power in (1, 2):
        assert np.abs(np.corrcoef(first**power, np.array(others) ** power)[0, 1:]).max() < 0.015


@pytest.mark.long
def test_real_layers_get_the_same_numbers_in_each_frameworks_layout():
    report = optiframe.check_parity(
        ADAMW | dict.fromkeys(FURTHER_STAGES, True) | {"clip_update": 0.2}, steps=4
    )
    assert report.differences.keys() == {"torch", "keras", "jax"}


@pytest.mark.parametrize(
    ("stage", "passes"),
    [
        ({"gradient_noise": True}, "one-pass"),
        ({"clip_update": {"value": 1, "mode": "value"}}, "one-pass"),
        ({"clip_update": {"value": 1, "mode": "rms"}}, "2 passes: sum, update"),
        ({"clip_update": 1}, "2 passes: total, update"),
        ({"cautious": True}, "2 passes: sum, update"),
        ({"adaptive_clip": {"per_tensor": True}}, "2 passes: sum, update"),
    ],
)
def test_the_passes_of_each_stage(stage, passes):
    assert {*optiframe.to_torch(ADAMW | stage, torch.nn.Linear(3, 2)).paths().values()} == {passes}


@pytest.mark.parametrize("stage", [{"cautious": True}, {"clip_update": 1}])
def test_a_rule_with_its_own_average_refuses_another_step(stage):
    with pytest.raises(SpecError, match="own average would not follow"):
        optiframe.Spec({"name": "asgd"} | stage)
