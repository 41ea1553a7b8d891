"""Small inputs whose right values were worked out by hand, on every backend."""

import warnings

import numpy as np
import pytest

import optiframe
from support import make, run, to_numpy

TWO_RATES = {"schedule": "piecewise", "boundaries": [1], "values": [0.1, 0.01]}
RMSPROP = {"name": "rmsprop", "lr": 0.1, "alpha": 0.99, "eps": 0.01}
DECAYING = {"name": "sgd", "lr": 0.1, "momentum": 0.5}


def sgd(**stages):
    return {"name": "sgd", "lr": 1, **stages}


@pytest.mark.parametrize(
    ("spec", "start", "grads", "expected"),
    [
        ({"name": "adam", "lr": 0.1, "eps": 0.1}, 0, [1], -0.090909),
        ({"name": "adam", "lr": 0.1, "eps": 0.1, "eps_mode": "raw"}, 0, [1], -0.024025),
        (RMSPROP, 0, [0.1], -0.5),
        (RMSPROP | {"eps_mode": "inside"}, 0, [0.1], -0.099504),
        (sgd(lr=TWO_RATES, momentum=0.9), 0, [1, 1], -0.119),
        (sgd(lr=TWO_RATES, momentum=0.9, lr_in_momentum=True), 0, [1, 1], -0.2),
        ({"name": "nadam", "lr": 0.1}, 0, [1], -0.105645),
        ({"name": "nadam", "lr": 0.1, "momentum_decay": 1}, 0, [1], -0.106279),
        ({"name": "nadam", "lr": 0.1, "constant_momentum": True}, 0, [1], -0.147368),
        ({"name": "adamw", "lr": 0.1, "weight_decay": 0.01}, 1, [0], 0.999),
        ({"name": "adamw", "lr": 0, "weight_decay": 0.01}, 1, [0], 1),
        ({"name": "adamw", "lr": 0.1, "weight_decay": {"mode": "unscaled"}}, 1, [0], 0.99),
        (DECAYING | {"weight_decay": {"value": 1, "mode": "l2"}}, 1, [0, 0], 0.76),
        (DECAYING | {"decoupled_weight_decay": 1}, 1, [0, 0], 0.81),
        (sgd(clip_norm=1, weight_decay={"value": 1, "mode": "l2"}), 2, [5], -1),
        (sgd(clip_norm={"value": 1, "eps": 1}), 0, [3], -0.75),
        (sgd(clip_value=0.5), 0, [3, -0.25, -2], 0.25),
        (sgd(maximize=True, decoupled_weight_decay=0.5), 1, [2], 2.5),
        (sgd(lr=0.1, decoupled_weight_decay=0.1, accumulate=2), 1, [1, 3], 0.79),
        (sgd(clip_norm=1.5, accumulate=2), 0, [1, 3], -1.5),
        (
            sgd(momentum=0.5, lookahead={"period": 2, "step_size": 1, "reset_state": True}),
            0,
            [1] * 3,
            -3.5,
        ),
        (sgd(moving_average={"decay": 0.5, "overwrite_every": 2}), 0, [1] * 3, -2.25),
        ({"name": "ftrl", "lr": 0}, 1, [1], 1),
    ],
)
def test_one_weight(backend, spec, start, grads, expected):
    result = run(make(backend, spec, {"w": start}), [{"w": g} for g in grads])
    assert result["w"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("per_tensor", "expected"), [(False, [-0.6, -0.8]), (True, [-1, -1])])
def test_clipping_by_norm(backend, per_tensor, expected):
    optimizer = make(
        backend, sgd(clip_norm={"value": 1, "per_tensor": per_tensor}), {"a": 0, "b": 0}
    )
    result = run(optimizer, [{"a": 3, "b": 4}])
    assert [result["a"], result["b"]] == pytest.approx(expected, abs=1e-15)
    assert optimizer.metrics == {"step": 1, "lr": 1, "grad_norm": 5, "skipped": 0}


def test_lookahead_also_across_a_reload(backend):
    spec = sgd(lookahead={"period": 2, "step_size": 0.5})
    optimizer = make(backend, spec, {"w": 0})
    assert [run(optimizer, [{"w": 1}])["w"] for _ in range(3)] == [-1, -1, -2]
    fresh = make(backend, spec, {"w": -2})
    fresh.load_state_dict(optimizer.state_dict())
    assert fresh.metrics["step"] == 3
    assert run(fresh, [{"w": 1}])["w"] == run(optimizer, [{"w": 1}])["w"] == -2


