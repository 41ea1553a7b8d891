"""Tensorforce's optimizers: its own two, and those of Keras 2 and Addons that it wraps.

0.5.5's rate defaults to 3e-4 and its `gradient_norm_clipping` to 1.0; 0.6 has 1e-3 and, from 0.6.1
on, no clipping. A parameter with `num_steps`, which only 0.6 has, decays over one count more.
Random parameters draw from a seeded stream of their own, and `absolute` takes the absolute value of
the process where Tensorforce reflects it at 0.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from optiframe.base.fields import NonNegative, Positive, PositiveCount, choose, join, read, rename
from optiframe.dialects import curves
from optiframe.dialects.curves import curve
from optiframe.dialects.libraries import keras2, keras_schedules, tfa
from optiframe.dialects.libraries import tensorforce_meta as meta
from optiframe.dialects.table import (
    HINT,
    REQUIRED,
    Data,
    Dialect,
    Entry,
    Key,
    Only,
    is_own_schedule,
    name_in,
    set_once,
)
from optiframe.errors import SpecError
from optiframe.schedules import Schedule, nominal, read_value
from optiframe.schedules.composite import Transformed
from optiframe.spec import Spec

_UNCLIPPED = 1e30
"""Tensorforce 0.5.5 always clips; no float32 gradient with a finite norm reaches this limit."""
_CLIP, _DECAY = "gradient_norm_clipping", "decoupled_weight_decay"
_EPSILON = 1e-6
_DECAYS = {
    "cosine": "CosineDecay",
    "cosine_restarts": "CosineDecayRestarts",
    "exponential": "ExponentialDecay",
    "inverse_time": "InverseTimeDecay",
    "linear_cosine": "LinearCosineDecay",
    "linear_cosine_noisy": "NoisyLinearCosineDecay",
    "polynomial": "PolynomialDecay",
    "linear": "PolynomialDecay",
}
_KERAS_WORDS = {
    "initial_learning_rate": "initial_value",
    "end_learning_rate": "final_value",
    "first_decay_steps": "decay_steps",
}
"""The keywords of Keras's schedules that Tensorforce calls by another name."""
_KERAS = keras_schedules.SCHEDULES | keras_schedules.RETIRED
_OWN_KEYS = {_CLIP, "summary_labels", *meta.WRAPPER_KEYS}
_OWN_RULES = ("natural_gradient", "evolutionary")
_OWN_STAGES = {_DECAY, "lookahead", "moving_average"}


def _unit(data: Data, path: str) -> str:
    return choose(data.pop("unit", None), ("timesteps", "episodes", "updates"), join(path, "unit"))


def _decaying(data: Data, path: str) -> Data:
    unit, decay = _unit(data, path), choose(data.pop("decay", None), _DECAYS, join(path, "decay"))
    after = {
        "complement": read(data.pop("increasing", False), bool, join(path, "increasing")),
        "inverse": read(data.pop("inverse", False), bool, join(path, "inverse")),
        "scale": read(data.pop("scale", 1.0), float, join(path, "scale")),
    }
    if _DECAYS[decay] == "PolynomialDecay" and "final_value" not in data:
        raise SpecError(f"{join(path, 'final_value')}: missing; a {decay} decay needs it.")
    shift = {}
    if "num_steps" in data:  # Only 0.6 has this key, and decays for one count more.
        data["num_steps"] = read(data["num_steps"], PositiveCount, join(path, "num_steps")) + 1
        shift = {"eps": _EPSILON} if after["inverse"] else {}
    keywords = rename(data, _KERAS_WORDS | {"num_steps": "decay_steps"}, path)
    shape = curves.call(_KERAS[_DECAYS[decay]], keywords, path, f"the {decay} decay", _KERAS_WORDS)
    if after != {"complement": False, "inverse": False, "scale": 1.0}:
        shape = curve("transformed", of=[shape], **after, **shift)
    return {**shape, "unit": unit}


def _constant(value: float) -> float:
    return value


def _uniform(minval: float = 0.0, maxval: float = 1.0) -> Data:
    return curve("random", low=minval, high=maxval)


def _normal(mean: float = 0.0, stddev: float = 1.0) -> Data:
    return curve("random", distribution="normal", mean=mean, std=stddev)


