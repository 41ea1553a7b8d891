"""`check_parity` names the place where a port parts, and the setting that is to blame."""

import functools
import importlib

import flax.linen as linen
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import optiframe
from optiframe import OptiframeWarning

RANDOM = np.random.default_rng(0)
X, IMAGES = RANDOM.normal(size=(8, 4)), RANDOM.normal(size=(4, 8, 8, 2))
PORTS = ["torch", "keras", "tf_keras", "linen", "nnx"]
layers = keras.layers


def check(first, port, batch=X, **options):
    """Each side is a network and its loss. The report is returned in either case."""
    networks, losses = zip(first, port, strict=True)
    try:
        options = {"steps": 2, "batch": batch} | options
        return optiframe.check_parity("sgd", networks=networks, loss=losses, **options)
    except AssertionError as error:
        return error.report


def found(report):
    return report.parted_first, report.first_layer, [x[:3] for x in report.findings]


def squares(network, x):
    return network(x) ** 2


def of_linen(module, x=X, **options):
    def loss(variables, x):
        return module.apply(variables, x, mutable=["batch_stats"], **options)[0] ** 2

    return module.init(jax.random.key(0), x.astype("float32"), **options), loss


def named(**modules):
    torch.manual_seed(0)
    network = nn.Sequential()
    for name, module in modules.items():
        network.add_module(name, module)
    for param in network.parameters():
        nn.init.normal_(param, std=0.5)
    return network


ON_TORCH = {"tanh": nn.Tanh, "relu": nn.ReLU, "gelu": nn.GELU}
ON_JAX = {"tanh": jnp.tanh, "relu": jax.nn.relu, "approximate": jax.nn.gelu}
ON_JAX["gelu"] = functools.partial(jax.nn.gelu, approximate=False)


def mlp(kind="torch", activation="tanh", epsilon=1e-5):
    if kind == "torch":
        first, norm = nn.Linear(4, 8), nn.LayerNorm(8, epsilon)
        parts = {"act": ON_TORCH[activation](), "fc2": nn.Linear(8, 8), "norm": norm}
        return named(fc1=first, **parts, head=nn.Linear(8, 2)), squares
    if kind == "linen":
        parts = [linen.Dense(8), ON_JAX[activation], linen.Dense(8), linen.LayerNorm(epsilon)]
        return of_linen(linen.Sequential([*parts, linen.Dense(2)]))
    if kind == "nnx":
        dense = functools.partial(nnx.Linear, rngs=nnx.Rngs(0))
        norm = nnx.LayerNorm(8, epsilon=epsilon, rngs=nnx.Rngs(0))
        parts = dense(4, 8), ON_JAX[activation], dense(8, 8), norm, dense(8, 2)
        return nnx.Sequential(*parts), squares
    lib = importlib.import_module(kind)
    dense, norm = lib.layers.Dense, lib.layers.LayerNormalization(epsilon=epsilon)
    parts = [lib.Input((4,)), dense(8, activation), dense(8), norm, dense(2)]
    return lib.Sequential(parts), squares


@pytest.mark.parametrize(
    "kind", ["torch", *(pytest.param(x, marks=pytest.mark.long) for x in PORTS[1:])]
)
def test_a_true_port_an_activation_and_an_epsilon(kind):
    report = check(mlp(), mlp(kind))
    assert report.passed and report.first_layer is None and not report.notes
    expected = "forward", "between fc1 and fc2", [("activation", "tanh", "relu")]
    assert found(check(mlp(), mlp(kind, "relu", 1e-3))) == expected
    report = check(mlp(), mlp(kind, epsilon=1e-3))
    assert found(report) == ("forward", "norm", [("epsilon", 1e-5, 1e-3)])
    assert "in norm" in str(report) and "an epsilon of 1e-05" in str(report)


def test_an_epsilon_that_this_batch_hardly_shows_fails_unless_a_tolerance_is_given():
    report = check(mlp(), mlp(epsilon=9e-6))
    assert found(report) == ("forward", "norm", [("epsilon", 1e-5, 9e-6)])
    assert report.differences["torch 2"] < report.forward_tolerance
    report = check(mlp(), mlp(epsilon=9e-6), tolerance=1e-3)
    assert report.passed and "epsilon: 1e-05" in report.notes[0]


