"""d3rlpy's optimizer factories, which wrap torch.optim. The rate is the algorithm's."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from optiframe.base.fields import NonNegative, PositiveCount, choose, invalid, join, read, rename
from optiframe.dialects import curves
from optiframe.dialects.curves import curve
from optiframe.dialects.libraries import torch
from optiframe.dialects.table import Data, Dialect, Entry, Key
from optiframe.errors import SpecError
from optiframe.schedules import Schedule, nominal
from optiframe.spec import Spec

_SCHEDULER = "lr_scheduler_factory"
UNDECAYED = ["bias", "norm", "embedding", "other"]


def _warmup(warmup_steps: PositiveCount, *, lr: float) -> Data:
    return curve("constant", peak=lr, warmup_steps=warmup_steps, offset=1)


def _cosine(
    T_max: PositiveCount, eta_min: float = 0.0, last_epoch: int = -1, *, lr: float, path: str
) -> Data:
    if last_epoch != -1:
        raise invalid(
            join(path, "last_epoch"), last_epoch, "-1", " The count is part of the state."
        )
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


def _kernels_only(given: Data, native: Data) -> None:
    if native["weight_decay"]:
        native["weight_decay"].setdefault("exclude", UNDECAYED)


def _entry(name: str, **defaults: Any) -> Entry:
    """A torch class behind a factory that has these fields."""
    base = torch.ENTRIES[name]
    keys = {key: Key(default, key) for key, default in (defaults | {"weight_decay": 0.0}).items()}
    keys |= {"clip_grad_norm": Key(None), _SCHEDULER: Key(None)}
    idle = (torch.drop_idle_dampening,) if name == "SGD" else ()
    return Entry(base.rule, base.lr, keys, decay=base.decay, adjust=(*idle, _stages))


_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False}
_ADAM_W = _entry("AdamW", **_ADAM)


class D3rlpy(Dialect):
    name = "d3rlpy"
    title = "d3rlpy"
    count = "per_parameter"
    entries: ClassVar = {
        "sgd": _entry("SGD", momentum=0.0, dampening=0.0, nesterov=False),
        "adam": _entry("Adam", **_ADAM),
        "adam_w": _ADAM_W,
        "rmsprop": _entry("RMSprop", alpha=0.95, eps=1e-2, momentum=0.0, centered=True),
        "gpt_adam_w": replace(_ADAM_W, adjust=(*_ADAM_W.adjust, _kernels_only)),
    }

    def flatten(self, config: Data) -> Data:
        if isinstance(algorithm := config.get("config"), Mapping):  # A whole params.json.
            beside = {
                k: v
                for k, v in config.items()
                if k not in ("config", "observation_shape", "action_size")
            }
            return self.flatten(dict(algorithm)) | beside
        data = _unnest(config, "")
        factories = [key for key in data if str(key).endswith("optim_factory")]
        if len(factories) > 1:
            raise SpecError(
                f"this algorithm has several optimizers ({', '.join(factories)}). "
                "Pass one of them, with its learning_rate."
            )
        for key in factories:
            if not isinstance(data[key], Mapping):
                raise invalid(key, data[key], "a dict with type and params")
            rate = key.replace("optim_factory", "learning_rate")
            beside = {} if "params" in config else {k: v for k, v in data.items() if k != key}
            beside.pop(rate, None)
            return (
                _unnest(data[key], key)
                | beside
                | ({"learning_rate": data[rate]} if rate in data else {})
            )
        return data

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
