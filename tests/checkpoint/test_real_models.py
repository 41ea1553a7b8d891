"""Attention, stacks, running statistics and flattened maps on their way to another model."""

import tracemalloc

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import optiframe
import support
from optiframe import CheckpointError, OptiframeWarning, Optimizer
from support.convnets import names_in

pytestmark = pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")

RANDOM = np.random.default_rng(0)


def trained(model, spec="adam"):
    """Its state after a step."""
    optimizer = Optimizer(spec, model)
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizer.step()
    return optimizer.state_dict(params=True)


def linears(*names):
    return nn.ModuleDict({name: nn.Linear(4, 4) for name in names})


def test_attentions_layers_pair_by_meaning_whatever_their_order():
    model, layer = linears("k", "v", "q", "proj"), keras.layers.MultiHeadAttention(2, 2)
    x = RANDOM.normal(size=(1, 3, 4)).astype(np.float32)
    layer(x, x)
    Optimizer("adam", layer).load_state_dict(trained(model))
    heads = (model[n](torch.tensor(x)).view(1, 3, 2, 2).transpose(1, 2) for n in "qkv")
    attended = nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    np.testing.assert_allclose(layer(x, x), model.proj(attended).detach(), atol=1e-5)


def test_a_fused_matrix_splits_and_joins_with_its_slots():
    fused, apart = nn.MultiheadAttention(4, 2), linears("v_proj", "o_proj", "q_proj", "k_proj")
    saved, optimizer = trained(fused, "adafactor"), Optimizer("adafactor", apart)
    optimizer.load_state_dict(saved)
    assert torch.equal(apart.k_proj.weight, fused.in_proj_weight[4:8])
    assert torch.equal(apart.v_proj.bias, fused.in_proj_bias[8:])
    back = Optimizer("adafactor", nn.MultiheadAttention(4, 2))
    back.load_state_dict(optimizer.state_dict(params=True))
    np.testing.assert_equal(back.state_dict(params=True), saved)


def test_the_thirds_of_a_plain_layer_are_a_guess():
    fused, apart = linears("out"), linears("q", "k", "v", "out")
    fused["qkv"] = nn.Linear(4, 12)
    with pytest.raises(CheckpointError, match=r"all queries.*names={'query': 'q', 'key': 'k', 'v"):
        Optimizer("adam", apart).load_state_dict(trained(fused))
    names = {"query": "q", "key": "k", "value": "v"}
    Optimizer("adam", apart).load_state_dict(trained(fused), names=names)
    assert torch.equal(apart.v.weight, fused.qkv.weight[8:])
    with pytest.raises(CheckpointError, match="cannot be split"):
        Optimizer("adafactor", apart).load_state_dict(trained(fused, "adafactor"), names="in_order")


def test_unrolled_layers_stack_in_the_order_of_their_numbers_and_back():
    model = nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(3, 4) for _ in range(12))})
    stack = {"blocks": {"kernel": jnp.zeros((12, 3, 4)), "bias": jnp.zeros((12, 4))}}
    saved, scanned = trained(model), Optimizer("adam", stack)
    scanned.load_state_dict(saved)
    expected = np.stack([layer.weight.detach().T for layer in model.layers])
    np.testing.assert_array_equal(scanned.params["blocks"]["kernel"], expected)
    back = Optimizer("adam", model)
    back.load_state_dict(scanned.state_dict(params=True))
    np.testing.assert_equal(back.state_dict(params=True)["params"], saved["params"])
    saved["params"]["layers.3.bias"]["counts"]["step"] = 0
    with pytest.raises(CheckpointError, match=r"layers.3.bias.*other counts"):
        scanned.load_state_dict(saved)


def test_a_pairing_by_order_alone_is_called_a_guess():
    saved, model = trained(linears("actor", "critic")), linears("value", "policy")
    with pytest.raises(CheckpointError, match="actor -> value, critic -> policy"):
        Optimizer("adam", model).load_state_dict(saved)
    Optimizer("adam", model).load_state_dict(saved, names={"actor": "policy"})
    np.testing.assert_array_equal(
        model.policy.bias.detach(), saved["params"]["actor.bias"]["value"]
    )


