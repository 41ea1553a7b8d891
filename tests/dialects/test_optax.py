"""The optax dialect against the installed optax."""

import jax
import numpy as np
import optax
import pytest

import optiframe
from optiframe import SpecError, from_native, to_stock
from optiframe.dialects import registry
from support.dialects import assert_table_matches, distance, rates
from support.stock import optax_run

pytestmark = pytest.mark.usefixtures("float64")
MOMENTS = {"b1": 0.7, "b2": 0.93, "eps": 1e-2, "eps_root": 1e-2}
MUON = {"beta": 0.8, "eps": 0.1, "adam_b1": 0.6, "adam_b2": 0.7, "ns_steps": 3}
CALLS = [
    ("sgd", {"momentum": 0.6, "nesterov": True}),
    ("sgd", {"nesterov": True}),
    ("adam", MOMENTS | {"nesterov": True}),
    ("nadamw", MOMENTS | {"weight_decay": 0.2}),
    ("nadamw", MOMENTS | {"nesterov": False}),
    ("amsgrad", MOMENTS),
    ("adamaxw", {"b1": 0.7, "b2": 0.8, "eps": 0.1, "weight_decay": 0.2}),
    ("radam", MOMENTS | {"threshold": 6.5, "nesterov": True}),
    ("adadelta", {"rho": 0.6, "eps": 0.1, "weight_decay": 0.2}),
    ("adagrad", {"initial_accumulator_value": 0.4, "eps": 0.2}),
    (
        "rmsprop",
        {"decay": 0.7, "eps": 0.1, "centered": True, "bias_correction": True, "momentum": 0.5},
    ),
    ("rmsprop", {"eps": 0.1, "eps_in_sqrt": False, "initial_scale": 2.0}),
    ("lion", {"b1": 0.6, "b2": 0.8}),
    ("lamb", MOMENTS | {"weight_decay": 0.2}),
    (
        "adafactor",
        {"min_dim_size_to_factor": 2, "decay_rate": 0.5, "eps": 0.1, "weight_decay_rate": 0.01},
    ),
    (
        "adafactor",
        {"clipping_threshold": None, "multiply_by_parameter_scale": False, "factored": False},
    ),
    ("ademamix", MOMENTS | {"b3": 0.97, "alpha": 2.0, "weight_decay": 0.2}),
    ("muon", MUON | {"weight_decay": 0.2, "adam_weight_decay": 0.2}),
    ("muon", MUON | {"nesterov": False, "consistent_rms": 0.2, "ns_coeffs": (3.0, -4.0, 2.0)}),
    ("schedule_free_adamw", {"b1": 0.7, "b2": 0.8, "eps": 0.1, "weight_decay": 0.2}),
    ("schedule_free_sgd", {"b1": 0.7, "warmup_steps": 4, "weight_lr_power": 0.0}),
    ("adabelief", MOMENTS | {"nesterov": True}),
    pytest.param("adabelief", {"weight_decay": 0.2}, id="newer-adabelief"),
    pytest.param("yogi", {"b1": 0.7, "b2": 0.8, "eps": 0.1}, id="newer-yogi"),
    ("novograd", MOMENTS | {"weight_decay": 0.2}),
    ("adan", MOMENTS | {"b3": 0.8, "weight_decay": 0.2}),
    ("lars", {"weight_decay": 0.2, "trust_coefficient": 0.1, "eps": 0.1, "nesterov": True}),
    ("fromage", {"min_norm": 3.0}),
    ("sm3", {"momentum": 0.7}),
    pytest.param("sm3", {"eps": 0.1}, id="newer-sm3"),
    ("sign_sgd", {}),
    ("signum", {"beta": 0.6}),
    ("optimistic_gradient_descent", {"alpha": 0.7, "beta": 0.4}),
    ("optimistic_adam", MOMENTS | {"optimism": 0.01, "nesterov": False}),
    ("optimistic_adam_v2", MOMENTS | {"alpha": 0.7, "beta": 0.4}),
    ("rprop", {"eta_minus": 0.4, "eta_plus": 1.5, "min_step_size": 0.04, "max_step_size": 0.1}),
    ("adopt", {"b1": 0.7, "b2": 0.8, "eps": 0.5}),
    ("adopt", {"nesterov": True, "use_clipping": False}),
    ("prodigy", {"estim_lr0": 0.1, "estim_lr_coef": 90.0, "eps": 0.1, "weight_decay": 0.2}),
    (
        "prodigy",
        {"betas": (0.7, 0.8), "beta3": 0.6, "estim_lr_coef": 900.0, "safeguard_warmup": True},
    ),
]
SHAPES = {"w": (3, 4), "b": (4,), "embedding": (5, 2), "conv": (2, 3, 4)}


def constructor(name):
    return getattr(optax, name, None) or getattr(optax.contrib, name)


