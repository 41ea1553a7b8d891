"""The newer rules against independent implementations."""

import numpy as np
import pytest

import optiframe
from support import make, run, to_numpy
from support.problem import draw, low_rank_iteration, relative_error
from support.stock import keras_run, optax_run, torch_run

pytestmark = pytest.mark.usefixtures("float64")
MATRICES = {"wide": (4, 9), "tall": (8, 3)}
TENSORS = {"w": (5, 7), "b": (7,), "conv": (3, 4, 2, 5)}


def difference(spec, stock, shapes=TENSORS, steps=30):
    start, grads = draw(steps, shapes)
    return relative_error(run(make("numpy", spec, start), grads), stock(start, grads), start)


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "momentum": 0.8, "ns_steps": 3}])
@pytest.mark.parametrize("adjust", ["original", "match_rms_adamw"])
def test_muon_follows_torch(options, adjust, monkeypatch):
    import torch

    # torch always orthogonalizes in bfloat16; lifting that shows the rest to be exact.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    stock = torch_run(lambda p: torch.optim.Muon(p, lr=0.02, adjust_lr_fn=adjust, **options))
    spec = {"name": "muon", "lr": 0.02, "adjust_lr": adjust, **options}
    assert difference(spec, stock, MATRICES) < 1e-10


def test_muon_in_bfloat16_is_within_bfloat16_rounding(framework):
    start, grads = draw(5, MATRICES)
    exact = run(make("numpy", "muon", start), grads)
    narrow = run(make(framework, {"name": "muon", "ns_precision": "bfloat16"}, start), grads)
    assert 1e-4 < relative_error(narrow, exact, start) < 0.1


@pytest.mark.parametrize("rank", [1, 3, 32])
def test_muon_in_float32_stays_accurate_at_low_rank(rank):
    import torch

    gradient, iterated = low_rank_iteration(rank, [(3.4445, -4.775, 2.0315)] * 5)
    param = torch.nn.Parameter(torch.zeros(32, 128))
    param.grad = torch.tensor(gradient)
    optiframe.to_torch({"name": "muon", "lr": 1, "adjust_lr": "none"}, [param]).step()
    expected = -iterated
    assert np.linalg.norm(to_numpy(param) - expected) < 1e-4 * np.linalg.norm(expected)


def test_muon_follows_optax():
    import optax

    options = {"bias_correction": True, "eps": 1e-8, "eps_mode": "add", "bare_outputs": "last"}
    spec = {"name": "muon", "lr": 0.02, "adjust_lr": "original", "weight_decay": 0.1, **options}
    assert difference(spec, optax_run(optax.contrib.muon(0.02, weight_decay=0.1)), MATRICES) < 1e-10


def test_muon_gives_other_roles_to_adamw():
    start, grads = draw(10, {"embedding": (6, 3), "bias": (3,), "scale": (3,)})
    muon = {"name": "muon", "adamw_betas": [0.8, 0.9], "adamw_eps": 1e-3}
    adamw = {"name": "adamw", "betas": [0.8, 0.9], "eps": 1e-3, "weight_decay": 0.1}
    results = [run(make("numpy", spec, start), grads) for spec in (muon, adamw)]
    assert relative_error(*results, start) == 0


def test_muon_scale_is_the_same_for_a_matrix_and_its_transpose(backend):
    gradient = np.eye(2, 8) / np.sqrt(2)
    unchanged = {"ns_coefficients": [1, 0, 0], "weight_decay": 0}
    spec = {"name": "muon", "lr": 1, **unchanged}
    start = {"wide": np.zeros((2, 8)), "tall": np.zeros((8, 2))}
    result = run(make(backend, spec, start), [{"wide": gradient, "tall": gradient.T}])
    np.testing.assert_allclose(result["wide"], -0.565685 * gradient, atol=1e-6)
    np.testing.assert_allclose(result["tall"], result["wide"].T, atol=1e-15)


def test_muon_decays(backend):
    optimizer = make(backend, {"name": "muon", "lr": 0.1, "weight_decay": 0.1}, {"w": [[1.0]]})
    assert run(optimizer, [{"w": [[0.0]]}])["w"].item() == pytest.approx(0.99, abs=1e-14)


