"""TensorFlow Addons: its optimizers, its wrappers, and the Keras 2 optimizers inside them."""

import math
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from optiframe.base.fields import (
    Count,
    Fraction,
    NonNegative,
    Period,
    choose,
    invalid,
    read,
    refuse_unknown,
    rename,
    spelt_by,
    squash,
)
from optiframe.dialects import curves
from optiframe.dialects.curves import curve
from optiframe.dialects.libraries import keras2, tfa_multi
from optiframe.dialects.libraries.keras import ADAM, BETAS, CLASSIC, CLIPS, EPSILON, write_clips
from optiframe.dialects.libraries.keras_configs import unpack
from optiframe.dialects.table import (
    HINT,
    REQUIRED,
    Data,
    Entry,
    Key,
    Only,
    drop_idle_penalties,
    sparing,
)
from optiframe.errors import OptiframeWarning, SpecError
from optiframe.schedules import Value, nominal
from optiframe.schedules.curves import Linear
from optiframe.spec import Spec, chain_keys

EXTENDED = "OptimizerWithDecoupledWeightDecay"
STUCK_COUNTER = (
    "with one wrapper inside another, Addons leaves the inner optimizer's step counter at 0, so "
    "its bias correction and schedule never advance"
)
_NOTHING = "$^"
_EXCLUDE = "exclude_from_weight_decay"
_WRAPPERS = {"Lookahead": "lookahead", "MovingAverage": "moving_average", "SWA": "moving_average"}


def _selectors(patterns: Any, key: str) -> list[str]:
    """A spec's selectors for Addons' patterns. Only Addons' variable names end in ":0"."""
    patterns = read(patterns or [], tuple[str, ...], key)
    return ["re:" + re.sub(r"(\(:0\)\?|:0)\$?$", "$", p) for p in patterns if p != _NOTHING]


def _exclude(given: Data, native: Data) -> None:
    if native["weight_decay"] and given[_EXCLUDE]:
        native["weight_decay"] |= sparing(_selectors(given[_EXCLUDE], _EXCLUDE))


def _propose_exclude(spec: Spec) -> Data:
    selectors = spec.weight_decay.exclude if spec.weight_decay else ()
    patterns = [re.sub(r"\$$", "(:0)?$", s[3:]) for s in selectors if s.startswith("re:")]
    # A wrapper never calls the method that applies the patterns.
    return {_EXCLUDE: patterns} if patterns and not (spec.lookahead or spec.moving_average) else {}


def _propose_lamb(spec: Spec) -> Data:
    keywords = _propose_exclude(spec)
    return keywords and keywords | {"exclude_from_layer_adaptation": [_NOTHING]}


def _unadapted(given: Data, native: Data) -> None:
    """Give the variables without a trust ratio a group of AdamW, which is LAMB without one."""
    key = "exclude_from_layer_adaptation"
    if match := _selectors(given[key] or given[_EXCLUDE], key):
        decay = native["weight_decay"] or {"value": 0.0}
        rule = {"name": "adam", "betas": native["betas"], "eps": native["eps"] or 1e-7}
        group = {"match": match, "rule": rule, "weight_decay": decay | {"mode": "decoupled"}}
        native["groups"] = [group | {"optional": True}]


def _built_in_schedule(given: Data, native: Data) -> None:
    """The warm-up and decay inside RectifiedAdam and AdaBelief, which count from 1."""
    total = read(given["total_steps"], Count, "total_steps")
    if not total:
        return
    warmup = round(total * read(given["warmup_proportion"], Fraction, "warmup_proportion"), 9)
    floor, whole = read(given["min_lr"], NonNegative, "min_lr"), math.floor(warmup)
    span = max(total - warmup, 1)

    def shape(lr: float) -> Any:
        if warmup == whole:
            steps = whole + round(span)
            return curve("linear", peak=lr, end=floor, steps=steps, warmup_steps=whole, offset=1)
        # The corner lies between two updates.
        up = curve("linear", peak=lr / warmup, end=lr * whole / warmup, steps=max(whole - 1, 1))
        first = lr + (floor - lr) * (whole + 1 - warmup) / span
        down = curve("linear", peak=first, end=floor, steps=max(total - whole - 1, 1))
        return curves.joined([up, down], [whole])

    if floor and (isinstance(native["lr"], Mapping) or callable(native["lr"]) or given["decay"]):
        raise invalid("min_lr", floor, "0 when the rate has a schedule or decay of its own")
    native["lr"] = curves.shaped(native["lr"], shape, "learning_rate")


