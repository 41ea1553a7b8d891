import math
import pickle

import numpy as np
import pytest

import optiframe
import support
from optiframe import Spec, SpecError
from optiframe.base.ops import NUMPY
from optiframe.schedules import Clock, noise
from support import make, run
from support.schedules import EXAMPLES


def values(schedule, counts):
    return [Spec({"name": "sgd", "lr": schedule}).lr.at(NUMPY, Clock(n)) for n in counts]


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("cosine", {"end": 0.1, "steps": 10}, {0: 1, 5: 0.55, 9: 0.122025, 10: 0.1, 20: 0.1}),
        ("cosine", {"steps": 10, "hold": False}, {10: 0, 15: 0.5, 20: 1}),
        ("cosine", {"steps": 14, "warmup_steps": 4}, {0: 0, 1: 0.25, 4: 1, 9: 0.5, 14: 0}),
        ("constant", {"warmup_steps": 4, "warmup_start": 0.2}, {0: 0.2, 2: 0.6, 9: 1}),
        ("constant", {"warmup_steps": 4, "offset": 1}, {0: 0.25, 3: 1}),
        ("linear", {"end": 3, "steps": 4, "max": 2.5}, {0: 1, 1: 1.5, 9: 2.5}),
        ("polynomial", {"end": 0.2, "steps": 4, "power": 2}, {2: 0.4, 8: 0.2}),
        ("polynomial", {"steps": 4, "cycle": True}, {0: 1, 4: 0, 5: 3 / 8, 8: 0, 9: 0.25}),
        ("exponential", {"rate": 0.25, "period": 2}, {1: 0.5, 4: 0.0625}),
        ("staircase", {"rate": 0.25, "period": 2}, {1: 1, 2: 0.25, 3: 0.25}),
        ("step", {"gamma": 0.5, "period": 3}, {2: 1, 3: 0.5, 6: 0.25}),
        ("step", {"gamma": -0.4, "mode": "additive", "min": 0}, {1: 0.6, 2: 0.2, 3: 0}),
        ("inverse_time", {"rate": 2, "period": 4}, {2: 0.5, 4: 1 / 3}),
        ("inverse_time", {"rate": 2, "period": 4, "staircase": True}, {3: 1, 7: 1 / 3}),
        ("cosine", {"steps": 8, "cycles": 2, "restart": True}, {2: 0.5, 4: 1, 6: 0.5, 8: 0}),
        ("cosine", {"steps": 8, "cycles": 1}, {2: 0.5, 4: 0, 8: 1}),
        ("constant", {"steps": 10, "warmup_ratio": 0.35}, {2: 0.5, 4: 1}),
        ("inverse_sqrt", {"warmup_steps": 4}, {2: 0.5, 4: 1, 16: 0.5}),
        ("inverse_sqrt", {"timescale": 1}, {0: 1, 3: 0.5}),
        ("wsd", {"steps": 10, "decay_ratio": 0.4, "end": 0.2}, {6: 1, 8: 0.6, 10: 0.2, 99: 0.2}),
        ("wsd", {"steps": 10, "decay_steps": 4, "decay_type": "1-sqrt"}, {7: 0.5}),
        (
            "wsd",
            {"steps": 9, "decay_steps": 0, "warmup_steps": 3, "warmup_type": "cosine"},
            {1: 0.25, 8: 1, 9: 0},
        ),
        ("one_cycle", {"steps": 10}, {0: 0.04, 1: 0.52, 2: 1, 9: 4e-6, 20: 4e-6}),
        (
            "one_cycle",
            {"steps": 10, "start": 0.5, "end": 0, "three_phase": True, "anneal_strategy": "linear"},
            {1: 0.75, 3: 0.75, 4: 0.5, 5: 0.4},
        ),
        ("cyclic", {"base": 0, "step_size_up": 2, "step_size_down": 4}, {1: 0.5, 3: 0.75, 8: 1}),
        ("cyclic", {"base": 0, "step_size_up": 1, "mode": "triangular2"}, {1: 1, 3: 0.5}),
        ("cyclic", {"base": 0, "step_size_up": 1, "mode": "exp_range", "gamma": 0.5}, {3: 0.125}),
        ("cosine_restarts", {"period": 4, "end": 0.2}, {2: 0.6, 4: 1, 6: 0.6}),
        (
            "cosine_restarts",
            {"period": 2, "period_factor": 3, "peak_factor": 0.5},
            {2: 0.5, 5: 0.25, 8: 0.25},
        ),
    ],
)
def test_values_worked_out_by_hand(kind, options, expected):
    schedule = {"schedule": kind, "peak": 1, **options}
    assert values(schedule, expected) == pytest.approx(list(expected.values()), abs=5e-7)


