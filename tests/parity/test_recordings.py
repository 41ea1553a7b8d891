"""A recording stands in for a network. The saved one is of Keras 2 with Addons' Lookahead."""

import math

import flax.linen as linen
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
from torch import nn

import optiframe
from optiframe import CheckpointError, OptiframeWarning
from optiframe.checkpoint import file
from support import ranger

RADAM = {"dialect": "tfa", "name": "RectifiedAdam", "learning_rate": 0.01}
RANGER = RADAM | {"lookahead": True}
X = np.random.default_rng(0).normal(size=(6, 3))


def on_torch(epsilon=1e-3, momentum=0.01, activation=nn.Tanh):
    norm = nn.BatchNorm1d(4, epsilon, momentum)
    network = nn.Sequential(nn.Linear(3, 4), norm, activation(), nn.Linear(4, 2))
    return network, lambda network, x, y: ((network(x) - y) ** 2).mean()


def on_jax(epsilon=1e-3, momentum=0.99, activation=jnp.tanh):
    norm = linen.BatchNorm(False, epsilon=epsilon, momentum=momentum)
    module = linen.Sequential([linen.Dense(4), norm, activation, linen.Dense(2)])

    def loss(variables, x, y):
        return ((module.apply(variables, x, mutable=["batch_stats"])[0] - y) ** 2).mean()

    return module.init(jax.random.key(0), jnp.ones((6, 3))), loss


def check(port, spec=RANGER, path=ranger.PATH, **options):
    try:
        return optiframe.check_parity(spec, networks=[path, port[0]], loss=port[1], **options)
    except AssertionError as error:
        return error.report


@pytest.mark.parametrize("port", [on_torch, pytest.param(on_jax, marks=pytest.mark.long)])
def test_a_true_port_agrees_for_the_whole_run(port):
    report = check(port())
    assert report.passed and report.horizon == math.inf and len(report.losses["keras"]) == 3
    assert "The optimizers agree in every update" in str(report)


@pytest.mark.parametrize(
    ("port", "options", "layer", "cause"),
    [
        (on_torch, {"epsilon": 1e-5}, "norm", "epsilon"),
        (on_torch, {"momentum": 0.99}, "norm", "momentum"),
        (on_torch, {"activation": nn.ReLU}, "between norm and head", "activation"),
        (on_jax, {"epsilon": 1e-5}, "norm", "epsilon"),
        (on_jax, {"momentum": 0.01}, "norm", "momentum"),
    ],
)
@pytest.mark.long
def test_a_wrong_port_fails(port, options, layer, cause):
    report = check(port(**options))
    assert (report.passed, report.first_layer, report.causes) == (False, layer, [cause])


@pytest.mark.parametrize("port", [on_torch, on_jax])
def test_a_forgotten_lookahead_shows_after_the_recorded_steps(port):
    report = check(port(), RADAM)
    assert (report.parted_first, report.first_step, report.causes) == ("update", 6, ["lookahead"])


@pytest.mark.long
def test_the_port_brings_its_own_optimizer():
    network, loss = on_torch()
    own = optiframe.to_torch(RANGER, network)
    assert check((network, [None, loss]), None, optimizers=[None, own]).passed
    assert check(on_jax(), None, optimizers=[optiframe.to_optax(RANGER)]).passed
    assert (
        check(on_jax(), None, optimizers=[optax.radam(0.01)], horizon=20).parted_first == "update"
    )


def linear():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), lambda network, x: network(x) ** 2


def recorded(path, optimizer, side=None, **options):
    network, loss = side or linear()
    optiframe.record(path, network, loss=loss, optimizer=optimizer, **{"batch": X} | options)
    return path


def test_recording_changes_nothing_and_keeps_what_is_frozen(tmp_path):
    (network, loss), port = linear(), linear()
    for each in (network, port[0]):
        each[0].requires_grad_(False)
    optimizer, before = torch.optim.AdamW(network.parameters()), network[1].weight.clone()
    path = recorded(tmp_path / "run", optimizer, (network, loss), steps=2)
    assert torch.equal(network[1].weight, before) and not optimizer.state
    report = check(port, {"dialect": "torch", "name": "AdamW"}, path, batch=X)
    assert report.passed and len(report.losses["torch 1"]) == 2


