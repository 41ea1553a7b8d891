"""flax, Equinox and Haiku."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

from optiframe import Optimizer, checkpoint, explain, to_optax

pytestmark = pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")

KEY = jax.random.key(0)
SHRINK = {"name": "sgdw", "lr": 0.1, "weight_decay": {"value": 1, "exclude": ["norm", "embedding"]}}
LIFTED = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}


def told(model):
    rows = explain("muon", model)
    assert [row.name for row in rows if row.guessed] == []
    return {row.name: (row.role, row.layout) for row in rows}


def shapes(module, *inputs):
    return jax.eval_shape(module.init, KEY, *map(jnp.ones, inputs))


def stepped(spec, params):
    tx = to_optax(spec)
    grads = jax.tree.map(lambda x: jnp.sin(7 * x), params)
    return optax.apply_updates(params, jax.jit(tx.update)(grads, tx.init(params), params)[0])


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        heads = nn.DenseGeneral((2, 3), name="q_proj")(nn.LayerNorm()(x))
        return nn.Dense(4)(nn.DenseGeneral(5, (-2, -1), name="o_proj")(heads)), None


@pytest.mark.parametrize("name", ["muon", "lamb", "adafactor"])
@pytest.mark.parametrize("lift", [nn.scan, nn.vmap])
@pytest.mark.long
def test_a_lifted_module_gets_the_updates_of_its_copies(lift, name, float64):
    random = np.random.default_rng(0)
    lifted = shapes(lift(Block, **LIFTED)(), (3, 4), (3, 4))["params"]
    params = {"blocks": jax.tree.map(lambda x: random.normal(size=x.shape), lifted)}

    def unrolled(tree):
        return {f"block_{i}": jax.tree.map(lambda x, i=i: x[i], tree["blocks"]) for i in range(3)}

    spec = {"name": name, "lr": 0.1}
    pair = unrolled(stepped(spec, params)), stepped(spec, unrolled(params))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-12), *pair)


@pytest.mark.parametrize("layer", ["query", "q_proj", "wq", "to_k"])
def test_heads_are_outputs_under_any_usual_name(layer):
    tree = {layer: {"kernel": jnp.ones((64, 4, 16))}}
    assert told(tree) == {f"{layer}/kernel": ("kernel", "out 64, in 64")}


def test_dense_general_is_told_by_its_bias():
    tree = {"mix": shapes(nn.DenseGeneral((2, 3)), (4,))["params"]}
    assert told(tree) == {"mix/kernel": ("kernel", "out 6, in 4"), "mix/bias": ("bias", "6")}


def test_nnx_layers_that_vmap_has_stacked():
    def block(key):
        rngs = nnx.Rngs(key)
        return nnx.Dict(up=nnx.Linear(4, 6, rngs=rngs), norm=nnx.RMSNorm(6, rngs=rngs))

    found = told(nnx.Dict(layers=nnx.vmap(block)(jax.random.split(KEY, 3))))
    assert found["layers/up/kernel"] == ("kernel", "3 x (out 6, in 4)")
    assert found["layers/norm/scale"] == ("norm", "3 x (6)")


class Tagger(eqx.Module):
    a: eqx.nn.Embedding
    b: eqx.nn.LayerNorm
    c: eqx.nn.MLP
    drop: eqx.nn.Dropout
    offsets: jax.Array

    def __init__(self):
        self.a, self.b = eqx.nn.Embedding(5, 4, key=KEY), eqx.nn.LayerNorm(4)
        self.c, self.drop = eqx.nn.MLP(4, 2, 3, 1, key=KEY), eqx.nn.Dropout(inference=True)
        self.offsets = jnp.arange(2)

    def __call__(self, token):
        return self.drop(self.c(self.b(self.a(token))))[self.offsets].sum()


def ones(model):
    return jax.tree.map(lambda x: jnp.ones_like(x) if eqx.is_inexact_array(x) else x, model)


@pytest.mark.parametrize("compiled", [eqx.filter_jit, lambda f: f], ids=["jit", "eager"])
def test_equinoxs_modules_tell_by_their_types_and_need_no_filter_in_update(compiled):
    model, tx = ones(Tagger()), to_optax(SHRINK | {"moving_average": {"decay": 0.5}})
    state = tx.init(eqx.filter(model, eqx.is_array))
    grads = eqx.filter_grad(lambda model: 0 * model(1))(model)
    updates, state = compiled(tx.update)(grads, state, model)
    model = eqx.apply_updates(model, updates)
    weights = (model.a.weight, model.b.weight, model.b.bias, model.c.layers[0].weight)
    np.testing.assert_allclose([x.mean() for x in weights], [1, 1, 1, 0.9], rtol=1e-6)
    assert tx.average(state, model)(1) == pytest.approx(2 * 0.95 * (1 + 3 * 0.95 * 5))


def test_an_equinox_model_with_a_layer_left_out_steps_as_in_optax():
    model = Tagger()
    trained = eqx.tree_at(lambda x: x.a.weight, eqx.filter(model, eqx.is_inexact_array), None)
    ours, theirs = (
        tx.update(trained, tx.init(trained), model)[0]
        for tx in (
            to_optax({"name": "adamw", "lr": 0.1, "weight_decay": 1}),
            optax.adamw(0.1, weight_decay=1),
        )
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, theirs)


def test_the_common_api_and_checkpoints_take_an_equinox_model(tmp_path):
    optimizer = Optimizer("adam", Tagger())
    first = optimizer.minimize(lambda model: model(1))
    assert optimizer.params(1) < first
    optimizer.save(tmp_path / "run", params=True)
    tx = to_optax("adam")
    model, state = checkpoint.load(tmp_path / "run", tx, Tagger(), state=tx.init(Tagger()))
    assert (model(1), tx.metrics(state)["step"]) == (optimizer.params(1), 1)


def test_equinox_stacks_and_convolutions():
    stack = eqx.filter_vmap(lambda key: eqx.nn.Linear(4, 6, key=key))(jax.random.split(KEY, 3))
    assert told([stack, eqx.nn.Conv1d(4, 6, 3, key=KEY)]) == {
        "0/weight": ("kernel", "3 x (out 6, in 4)"),
        "0/bias": ("bias", "3 x (6)"),
        "1/weight": ("kernel", "out 6, in 4, window 3"),
        "1/bias": ("bias", "6"),
    }


def test_haiku():
    def network(tokens):
        x = hk.Embed(5, 4)(tokens.astype(int)) + hk.get_parameter("pos", (3, 4), init=jnp.zeros)
        x = hk.LayerNorm(-1, True, True)(hk.Conv1D(6, 3)(x))
        return hk.layer_stack(2)(lambda x: hk.Linear(6)(x))(hk.Linear(6, name="up")(x[:, :5]))

    params = hk.transform(network).init(KEY, jnp.ones(3))
    found = {name.replace("__layer_stack_no_per_layer", "_"): x for name, x in told(params).items()}
    assert found == {
        "embed/embeddings": ("embedding", ""),
        "~/pos": ("embedding", ""),
        "conv1_d/w": ("kernel", "out 6, in 4, window 3"),
        "conv1_d/b": ("bias", ""),
        "layer_norm/scale": ("norm", ""),
        "layer_norm/offset": ("norm", ""),
        "up/w": ("kernel", "out 6, in 5"),
        "up/b": ("bias", ""),
        "_/linear/w": ("kernel", "2 x (out 6, in 6)"),
        "_/linear/b": ("bias", "2 x (6)"),
    }
    tx, params = to_optax(SHRINK), ones(params)
    updates = tx.update(optax.tree.zeros_like(params), tx.init(params), params)[0]
    assert [name for name, x in updates.items() if optax.tree.sum(x) == 0] == [
        "embed",
        "layer_norm",
        "~",
    ]


@pytest.mark.parametrize("names", [("c1", "c2", "c3"), ("conv1", "conv2", "out"), ("q", "k", "v")])
@pytest.mark.parametrize("use_bias", [True, False])
def test_a_convolution_keeps_its_window_under_any_name(names, use_bias):
    conv = nn.Conv(16, (3, 3), use_bias=use_bias)
    tree = {n: shapes(conv, (4, 4, c))["params"] for n, c in zip(names, (3, 16, 16), strict=True)}
    assert {told(tree)[f"{n}/kernel"][1] for n in names[1:]} == {"out 16, in 16, window 3x3"}


@pytest.mark.parametrize("use_bias", [True, False])
def test_a_scan_along_the_second_axis_is_found_and_called_a_guess(use_bias, float64):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x = x if use_bias else nn.RMSNorm()(x)
            return nn.Dense(4, use_bias, name="wo")(nn.Dense(6, use_bias, name="wi")(x)), None

    random = np.random.default_rng(0)
    first = shapes(nn.scan(Layer, **LIFTED)(), (4,), (3,))
    first = jax.tree.map(lambda x: random.normal(size=x.shape), first)
    with pytest.warns(match=r'"stacked": \[1\]'):
        second = stepped("lamb", jax.tree.map(lambda x: x.swapaxes(0, 1), first))
    expected = stepped({"name": "lamb", "parameters": [{"match": "*", "stacked": 1}]}, first)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a.swapaxes(0, 1), b), second, expected)
