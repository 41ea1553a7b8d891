"""The torch dialect against the installed torch."""

import copy
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as sched

import optiframe
from optiframe import SpecError, from_native, to_stock
from optiframe.dialects import outgoing, registry
from support import native, recorded, to_numpy
from support.dialects import assert_table_matches, distance, rates
from support.problem import draw
from support.stock import torch_run

MOMENTS = {"lr": 0.03, "betas": (0.7, 0.93), "eps": 1e-2, "weight_decay": 0.07}
FALLING = {"schedule": "linear", "peak": 0.5, "steps": 9}
CALLS = [
    ("SGD", {"lr": 0.03, "momentum": 0.6, "dampening": 0.3, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"dampening": 0.3, "foreach": True}),
    ("Adam", MOMENTS | {"amsgrad": True, "maximize": True}),
    ("Adam", MOMENTS | {"decoupled_weight_decay": True, "fused": True}),
    ("AdamW", MOMENTS | {"amsgrad": True}),
    ("AdamW", {"weight_decay": 0}),
    ("Adamax", MOMENTS),
    ("NAdam", MOMENTS | {"momentum_decay": 0.2, "decoupled_weight_decay": True}),
    ("RAdam", MOMENTS),
    ("Adadelta", {"lr": 0.7, "rho": 0.6, "eps": 1e-2, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.4, "eps": 0.1}),
    ("RMSprop", {"alpha": 0.7, "eps": 0.1, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adafactor", {}),
    (
        "Adafactor",
        {"lr": 0.3, "beta2_decay": -0.5, "eps": (0.9, 1.1), "d": 1.01, "weight_decay": 0.1},
    ),
]


@pytest.fixture(autouse=True)
def wide_scalars():
    torch.set_default_dtype(torch.float64)  # NAdam keeps its product in the default dtype.
    yield
    torch.set_default_dtype(torch.float32)


def tiny(lr=0.5):
    return torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=lr)


@pytest.mark.parametrize("name", registry.DIALECTS["torch"].entries)
def test_the_table_has_torchs_keywords_and_defaults(name):
    assert_table_matches("torch", name, getattr(torch.optim, name))


@pytest.mark.parametrize(("name", "keywords"), CALLS)
def test_keywords_a_live_optimizer_and_the_way_back_all_follow_torch(name, keywords):
    def build(params):
        return getattr(torch.optim, name)(params, **keywords)

    spec = from_native(copy.deepcopy(build([nn.Parameter(torch.zeros(2))])))
    assert distance(spec, torch_run(build)) < 1e-12
    assert distance({"dialect": "torch", "name": name, **keywords}, torch_run(build)) < 1e-12
    assert distance(spec, torch_run(lambda p: to_stock(spec, "torch", p))) < 1e-12
    assert type(to_stock(spec, "torch", nn.Linear(2, 2))) is getattr(torch.optim, name)


@pytest.mark.parametrize("adjust", [None, "match_rms_adamw"])
def test_muon_takes_embeddings_too_and_rounds_to_bfloat16_as_torch_does(adjust):
    keywords = {"lr": 0.02, "momentum": 0.8, "ns_steps": 3, "adjust_lr_fn": adjust}
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 7, bias=False)).float()
    models = [model, copy.deepcopy(model), copy.deepcopy(model)]
    start = flat(model)
    stock = torch.optim.Muon(model.parameters(), **keywords)
    spec = from_native(stock)
    optimizers = [stock, optiframe.to_torch(spec, models[1]), to_stock(spec, "torch", models[2])]
    theirs, ours, back = map(train, models, optimizers)
    assert np.array_equal(back, theirs)
    assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs - start)  # 8 bits.


SCHEDULERS = [
    lambda o: sched.StepLR(o, 7, 0.6),
    lambda o: sched.MultiStepLR(o, [0, 5, 5, 31], 0.7),
    lambda o: sched.ConstantLR(o, 0.3, 9),
    lambda o: sched.LinearLR(o, 0.1, total_iters=9),
    lambda o: sched.LinearLR(o, 0.9, 0.2, 33),
    lambda o: sched.ExponentialLR(o, 0.93),
    lambda o: sched.PolynomialLR(o, 41, 1.7),
    lambda o: sched.CosineAnnealingLR(o, 23, 0.01),
    lambda o: sched.CosineAnnealingWarmRestarts(o, 5, 3, 0.02),
    lambda o: sched.SequentialLR(
        o, [sched.LinearLR(o, 0.01, total_iters=6), sched.CosineAnnealingLR(o, 40, 0.03)], [6]
    ),
    lambda o: sched.SequentialLR(
        o,
        [
            sched.ConstantLR(o, 0.2, 30),
            sched.StepLR(o, 4, 0.5),
            sched.CosineAnnealingWarmRestarts(o, 7),
        ],
        [5, 22],
    ),
    lambda o: sched.ChainedScheduler([sched.LinearLR(o, 0.2), sched.ExponentialLR(o, 0.9)]),
    lambda o: sched.LambdaLR(o, lambda n: 1 / (1 + n) ** 0.5),
]


