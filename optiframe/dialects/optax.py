"""optax. Its transformations are closures, so a config names the function that makes one."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from optiframe.dialects import optax_schedules
from optiframe.dialects.table import REQUIRED, Data, Dialect, Entry, Key, Only, drop_idle_momentum
from optiframe.fields import rename
from optiframe.schedules import Schedule, nominal
from optiframe.spec import Spec

_DTYPE = Only(None, "State is kept in the parameter's dtype, and in at least float32")
_MASK = Only(None, "Write weight_decay: {value: ..., exclude: [...]} with roles or names")
_BETAS = {"b1": Key(0.9, "betas[0]"), "b2": Key(0.999, "betas[1]")}
_EPS = {"eps": Key(1e-8, "eps")}
_MOMENTS = {**_BETAS, **_EPS, "eps_root": Key(0.0, "eps_root")}
_MOMENTUM = {"momentum": Key(None, "momentum"), "nesterov": Key(False, "nesterov")}


def _entry(rule: str, keys: Mapping[str, Key | Only], **more: Any) -> Entry:
    return Entry(rule, REQUIRED, keys, **more)


def _decaying(entry: Entry, default: float, mode: str = "decoupled", mask: str = "mask") -> Entry:
    keys = {**entry.keys, "weight_decay": Key(default, "weight_decay"), mask: _MASK}
    return replace(entry, keys=keys, decay=mode)


def _adam(rule: str, plain: str) -> Entry:
    """`nesterov` is all that tells adam from nadam."""

    def choose(given: Data, native: Data) -> None:
        nadam = {"name": "nadam", "constant_momentum": True}
        native |= nadam if given["nesterov"] else {"name": plain}

    keys = {**_MOMENTS, "mu_dtype": _DTYPE, "nesterov": Key(rule == "nadam")}
    return _entry(rule, keys, adjust=(choose,))


def _epsilon_place(given: Data, native: Data) -> None:
    native["eps_mode"] = "inside" if given["eps_in_sqrt"] else "outside"


_CORRECTED = Only(True, "Both moments are always corrected")
ENTRIES = {
    "sgd": _entry("sgd", {**_MOMENTUM, "accumulator_dtype": _DTYPE}, adjust=(drop_idle_momentum,)),
    "adam": _adam("adam", "adam"),
    "adamw": _decaying(_adam("adamw", "adamw"), 1e-4),
    "nadam": _adam("nadam", "adam"),
    "nadamw": _decaying(_adam("nadam", "adamw"), 1e-4),
    "amsgrad": _entry(
        "adam",
        {
            **_MOMENTS,
            "mu_dtype": _DTYPE,
            "bias_correction_mu": _CORRECTED,
            "bias_correction_nu": _CORRECTED,
        },
        fixed={"amsgrad": True, "amsgrad_mode": "corrected"},
    ),
    "adamax": _entry("adamax", _BETAS | _EPS),
    "adamaxw": _decaying(_entry("adamax", _BETAS | _EPS), 1e-4),
    "radam": _entry(
        "radam",
        _MOMENTS | {"threshold": Key(5.0, "threshold"), "nesterov": Key(False, "nesterov")},
        fixed={"eps_mode": "outside"},
    ),
    "adadelta": _decaying(
        _entry("adadelta", {"rho": Key(0.9, "rho"), "eps": Key(1e-6, "eps")}),
        0.0,
        "l2",
        "weight_decay_mask",
    ),
    "adagrad": _entry(
        "adagrad",
        {
            "initial_accumulator_value": Key(0.1, "initial_accumulator_value"),
            "eps": Key(1e-7, "eps"),
        },
        fixed={"eps_mode": "inside"},
    ),
    "rmsprop": _entry(
        "rmsprop",
        {
            "decay": Key(0.9, "alpha"),
            **_EPS,
            "initial_scale": Key(0.0, "initial_scale"),
            "eps_in_sqrt": Key(True),
            "centered": Key(False, "centered"),
            **_MOMENTUM,
            "bias_correction": Key(False, "bias_correction"),
        },
        fixed={"lr_in_momentum": True},
        adjust=(drop_idle_momentum, _epsilon_place),
        propose=lambda spec: {"eps_in_sqrt": spec.rule.to_data()["eps_mode"] == "inside"},
    ),
    "lion": _decaying(
        _entry("lion", {**_BETAS, "b2": Key(0.99, "betas[1]"), "mu_dtype": _DTYPE}), 1e-3
    ),
    "lamb": _decaying(_entry("lamb", _MOMENTS | {"eps": Key(1e-6, "eps")}), 0.0, "in_trust_ratio"),
}


class Optax(Dialect):
    name = "optax"
    title = "optax"
    entries = ENTRIES
    schedules: ClassVar = optax_schedules.SCHEDULES

    def flatten(self, config: Data) -> Data:
        if isinstance(config.get("name"), str):
            config["name"] = config["name"].removeprefix("optax.").removeprefix("contrib.")
        return config

    def read_chain(self, chain: Data) -> Data:
        if isinstance(block := chain.get("lookahead"), Mapping):
            aliases = {"sync_period": "period", "slow_step_size": "step_size"}
            chain["lookahead"] = rename(block, aliases, "lookahead")
        if isinstance(block := chain.get("moving_average"), Mapping) and "debias" in block:
            chain["moving_average"] = {"init": "zero", **block}  # The keyword of `optax.ema`.
        if isinstance(block := chain.get("weight_decay"), Mapping) and "mode" in block:
            chain["weight_decay"] = self.read_decay(block, None, "weight_decay")
        return chain

    def spell(self, schedule: Schedule) -> Iterator[Data]:
        return optax_schedules.spell(schedule)

    def assemble(self, spec: Spec, name: str, keywords: Data) -> Data:
        entry, decay, ahead = self.entries[name], spec.weight_decay, spec.lookahead
        # A block stands for `add_decayed_weights`. A rule that reads the parameters would see
        # them before the decay, so there it can only go first, as an L2 term.
        separable = decay and (decay.mode == "l2" or entry.rule not in ("lamb", "adafactor"))
        if (
            decay
            and decay.value
            and separable
            and (decay.mode != entry.decay or not isinstance(decay.value, float))
        ):
            restarts = ahead and ahead.reset_state  # That would restart the decay's schedule too.
            value = nominal(decay.value) if restarts else self.write_value(decay.value)
            keywords["weight_decay"] = {"value": value, "mode": decay.mode}
        if spec.maximize:
            keywords["maximize"] = True
        if spec.clip_norm:
            keywords["clip_norm"] = nominal(spec.clip_norm.value)
        if spec.clip_value:
            keywords["clip_value"] = nominal(spec.clip_value)
        if ahead:
            keywords["lookahead"] = {"sync_period": ahead.period, "slow_step_size": ahead.step_size}
            keywords["lookahead"]["reset_state"] = ahead.reset_state
        elif spec.accumulate > 1:  # MultiSteps cannot carry lookahead's pair of parameters.
            keywords["accumulate"] = spec.accumulate
        return {"name": name, **keywords}