def _propose_built_in(spec: Spec) -> Data:
    lr = spec.lr
    if not (isinstance(lr, Linear) and lr.offset == 1):
        return {}
    shape = {"total_steps": lr.steps, "warmup_proportion": lr.warmup_steps / lr.steps}
    return {"learning_rate": lr.peak, **shape, "min_lr": lr.end}


def _decaying(entry: Entry, default: Any = None, mode: str = "unscaled") -> Entry:
    keys = {"weight_decay": Key(default, "weight_decay"), _EXCLUDE: Key(None)}
    return replace(entry.plus(keys, _exclude), decay=mode, propose=_propose_exclude)


def _belief(given: Data, native: Data) -> None:
    native["eps_root"] = native["eps"] or 1e-7
    native["threshold"] = given["sma_threshold"] if given["rectify"] else None


def _propose_belief(spec: Spec) -> Data:
    threshold = spec.rule.to_data()["threshold"]
    return _propose_built_in(spec) | {"rectify": bool(threshold), "sma_threshold": threshold or 5.0}


def _exact_epsilon(given: Data, native: Data) -> None:
    native["eps"] = given.get("epsilon", 0.0)


def _norm(given: Data, native: Data) -> None:
    """ConditionalGradient's rate is the share of the weights that stays, so 1 minus a spec's."""
    native["lr"] = 1 - read(native["lr"], Fraction, "learning_rate")
    if choose(given["ord"], ("fro", "nuclear"), "ord") == "nuclear":
        native |= {"norm": "nuclear", "eps": 1e-7}


def _propose_norm(spec: Spec) -> Data:
    """ConditionalGradient takes no schedule, so it gets the nominal rate."""
    is_nuclear = spec.rule.to_data()["norm"] == "nuclear"
    return {"learning_rate": 1 - nominal(spec.lr), "ord": "nuclear" if is_nuclear else "fro"}


_BUILT_IN = {"total_steps": Key(0), "warmup_proportion": Key(0.1), "min_lr": Key(0.0)}
_PENALTIES = {f"l{n}_regularization_strength": Key(0.0, f"l{n}") for n in (1, 2)}
_DECAY = {"weight_decay": Key(0.0, "weight_decay")}
_UNDECAYED = {"decay": Only(0.0, "Addons ignores it for this optimizer")}
_LAMB = Entry(
    "lamb",
    1e-3,
    BETAS | {"epsilon": Key(1e-6, "eps"), "exclude_from_layer_adaptation": Key(None)},
)
_OWN = {
    "AdamW": _decaying(replace(CLASSIC["Adam"], rule="adamw"), REQUIRED),
    "SGDW": _decaying(replace(CLASSIC["SGD"], rule="sgdw", lr=1e-3), REQUIRED),
    "RectifiedAdam": Entry(
        "radam",
        1e-3,
        ADAM | _DECAY | _BUILT_IN | {"sma_threshold": Key(5.0, "threshold")},
        {"eps_mode": "outside"},
        "decoupled",
        (_built_in_schedule,),
        _propose_built_in,
    ),
    "LAMB": replace(
        _decaying(_LAMB, 0.0, "in_trust_ratio").plus({}, _unadapted), propose=_propose_lamb
    ),
    "LazyAdam": Entry(
        "lazyadam",
        1e-3,
        {**BETAS, **EPSILON, "amsgrad": Only(False, "Addons applies it to dense gradients only")},
    ),
    "AdaBelief": Entry(
        "adabelief",
        1e-3,
        ADAM
        | _DECAY
        | _BUILT_IN
        | {"epsilon": Key(1e-14, "eps"), "rectify": Key(True), "sma_threshold": Key(5.0)},
        {},
        "decoupled",
        (_belief, _built_in_schedule),
        _propose_belief,
    ),
    "Yogi": Entry(
        "yogi",
        1e-2,
        {
            "beta1": Key(0.9, "betas[0]"),
            "beta2": Key(0.999, "betas[1]"),
            "epsilon": Key(1e-3, "eps"),
        }
        | _PENALTIES
        | {"initial_accumulator_value": Key(1e-6, "initial_accumulator_value")}
        | {"activation": Key("sign", "activation")},
        {"eps_mode": "raw"},
        adjust=(drop_idle_penalties,),
    ),
    "NovoGrad": Entry(
        "novograd",
        1e-3,
        ADAM | _DECAY | {"grad_averaging": Key(False, "grad_averaging")},
        {"lr_in_momentum": True},
        "in_momentum",
    ),
    "COCOB": Entry(
        "cocob",
        1.0,
        {"alpha": Key(100, "alpha"), "use_locking": HINT, **_UNDECAYED},
        has_rate_key=False,
    ),
    "ProximalAdagrad": Entry(
        "adagrad",
        1e-3,
        {"initial_accumulator_value": Key(0.1, "initial_accumulator_value")} | _PENALTIES,
        adjust=(drop_idle_penalties,),
    ),
    "ConditionalGradient": Entry(
        "conditional_gradient",
        REQUIRED,
        {"lambda_": Key(0.01, "radius"), "ord": Key("fro"), **EPSILON, **_UNDECAYED},
        adjust=(_norm,),
        propose=_propose_norm,
    ),
}
ENTRIES = {name: keras2.with_base(entry) for name, entry in _OWN.items()}
# These hooks must run after the one of `with_base`, which reads an epsilon of 0 as the default.
ENTRIES["Yogi"] = ENTRIES["Yogi"].plus({}, _exact_epsilon)
ENTRIES["ProximalAdagrad"] = ENTRIES["ProximalAdagrad"].plus({}, _exact_epsilon)