X = RANDOM.normal(2, 3, (6, 3)).astype(np.float32)


def normed():
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4, affine=False, momentum=None)
    return nn.Sequential(*layers)


def keras_normed():
    plain = keras.layers.BatchNormalization(epsilon=1e-5, center=False, scale=False)
    layers = keras.layers.Dense(4), keras.layers.BatchNormalization(epsilon=1e-5), plain
    model = keras.Sequential([keras.Input((3,)), *layers])
    return model, lambda model: model(X)


def nnx_normed():
    options = {"rngs": nnx.Rngs(0), "use_running_average": True}
    plain = nnx.BatchNorm(4, use_bias=False, use_scale=False, **options)
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, **options), plain)
    return model, lambda model: model(X)


def linen_normed():
    plain = linen.BatchNorm(True, use_bias=False, use_scale=False)
    module = linen.Sequential([linen.Dense(4), linen.BatchNorm(True), plain])
    return module.init(jax.random.key(0), X), lambda variables: module.apply(variables, X)


@pytest.mark.parametrize("make", [keras_normed, nnx_normed, linen_normed])
def test_running_statistics_travel_with_the_parameters(make):
    model, (other, evaluate), back = normed(), make(), normed().eval()
    model(torch.tensor(X))
    optimizer = Optimizer("adamw", other)
    optimizer.load_state_dict(trained(model, "adamw"))
    expected = model.eval()(torch.tensor(X)).detach()
    np.testing.assert_allclose(evaluate(optimizer.params), expected, atol=1e-5)
    Optimizer("adamw", back).load_state_dict(optimizer.state_dict(params=True))
    assert torch.equal(back(torch.tensor(X)), expected)


def test_torch_gets_its_batch_counts_back_and_missing_statistics_are_refused():
    model, other = normed(), normed()
    model(torch.tensor(X))
    saved = trained(model)
    Optimizer("adam", other).load_state_dict(saved)
    assert other[2].num_batches_tracked == 1
    with pytest.raises(CheckpointError, match="no place for the running statistics"):
        Optimizer("adam", linen_normed()[0]["params"]).load_state_dict(saved)
    del saved["statistics"]
    with pytest.raises(CheckpointError, match="saved state lacks the running statistics of 1, 2"):
        Optimizer("adam", other).load_state_dict(saved)
    del saved["surroundings"]  # As an earlier release wrote it, which must still open.
    for version in (1, 2, 3):
        with pytest.warns(OptiframeWarning, match="state lacks the running statistics of 1, 2"):
            Optimizer("adam", other).load_state_dict(saved | {"format": version})


def test_statistics_in_a_tree_are_not_decayed():
    variables = linen_normed()[0]
    after = Optimizer("adamw", variables).step(jax.tree.map(jnp.zeros_like, variables))
    np.testing.assert_equal(*jax.device_get([x["batch_stats"] for x in (after, variables)]))


