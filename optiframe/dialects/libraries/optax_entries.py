"""optax's optimizers, each with its keywords and their defaults."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from optiframe.base.fields import (
    Count,
    NonNegative,
    Positive,
    choose,
    invalid,
    read,
    to_data,
)
from optiframe.base.traced import Traced
from optiframe.dialects import curves
from optiframe.dialects.libraries import muon_parts
from optiframe.dialects.table import (
    HINT,
    REQUIRED,
    Data,
    Entry,
    Key,
    Only,
    alike,
    drop_idle_momentum,
    moves,
    tell,
)
from optiframe.errors import SpecError
from optiframe.rules.muon import Muon
from optiframe.schedules import Schedule, nominal
from optiframe.spec import Spec
from optiframe.stages.mask import TreeMask


def _betas(*defaults: float) -> dict[str, Key | Only]:
    """The keywords `b1`, `b2` and so on, which are the items of a spec's `betas`."""
    return {f"b{i + 1}": Key(default, f"betas[{i}]") for i, default in enumerate(defaults)}


_DTYPE = Key(None)
_BETAS = _betas(0.9, 0.999)
_EPS = alike(eps=1e-8)
_MOMENTS = _BETAS | alike(eps=1e-8, eps_root=0.0)
_MOMENTUM = alike(momentum=None, nesterov=False)


def _entry(rule: str, keys: Mapping[str, Key | Only], **more: Any) -> Entry:
    return Entry(rule, REQUIRED, keys, **more)


def _decaying(
    entry: Entry, default: float | None, mode: str = "decoupled", mask: str = "mask"
) -> Entry:
    """The entry with the keyword `weight_decay`, and the keyword `mask` that limits it."""
    keys = {"weight_decay": Key(default, "weight_decay"), mask: Key(None)}
    return replace(entry.plus(keys, functools.partial(_masked, mask)), decay=mode)


def _masked(key: str, given: Data, native: Data) -> None:
    if given[key] is None:
        return
    if isinstance(given[key], str):
        hint = " For roles or names, write weight_decay: {value: ..., exclude: [...]}."
        raise invalid(key, given[key], "a tree of true and false, or a function", hint)
    if decay := native["weight_decay"]:
        if decay.get("exclude"):
            raise SpecError(f"{key}: weight_decay.exclude says the same, so give only one of them.")
        decay["exclude"] = TreeMask(given[key], key)


def _unscaled_adadelta(given: Data, native: Data) -> None:
    if native["lr"] is None:
        native |= {"lr": 1.0, "ascend": True}
        tell(
            "learning_rate: without one, optax's adadelta does not negate its updates, so it "
            "climbs the gradient unless a later transformation does. To descend, give a rate."
        )


def _adam(rule: str, plain: str) -> Entry:
    """The entry of adam or one of its variants. `nesterov` turns the rule `plain` into nadam."""

    def name(given: Data, native: Data) -> None:
        nadam = {"name": "nadam", "constant_momentum": True}
        native |= nadam if given["nesterov"] else {"name": plain}

    keys: dict[str, Key | Only] = {**_MOMENTS, "mu_dtype": _DTYPE, "nesterov": Key(rule == "nadam")}
    return _entry(rule, keys, adjust=(name,))


def _epsilon_place(given: Data, native: Data) -> None:
    native["eps_mode"] = "inside" if given["eps_in_sqrt"] else "outside"


def _adafactor(given: Data, native: Data) -> None:
    native["lr"] = 1.0 if native["lr"] is None else native["lr"]
    if isinstance(rate := given["decay_rate"], Traced):
        native["beta2_decay"] = Traced(-rate.array)
    else:
        native["beta2_decay"] = -read(rate, NonNegative, "decay_rate")
    native["eps"] = [given["eps"], 1e-3]
    native["d"] = _UNCLIPPED if given["clipping_threshold"] is None else given["clipping_threshold"]
    native["param_scale"] = "before_decay" if given["multiply_by_parameter_scale"] else "none"
    native["factored_axes"] = "largest" if given["factored"] else "none"