def read_wrappers(chain: Data) -> Data:
    """`lookahead` and `moving_average` may have the keywords of Addons' classes."""
    chain = dict(chain)
    if isinstance(block := chain.get("lookahead"), Mapping):
        aliases = {"sync_period": "period", "slow_step_size": "step_size"}
        chain["lookahead"] = rename(block, aliases, "lookahead")
    if isinstance(block := chain.get("moving_average"), Mapping):
        block = rename(block, {"average_decay": "decay"}, "moving_average")
        updates = read(block.pop("num_updates", None), Count | None, "moving_average.num_updates")
        if updates is not None:  # Addons never advances it, so it is a fixed cap on the decay.
            decay = read(block.get("decay", 0.99), Fraction, "moving_average.average_decay")
            block["decay"] = min(decay, (1 + updates) / (10 + updates))
        chain["moving_average"] = block
    return chain


def write_wrappers(spec: Spec) -> dict[str, Data]:
    """The keywords of Lookahead and MovingAverage, innermost first."""
    blocks: dict[str, Data] = {}
    if ahead := spec.lookahead:
        blocks["lookahead"] = {"sync_period": ahead.period, "slow_step_size": ahead.step_size}
    if (average := spec.moving_average) and (spec.name != "nadam"):  # Addons' fails on Nadam.
        blocks["moving_average"] = {
            "average_decay": nominal(average.decay),
            "start_step": max(average.start_step, int(average.init == "first")),
            "dynamic_decay": average.dynamic_decay,
        }
    return blocks


def needs_counter(spec: Spec) -> bool:
    """Whether Addons' stuck counter would change this spec's updates."""
    stateless = spec.name in ("sgd", "sgdw", "rmsprop", "adagrad", "adadelta", "ftrl")
    scheduled = any(path in ("lr", "weight_decay") for path, _ in spec.schedules())
    return bool(spec.lookahead and spec.moving_average and (scheduled or not stateless))


def _warn(defect: str) -> None:
    warnings.warn(f"{defect}. The spec does as it is written.", OptiframeWarning, stacklevel=3)