def test_an_epsilon_that_the_layer_does_not_use_is_not_named():
    class Scaled(nn.LayerNorm):
        def forward(self, x):
            return 2 * nn.functional.layer_norm(x, (8,), self.weight, self.bias, 1e-5)

    port = mlp()
    port[0].norm = Scaled(8, 1e-3)
    assert found(check(mlp(), port)) == ("forward", "norm", [])


@pytest.mark.long
def test_gelus_approximation():
    assert check(mlp(activation="gelu"), mlp("linen", "gelu")).passed
    report = check(mlp(activation="gelu"), mlp("linen", "approximate"))
    causes = [("activation", "exact GELU", "GELU's tanh approximation")]
    assert found(report) == ("forward", "between fc1 and fc2", causes)


def test_the_batch_the_output_and_the_loss():
    (port, _), scaled = mlp(), lambda net, x: net(x / 255) ** 2
    assert check(mlp(), (port, scaled)).first_layer == "between the batch and fc1"
    spread = [lambda net, x, n=n: net(x).std(correction=n) for n in (1, 0)]
    assert check((mlp()[0], spread[0]), (port, spread[1])).first_layer == "the loss"
    report = check(mlp(), (port.append(nn.Tanh()), squares))
    expected = "forward", "between head and the output", [("activation", "none", "tanh")]
    assert found(report) == expected


def test_a_mistake_in_a_head_that_the_loss_ignores():
    class Heads(nn.Module):
        def __init__(self, activation):
            super().__init__()
            self.used, self.a, self.b = nn.Linear(4, 3), nn.Linear(4, 5), nn.Linear(5, 1)
            self.activation = activation

        def forward(self, x):
            return self.used(x), self.b(self.activation(self.a(x)))

    sides = [(Heads(f), lambda net, x: net(x)[0] ** 2) for f in (torch.sin, torch.cos)]
    assert found(check(*sides)) == ("forward", "between a and b", [])


def test_another_way_to_write_the_same_function_passes():
    class Scaling(nn.Module):
        def __init__(self, before, after):
            super().__init__()
            self.a, self.b = nn.Linear(4, 5, bias=False), nn.Linear(5, 2)
            self.factors = before, after

        def forward(self, x):
            return self.b(self.a(x * self.factors[0]) * self.factors[1])

    assert check((Scaling(2, 1), squares), (Scaling(1, 2), squares)).passed


def test_dropout_is_named():
    sides = [named(a=nn.Linear(4, 8), drop=nn.Dropout(p), b=nn.Linear(8, 2)) for p in (0.0, 0.5)]
    report = check(*((x, squares) for x in sides))
    assert found(report) == ("forward", "between a and b", [("dropout", 0, 0.5)])


def halved(x):
    return x / 2 + jax.lax.stop_gradient(x / 2)


@pytest.mark.long
def test_the_gradients_part_between_layers_in_a_layer_and_in_the_loss():
    class HalfNorm(linen.LayerNorm):
        def __call__(self, x):
            return super().__call__(halved(x))

    def port(activation=jnp.tanh, norm=linen.LayerNorm):
        parts = [linen.Dense(8), activation, linen.Dense(8), norm(1e-5), linen.Dense(2)]
        return of_linen(linen.Sequential(parts))

    report = check(mlp(), port(lambda x: jnp.tanh(halved(x))))
    assert found(report)[:2] == ("gradients", "between fc1 and fc2")
    assert found(check(mlp(), port(norm=HalfNorm)))[:2] == ("gradients", "norm")
    params, loss = port()
    report = check(mlp(), (params, lambda params, x: halved(loss(params, x))))
    assert found(report)[:2] == ("gradients", "the loss")


