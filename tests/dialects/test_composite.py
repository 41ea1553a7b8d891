"""Schedules made of schedules."""

import numpy as np
import pytest

from optiframe import Spec, SpecError
from support import make, run
from support.dialects import rates

FALL = {"schedule": "linear", "peak": 1, "steps": 4}
HALVING = {"schedule": "exponential", "peak": 1, "rate": 0.5}
PARTS = [
    {"schedule": "product", "of": [4, FALL, HALVING]},
    {"schedule": "transformed", "of": [0.5, FALL], "complement": True, "inverse": True, "scale": 3},
    {"schedule": "inverse_time", "peak": 1, "rate": 1},
]
NESTED = {"schedule": "sequence", "of": PARTS, "boundaries": [2, 5], "warmup_steps": 2}
VALUES = [0, 2, 4, 1.5, 6, 4.8, 4, 1, 0.5, 1 / 3]


def test_nested_schedules_are_traced_on_every_backend(backend, float64):
    spec = Spec({"name": "sgd", "lr": NESTED})
    assert Spec(spec.to_dict()) == spec
    optimizer = make(backend, spec, {"w": [0.0]})
    path = [run(optimizer, [{"w": [-1.0]}])["w"].item() for _ in VALUES]
    assert path == pytest.approx(np.cumsum(VALUES), abs=1e-12)


def test_noise_inside_a_sequence_is_the_same_on_every_backend(framework, float64):
    noise = {"schedule": "random", "low": 0.1, "high": 1}
    lr = {"schedule": "sequence", "of": [0.5, noise], "boundaries": [2]}
    optimizer = make(framework, {"name": "sgd", "lr": lr}, {"w": [0.0]})
    expected = 1 + rates({"name": "sgd", "lr": noise}, 3).sum()
    assert run(optimizer, [{"w": [-1.0]}] * 5)["w"] == pytest.approx(expected)


def test_parts_count_in_the_outer_unit():
    lr = {"schedule": "product", "of": [0.5, FALL], "unit": "episodes"}
    optimizer = make("numpy", {"name": "sgd", "lr": lr}, {"w": [0.0]})
    optimizer.advance(episodes=3)
    assert run(optimizer, [{"w": [-1.0]}] * 2)["w"] == 0.25


@pytest.mark.parametrize(
    ("lr", "message"),
    [
        ({"schedule": "product", "of": []}, r"lr\.of: "),
        ({"schedule": "product", "of": [1, -1]}, r"lr\.of\[1\]: "),
        ({"schedule": "product", "of": [FALL | {"unit": "tokens"}]}, "outer schedule"),
        ({"schedule": "sequence", "of": [1, 2], "boundaries": []}, "need 1 boundaries"),
        ({"schedule": "sequence", "of": [1, 2, 3], "boundaries": [4, 4]}, "must increase"),
        ({"schedule": "transformed", "of": [FALL], "inverse": True}, "stays above 0"),
    ],
)
def test_a_bad_composition_is_refused(lr, message):
    with pytest.raises(SpecError, match=message):
        Spec({"name": "sgd", "lr": lr})