def _propose_adafactor(spec: Spec) -> Data:
    rule = spec.rule.to_data()
    return {
        "min_dim_size_to_factor": rule["min_factored_size"],
        "decay_rate": -rule["beta2_decay"],
        "eps": rule["eps"][0],
        "clipping_threshold": None if rule["d"] == _UNCLIPPED else rule["d"],
        "multiply_by_parameter_scale": rule["param_scale"] != "none",
        "factored": rule["factored_axes"] != "none",
    }


_NS_COEFFS = {
    "standard": (3.4445, -4.775, 2.0315),
    "dion": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}
"""The coefficients that optax's muon knows by name."""


def _muon_coefficients(given: Data, native: Data) -> None:
    if isinstance(triples := given["ns_coeffs"], str):
        triples = native["ns_coefficients"] = _NS_COEFFS[choose(triples, _NS_COEFFS, "ns_coeffs")]
    if isinstance(triples, (list, tuple)) and any(isinstance(x, (list, tuple)) for x in triples):
        if (steps := read(given["ns_steps"], Count, "ns_steps")) < len(triples):
            raise invalid("ns_steps", steps, f"at least {len(triples)}, the length of ns_coeffs")
        native["ns_steps"] = len(triples)  # optax runs each triple once, whatever `ns_steps` is.


def _muon(given: Data, native: Data) -> None:
    rate = {} if given["adam_learning_rate"] is None else {"lr": given["adam_learning_rate"]}
    muon_parts.read_group(given, native, muon_parts.NO_MATRICES, **rate)
    if given["consistent_rms"] not in (0.2, None):
        raise invalid("consistent_rms", given["consistent_rms"], "0.2 or null")
    native["adjust_lr"] = "match_rms_adamw" if given["consistent_rms"] else "original"
    native |= {"adamw_eps": given["eps"], "adamw_nesterov": given["nesterov"]}


def _propose_muon(spec: Spec) -> Data:
    separate = spec.weight_decay and spec.weight_decay.mode == "l2"
    rule = spec.rule
    assert isinstance(rule, Muon)
    keywords: Data = {
        "adam_weight_decay": 0.0 if separate else muon_parts.adam_decay(spec),
        "consistent_rms": 0.2 if rule.adjust_lr == "match_rms_adamw" else None,
    }
    if not rule.has_one_triple:
        keywords["ns_coeffs"] = to_data(rule.triples())
    if (group := muon_parts.group_of(spec)) and group.lr is not None:
        keywords["adam_learning_rate"] = nominal(group.lr)
    return keywords


def _schedule_free_rate(given: Data, native: Data) -> None:
    rate, is_weighted = native["lr"], given["weight_lr_power"] or moves(given["weight_lr_power"])
    if steps := read(given["warmup_steps"], Count | None, "warmup_steps"):
        peak = rate if isinstance(rate, Traced) else read(rate, NonNegative, "learning_rate")
        native["lr"] = curves.curve("constant", peak=peak, warmup_steps=steps)
        native["warmup_lead"] = steps if is_weighted else 0
    elif is_weighted and (isinstance(rate, (Mapping, Schedule)) or callable(rate)):
        raise SpecError(
            "learning_rate: optax weights its average by the next update's rate, so a schedule "
            "is exact only with weight_lr_power: 0. To warm up, give a number and warmup_steps."
        )


def _propose_warmup(spec: Spec) -> Data:
    steps = spec.rule.to_data()["warmup_lead"]
    return {"learning_rate": nominal(spec.lr), "warmup_steps": steps} if steps else {}