@pytest.mark.parametrize("kind", ["torch", "keras", "tf_keras"])
def test_the_gradients_of_a_port_that_detaches(kind):
    stop = torch.detach if kind == "torch" else keras.ops.stop_gradient

    def loss(network, x):
        first, *rest = network if kind == "torch" else network.layers
        x = stop(first(x))
        for layer in rest:
            x = layer(x)
        return x**2

    report = check(mlp(), (mlp(kind)[0], loss))
    assert found(report)[:2] == ("gradients", "between fc1 and fc2")


def convnet(kind="torch", padding=1, decay=0.9, training=True):
    """Its padding is 1 or "same", which with a stride of 2 pads only after each axis."""
    if kind == "torch":
        conv, norm = nn.Conv2d(2, 3, 3, 2, padding), nn.BatchNorm2d(3, momentum=1 - decay)
        parts = {"relu": nn.ReLU(inplace=True), "flat": nn.Flatten(), "head": nn.Linear(48, 2)}
        network = named(conv=conv, norm=norm, **parts).train(training)
        return network, lambda net, x: net(x.permute(0, 3, 1, 2)) ** 2
    if kind in ("linen", "nnx"):
        lib, more = (linen, {}) if kind == "linen" else (nnx, {"rngs": nnx.Rngs(0)})
        widths = [(), (), ()] if kind == "linen" else [(2,), (3,), (48,)]
        padding = "SAME" if padding == "same" else padding
        parts = [
            lib.Conv(*widths[0], 3, (3, 3), 2, padding=padding, **more),
            lib.BatchNorm(*widths[1], use_running_average=not training, momentum=decay, **more),
            lambda x: jax.nn.relu(x).reshape(len(x), -1),
            (linen.Dense if kind == "linen" else nnx.Linear)(*widths[2], 2, **more),
        ]
        if kind == "linen":
            return of_linen(linen.Sequential(parts), IMAGES)
        return nnx.Sequential(*parts), squares
    own = importlib.import_module(kind).layers
    start = [own.Conv2D(3, 3, 2, "same")]
    if padding != "same":
        start = [own.ZeroPadding2D(padding), own.Conv2D(3, 3, 2)]
    rest = [own.BatchNormalization(momentum=decay, epsilon=1e-5), own.ReLU(), own.Flatten()]
    network = importlib.import_module(kind).Sequential(
        [own.Input((8, 8, 2)), *start, *rest, own.Dense(2)]
    )
    return network, lambda net, x: net(x, training=training) ** 2


def flatten_of(report):
    """The argument that the report says to pass."""
    fix = report.findings[0].fix
    return eval(fix[fix.index("{") : fix.rindex("}") + 1])


@pytest.mark.long
@pytest.mark.parametrize("kind", PORTS[1:])
def test_padding_a_flattens_order_and_momentum_in_turn(kind):
    report = check(convnet(), convnet(kind, "same"), IMAGES)
    causes = [("padding", ((1, 1), (1, 1)), ((0, 1), (0, 1)))]
    assert found(report) == ("forward", "conv", causes)
    port = convnet(kind, decay=0.99)
    report = check(convnet(), port, IMAGES)
    causes = [("flatten", "channels first", "channels last")]
    assert found(report) == ("forward", "between norm and head", causes)
    assert [*flatten_of(report).values()] == [((3, 4, 4), (1, 2, 0))]
    report = check(convnet(), port, IMAGES, flatten=flatten_of(report))
    assert found(report) == ("statistics", "norm", [("momentum", pytest.approx(0.1), 0.99)])
    assert "a momentum of 0.9." in report.findings[0].fix
    port = convnet(kind)
    report = check(convnet(), port, IMAGES, flatten=flatten_of(check(convnet(), port, IMAGES)))
    assert report.passed
    is_fused = kind == "tf_keras"  # Its kernel keeps the unbiased variance, as torch does.
    assert any("a factor of 1.016" in x for x in report.notes) != is_fused