@pytest.mark.long
def test_a_rate_that_is_a_function_is_recorded_by_its_values(tmp_path):
    def annealing(params):
        optimizer = torch.optim.SGD(params, lr=0.01)
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 if n < 320 else 0.5)

    path = recorded(tmp_path / "run", annealing)
    report = check(linear(), {"name": "sgd", "lr": 0.01}, path)
    assert (report.parted_first, report.first_step) == ("update", 321)
    report = check(linear(), None, path, optimizers=[annealing])
    assert report.passed and report.horizon == 10_000


@pytest.mark.long
def test_a_keras_schedule_of_ones_own_is_recorded_by_its_values(tmp_path):
    class Halving(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return keras.ops.where(step < 320, 0.5, 0.25)

    path = recorded(tmp_path / "run", keras.optimizers.SGD(Halving()))
    assert check(linear(), {"name": "sgd", "lr": 0.5}, path).first_step == 321


def test_an_optimizer_that_cannot_be_read_is_checked_for_the_recorded_steps_and_says_so(tmp_path):
    with pytest.warns(OptiframeWarning, match="covers only its first 4 updates"):
        path = recorded(tmp_path / "run", optax.adam(0.01, eps=1e-5), steps=4)
    with pytest.warns(OptiframeWarning, match="compared for only 4 updates"):
        report = check(linear(), {"name": "adam", "lr": 0.01, "eps": 1e-5}, path)
    assert report.passed and report.horizon == 4
    report = check(linear(), {"name": "adam", "lr": 0.01, "eps": 1e-5, "betas": [0.8, 0.999]}, path)
    assert (report.parted_first, report.first_step) == ("update", 2)


@pytest.mark.long
def test_a_keras_3_model_with_a_dict_and_a_schedule(tmp_path):
    halving = keras.optimizers.schedules.PiecewiseConstantDecay([39], [2**-8, 2**-9])
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dense(2)])
    side, batch = (model, lambda model, x: model(x["x"]) ** 2), {"x": X, "task": "walk"}
    path = recorded(tmp_path / "run", keras.optimizers.SGD(halving), side, batch=batch)
    port = linear()[0], lambda network, x: network(x["x"]) ** 2
    assert check(port, {"name": "sgd", "lr": 2**-8}, path).first_step == 41


def rewritten(path, change):
    header = file.read(ranger.PATH, "recording")[0]
    change(header)
    file.write(path, "recording", header, {})


def flipped(path):
    data = bytearray(ranger.PATH.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(ranger.PATH.read_bytes()[:-9]), "truncated"),
        (flipped, "does not match its checksum"),
        (lambda path: optiframe.Optimizer("sgd", linear()[0]).save(path), "not a saved recording"),
        (lambda path: rewritten(path, lambda x: x.update(format=2)), "upgrade optiframe"),
        (lambda path: rewritten(path, lambda x: x.pop("steps")), "not a whole recording"),
        (
            lambda path: rewritten(path, lambda x: x["optimizer"]["spec"].update(name="own")),
            "a spec that cannot be read here",
        ),
    ],
)
def test_a_damaged_file(write, message, tmp_path):
    write(tmp_path / "run")
    with pytest.raises(CheckpointError, match=message):
        check(on_torch(), path=tmp_path / "run")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"networks": [ranger.PATH, linear()[0]]},
            CheckpointError,
            "does not fit the torch network",
        ),
        ({"networks": [ranger.PATH, on_torch()[0].double()]}, ValueError, "float32 and float64"),
        ({"networks": [on_torch()[0], ranger.PATH]}, ValueError, "must come first"),
        ({"networks": ["no such file", on_torch()[0]]}, FileNotFoundError, "no such file"),
        ({"batch": (X, X)}, ValueError, "recorded on another one"),
        ({"optimizers": ["adam", "adam"]}, ValueError, "the recording has its own"),
        ({"spec": None}, ValueError, "spec: missing"),
    ],
)
def test_what_does_not_fit_the_recording(options, error, message):
    network, loss = on_torch()
    arguments = {"spec": RANGER, "networks": [ranger.PATH, network], "loss": loss} | options
    with pytest.raises(error, match=message):
        optiframe.check_parity(**arguments)


def test_a_batch_that_is_no_data_is_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(TypeError, match="batch: 1 is function"):
        recorded(tmp_path / "run", "sgd", batch=(X, linear))
    assert not list(tmp_path.iterdir())
