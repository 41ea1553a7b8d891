"""Formats that are not read: recognizing the common ones, and the spec that comes nearest.

The nearest spec only goes into the error, as a start for a person who writes one.
"""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any

from optiframe.base.fields import squash
from optiframe.dialects.configs.formats import READ
from optiframe.dialects.table import NAME_KEYS, Data
from optiframe.dialects.tree import sections
from optiframe.dialects.vocabulary import is_about_other_things, number
from optiframe.errors import SpecError
from optiframe.rules import RULES
from optiframe.spec import Spec

Block = Mapping[str, Any]
_OF_DEEPSPEED = (
    *("zero_optimization", "train_micro_batch_size_per_gpu"),
    *("wall_clock_breakdown", "zero_allow_untested_optimizer"),
)
_OF_TIMM = ("sched", "opt_eps", "opt_betas", "model_ema_decay", "lr_base", "clip_mode")
_OF_MAXTEXT = (
    *("adam_b1", "adam_eps_root", "gradient_clipping_threshold", "warmup_steps_fraction"),
    *("cosine_learning_rate_final_fraction", "learning_rate_schedule_steps"),
    *("base_output_directory", "base_emb_dim"),
)
_ON_POLICY = ("n_steps", "n_epochs", "gae_lambda", "clip_range", "vf_coef")


def title_of(root: Block) -> str | None:
    """The program whose keys the file has, if it is one of the common ones that are not read."""
    is_alike = root.keys() & {"gradient_clipping", "steps_per_print"} or _is_nested(root)
    if ("train_batch_size" in root and is_alike) or not root.keys().isdisjoint(_OF_DEEPSPEED):
        return "DeepSpeed"
    if isinstance(root.get("opt"), str) and not root.keys().isdisjoint(_OF_TIMM):
        return "timm"
    if {"opt_type", "steps"} <= root.keys() or not root.keys().isdisjoint(_OF_MAXTEXT):
        return "MaxText"
    return "RL Zoo" if _zoo_entry(root) or _is_zoo_entry(root) else None


def refusal(root: Block, cause: str, select: str | None = None) -> SpecError:
    """The error for a file that no answer would make readable. `cause` begins its sentence."""
    title = title_of(root)
    guess = _NEAREST.get(title or ("DeepSpeed" if _is_nested(root) else ""), _any)
    entry = _zoo_entry(root, select) if title == "RL Zoo" else None
    nearest = _valid(guess(root[entry] if entry else root))
    whose = f": it is that of {title}" if title else ""
    part = f" to {entry}" if entry else ""
    return SpecError(
        f"{cause}this format is not read{whose}. Write a spec instead. This one is only the "
        f"nearest{part}, so check it against the program: {json.dumps(nearest)} {READ}"
    )


def _is_nested(root: Block) -> bool:
    """Whether the optimizer's keywords are nested as DeepSpeed nests them."""
    return {"type", "params"} <= _block(root, "optimizer").keys()


def _valid(wanted: Data) -> Data:
    """The keys of `wanted` that make a valid spec. A tuple holds a key's choices, best first."""
    spec: Data = {"name": wanted.pop("name")}
    for key, value in wanted.items():
        for choice in filter(None, value if isinstance(value, tuple) else (value,)):
            with contextlib.suppress(SpecError):
                Spec(spec | {key: choice})
                spec[key] = choice
                break
    return spec


def _block(node: Block, key: str) -> Block:
    return node[key] if isinstance(node.get(key), Mapping) else {}


def _first(node: Block, *keys: str) -> Any:
    """The number under the first of these keys that has one. A whole number is given as an int."""
    found = next((x for key in keys if (x := number(node.get(key))) is not None), None)
    return int(found) if found is not None and found.is_integer() else found


def _rule(name: Any, default: str) -> str:
    """The longest name of a rule that is in `name`, as `adamw` is in `paged_adamw_8bit`."""
    inside = [rule for rule in RULES if isinstance(name, str) and squash(rule) in squash(name)]
    return max(inside, key=len, default=default)