def test_statistics_a_mode_and_a_needless_flatten_within_one_framework():
    report = check(convnet(), convnet(decay=0.99), IMAGES)
    assert (report.parted_first, report.first_layer) == ("statistics", "norm")
    assert "a momentum of 0.1." in report.findings[0].fix
    report = check(convnet(), convnet(training=False), IMAGES)
    assert found(report) == ("forward", "norm", [("mode", "training", "inference")])
    report = check(convnet(training=False), convnet(decay=0.99, training=False), IMAGES)
    assert report.passed and "In training they would part" in report.notes[0]
    report = check(convnet(), convnet(), IMAGES, flatten={"head": ((3, 4, 4), (1, 2, 0))})
    assert report.findings[0].fix == "Leave head out of flatten."
    port = convnet()
    port[0].norm.momentum = None  # A plain average.
    assert found(check(convnet(), port, IMAGES)) == ("statistics", "norm", [])


def test_a_pools_padding_and_a_map_that_is_folded():
    first = named(conv=nn.Conv2d(2, 3, 1), pool=nn.MaxPool2d(3, 2, 1))
    port = keras.Sequential(
        [keras.Input((8, 8, 2)), layers.Conv2D(3, 1), layers.MaxPool2D(3, 2, "same")]
    )
    losses = lambda net, x: net(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) ** 2, squares
    report = check(*zip((first, port), losses, strict=True), IMAGES)
    assert (report.first_layer, report.causes) == ("pool", ["padding"])

    first = named(up=nn.Linear(4, 12), fold=nn.Unflatten(1, (3, 2, 2)), conv=nn.Conv2d(3, 1, 2))
    parts = [layers.Dense(12), layers.Reshape((2, 2, 3)), layers.Conv2D(1, 2)]
    sides = (first, squares), (keras.Sequential([keras.Input((4,)), *parts]), squares)
    report = check(*sides)
    assert (report.first_layer, report.causes) == ("between up and conv", ["flatten"])
    assert check(*sides, flatten=flatten_of(report)).passed


def test_zeros_that_are_added_before_a_layer_count_as_its_padding():
    def padded(widths):
        port = convnet(padding=0)
        port[0].conv.register_forward_pre_hook(lambda _, x: nn.functional.pad(x[0], widths))
        return port

    assert not check(convnet(), padded((1, 1, 1, 1)), IMAGES).notes
    causes = [("padding", ((1, 1), (1, 1)), ((1, 1), (0, 2)))]
    assert found(check(convnet(), padded((0, 2, 1, 1)), IMAGES)) == ("forward", "conv", causes)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_statistics_that_cannot_be_seen_are_not_passed_in_silence():
    port, loss = convnet(decay=0.5)
    with pytest.warns(OptiframeWarning, match="running statistics of norm are not compared"):
        check(convnet(), (torch.jit.script(port), loss), IMAGES)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(8), nn.MultiheadAttention(8, 2, batch_first=True)
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        y = self.norm(x)
        x = x + self.attention(y, y, y)[0]
        return x + self.down(self.up(x).relu())


class LinenBlock(linen.Module):
    heads: int

    @linen.compact
    def __call__(self, x):
        x = x + linen.MultiHeadDotProductAttention(self.heads)(linen.LayerNorm(1e-5)(x))
        return x + linen.Dense(8)(jax.nn.relu(linen.Dense(8)(x)))


