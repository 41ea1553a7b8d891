"""normuon, and Muon's coefficients for each iteration."""

import functools
import json

import numpy as np
import pytest

import optiframe
from optiframe import Spec, SpecError
from optiframe.rules.muon import POLAR_EXPRESS
from support import make, run, to_numpy
from support.problem import draw, low_rank_iteration, relative_error
from support.stock import torch_run

pytestmark = pytest.mark.usefixtures("float64")
SHAPES = {"wide": (4, 9), "tall": (8, 3), "conv": (3, 4, 2, 5), "b": (7,)}
TRIPLES = [(4.0, -6.5, 2.75), (3.5, -5.0, 2.0), (2.0, -1.5, 0.5)]
OUTPUTS_FIRST = {"parameters": [{"match": ["wide", "tall", "conv"], "outputs": 0}]}


def distance_from_pytorch_optimizer(cls, theirs, ours, monkeypatch):
    import pytorch_optimizer
    import torch

    cls, muon = getattr(pytorch_optimizer, cls), pytorch_optimizer.optimizer.muon
    name = "zero_power_via_newton_schulz_5"
    # It always orthogonalizes in bfloat16; lifting that shows the rest to be exact.
    exact = functools.partial(getattr(muon.base, name), dtype=torch.float64)
    for module in (muon.base, muon.normuon):
        monkeypatch.setattr(module, name, exact)

    def build(params):
        groups = [
            {"params": params[:3], "use_muon": True},
            {"params": params[3:], "use_muon": False},
        ]
        adamw = {"adamw_lr": 0.02, "adamw_wd": 0.1, "adamw_betas": (0.9, 0.999), "adamw_eps": 1e-8}
        return cls(groups, lr=0.02, weight_decay=0.1, foreach=False, **adamw, **theirs)

    start, grads = draw(20, SHAPES)
    result = run(make("numpy", {"lr": 0.02, **OUTPUTS_FIRST, **ours}, start), grads)
    return relative_error(result, torch_run(build)(start, grads), start)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"update_scale": "match_rms"}, {}),
        ({}, {"adjust_lr": "original"}),
        (
            {"update_scale": "match_rms", "beta2": 0.5, "eps": 0.1, "nesterov": False},
            {"beta2": 0.5, "row_eps": 0.1, "nesterov": False},
        ),
        (
            {"ns_coeffs": "polar_express", "eps": 0.1},
            {"ns_coefficients": "polar_express", "row_eps": 0.1, "adjust_lr": "original"},
        ),
    ],
)
def test_normuon_follows_pytorch_optimizer(theirs, ours, monkeypatch):
    spec = {"name": "normuon", **ours}
    assert distance_from_pytorch_optimizer("NorMuon", theirs, spec, monkeypatch) < 1e-11


@pytest.mark.parametrize(
    ("given", "steps"), [("polar_express", 5), ("polar_express", 10), (TRIPLES, 3)]
)
def test_muons_coefficients_follow_pytorch_optimizer(given, steps, monkeypatch):
    theirs = {"ns_coeffs": given, "ns_steps": steps, "use_adjusted_lr": True}
    spec = {"name": "muon", "ns_coefficients": given, "ns_steps": steps}
    assert distance_from_pytorch_optimizer("Muon", theirs, spec, monkeypatch) < 1e-11


@pytest.mark.parametrize(
    ("adjust_lr", "length"),
    [("match_rms_adamw", 0.2 * 6**0.5), ("original", 1.5**0.5), ("none", 1)],
)
def test_normuon_gives_each_output_a_step_of_one_size_and_a_dead_one_none(adjust_lr, length):
    spec = {"name": "normuon", "lr": 1, "ns_coefficients": [1, 0, 0], "adjust_lr": adjust_lr}
    gradient = np.array([[3, 4], [0, 0], [-80, 60]])
    expected = -length * np.array([[0.6, 0.8], [0, 0], [-0.8, 0.6]]) / 2**0.5
    for outputs, turned in (("first", np.array), ("last", np.transpose)):
        optimizer = make("numpy", spec | {"bare_outputs": outputs}, {"w": turned(0 * gradient)})
        result = run(optimizer, [{"w": turned(gradient)}])["w"]
        np.testing.assert_allclose(result, turned(expected), atol=1e-7)


