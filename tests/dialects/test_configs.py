"""Tensorforce, d3rlpy and serialized configs, and the errors of all dialects. No framework runs."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest

from optiframe import NonFiniteError, OptiframeWarning, Spec, SpecError, from_native, to_stock
from optiframe.dialects import differences, outgoing, registry
from support import ROOT, make, recorded, run
from support.dialects import rates

SAVED = ROOT / "tests" / "data" / "addons-ranger.json"


def tensorforce(**keys):
    return Spec({"dialect": "tensorforce", **keys})


def test_the_example_follows_keras_on_any_backend(backend, float64):
    spec = {"dialect": "keras", "name": "RMSprop", "rho": 0.95}
    moved = run(make(backend, spec, {"w": [0.0]}), [{"w": [1e-3]}])["w"]
    assert moved == pytest.approx(-1e-3 * 1e-3 / math.sqrt(0.05 * 1e-6 + 1e-7), rel=1e-12)


# Tensorforce


@pytest.mark.parametrize(
    ("name", "addons"),
    {
        **{name: name for name in ("adadelta", "adagrad", "adam", "adamax", "ftrl", "nadam")},
        **{name: name for name in ("rmsprop", "sgd", "adamw", "sgdw", "lazyadam", "ranger")},
        "radam": "RectifiedAdam",
    }.items(),
)
def test_each_tensorforce_name_is_the_addons_class_with_tensorforces_defaults(name, addons):
    decay = {"weight_decay": 0.1} if name.endswith("w") else {}
    defaults = {"learning_rate": 3e-4, "global_clipnorm": 1.0, "on_nonfinite": "raise"}
    expected = Spec({"dialect": "tfa", "name": addons, **defaults, **decay})
    for keys in (
        {"type": name},
        {"optimizer": name},
        {"type": "tf_optimizer", "optimizer": name},
        {"optimizer": {"type": name}, "multi_step": 1},
    ):
        spec = tensorforce(**keys, **decay)
        assert [d for d in differences.between(expected, spec) if not d.harmless] == []
        assert Spec({"dialect": "tensorforce", **to_stock(spec, "tensorforce")}) == spec


def test_tensorforce_clips_decays_looks_ahead_and_averages():
    spec = tensorforce(
        type="sgd",
        learning_rate=0.5,
        decoupled_weight_decay=0.1,
        lookahead={"sync_period": 2, "slow_step_size": 0.25},
        moving_average={"average_decay": 0.5},
    )
    optimizer = make("numpy", spec, {"w": [1.0]})
    # Clipped to 1: 0.9 - 0.5 = 0.4, then 0.36 - 0.5 = -0.14, pulled back to 1 - 1.14 / 4.
    assert run(optimizer, [{"w": [7.0]}] * 2)["w"] == pytest.approx(0.715)
    assert optimizer.average["w"] == pytest.approx((0.7 + 0.715) / 2)
    assert Spec({"dialect": "tensorforce", **to_stock(spec, "tensorforce")}) == spec
    with pytest.raises(NonFiniteError):
        optimizer.step({"w": np.array([np.nan])})


def decaying(decay, **keys):
    return {
        "type": "decaying",
        "unit": "updates",
        "decay": decay,
        "initial_value": 0.5,
        "decay_steps": 10,
    } | keys


@pytest.mark.parametrize(
    ("parameter", "values"),
    [
        ({"type": "constant", "value": 0.5}, {0: 0.5}),
        (
            {
                "type": "piecewise_constant",
                "unit": "episodes",
                "boundaries": [3],
                "values": [0.5, 0.1],
            },
            {3: 0.5, 4: 0.1},
        ),
        (decaying("cosine", alpha=0.2), {5: 0.3, 30: 0.1}),
        (decaying("cosine_restarts", m_mul=0.5), {5: 0.25, 10: 0.25, 20: 0.125}),
        (decaying("exponential", decay_rate=0.25, unit="timesteps"), {5: 0.25, 20: 0.5 / 16}),
        (decaying("inverse_time", decay_rate=1.0, staircase=True), {9: 0.5, 10: 0.25}),
        (decaying("polynomial", final_value=0.1, power=2.0), {5: 0.2, 30: 0.1}),
        (decaying("linear_cosine"), {0: 0.5005, 5: 0.1255, 30: 0.0005}),
        (decaying("linear_cosine_noisy", initial_variance=0.0, beta=0.1), {5: 0.175}),
        (decaying("exponential", decay_rate=0.5, increasing=True), {0: 0.5, 10: 0.75}),
        (decaying("cosine", alpha=0.5, inverse=True, scale=0.1), {0: 0.2, 10: 0.4}),
        (decaying("cosine", increasing=True, inverse=True, scale=3.0), {0: 6.0, 10: 3.0}),
        (
            {
                "type": "linear",
                "unit": "updates",
                "num_steps": 10,
                "initial_value": 0.5,
                "final_value": 0.1,
            },
            {5: 0.5 - 0.4 * 5 / 11},  # As in 0.6, which alone has this type.
        ),
        ({"type": "random", "distribution": "uniform", "minval": 0.2, "maxval": 0.2}, {3: 0.2}),
        ({"type": "random", "distribution": "normal", "mean": 0.3, "stddev": 0.0}, {3: 0.3}),
        ({"type": "ornstein_uhlenbeck", "mu": 0.3, "sigma": 0.0, "absolute": True}, {3: 0.3}),
    ],
)
def test_tensorforce_parameters_set_the_rate_and_the_clip_limit(parameter, values):
    spec = tensorforce(type="sgd", learning_rate=parameter, gradient_norm_clipping=parameter)
    assert {n: rates(spec)[n] for n in values} == pytest.approx(values)
    assert spec.clip_norm.value == spec.lr
    assert getattr(spec.lr, "unit", "updates") == parameter.get("unit", "updates")
    assert Spec(json.loads(json.dumps(spec.to_dict()))) == spec
    back = Spec({"dialect": "tensorforce", **to_stock(spec, "tensorforce")})
    assert rates(back) == pytest.approx(rates(spec))


def test_tensorforce_is_told_not_to_clip_a_spec_that_does_not():
    config = to_stock("sgd", "tensorforce")
    assert config["gradient_norm_clipping"] == 1e30
    assert tensorforce(**config).clip_norm is None
    assert tensorforce(type="sgd", clip_norm=5).clip_norm.value == 5


def test_a_tensorforce_config_that_meets_the_stuck_counter_warns():
    with pytest.warns(OptiframeWarning, match="counter at 0"):
        to_stock(tensorforce(type="adam", lookahead=True, moving_average=True), "tensorforce")


# d3rlpy


def test_a_whole_params_json_gives_its_optimizer():
    scheduler = {"type": "warmup", "params": {"warmup_steps": 4}}
    factory = {
        "type": "rmsprop",
        "params": {"clip_grad_norm": 0, "lr_scheduler_factory": scheduler},
    }
    algorithm = {"batch_size": 32, "learning_rate": 0.2, "optim_factory": factory}
    spec = from_native({"observation_shape": [4], "config": {"type": "dqn", "params": algorithm}})
    assert (spec.rule.alpha, spec.rule.eps, spec.rule.centered) == (0.95, 1e-2, True)
    assert spec.clip_norm is None
    assert rates(spec, 5) == pytest.approx([0.05, 0.1, 0.15, 0.2, 0.2])
    assert spec == from_native(factory, lr=0.2)
    assert spec == from_native(to_stock(spec, "d3rlpy"))


def test_gpt_adam_w_decays_kernels_only():
    spec = Spec({"dialect": "d3rlpy", "type": "gpt_adam_w", "lr": 0.5, "weight_decay": 0.2})
    start = {"kernel": [[1.0]], "bias": [1.0], "scale": [1.0], "embedding": [[1.0]]}
    zeros = {name: np.zeros_like(value) for name, value in start.items()}
    moved = run(make("numpy", spec, start), [zeros])
    assert [value.item() for value in moved.values()] == [0.9, 1, 1, 1]
    assert to_stock(spec, "d3rlpy")["type"] == "gpt_adam_w"


# Serialized configs


def test_an_addons_config_is_read_without_importing_any_framework():
    code = (
        "import sys, json, optiframe; spec = optiframe.from_native(sys.argv[1]);"
        "assert not {'torch', 'keras', 'tensorflow', 'jax'} & set(sys.modules);"
        "print(json.dumps(spec.to_dict()))"
    )
    printed = subprocess.run([sys.executable, "-c", code, SAVED], capture_output=True, check=True)
    lr = {"schedule": "linear", "peak": 1e-3, "end": 1e-5, "steps": 10000}
    expected = {"name": "radam", "eps": 1e-7, "eps_mode": "outside", "lookahead": True}
    expected |= {"count": "shared", "precision": {"weights": "nearest"}}
    expected["lr"] = lr | {"warmup_steps": 1000, "offset": 1}
    assert Spec(json.loads(printed.stdout)) == Spec(expected)


def test_the_short_configs_of_early_tensorflow_2_are_recognized():
    adam = {"class_name": "Adam", "config": {"name": "Adam", "learning_rate": 0.5, "decay": 1.0}}
    assert rates(from_native(adam), 3) == pytest.approx([0.5, 0.25, 0.5 / 3])
    wrapped = {"class_name": "Addons>Lookahead", "config": {"optimizer": adam, "sync_period": 3}}
    assert from_native(wrapped).lookahead.period == 3


@pytest.mark.parametrize("library", recorded.LIBRARIES)
def test_a_librarys_own_cases_go_back_to_it(library):
    own = [case for case in recorded.CASES if case["dialect"] == library and "average" not in case]
    for case in own:
        spec = Spec(recorded.spec_of(case))
        if not (case["class"] == "Nadam" and "schedule" in case and library == "keras2"):
            assert outgoing.translate(spec, registry.DIALECTS[library]).lacks == [], case["id"]


# Errors


@pytest.mark.parametrize(
    ("foreign", "likely"),
    [
        ({"name": "RMSprop", "rho": 0.95, "epsilon": 1e-6}, "keras"),
        ({"name": "Adam", "beta_1": 0.5, "decay": 1e-6}, "keras2"),
        ({"name": "RectifiedAdam", "total_steps": 10}, "tfa"),
        ({"name": "adamw", "learning_rate": 1e-3, "b1": 0.8}, "optax"),
        ({"name": "Adam", "foreach": True}, "torch"),
        ({"name": "SparseAdam"}, "torch"),
        ({"type": "adam", "gradient_norm_clipping": 1.0}, "tensorforce"),
        ({"type": "adam_w", "params": {"clip_grad_norm": 1.0}}, "d3rlpy"),
        ({"class_name": "Adam", "config": {"use_ema": False}}, "keras"),
        ({"class_name": "Addons>AdamW", "config": {"weight_decay": 0.1}}, "tfa"),
    ],
)
def test_a_foreign_dict_is_told_its_dialect(foreign, likely):
    with pytest.raises(SpecError, match=f"add dialect: {likely}\\.$"):
        Spec(foreign)
    Spec({"dialect": likely, **foreign})


@pytest.mark.parametrize(
    "spec", [{"name": "adam", "weight_decay": 0.1}, {"name": "adam", "epz": 1}]
)
def test_a_mere_mistake_is_not_called_foreign(spec):
    with pytest.raises(SpecError) as error:
        Spec(spec)
    assert "dialect" not in str(error.value)


@pytest.mark.parametrize(
    ("dialect", "keys", "message"),
    [
        ("pytorch", {"name": "adam"}, "^dialect: .*Did you mean 'torch'"),
        ("torch", {}, "^name: missing"),
        ("torch", {"name": "Lion"}, "^name: got 'Lion', expected one of SGD"),
        ("torch", {"name": "Adam", "epsilon": 1}, "^epsilon: .*no such key"),
        ("torch", {"name": "SGD", "nesterov": True}, "nesterov needs a momentum"),
        ("torch", {"name": "Adam", "lr_scheduler": {"name": "StepLR"}}, "step_size: missing"),
        ("torch", {"name": "Adam", "scheduler": {"name": "StepLR", "last_epoch": 4}}, "last_epoch"),
        ("keras", {"name": "Adam", "beta_2": 1.5}, "^beta_2: got 1.5"),
        ("keras", {"name": "Adam", "learning_rate": "fast"}, "^learning_rate: got 'fast'"),
        ("keras", {"name": "Adam", "lr": 1, "learning_rate": 1}, "given twice"),
        ("keras", {"name": "Adam", "clipnorm": 1, "clip_norm": 2}, "^clip_norm: given twice"),
        ("optax", {"name": "adam", "lr": lambda: 0.1}, "must take the number of updates"),
        ("keras", {"name": "Adam", "weight_decay": 0.1, "decoupled_weight_decay": 0.1}, "only one"),
        ("keras2", {"name": "SGD", "clipnorm": 1, "clipvalue": 1}, "^clipnorm and clipvalue"),
        ("keras2", {"name": "SGD", "clipvalue": 0}, "Libraries disagree"),
        ("tfa", {"name": "AdamW"}, "^weight_decay: missing"),
        ("tfa", {"name": "COCOB", "learning_rate": 1}, "^learning_rate"),
        ("tfa", {"name": "LazyAdam", "amsgrad": True}, "^amsgrad"),
        ("tfa", {"name": "SWA", "optimizer": "sgd", "average_period": 0}, "^average_period"),
        ("tfa", {"name": "Lookahead", "optimizer": "ranger"}, "one lookahead"),
        ("tfa", {"name": "Lookahead", "optimizer": "sgd", "sync": 2}, r"^lookahead\.sync"),
        ("optax", {"name": "adam"}, "^learning_rate: missing"),
        ("optax", {"name": "adamw", "lr": 1, "mask": "bias"}, "^mask: .*exclude"),
        ("optax", {"name": "adam", "lr": 1, "mu_dtype": "float16"}, "^mu_dtype"),
        ("optax", {"name": "muon", "lr": 1, "adam_weight_decay": -1}, "^adam_weight_decay"),
        ("optax", {"name": "muon", "lr": 1, "weight_decay": "x"}, "^weight_decay"),
        ("optax", {"name": "muon", "lr": 1, "ns_coeffs": "dion", "ns_steps": 4}, "^ns_steps"),
        ("optax", {"name": "muon", "lr": 1, "ns_coeffs": "polar_express"}, "^ns_coeffs"),
        ("keras", {"name": "Muon", "weight_decay": {"value": 1}, "adam_lr_ratio": 2}, "^adam_lr"),
        ("optax", {"name": "schedule_free_sgd", "warmup_steps": -3}, "^warmup_steps"),
        ("tensorforce", {"type": "natural_gradient"}, "^learning_rate: missing"),
        ("tensorforce", {"optimizer": "adam", "multi_step": 0}, "^multi_step"),
        ("tensorforce", {"type": "adam", "gradient_norm_clipping": 0}, "^gradient_norm_clipping"),
        ("tensorforce", {"type": "adam", "gradient_norm_clipping": -1}, "^gradient_norm_clipping"),
        ("tensorforce", {"type": "ranger", "lookahead": True}, "^lookahead"),
        (
            "tensorforce",
            {"type": "adamw", "weight_decay": 1, "decoupled_weight_decay": 1},
            "one weight",
        ),
        ("tensorforce", {"type": "sgd", "lr": decaying("polynomial")}, "final_value: missing"),
        ("tensorforce", {"type": "sgd", "lr": decaying("cosine", inverse=True)}, "stays above 0"),
        ("d3rlpy", {"type": "adam", "params": {"maximise": True}}, "^maximise"),
        ("d3rlpy", {"actor_optim_factory": {}, "critic_optim_factory": {}}, "several optimizers"),
    ],
)
def test_an_error_names_the_option(dialect, keys, message):
    with pytest.raises(SpecError, match=message):
        Spec({"dialect": dialect, **keys})


def test_chain_keys_stand_beside_a_dialects_own():
    spec = Spec({"dialect": "torch", "name": "SGD", "decoupled_weight_decay": 0.1, "clip_norm": 1})
    assert (spec.weight_decay.mode, spec.clip_norm.eps) == ("decoupled", 1e-6)
    block = {"value": 0.1, "exclude": ["bias"]}
    for dialect, mode in {"torch": "l2", "keras": "decoupled", "tfa": "unscaled"}.items():
        spec = Spec({"dialect": dialect, "name": "Adam", "weight_decay": block, "accumulate": 2})
        assert (spec.weight_decay.mode, spec.weight_decay.exclude) == (mode, ("bias",))
        assert spec.accumulate == 2


COSINE = {"schedule": "cosine", "peak": 1, "steps": 10**7}


@pytest.mark.parametrize(
    ("spec", "library", "message"),
    [
        ("lion", "torch", "torch has no lion"),
        ("ranger", "torch", "lookahead: torch's RAdam has none"),
        ({"name": "adam", "clip_norm": 1}, "torch", r"clip_norm\.eps: 0.0 here, but 1e-06"),
        ({"name": "adam", "on_nonfinite": "raise"}, "torch", "on_nonfinite"),
        ({"name": "adam", "lr": COSINE | {"unit": "tokens"}}, "torch", "lr: .* over tokens"),
        ({"name": "adam", "lr": COSINE | {"min": 1e-9}}, "optax", "lr: .* cosine schedule"),
        ({"name": "adam", "lr": lambda n: 0.1}, "optax", "lr: a Python callable"),
        ({"name": "adam", "lr": COSINE | {"hold": False}}, "optax", "lr: "),
        ({"name": "adam", "lr": COSINE}, "d3rlpy", "lr: "),
        ({"name": "adam", "moving_average": True}, "optax", "moving_average"),
        ({"name": "adam", "clip_norm": {"value": 1, "per_tensor": True}}, "optax", "per_tensor"),
        ({"name": "adam", "clip_norm": COSINE}, "optax", r"clip_norm\.value"),
        ("adam", "keras", "eps_mode: outside .* here, but raw"),
        ({"name": "sgd", "momentum": 0.5, "lr": COSINE}, "keras", "lr_in_momentum"),
        ({"name": "sgd", "weight_decay": {"value": 1, "mode": "l2"}}, "keras", r"decay\.mode: l2"),
        ({"name": "sgd", "moving_average": True}, "keras", r"moving_average\.init"),
        ({"name": "sgd", "clip_norm": 1, "clip_value": 1}, "keras", "clip_value"),
        ({"name": "sgd", "accumulate": 2, "lr": COSINE}, "keras", "accumulate"),
        ({"name": "sgd", "maximize": True}, "keras", "maximize"),
        ({"name": "sgd", "groups": [{"match": "bias", "frozen": True}]}, "keras", "groups"),
        ({"name": "nadam", "lr": COSINE}, "tfa", "lr: "),
        ({"name": "nadam", "moving_average": True}, "tfa", "moving_average"),
        ({"name": "adam", "eps": 0}, "keras2", "eps: 0.0 here, but 1e-07"),
    ],
)
def test_the_way_out_says_what_the_library_lacks(spec, library, message):
    with pytest.raises(SpecError, match=message):
        outgoing.exact(Spec(spec), library)


def test_from_native_says_what_it_takes():
    with pytest.raises(TypeError, match="not a list"):
        from_native([])
    with pytest.raises(SpecError, match="dialect"):
        from_native({"name": "adam"})
    with pytest.raises(SpecError, match=r"json: lr: only a d3rlpy factory"):
        from_native(SAVED, lr=0.1)
    with pytest.raises(SpecError, match=r"^library: .*Did you mean 'optax'"):
        to_stock("adam", "optex")


@pytest.mark.parametrize(
    "dialect", ["torch", "d3rlpy", "keras", "keras2", "tfa", "optax", "tensorforce"]
)
def test_a_dialect_counts_as_its_library_does_unless_told(dialect):
    config = {"dialect": dialect, "name": "adam", "lr": 0.1}
    counts = ["per_parameter", "shared"][:: 1 if dialect in ("torch", "d3rlpy") else -1]
    assert [Spec(config).count, Spec(config | {"count": counts[1]}).count] == counts
