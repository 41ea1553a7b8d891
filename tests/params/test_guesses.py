"""What is said of guesses, and the spec's `parameters`, which settle them."""

import json
import re

import numpy as np
import pytest
import torch
from torch import nn

from optiframe import OptiframeWarning, Optimizer, Spec, SpecError, explain, to_optax, to_torch

pytestmark = pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")

TREE = {
    "block": {"mystery": np.ones((4, 6)), "mix": {"kernel": np.ones((3, 4, 5))}},
    "head": {"kernel": np.ones((4, 2)), "bias": np.ones(2)},
}


def shrinking(exclude, **more):
    return {"name": "sgdw", "lr": 0.1, "weight_decay": {"value": 1, "exclude": exclude}, **more}


def after_a_step(optimizer, params):
    for param in params:
        param.data.fill_(1)
        param.grad = torch.zeros_like(param)
    optimizer.step()
    return [round(param.mean().item(), 6) for param in params]


@pytest.mark.parametrize("name", ["muon", "lamb", "adafactor"])
def test_one_warning_has_the_names_and_the_line_that_ends_it(name):
    with pytest.warns(OptiframeWarning, match="block/mix/kernel") as said:
        guessed = Optimizer(name, TREE)
    (message,) = (str(x.message) for x in said)
    assert ("block/mystery" in message) == (name == "muon")
    assert "head" not in message
    line = json.loads("{" + re.search(r'"parameters": \[.*\]', message)[0] + "}")
    np.testing.assert_equal(Optimizer({"name": name, **line}, TREE).step(TREE), guessed.step(TREE))


def test_a_guess_that_changes_no_number_is_not_said():
    assert Optimizer("adamw", TREE).step(TREE)["head"]["bias"][0] < 1


def test_an_optax_transformation_says_it_once():
    tx = to_optax("muon")
    with pytest.warns(OptiframeWarning, match="is a guess"):
        tx.init(TREE)
    tx.update(TREE, tx.init(TREE), TREE)


def test_a_group_that_is_added_later_is_looked_at():
    optimizer = to_torch("muon", nn.Linear(2, 2))
    with pytest.warns(OptiframeWarning, match="layout of 2 is a guess"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3, 3))]})


@pytest.mark.parametrize(
    "table", [{"match": 0}, {"match": "0"}, {"shape": [7, 4]}, {"shape": [7, None]}]
)
def test_a_nameless_list_gets_roles_by_position_or_shape(table):
    params = list(nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 2)).parameters())
    with pytest.raises(SpecError, match='"parameters"'):
        to_torch(shrinking(["embedding"]), params)
    said = [table | {"role": "embedding"}, {"match": 1, "role": "kernel"}]
    optimizer = to_torch(shrinking(["embedding"], parameters=said), params)
    assert after_a_step(optimizer, params) == [1, 0.9, 0.9]


def test_excluding_bias_alone_tells_of_a_norms_bias():
    norm = nn.LayerNorm(3)
    params = list(norm.parameters())
    with pytest.warns(OptiframeWarning, match="norm layer's bias .* bias get decayed"):
        assert after_a_step(to_torch(shrinking(["bias"]), norm), params) == [0.9, 0.9]
    for said, expected in [("re:bias$", "bias"), 1], [("norm", "norm"), 0.9]:
        spec = shrinking(["bias"], parameters=[dict(zip(("match", "role"), said, strict=True))])
        assert after_a_step(to_torch(spec, norm), params) == [0.9, expected]


def test_outputs_and_window_lay_a_kernel_out():
    x = np.random.default_rng(0).normal(size=(3, 2, 4))

    def stepped(x, **said):
        parameters = [{"match": "w", "stacked": 0, **said}] if said else []
        spec = {"name": "adafactor", "parameters": parameters}
        return Optimizer(spec, {"w": x}).step({"w": np.sin(x)})["w"]

    heads = stepped(x, outputs=[1, 2]).reshape(3, 8)
    np.testing.assert_allclose(heads, stepped(x.reshape(3, 8)), atol=1e-14)
    turned = stepped(x.T, role="kernel").T
    np.testing.assert_allclose(stepped(x, outputs=-1, window=0), turned, atol=1e-14)
    assert np.abs(stepped(x, outputs=-1) - turned).max() > 1e-4


def test_the_spec_keeps_what_it_is_told():
    said = [{"match": "mix", "shape": [3, None, 5], "stacked": [1], "outputs": [0]}]
    spec = Spec({"name": "muon", "parameters": said, "tensors": "as_stored"})
    assert Spec(json.loads(json.dumps(spec.to_dict()))) == spec != Spec("muon")
    assert explain(spec, TREE)[1].layout == "4 x (out 3, in 5)"


@pytest.mark.parametrize(
    ("said", "message"),
    [
        ({"role": "bias"}, "give match or shape"),
        ({"match": "head"}, "give role, stacked or outputs"),
        ({"match": "head", "role": "kernal"}, "Did you mean 'kernel'"),
        ({"match": "head", "stacks": 1}, "Did you mean 'stacked'"),
        ({"match": "head", "role": "kernel"}, r"head/bias has shape \(2,\), but a kernel"),
        ({"match": "head/kernel", "outputs": 2}, "no axis 2"),
        ({"match": "head/kernel", "outputs": [0, 1]}, "left for its inputs"),
        ({"match": "mix", "stacked": 1, "outputs": 0}, "two meanings"),
    ],
)
def test_a_statement_that_cannot_hold_is_refused(said, message):
    with pytest.raises(SpecError, match=rf"parameters\[0\].*{message}"):
        Optimizer({"name": "adam", "parameters": [said]}, TREE)


def test_a_statement_that_selects_nothing_is_refused():
    with pytest.raises(SpecError, match=r"parameters\[0\] matches no parameter"):
        Optimizer({"name": "adam", "parameters": [{"shape": [9], "role": "norm"}]}, TREE)


def test_the_line_for_a_long_nameless_list_is_whole_and_changes_nothing():
    params = list(nn.Sequential(*(nn.Linear(2, 2) for _ in range(20))).parameters())
    spec = shrinking(["norm", "embedding"])
    with pytest.raises(SpecError, match="Pass the model") as said:
        to_torch(spec, params)
    line = json.loads("{" + re.search(r'"parameters": \[.*\]', str(said.value))[0] + "}")
    assert after_a_step(to_torch(spec | line, params), params) == [0.9] * 40