def test_normuon_goes_on_from_torchs_layout_in_flaxs(tmp_path):
    import torch

    layer, to_flax = torch.nn.Conv2d(4, 6, (3, 2), bias=False).double(), (2, 3, 1, 0)
    _, grads = draw(4, {"weight": (6, 4, 3, 2)})
    ours = optiframe.Optimizer("normuon", layer)
    for grad in grads[:2]:
        ours.step(grad)
    ours.save(tmp_path / "run.safetensors")
    flax = make("jax", "normuon", {"kernel": to_numpy(layer.weight).transpose(to_flax)})
    flax.load(tmp_path / "run.safetensors")
    result = run(flax, [{"kernel": grad["weight"].transpose(to_flax)} for grad in grads[2:]])
    for grad in grads[2:]:
        ours.step(grad)
    expected = to_numpy(layer.weight).transpose(to_flax)
    np.testing.assert_allclose(result["kernel"], expected, atol=1e-14, rtol=0)


def test_normuon_and_a_triple_for_each_step_in_float32(framework):
    spec = {"name": "normuon", "lr": 0.02, "ns_coefficients": TRIPLES, "ns_steps": 3}
    start, grads = draw(4, {"kernel": (6, 4)})
    grads[0]["kernel"] *= 0
    result = run(make(framework, spec, start, "float32"), grads)
    assert relative_error(result, run(make("numpy", spec, start), grads), start) < 1e-4


def test_polar_express_takes_all_singular_values_to_one():
    """Each polynomial but the last is centred on 1, over the range that those before it leave."""
    values = np.geomspace(1e-3, 1, 100_000)
    for count, (a, b, c) in enumerate(POLAR_EXPRESS, 1):
        values = a * values + b * values**3 + c * values**5
        if count == 5:
            assert 0.84 < values.min() < values.max() < 1.16
    np.testing.assert_allclose(values, 1, atol=1e-9)


@pytest.mark.parametrize("rank", [1, 3, 32])
def test_polar_express_in_float32_stays_accurate_at_low_rank(rank):
    gradient, iterated = low_rank_iteration(rank, POLAR_EXPRESS[:5])
    spec = {"name": "muon", "lr": 1, "adjust_lr": "none", "ns_coefficients": "polar_express"}
    start = {"w": np.zeros((32, 128))}
    result = run(make("torch", spec, start, "float32"), [{"w": gradient}])
    assert relative_error(result, {"w": -iterated}, start) < 1e-4


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([1, 2], r"must be \[a, b, c\]"),
        ([], r"must be \[a, b, c\]"),
        ([1, 2, [1, 2, 3]], "must be|needs"),
        ([[1, 2]] * 5, r"^ns_coefficients\[0\]: .* a list of 3"),
        (TRIPLES, "write ns_steps: 3"),
        (TRIPLES * 2, "write ns_steps: 6"),
        ([[{"schedule": "constant", "peak": 1}, 0, 0]] * 5, r"^ns_coefficients\[0\]\[0\]"),
        ("polar", "polar_express"),
        (None, "^ns_coefficients"),
    ],
)
def test_bad_coefficients_are_refused(given, message):
    with pytest.raises(SpecError, match=message):
        Spec({"name": "muon", "ns_coefficients": given})


@pytest.mark.parametrize("given", [TRIPLES, "polar_express"])
def test_coefficients_for_each_step_are_saved_and_cannot_move_or_go_out(given):
    import jsonschema
    import torch

    from optiframe.spec import schema

    spec = Spec({"name": "muon", "ns_coefficients": given, "ns_steps": 3})
    data = json.loads(json.dumps(spec.to_dict()))
    assert Spec(data) == spec
    jsonschema.validate(data, schema.build())
    layer = torch.nn.Linear(3, 2, bias=False)
    optimizer = optiframe.to_torch(spec, layer)
    layer.weight.grad = torch.ones(2, 3)
    optimizer.step()
    with pytest.raises(SpecError, match="ns_coefficients: cannot move"):
        optimizer.hyperparams["ns_coefficients"] = (1, 0, 0)
    for library in ("torch", "keras"):
        with pytest.raises(SpecError, match=r"ns_coefficients: (polar|\[\[4).* here, but \[3.4445"):
            optiframe.to_stock(spec, library, layer if library == "torch" else None)


@pytest.mark.parametrize("kinds", [(TRIPLES, [3, -4, 2]), ([3, -4, 2], TRIPLES)])
def test_a_resume_keeps_the_new_specs_kind_of_coefficients(kinds):
    start, grads = draw(2, {"kernel": (4, 3)})
    specs = [{"name": "muon", "ns_coefficients": x, "ns_steps": 3} for x in kinds]
    old, new, fresh = (make("torch", specs[at], start) for at in (0, 1, 1))
    old.step({"kernel": 0 * start["kernel"]})
    with pytest.warns(optiframe.OptiframeWarning, match="ns_coefficients"):
        new.native.load_state_dict(old.native.state_dict())
    assert relative_error(run(new, grads), run(fresh, grads), start) == 0