@pytest.mark.parametrize(
    "spec",
    [
        {"name": "muon", "adjust_lr": "original"},
        {"name": "adafactor"},
        {"name": "soap", "precondition_frequency": 3},
    ],
    ids=lambda spec: spec["name"],
)
def test_a_convolution_gets_the_same_update_however_it_is_stored(spec):
    import torch

    layer = torch.nn.Conv2d(4, 6, (3, 2), bias=False).double()
    _, grads = draw(8, {"weight": (6, 4, 3, 2)})
    to_flax = (2, 3, 1, 0)
    flax = make("jax", spec, {"kernel": to_numpy(layer.weight).transpose(to_flax)})
    ours = optiframe.Optimizer(spec, layer)
    for grad in grads:
        ours.step(grad)
        flax.step({"kernel": grad["weight"].transpose(to_flax)})
    expected = to_numpy(layer.weight).transpose(to_flax)
    np.testing.assert_allclose(to_numpy(flax.params)["kernel"], expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("name", ["schedule_free_adamw", "schedule_free_sgd"])
def test_schedule_free_follows_its_authors(name):
    import schedulefree
    import torch

    cls = schedulefree.AdamWScheduleFree if "adamw" in name else schedulefree.SGDScheduleFree
    options = {"weight_decay": 0.1, "r": 0.5, "weight_lr_power": 1.5}
    options |= {"betas": (0.8, 0.9), "eps": 1e-3} if "adamw" in name else {"momentum": 0.8}
    start, grads = draw(30)
    params = {n: torch.tensor(x, requires_grad=True) for n, x in start.items()}
    stock = cls(params.values(), lr=0.05, warmup_steps=5, **options)
    stock.train()
    for grad in grads:
        for n, param in params.items():
            param.grad = torch.tensor(grad[n])
        stock.step()
    warmup = {"schedule": "constant", "peak": 0.05, "warmup_steps": 5, "offset": 1}
    ours = make("numpy", {"name": name, "lr": warmup, **options}, start)
    assert relative_error(run(ours, grads), to_numpy(params), start) < 1e-12
    stock.eval()
    with ours.averaged() as averaged:
        assert relative_error(averaged, to_numpy(params), start) < 1e-12


def test_schedule_free_survives_a_first_rate_of_zero(backend):
    rates = {"schedule": "piecewise", "boundaries": [1], "values": [0, 0.1]}
    optimizer = make(backend, {"name": "schedule_free_adamw", "lr": rates}, {"w": [1.0]})
    assert run(optimizer, [{"w": [1.0]}])["w"] == 1
    assert all(
        np.isfinite(x).all() for x in optimizer.state_dict()["params"]["w"]["slots"].values()
    )
    assert run(optimizer, [{"w": [1.0]}])["w"] == pytest.approx(0.9)


@pytest.mark.parametrize(
    "stage",
    [
        {"lookahead": True},
        {"moving_average": True},
        {"weight_decay": {"value": 1, "mode": "unscaled"}},
    ],
)
def test_schedule_free_refuses_what_would_spoil_its_average(stage):
    with pytest.raises(optiframe.SpecError, match=f"{next(iter(stage))}.*schedule_free_sgd"):
        optiframe.Spec({"name": "schedule_free_sgd", **stage})


def test_ademamix_follows_optax():
    import optax

    stock = optax.contrib.ademamix(0.01, 0.8, 0.9, 0.97, alpha=3.0, eps=1e-3, weight_decay=0.1)
    options = {"betas": [0.8, 0.9], "beta3": 0.97, "alpha": 3, "eps": 1e-3, "weight_decay": 0.1}
    assert difference({"name": "ademamix", "lr": 0.01, **options}, optax_run(stock)) < 1e-12


def test_ademamix_warms_up_as_pytorch_optimizer_does():
    import pytorch_optimizer

    stock = torch_run(lambda p: pytorch_optimizer.AdEMAMix(p, lr=0.01, t_alpha_beta3=20))
    spec = {"name": "ademamix", "lr": 0.01, "alpha_warmup_steps": 20, "beta3_warmup_steps": 20}
    assert difference(spec, stock) < 1e-10


@pytest.mark.parametrize(
    "options",
    [{}, {"lr": 0.3, "beta2_decay": -0.5, "eps": (0.9, 1.1), "d": 1.01, "weight_decay": 0.1}],
)
def test_adafactor_follows_torch(options):
    import torch

    stock = torch_run(lambda p: torch.optim.Adafactor(p, **options))
    assert difference({"name": "adafactor", **options}, stock) < 1e-12


def test_adafactor_follows_keras():
    import keras

    stock = keras.optimizers.Adafactor(
        0.25, -0.5, epsilon_1=0.125, epsilon_2=0.5, weight_decay=0.125
    )
    options = {"eps": [0.125, 0.5], "eps_mode": "add", "param_scale": "after_decay"}
    options |= {"factored_axes": "channels", "beta2_decay": -0.5, "weight_decay": 0.125}
    assert difference({"name": "adafactor", "lr": 0.25, **options}, keras_run(stock)) < 1e-12


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"min_dim_size_to_factor": 4}, {"min_factored_size": 4}),
        ({"min_dim_size_to_factor": 5}, {"min_factored_size": 5}),
        ({"factored": False}, {"factored_axes": "none"}),
        ({"multiply_by_parameter_scale": False}, {"param_scale": "none", "min_factored_size": 128}),
    ],
)
def test_adafactor_follows_optax(theirs, ours):
    import optax

    stock = optax_run(optax.adafactor(0.3, weight_decay_rate=0.01, **theirs))
    options = {"eps": [1e-30, 1e-3], "eps_mode": "add", "relative_step": False}
    options |= {"factored_axes": "largest", "weight_decay": {"value": 0.01, "mode": "unscaled"}}
    # optax computes the weight t^-0.8 in float32.
    assert difference({"name": "adafactor", "lr": 0.3, **options, **ours}, stock) < 1e-6