def _process(
    theta: float = 0.15, sigma: float = 0.3, mu: float = 0.0, absolute: bool = False
) -> Data:
    return curve("ornstein_uhlenbeck", theta=theta, sigma=sigma, mean=mu, absolute=absolute)


def read_parameter(value: Any, path: str) -> Any:
    """The spec's data for a number, or for one of Tensorforce's parameter modules."""
    if not isinstance(value, Mapping) or is_own_schedule(value):
        return value
    data = {key: item for key, item in value.items() if key != "summary_labels"}
    kinds = ("constant", "piecewise_constant", "decaying", *_DECAYS, "random", "ornstein_uhlenbeck")
    kind = choose(data.pop("type", "constant"), kinds, join(path, "type"))
    owner = f"Tensorforce's {kind}"
    match kind:
        case "constant":
            return curves.call(_constant, data, path, owner)
        case "piecewise_constant":
            unit = _unit(data, path)
            return curves.call(keras_schedules.piecewise, data, path, owner) | {"unit": unit}
        case "random":
            rows: Data = {"normal": _normal, "uniform": _uniform}
            name = choose(data.pop("distribution", None), rows, join(path, "distribution"))
            return curves.call(rows[name], data, path, owner)
        case "ornstein_uhlenbeck":
            return curves.call(_process, data, path, owner)
    return _decaying(data if kind == "decaying" else {"decay": kind, **data}, path)


def _stages(given: Data, native: Data) -> None:
    native["on_nonfinite"] = "raise"
    limit = read_parameter(given[_CLIP], _CLIP)
    if limit is not None:
        read_value(limit, Positive, _CLIP, levels=NonNegative)  # 0 would stop all learning.
    if limit is not None and not (isinstance(limit, float) and limit >= _UNCLIPPED):
        set_once(native, "clip_norm", limit, _CLIP)
    if given[_DECAY]:
        set_once(native, "weight_decay", {"value": given[_DECAY], "mode": "unscaled"}, _DECAY)


def _entry(entry: Entry) -> Entry:
    keys: dict[str, Key | Only] = {_CLIP: Key(None), _DECAY: Key(None), "summary_labels": HINT}
    return replace(entry.plus(keys, _stages), lr=3e-4)


def _square_rate(given: Data, native: Data) -> None:
    """In 0.6, the rate is the root of the limit on the divergence."""
    rate = read_value(native["lr"], NonNegative, "learning_rate")
    if isinstance(rate, Schedule):
        part = rate.to_data() | {"unit": "updates"}
        native["lr"] = curve("product", of=[part, part], unit=rate.unit)
    else:
        native["lr"] = rate * rate


def _natural_gradient(damping: float, eps_mode: str, **keys: Key | Only) -> Entry:
    keys |= {"cg_max_iterations": Key(10, "cg_iterations"), "cg_damping": Key(damping, "damping")}
    fixed = {"cg_tolerance": _EPSILON, "eps": _EPSILON, "eps_mode": eps_mode, "damped_limit": False}
    return Entry("natural_gradient", REQUIRED, keys | {"summary_labels": HINT}, fixed)


_LATER_NATURAL_GRADIENT = replace(
    _natural_gradient(0.1, "add", only_positive_updates=Only(True, "A spec takes no other step")),
    adjust=(_square_rate,),
    propose=lambda spec: {"learning_rate": math.sqrt(nominal(spec.lr))},
)
_EVOLUTIONARY = Entry(
    "evolutionary",
    REQUIRED,
    {"num_samples": Key(1, "samples"), "unroll_loop": HINT, "summary_labels": HINT},
)
_RADAM = tfa.ENTRIES["RectifiedAdam"]
_ENTRIES = {name.lower(): entry for name, entry in keras2.ENTRIES.items()} | {
    "adamw": tfa.ENTRIES["AdamW"],
    "sgdw": tfa.ENTRIES["SGDW"],
    "lazyadam": tfa.ENTRIES["LazyAdam"],
    "radam": _RADAM,
    "ranger": replace(_RADAM, rule="ranger"),
}