def _schedule_free(
    rule: str, lr: float, decay: float | None, keys: Mapping[str, Key | Only]
) -> Entry:
    every = {**keys, **alike(weight_decay=decay, weight_lr_power=2.0)}
    every |= {"warmup_steps": Key(None), "state_dtype": _DTYPE}
    return Entry(rule, lr, every, {}, "decoupled", (_schedule_free_rate,), _propose_warmup)


def _unadapted(given: Data, native: Data) -> None:
    """Give the parameters without a trust ratio a group of SGD, which is LARS without one."""
    if (mask := given["trust_ratio_mask"]) is None:
        return
    try:
        match = [*TreeMask(mask, "trust_ratio_mask")]
    except SpecError:
        hint = " For roles or names, write a group with the rule sgd."
        raise invalid("trust_ratio_mask", mask, "a dict of true and false", hint) from None
    rule = {key: native.get(key, False) for key in ("momentum", "nesterov")}
    rule |= {"name": "sgd", "lr_in_momentum": True}
    native["groups"] = [{"match": match, "rule": rule}] if match else []


def _noise(given: Data, native: Data) -> None:
    if given["key"] is not None and given["seed"] is not None:
        raise SpecError("seed: it is the older name of key, so give only one of them.")
    key = given["key"] or given["seed"] or 0
    seed = key[-1] if isinstance(key, list) else key
    native["gradient_noise"] = {"eta": given["eta"], "gamma": given["gamma"], "seed": seed}
    tell(OTHER_NOISE + ".")


def _propose_noise(spec: Spec) -> Data:
    noise = curves.settled(spec.gradient_noise)
    return {"eta": noise.eta, "gamma": noise.gamma, "key": noise.seed} if noise else {}


def _optimism(given: Data, native: Data) -> None:
    """optax's `optimism` is a rate of its own, while a spec's `beta` multiplies the rate."""
    if given["optimism"] is not None:
        rate = read(native["lr"], Positive, "learning_rate")
        native["beta"] = read(given["optimism"], NonNegative, "optimism") / rate


def _adopt_clip(given: Data, native: Data) -> None:
    if not given["use_clipping"]:
        native["clip_power"] = None


def _polyak(given: Data, native: Data) -> None:
    native["stops_at_minimum"] = choose(given["variant"], ("sps", "sps+"), "variant") == "sps+"


def _propose_polyak(spec: Spec) -> Data:
    return {"variant": "sps+" if spec.rule.to_data()["stops_at_minimum"] else "sps"}