def test_piecewise_changes_at_the_boundary():
    schedule = {
        "schedule": "piecewise",
        "boundaries": [3, 5],
        "values": [4, 2, 1],
        "warmup_steps": 2,
    }
    assert values(schedule, range(6)) == [0, 2, 4, 2, 2, 1]


def test_linear_cosine_is_tensorflows():
    import tensorflow as tf

    options = {"peak": 1, "steps": 20, "periods": 1.5, "alpha": 0.2, "beta": 0.1}
    stock = [tf.compat.v1.train.linear_cosine_decay(1.0, n, 20, 1.5, 0.2, 0.1)() for n in range(25)]
    ours = values({"schedule": "linear_cosine", **options}, range(25))
    assert ours == pytest.approx(np.array(stock), abs=1e-6)


def test_noisy_linear_cosine_has_the_stated_variance():
    base = {"peak": 1, "steps": 4000, "periods": 0}
    noisy = {
        "schedule": "noisy_linear_cosine",
        "initial_variance": 4,
        "variance_decay": 0.3,
        **base,
    }
    n = np.arange(4000)
    gap = np.subtract(
        values(noisy, n.tolist()), values({"schedule": "linear_cosine", **base}, n.tolist())
    )
    assert np.var(gap * (1 + n) ** 0.15) == pytest.approx(4, rel=0.08)


def test_noise_is_uniform_independent_and_seeded():
    from scipy import stats

    index = np.arange(50_000)
    draws = noise.uniform(NUMPY, index, 0)
    assert stats.kstest(draws, "uniform").pvalue > 0.01
    assert stats.kstest(noise.normal(NUMPY, index, 0), "norm").pvalue > 0.01
    others = [np.roll(draws, lag) for lag in (1, 2, 256, 2**15)] + [noise.uniform(NUMPY, index, 1)]
    assert max(abs(np.corrcoef(draws, other)[0, 1]) for other in others) < 0.02


def test_random_draws_from_the_stated_distribution():
    uniform = values({"schedule": "random", "low": 2, "high": 3}, range(2000))
    normal = values(
        {"schedule": "random", "distribution": "normal", "mean": 5, "std": 2}, range(2000)
    )
    assert (min(uniform), max(uniform)) == pytest.approx((2, 3), abs=0.01)
    assert (np.mean(normal), np.std(normal)) == pytest.approx((5, 2), abs=0.15)
    assert uniform[:5] != values({"schedule": "random", "low": 2, "high": 3, "seed": 1}, range(5))


@pytest.mark.parametrize("absolute", [False, True])
def test_ornstein_uhlenbeck_is_its_recursion(absolute):
    x, expected = 0.1, []
    for n in range(300):
        expected.append(abs(x) if absolute else x)
        x += 0.3 * (0.1 - x) + 0.2 * noise.normal(NUMPY, n, 4)
    options = {"mean": 0.1, "sigma": 0.2, "theta": 0.3, "seed": 4, "absolute": absolute}
    assert values({"schedule": "ornstein_uhlenbeck", **options}, range(300)) == pytest.approx(
        expected, abs=1e-14
    )


def rates(optimizer, steps, **amounts):
    seen = []
    for _ in range(steps):
        run(optimizer, [{"w": 1.0}])
        seen.append(optimizer.metrics["lr"])
        optimizer.advance(**amounts)
    return seen


