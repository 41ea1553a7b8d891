"""transformers' TrainingArguments, as the torch optimizer and scheduler that the Trainer builds."""

import difflib
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from optiframe.base.fields import (
    Beta,
    Fraction,
    NonNegative,
    Period,
    choose,
    invalid,
    read,
)
from optiframe.dialects.libraries import torch
from optiframe.dialects.table import Data, needs_length, tell
from optiframe.dialects.vocabulary import changes_updates, tell_of_accumulation, tell_of_left_out
from optiframe.errors import SpecError
from optiframe.spec import chain_keys

DEFAULTS: Data = {
    "optim": "adamw_torch",
    "optim_args": None,
    "adafactor": False,
    "learning_rate": 5e-5,
    "weight_decay": 0.0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "max_grad_norm": 1.0,
    "gradient_accumulation_steps": 1,
    "lr_scheduler_type": "linear",
    "lr_scheduler_kwargs": None,
    "warmup_steps": 0,
    "warmup_ratio": None,
    "max_steps": -1,
}
UNDECAYED_NAMES = r"(?i)bias|layernorm|rmsnorm|(^|[._/])norm($|[./])"
"""The Trainer spares these, and every parameter of an `nn.LayerNorm`."""
UNDECAYED = ("norm", f"re:{UNDECAYED_NAMES}")
_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw_torch_npu_fused")
_WITH_ARGS = {
    "sgd": ("SGD", ("momentum", "dampening", "nesterov")),
    "adagrad": ("Adagrad", ("lr_decay", "eps")),
    "rmsprop": ("RMSprop", ("momentum", "alpha", "eps", "centered")),
}
"""Each torch class, with the `optim_args` that reach it."""
_SCHEDULERS = {
    "linear": "get_linear_schedule_with_warmup",
    "cosine": "get_cosine_schedule_with_warmup",
    "cosine_with_restarts": "get_cosine_with_hard_restarts_schedule_with_warmup",
    "polynomial": "get_polynomial_decay_schedule_with_warmup",
    "constant": "get_constant_schedule",
    "constant_with_warmup": "get_constant_schedule_with_warmup",
    "inverse_sqrt": "get_inverse_sqrt_schedule",
    "cosine_with_min_lr": "get_cosine_with_min_lr_schedule_with_warmup",
    "cosine_warmup_with_min_lr": "get_cosine_with_min_lr_schedule_with_warmup_lr_rate",
    "warmup_stable_decay": "get_wsd_schedule",
}
_BESIDES = ("deepspeed", "beta1", "beta2", "epsilon")
_FOREIGN = ("optimizer", "lr_scheduler", "scheduler")


def is_marked(config: Mapping[str, Any]) -> bool:
    """Whether it has the Trainer's own words, and does not name its optimizer in another way."""
    marks = ("lr_scheduler_type", "per_device_train_batch_size")
    count = sum(key in config for key in marks) + 2 * (config.get("optim") in _ADAMW)
    count += any(key in config for key in ("learning_rate", "warmup_ratio", "max_steps"))
    return count > 1 and all(config.get(key) is None for key in (*_FOREIGN, "lr"))


def hint(config: Mapping[str, Any]) -> str:
    """For a config that may be meant for the Trainer, and does not say so."""
    if str(config.get("optimizer")).startswith("adamw_torch"):
        return " If it is for transformers' Trainer, name the keys optim and lr_scheduler_type."
    is_likely = "learning_rate" in config and "optimizer" not in config
    return " If these are TrainingArguments, the dialect is transformers." * is_likely


def as_torch(config: Mapping[str, Any]) -> Data:
    """The same optimizer in the dialect `torch`."""
    given = DEFAULTS | {key: x for key, x in config.items() if key in DEFAULTS}
    chain = {key: x for key, x in config.items() if key in chain_keys() and key not in DEFAULTS}
    _check_others({key: x for key, x in config.items() if key not in (*DEFAULTS, *chain)})
    data = _optimizer(given) | {"lr": read(given["learning_rate"], NonNegative, "learning_rate")}
    data["weight_decay"] = decay = given["weight_decay"]
    if not isinstance(decay, Mapping) and read(decay, NonNegative, "weight_decay"):
        data["weight_decay"] = {"value": decay, "exclude": UNDECAYED, "optional": True}
    limit = read(given["max_grad_norm"], float | None, "max_grad_norm") or 0.0
    data["clip_norm"] = limit if limit > 0 else None
    calls = "gradient_accumulation_steps"
    data["accumulate"] = read(given[calls], Period, calls)
    tell_of_accumulation(calls, data["accumulate"])
    for ours, theirs in (
        ("lr", "learning_rate"),
        ("clip_norm", "max_grad_norm"),
        ("accumulate", calls),
    ):
        if ours in chain and theirs in config:
            raise SpecError(f"{ours}: given twice, also as {theirs}.")
    return data | {"lr_scheduler": _scheduler(given)} | chain