@pytest.mark.parametrize("name", registry.DIALECTS["optax"].entries)
def test_the_table_has_optaxs_keywords_and_defaults(name):
    rateless = name in ("adadelta", "adafactor")  # Their default, None, leaves the scaling out.
    unread = {"lars": ["weight_decay_mask", "trust_ratio_mask"], "adopt": ["clip_value_fn"]}
    # Null stands for their defaults.
    unlisted = ["learning_rate"] * rateless + unread.get(name, [])
    assert_table_matches("optax", name, constructor(name), unlisted)


@pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")
@pytest.mark.parametrize(("name", "keywords"), CALLS)
def test_keywords_follow_optax_and_go_back(name, keywords):
    spec = {"dialect": "optax", "name": name, "learning_rate": 0.03, **keywords}
    shapes = SHAPES if name in ("muon", "adafactor", "sm3", "prodigy") else {"w": (3, 4)}
    rounded = name == "adafactor" or "warmup_steps" in keywords  # optax does those in float32.
    for stock in (constructor(name)(0.03, **keywords), to_stock(spec, "optax")):
        assert distance(spec, optax_run(stock), shapes=shapes) < (1e-6 if rounded else 1e-12)


@pytest.mark.parametrize(
    "keywords",
    [
        pytest.param({"weight_decay": 0.2}, id="one decay"),
        pytest.param({"ns_coeffs": ((3.0, -4.0, 2.0), (2.0, -1.5, 0.5))}, id="two triples"),
        pytest.param({"ns_coeffs": "dion", "ns_steps": 7}, id="newer-dion"),
        pytest.param({"adam_weight_decay": 0.3, "adam_learning_rate": 0.01}, id="newer-rate"),
    ],
)
def test_muon_with_two_parts_or_a_triple_for_each_step(keywords):
    spec = {"dialect": "optax", "name": "muon", "learning_rate": 0.03, **keywords}
    for stock in (optax.contrib.muon(0.03, **keywords), to_stock(spec, "optax")):
        assert distance(spec, optax_run(stock), shapes=SHAPES) < 1e-12


@pytest.mark.parametrize("steps", [6], ids=["newer-optax"])
def test_muon_with_a_schedule_for_adam_and_polar_express_going_out(steps):
    rate = {"init_value": 0.1, "end_value": 0.01, "transition_steps": 9}
    spec = {"dialect": "optax", "name": "muon", "learning_rate": 0.03, "ns_steps": steps}
    spec["adam_learning_rate"] = {"name": "linear_schedule", **rate}
    stock = optax.contrib.muon(
        0.03, ns_steps=steps, adam_learning_rate=optax.linear_schedule(**rate)
    )
    assert distance(spec, optax_run(stock), shapes=SHAPES) < 1e-6  # Its schedule is float32.
    polar = optiframe.Spec(spec).to_dict() | {"ns_coefficients": "polar_express", "groups": []}
    assert distance(polar, optax_run(to_stock(polar, "optax")), shapes=SHAPES) < 1e-11


def test_lars_spares_what_its_masks_leave_out():
    keywords = {"weight_decay": 0.2, "trust_coefficient": 0.1}
    keywords |= {key: {"w": True, "b": False} for key in ("weight_decay_mask", "trust_ratio_mask")}
    spec = {"dialect": "optax", "name": "lars", "learning_rate": 0.03, **keywords}
    assert distance(spec, optax_run(optax.lars(0.03, **keywords))) < 1e-12


def test_noisy_sgd_has_the_same_noise_but_for_its_draws():
    keywords = {"learning_rate": 0.03, "eta": 0.2, "gamma": 0.4, "key": 3}
    with pytest.warns(optiframe.OptiframeWarning, match="not the same numbers"):
        spec = optiframe.Spec({"dialect": "optax", "name": "noisy_sgd", **keywords})
    assert spec.to_dict()["gradient_noise"] == {"eta": 0.2, "gamma": 0.4, "seed": 3}
    with pytest.warns(optiframe.OptiframeWarning, match="not the same numbers"):
        stock = to_stock(spec, "optax")
    assert distance(spec, optax_run(stock)) == distance(
        spec, optax_run(optax.noisy_sgd(**keywords))
    )


