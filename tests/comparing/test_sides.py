"""What may stand on a side of `compare`, and that it comes back as it was."""

import copy
import json

import flax.linen
import jax
import keras
import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import optiframe
from optiframe import OptiframeWarning, SpecError

SPARING = {"name": "adamw", "lr": 1e-3, "weight_decay": {"value": 0.1, "exclude": ["bias", "norm"]}}


def compare(a, b, params=None, **options):
    return optiframe.compare(a, b, params, **{"steps": 8, "horizon": 12, "quiet": True} | options)


def torch_model(width=8):
    return nn.Sequential(nn.Linear(3, width), nn.LayerNorm(width), nn.Linear(width, 2))


def keras_model():
    layers = [keras.layers.Dense(8), keras.layers.LayerNormalization(), keras.layers.Dense(2)]
    return keras.Sequential([keras.Input((3,)), *layers])


def flax_params(width=8):
    layers = [flax.linen.Dense(width), flax.linen.LayerNorm(), flax.linen.Dense(2)]
    return jax.eval_shape(flax.linen.Sequential(layers).init, jax.random.key(0), np.ones(3))


def in_two_groups(params):
    matrices, vectors = ([p for p in params if (p.ndim > 1) == x] for x in (True, False))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    return torch.optim.AdamW(groups, weight_decay=0.1)


def train(model, optimizer, scheduler=None):
    for _ in range(3):
        model(torch.ones(3)).sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def step_schedule(optimizer):
    return lr_scheduler.StepLR(optimizer, 2, 0.5)


def lambda_schedule(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda n: 0.5 ** (n // 2))


def chained_schedule(optimizer):
    parts = [lr_scheduler.StepLR(optimizer, 2, 0.25), lr_scheduler.StepLR(optimizer, 2, 2)]
    return lr_scheduler.ChainedScheduler(parts)


@pytest.mark.filterwarnings("error:Seems like")
@pytest.mark.parametrize("schedule", [step_schedule, lambda_schedule, chained_schedule])
@pytest.mark.parametrize("is_used", [False, True])
def test_a_live_torch_optimizer_runs_from_its_start_and_is_left_alone(schedule, is_used):
    model = torch_model()
    optimizer = in_two_groups(list(model.parameters()))
    scheduler = schedule(optimizer)
    if is_used:
        train(model, optimizer, scheduler)

    def state():
        grads = [p.grad for p in model.parameters()]
        saved = optimizer.state_dict()
        rates = [group["lr"] for group in saved["param_groups"]]
        return [model.state_dict(), grads, saved["state"], rates, scheduler.get_last_lr()]

    before, seed = copy.deepcopy(state()), torch.get_rng_state()
    rate = {"schedule": "step", "peak": 1e-3, "period": 2, "gamma": 0.5}
    assert compare((optimizer, scheduler), SPARING | {"lr": rate}, model)
    assert compare(scheduler, SPARING, model).causes == ["lr"]
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert (torch.get_rng_state() == seed).all() and torch.get_default_dtype() == torch.float32


def test_a_torch_optimizer_brings_its_parameters():
    model = torch_model()
    report = compare(torch.optim.Adam(model.named_parameters()), "adamw")
    assert (list(report.gaps), report.causes) == (list(model.state_dict()), ["weight_decay"])


def test_a_scheduler_that_is_left_out_is_an_error():
    scheduler = step_schedule(torch.optim.Adam(torch_model().parameters()))
    with pytest.raises(ValueError, match=r"has a scheduler.*Give \(optimizer, scheduler\)"):
        compare(scheduler.optimizer, "adam")


def test_a_function_may_take_its_argument_for_the_model():
    class Model(nn.Sequential):
        def configure_optimizers(self):
            norms = [p for x in self.children() if type(x) is nn.LayerNorm for p in x.parameters()]
            spared = [p for p in self.parameters() if p.ndim == 1]
            assert {*norms} < {*spared} and norms
            return in_two_groups(list(self.parameters()))

    assert compare(lambda model: model.configure_optimizers(), SPARING, Model(*torch_model()))


class Clipped(torch.optim.SGD):
    def __init__(self, params, limit):
        super().__init__(params, lr=0.1)
        self.limit = limit

    def step(self):
        torch.nn.utils.clip_grad_value_(self.param_groups[0]["params"], self.limit)
        super().step()


class Halved(keras.optimizers.SGD):
    """Its config lacks `factor`."""

    def __init__(self, factor=1.0, **keywords):
        super().__init__(**keywords)
        self.factors = {"any": factor}

    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient * self.factors["any"], variable, learning_rate)


def test_a_torch_class_of_ones_own_keeps_its_attributes():
    report = compare({"name": "sgd", "lr": 0.1}, Clipped(torch_model().parameters(), 0.25))
    assert [(x.key, x.b) for x in report.findings] == [("clip_value", 0.25)]


def test_a_keras_class_of_ones_own_keeps_its_attributes():
    report = compare({"name": "sgd", "lr": 0.1}, Halved(0.5, learning_rate=0.1))
    assert [(x.key, x.b) for x in report.findings] == [("lr", 0.05)]


def test_a_used_keras_class_needs_a_function_that_makes_it():
    used, variable = Halved(0.5, learning_rate=0.1), keras.Variable(np.ones(2, "float32"))
    used.apply([keras.ops.ones(2)], [variable])
    with pytest.raises(ValueError, match="its factors is not in its config"):
        compare("sgd", used)

    class Unconfigured(Halved):
        def __init__(self, factor):
            super().__init__(factor, learning_rate=0.1)

    with pytest.raises(TypeError, match="Pass a function"):
        compare("sgd", Unconfigured(0.5))
    assert compare({"name": "sgd", "lr": 0.05}, lambda: Unconfigured(0.5))


def test_a_hook_that_clips_the_real_model_is_caught():
    model = torch_model()
    model(torch.ones(3)).sum().backward()
    before = [x.grad.clone() for x in model.parameters()]

    def mistaken(params):
        def clip(*_):
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)

        optimizer = torch.optim.SGD(params)
        optimizer.register_step_pre_hook(clip)
        return optimizer

    with pytest.raises(ValueError, match="changes the gradients of your model"):
        compare(mistaken, "sgd", model)
    torch.testing.assert_close([x.grad for x in model.parameters()], before, rtol=0, atol=0)


