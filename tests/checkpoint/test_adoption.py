"""A stock optimizer's run goes on under optiframe as it would have. The stock run is the oracle."""

import copy

import jax
import keras
import numpy as np
import optax
import pytest
import tensorflow as tf
import tf_keras
import torch
from flax import nnx

import optiframe
from optiframe import CheckpointError
from support import to_numpy

pytestmark = pytest.mark.usefixtures("float64")

BEFORE, AFTER = range(1, 8), range(8, 12)
LR = 2**-4
RAW = {"eps": 1e-7, "eps_mode": "raw"}
KERAS_RMS = {"alpha": 0.9, "eps": 1e-7, "eps_mode": "inside"}
INSIDE = {"momentum": 0.5, "lr_in_momentum": True}
OPTAX_RMS = {"name": "rmsprop", "alpha": 0.9, "eps_mode": "inside"}
ADAFACTOR = {"name": "adafactor", "eps": [1e-30, 1e-3], "eps_mode": "add"}


def draw(seed):
    rng = np.random.default_rng(seed)
    return {"bias": rng.normal(size=3), "kernel": rng.normal(size=(3, 3))}


def assert_goes_on(optimizer, expected, atol=1e-10):
    for seed in AFTER:
        optimizer.step(draw(seed))
    for name, value in to_numpy(expected).items():
        np.testing.assert_allclose(to_numpy(optimizer.params[name]), value, rtol=0, atol=atol)


def torch_params():
    return {name: torch.nn.Parameter(torch.tensor(x)) for name, x in draw(0).items()}


def torch_steps(stock, params, seeds, scheduler=None):
    for seed in seeds:
        for name, param in params.items():
            param.grad = torch.tensor(draw(seed)[name])
        stock.step()
        if scheduler:
            scheduler.step()
    return params


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.5, "dampening": 0.25}),
        ("Adam", {"amsgrad": True, "betas": (0.5, 0.5)}),
        ("AdamW", {"maximize": True}),
        ("Adamax", {}),
        ("NAdam", {}),
        ("RAdam", {}),
        ("Adadelta", {}),
        ("Adagrad", {"lr_decay": 0.5}),
        ("RMSprop", {"centered": True, "momentum": 0.5}),
        ("Adafactor", {}),
        ("ASGD", {"lambd": 0.25, "t0": 3}),
        ("Rprop", {}),
    ],
)
def test_torch(name, options):
    params = torch_params()
    stock = getattr(torch.optim, name)(params.values(), lr=LR, **options)
    twin = copy.deepcopy(torch_steps(stock, params, BEFORE))
    optimizer = optiframe.Optimizer({"name": name, "lr": LR, **options}, twin)
    optimizer.adopt(stock)
    atol = 1e-8 if name in ("NAdam", "ASGD") else 1e-10  # torch keeps their scalars in float32.
    assert_goes_on(optimizer, torch_steps(stock, params, AFTER), atol)


def test_torch_muon_keeps_its_momentum():
    params = {"kernel": torch_params()["kernel"]}
    stock = torch.optim.Muon(params.values(), momentum=0.5)
    optimizer = optiframe.Optimizer("muon", torch_steps(stock, params, [1]))
    optimizer.adopt(stock)
    slots = optimizer.state_dict()["params"]["kernel"]["slots"]
    np.testing.assert_allclose(slots["momentum_buffer"], 0.5 * draw(1)["kernel"].T)


def test_torch_sparse_adam():
    table = torch.nn.Embedding(3, 2, sparse=True).double()
    stock = torch.optim.SparseAdam(table.parameters(), LR)

    def step(table, optimizer, rows):
        table.zero_grad()
        table(torch.tensor(rows)).square().sum().backward()
        optimizer.step()

    step(table, stock, [0, 1])
    optimizer = optiframe.Optimizer({"name": "lazyadam", "lr": LR}, twin := copy.deepcopy(table))
    optimizer.adopt(stock)
    step(table, stock, [1, 2])
    step(twin, optimizer, [1, 2])
    torch.testing.assert_close(twin.weight, table.weight, rtol=0, atol=1e-12)