def _betas(value: Any) -> list[float | None] | None:
    return [number(x) for x in value] if isinstance(value, list) else None


def _decay(value: Any, **more: Any) -> tuple[Any, ...]:
    """The choices for a decay. The second names the mode, which a rule without a decay needs."""
    if not value:
        return ()
    return ({"value": value, **more} if more else value, {"value": value, "mode": "l2", **more})


def _rate(kind: str | None, peak: Any, **shape: Any) -> tuple[Any, ...]:
    """The choices for a rate: the schedule, its warm-up alone, and the plain number."""
    shape = {key: x for key, x in shape.items() if x}
    warmup: Data = {key: shape[key] for key in ("warmup_steps", "unit") if key in shape}
    choices = [{"schedule": kind, "peak": peak, **shape}] if kind else []
    if "warmup_steps" in warmup:
        choices.append({"schedule": "constant", "peak": peak, **warmup})
    return (*choices, peak)


def _accumulation(node: Block, *keys: str) -> int | None:
    calls = _first(node, "gradient_accumulation_steps", *keys)
    return None if calls == 1 else calls


def _deepspeed(root: Block) -> Data:
    optimizer, scheduler = _block(root, "optimizer"), _block(root, "scheduler")
    own, shape = _block(optimizer, "params"), _block(scheduler, "params")
    name = _rule(optimizer.get("type"), "adamw")
    if name == "adam" and own.get("adam_w_mode", True):  # Its Adam decouples the decay by default.
        name = "adamw"
    kinds = {"WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
    lr = _rate(
        kinds.get(str(scheduler.get("type"))),
        _first(shape, "warmup_max_lr") or _first(own, "lr"),
        warmup_steps=_first(shape, "warmup_num_steps"),
        steps=_first(shape, "total_num_steps"),
    )
    return {
        "name": name,
        "lr": lr,
        "betas": _betas(own.get("betas")),
        **{key: _first(own, key) for key in ("eps", "momentum")},
        "weight_decay": _decay(_first(own, "weight_decay")),
        "clip_norm": _first(root, "gradient_clipping"),
        "accumulate": _accumulation(root),
    }


def _timm(root: Block) -> Data:
    name = _rule(root["opt"], "sgd")
    shape = {"unit": "epochs", "warmup_steps": _first(root, "warmup_epochs")}
    shape["warmup_start"] = shape["warmup_steps"] and _first(root, "warmup_lr")
    if (kind := root.get("sched", "cosine")) == "cosine":
        shape |= {"steps": _first(root, "epochs"), "end": _first(root, "min_lr")}
    elif kind == "step":
        shape |= {"period": _first(root, "decay_epochs"), "gamma": _first(root, "decay_rate")}
    clip = {"norm": "clip_norm", "value": "clip_value", "agc": "adaptive_clip"}
    average = {"decay": _first(root, "model_ema_decay") or 0.9998}
    return {
        "name": name,
        "lr": _rate(kind if kind in ("cosine", "step") else None, _first(root, "lr"), **shape),
        "betas": _betas(root.get("opt_betas")),
        "eps": _first(root, "opt_eps"),
        "momentum": _first(root, "momentum") if name in ("sgd", "rmsprop", "lars") else None,
        "nesterov": root["opt"] in ("sgd", "nesterov"),  # timm's `momentum` is plain SGD.
        "weight_decay": _decay(_first(root, "weight_decay"), exclude=["bias", "norm"]),
        clip.get(str(root.get("clip_mode")), "clip_norm"): _first(root, "clip_grad"),
        "accumulate": _accumulation(root, "grad_accum_steps"),
        "moving_average": average if root.get("model_ema") else None,
    }


def _maxtext(root: Block) -> Data:
    """The nearest spec to a MaxText file. Missing keys have the values of MaxText's base.yml."""
    base = {"learning_rate": 3e-5, "adam_b1": 0.9, "adam_b2": 0.95, "adam_weight_decay": 0.1}
    base |= {"warmup_steps_fraction": 0.1, "cosine_learning_rate_final_fraction": 0.1}
    base |= {"gradient_clipping_threshold": 1.0}
    given = base | {key: x for key in base if (x := _first(root, key)) is not None}
    lengths = (_first(root, key) for key in ("learning_rate_schedule_steps", "steps"))
    steps = next((x for x in lengths if isinstance(x, int) and x > 0), 0)
    peak, warmup = given["learning_rate"], steps * given["warmup_steps_fraction"]
    end = float(f"{peak * given['cosine_learning_rate_final_fraction']:.6g}")
    return {
        "name": "sgd" if root.get("opt_type") == "sgd" else "adamw",
        "lr": _rate("cosine", peak, steps=steps, warmup_steps=_whole(warmup), end=end),
        "betas": [given["adam_b1"], given["adam_b2"]],
        "eps": _first(root, "adam_eps"),
        "weight_decay": None if root.get("opt_type") == "sgd" else given["adam_weight_decay"],
        "clip_norm": given["gradient_clipping_threshold"],
        "accumulate": _accumulation(root),
    }


def _whole(count: float) -> int | None:
    return int(count) if 0 <= count < 2**53 else None


def _is_zoo_entry(block: Block) -> bool:
    return "n_timesteps" in block and not block.keys().isdisjoint(
        ("policy", "learning_rate", "n_envs")
    )


def _zoo_entry(root: Block, select: str | None = None) -> str | None:
    """The environment that is asked for, or else the first that sets a rate, or else the first."""
    names = [key for key in root if _is_zoo_entry(_block(root, key))]
    names.sort(key=lambda name: (name != select, "learning_rate" not in root[name]))
    return next(iter(names), None)


def _zoo(entry: Block) -> Data:
    """`lin_3e-4` is a rate that falls to 0 over the run. The defaults are those of SB3's PPO."""
    kind, _, peak = str(entry.get("learning_rate", 3e-4)).rpartition("_")
    is_on_policy = not entry.keys().isdisjoint(_ON_POLICY)
    shape = {"steps": _first(entry, "n_timesteps"), "unit": "timesteps"}
    return {
        "name": "adam",
        "lr": _rate("linear" if kind == "lin" else None, number(peak), **shape),
        "eps": 1e-5 if is_on_policy else None,
        "clip_norm": _first(entry, "max_grad_norm") or (0.5 if is_on_policy else None),
    }


def _any(root: Block) -> Data:
    """The nearest spec to a home-made file, from its usual keys at any depth. Outer keys win."""
    blocks = [x for place, x in sections(root) if not any(map(is_about_other_things, place))]
    keys = {key: x for block in reversed(blocks) for key, x in block.items() if x is not None}
    names = (block.get(key) for block in blocks for key in (*NAME_KEYS, "optim", "opt", "_name"))
    name = next((rule for x in names if (rule := _rule(x, ""))), "adamw")
    clips = ("max_grad_norm", "gradient_clip_val", "clip_grad_norm", "grad_clip", "clip_norm")
    kinds = (keys.get(key) for key in ("lr_scheduler_type", "lr_scheduler", "scheduler"))
    lr = _rate(
        next((x for x in kinds if x in ("linear", "cosine")), None),
        _first(keys, "lr", "learning_rate", "base_lr"),
        warmup_steps=_first(keys, "warmup_steps"),
        steps=_first(keys, "max_steps", "total_steps"),
    )
    return {
        "name": name,
        "lr": lr,
        "betas": _betas(keys.get("betas")),
        "momentum": _first(keys, "momentum"),
        "weight_decay": _decay(_first(keys, "weight_decay", "wd")),
        "clip_norm": _first(keys, *clips),
        "accumulate": _accumulation(keys, "accumulate_grad_batches"),
    }


_NEAREST: dict[str, Callable[[Block], Data]] = {
    "DeepSpeed": _deepspeed,
    "timm": _timm,
    "MaxText": _maxtext,
    "RL Zoo": _zoo,
}
