"""d3rlpy's optimizer factories, which wrap torch.optim. The rate is the algorithm's."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from optiframe.base.fields import (
    Count,
    NonNegative,
    PositiveCount,
    choose,
    invalid,
    join,
    read,
    rename,
)
from optiframe.dialects import curves
from optiframe.dialects.curves import curve
from optiframe.dialects.libraries import torch, torch_schedulers
from optiframe.dialects.table import Data, Dialect, Entry, Key, alike, name_in
from optiframe.dialects.tree import Place
from optiframe.errors import SpecError
from optiframe.schedules import Schedule, nominal, read_value
from optiframe.spec import Spec, chain_keys

_SCHEDULER, _CLIP, _CLASS = "lr_scheduler_factory", "clip_grad_norm", "optim_cls"
_OF_SAVED = ("config", "observation_shape", "action_size")
_OF_TRANSFORMERS = (_CLIP, "warmup_steps", "warmup_tokens", "final_tokens")
"""The keys that a Decision Transformer keeps beside its factory, in one version or another."""
UNDECAYED = ["bias", "norm", "embedding", "other"]


def _warmup(warmup_steps: PositiveCount, *, lr: float) -> Data:
    return curve("constant", peak=lr, warmup_steps=warmup_steps, offset=1)


def _cosine(
    T_max: PositiveCount, eta_min: float = 0.0, last_epoch: int = -1, *, lr: float, path: str
) -> Data:
    torch_schedulers.require_fresh(last_epoch, path)
    return curve("cosine", peak=lr, end=eta_min, steps=T_max, hold=False)


_SCHEDULERS: dict[str, Any] = {
    "none": lambda *, lr: lr,
    "warmup": _warmup,
    "cosine_annealing": _cosine,
}


def _unnest(config: Mapping[str, Any], path: str) -> Data:
    data = rename(config, {"type": "name"}, path)
    params = data.pop("params", {})
    if not isinstance(params, Mapping):
        raise invalid(join(path, "params"), params, "a dict of the factory's fields")
    if twice := [key for key in params if key in data]:
        raise SpecError(f"{join(path, twice[0])}: given twice, inside and beside params.")
    return {**params, **data}


def _read_scheduler(config: Any, lr: float) -> Any:
    if not isinstance(config, Mapping):
        raise invalid(_SCHEDULER, config, "a dict with type and params")
    keywords = _unnest(config, _SCHEDULER)
    name = choose(keywords.pop("name", None), _SCHEDULERS, join(_SCHEDULER, "type"))
    return curves.call(_SCHEDULERS[name], keywords, _SCHEDULER, f"d3rlpy's {name}", lr=lr)


def _stages(given: Data, native: Data) -> None:
    if limit := read(given["clip_grad_norm"], NonNegative | None, "clip_grad_norm"):
        native["clip_norm"] = {"value": limit, "eps": torch.CLIP_EPS}
    if given[_SCHEDULER] not in (None, {"type": "none", "params": {}}):
        lr = read(native["lr"], NonNegative, "learning_rate")
        native["lr"] = _read_scheduler(given[_SCHEDULER], lr)


def _transformer_schedule(given: Data, native: Data) -> None:
    if given["warmup_steps"] is not None:
        steps = read(given["warmup_steps"], PositiveCount, "warmup_steps")
        native["lr"] = curves.shaped(native["lr"], lambda lr: _warmup(steps, lr=lr), "lr")
    if given["warmup_tokens"] is None and given["final_tokens"] is None:
        return
    warmup, final = (read(given[key], Count, key) for key in ("warmup_tokens", "final_tokens"))
    lr, warmup_end = nominal(read_value(native["lr"], NonNegative, "lr")), max(warmup, 1)
    ramp = curve("constant", peak=lr, warmup_steps=warmup, offset=1)
    fall = curve("cosine", peak=lr, steps=max(final - warmup, 1), hold=False, min=0.1 * lr)
    fall["offset"] = warmup_end - warmup
    # d3rlpy sets the rate after each update, so the first update has the factory's rate.
    native["lr"] = curves.joined([native["lr"], ramp, fall], [1, warmup_end]) | {"unit": "tokens"}


def _rate_key(factory: str) -> str:
    return factory.replace("optim_factory", "learning_rate")


def _algorithm(config: Mapping[str, Any]) -> tuple[Place, Mapping[str, Any]]:
    """The place of the algorithm's own settings, which 2.x nests, and those settings."""
    place: Place = ()
    for key in ("config", "params"):
        if isinstance(inner := config.get(key), Mapping):
            place, config = (*place, key), inner
    return place, config


def used_places(config: Mapping[str, Any]) -> list[Place]:
    """The places of an algorithm's factories, and of the keys that belong to them."""
    place, settings = _algorithm(config)
    beside = _OF_TRANSFORMERS if "optim_factory" in settings else ("warmup_steps",)
    endings = ("optim_factory", "learning_rate")
    return [(*place, key) for key in settings if key in beside or str(key).endswith(endings)]


