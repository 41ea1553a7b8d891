"""Each rule of the reference against a real library's version of it."""

import typing

import numpy as np
import pytest

import optiframe
from optiframe.base.fields import fields_of
from optiframe.rules import RULES
from support import make, run
from support.problem import GRADIENT_RULES, draw, relative_error
from support.stock import keras_run, optax_run, torch_run

pytestmark = pytest.mark.usefixtures("float64")
# Exact in float32, to which Keras rounds its hyperparameters.
LR, EPS, B1, B2 = 2.0**-6, 2.0**-7, 0.875, 0.96875
MOMENTS = {"betas": (B1, B2), "eps": EPS}
KERAS_MOMENTS = {"beta_1": B1, "beta_2": B2, "epsilon": EPS}
OPTAX_MOMENTS = {"b1": B1, "b2": B2, "eps": EPS}


def difference(spec, stock):
    start, grads = draw(50, {"w": (5, 7), "b": (7,)})
    return relative_error(run(make("numpy", spec, start), grads), stock(start, grads), start)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        *(
            (cls, {})
            for cls in [
                "SGD",
                "Adam",
                "AdamW",
                "Adamax",
                "NAdam",
                "RAdam",
                "Adadelta",
                "Adagrad",
                "RMSprop",
            ]
        ),
        ("SGD", {"momentum": 0.9, "dampening": 0.3}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("Adam", MOMENTS | {"amsgrad": True}),
        ("AdamW", MOMENTS | {"weight_decay": 0.3}),
        ("Adamax", MOMENTS),
        ("NAdam", MOMENTS | {"momentum_decay": 0.05}),
        ("RAdam", MOMENTS),
        ("Adadelta", {"rho": 0.8, "eps": EPS}),
        ("Adagrad", {"eps": EPS, "lr_decay": 0.1, "initial_accumulator_value": 0.3}),
        ("RMSprop", {"alpha": 0.8, "eps": EPS, "centered": True, "momentum": 0.7}),
    ],
)
def test_against_torch_whose_names_and_defaults_are_ours(cls, options):
    import torch

    torch.set_default_dtype(torch.float64)  # NAdam keeps a product in it.
    try:
        stock = torch_run(lambda params: getattr(torch.optim, cls)(params, **options))
        assert difference({"name": cls, **options}, stock) < 1e-11
    finally:
        torch.set_default_dtype(torch.float32)


FTRL = {
    "lr_power": -0.375,
    "initial_accumulator_value": 0.25,
    "l1": 0.5,
    "l2": 0.125,
    "l2_shrinkage": 0.0625,
    "beta": 0.5,
}


@pytest.mark.parametrize(
    ("cls", "theirs", "ours"),
    [
        (
            "SGD",
            {"momentum": B1, "weight_decay": 0.5},
            {"name": "sgdw", "momentum": B1, "weight_decay": 0.5, "lr_in_momentum": True},
        ),
        ("Adam", KERAS_MOMENTS, {"name": "lazyadam", **MOMENTS}),
        ("Adamax", KERAS_MOMENTS, {"name": "adamax", "eps_mode": "outside", **MOMENTS}),
        ("Lion", {"beta_1": B1, "beta_2": B2}, {"name": "lion", "betas": (B1, B2)}),
        (
            "Lamb",
            KERAS_MOMENTS | {"weight_decay": 0.5},
            {"name": "lamb", "decoupled_weight_decay": 0.5, **MOMENTS},
        ),
        (
            "Ftrl",
            {
                "learning_rate_power": -0.375,
                "initial_accumulator_value": 0.25,
                "l1_regularization_strength": 0.5,
                "l2_regularization_strength": 0.125,
                "l2_shrinkage_regularization_strength": 0.0625,
                "beta": 0.5,
            },
            {"name": "ftrl", **FTRL},
        ),
    ],
)
def test_against_keras(cls, theirs, ours):
    import keras

    assert (
        difference({"lr": LR, **ours}, keras_run(getattr(keras.optimizers, cls)(LR, **theirs)))
        < 1e-11
    )