def test_the_order_of_a_flattened_map_can_be_stated():
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten(), nn.Linear(2 * 3 * 4, 5))
    layers = keras.layers.Conv2D(2, 2), keras.layers.Flatten(), keras.layers.Dense(5, name="head")
    other = keras.Sequential([keras.Input((4, 5, 1)), *layers], name="net")
    x, saved = RANDOM.normal(size=(2, 4, 5, 1)).astype(np.float32), trained(model)
    expected, optimizer = (
        model(torch.tensor(x).permute(0, 3, 1, 2)).detach(),
        Optimizer("adam", other),
    )
    with pytest.raises(CheckpointError, match=r"net/head may take.*flatten={'net/head': \[24\]}"):
        optimizer.load_state_dict(saved)
    optimizer.load_state_dict(saved, flatten={"net/head": [24]})
    assert np.abs(other(x) - expected).max() > 0.01
    optimizer.load_state_dict(saved, flatten={"net/head": ((2, 3, 4), (1, 2, 0))})
    np.testing.assert_allclose(other(x), expected, atol=1e-5)
    moment = saved["params"]["2.weight"]["slots"]["exp_avg"].reshape(5, 2, 12).mT.reshape(5, 24)
    slots = optimizer.state_dict()["params"]["net/head/kernel"]["slots"]
    np.testing.assert_array_equal(slots["exp_avg"], moment)
    for given, message in ({"hed": ()}, "no layer 'hed'"), ({"net/head": ((2, 3), (1, 0))}, "24"):
        with pytest.raises(CheckpointError, match=f"flatten: .*{message}"):
            optimizer.load_state_dict(saved, flatten=given)


@pytest.mark.parametrize("params", [False, True])
def test_a_load_never_holds_the_whole_file(params, tmp_path):
    optimizer = support.make("torch", "adam", {f"w{i}": np.ones((300, 300)) for i in range(16)})
    optimizer.save(tmp_path / "run", params=params)
    tracemalloc.start()  # It sees NumPy's arrays, and not torch's.
    optimizer.load(tmp_path / "run")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0.02 < peak / (tmp_path / "run").stat().st_size < 0.5


@pytest.mark.parametrize("kind", ["torch", "keras", "nnx"])
def test_an_ensemble_refuses_a_layer_that_its_members_share(kind):
    dense, joined = {
        "torch": (lambda: nn.Linear(3, 3), nn.Sequential),
        "keras": (lambda: keras.layers.Dense(3), lambda *x: keras.Sequential(x)),
        "nnx": (lambda: nnx.Linear(3, 3, rngs=nnx.Rngs(0)), nnx.Sequential),
    }[kind]
    trunk = dense()
    with pytest.raises(ValueError, match="the members share"):
        optiframe.Ensemble(lambda: joined(trunk, dense()), 2).fit(X, X, n_epochs=1)
    if kind == "torch":
        trunk.requires_grad_(False)
        frozen = optiframe.Ensemble(lambda: joined(trunk, dense()), 2)
        frozen.fit(X, X, n_epochs=1)
        np.testing.assert_array_equal(frozen.get_weights()[1, :9], trunk.weight.ravel())


def test_statistics_follow_parameters_that_are_named_one_by_one():
    first, second = (nn.ModuleDict({n: nn.BatchNorm1d(3) for n in "ab"}) for _ in range(2))
    first.a(torch.tensor(X))
    names = {f"{a}.{leaf}": f"{b}.{leaf}" for a, b in ("ab", "ba") for leaf in ("weight", "bias")}
    Optimizer("adam", second).load_state_dict(trained(first), names=names)
    torch.testing.assert_close(second.b.state_dict(), first.a.state_dict())


def test_keras_layers_of_one_name_keep_their_statistics():
    def towers():
        x, made = keras.Input((3,)), []
        for scale in (1.0, 2.0):
            inner = keras.Input((3,))
            made.append(
                keras.Model(inner, keras.layers.BatchNormalization(name="bn")(inner * scale))
            )
        return keras.Model(x, made[0](x) + made[1](x))

    first, second = towers(), towers()
    first(X, training=True)
    Optimizer("adam", second).load_state_dict(Optimizer("adam", first).state_dict(params=True))
    np.testing.assert_equal(second.get_weights(), first.get_weights())