def test_a_schedule_needs_the_count_that_torch_sgd_lacks():
    params = torch_params()
    stock = torch.optim.SGD(params.values(), lr=LR, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(stock, 0.5)
    twin = copy.deepcopy(torch_steps(stock, params, BEFORE, scheduler))
    lr = {"schedule": "exponential", "peak": LR, "rate": 0.5}
    optimizer = optiframe.Optimizer({"name": "sgd", "lr": lr, "momentum": 0.5}, twin)
    with pytest.raises(CheckpointError, match=r"does not count.*step="):
        optimizer.adopt(stock)
    with pytest.raises(ValueError, match="whole number"):
        optimizer.adopt(stock, step=-1)
    optimizer.adopt(stock, step=scheduler.last_epoch)
    assert_goes_on(optimizer, torch_steps(stock, params, AFTER, scheduler))


def test_from_native_and_adopt_continue_groups_and_a_scheduler():
    params = torch_params()
    groups = [{"params": [pair], "lr": LR * (i + 1)} for i, pair in enumerate(params.items())]
    stock = torch.optim.AdamW(groups)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(stock, 10)
    twin = copy.deepcopy(torch_steps(stock, params, BEFORE, scheduler))
    optimizer = optiframe.Optimizer(optiframe.from_native(stock, scheduler), twin)
    optimizer.adopt(stock)
    assert_goes_on(optimizer, torch_steps(stock, params, AFTER, scheduler))


def test_the_same_parameters_in_another_order_and_new_stages_start_here():
    params = torch_params()
    stock = torch.optim.Adam(reversed(params.values()))
    native = optiframe.to_torch({"name": "adam", "lookahead": True}, params)
    optiframe.checkpoint.adopt(stock, native, torch_steps(stock, params, BEFORE))
    assert native.metrics["step"] == 7
    for param in params.values():
        assert torch.equal(native.state[param]["exp_avg"], stock.state[param]["exp_avg"])
        assert torch.equal(native.state[param]["slow"], param)


@pytest.mark.parametrize(
    ("stock", "spec", "message"),
    [
        (("Adam", {}), "lamb", "state of adam, but bias has lamb"),
        (("Adam", {"amsgrad": True}), "adam", "max_exp_avg_sq for bias, which the spec would lose"),
        (("Adam", {}), {"name": "adam", "amsgrad": True}, "keeps max_exp_avg_sq"),
        (("SGD", {"momentum": 0.5}), {"name": "sgd", **INSIDE}, "lr_in_momentum: False"),
        (("Rprop", {}), "sgd", "holds the state of rprop"),
    ],
)
def test_a_state_that_the_spec_cannot_continue_is_refused(stock, spec, message):
    params = torch_params()
    stock = getattr(torch.optim, stock[0])(params.values(), **stock[1])
    optimizer = optiframe.Optimizer(spec, torch_steps(stock, params, [1]))
    before = optimizer.state_dict()
    with pytest.raises(CheckpointError, match=message):
        optimizer.adopt(stock)
    np.testing.assert_equal(optimizer.state_dict(), before)


def test_other_parameters_and_unequal_counts_are_refused():
    params = torch_params()
    stock = torch.optim.Adam(params.values())
    torch_steps(stock, params, [1])
    with pytest.raises(CheckpointError, match="other parameters"):
        optiframe.Optimizer("adam", torch_params()).adopt(stock)
    with pytest.raises(CheckpointError, match="does not optimize extra"):
        optiframe.Optimizer("adam", params | {"extra": torch_params()["bias"]}).adopt(stock)
    params["bias"].grad = None
    stock.step()
    for follower in ({"count": "shared"}, {"lookahead": True}):
        with pytest.raises(CheckpointError, match="between 1 and 2 updates"):
            optiframe.Optimizer({"name": "adam"} | follower, params).adopt(stock)


@pytest.mark.parametrize(
    ("name", "options"), [("NAdam", {}), ("SGD", {"momentum": 0.5, "dampening": 0.5})]
)
@pytest.mark.parametrize("early", [0, 1])
def test_each_parameter_keeps_the_count_that_torch_gave_it(name, options, early):
    params = torch_params()
    stock = getattr(torch.optim, name)(params.values(), lr=0.1, **options)
    torch_steps(stock, params, [1] * early)
    for param in params.values():
        param.grad = None if param is params["bias"] else torch.ones_like(param)
    for _ in range(3):
        stock.step()
    twin = copy.deepcopy(params)
    ours = optiframe.to_torch({"name": name, "lr": 0.1, **options}, twin)
    optiframe.checkpoint.adopt(stock, ours, twin)
    torch_steps(ours, twin, [3, 4])
    torch_steps(stock, params, [3, 4])
    torch.testing.assert_close(twin, params, atol=1e-7, rtol=0)


def keras_steps(stock, variables, seeds):
    for seed in seeds:
        stock.apply_gradients([(tf.constant(draw(seed)[n]), v) for n, v in variables.items()])
    return variables


GENERATIONS = {"3": keras.optimizers, "2": tf_keras.optimizers, "v2": tf_keras.optimizers.legacy}
KERAS_CASES = [
    ("3 2 v2", "SGD", {"momentum": 0.5}, INSIDE),
    ("2", "SGD", {}, {}),
    ("3 2 v2", "Adam", {"amsgrad": True}, RAW | {"amsgrad": True}),
    ("3", "AdamW", {}, RAW | {"weight_decay": 0.004}),
    ("3 v2", "Adamax", {}, {"eps": 1e-7, "eps_mode": "outside"}),
    ("3", "Nadam", {}, {"eps": 1e-7, "momentum_decay": 1}),
    ("v2", "Nadam", {}, {"eps": 1e-7}),
    ("3 v2", "Adadelta", {}, {"rho": 0.95, "eps": 1e-7}),
    ("3 v2", "Adagrad", {}, {"eps": 1e-7, "initial_accumulator_value": 0.1}),
    (
        "3 v2",
        "RMSprop",
        {"centered": True, "momentum": 0.5},
        KERAS_RMS | INSIDE | {"centered": True},
    ),
    ("3 v2", "Ftrl", {}, {}),
    ("3 2", "Lion", {}, {}),
    ("3", "Lamb", {}, {"eps": 1e-7}),
    ("3", "Adafactor", {}, ADAFACTOR),
    ("3", "Adam", {"gradient_accumulation_steps": 3}, RAW | {"accumulate": 3}),
    (
        "3",
        "SGD",
        {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 5},
        {"moving_average": {"decay": 0.5, "overwrite_every": 5}},
    ),
]


@pytest.mark.parametrize(
    ("generation", "name", "options", "spec"),
    [
        (generation, *case)
        for generations, *case in KERAS_CASES
        for generation in generations.split()
    ],
)
def test_keras(generation, name, options, spec):
    variable = keras.Variable if generation == "3" else tf.Variable
    variables = {n: variable(x, dtype="float64", name=n) for n, x in draw(0).items()}
    eager = {"jit_compile": False} if generation == "2" else {}
    stock = getattr(GENERATIONS[generation], name)(LR, **options, **eager)
    start = to_numpy(keras_steps(stock, variables, BEFORE))
    adopted = optiframe.Optimizer({"name": name, "lr": LR, **spec}, variables)
    adopted.adopt(stock)
    optimizer = optiframe.Optimizer(adopted.spec, start)  # NumPy has no step to compile.
    optimizer.load_state_dict(adopted.state_dict())
    # Keras rounds hyperparameters to float32.
    assert_goes_on(optimizer, keras_steps(stock, variables, AFTER), 2e-6)


def test_keras_fit_goes_on():
    x = np.random.default_rng(0).normal(size=(8, 2))
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, dtype="float64")])
    stock = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(LR))
    model.compile(stock, "mse")
    model.fit(x, x, epochs=3, verbose=0)
    twin = keras.models.clone_model(model)
    twin.set_weights(model.get_weights())
    twin.compile(optiframe.to_keras({"name": "adam", "lr": LR, **RAW}), "mse")
    optiframe.checkpoint.adopt(stock, twin.optimizer, twin)
    for each in (model, twin):
        each.fit(x, x, epochs=3, verbose=0)
    np.testing.assert_allclose(twin.get_weights()[0], model.get_weights()[0], atol=2e-6)