def observed(optimizer, scheduler=None, count=70):
    seen = []
    for _ in range(count):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if scheduler:
            scheduler.step()
    return seen


@pytest.mark.parametrize("number", range(len(SCHEDULERS)))
def test_a_scheduler_is_read_in_mid_run_and_written_back(number):
    optimizer = tiny()
    scheduler = SCHEDULERS[number](optimizer)
    expected = observed(optimizer, scheduler)
    spec = from_native(optimizer, scheduler)
    np.testing.assert_allclose(rates(spec), expected, rtol=1e-11, atol=1e-15)
    if not isinstance(scheduler, (sched.ChainedScheduler, sched.LambdaLR)):
        stock = to_stock(spec, "torch", nn.Linear(1, 1))
        np.testing.assert_allclose(observed(stock), expected, rtol=1e-11, atol=1e-15)


@pytest.mark.parametrize(
    "lr",
    [
        {"schedule": "cosine", "peak": 0.5, "warmup_steps": 8, "steps": 50, "end": 0.05},
        {"schedule": "cosine", "peak": 0.5, "warmup_steps": 1, "steps": 50},
        {"schedule": "linear", "peak": 0.5, "warmup_steps": 8, "offset": 1, "steps": 50},
        {"schedule": "constant", "peak": 0.5, "warmup_steps": 8},
        {"schedule": "piecewise", "boundaries": [4, 9], "values": [0.1, 0.5, 0.2]},
        {"schedule": "exponential", "peak": 0.5, "rate": 0.5, "period": 9},
    ],
)
def test_a_specs_schedule_becomes_stock_schedulers(lr):
    stock = to_stock({"name": "sgd", "lr": lr}, "torch", nn.Linear(1, 1))
    assert type(stock.scheduler).__module__ == "torch.optim.lr_scheduler"
    np.testing.assert_allclose(observed(stock), rates({"name": "sgd", "lr": lr}), atol=1e-14)


def test_the_stock_scheduler_resumes_with_the_optimizers_state():
    lr = {"schedule": "cosine", "peak": 0.5, "warmup_steps": 8, "steps": 50}
    first, second = (to_stock({"name": "sgd", "lr": lr}, "torch", nn.Linear(1, 1)) for _ in "12")
    observed(first, count=5)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert observed(second) == observed(first)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 2))


def flat(model):
    return to_numpy(nn.utils.parameters_to_vector(model.parameters()))


def train(model, optimizer, scheduler=None):
    def closure():
        model.zero_grad()
        (model(torch.arange(5)) - 1).square().sum().backward()

    for _ in range(8):
        optimizer.step(closure)
        if scheduler:
            scheduler.step()
    return flat(model)


def by_rank(model):
    matrices, vectors = (
        [p for p in model.parameters() if (p.ndim > 1) == m] for m in (True, False)
    )
    return [{"params": vectors, "weight_decay": 0.0}, {"params": matrices}]


def by_layer(model):
    return [
        {"params": model[1].parameters(), "lr": 0.0},
        {"params": model[2].parameters(), "betas": (0.5, 0.6), "note": "a host's own key"},
        {"params": model[3].parameters(), "lr": 0.003, "weight_decay": 0.5},
    ]


@pytest.mark.parametrize(("groups", "named"), [(by_rank, False), (by_rank, True), (by_layer, True)])
def test_param_groups_come_in_and_go_out(groups, named):
    model, other, third = network(), network(), network()
    stock = torch.optim.AdamW(groups(model), lr=0.05, weight_decay=0.2)
    scheduler = sched.CosineAnnealingLR(stock, 10)
    spec = from_native(stock, scheduler, model=model if named else None)
    expected = train(model, stock, scheduler)
    np.testing.assert_allclose(train(other, optiframe.to_torch(spec, other)), expected, atol=1e-12)
    np.testing.assert_allclose(train(third, to_stock(spec, "torch", third)), expected, atol=1e-12)