OTHER_NOISE = "optax's noisy_sgd and a spec draw noise of the same size, but not the same numbers"
_OPTIMISM = alike(alpha=1.0, beta=1.0)
_NESTEROV_ADAM = {**_MOMENTS, "mu_dtype": _DTYPE, "nesterov": Key(True, "nesterov")}
_UNCLIPPED = 1e30
_CORRECTED = Only(True, "Both moments are always corrected")
_SLOW_MOMENT = {"b3": Key(0.9999, "beta3"), "alpha": Key(5.0, "alpha")}
_ADADELTA = Entry(
    "adadelta",
    None,
    alike(rho=0.9, eps=1e-6),
    adjust=(_unscaled_adadelta,),
    propose=lambda spec: {"learning_rate": None} if spec.rule.to_data()["ascend"] else {},
)
_ADABELIEF = _entry("adabelief", _BETAS | alike(eps=1e-16, eps_root=1e-16, nesterov=False))
_ADAN = _entry(
    "adan",
    _betas(0.98, 0.92, 0.99) | alike(eps=1e-8, eps_root=1e-8),
    fixed={"change_weight": "complement"},
)
_LARS = _entry(
    "lars",
    alike(momentum=0.9, nesterov=False)
    | {"trust_ratio_mask": Key(None), **alike(trust_coefficient=1e-3, eps=0.0)},
    adjust=(drop_idle_momentum, _unadapted),
)
_PRODIGY = Entry(
    "prodigy",
    1.0,
    alike(betas=(0.9, 0.999), beta3=None, eps=1e-8)
    | {"estim_lr0": Key(1e-6, "d0"), "estim_lr_coef": Key(1.0, "d_coef")}
    | alike(safeguard_warmup=False),
    {"bias_correction": True},
)
ENTRIES = {
    "sgd": _entry("sgd", {**_MOMENTUM, "accumulator_dtype": _DTYPE}, adjust=(drop_idle_momentum,)),
    "adam": _adam("adam", "adam"),
    "adamw": _decaying(_adam("adamw", "adamw"), 1e-4),
    "nadam": _adam("nadam", "adam"),
    "nadamw": _decaying(_adam("nadam", "adamw"), 1e-4),
    "amsgrad": _entry(
        "adam",
        {**_MOMENTS, "mu_dtype": _DTYPE}
        | dict.fromkeys(("bias_correction_mu", "bias_correction_nu"), _CORRECTED),
        fixed={"amsgrad": True, "amsgrad_mode": "corrected"},
    ),
    "adamax": _entry("adamax", _BETAS | _EPS),
    "adamaxw": _decaying(_entry("adamax", _BETAS | _EPS), 1e-4),
    "radam": _entry(
        "radam", _MOMENTS | alike(threshold=5.0, nesterov=False), fixed={"eps_mode": "outside"}
    ),
    "adadelta": _decaying(_ADADELTA, 0.0, "l2", "weight_decay_mask"),
    "adagrad": _entry(
        "adagrad", alike(initial_accumulator_value=0.1, eps=1e-7), fixed={"eps_mode": "inside"}
    ),
    "rmsprop": _entry(
        "rmsprop",
        {"decay": Key(0.9, "alpha"), **alike(eps=1e-8, initial_scale=0.0), "eps_in_sqrt": Key(True)}
        | alike(centered=False, momentum=None, nesterov=False, bias_correction=False),
        fixed={"lr_in_momentum": True},
        adjust=(drop_idle_momentum, _epsilon_place),
        propose=lambda spec: {"eps_in_sqrt": spec.rule.to_data()["eps_mode"] == "inside"},
    ),
    "lion": _decaying(_entry("lion", _betas(0.9, 0.99) | {"mu_dtype": _DTYPE}), 1e-3),
    "lamb": _decaying(_entry("lamb", _MOMENTS | alike(eps=1e-6)), 0.0, "in_trust_ratio"),
    "adafactor": Entry(
        "adafactor",
        None,
        {
            "min_dim_size_to_factor": Key(128, "min_factored_size"),
            "decay_rate": Key(0.8, "beta2_decay"),
            "eps": Key(1e-30, "eps[0]"),
            "clipping_threshold": Key(1.0, "d", optional=True),
            "multiply_by_parameter_scale": Key(True),
            "factored": Key(True),
            "weight_decay_rate": Key(None, "weight_decay"),
            "weight_decay_mask": Key(None),
            "decay_offset": Key(0, "decay_offset"),
            "momentum": Only(None, "A spec's adafactor has no momentum"),
            "dtype_momentum": HINT,
        },
        {"eps_mode": "add", "relative_step": False},
        "unscaled",
        (_adafactor, functools.partial(_masked, "weight_decay_mask")),
        _propose_adafactor,
    ),
    "ademamix": _decaying(_entry("ademamix", _MOMENTS | _SLOW_MOMENT | {"mu_dtype": _DTYPE}), 0.0),
    "muon": _entry(
        "muon",
        {
            "ns_coeffs": Key(_NS_COEFFS["standard"], "ns_coefficients"),
            "ns_steps": Key(5, "ns_steps"),
            "beta": Key(0.95, "momentum"),
            **alike(eps=1e-8, nesterov=True, weight_decay=0.0),
            "adam_b1": Key(0.9, "adamw_betas[0]"),
            "adam_b2": Key(0.999, "adamw_betas[1]"),
            "adam_weight_decay": Key(0.0),
            "consistent_rms": Key(None),
            "adam_eps_root": Only(0.0, "Use a group with the rule nadam"),
            "adam_learning_rate": Key(None),
            "adaptive": Only(False, "A spec's muon does not scale by the dual norm"),
            "preconditioning": Only("frobenius", "A spec's muon has no other"),
            "muon_weight_dimension_numbers": Only(None, "Layouts come from the parameters' names"),
            "weight_decay_mask": Only(None, "Write weight_decay: {value: ..., exclude: [...]}"),
            "mu_dtype": _DTYPE,
        },
        fixed={
            "bias_correction": True,
            "eps_mode": "add",
            "bare_outputs": "last",
            "orthogonalize": "matrices",
        },
        decay="decoupled",
        adjust=(_muon_coefficients, _muon),
        propose=_propose_muon,
    ),
    "schedule_free_adamw": _schedule_free("schedule_free_adamw", 2.5e-3, 0.0, _BETAS | _EPS),
    "schedule_free_sgd": _schedule_free(
        "schedule_free_sgd", 1.0, None, {"b1": Key(0.9, "momentum")}
    ),
    "adabelief": _decaying(_ADABELIEF, None, mask="weight_decay_mask"),
    "yogi": _entry("yogi", _BETAS | alike(eps=1e-3)),
    "novograd": _entry(
        "novograd",
        _betas(0.9, 0.25) | alike(eps=1e-6, eps_root=0.0, weight_decay=0.0),
        decay="in_momentum",
    ),
    "adan": _decaying(_ADAN, 0.0),
    "lars": _decaying(_LARS, 0.0, "l2", "weight_decay_mask"),
    "fromage": _entry("fromage", alike(min_norm=1e-6)),
    "sm3": _entry("sm3", alike(momentum=0.9, eps=1e-8)),
    "sign_sgd": _entry("sign_sgd", {}),
    "signum": _entry("sign_sgd", {"beta": Key(0.9, "momentum"), "accumulator_dtype": _DTYPE}),
    "noisy_sgd": _entry(
        "sgd",
        {"eta": Key(0.01), "gamma": Key(0.55), "key": Key(None), "seed": Key(None)},
        adjust=(_noise,),
        propose=_propose_noise,
    ),
    "optimistic_gradient_descent": _entry("optimistic_sgd", _OPTIMISM),
    "optimistic_adam_v2": _entry("optimistic_adam", _OPTIMISM | _NESTEROV_ADAM),
    "optimistic_adam": _entry(
        "optimistic_adam", {"optimism": Key(None)} | _NESTEROV_ADAM, adjust=(_optimism,)
    ),
    "rprop": _entry(
        "rprop",
        {"eta_minus": Key(0.5, "etas[0]"), "eta_plus": Key(1.2, "etas[1]")}
        | {
            "min_step_size": Key(1e-6, "step_sizes[0]"),
            "max_step_size": Key(50.0, "step_sizes[1]"),
        },
        fixed={"delayed": True},
    ),
    "polyak_sgd": Entry(
        "polyak_sgd",
        1.0,
        {"max_learning_rate": Key(1.0, "lr"), **alike(scaling=1.0, f_min=0.0, eps=0.0)}
        | {"variant": Key("sps")},
        adjust=(_polyak,),
        propose=_propose_polyak,
        has_rate_key=False,
    ),
    "adopt": _entry(
        "adopt",
        {**_betas(0.9, 0.9999), "eps": Key(1e-6, "eps"), "mu_dtype": _DTYPE}
        | {"nesterov": Key(False, "nesterov"), "use_clipping": Key(True)}
        | {"clip_value_fn": Only(None, "Write the spec's clip_power")},
        adjust=(_adopt_clip,),
        propose=lambda spec: {"use_clipping": spec.rule.to_data()["clip_power"] is not None},
    ),
    "prodigy": _decaying(_PRODIGY, 0.0, mask="weight_decay_mask"),
}