@pytest.mark.parametrize(
    ("options", "accumulate", "expected"),
    [
        ({"decay": 0.5}, 1, -0.125 * -8 + 0.125 * 7 + 0.25 * 6 + 0.5 * 5),
        ({"decay": 0.5, "init": "first"}, 1, 8 - 2.25),
        ({"decay": 0.5, "init": "first"}, 2, 8 - 2.25),
        ({"decay": 0.5, "init": "zero"}, 1, 4.875),
        ({"decay": 0.5, "init": "zero", "debias": True}, 1, 4.875 / 0.875),
        ({"decay": 0.5, "start_step": 2}, 1, 5.5),
        ({"equal_weight": True}, 1, 6),
        ({"decay": 0.2, "dynamic_decay": True}, 1, 0.2 * (7.1 * 2 / 11 + 6 * 9 / 11) + 0.8 * 5),
    ],
)
def test_the_average_of_7_6_5_from_8(backend, options, accumulate, expected):
    optimizer = make(backend, sgd(moving_average=options, accumulate=accumulate), {"w": 8})
    run(optimizer, [{"w": 1}] * 3 * accumulate)
    assert to_numpy(optimizer.average)["w"] == pytest.approx(expected, abs=1e-14)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_parameters_have_float32_state(framework, dtype, float64):
    spec = sgd(momentum=1e-9, lookahead={"step_size": 1}, moving_average={"decay": 0.999})
    optimizer = make(framework, spec, {"w": [1.0]}, dtype)
    assert run(optimizer, [{"w": [-1]}] + [{"w": [0]}] * 999)["w"] == 2
    assert to_numpy(optimizer.average)["w"] == pytest.approx(1.6323, abs=1e-4)
    slots = optimizer.state_dict()["params"]["w"]["slots"]
    slots.pop("weight_remainder", None)
    assert {name: x.dtype for name, x in slots.items()} == dict.fromkeys(
        ["momentum_buffer", "slow", "average"], np.float32
    )


def test_averaged_swaps_in_and_back_at_any_step(backend):
    optimizer = make(backend, sgd(lr=0.1, moving_average=True), {"w": [0.3, 0.7]}, "float32")
    for _ in range(3):
        training, average = to_numpy(optimizer.params), to_numpy(optimizer.average)
        with pytest.raises(RuntimeError, match="inside"), optimizer.averaged():
            np.testing.assert_equal(to_numpy(optimizer.params), average)
            run(optimizer, [{"w": [1, 2]}])
        np.testing.assert_equal(to_numpy(optimizer.params), training)
        run(optimizer, [{"w": [1, 2]}])
    assert average["w"][0] != training["w"][0]


def test_averaged_needs_an_average(backend):
    with (
        pytest.raises(optiframe.SpecError, match="add moving_average"),
        make(backend, "sgd", {"w": 0}).averaged(),
    ):
        pass


def test_weights_set_from_outside(backend):
    optimizer = make(backend, sgd(lookahead={"period": 1}, moving_average=True), {"w": 0})
    optimizer.params = {"w": np.array(10.0)}  # Before the first step, these are the initial ones.
    assert run(optimizer, [{"w": 0}])["w"] == 10
    optimizer.params = {"w": np.array(100.0)}
    optimizer.resync()
    assert run(optimizer, [{"w": 0}])["w"] == to_numpy(optimizer.average)["w"] == 100


def test_groups(backend):
    groups = [
        {"match": "encoder", "lr_scale": 0.5},
        {"match": "*.frozen", "frozen": True},
        {"match": "re:own$", "weight_decay": 0.2},
        {"match": ["signed"], "rule": "lion"},
    ]
    names = ["encoder/w", "encoder/own", "encoder/frozen", "encoders", "signed"]
    spec = sgd(
        groups=groups, decoupled_weight_decay=0.1, clip_norm=4
    )  # The frozen one is not counted.
    result = run(make(backend, spec, dict.fromkeys(names, 1)), [dict.fromkeys(names, 2)])
    assert [result[name] for name in names] == pytest.approx([-0.05, -0.1, 1, -1.1, -0.1])


@pytest.mark.parametrize(
    ("spec", "group", "expected"),
    [
        ({"decoupled_weight_decay": {"value": 0.1, "exclude": "bias"}}, {"weight_decay": 0.5}, 0.5),
        ({}, {"rule": "adamw"}, 1),
        (
            {"weight_decay": {"value": 0.1, "mode": "l2"}},
            {"rule": "adamw", "weight_decay": 0.25},
            0.75,
        ),
    ],
)
def test_whose_weight_decay_a_group_has(spec, group, expected):
    optimizer = make("numpy", sgd(groups=[{"match": "bias", **group}], **spec), {"b": [1]})
    assert run(optimizer, [{"b": [0]}])["b"] == expected


def test_a_pattern_that_matches_nothing_is_refused(backend):
    with pytest.raises(optiframe.SpecError, match=r"'biases' matches no.*Did you mean 'bias'"):
        make(backend, {"name": "adamw", "weight_decay": {"exclude": "biases"}}, {"w": [0]})