@pytest.mark.parametrize(
    ("function", "theirs", "ours"),
    [
        (
            "amsgrad",
            OPTAX_MOMENTS | {"eps_root": 0.1},
            {
                "name": "adam",
                "amsgrad": True,
                "amsgrad_mode": "corrected",
                "eps_root": 0.1,
                **MOMENTS,
            },
        ),
        ("nadam", OPTAX_MOMENTS, {"name": "nadam", "constant_momentum": True, **MOMENTS}),
        (
            "radam",
            OPTAX_MOMENTS | {"threshold": 7, "nesterov": True},
            {"name": "radam", "threshold": 7, "nesterov": True, "eps_mode": "outside", **MOMENTS},
        ),
        (
            "adagrad",
            {"eps": EPS},
            {"name": "adagrad", "eps": EPS, "eps_mode": "inside", "initial_accumulator_value": 0.1},
        ),
        (
            "rmsprop",
            {
                "decay": 0.99,
                "initial_scale": 0.5,
                "bias_correction": True,
                "momentum": B1,
                "nesterov": True,
            },
            {
                "name": "rmsprop",
                "eps_mode": "inside",
                "initial_scale": 0.5,
                "bias_correction": True,
                "momentum": B1,
                "nesterov": True,
            },
        ),
        ("lion", {"weight_decay": 0.5}, {"name": "lion", "weight_decay": 0.5}),
        ("lamb", {"weight_decay": 0.5}, {"name": "lamb", "weight_decay": 0.5}),
    ],
)
def test_against_optax(function, theirs, ours):
    import optax

    assert difference({"lr": LR, **ours}, optax_run(getattr(optax, function)(LR, **theirs))) < 1e-11


def test_ranger_against_optax():
    import optax

    def stock(start, grads):
        tx = optax.lookahead(optax.radam(LR), 6, 0.5)
        params = optax.LookaheadParams.init_synced(start)
        state = tx.init(params)
        for grad in grads:
            updates, state = tx.update(grad, state, params)
            params = optax.apply_updates(params, updates)
        return params.fast

    assert difference({"name": "ranger", "lr": LR, "eps_mode": "outside"}, stock) < 1e-11


# What an option needs beside it to have any effect.
CONTEXT = {
    "amsgrad_mode": {"amsgrad": True},
    "nesterov": {"momentum": 0.5},
    "dampening": {"momentum": 0.5},
    "lr_in_momentum": {"momentum": 0.5},
    "bare_outputs": {"adjust_lr": "original"},
    "adamw_eps_mode": {"adamw_eps": 0.1},
    "param_scale": {"weight_decay": 0.1},
    "step_sizes": {"step_sizes": (0.05, 0.12)},
}
VALUES = {
    "min_factored_size": 6,
    "max_precondition_dim": 6,
    "d": 2.0,
    "threshold": 9.0,
    "shampoo_beta": 0.5,
    "beta3": 0.5,
    "min_norm": 9.0,
    "bare_outputs": "last",
}
VALUES |= {("muon", "eps"): 30.0, ("normuon", "eps"): 30.0, ("cocob", "alpha"): 3.0}


def variations():
    for rule in GRADIENT_RULES.values():
        for field in fields_of(rule):
            if field.name == "ns_precision":  # NumPy has no bfloat16; see test_against_authors.py.
                continue
            default = CONTEXT.get(field.name, {}).get(field.name, field.default)
            if typing.get_origin(field.type) is typing.Literal:
                others = [x for x in typing.get_args(field.type) if x != default]
            elif isinstance(default, tuple):
                changed = [2.7 if rule.name == "adafactor" else 0.97 * x for x in default]
                others = [(*default[:i], x, *default[i + 1 :]) for i, x in enumerate(changed)]
            elif isinstance(default, float):
                usual = VALUES.get(field.name, -0.3 if default < 0 else 0.3)
                others = [VALUES.get((rule.name, field.name), usual)]
            else:
                others = [VALUES.get(field.name, (not default) if isinstance(default, bool) else 3)]
            for other in others:
                yield pytest.param(rule, field.name, other, id=f"{rule.name}-{field.name}-{other}")