class KerasBlock(layers.Layer):
    def __init__(self, heads):
        super().__init__()
        self.down, self.up = layers.Dense(8), layers.Dense(8, "relu")
        self.attention = layers.MultiHeadAttention(heads, 8 // heads)
        self.norm = layers.LayerNormalization(epsilon=1e-5)

    def call(self, x):
        y = self.norm(x)
        x = x + self.attention(y, y)
        return x + self.down(self.up(x))


class KerasTransformer(keras.Model):
    def __init__(self, heads):
        super().__init__()
        self.embed, self.blocks = layers.Embedding(10, 8), [KerasBlock(n) for n in heads]

    def call(self, inputs):
        x = self.embed(inputs["tokens"])
        for block in self.blocks:
            x = block(x)
        return x


@pytest.mark.long
@pytest.mark.parametrize("kind", ["keras", "linen"])
def test_a_transformer_with_dict_inputs(kind):
    batch = {"tokens": RANDOM.integers(0, 10, (3, 5))}

    def port(heads):
        if kind == "keras":
            (model := KerasTransformer(heads))(batch)
            return model, squares
        module = linen.Sequential([linen.Embed(10, 8), *map(LinenBlock, heads)])
        loss = jax.jit(lambda params, x: module.apply(params, x["tokens"]) ** 2)
        return module.init(jax.random.key(0), batch["tokens"]), loss

    network = named(embed=nn.Embedding(10, 8), first=Block(), second=Block())
    first = network, lambda net, x: net(x["tokens"]) ** 2
    assert check(first, port([2, 2]), batch).passed
    report = check(first, port([2, 4]), batch)
    assert report.first_layer == "second.attention" and "heads is 2 in torch" in report.explanation


def test_a_shared_layer_that_is_called_in_another_order():
    class Siamese(nn.Module):
        def __init__(self, activation, order):
            super().__init__()
            self.shared, self.head = nn.Linear(4, 6), nn.Linear(6, 2)
            self.activation, self.order = activation, order

        def forward(self, x):
            a, b = [self.shared(each) for each in (x, x.flip(1))[:: self.order]][:: self.order]
            return self.head(self.activation(a - b))

    first = Siamese(torch.tanh, 1), squares
    assert check(first, (Siamese(torch.tanh, -1), squares)).passed
    assert check(first, (Siamese(torch.relu, -1), squares)).first_layer == "between shared and head"


@pytest.mark.long
def test_a_port_that_maps_over_its_examples_and_recomputes():
    def port(activation):
        parts = [linen.Dense(8), activation, linen.Dense(8), linen.LayerNorm(1e-5), linen.Dense(2)]
        params, loss = of_linen(linen.Sequential(parts))
        return params, jax.jit(jax.vmap(jax.checkpoint(loss), (None, 0)))

    assert check(mlp(), port(jnp.tanh)).passed
    assert check(mlp(), port(jax.nn.relu)).first_layer == "between fc1 and fc2"


def test_a_loss_that_cannot_be_watched_is_still_judged_and_says_so():
    def mapped(network, x):
        return torch.vmap(network)(x) ** 2

    with pytest.warns(OptiframeWarning, match="no layers or running statistics are compared"):
        assert check(mlp(), (mlp()[0], mapped)).passed
    report = check(mlp(), (mlp(activation="relu")[0], mapped))
    assert found(report) == ("forward", None, []) and "are watched" in report.explanation


def state_of(network):
    if isinstance(network, nn.Module):
        hooks = [len(x._forward_hooks) + len(x._forward_pre_hooks) for x in network.modules()]
        grads = [x.grad for x in network.parameters()]
        return {k: x.numpy().copy() for k, x in network.state_dict().items()}, hooks, grads
    if isinstance(network, nnx.Module):
        classes = [type(x) for _, x in nnx.iter_graph(network)]
        return [*map(np.array, jax.tree.leaves(nnx.state(network)))], classes
    own = [
        {k: x for k, x in vars(each).items() if k in ("call", "activation")}
        for each in network.layers
    ]
    return network.get_weights(), own


@pytest.mark.parametrize("kind", ["torch", "keras", pytest.param("nnx", marks=pytest.mark.long)])
@pytest.mark.parametrize("failing_call", [4, None])
def test_nothing_stays_changed_even_after_an_interrupt(kind, failing_call):
    first, (port, loss), calls = convnet(), convnet(kind), []
    before = state_of(first[0]), state_of(port)

    def interrupted(network, x):
        calls.append(loss(network, x))
        if len(calls) == failing_call:  # The port has the first's weights, and is being watched.
            raise KeyboardInterrupt
        return calls[-1]

    if failing_call:
        with pytest.raises(KeyboardInterrupt):
            check(first, (port, interrupted), IMAGES)
    else:
        check(first, (port, interrupted), IMAGES)
    np.testing.assert_equal((state_of(first[0]), state_of(port)), before)