def test_adafactor_keeps_only_the_factors(backend):
    slots = make(backend, "adafactor", {"w": np.ones((30, 20))}).state_dict()["params"]["w"][
        "slots"
    ]
    assert {name: x.shape for name, x in slots.items()} == {"row_var": (30, 1), "col_var": (1, 20)}


@pytest.mark.parametrize(
    "options",
    [{}, {"betas": (0.8, 0.9), "eps": 1e-2, "shampoo_beta": 0.7, "precondition_frequency": 4}],
)
def test_soap_follows_pytorch_optimizer(options):
    import pytorch_optimizer

    # Every preconditioner has full rank here, so the undamped basis is well defined.
    shapes = {"square": (5, 5), "conv": (3, 4, 2, 2), "b": (5,), "table": (9, 4)}
    options = options | {"max_precondition_dim": 8, "weight_decay": 0.1}
    stock = torch_run(lambda p: pytorch_optimizer.SOAP(p, **options))
    # That library's QR decomposition runs in float32.
    assert difference({"name": "soap", "damping": 0, **options}, stock, shapes) < 1e-6
    assert 1e-6 < difference({"name": "soap", **options}, stock, shapes) < 0.05


def test_adan_follows_pytorch_optimizer():
    import pytorch_optimizer

    stock = torch_run(lambda params: pytorch_optimizer.Adan(params, lr=0.02))
    assert difference({"name": "adan", "lr": 0.02}, stock) < 1e-10


@pytest.mark.parametrize("options", [{}, {"bias_correction": True, "safeguard_warmup": True}])
def test_prodigy_follows_its_authors(options):
    from prodigyopt import Prodigy

    options = options | {"weight_decay": 0.1, "eps": 0.01, "d_coef": 2.0}
    theirs = {key.replace("bias_", "use_bias_"): value for key, value in options.items()}
    stock = torch_run(lambda params: Prodigy(params, **theirs))
    assert difference({"name": "prodigy", **options}, stock) < 1e-10


def test_asgds_average_is_torchs():
    import torch

    start, grads = draw(12, TENSORS)
    built = []
    torch_run(lambda p: built.append(torch.optim.ASGD(p, 0.125, 0.25, t0=3)) or built[0])(
        start, grads
    )
    run(ours := make("numpy", {"name": "asgd", "lr": 0.125, "lambd": 0.25, "t0": 3}, start), grads)
    theirs = dict(zip(start, (to_numpy(x["ax"]) for x in built[0].state.values()), strict=True))
    assert relative_error(ours.average, theirs, start) < 1e-7  # Its scalars are float32.
