"""Which saved layer becomes which layer here."""

import numpy as np
import pytest

import optiframe
from optiframe import CheckpointError
from optiframe.checkpoint.names import Param, Side, match

pytestmark = pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")


def side(description):
    """`backend: layer ...`, where each layer has a 4x4 kernel, or n x 4 if written `layer=n`."""
    backend, layers = description.split(": ")
    leaf, params = ".weight" if backend == "torch" else "/kernel", {}
    for layer in layers.split():
        name, _, rows = layer.partition("=")
        params[name + leaf] = Param("kernel", (int(rows or 4), 4), bare=False)
    return Side(params, backend)


def targets(saved, ours, names=None):
    """The layers that the saved ones become, in the saved order."""
    pairs = match(side(saved), side(ours), names)
    return " ".join(pairs[name][:-7] for name in side(saved).params)


@pytest.mark.parametrize(
    ("saved", "ours", "expected"),
    [
        ("torch: a=1 b=2", "jax: x=2 y=1", "y x"),
        ("torch: 0 2 10", "jax: fc_10 fc_8 fc_9", "fc_8 fc_9 fc_10"),
        ("keras: dense dense_1", "keras: dense_1 dense_2", "dense_1 dense_2"),
        ("keras: m/dense_9 m/dense_10", "torch: fc1 fc2", "fc1 fc2"),
        ("keras: dense_1 dense", "keras: dense_3 dense_2", "dense_3 dense_2"),
        ("torch: value policy", "jax: params/policy params/value", "params/value params/policy"),
        ("torch: module.b module.a", "torch: _orig_mod.a _orig_mod.b", "_orig_mod.b _orig_mod.a"),
        ("torch: h.0.q h.0.k h.1.q", "jax: h_0/k h_0/q h_1/q", "h_0/q h_0/k h_1/q"),
        ("torch: v.0 v.2 pi.0", "jax: pi/d_0 v/d_0 v/d_1", "v/d_0 v/d_1 pi/d_0"),
        ("keras: b/d b/d_1 b_1/d_2", "torch: 0.0 0.2 1.0", "0.0 0.2 1.0"),
    ],
)
def test_shapes_names_and_numbers_decide(saved, ours, expected):
    assert targets(saved, ours) == expected


def test_the_order_of_declaration_is_used_only_when_asked_for():
    sides = "torch: hidden head", "jax: Dense_0 Dense_1"
    with pytest.raises(CheckpointError, match=r"names={'hidden': 'Dense_0', 'head': 'Dense_1'}"):
        targets(*sides)
    assert targets(*sides, "in_order") == "Dense_0 Dense_1"


@pytest.mark.parametrize(
    ("saved", "ours"),
    [
        ("torch: fc1 fc2", "jax: head hidden"),
        ("jax: head hidden", "keras: dense dense_1"),
        ("torch: actor critic", "keras: critic policy"),
        ("torch: fc2 fc1", "keras: dense dense_1"),
    ],
)
def test_an_order_that_cannot_be_trusted_is_refused(saved, ours):
    with pytest.raises(CheckpointError, match=r"equal shapes.*names="):
        targets(saved, ours)


def test_the_users_names_come_first_and_the_rest_is_automatic():
    saved, ours = "torch: fc1 fc2 out=1", "jax: head hidden last=1"
    assert targets(saved, ours, {"fc1": "hidden"}) == "hidden head last"
    assert targets(saved, ours, {"fc1.weight": "hidden/kernel"}) == "hidden head last"
    assert targets("jax: a b", "jax: a b", {"a": "b", "b": "a"}) == "b a"
    blocks = targets("torch: a.0 a.1 b.0", "jax: x/d_0 y/d_0 y/d_1", {"a": "y"})
    assert blocks == "y/d_0 y/d_1 x/d_0"


@pytest.mark.parametrize(
    ("ours", "names", "message"),
    [
        ("torch: a=1", None, r"this optimizer has no b\.weight"),
        ("torch: a=1 b c", None, r"the saved state lacks c\.weight"),
        ("torch: a=1 c", None, r"lacks c\.weight and this optimizer has no b\.weight"),
        ("jax: x=1 y=5", None, r"y/kernel of shape \(5, 4\).*b\.weight of shape \(4, 4\)"),
        ("jax: x=1 y", {"b.wieght": "y/kernel"}, r"Did you mean 'b\.weight'"),
        ("jax: x=1 y", {"b.weight": "z"}, "has no parameter 'z'"),
        ("jax: x=1 y", {"b": "z"}, "has no layer 'z'"),
        ("jax: x=1 y", {"b": ("y", (1, 0))}, "axes go with one parameter"),
        ("jax: x=1 y", {"a.weight": "y/kernel", "b.weight": "y/kernel"}, "2 saved parameters"),
    ],
)
def test_what_does_not_fit_is_named(ours, names, message):
    with pytest.raises(CheckpointError, match=message):
        targets("torch: a=1 b", ours, names)


def test_arrays_outside_layers_go_by_name_only():
    saved = optiframe.Optimizer("adam", {"w": np.ones(2)}).state_dict()
    with pytest.raises(CheckpointError, match=r"lacks v.*has no w"):
        optiframe.Optimizer("adam", {"v": np.ones(2)}).load_state_dict(saved)


@pytest.mark.parametrize("members", [None, 2])
def test_a_square_array_outside_a_layer_needs_its_axes(members):
    kernel = np.arange(8.0).reshape(2, 2, 2)[0 if members is None else slice(None)]
    spec = {"name": "nadam", "lr": 0}
    layered = optiframe.Optimizer(spec, {"dense": {"kernel": kernel}}, members=members)
    layered.step(layered.params)
    saved = layered.state_dict(params=True)
    bare = optiframe.Optimizer(spec, {"w": 0 * kernel}, members=members)
    with pytest.raises(CheckpointError, match="Give the axes"):
        bare.load_state_dict(saved, names={"dense/kernel": "w"})
    with pytest.raises(CheckpointError, match="not an order of the 2 axes"):
        bare.load_state_dict(saved, names={"dense/kernel": ("w", (0, 0))})
    bare.load_state_dict(saved, names={"dense/kernel": ("w", (1, 0))})
    np.testing.assert_array_equal(bare.params["w"], kernel)
    np.testing.assert_allclose(bare.state_dict()["params"]["w"]["slots"]["exp_avg"], 0.1 * kernel)


def test_a_layer_that_only_one_side_knows_is_refused():
    import torch

    layer = torch.nn.ConvTranspose1d(2, 2, 1)
    saved = optiframe.Optimizer("adam", layer).state_dict()
    with pytest.raises(CheckpointError, match="another layout"):
        optiframe.Optimizer("adam", layer.named_parameters()).load_state_dict(saved)
