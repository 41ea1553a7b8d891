"""Ports of what agents have: twin heads, target networks, normalizers and constraints."""

import copy

import flax.linen as linen
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import torch
from torch import nn

import optiframe
from optiframe import CheckpointError, OptiframeWarning, checkpoint

X, Y = np.random.default_rng(0).normal(size=(2, 8, 4)).astype("float32")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def check(networks, loss, spec="sgd", **options):
    options = {"batch": X, "steps": 2} | options
    try:
        return optiframe.check_parity(spec, networks=networks, loss=loss, **options)
    except AssertionError as error:
        return error.report


def squares(network, x):
    return network(x) ** 2


def mlp(activation=nn.Tanh):
    return nn.Sequential(nn.Linear(4, 6), activation(), nn.Linear(6, 2))


def heads(*names):
    return nn.ModuleDict({name: nn.Linear(4, 2) for name in names})


def wrapped(network):
    """Its names are spelled otherwise, as those of another framework are."""
    return nn.ModuleDict({"agent": network})


@pytest.mark.long
def test_heads_that_have_each_others_names_do_not_pass_in_silence():
    losses = [
        lambda n, x: n["mu"](x) * n["std"](x).exp(),
        lambda n, x: n["agent"]["std"](x) * n["agent"]["mu"](x).exp(),
    ]
    with pytest.warns(OptiframeWarning, match="against their names: .*mu -> agent.std"):
        check([heads("mu", "std"), wrapped(heads("mu", "std"))], losses)


def test_twin_critics_keep_their_names_in_either_order():
    losses = [
        lambda n, x: torch.minimum(n["q1"](x), n["q2"](x)),
        lambda n, x: torch.minimum(n["agent"]["q2"](x), n["agent"]["q1"](x)),
    ]
    report = check([heads("q1", "q2"), wrapped(heads("q1", "q2"))], losses)
    assert report.passed and report.names["q1.weight"] == "agent.q1.weight"


def test_numbers_that_are_only_shifted_are_not_called_crossed():
    first = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    report = check([first, nn.Sequential(nn.Identity(), *copy.deepcopy(first))], squares)
    assert report.passed and not report.notes


def test_a_critic_that_the_batch_never_chooses_is_told():
    first = heads("q1", "q2")
    nn.init.constant_(first["q2"].bias, 100)
    losses = [lambda n, x: torch.minimum(n["q1"](x), n["q2"](x)), lambda n, x: n["q1"](x)]
    report = check([first, heads("q1", "q2")], losses)
    assert "gradient for q2.weight, q2.bias" in report.notes[-1]


def test_a_gradient_that_is_lost_beside_a_far_larger_one_is_told():
    losses = [
        lambda n, x: 1e3 * n["critic"](x) + 1e-4 * n["actor"](x),
        lambda n, x: 1e3 * n["critic"](x) + 1e-4 * n["actor"](x).detach(),
    ]
    networks = [heads("actor", "critic"), heads("actor", "critic")]
    assert "gradient for actor.weight" in check(networks, losses).notes[-1]
    assert check([x.double() for x in networks], losses).parted_first == "gradients"


def test_the_cause_is_found_if_the_next_observations_come_first():
    def pooled(activation):
        head = nn.Linear(4, 2)
        head.register_forward_pre_hook(lambda _, args: activation(*args))
        return nn.Sequential(nn.Linear(4, 8), nn.MaxPool1d(2), nn.Linear(4, 4), head)

    losses = [lambda n, x, y: 2 * n(x) - n(y), lambda n, x, y: -n(y) + 2 * n(x)]
    assert not check([pooled(torch.tanh), pooled(torch.tanh)], losses, batch=(X, Y)).notes
    report = check([pooled(torch.tanh), pooled(torch.relu)], losses, batch=(X, Y))
    assert (report.first_layer, report.causes) == ("between 2 and 3", ["activation"])


def test_a_target_whose_gradient_the_port_forgets_to_stop():
    def stopped(network, x, y):
        with torch.no_grad():
            target = network(y)
        return (network(x) - target) ** 2

    report = check([mlp(), mlp()], [stopped, lambda n, x, y: (n(x) - n(y)) ** 2], batch=(X, Y))
    assert (report.parted_first, report.first_layer) == ("gradients", "the loss")


def test_next_observations_that_are_almost_the_same():
    losses = [lambda n, x, y: n(x) + n(y), lambda n, x, y: n(y) + n(x)]
    report = check([mlp(), mlp()], losses, batch=(X, X + 7e-4 * Y))
    assert report.passed and not report.notes


@pytest.mark.long
def test_a_target_network_that_the_loss_of_linen_closes_over():
    first, module = mlp(), linen.Sequential([linen.Dense(6), linen.tanh, linen.Dense(2)])
    target = copy.deepcopy(first).requires_grad_(False)
    for param in target.parameters():
        param.mul_(1.001)
    variables = {
        f"layers_{at}": {"kernel": target[at].weight.numpy().T, "bias": target[at].bias.numpy()}
        for at in (0, 2)
    }
    losses = [
        lambda n, x: target(x) * n(x),
        lambda v, x: module.apply({"params": variables}, x) * module.apply(v, x),
    ]
    report = check([first, module.init(jax.random.key(0), X)], losses)
    assert report.passed and not report.notes


