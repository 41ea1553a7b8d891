"""Saving and resuming, on one backend and from one to another."""

import itertools
import json

import numpy as np
import pytest

import optiframe
import support
from optiframe import CheckpointError, OptiframeWarning, checkpoint
from support import convnets, make, run, to_numpy
from support.problem import GRADIENT_RULES

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("error::optiframe.OptiframeWarning"),
]

DATA = support.ROOT / "tests" / "data"

SHAPES = {"dense/kernel": (3, 2), "dense/bias": (2,), "alpha": ()}


def draw(seed, lead=()):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=lead + shape) for name, shape in SHAPES.items()}


def assert_close(actual, expected, atol=1e-12):
    for name, value in to_numpy(expected).items():
        np.testing.assert_allclose(to_numpy(actual[name]), value, rtol=0, atol=atol, err_msg=name)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("rule", GRADIENT_RULES)
def test_every_rule_resumes_bit_for_bit(rule, path):
    spec = {"name": rule, "lr": 0.01, "accumulate": 2}
    first, second = make("numpy", spec, draw(0)), make("numpy", spec, draw(1))
    run(first, map(draw, range(7)))
    first.save(path, params=True)
    second.load(path)
    assert_close(run(second, map(draw, range(7, 12))), run(first, map(draw, range(7, 12))), 0)


@pytest.mark.parametrize("members", [None, 2])
def test_all_state_passes_through_every_backend(members, path):
    """It changes hands in mid-accumulation, between lookahead syncs and with a written rate."""
    spec = {
        "name": "nadam",
        "lr": {"schedule": "linear", "peak": 0.1, "steps": 2**35, "unit": "tokens"},
        "groups": [{"match": "kernel", "rule": {"name": "adafactor"}}],
        "accumulate": 2,
        "lookahead": {"period": 3},
        "moving_average": True,
    }
    lead = () if members is None else (members,)
    whole = make("numpy", spec, draw(0, lead), members=members)
    whole.lr = 0.05
    whole.step(draw(1, lead), active=members and [True, False])
    whole.save(path, params=True)
    for turn, backend in enumerate([*support.BACKENDS[1:], "numpy"]):
        part = make(backend, spec, draw(2, lead), members=members)
        part.load(path)
        for optimizer in (whole, part):
            optimizer.advance(tokens=2**31 + 1)
            run(optimizer, [draw(3 * turn + i, lead) for i in range(3)])
        part.save(path, params=True)
    assert_close(part.params, whole.params)
    assert_close(part.average, whole.average)
    assert_close(part.metrics, whole.metrics)
    assert part.lr == 0.05


def test_a_network_goes_from_every_framework_to_every_other(path):
    spec = convnets.FULL_CHAIN | {"name": "soap"}  # Its slots follow each axis of a kernel.
    runs = {name: convnets.Run(name, spec) for name in ("torch", "jax", "keras")}
    whole = convnets.Run("torch", spec)
    route = ["torch", "jax", "keras", "torch", "keras", "jax", "torch"]
    for source, target in itertools.pairwise(route):
        runs[source].train(1).optimizer.save(path, params=True)
        runs[target].optimizer.load(path, names="in_order")
    moved, whole = runs["torch"].optimizer, whole.train(6).optimizer
    assert_close(dict(moved.params.state_dict()), dict(whole.params.state_dict()), 1e-9)
    assert_close(moved.average, whole.average, 1e-9)


def test_a_square_kernel_is_transposed(path):
    import keras
    import torch

    layer, gradient = torch.nn.Linear(2, 2, bias=False), [[1.0, 2.0], [3.0, 4.0]]
    spec = {"name": "sgd", "lr": 1, "momentum": 0.5}
    first = optiframe.Optimizer(spec, layer)
    first.step({"weight": np.array(gradient)})
    first.save(path)
    dense = keras.layers.Dense(2, use_bias=False, kernel_initializer="zeros")
    dense.build((None, 2))
    second = optiframe.Optimizer(spec, dense)
    second.load(path)
    second.step([np.zeros((2, 2))])
    np.testing.assert_array_equal(dense.kernel.numpy(), [[-0.5, -1.5], [-1, -2]])


