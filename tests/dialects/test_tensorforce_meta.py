"""Tensorforce's meta-optimizers. The expected steps are worked out by hand from its source."""

import numpy as np
import pytest

from optiframe import OptiframeWarning, Spec, SpecError, from_native, to_stock
from support import make
from support.losses import on_a_parabola

OLD, NEW = "tensorforce", "tensorforce0.6"
SGD = {"optimizer": "sgd", "gradient_norm_clipping": None}
INNER = {"type": "sgd", "learning_rate": 0.25, "gradient_norm_clipping": None}
FALLING = {
    "type": "piecewise_constant",
    "unit": "updates",
    "boundaries": [0],
    "values": [0.25, 0.125],
}


@pytest.mark.parametrize(
    ("dialect", "config", "end"),
    [
        (OLD, SGD | {"learning_rate": 0.25, "multi_step": 2}, 0.25),
        (OLD, SGD | {"learning_rate": FALLING, "multi_step": 2}, 0.25),
        (NEW, {"type": "multi_step", "optimizer": INNER, "num_steps": 3}, 0.125),
        # 0.5 clips each step, and 0.6 their sum.
        (OLD, SGD | {"learning_rate": 0.25, "multi_step": 2, "clipping_threshold": 0.25}, 0.5),
        (NEW, SGD | {"learning_rate": 0.25, "multi_step": 2, "clipping_threshold": 0.25}, 0.75),
        (
            NEW,
            {"type": "clipping_step", "optimizer": INNER, "threshold": 0.125, "mode": "value"},
            0.875,
        ),
        # The step is -4, and the shares are 1, 3/4, 9/16 and so on.
        (NEW, SGD | {"learning_rate": 2, "linesearch_iterations": 1}, 1 - 4 * 0.75**2),
        (NEW, SGD | {"learning_rate": 2, "linesearch_iterations": 9}, 1 - 4 * 0.75**5),
        (
            NEW,
            SGD | {"learning_rate": 2, "linesearch_iterations": 9, "doublecheck_update": True},
            1,
        ),
        (
            NEW,
            SGD | {"learning_rate": 2, "linesearch_iterations": 9, "clipping_threshold": 0.5},
            0.5,
        ),
        (NEW, SGD | {"learning_rate": 2, "doublecheck_update": True}, 1),
        (NEW, SGD | {"learning_rate": 0.75, "doublecheck_update": True}, -0.5),
        # The shares 1, 3/4, 5/8 and 9/16 gain -8, -6, -5 and -4.5 times what is expected.
        (OLD, SGD | {"learning_rate": 2, "optimizing_iterations": 3}, -1.25),
    ],
)
def test_a_call_on_a_parabola(dialect, config, end):
    assert on_a_parabola({"dialect": dialect, **config})[1] == end


@pytest.mark.parametrize(("dialect", "divergence"), [(OLD, 0.04), (NEW, 0.04**2)])
def test_the_natural_gradients_rate_is_the_divergence_or_its_root(dialect, divergence):
    optimizer = make(
        "numpy", {"dialect": dialect, "type": "natural_gradient", "learning_rate": 0.04}, {"w": 0}
    )
    optimizer.minimize(
        lambda p: (p["w"], {"w": 1.0}), divergence=lambda p: (3 * p["w"] ** 2, {"w": 6 * p["w"]})
    )
    assert optimizer.params["w"] == pytest.approx(-np.sqrt(divergence / 3), rel=1e-4)


def test_a_scheduled_root_is_squared():
    rate = FALLING | {"unit": "episodes"}
    spec = Spec({"dialect": NEW, "optimizer": "natural_gradient", "learning_rate": rate})
    assert (spec.lr.unit, spec.lr.nominal) == ("episodes", 0.25**2)


@pytest.mark.parametrize(
    ("agent", "expected"),
    [
        (
            {"agent": "ppo", "subsampling_fraction": 0.2, "optimization_steps": 5},
            {
                "name": "adam",
                "lr": 3e-4,
                "multi_step": {"steps": 5},
                "subsample": {"fraction": 0.2, "replace": True},
            },
        ),
        (
            {"agent": "ppo", "subsampling_fraction": 64, "multi_step": 1},
            {"lr": 1e-3, "multi_step": None, "subsample": {"rows": 64}},
        ),
        (
            {"agent": "trpo", "critic_network": None, "entropy_regularization": 0},
            {"lr": 1e-3, "damping": 1e-3, "line_search": {"accept": "ratio", "trials": 11}},
        ),
        (
            {"agent": "trpo", "subsampling_fraction": 0.5},
            {"lr": 1e-4, "damping": 0.1, "line_search": {"accept": "best", "trials": 12}},
        ),
    ],
)
def test_the_agents_make_their_optimizers(agent, expected):
    data = from_native(agent).to_dict()
    for key, value in expected.items():
        assert data[key] == (data[key] | value if isinstance(value, dict) else value), key


@pytest.mark.parametrize(
    ("dialect", "config"),
    [
        (
            OLD,
            {
                "optimizer": "adam",
                "multi_step": 3,
                "subsampling_fraction": 0.5,
                "clipping_threshold": 0.1,
            },
        ),
        (
            NEW,
            {
                "optimizer": "evolutionary",
                "num_samples": 3,
                "multi_step": 2,
                "clipping_threshold": 0.1,
            },
        ),
        (
            NEW,
            {
                "optimizer": "natural_gradient",
                "learning_rate": 0.25,
                "subsampling_fraction": 8,
                "linesearch_iterations": 3,
                "doublecheck_update": True,
            },
        ),
    ],
)
def test_they_go_back_out(dialect, config):
    spec = Spec({"dialect": dialect, **config})
    with pytest.warns(OptiframeWarning, match="random draws"):
        assert Spec({"dialect": dialect, **to_stock(spec, dialect)}) == spec


def around(kind, inner, **keywords):
    return {"type": kind, "optimizer": inner, **keywords}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "synchronization"}, "moving_average"),
        ({"type": "plus", "optimizer1": INNER, "optimizer2": INNER}, "adds the steps of two"),
        (
            around("subsampling_step", around("multi_step", INNER, num_steps=2), fraction=0.5),
            "subsampling_step around multi_step",
        ),
        (around("multi_step", SGD | {"multi_step": 2}, num_steps=2), "this config has two"),
        (around("multi_step", INNER), "num_steps"),
        (around("optimizing_step", INNER, ls_mode="linear"), "^ls_mode"),
        (SGD | {"optimizing_iterations": 2, "clipping_threshold": 1.0}, "^clipping_step"),
    ],
)
def test_what_a_spec_cannot_follow_is_refused(config, message):
    with pytest.raises(SpecError, match=message):
        Spec({"dialect": OLD, **config})