class Tensorforce(Dialect):
    """Version 0.5.5."""

    name = "tensorforce"
    title = "Tensorforce"
    has_name_key = False
    default_clip: ClassVar[float | None] = 1.0
    unclipped: ClassVar[float | None] = _UNCLIPPED
    is_later: ClassVar = False
    """Whether the version is 0.6."""
    entries: ClassVar = {name: _entry(entry) for name, entry in _ENTRIES.items()} | {
        "natural_gradient": _natural_gradient(1e-3, "max", cg_unroll_loop=HINT),
        "evolutionary": _EVOLUTIONARY,
    }
    refused: ClassVar = {
        "synchronization": "it copies weights to a target network. Give the trained network's "
        "spec a moving_average, with a decay of 1 - update_weight and `every` for sync_frequency, "
        "and read the target from average_view",
        "plus": "it adds the steps of two optimizers, and a parameter has one rule",
        "global_optimizer": "it passes updates between the workers of a distributed run",
        "kfac": "it needs each layer's activations",
    }

    def fits(self, config: Mapping[str, Any]) -> bool:
        plain = {key: x for key, x in config.items() if key not in meta.WRAPPER_KEYS}
        return "name" not in config and name_in(config) in self.entries and super().fits(plain)

    def owns(self, config: Mapping[str, Any]) -> bool:
        return _is_marked(config) and (version_of(config) or Tensorforce.name) == self.name

    def flatten(self, config: Data) -> Data:
        config, steps = meta.unwrapped(config, self.is_later)
        if "type" in config:
            self.find(config["type"], self.entries, "type")
        data = rename(config, {"type": "name", "optimizer": "name"}, "")
        name_key = "type" if "type" in config else "optimizer"
        data["name"] = self.find(data.get("name"), self.entries, name_key)
        if data["name"] == "ranger" and data.pop("lookahead", None) not in (None, False):
            raise SpecError("lookahead: over ranger it would be a second one. Use radam instead.")
        if data.get(_DECAY) is not None and "weight_decay" in self.entries[data["name"]].keys:
            data.setdefault("weight_decay", None)
        looks_ahead = data["name"] == "ranger" or bool(data.get("lookahead"))
        for key, block in meta.solvers(steps, read_parameter, self.title, looks_ahead).items():
            set_once(data, key, block, "optimizer")
        if _CLIP not in self.entries[data["name"]].keys:
            return {
                k: read_parameter(x, k) if k.startswith(("cg_", "num_")) else x
                for k, x in data.items()
            }
        return {_CLIP: None if "clip_norm" in data else self.default_clip, **data}

    def read_chain(self, chain: Data) -> Data:
        return tfa.read_wrappers(chain)

    def read_value(self, value: Any, path: str) -> Any:
        return super().read_value(read_parameter(value, path), path)

    def spell(self, schedule: Schedule) -> Iterator[Data]:
        s, after = schedule.to_data(), {}
        if s["schedule"] == "random":
            words = {"low": "minval", "high": "maxval", "mean": "mean", "std": "stddev"}
            bounds = {word: s[key] for key, word in words.items() if s[key] is not None}
            yield {"type": "random", "distribution": s["distribution"], **bounds}
        if s["schedule"] == "ornstein_uhlenbeck":
            shape = {key: s[key] for key in ("theta", "sigma", "absolute")}
            yield {"type": "ornstein_uhlenbeck", "mu": s["mean"], **shape}
        if isinstance(schedule, Transformed) and isinstance(schedule.of[0], Schedule):
            after = {"increasing": s["complement"], "inverse": s["inverse"], "scale": s["scale"]}
            schedule = schedule.of[0]
        for name, keywords in keras_schedules.spell(schedule):
            if name == "PiecewiseConstantDecay":
                yield {"type": "piecewise_constant", "unit": s["unit"], **keywords}
            elif "warmup_target" not in keywords:
                decay = next(decay for decay, cls in _DECAYS.items() if cls == name)
                keywords = rename(keywords, _KERAS_WORDS, "")
                yield {"type": "decaying", "unit": s["unit"], "decay": decay, **keywords, **after}

    def assemble(self, spec: Spec, name: str, keywords: Data) -> Data:
        keywords |= meta.wrapper_keys(spec, self.is_later)
        head = {"optimizer" if keywords.keys() & meta.WRAPPER_KEYS else "type": name}
        if _CLIP not in self.entries[name].keys:
            return head | keywords
        keywords[_CLIP] = (
            self.write_value(spec.clip_norm.value) if spec.clip_norm else self.unclipped
        )
        decay = nominal(curves.decay_as(spec, "unscaled"))
        if decay and name != "lazyadam" and "weight_decay" not in self.entries[name].keys:
            keywords[_DECAY] = decay
        wrappers = tfa.write_wrappers(spec)
        if name == "ranger":
            wrappers.pop("lookahead", None)
        return head | keywords | wrappers

    def caveats(self, spec: Spec) -> Iterator[str]:
        if tfa.needs_counter(spec):
            yield tfa.STUCK_COUNTER
        if spec.subsample or spec.name == "evolutionary":
            yield "Tensorforce's random draws are not the spec's"