def test_depthwise_convolutions_and_norm_layers_keep_their_function(path):
    import keras
    import torch
    from flax import nnx

    layers, rngs = keras.layers, nnx.Rngs(0)
    source = torch.nn.Sequential(
        torch.nn.BatchNorm1d(2), torch.nn.Conv1d(2, 4, 2, groups=2), torch.nn.GroupNorm(2, 4)
    ).eval()
    torch.manual_seed(0)
    for param in source.parameters():
        torch.nn.init.normal_(param)
    optiframe.Optimizer("adam", source).save(path, params=True)
    in_keras = keras.Sequential(
        [
            keras.Input((5, 2)),
            layers.BatchNormalization(epsilon=1e-5),
            layers.DepthwiseConv1D(2, depth_multiplier=2),
            layers.GroupNormalization(2, epsilon=1e-5),
        ]
    )
    in_nnx = nnx.Sequential(
        nnx.BatchNorm(2, use_running_average=True, rngs=rngs),
        nnx.Conv(2, 4, 2, padding="VALID", feature_group_count=2, rngs=rngs),
        nnx.GroupNorm(4, 2, epsilon=1e-5, rngs=rngs),
    )
    x = np.random.default_rng(0).normal(size=(3, 5, 2)).astype(np.float32)
    expected = to_numpy(source(torch.tensor(x).mT).mT)
    for model in (in_keras, in_nnx):
        optimizer = optiframe.Optimizer("adam", model)
        optimizer.load(path)
        np.testing.assert_allclose(model(x), expected, atol=1e-5)
        optimizer.save(path, params=True)


def test_lookahead_resumes_between_syncs(backend, path):
    spec = {"name": "sgd", "lr": 1, "lookahead": {"period": 2, "step_size": 0.5}}
    first = make(backend, spec, {"w": 0})
    assert [run(first, [{"w": 1}])["w"] for _ in range(3)] == [-1, -1, -2]
    first.save(path)
    second = make(backend, spec, {"w": -2})
    second.load(path)
    assert second.metrics["step"] == 3
    assert run(second, [{"w": 1}])["w"] == -2


def test_state_goes_by_name_and_the_rate_stays_writable(backend, path):
    spec = {"name": "sgd", "lr": 1, "momentum": 0.5}
    first, second = make(backend, spec, {"x": 0, "y": 0}), make(backend, spec, {"y": 0, "x": 0})
    run(first, [{"x": 1, "y": 2}])
    first.save(path)
    second.load(path)
    if backend == "torch":
        second.native.param_groups[0]["lr"] = 0.01
    else:
        second.lr = 0.01
    assert_close(run(second, [{"x": 0, "y": 0}]), {"x": -0.005, "y": -0.01})


def test_a_state_from_before_the_first_update_does_not_pull_other_weights_back(backend, path):
    spec = {"name": "sgd", "lr": 1, "lookahead": {"period": 1}}
    make(backend, spec, {"w": 100}).save(path)
    optimizer = make(backend, spec, {"w": 0})
    optimizer.load(path)
    assert run(optimizer, [{"w": 1}])["w"] == -0.5


def test_half_precision_keeps_float32_slots(framework, path):
    spec = {"name": "sgd", "lr": 1, "moving_average": {"decay": 0.999}}
    first, second = (make(framework, spec, {"w": [w]}, "bfloat16") for w in (1, 5))
    run(first, [{"w": [-1]}])
    first.save(path, params=True)
    second.load(path)
    assert_close(second.params, {"w": [2]})
    assert_close(second.average, {"w": [1.001]}, 1e-6)