def factories_in(config: Mapping[str, Any]) -> dict[str, Data]:
    """An algorithm's factories by key, each with the rate and whatever else belongs to it."""
    config = _algorithm(config)[1]
    found = {}
    for key, factory in config.items():
        if str(key).endswith("optim_factory"):
            if not isinstance(factory, Mapping):
                raise invalid(key, factory, "a dict with type and params")
            # Other algorithms' warmup_steps delay the actor's training, and are not a schedule.
            beside = {k: k for k in _OF_TRANSFORMERS if key == "optim_factory"}
            beside[_rate_key(key)] = "learning_rate"
            found[key] = {**factory, **{beside[k]: config[k] for k in beside if k in config}}
    return found


def chain_in(config: Mapping[str, Any]) -> Data:
    """The keys that have been added to a saved algorithm."""
    if isinstance(config.get("config"), Mapping):
        return {key: x for key, x in config.items() if key not in _OF_SAVED}
    return {key: x for key, x in config.items() if key in (*chain_keys(), "learning_rate")}


def takes(key: Any) -> bool:
    """Whether some factory, or a spec, has this key."""
    known = (entry.keys for entry in D3rlpy.entries.values())
    return key in (*chain_keys(), "learning_rate") or any(key in keys for keys in known)


def _kernels_only(given: Data, native: Data) -> None:
    if native["weight_decay"]:
        native["weight_decay"].setdefault("exclude", UNDECAYED)


def _entry(name: str, **defaults: Any) -> Entry:
    """The entry of a factory that wraps torch's class `name` and has the fields `defaults`."""
    base = torch.ENTRIES[name]
    keys = alike(**defaults, weight_decay=0.0)
    keys |= dict.fromkeys((_SCHEDULER, *_OF_TRANSFORMERS), Key(None))
    adjust = (_stages, _transformer_schedule)
    return Entry(base.rule, base.lr, keys, decay=base.decay, adjust=adjust)


_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False}
_ADAM_W = _entry("AdamW", **_ADAM)


class D3rlpy(Dialect):
    name = "d3rlpy"
    title = "d3rlpy"
    count = "per_parameter"
    has_name_key = False
    entries: ClassVar = {
        "sgd": _entry("SGD", momentum=0.0, dampening=0.0, nesterov=False),
        "adam": _entry("Adam", **_ADAM),
        "adam_w": _ADAM_W,
        "rmsprop": _entry("RMSprop", alpha=0.95, eps=1e-2, momentum=0.0, centered=True),
        "gpt_adam_w": replace(_ADAM_W, adjust=(*_ADAM_W.adjust, _kernels_only)),
    }

    def fits(self, config: Mapping[str, Any]) -> bool:
        return "name" not in config and name_in(config) in self.entries and super().fits(config)

    def owns(self, config: Mapping[str, Any]) -> bool:
        if _CLASS in config or factories_in(config):
            return True
        params = config.get("params", {})
        if "type" not in config or not isinstance(params, Mapping):
            return False
        flat = {**params, **{key: x for key, x in config.items() if key != "params"}}
        if not self.fits(flat):
            return False
        # DeepSpeed and others nest as d3rlpy does, but with the rate inside and fewer fields.
        fields = self.entries[config["type"]].keys.keys() - {_CLIP, _SCHEDULER, "weight_decay"}
        is_nested = "params" in config and self.rate_key not in params
        is_marked = fields <= params.keys() or _CLIP in params or self.rate_key in config
        return config["type"].endswith("_w") or _SCHEDULER in flat or (is_nested and is_marked)

    def lend(self, config: Data) -> tuple[str, Data] | None:
        """A factory of 1.x is the name of a torch class with its keywords."""
        data = self.flatten(config)
        return ("torch", rename(data, {_CLASS: "name"}, "")) if _CLASS in data else None

    def flatten(self, config: Data) -> Data:
        factories = factories_in(config)
        if not factories:
            return _unnest(config, "")
        if len(factories) > 1:
            raise SpecError(
                f"this algorithm has several optimizers ({', '.join(factories)}). "
                "A spec is one of them, so keep only its factory and its rate."
            )
        ((key, factory),) = factories.items()
        is_saved = "algorithm" in config or "params" in config
        if is_saved or "config" in config:
            return _unnest(factory, key) | chain_in(config)
        used = (key, _rate_key(key))
        return _unnest(factory, key) | {k: x for k, x in config.items() if k not in used}

    def read_chain(self, chain: Data) -> Data:
        return torch.with_clip_eps(chain)

    def read_value(self, value: Any, path: str) -> Any:
        return value

    def assemble(self, spec: Spec, name: str, keywords: Data) -> Data:
        lr = keywords.pop("learning_rate")
        scheduler: Data = {"type": "none", "params": {}}
        if isinstance(spec.lr, Schedule):
            s = spec.lr.to_data()
            cosine = {"T_max": s.get("steps"), "eta_min": s.get("end"), "last_epoch": -1}
            for candidate in (
                {"type": "cosine_annealing", "params": cosine},
                {"type": "warmup", "params": {"warmup_steps": s["warmup_steps"] - s["offset"] + 1}},
            ):
                if curves.reads_as(functools.partial(_read_scheduler, candidate, lr), spec.lr):
                    scheduler = candidate
        clip = spec.clip_norm and nominal(spec.clip_norm.value)
        params = {"clip_grad_norm": clip, _SCHEDULER: scheduler, **keywords}
        return {"type": name, "params": params, "learning_rate": lr}