class Tensorforce06(Tensorforce):
    """Versions 0.6.1 to 0.6.5. 0.6.0 still clipped at 1 by default."""

    name = "tensorforce0.6"
    title = "Tensorforce 0.6"
    is_later: ClassVar = True
    entries: ClassVar = {
        name: replace(x, lr=1e-3)
        for name, x in (Tensorforce.entries | {"natural_gradient": _LATER_NATURAL_GRADIENT}).items()
    }
    default_clip = unclipped = None

    def flatten(self, config: Data) -> Data:
        for key, value in meta.unwrapped(config, True)[0].items():
            if isinstance(value, Mapping) and "decay_steps" in value and "unit" in value:
                raise SpecError(
                    f"{key}.decay_steps: Tensorforce 0.6 has num_steps. For 0.5, use the dialect "
                    f"{Tensorforce.name}."
                )
        return super().flatten(config)

    def spell(self, schedule: Schedule) -> Iterator[Data]:
        for parameter in super().spell(schedule):
            if "decay_steps" in parameter:
                parameter["num_steps"] = parameter.pop("decay_steps") - 1
            yield parameter


def _is_marked(config: Mapping[str, Any]) -> bool:
    """Whether the config has a word that only Tensorforce's optimizers use, and no foreign one."""
    kind, inner, rate = (config.get(key) for key in ("type", "optimizer", "learning_rate"))
    if kind in (*meta.CONTAINERS, *meta.STEPS, *Tensorforce.refused, *_OWN_RULES):
        return inner is not None or kind in (*_OWN_RULES, "synchronization")
    if isinstance(inner, Mapping):
        outer = config.keys() - {"optimizer"}
        wraps = outer <= {*_OWN_KEYS, *_OWN_STAGES, "learning_rate"}
        return wraps and _is_marked({**inner, **{key: config[key] for key in outer}})
    if inner in _OWN_RULES:
        return Tensorforce().fits(config) or Tensorforce06().fits(config)
    is_parameter = isinstance(rate, Mapping) and (
        {"type", "unit"} <= rate.keys()
        or {"type", "distribution"} <= rate.keys()
        or rate.get("type") == "ornstein_uhlenbeck"
    )
    has_stage = any(config.get(key) for key in _OWN_STAGES) and config.get(_DECAY) is not True
    is_marked = is_parameter or has_stage or not _OWN_KEYS.isdisjoint(config)
    return is_marked and Tensorforce().fits(config)


_WORDS_OF = {
    Tensorforce06.name: {
        *("num_steps", "linesearch_iterations", "doublecheck_update", "state_preprocessing"),
        *("baseline", "critic", "predict_horizon_values", "predict_terminal_values"),
        *("reward_processing", "return_processing", "advantage_processing"),
        *("only_positive_updates", "max_iterations"),
    },
    Tensorforce.name: {
        *("decay_steps", "optimizing_iterations", "summary_labels", "preprocessing"),
        *("baseline_policy", "baseline_network", "critic_network", "optimization_steps"),
        *("estimate_horizon", "estimate_terminal", "ls_max_iterations"),
    },
}


def version_of(config: Mapping[str, Any]) -> str | None:
    """The dialect of an optimizer or an agent, if it has a key that only one version has."""

    def keys(data: Any) -> set[str]:
        if not isinstance(data, Mapping):
            return set()
        shared = {"num_steps"} if data.get("type") == "multi_step" else set()
        return (data.keys() - shared).union(*map(keys, data.values()))

    used = keys(config)
    versions = [name for name, words in _WORDS_OF.items() if used & words]
    return versions[0] if len(versions) == 1 else None