@pytest.mark.parametrize("frozen", [0, 1])
@pytest.mark.parametrize("is_told", [False, True])
def test_what_one_of_two_models_freezes_is_a_difference(frozen, is_told):
    models = torch_model(), torch_model()
    models[frozen][0].requires_grad_(False)
    optimizers = [torch.optim.SGD(x.parameters(), 0.1) for x in models]
    assert compare(*optimizers, models if is_told else None).causes == ["groups"]


def test_what_a_hook_does_is_found_although_the_optimizer_can_be_read():
    spec = {"dialect": "torch", "name": "SGD", "lr": 0.1}
    report = compare(spec, lambda p: optiframe.to_stock(spec | {"clip_value": 0.25}, "torch", p))
    assert [(x.key, x.b) for x in report.findings] == [("clip_value", 0.25)]


def test_a_used_keras_optimizer_runs_from_its_start_and_is_left_alone():
    model, optimizer = keras_model(), keras.optimizers.AdamW(weight_decay=0.1, beta_2=0.9999)
    variables = model.trainable_variables
    optimizer.exclude_from_weight_decay([x for x in variables if x.ndim == 1])
    optimizer.apply([keras.ops.ones_like(x) for x in variables], variables)
    before = [x.numpy() for x in (*variables, *optimizer.variables)]
    spec = SPARING | {"eps": 1e-7, "eps_mode": "raw", "betas": [0.9, 0.9999]}
    assert compare(optimizer, spec, model, tolerance=1e-12)
    assert compare(optimizer, spec | {"weight_decay": 0.1}).causes == ["weight_decay.exclude"]
    np.testing.assert_equal([x.numpy() for x in (*variables, *optimizer.variables)], before)
    assert (keras.backend.floatx(), jax.config.jax_enable_x64) == ("float32", False)