class Addons(keras2.Keras2):
    name = "tfa"
    title = "Addons"
    entries: ClassVar = {name: _decaying(entry) for name, entry in keras2.ENTRIES.items()} | ENTRIES

    def read(self, config: Mapping[str, Any]) -> Data:
        data = unpack(config)
        if squash(str(data.pop("name", None))) != squash(tfa_multi.NAME):
            return super().read(config)
        refuse_unknown(data, [tfa_multi.PARTS], "", f"Addons' {tfa_multi.NAME}")
        return tfa_multi.read_parts(data.get(tfa_multi.PARTS))

    def keyword_for(self, path: str, config: Mapping[str, Any]) -> str:
        return path if tfa_multi.PARTS in unpack(config) else super().keyword_for(path, config)

    def flatten(self, config: Data) -> Data:
        data = super().flatten(config)
        name = squash(str(data.get("name")))
        if wrapper := spelt_by(name, _WRAPPERS):
            return self._unwrap(wrapper, data)
        if name == squash(EXTENDED):
            data["name"] = unpack({"name": config.get("config", {}).get("name")}).get("name")
            if squash(str(data["name"])) == "lamb":
                raise SpecError("weight_decay: over LAMB, Addons' extension decays twice.")
            exclude = _selectors(data.pop(_EXCLUDE, None), _EXCLUDE)
            value = data.get("weight_decay")
            data["weight_decay"] = {"value": value, "mode": "unscaled", **sparing(exclude)}
        elif name in ("radam", "ranger"):
            data = ({"lookahead": True} if name == "ranger" else {}) | data
            data["name"] = "RectifiedAdam"
        return keras2.nadam_decay(rename(data, {"weight_decay_rate": "weight_decay"}, ""))

    def _unwrap(self, wrapper: str, data: Data) -> Data:
        del data["name"]
        inner, stage = data.pop("optimizer", None), _WRAPPERS[wrapper]
        if not isinstance(inner, (str, Mapping)):
            raise invalid("optimizer", inner, f"the optimizer inside {wrapper}")
        inner = self.flatten({"name": inner} if isinstance(inner, str) else dict(inner))
        if inner.get("name") == tfa_multi.NAME:
            raise SpecError(f"{wrapper}: put one around each optimizer of the {tfa_multi.NAME}.")
        if inner.get(stage) or inner.get("moving_average"):
            raise SpecError(
                f"{wrapper}: a spec has one lookahead and, outside it, one moving average."
            )
        if "lookahead" in inner and squash(str(inner["name"])) not in ("sgd", "sgdw", "rmsprop"):
            _warn(STUCK_COUNTER)
        ignored = [key for key in (*CLIPS, _EXCLUDE) if inner.get(key)]
        if ignored := [key for key in ignored if key in CLIPS or inner["name"] != "LAMB"]:
            _warn(f"inside {wrapper}, Addons ignores {' and '.join(ignored)}")
        outer = {key: data.pop(key) for key in (*CLIPS, *chain_keys()) if key in data}
        if wrapper == "SWA":
            period = read(data.pop("average_period", 10), Period, "average_period")
            data = {"equal_weight": True, **rename(data, {"start_averaging": "start_step"}, "")}
            data |= {"every": period, "from_start": True} if period > 1 else {}
        return inner | outer | {stage: data}

    def read_chain(self, chain: Data) -> Data:
        return read_wrappers(chain)

    def write_decay(self, value: Value) -> Any:
        return self.write_value(value)

    def assemble(self, spec: Spec, name: str, keywords: Data) -> Data:
        if name == "LAMB" and isinstance(keywords.get("weight_decay"), Mapping):
            del keywords["weight_decay"]  # LAMB takes no schedule for it.
        if name in ("Adam", "SGD") and keywords.get("weight_decay"):
            name += "W"
        config = super().assemble(spec, name, keywords)
        clips = {key: keywords.pop(key) for key in write_clips(spec)}
        if name in ENTRIES:
            config = _addon(name, keywords)
        elif keywords.get("weight_decay"):
            config = {"class_name": EXTENDED, "config": {"name": name, **keywords}}
        for stage, block in write_wrappers(spec).items():
            wrapper = "Lookahead" if stage == "lookahead" else "MovingAverage"
            if (
                stage == "moving_average"
                and (average := spec.moving_average)
                and average.equal_weight
            ):
                wrapper = "SWA"
                block = {"start_averaging": average.start_step, "average_period": average.every}
            config = _addon(wrapper, {"optimizer": config, **block})
        config["config"] |= clips  # Only the outermost optimizer clips.
        return config

    def caveats(self, spec: Spec) -> Iterator[str]:
        if needs_counter(spec):
            yield STUCK_COUNTER


def _addon(name: str, keywords: Data) -> Data:
    names = {"class_name": name, "registered_name": f"Addons>{name}"}
    return {"module": "tensorflow_addons.optimizers", **names, "config": keywords}