LINE = {"name": "linear_schedule", "init_value": 0.1, "end_value": 0.5, "transition_steps": 9}
FALL = {"transition_steps": 7, "decay_rate": 0.6, "transition_begin": 4}
CYCLE = {
    "init_value": 0.1,
    "peak_value": 0.5,
    "warmup_steps": 4,
    "decay_steps": 19,
    "end_value": 0.2,
}
SCHEDULES = [
    {"name": "constant_schedule", "value": 0.5},
    LINE | {"transition_begin": 3},
    LINE | {"transition_steps": 0},
    LINE | {"name": "polynomial_schedule", "power": 2.5},
    {
        "name": "piecewise_constant_schedule",
        "init_value": 0.5,
        "boundaries_and_scales": {9: 0.1, 4: 2},
    },
    {"name": "exponential_decay", "init_value": 0.5, **FALL, "staircase": True},
    {
        "name": "exponential_decay",
        "init_value": 0.5,
        "transition_steps": 7,
        "decay_rate": 1.2,
        "end_value": 0.9,
    },
    {"name": "cosine_decay_schedule", "init_value": 0.5, "decay_steps": 23, "alpha": 0.2},
    {"name": "warmup_constant_schedule", "init_value": 0.1, "peak_value": 0.5, "warmup_steps": 6},
    {"name": "warmup_cosine_decay_schedule", **CYCLE},
    {
        "name": "warmup_exponential_decay_schedule",
        "init_value": 0.0,
        "peak_value": 0.5,
        "warmup_steps": 6,
        **FALL,
        "end_value": 0.1,
    },
    {"name": "cosine_onecycle_schedule", "transition_steps": 37, "peak_value": 0.5},
    {"name": "sgdr_schedule", "cosine_kwargs": [CYCLE, CYCLE | {"peak_value": 0.3}]},
    {"name": "join_schedules", "schedules": [LINE, LINE | {"end_value": 0.0}], "boundaries": [5]},
]


def schedule_of(config):
    keywords = {key: value for key, value in config.items() if key != "name"}
    if "schedules" in keywords:
        keywords["schedules"] = [schedule_of(part) for part in keywords["schedules"]]
    return getattr(optax.schedules, config["name"])(**keywords)


@pytest.mark.parametrize("config", SCHEDULES, ids=lambda config: config["name"])
def test_schedules_come_in_and_go_out(config):
    from optiframe.dialects import outgoing

    spec = optiframe.Spec({"dialect": "optax", "name": "sgd", "learning_rate": config})
    back = outgoing.exact(spec, "optax")["learning_rate"]
    for call in (config, back) if isinstance(back, dict) else (config,):
        values = jax.jit(jax.vmap(schedule_of(call)))(np.arange(70))
        np.testing.assert_allclose(rates(spec), values, atol=2e-7, rtol=0)


COSINE = {"schedule": "cosine", "peak": 0.05, "steps": 20, "end": 0.01}
SELECTIVE = {"value": 0.2, "exclude": ["bias"]}


@pytest.mark.parametrize(
    "spec",
    [
        {
            "name": "adamw",
            "lr": COSINE,
            "weight_decay": SELECTIVE,
            "clip_norm": 2,
            "clip_value": 0.5,
        },
        {
            "name": "adam",
            "weight_decay": SELECTIVE | {"mode": "l2"},
            "maximize": True,
            "accumulate": 2,
        },
        {"name": "sgdw", "lr": COSINE, "momentum": 0.5, "weight_decay": SELECTIVE},
        {"name": "adamw", "lr": COSINE, "weight_decay": {"value": COSINE, "mode": "unscaled"}},
        {"name": "fromage", "lr": COSINE},
        {"name": "lamb", "weight_decay": {"value": 0.2, "mode": "l2"}},
        {
            "name": "adamw",
            "lr": COSINE,
            "clip_norm": 2,
            "groups": [
                {"match": "conv", "frozen": True},
                {"match": "bias", "rule": "lion", "lr_scale": 0.1, "weight_decay": 0},
            ],
        },
    ],
)
def test_a_chain_of_optaxs_own_stages_follows_the_spec(spec):
    params = {name: np.zeros(shape) for name, shape in SHAPES.items()}
    stock = to_stock(spec, "optax", params if "groups" in spec else None)
    assert distance(spec, optax_run(stock), shapes=SHAPES) < 1e-12


@pytest.mark.parametrize("reset", [False, True])
def test_lookahead_is_optaxs_own(reset):
    spec = {"name": "adam", "lr": COSINE, "clip_norm": 2}
    spec["lookahead"] = {"period": 5, "step_size": 0.7, "reset_state": reset}
    stock = to_stock(spec, "optax")

    def run(start, grads):
        params, update = optax.LookaheadParams.init_synced(start), jax.jit(stock.update)
        state = stock.init(params)
        for grad in grads:
            updates, state = update(grad, state, params)
            params = optax.apply_updates(params, updates)
        return params.fast

    assert distance(spec, run) < 1e-12


def test_a_decay_without_a_mask_is_refused():
    with pytest.raises(SpecError, match=r"weight_decay\.exclude"):
        to_stock({"name": "schedule_free_sgd", "weight_decay": SELECTIVE}, "optax")


def test_a_transformation_cannot_be_read_unless_it_is_ours():
    with pytest.raises(SpecError, match="'dialect': 'optax'"):
        from_native(optax.adam(0.1))
    assert from_native(optiframe.to_optax("lion")) == optiframe.Spec("lion")