def test_keras_sees_its_own_names_and_a_schedule_without_a_config():
    class Halving(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 1e-3 * 0.5 ** keras.ops.cast(step, "float32")

    optimizer = keras.optimizers.AdamW(Halving(), weight_decay=0.1)
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    rate = {"schedule": "exponential", "peak": 1e-3, "rate": 0.5}
    assert compare(SPARING | {"lr": rate, "eps": 1e-7, "eps_mode": "raw"}, optimizer, torch_model())


@pytest.mark.parametrize("make", ["to_torch", "to_keras", "to_optax", "Optimizer"])
@pytest.mark.long
def test_optiframes_own(make):
    spec, model = SPARING | {"name": "muon", "clip_norm": 1.0, "lookahead": True}, torch_model()
    own = getattr(optiframe, make)(spec, *[model] * (make in ("to_torch", "Optimizer")))
    assert compare(own, spec | {"momentum": 0.9}, model).causes == ["momentum"]


def test_a_config_file(tmp_path):
    optimizer = keras.optimizers.RMSprop(0.5, rho=0.75)
    (path := tmp_path / "optimizer.json").write_text(
        json.dumps(keras.optimizers.serialize(optimizer))
    )
    (finding,) = compare(keras.optimizers.RMSprop(0.5, rho=0.5), path).findings
    assert finding.fix == "in b, pass rho=0.5"


@pytest.mark.parametrize("width", [8, pytest.param(2000, marks=pytest.mark.long)])
def test_each_side_has_its_own_model(width):
    """The mask goes by flax's names, and the groups by torch's parameters."""
    model, params = torch_model(width), flax_params(width)
    mask = jax.tree.map(lambda x: x.ndim > 1, params)
    original = in_two_groups(list(model.parameters()))
    assert compare(original, optax.adamw(1e-3, weight_decay=0.1, mask=mask), (model, params))
    mask["params"]["layers_2"]["bias"] = True
    report = compare(original, optax.adamw(1e-3, weight_decay=0.1, mask=mask), (model, params))
    assert report.first_tensor == "2.bias"
    assert [(x.key, x.b) for x in report.findings] == [("weight_decay.exclude", ["norm", "0.bias"])]


def test_names_pair_layers_that_are_alike():
    model = nn.ModuleDict({x: nn.Linear(2, 2, bias=False) for x in ("actor", "critic")})
    params = {x: {"kernel": jax.numpy.ones((2, 2))} for x in ("value", "policy")}
    spec = {"name": "sgd", "lr": 0.1, "groups": [{"match": "critic", "frozen": True}]}
    port = optax.partition(
        {"value": optax.set_to_zero(), "policy": optax.sgd(0.1)}, {x: x for x in params}
    )
    with pytest.raises(ValueError, match="names="):
        compare(spec, port, (model, params))
    assert compare(spec, port, (model, params), names={"actor": "policy", "critic": "value"})
    assert not compare(spec, port, (model, params), names={"actor": "value", "critic": "policy"})


def test_what_the_model_freezes_is_not_compared():
    model = torch_model()
    model[0].requires_grad_(False)
    assert compare(torch.optim.AdamW, optax.adamw(1e-3, weight_decay=0.01), model)


@pytest.mark.long
def test_the_verdict_has_the_models_own_sizes():
    """optax's Adafactor factors a matrix from 128 rows and columns on."""
    model = {"kernel": np.zeros((130, 130))}
    report = compare(optax.adafactor(0.1), optax.adafactor(0.1, factored=False), model)
    assert (report.passed, report.causes) == (False, [])
    assert "depends on the tensors' sizes" in " ".join(report.notes)


def test_weights_that_round_too_coarsely_to_tell():
    sgd = {"name": "sgd", "lr": 1e-11}
    with pytest.warns(OptiframeWarning, match="would not show"):
        assert compare(sgd, sgd)
    with pytest.raises(ValueError, match="larger rate"):
        compare(sgd | {"lr": 1e-14}, sgd | {"lr": 1e-14})


def used_subclass():
    model = torch_model()
    optimizer = type("Mine", (torch.optim.Adam,), {})(model.parameters())
    train(model, optimizer)
    return optimizer


def with_a_hook():
    return optiframe.to_stock({"name": "sgd", "clip_value": 1}, "torch", torch_model())


def on_a_plateau(params):
    return lr_scheduler.ReduceLROnPlateau(torch.optim.SGD(params))


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (lambda: 3, {}, TypeError, "b: got a int"),
        (torch_model, {}, TypeError, "b: got a Sequential"),
        (lambda: optax.adam, {}, TypeError, "expected a torch optimizer"),
        (lambda: "adamm", {}, SpecError, "adamm"),
        (lambda: "lbfgs", {}, SpecError, "b: lbfgs needs the loss"),
        (lambda: torch.optim.LBFGS, {}, SpecError, "needs the loss"),
        (optax.polyak_sgd, {}, SpecError, "needs the loss"),
        (lambda: keras.optimizers.SGD(lambda: 0.1), {}, ValueError, "function without arguments"),
        (lambda: on_a_plateau, {}, SpecError, "follows a metric"),
        (used_subclass, {}, ValueError, "Mine has state"),
        (with_a_hook, {}, ValueError, "step hooks"),
        (lambda: lambda _: torch.optim.SGD(torch_model().parameters()), {}, ValueError, "given"),
        (used_subclass, {"params": torch_model(3)}, ValueError, "trains other parameters"),
        (lambda: "adam", {"steps": 0}, ValueError, "steps"),
        (lambda: "adam", {"horizon": 0}, ValueError, "horizon"),
        (lambda: "adam", {"horizon": 1e4}, ValueError, "horizon: got 10000.0, expected a whole"),
        (lambda: "adam", {"tolerance": float("nan")}, ValueError, "tolerance"),
        (lambda: "adam", {"names": {"a": "b"}}, ValueError, "two models"),
        (lambda: "adam", {"params": {}}, ValueError, "no parameters"),
    ],
)
def test_what_cannot_be_compared(make, options, error, message):
    with pytest.raises(error, match=message):
        compare("adam", make(), **options)