CYCLES = [
    ("OneCycleLR", {"max_lr": 0.1, "total_steps": 24}),
    ("OneCycleLR", {"max_lr": 0.1, "epochs": 5, "steps_per_epoch": 5, "three_phase": True}),
    ("OneCycleLR", {"max_lr": 0.1, "total_steps": 25, "pct_start": 0.1, "cycle_momentum": False}),
    (
        "OneCycleLR",
        {"max_lr": 0.1, "total_steps": 24, "anneal_strategy": "linear", "base_momentum": 0.3}
        | {"div_factor": 3, "final_div_factor": 2, "max_momentum": 0.7},
    ),
    ("CyclicLR", {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 3, "step_size_down": 4}),
    ("CyclicLR", {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2.5, "mode": "triangular2"}),
    (
        "CyclicLR",
        {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 4, "mode": "exp_range", "gamma": 0.9}
        | {"base_momentum": 0.2},
    ),
]


@pytest.mark.parametrize("name", ["SGD", "NAdam", "RMSprop"])
@pytest.mark.parametrize(("kind", "keywords"), CYCLES)
def test_a_cycle_is_read_with_its_momentum(name, kind, keywords):
    optimizers = []

    def build(params):
        optimizer = getattr(torch.optim, name)(params)
        scheduler = getattr(sched, kind)(optimizer, **keywords)
        optimizers.append((optimizer, scheduler))
        return types.SimpleNamespace(step=lambda: (optimizer.step(), scheduler.step()))

    config = {"dialect": "torch", "name": name, "lr_scheduler": {"name": kind, **keywords}}
    assert distance(config, torch_run(build)) < 1e-12
    assert distance(from_native(*optimizers[0]), torch_run(build)) < 1e-12  # Read at its end.


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: sched.CosineAnnealingLR(o, 5, 1e-4),
        lambda o: sched.OneCycleLR(o, [0.01, 0.02, 0.05], 9, base_momentum=[0.2, 0.3, 0.4]),
    ],
)
def test_groups_with_curves_of_their_own_are_read(schedule):
    model, other = network(), network()
    stock = torch.optim.AdamW(by_layer(model), lr=0.05)
    scheduler = schedule(stock)
    ours = optiframe.to_torch(from_native(stock, scheduler, model=model), other)
    np.testing.assert_allclose(train(other, ours), train(model, stock, scheduler), atol=1e-12)


def test_layer_decay_and_a_groups_rate_go_out_as_param_groups():
    spec = {"name": "adam", "lr": 0.1, "groups": [{"match": "bias", "lr": 0.01}]}
    spec["layer_decay"] = {"rate": 0.5, "layers": ["1", "2"], "before": "0"}
    model, other = network(), network()
    expected = train(model, optiframe.to_torch(spec, model))
    np.testing.assert_allclose(train(other, to_stock(spec, "torch", other)), expected, atol=1e-12)


def test_named_parameters_need_no_model():
    model = network()
    named = list(model.named_parameters())
    stock = torch.optim.SGD([{"params": named[:3]}, {"params": named[3:], "lr": 0.01}], lr=0.02)
    other = network()
    ours = optiframe.to_torch(from_native(stock), other)
    np.testing.assert_allclose(train(other, ours), train(model, stock), atol=1e-12)


def test_stock_clips_after_the_closure_and_spares_excluded_roles():
    spec = {"name": "adamw", "lr": 0.05, "eps": 0.1, "clip_norm": {"value": 0.5, "eps": 1e-6}}
    spec |= {"clip_value": 0.1, "weight_decay": {"value": 0.3, "exclude": ["bias", "norm"]}}
    model, other = network(), network()
    expected = train(model, optiframe.to_torch(spec, model))
    np.testing.assert_allclose(train(other, to_stock(spec, "torch", other)), expected, atol=1e-12)


def test_every_recorded_case_that_torch_can_express_is_reproduced_by_torch_alone():
    count = 0
    for case in recorded.CASES:
        try:
            outgoing.exact(spec := optiframe.Spec(recorded.spec_of(case)), "torch")
        except SpecError:
            assert case["dialect"] != "torch" or "average" in case
            continue
        params = {name: native("torch", value) for name, value in recorded.START.items()}
        stock = to_stock(spec, "torch", params)
        for step, grad in enumerate(recorded.gradients(case), 1):
            for name, param in params.items():
                param.grad = torch.tensor(grad[name])
                if spec.name == "lazyadam":
                    rows = torch.arange(4)[None]
                    whole = (
                        torch.sparse_coo_tensor(rows, param.grad, check_invariants=True)
                        if name == "b"
                        else None
                    )
                    param.grad = param.grad.to_sparse(1) if whole is None else whole
            stock.step()
            recorded.check(case, step, to_numpy(params))
        count += case["dialect"] != "torch"
    assert count > 50