def optax_steps(tx, params, state, seeds):
    for seed in seeds:
        updates, state = tx.update(draw(seed), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


OPTAX_CASES = {
    "sgd": (optax.sgd(LR, 0.5), {"name": "sgd", "momentum": 0.5}),
    "adamw": (optax.adamw(LR), {"name": "adamw", "weight_decay": 1e-4}),
    "amsgrad": (optax.amsgrad(LR), {"name": "adam", "amsgrad": True, "amsgrad_mode": "corrected"}),
    "adamax": (optax.adamax(LR), {"name": "adamax"}),
    "nadam": (optax.nadam(LR), {"name": "nadam", "constant_momentum": True}),
    "radam": (optax.radam(LR), {"name": "radam", "eps_mode": "outside"}),
    "lamb": (optax.lamb(LR), {"name": "lamb"}),
    "lion": (optax.lion(LR), {"name": "lion", "weight_decay": 1e-3}),
    "adagrad": (optax.adagrad(LR), {"name": "adagrad", "eps": 1e-7, "eps_mode": "inside"}),
    "adadelta": (optax.adadelta(LR), {"name": "adadelta"}),
    "rmsprop": (optax.rmsprop(LR, momentum=0.5), OPTAX_RMS | INSIDE),
    "centered": (
        optax.rmsprop(LR, centered=True, bias_correction=True),
        OPTAX_RMS | {"centered": True, "bias_correction": True},
    ),
    "adafactor": (
        optax.adafactor(LR, min_dim_size_to_factor=2),
        ADAFACTOR | {"relative_step": False},
    ),
    "ademamix": (optax.contrib.ademamix(LR), {"name": "ademamix"}),
    "muon": (
        optax.contrib.muon(LR, nesterov=False),
        {"name": "muon", "weight_decay": 0, "nesterov": False, "bias_correction": True}
        | {"eps": 1e-8, "eps_mode": "add", "adjust_lr": "original"},
    ),
    "injected": (optax.inject_hyperparams(optax.adam)(LR), {"name": "adam"}),
    "scheduled": (
        optax.chain(optax.clip(1.0), optax.sgd(lambda n: LR * 0.5**n, 0.5)),
        {"name": "sgd", "momentum": 0.5, "clip_value": 1, "lr": lambda n: LR * 0.5**n},
    ),
    "accumulating": (optax.MultiSteps(optax.adam(LR), 5), {"name": "adam", "accumulate": 5}),
    "guarded": (optax.apply_if_finite(optax.adam(LR), 9), {"name": "adam"}),
    "partitioned": (
        optax.multi_transform({0: optax.adam(LR), 1: optax.sgd(LR, 0.5)}, {"bias": 1, "kernel": 0}),
        {"name": "adam", "groups": [{"match": "bias", "rule": {"name": "sgd", "momentum": 0.5}}]},
    ),
}


def continued_on_numpy(spec, params, stock):
    adopted = optiframe.Optimizer({"lr": LR, **spec}, params)
    adopted.adopt(stock)
    optimizer = optiframe.Optimizer(adopted.spec, to_numpy(params))
    optimizer.load_state_dict(adopted.state_dict())
    return optimizer


@pytest.mark.parametrize(("tx", "spec"), OPTAX_CASES.values(), ids=OPTAX_CASES)
def test_optax(tx, spec):
    tx = optax.GradientTransformation(tx.init, jax.jit(tx.update))
    params = jax.tree.map(jax.numpy.asarray, draw(0))
    params, state = optax_steps(tx, params, tx.init(params), BEFORE)
    # Some of optax's scalars are float32 even in x64 mode.
    expected = optax_steps(tx, params, state, AFTER)[0]
    assert_goes_on(continued_on_numpy(spec, params, state), expected, 1e-7)


@pytest.mark.filterwarnings("ignore:optax's noisy_sgd")
@pytest.mark.parametrize(
    "name",
    [
        *("adabelief", "yogi", "novograd", "adan", "lars", "fromage", "sm3", "sign_sgd", "signum"),
        *("optimistic_gradient_descent", "optimistic_adam_v2", "rprop", "adopt", "prodigy"),
        "noisy_sgd",
    ],
)
def test_optax_by_its_dialect(name):
    keywords = {
        "noisy_sgd": {"eta": 0.0, "key": 0},
        "prodigy": {"estim_lr0": 0.1, "estim_lr_coef": 90.0},
    }.get(name, {})
    make = getattr(optax, name, None) or getattr(optax.contrib, name)
    test_optax(make(LR, **keywords), {"dialect": "optax", "name": name, **keywords})


def test_optax_lookahead():
    tx = optax.lookahead(optax.sgd(LR, 0.5), 5, 0.5)
    params = optax.LookaheadParams.init_synced(jax.tree.map(jax.numpy.asarray, draw(0)))
    params, state = optax_steps(tx, params, tx.init(params), BEFORE)
    spec = {"name": "sgd", "momentum": 0.5, "lookahead": {"period": 5}}
    with pytest.raises(CheckpointError, match="lookahead_params"):
        continued_on_numpy(spec, params.fast, state)
    optimizer = continued_on_numpy(spec, params.fast, (state, params))
    assert_goes_on(optimizer, optax_steps(tx, params, state, AFTER)[0].fast)


def test_nnx_optimizer_and_an_unknown_optax_state():
    model = nnx.Linear(1, 2, rngs=nnx.Rngs(0))
    stock = nnx.Optimizer(model, optax.sgd(1.0, 0.5), wrt=nnx.Param)
    for _ in range(2):
        stock.update(model, nnx.grad(lambda m: m.bias[...].sum())(model))
    optimizer = optiframe.Optimizer({"name": "sgd", "lr": 1, "momentum": 0.5}, model)
    optimizer.adopt(stock)
    optimizer.minimize(lambda m: m.bias[...].sum())
    assert (model.bias[...].tolist(), optimizer.metrics["step"]) == ([-4.25, -4.25], 3)
    with pytest.raises(CheckpointError, match="cannot adopt a ZeroNansState"):
        optimizer.adopt(optax.zero_nans().init(draw(0)))