@pytest.mark.long
def test_a_frozen_target_that_the_port_decays():
    first = heads("online", "target")
    first["target"].requires_grad_(False)
    port = {name: {"kernel": jnp.zeros((4, 2)), "bias": jnp.zeros(2)} for name in first}

    def on_jax(tree, x):
        online, target = (x @ tree[name]["kernel"] + tree[name]["bias"] for name in first)
        return online * jax.lax.stop_gradient(target)

    report = check([first, port], [lambda n, x: n["online"](x) * n["target"](x), on_jax], "adamw")
    assert report.parted_first == "update" and "is frozen in torch" in report.explanation


def test_outputs_that_one_side_splits_into_heads_hide_no_later_mistake():
    class Split(nn.Linear):
        def forward(self, x):
            return super().forward(x).unflatten(-1, (2, 3))

    first = nn.Sequential(nn.Linear(4, 6), nn.Tanh())
    port = nn.Sequential(Split(4, 6), nn.Flatten(), nn.Tanh())
    assert check([first, port], [squares, lambda n, x: n(x) ** 4]).first_layer == "the loss"


def test_statistics_that_one_side_updates_twice():
    first = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def twice(network, x):
        loss = squares(network, x)
        network(x + 1)
        return loss

    report = check([first, copy.deepcopy(first)], [squares, twice])
    assert (report.parted_first, report.first_layer) == ("statistics", "1")
    assert report.findings[0][:3] == ("updates", 1, 2)
    assert check([first, copy.deepcopy(first)], twice).passed


def test_a_normalizer_with_buffers_of_its_own_does_not_pass_in_silence():
    class Normalizer(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.register_buffer("center", torch.zeros(4))

        def forward(self, x):
            self.center += x.mean(0) / 10
            return super().forward(x)

    with pytest.warns(OptiframeWarning, match="statistics of center are not compared"):
        check([Normalizer(), Normalizer()], squares)


def on_keras(limit=None):
    constraint = limit and keras.constraints.MaxNorm(limit)
    dense = keras.layers.Dense(6, "tanh", kernel_constraint=constraint, name="hidden")
    return keras.Sequential([keras.Input((4,)), dense, keras.layers.Dense(2)])


@pytest.mark.long
def test_a_constraint_is_part_of_the_update_with_any_optimizer(tmp_path):
    first = mlp()
    optimizers = [torch.optim.SGD(first.parameters(), 0.125), keras.optimizers.SGD(0.125)]
    report = check([first, on_keras(50)], squares, optimizers=optimizers)
    assert (report.parted_first, report.first_layer) == ("update", "0.weight")
    assert report.causes == ["constraint"] and "parted first, in 0.weight" in str(report)

    path = tmp_path / "recording.safetensors"
    optiframe.record(path, on_keras(50), loss=squares, batch=X, optimizer="sgd", steps=2)
    assert check([path, on_keras(50)], squares).passed
    assert check([path, on_keras(40)], squares).causes == ["constraint"]
    assert check([path, mlp()], squares).causes == ["constraint"]


@pytest.mark.long
def test_the_names_of_a_failed_check_do_not_vouch_for_a_flatten(tmp_path):
    first = nn.Sequential(nn.Conv2d(2, 3, 1), nn.Flatten(), nn.Linear(12, 2))
    layers = keras.layers.Conv2D(3, 1), keras.layers.Flatten(), keras.layers.Dense(2)
    port = keras.Sequential([keras.Input((2, 2, 2)), *layers])
    losses = [lambda n, x: n(x.permute(0, 3, 1, 2)), lambda n, x: n(x)]
    report = check([first, port], losses, batch=X.reshape(4, 2, 2, 2))
    assert report.causes == ["flatten"]
    path = tmp_path / "run.safetensors"
    checkpoint.save(path, optiframe.to_torch("sgd", first), first, params=True)
    with pytest.raises(CheckpointError, match="flatten"):
        checkpoint.load(path, optiframe.to_keras("sgd"), port, names=report.names)


def test_recurrent_layers_of_two_frameworks_are_refused_with_the_reason():
    port = keras.Sequential([keras.Input((2, 4)), keras.layers.LSTM(3, unroll=True)])
    losses = [lambda n, x: n(x)[0][:, -1], lambda n, x: n(x)]
    with pytest.raises(CheckpointError, match="own recurrent layer cannot be paired"):
        check([nn.LSTM(4, 3, batch_first=True), port], losses, batch=X.reshape(4, 2, 4))


def test_a_recording_whose_batch_the_port_cannot_take(tmp_path):
    path = tmp_path / "recording.safetensors"
    optiframe.record(path, mlp(), loss=squares, batch=X, optimizer="sgd", steps=1)
    with pytest.raises(CheckpointError, match=r"recorded batch of the shapes \[\(8, 4\)\]"):
        check([path, nn.Linear(5, 2)], squares)