def test_sparse_adam_is_read_and_follows_sparse_gradients():
    start, grads = draw(6, {"table": (5, 2)})
    params = [native("torch", start["table"]) for _ in "12"]
    stock = torch.optim.SparseAdam(params[:1], lr=0.1, eps=0.1, maximize=True)
    for optimizer, param in zip(
        (stock, optiframe.to_torch(from_native(stock), params[1:])), params, strict=True
    ):
        for n, grad in enumerate(grads):
            param.grad = torch.tensor(
                grad["table"] * (np.arange(5) % 3 == n % 3)[:, None]
            ).to_sparse(1)
            optimizer.step()
    np.testing.assert_allclose(*map(to_numpy, params), atol=1e-14)


class Tweaked(torch.optim.Adam):
    pass


def two_rates():
    model = network()
    return torch.optim.SGD(
        [{"params": model[1].parameters()}, {"params": model[3].parameters(), "lr": 1}]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: [Tweaked(network().parameters())], "Tweaked is not one of torch.optim's own"),
        (
            lambda: [torch.optim.Adam(network().parameters(), differentiable=True)],
            "^differentiable",
        ),
        (lambda: [two_rates()], "Pass model="),
        (lambda: [o := tiny(), sched.ReduceLROnPlateau(o)], "follows a metric"),
        (lambda: [o := tiny(), sched.CyclicLR(o, 0.1, 1, scale_fn=abs)], "scale_fn"),
        (lambda: [tiny(), sched.StepLR(tiny(), 2)], "does not belong"),
        (
            lambda: [o := tiny(), sched.ChainedScheduler([sched.CosineAnnealingLR(o, 5)])],
            r"schedulers\[0\].name",
        ),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(arguments, message):
    with pytest.raises(SpecError, match=message):
        from_native(*arguments())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "sgd", "momentum": FALLING}, "momentum"),
        ({"name": "adam", "betas": [FALLING, 0.9]}, "betas: torch's Adam cannot schedule it"),
        ({"name": "sgd", "groups": [{"match": "bias", "lr": FALLING}]}, "different schedulers"),
        ({"name": "muon"}, "takes matrices only|ns_precision"),
        (
            {"name": "sgd", "groups": [{"match": "bias", "rule": "adam"}]},
            "Adam and SGD|SGD and Adam",
        ),
        (
            {
                "name": "sgd",
                "lr": {"schedule": "cosine", "peak": 1, "end": 0.1, "steps": 9},
                "groups": [{"match": "bias", "lr_scale": 2}],
            },
            "eta_min",
        ),
    ],
)
def test_groups_that_torch_cannot_hold_are_refused(spec, message):
    with pytest.raises(SpecError, match=message):
        to_stock(spec, "torch", network())


def test_our_own_optimizer_gives_its_spec():
    assert from_native(optiframe.to_torch("lion", network())) == optiframe.Spec("lion")


@pytest.mark.parametrize("path", [None, "without_llvmlite", "as_on_a_device"])
@pytest.mark.parametrize(("name", "keywords"), [*CALLS, ("Muon", {}), ("SparseAdam", {"lr": 0.1})])
def test_random_absent_gradients_follow_torch(name, keywords, path, request):
    if path:
        request.getfixturevalue(path)
    start, grads = draw(40, {"a": (4, 3), "b": (4, 3), "c": (3, 5), "d": (2, 2)})
    present = np.random.default_rng(0).random((40, 4)) < [0.9, 0.5, 0.2, 0.7]
    present[:25, 3] = False

    def train(build):
        params = [native("torch", value) for value in start.values()]
        optimizer = build(params)
        for grad, flags in zip(grads, present, strict=True):
            for param, value, flag in zip(params, grad.values(), flags, strict=True):
                value = (
                    torch.tensor(value).to_sparse(1) if "Sparse" in name else torch.tensor(value)
                )
                param.grad = value if flag else None
            optimizer.step()
        return params

    spec = {"dialect": "torch", "name": name, **keywords}
    ours = train(lambda params: optiframe.to_torch(spec, params))
    theirs = train(lambda params: getattr(torch.optim, name)(params, **keywords))
    # Muon rounds to bfloat16, and the fused kernel counts in float32.
    tolerance = 3e-4 if name == "Muon" else 1e-7 if keywords.get("fused") else 1e-12
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
