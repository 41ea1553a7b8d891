"""Layers are paired by their use, and a checkpoint loads under the pairing that was checked."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import torch
from torch import nn

import optiframe
from optiframe import checkpoint

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


def tower(outputs):
    return nn.Sequential(
        nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, outputs)
    )


class Agent(nn.Module):
    def __init__(self, actions):
        super().__init__()
        torch.manual_seed(0)
        self.critic, self.actor = tower(1), tower(actions)
        self.actor_logstd = nn.Parameter(torch.rand(1, actions))

    def forward(self, x):
        return (self.actor(x) * self.actor_logstd.exp()) ** 2 + self.critic(x)


class Port(linen.Module):
    actions: int
    order: str
    """In which the three layers of the actor and of the critic are used."""

    @linen.compact
    def __call__(self, x):
        values, widths = {"a": x, "c": x}, {"a": [6, 6, self.actions], "c": [6, 6, 1]}
        for key in self.order:
            y = linen.Dense(widths[key].pop(0))(values[key])
            values[key] = jnp.tanh(y) if widths[key] else y
        log_std = self.param("log_std", linen.initializers.zeros, (self.actions,))
        return (values["a"] * jnp.exp(log_std)) ** 2 + values["c"]


def check(networks, loss, **options):
    options = {"batch": X, "steps": 2} | options
    return optiframe.check_parity("adam", networks=networks, loss=loss, **options)


def call(network, x):
    return network(x)


@pytest.mark.long
@pytest.mark.parametrize("actions", [2, 1])
@pytest.mark.parametrize("order", ["aaaccc", "cccaaa", "cacaca"])
def test_actor_and_critic_in_any_order_and_a_log_std_of_another_rank(order, actions, tmp_path):
    """With one action the two towers have the same shapes, and only the loss tells them apart."""
    agent, port = Agent(actions), Port(actions, order)
    variables = port.init(jax.random.key(0), X)
    names = check([agent, variables], [call, port.apply]).names
    assert names["actor.0.weight"] == f"params/Dense_{order.index('a')}/kernel"
    assert names["actor_logstd"] == "params/log_std"

    path, tx, params = tmp_path / "agent", optiframe.to_optax("adam"), variables["params"]
    checkpoint.save(path, optiframe.to_torch("adam", agent), agent, params=True)
    params, _ = checkpoint.load(path, tx, params, state=tx.init(params), names=names)
    expected = agent(torch.tensor(X)).detach()
    np.testing.assert_allclose(port.apply({"params": params}, X), expected, atol=1e-6)


@pytest.mark.parametrize("shapes", [((1, 2), (2,)), ((2,), (1, 2))])
@pytest.mark.parametrize("name", ["log_std", "actor_logstd"])
def test_a_checkpoint_moves_a_log_std_and_its_slots(shapes, name):
    model = nn.ModuleDict({"mean": nn.Linear(3, 2)})
    model.register_parameter(name, nn.Parameter(torch.tensor([1.0, 2.0]).reshape(shapes[0])))
    first = optiframe.Optimizer({"name": "sgd", "lr": 0.5, "momentum": 0.5}, model)
    first.minimize(lambda model: (getattr(model, name) ** 2).sum() / 2)
    dense = {"kernel": jnp.zeros((3, 2)), "bias": jnp.zeros(2)}
    second = optiframe.Optimizer(first.spec, {"mean": dense, "log_std": jnp.zeros(shapes[1])})
    names = None if name == "log_std" else {name: "log_std"}
    second.load_state_dict(first.state_dict(params=True), names=names)
    second.minimize(lambda params: (params["log_std"] ** 2).sum() / 2)
    np.testing.assert_array_equal(second.params["log_std"], np.zeros(shapes[1]))  # 0.5 - 0.5 * 1.


@pytest.mark.long
def test_the_names_bring_their_flatten_and_the_statistics_along():
    x = np.random.default_rng(0).normal(size=(4, 4, 4, 1)).astype("float32")
    first = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 2))
    first[1].running_mean.normal_()
    norm = keras.layers.BatchNormalization(epsilon=1e-5, momentum=0.9)
    parts = [
        keras.layers.Conv2D(3, 3),
        norm,
        keras.layers.Flatten(),
        keras.layers.Dense(2, name="out"),
    ]
    port = keras.Sequential([keras.Input((4, 4, 1)), *parts], name="port")
    losses = [lambda m, x: m.eval()(x.permute(0, 3, 1, 2)), call]
    report = check([first, port], losses, batch=x, flatten={"port/out": ((3, 2, 2), (1, 2, 0))})
    saved = optiframe.Optimizer("adam", first).state_dict(params=True)
    optiframe.Optimizer("adam", port).load_state_dict(saved, names=report.names)
    np.testing.assert_allclose(port(x), losses[0](first, torch.tensor(x)).detach(), atol=1e-5)
    assert check([first, port], losses, batch=x, names=report.names).passed


def test_each_of_several_ports_has_its_names_and_the_wrong_one_is_told():
    right, wrong = tower(2), tower(2)
    wrong[3] = nn.ReLU()
    with pytest.raises(AssertionError, match="of torch 3 parted first") as caught:
        check([tower(2), right, wrong], call)
    report = caught.value.report
    assert (report.port, report.first_layer, len(report.names)) == ("torch 3", "between 2 and 4", 2)


class Residual(nn.Module):
    def __init__(self, shortcut_first, activation=nn.ReLU):
        super().__init__()
        self.shortcut_first = shortcut_first
        main = [nn.Linear(4, 6), nn.LayerNorm(6), activation(), nn.Linear(6, 6), nn.LayerNorm(6)]
        self.main = nn.Sequential(*main)
        self.shortcut = nn.Sequential(nn.Linear(4, 6, bias=False), nn.LayerNorm(6))

    def forward(self, x):
        if self.shortcut_first:
            return self.shortcut(x) + self.main(x)
        return self.main(x) + self.shortcut(x)


def test_a_shortcut_that_runs_before_its_block():
    """The norms start alike, so the loss is the same under a wrong pairing."""
    block = Residual(True)
    port = nn.ModuleDict({"b": block.shortcut, "a": block.main})
    report = check([Residual(False), port], [call, lambda net, x: net.b(x) + net.a(x)])
    assert (report.names["main.1.bias"], report.names["shortcut.1.bias"]) == (
        "a.1.bias",
        "b.1.bias",
    )
    with pytest.raises(AssertionError, match=r"between main\.1 and main\.3"):
        check([Residual(False), Residual(True, nn.Tanh)], call)