@pytest.mark.parametrize(("rule", "option", "value"), list(variations()))
def test_no_option_is_ignored(rule, option, value):
    context = {
        k: v
        for k, v in CONTEXT.get(option, {}).items()
        if k in (*rule.__struct_fields__, "weight_decay")
    }
    spec = {
        "name": rule.name,
        "lr": {"schedule": "linear", "peak": 0.1, "end": 0.5, "steps": 40},
        **context,
        **{"rprop": {"lr": 0.1}, "prodigy": {"d0": 0.1, "d_coef": 9.0}}.get(rule.name, {}),
    }
    start, grads = draw(
        24, {"w": (5, 7), "b": (7,), "conv/kernel": (2, 3, 4, 2), "four": (2, 4, 3, 5)}
    )
    grads = [{name: g * 0.9**step for name, g in grad.items()} for step, grad in enumerate(grads)]
    if option == "eps_mode" or option == "amsgrad":
        spec |= {"eps": (0.1, 0.1) if rule.name == "adafactor" else 0.1}
    optimizers = [make("numpy", s, start) for s in (spec, spec | {option: value})]
    results = [run(optimizer, grads) for optimizer in optimizers]
    results = [x.average for x in optimizers] if option == "t0" else results
    assert relative_error(*results, start) > 1e-9


def test_a_rule_that_returns_other_slots_is_told_so():
    class Forgetful(optiframe.Rule):
        def slots(self, shape):
            return {"m": optiframe.Slot()}

        def update(self, xp, p, g, s, k):
            return -g, {}

    optiframe.register_rule("forgetful")(Forgetful)
    try:
        with pytest.raises(TypeError, match=r"returned the slots \[\], not \['m'\]"):
            run(make("numpy", "forgetful", {"w": 0}), [{"w": 1}])
    finally:
        del RULES["forgetful"]


def test_a_rule_that_stores_its_inputs(backend):
    class Delayed(optiframe.Rule):
        """Steps along the gradient of two updates ago."""

        def slots(self, shape):
            return {"last": optiframe.Slot(), "before": optiframe.Slot()}

        def update(self, xp, p, g, s, k):
            return -k["lr"] * s["before"] ** 2, {"last": g, "before": s["last"]}

    optiframe.register_rule("delayed")(Delayed)
    try:
        with pytest.warns(optiframe.OptiframeWarning, match="skipped"):
            grads = [{"w": [g]} for g in (1, 2, np.nan, 3, 4)]
            assert run(make(backend, {"name": "delayed", "lr": 1}, {"w": [0]}), grads)["w"] == -5
    finally:
        del RULES["delayed"]


def test_a_rule_with_a_flag_and_with_slots_for_some_shapes(backend):
    class Late(optiframe.Rule):
        def slots(self, shape):
            return {"m": optiframe.Slot()} if len(shape) > 1 else {}

        def scalars(self, xp, t, lr, carried):
            return {"late": t > 1}

        def update(self, xp, p, g, s, k):
            slots = {name: x + g for name, x in s.items()}
            return xp.where(k["late"], -slots.get("m", g), 0.0), slots

    optiframe.register_rule("late")(Late)
    try:
        start = {"b": [0], "w": [[0]]}
        result = run(make(backend, "late", start), [{"b": [1], "w": [[1]]}] * 3)
        assert (result["b"].item(), result["w"].item()) == (-2, -5)
    finally:
        del RULES["late"]


@pytest.mark.parametrize("name", ["adam", "adam_w", "My Rule"])
def test_a_bad_or_taken_name_is_refused(name):
    with pytest.raises(ValueError, match=r"taken|lower-case"):
        optiframe.register_rule(name)(type("Mine", (RULES["sgd"],), {}))