def damaged(saved, *keys, value=None):
    *parents, last = keys
    for key in parents:
        saved = saved[key]
    saved[last] = value
    if value is None:
        del saved[last]


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["format"], 5, "format 5.*upgrade"),
        (["params", "b"], None, "lacks b"),
        (["params", "b", "rule"], "lamb", "saved with the rule lamb, but this optimizer has adam"),
        (["params", "b", "shape"], [3], r"b was saved with shape \(3,\), but here it has \(2,\)"),
        (["params", "b", "slots", "exp_avg"], np.ones(1), "exp_avg of b was saved with shape"),
        (["params", "b", "slots", "exp_avg"], ["a", "b"], "does not hold numbers"),
        (["params", "b", "slots", "exp_avg"], [[1], [1, 2]], "does not hold numbers"),
        (["params", "b", "slots", "slow"], None, "slots of b.*slow"),
        (["params", "b", "value"], np.ones(3), "b was saved with shape"),
        (["params", "b", "value"], None, "value"),
        (["counters", "step"], -1, "the counter step is -1"),
        (["counters", "step"], [1, 1], "2 members, but this optimizer has a single model"),
        (["counters"], None, "not an optiframe state dict"),
        (["param_groups"], [], "torch optimizer's state dict"),
        (["written_lr"], -1, "rate is -1"),
        (["spec", "amsgrad_mode"], "corrected", "another meaning"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(backend, keys, value, message):
    spec = {"name": "adam", "lookahead": True, "amsgrad": True}
    source = make("numpy", spec, {"a": [1, 2], "b": [3, 4]})
    source.lr = 0.5
    source.step(source.params)
    saved = source.state_dict(params=True)
    damaged(saved, *keys, value=value)
    optimizer = make(backend, spec, {"a": [0, 0], "b": [0, 0]})
    before = optimizer.state_dict(params=True)
    with pytest.raises(CheckpointError, match=message):
        optimizer.load_state_dict(saved)
    np.testing.assert_equal(optimizer.state_dict(params=True), before)


def test_another_spec_is_followed_with_a_warning(path):
    make("numpy", {"name": "sgd", "lr": 1}, {"w": 0}).save(path)
    optimizer = make("numpy", {"name": "sgd", "lr": 0.5}, {"w": 0})
    with pytest.warns(OptiframeWarning, match=r"lr was 1\.0 and is now 0\.5"):
        optimizer.load(path)
    assert run(optimizer, [{"w": 1}])["w"] == -0.5


def test_averaged_weights_are_not_saved_as_the_parameters(path):
    optimizer = make("numpy", {"name": "sgd", "moving_average": True}, {"w": 0})
    with optimizer.averaged(), pytest.raises(RuntimeError, match="averaged"):
        optimizer.save(path, params=True)


# Both files hold w = (1, 2) after three updates with g = (1, -2). Never write them again.
FORMAT_1 = {
    "name": "sgd",
    "lr": 1,
    "momentum": 0.5,
    "lookahead": {"period": 2},
    "moving_average": {"decay": 0.5},
}
# Momentum 1, 1.5, 1.75, 1.875 moves w by -1, -1.25 (synced), -3, -3.0625 (synced) times g.
AFTER_FOUR = {"w": [1 - 3.0625, 2 + 6.125]}
AVERAGE_AFTER_FOUR = {"w": [1 - 2.5, 2 + 5]}


def test_a_file_of_format_1_still_loads(backend):
    optimizer = make(backend, checkpoint.read_spec(DATA / "optimizer-1.safetensors"), {"w": [0, 0]})
    optimizer.load(DATA / "optimizer-1.safetensors")
    assert optimizer.spec == optiframe.Spec(FORMAT_1)
    assert_close(run(optimizer, [{"w": [1, -2]}]), AFTER_FOUR)
    assert_close(optimizer.average, AVERAGE_AFTER_FOUR)


def test_a_torch_state_dict_of_format_1_still_loads():
    import torch

    saved = json.loads(
        (DATA / "torch-state-dict-1.json").read_text(),
        object_hook=lambda x: torch.tensor(x["tensor"]) if "tensor" in x else x,
    )
    saved["state"] = {int(key): entry for key, entry in saved["state"].items()}
    optimizer = make("torch", FORMAT_1, {"w": [1 - 3, 2 + 6]})
    optimizer.native.load_state_dict(saved)
    assert_close(run(optimizer, [{"w": [1, -2]}]), AFTER_FOUR)
    assert_close(optimizer.average, AVERAGE_AFTER_FOUR)