def test_a_parameter_without_a_gradient_is_left_alone(backend):
    spec = {"name": "adamw", "lookahead": {"period": 2}, "moving_average": True}
    optimizer = make(backend, spec, {"a": 1, "b": 1})
    before = run(optimizer, [{"a": 1, "b": 1}]), optimizer.state_dict()["params"]["b"]
    after = run(optimizer, [{"a": 1, "b": None}, {"a": 1}])
    assert after["a"] < before[0]["a"]
    np.testing.assert_equal(
        (after["b"], optimizer.state_dict()["params"]["b"]), (before[0]["b"], before[1])
    )


def test_accumulation_remembers_who_had_a_gradient(backend):
    optimizer = make(
        backend, sgd(accumulate=2, decoupled_weight_decay=0.5), dict.fromkeys("abc", 2)
    )
    result = run(optimizer, [{"a": 1, "b": 4}, {"a": 1}, {"a": 1}, {"a": 1}])
    assert [result[name] for name in "abc"] == [-1, -1, 2]


CHAIN = {
    "name": "nadam",
    "lr": TWO_RATES,
    "clip_norm": 1,
    "lookahead": {"period": 2},
    "moving_average": True,
}


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("mode", ["skip", "raise"])
def test_a_non_finite_gradient_changes_nothing(backend, mode, bad, skip_warning):
    good = {"a": 1, "b": 2}
    clean, optimizer = (make(backend, CHAIN | {"on_nonfinite": mode}, good) for _ in range(2))
    run(optimizer, [good])
    with skip_warning if mode == "skip" else pytest.raises(optiframe.NonFiniteError):
        run(optimizer, [{"a": bad, "b": 1}])
    np.testing.assert_equal(run(optimizer, [good]), run(clean, [good, good]))
    np.testing.assert_equal(optimizer.state_dict()["params"], clean.state_dict()["params"])
    assert optimizer.metrics == clean.metrics | {"skipped": 1}


def test_a_bad_micro_batch_costs_one_update(backend, skip_warning):
    optimizer = make(backend, sgd(accumulate=2), {"w": 0})
    with skip_warning:
        assert run(optimizer, [{"w": g} for g in (np.nan, 1, 1, 3)])["w"] == -2


def test_ignore_lets_nan_through(backend):
    with warnings.catch_warnings():
        warnings.simplefilter("error", optiframe.OptiframeWarning)
        result = run(make(backend, sgd(on_nonfinite="ignore"), {"w": [0, 0]}), [{"w": [np.nan, 1]}])
    np.testing.assert_equal(result["w"], [np.nan, -1])


def test_lazyadam_leaves_zero_rows_of_a_table_alone(backend):
    start = dict.fromkeys(["embedding", "kernel"], np.zeros((2, 2)))
    optimizer = make(backend, {"name": "lazyadam", "lr": 1, "eps": 0}, start)
    result = run(optimizer, [dict.fromkeys(start, g) for g in ([[1, 1], [1, 1]], [[1, 0], [0, 0]])])
    np.testing.assert_allclose(result["embedding"], [[-2, -1.670058], [-1, -1]], atol=1e-6)
    np.testing.assert_allclose(result["kernel"][1], -1.670058, atol=1e-6)


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"a": [1, 1], "b": [1]}, "gradient of b has shape"),
        ({"a": [1, 1], "c": [1, 1]}, "hold 'c'"),
    ],
)
def test_bad_gradients_change_nothing(backend, grads, message):
    optimizer = make(backend, "sgd", {"a": [0, 0], "b": [0, 0]})
    run(optimizer, [{"a": [0, 0], "b": [0, 0]}])
    with pytest.raises(ValueError, match=message):
        run(optimizer, [grads])
    assert optimizer.metrics["step"] == 1
    assert not to_numpy(optimizer.params)["a"].any()


def test_minimize(backend):
    def loss(params, target):
        w = params["w"]
        gap = {"keras": lambda: w.value, "cells": lambda: w.array}.get(
            backend, lambda: w
        )() - target
        return (gap * gap, {"w": 2 * gap}) if backend == "numpy" else gap * gap

    optimizer = make(backend, sgd(lr=0.25), {"w": 1})
    assert float(optimizer.minimize(loss, 3.0)) == 4
    value, deltas = optimizer.minimize(loss, 3.0, return_deltas=True)
    assert (float(value), to_numpy(deltas)["w"], to_numpy(optimizer.params)["w"]) == (1, 0.5, 2.5)


@pytest.mark.parametrize("name", ["muon", "adafactor", "soap"])
def test_empty_parameters_change_nothing_for_the_others(backend, name):
    full, grad = {"w": np.ones((2, 2))}, {"w": [[1, 2], [-3, 1]]}
    empty = {"matrix": np.zeros((0, 3)), "vector": np.zeros(0)}
    expected = run(make("numpy", name, full), [grad] * 2)["w"]
    result = run(make(backend, name, empty | full), [empty | grad] * 2)["w"]
    np.testing.assert_allclose(result, expected, rtol=1e-9)