def test_a_square_kernel_whose_outputs_are_a_guess_is_refused_and_its_factors_do_not_turn():
    model = nn.Module()
    model.weight, model.bias = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.zeros(4))
    target = Optimizer("adam", {"dense": {"kernel": jnp.zeros((4, 4)), "bias": jnp.zeros(4)}})
    with pytest.raises(CheckpointError, match=r"guess which axis.*weight -> dense/kernel"):
        target.load_state_dict(trained(model))
    said = {"parameters": [{"match": "weight", "outputs": [1]}]}
    with pytest.warns(OptiframeWarning, match="another spec"):
        target.load_state_dict(trained(model, {"name": "adam", **said}))
    np.testing.assert_array_equal(target.params["dense"]["kernel"], model.weight.detach())
    soap = Optimizer("soap", {"w": np.zeros((4, 4)), "b": np.zeros(4)})
    with pytest.raises(CheckpointError, match="is a factor"):
        soap.load_state_dict(
            trained(nn.Linear(4, 4), "soap"), names={"weight": ("w", (1, 0)), "bias": "b"}
        )


def test_scalars_join_into_a_stack():
    def tree(lead, alpha):
        return {"Dense_0": {"kernel": np.ones((*lead, 2, 4))}, "alpha": np.array(alpha)}

    saved = Optimizer("nadam", {f"block_{i}": tree((), i + 0.5) for i in range(3)})
    stack = Optimizer("nadam", {"blocks": tree((3,), [0.0] * 3)})
    stack.load_state_dict(saved.state_dict(params=True))
    assert stack.params["blocks"]["alpha"].tolist() == [0.5, 1.5, 2.5]


def test_a_map_that_is_joined_with_other_inputs_and_a_norm_after_it():
    saved = trained(nn.Sequential(nn.Conv1d(1, 2, 1), nn.LayerNorm(7), nn.Linear(7, 7, bias=False)))
    shapes = {"conv": {"kernel": (1, 1, 2), "bias": (2,)}, "head": {"kernel": (7, 7)}}
    shapes["ln"] = {"scale": (7,), "bias": (7,)}
    optimizer = Optimizer(
        "adam", jax.tree.map(np.zeros, shapes, is_leaf=lambda x: type(x) is tuple)
    )
    joined = [((2, 3), (1, 0)), 1]
    with pytest.raises(CheckpointError, match="head, ln may take"):
        optimizer.load_state_dict(saved)
    optimizer.load_state_dict(saved, flatten={"head": joined, "ln": joined})
    expected = saved["params"]["2.weight"]["value"].T[[0, 3, 1, 4, 2, 5, 6]]
    np.testing.assert_array_equal(optimizer.params["head"]["kernel"], expected)


def test_an_approximators_slots_go_where_names_send_its_fused_weights(tmp_path):
    class Pair(nn.ModuleDict):
        def forward(self, x):
            return sum((x.sum() * i * p).sin().sum() for i, p in enumerate(self.parameters())) + x

    def made(layer):
        return optiframe.Approximator(lambda: Pair({n: layer() for n in "ab"}), optimizer="adam")

    fused, apart = made(lambda: nn.MultiheadAttention(4, 2)), made(lambda: linears(*"qkvo"))
    fused.fit(X, X, n_epochs=1)
    fused.save(tmp_path / "run")
    apart.load(tmp_path / "run", names={"a": "b", "b": "a"})
    theirs, ours = (x.optimizer.state_dict(params=True)["params"] for x in (fused, apart))
    source, target = theirs["a.in_proj_weight"], ours["b.k.weight"]
    np.testing.assert_array_equal(target["value"], source["value"][1])
    np.testing.assert_array_equal(target["slots"]["exp_avg"], source["slots"]["exp_avg"][1])


def test_square_experts_that_go_to_another_framework_as_stored_are_a_guess():
    target = Optimizer("adam", {"experts_w1": jnp.zeros((3, 4, 4))})
    model = nn.Module()
    model.experts_w1 = nn.Parameter(torch.randn(3, 4, 4))
    with pytest.raises(CheckpointError, match="guess which axis") as error:
        target.load_state_dict(trained(model))
    for names in ("in_order", names_in(error.value)):
        target.load_state_dict(trained(model), names=names)
        np.testing.assert_array_equal(target.params["experts_w1"], model.experts_w1.detach())
    Optimizer("adam", model).load_state_dict(trained(model))