@pytest.mark.parametrize("kind", EXAMPLES)
@pytest.mark.parametrize(("bits", "tolerance"), [(64, 1e-15), (32, 3e-8)])
def test_each_backend_gives_the_same_values_also_after_a_resume(backend, kind, bits, tolerance):
    with support.precision(bits):
        optimizer = make(backend, {"name": "sgd", "lr": EXAMPLES[kind]}, {"w": 0.0}, f"float{bits}")
        seen = rates(optimizer, 17)
        state = optimizer.state_dict()
        rates(optimizer, 3)
        optimizer.load_state_dict(state)
        seen += rates(optimizer, 33)
    assert seen == pytest.approx(values(EXAMPLES[kind], range(50)), abs=tolerance)


@pytest.mark.parametrize("unit", ["timesteps", "episodes", "tokens"])
def test_counts_pass_32_bits(backend, unit):
    schedule = {"schedule": "linear", "peak": 1, "steps": 12e9, "unit": unit}
    optimizer = make(backend, {"name": "sgd", "lr": schedule}, {"w": 0.0}, "float32")
    others = {"timesteps": 7, "episodes": 7, "tokens": 7}
    assert rates(optimizer, 4, **others | {unit: 3e9}) == pytest.approx([1, 0.75, 0.5, 0.25])
    assert optimizer.state_dict()["counters"][unit] == 12 * 10**9


@pytest.mark.parametrize("amount", [-1, 0.5, math.nan])
def test_advance_takes_whole_numbers(backend, amount):
    with pytest.raises(ValueError, match="tokens must be a whole number"):
        make(backend, "sgd", {"w": 0.0}, "float32").advance(tokens=amount)


STEP_DOWN = {"schedule": "piecewise", "boundaries": [1], "values": [0.5, 0.25]}


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ({"clip_norm": STEP_DOWN}, 0.25),
        ({"clip_value": STEP_DOWN}, 0.25),
        ({"weight_decay": {"value": STEP_DOWN, "mode": "unscaled"}}, -0.5 * 0.75 - 1),
    ],
)
def test_other_settings_follow_schedules(backend, stage, expected, float64):
    optimizer = make(backend, {"name": "sgd", "lr": 1, **stage}, {"w": 1.0})
    assert run(optimizer, [{"w": 1}] * 2)["w"] == expected


def test_the_average_decay_follows_a_schedule(backend, float64):
    spec = {"name": "sgd", "lr": 1, "moving_average": {"decay": STEP_DOWN}}
    optimizer = make(backend, spec, {"w": 0.0})
    run(optimizer, [{"w": 1}] * 2)
    assert support.to_numpy(optimizer.average)["w"] == 0.25 * -0.5 + 0.75 * -2


@pytest.mark.parametrize(
    "function",
    [lambda n: 0.5 / (n + 1), lambda n: 0.5 if n < 1 else math.sqrt(n) / 4],
    ids=["traceable", "python"],
)
def test_a_callable_runs_but_cannot_be_saved(backend, function, float64, tmp_path):
    spec = Spec({"name": "sgd", "lr": function})
    assert run(make(backend, spec, {"w": 0.0}), [{"w": 1}] * 2)["w"] == -0.75
    with pytest.raises(SpecError, match="lr: a Python callable cannot be saved"):
        spec.save(tmp_path / "spec.json")
    assert list(tmp_path.iterdir()) == []


def test_a_written_rate_replaces_the_peak(backend, float64):
    spec = {"name": "sgd", "lr": {"schedule": "linear", "peak": 1, "steps": 4}}
    optimizer = make(backend, spec, {"w": 0.0})
    rates(optimizer, 1)
    optimizer.lr = 0.1
    assert rates(optimizer, 2) == pytest.approx([0.075, 0.05], abs=1e-15)
    with pytest.warns(optiframe.OptiframeWarning, match="scheduled twice") as caught:
        for rate in (0.2, 0.3, 0.4):
            optimizer.lr = rate
            rates(optimizer, 1)
    assert len(caught) == 1
    fresh = make(backend, spec, {"w": 0.0})
    fresh.load_state_dict(pickle.loads(pickle.dumps(optimizer.state_dict())))
    assert fresh.lr == 0.4
