"""Specs in which every real-valued setting matters, and other values for those settings."""

import copy

from support.problem import GRADIENT_RULES

_MOMENTS = {"eps": 0.01, "eps_root": 0.01}
_OPTIONS = {
    "adafactor": {"eps": [0.5, 2.0], "d": 0.3, "eps_mode": "add", "decay_offset": -2.0},
    "lion": {"betas": [0.6, 0.6]},
    "adagrad": {"eps": 0.01, "lr_decay": 0.1, "l1": 0.1, "l2": 0.1},
    "adabelief": {"threshold": 6.1},
    "adopt": {"eps": 0.5},
    "asgd": {"lambd": 0.1, "t0": 2.5},
    "cocob": {"alpha": 3.0},
    "fromage": {"min_norm": 2.0},
    "prodigy": {"d0": 0.1, "d_coef": 50.0, "beta3": 0.8},
    "rprop": {"step_sizes": [0.03, 0.07], "clip_value": 0.15},
    "sign_sgd": {"momentum": 0.5},
    "yogi": {"l1": 0.1, "l2": 0.1},
    "ftrl": {"l1": 0.1, "l2": 0.1, "l2_shrinkage": 0.1, "beta": 0.1},
    "muon": {"eps": 0.5, "eps_mode": "add", "adamw_eps": 0.01},
    "normuon": {"eps": 0.5, "eps_mode": "add", "adamw_eps": 0.01, "row_eps": 0.1},
    "nadam": {"momentum_decay": 0.5},
    "radam": {"threshold": 6.1},
    "ranger": {"threshold": 6.1},
    "rmsprop": {"momentum": 0.5, "centered": True},
    "schedule_free_adamw": {"r": 0.5},
    "schedule_free_sgd": {"r": 0.5},
    "sgd": {"momentum": 0.5, "dampening": 0.2},
    "sgdw": {"momentum": 0.5, "dampening": 0.2},
    "soap": {"shampoo_beta": 0.8, "precondition_frequency": 3, "damping": 0.1},
}
_CHAIN = {
    "clip_norm": {"value": 3.0, "eps": 0.1},
    "clip_value": 1.0,
    "lookahead": {"period": 3},
    "moving_average": {"decay": 0.8},
}


def _spec(rule):
    spec = {"name": rule.name, "lr": 0.05}
    spec |= {key: value for key, value in _MOMENTS.items() if key in rule.__struct_fields__}
    spec["weight_decay"] = {"value": 0.1, "mode": rule.decay_mode or "l2"}
    spec |= {key: value for key, value in _CHAIN.items() if key not in rule.refuses}
    return spec | _OPTIONS.get(rule.name, {})


RULE_SPECS = {name: _spec(rule) for name, rule in GRADIENT_RULES.items()}


def moved(values):
    def other(value):
        return tuple(map(other, value)) if isinstance(value, tuple) else 0.875 * value

    return {key: other(value) for key, value in values.items()}


def spec_with(spec, values):
    """`spec` with the values that these keys of `hyperparams` name."""
    spec = copy.deepcopy(spec)
    for key, value in values.items():
        block, _, field = key.rpartition(".")
        if key in ("clip_norm", "weight_decay"):
            block, field = key, "value"
        (spec[block] if block else spec)[field] = value
    return spec
