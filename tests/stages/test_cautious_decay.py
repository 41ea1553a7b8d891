"""Cautious weight decay with each rule, mode and group. tests/hosts compares it with HeavyBall."""

import json

import numpy as np
import pytest

import optiframe
from optiframe import Spec, SpecError
from support import make, run, to_numpy
from support.problem import GRADIENT_RULES, draw

CAUTIOUS = {"value": 0.5, "mode": "decoupled", "cautious": True}
REFUSING = {
    "asgd": "own average",
    "schedule_free_adamw": "own average",
    "schedule_free_sgd": "own average",
    "ftrl": "sums of its own",
    "cocob": "sums of its own",
}


def last_step(spec, decay):
    """The weights before and after an update with this decay, which follows two without any."""
    start, grads = draw(3, {"kernel": (5, 7), "bias": (7,)})
    optimizer = make("numpy", spec | {"weight_decay": decay}, start)
    optimizer.hyperparams["weight_decay"] = 0.0
    before = run(optimizer, grads[:2])
    optimizer.hyperparams["weight_decay"] = decay["value"]
    return (np.append(*x.values()) for x in (before, run(optimizer, grads[2:])))


@pytest.mark.parametrize("mode", ["decoupled", "unscaled"])
@pytest.mark.parametrize("name", sorted(GRADIENT_RULES.keys() - REFUSING))
def test_a_rule_takes_the_step_that_it_would_without_decay(name, mode):
    spec, decay = {"name": name, "lr": 0.1}, CAUTIOUS | {"mode": mode}
    spec |= {"d0": 0.5, "d_coef": 1e-9} if name == "prodigy" else {}  # This keeps d at d0.
    spec |= {"radius": 30} if name == "conditional_gradient" else {}  # Or every weight shrinks.
    before, undecayed = last_step(spec, decay | {"value": 0.0, "cautious": False})
    rate = 1.0 if mode == "unscaled" else 0.05 if name == "prodigy" else 0.1
    decaying = undecayed if (name, mode) == ("soap", "decoupled") else before
    shrinks = (undecayed - before) * before <= 0
    assert shrinks.any()
    assert not shrinks.all()
    _, after = last_step(spec, decay)
    np.testing.assert_allclose(after, undecayed - rate * 0.5 * shrinks * decaying, atol=1e-13)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        *(({"name": name, "weight_decay": CAUTIOUS}, why) for name, why in REFUSING.items()),
        ({"name": "adam", "weight_decay": CAUTIOUS | {"mode": "l2"}}, "l2 decay is part"),
        ({"name": "lamb", "weight_decay": {"value": 1, "cautious": True}}, "in_trust_ratio decay"),
        ({"name": "novograd", "weight_decay": {"value": 1, "cautious": True}}, "in_momentum decay"),
        ({"name": "lion", "weight_decay": CAUTIOUS | {"cautious": 1}}, "true or false"),
        (
            {"name": "lion", "weight_decay": CAUTIOUS, "groups": [{"match": "a", "rule": "ftrl"}]},
            "sums of its own",
        ),
    ],
)
def test_what_has_no_meaning_is_refused(spec, message):
    with pytest.raises(SpecError, match=rf"weight_decay\.cautious: .*{message}"):
        Spec(spec)


def test_a_rule_whose_own_decay_cannot_be_cautious_is_refused(monkeypatch):
    monkeypatch.setattr(GRADIENT_RULES["prodigy"], "masks_own_decay", False)
    with pytest.raises(SpecError, match="prodigy applies the decay itself"):
        Spec({"name": "prodigy", "weight_decay": CAUTIOUS})


def test_a_torch_group_cannot_turn_it_into_an_l2_term():
    import torch

    group = {"params": [torch.zeros(1, requires_grad=True)], "decoupled_weight_decay": False}
    with pytest.raises(SpecError, match="no cautious l2 decay"):
        optiframe.to_torch({"name": "adamw", "weight_decay": CAUTIOUS}, [group])


def test_a_group_keeps_it_unless_it_opts_out_also_in_a_saved_spec():
    groups = [
        {"match": "a", "weight_decay": 1},
        {"match": "b", "weight_decay": {"cautious": False}},
    ]
    spec = Spec({"name": "sgdw", "lr": 0.5, "weight_decay": CAUTIOUS, "groups": groups})
    saved = Spec(json.loads(json.dumps(spec.to_dict())))
    assert saved == spec
    optimizer = make("numpy", saved, {name: [4, 4] for name in "abc"})
    result = run(optimizer, [{name: [2, -2] for name in "abc"}])
    assert {name: [*x] for name, x in result.items()} == {"a": [1, 5], "b": [2, 4], "c": [2, 5]}


def test_only_a_cautious_spec_saves_the_key_and_a_resume_tells_the_change(tmp_path):
    plain = Spec({"name": "adamw", "weight_decay": CAUTIOUS | {"cautious": False}})
    assert plain == Spec({"name": "adamw", "weight_decay": 0.5})
    assert plain.to_dict()["weight_decay"] == {"value": 0.5, "mode": "decoupled", "exclude": []}
    make("numpy", plain, {"w": [1]}).save(tmp_path / "run.safetensors")
    cautious = make("numpy", {"name": "adamw", "weight_decay": CAUTIOUS}, {"w": [1]})
    with pytest.warns(optiframe.OptiframeWarning, match="weight_decay was .*'cautious': True"):
        cautious.load(tmp_path / "run.safetensors")


@pytest.mark.parametrize("name", ["adamw", "lazyadam"])
def test_a_sparse_gradient_gives_what_its_dense_form_does(name):
    import torch

    spec, results = {"name": name, "lr": 0.1, "weight_decay": CAUTIOUS}, []
    for sparse in (False, True):
        torch.manual_seed(0)
        table = torch.nn.Embedding(4, 5, sparse=sparse).double()
        optimizer = optiframe.to_torch(spec, table)
        for rows in ([0, 2], [2, 3]):
            optimizer.zero_grad()
            table(torch.tensor(rows)).sum().backward()
            optimizer.step()
        results.append(to_numpy(table.weight))
    np.testing.assert_allclose(*results, atol=1e-14)


@pytest.mark.parametrize("library", ["torch", "keras", "tfa", "optax", "tensorforce", "d3rlpy"])
def test_no_stock_optimizer_has_it(library):
    import torch

    params = torch.nn.Linear(1, 1) if library == "torch" else None
    with pytest.raises(SpecError, match=r"weight_decay\.cautious: .* has none"):
        optiframe.to_stock({"name": "adamw", "weight_decay": CAUTIOUS}, library, params)


def test_a_comparison_finds_it_in_an_optimizer_that_it_cannot_read():
    import jax
    import optax

    def decayed(updates, params):
        return jax.tree.map(lambda u, p: u + 0.5 * p * (u * p >= 0), updates, params)

    tx = optax.chain(optax.scale_by_adam(), optax.stateless(decayed), optax.scale(-0.1))
    plain = {"name": "adamw", "lr": 0.1, "weight_decay": 0.5}
    optiframe.compare(plain | {"weight_decay": CAUTIOUS}, tx).check()
    report = optiframe.compare(plain, tx)
    with pytest.raises(AssertionError, match=r"weight_decay\.cautious"):
        report.check()