def _check_others(others: Mapping[str, Any]) -> None:
    """Versions and subclasses add arguments, so an unknown one need not be a mistake."""
    for key, value in others.items():
        near = difflib.get_close_matches(str(key), DEFAULTS, n=1, cutoff=0.86)
        if value is not None and (near or key in _FOREIGN):
            meant = near[0] if near else "optim" if key == "optimizer" else "lr_scheduler_type"
            expected = "no such key in TrainingArguments"
            raise invalid(str(key), value, expected, f" Did you mean {meant!r}?")
    torch_keys = {key for entry in torch.ENTRIES.values() for key in entry.keys}
    left_out = [
        str(key)
        for key, value in others.items()
        if changes_updates(str(key), value) or (value and key in (*_BESIDES, *torch_keys))
    ]
    tell_of_left_out(left_out)


def _optimizer(given: Data) -> Data:
    name = "adafactor" if given["adafactor"] else getattr(given["optim"], "value", given["optim"])
    hint = " The others have arithmetic that a spec lacks."
    if name not in (known := (*_ADAMW, *_WITH_ARGS)):
        raise invalid("optim", name, f"one of {', '.join(known)}", hint)
    text = read(given["optim_args"] or "", str, "optim_args").replace(" ", "")
    pairs = dict(item.partition("=")[::2] for item in text.split(",") if item)
    cls, passed = _WITH_ARGS.get(name, ("AdamW", ()))
    if ignored := [key for key in pairs if key not in passed]:
        tell(f"optim_args: for {name} the Trainer ignores {', '.join(ignored)}, as does the spec.")
    data: Data = {"name": cls} | {key: x for key, x in pairs.items() if key in passed}
    for flag in data.keys() & {"nesterov", "centered"}:
        data[flag] = data[flag].lower() in ("true", "1", "yes")
    if cls == "AdamW":
        data["betas"] = [read(given[key], Beta, key) for key in ("adam_beta1", "adam_beta2")]
        data["eps"] = read(given["adam_epsilon"], NonNegative, "adam_epsilon")
    return data


def _scheduler(given: Data) -> Data | None:
    kind = given["lr_scheduler_type"]
    if kind in ("reduce_lr_on_plateau", "greedy"):
        tell(f"left out of the spec: the scheduler {kind}, which follows a metric.")
        return None
    kind = choose(kind, _SCHEDULERS, "lr_scheduler_type")
    keywords = _keywords(given["lr_scheduler_kwargs"])
    warmup = read(given["warmup_steps"] or 0, NonNegative, "warmup_steps")
    ratio = read(given["warmup_ratio"] or 0, Fraction, "warmup_ratio")
    if kind.startswith("constant") and (keywords or (kind == "constant" and (warmup or ratio))):
        ignored = "lr_scheduler_kwargs" if keywords else "the warm-up"
        tell(f"lr_scheduler_type: under {kind} the Trainer ignores {ignored}, as does the spec.")
        keywords = {}
    if kind == "constant":
        return None

    def length() -> int:
        if (steps := read(given["max_steps"] or -1, int, "max_steps")) <= 0:
            raise needs_length("max_steps")
        return int(steps)

    share = warmup or ratio
    warmup = int(warmup) if warmup >= 1 else share and math.ceil(length() * share)
    if kind not in ("constant_with_warmup", "inverse_sqrt") and "num_stable_steps" not in keywords:
        if warmup >= length() and kind in ("linear", "cosine", "polynomial"):
            kind, keywords = "constant_with_warmup", {}  # The run ends inside its warm-up.
        else:
            keywords["num_training_steps"] = length()
    return {"name": _SCHEDULERS[kind], "num_warmup_steps": warmup, **keywords}


def _keywords(value: Any) -> Data:
    try:
        keywords = json.loads(value) if isinstance(value, str) else value or {}
    except json.JSONDecodeError:
        keywords = None
    if not isinstance(keywords, Mapping):
        raise invalid("lr_scheduler_kwargs", value, "a dict, or one in JSON")
    return dict(keywords)


def undecayed(model: Any) -> list[Any]:
    """The parameters of a torch model that the Trainer spares."""
    return [
        parameter
        for name, parameter in model.named_parameters()
        if re.search(UNDECAYED_NAMES, name)
        or any(
            (cls.__module__, cls.__name__) == ("torch.nn.modules.normalization", "LayerNorm")
            for cls in type(model.get_submodule(name.rpartition(".")[0])).__mro__
        )
    ]
