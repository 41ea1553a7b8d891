"""How `torch.optim`'s own classes keep their state and groups, where they differ from ours."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.backend.stock import ADAM, RADAM, SGD, Held, Stock
from optiframe.errors import CheckpointError
from optiframe.params import ParamInfo
from optiframe.plan.plan import Plan
from optiframe.rules import Rule
from optiframe.rules.adafactor import Adafactor
from optiframe.rules.asgd import ASGD
from optiframe.rules.muon import Muon
from optiframe.rules.rprop import Rprop
from optiframe.solvers.lbfgs import LBFGS, usual_max_eval
from optiframe_torch.ops import TorchOps

RULES_OF = {
    "SGD": SGD,
    "Adam": ADAM,
    "AdamW": ADAM,
    "SparseAdam": ADAM,
    "Adamax": ("adamax",),
    "NAdam": ("nadam",),
    "RAdam": RADAM,
    "Adadelta": ("adadelta",),
    "Adagrad": ("adagrad",),
    "RMSprop": ("rmsprop",),
    "Adafactor": ("adafactor",),
    "Muon": ("muon",),
    "ASGD": ("asgd",),
    "Rprop": ("rprop",),
    "LBFGS": ("lbfgs",),
}
"""The rules that can go on from each class. Their slots have torch's names."""

KEYS = frozenset(
    {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "mu_product", "momentum_buffer"}
    | {"square_avg", "grad_avg", "acc_delta", "sum", "row_var", "col_var", "variance"}
    | {"ax", "eta", "mu", "prev", "step_size", "steps", "gradient_changes", "last_step"}
    | {"last_gradient"}
)
"""The keys in the entries of torch's classes. Any other key belongs to a wrapper."""
MUON_SCALE = "adjust_lr_fn"

_TELLTALES = {
    "ns_steps": "Muon",
    "beta2_decay": "Adafactor",
    "dampening": "SGD",
    "rho": "Adadelta",
    "lr_decay": "Adagrad",
    "centered": "RMSprop",
    "momentum_decay": "NAdam",
    "amsgrad": "Adam",
    "exp_inf": "Adamax",
    "lambd": "ASGD",
    "etas": "Rprop",
    "history_size": "LBFGS",
}
_UNCOUNTED = ("SGD", "Muon", "LBFGS")
_FACTORS = {"row_var": -1, "col_var": -2}
_OPTIONS: dict[str, dict[str, Any]] = {
    "momentum_buffer": {"lr_in_momentum": False},
    "max_exp_avg_sq": {"amsgrad_mode": "raw"},
    "step_size": {"delayed": False},
}


def kind_of(group: Mapping[str, Any], entries: Sequence[Mapping[str, Any]], rule: Rule) -> str:
    """The class that saved a state dict, which does not name it; "" if it is none that we know."""
    keys = {*group, *(key for entry in entries for key in entry)}
    found = next((kind for key, kind in _TELLTALES.items() if key in keys), "")
    is_counted = all("step" in entry for entry in entries if entry.keys() & KEYS)
    if not (is_counted or found in _UNCOUNTED):  # Other libraries keep the count in the group.
        return ""
    if found:
        return found
    if "betas" not in group:
        return ""
    if "weight_decay" not in group:
        return "SparseAdam"
    if not {"foreach", "differentiable"} <= group.keys():
        return ""
    return "Adamax" if rule.name == "adamax" and not any(entries) else "RAdam"


def read(
    name: str,
    kind: str,
    entries: Sequence[Mapping[str, Any] | None],
    convert: Callable[[Any], Any],
) -> Stock:
    """`entries` has None for a parameter that the stock optimizer lacks."""
    result, is_empty = Stock(name, [], set()), not any(entries)
    for given in entries:
        if given is None:
            result.held.append(None)
            continue
        entry = {n: x for n, x in given.items() if x is not None}
        if step := int(entry.pop("step", 0)):  # Adagrad counts 0 for what never had a gradient.
            result.steps.add(step)
        slots = {n: convert(x.to_dense() if _is_sparse(x) else x) for n, x in entry.items()}
        factors = {
            axis: np.squeeze(slots.pop(n), axis) for n, axis in _FACTORS.items() if n in slots
        }
        options = {key: x for slot in slots for key, x in _OPTIONS.get(slot, {}).items()}
        count = None if kind in _UNCOUNTED and (slots or is_empty) else step
        options = {} if kind == "Muon" else options
        result.held.append(Held(RULES_OF[kind], slots, options, factors, step=count))
    if kind not in _UNCOUNTED and not result.steps:
        result.steps.add(0)
    return result


def _is_sparse(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_sparse


def in_our_words(group: Mapping[str, Any], rule: Rule, dtype: torch.dtype) -> dict[str, Any]:
    """Translate a param group that was written for a stock optimizer of `dtype` parameters."""
    group = dict(group)
    if isinstance(rule, Muon) and MUON_SCALE in group:
        group["adjust_lr"] = group.pop(MUON_SCALE) or "original"
    eps = group.get("eps")
    if isinstance(rule, Adafactor) and isinstance(eps, (tuple, list)) and eps and eps[0] is None:
        group["eps"] = (torch.finfo(dtype).eps, *eps[1:])
    if isinstance(rule, LBFGS) and group.get("max_eval") == usual_max_eval(
        group.get("max_iter", 0)
    ):
        group["max_eval"] = rule.max_eval and group["max_eval"]  # torch fills it in.
    return group


def decay_switch(kind: str) -> dict[str, bool]:
    """How the class decays, if a group does not say. AdamW's groups once looked like Adam's."""
    return {} if kind == "Adam" else {"decoupled_weight_decay": kind in ("Adafactor", "Muon")}


def further_keys(group: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    """What a stock optimizer needs in a saved group of ours, and does not fill in itself."""
    return {MUON_SCALE: group["adjust_lr"]} if isinstance(rule, Muon) else {}


def first_rate_key(rule: Rule) -> str:
    """The slot that starts at the rate. torch fills it on creation, and we at the first update."""
    return "eta" if type(rule) is ASGD else "step_size" if type(rule) is Rprop else ""


def with_first_rate(entry: Mapping[str, Any], rule: Rule, lr: Any) -> dict[str, Any]:
    name = first_rate_key(rule)
    if name not in entry or entry[name].is_meta or entry["step"].any():
        return dict(entry)
    return {**entry, name: torch.full_like(entry[name], float(lr))}


def turned_factors(entry: Mapping[str, Any], info: ParamInfo, to_stock: bool) -> dict[str, Any]:
    """Adafactor's factors, which we keep in the canonical layout and torch in the stored one."""
    is_turned = info.axes != tuple(sorted(info.axes)) and len(info.slice_shape) == len(info.shape)
    if not (is_turned and all(torch.is_tensor(entry.get(name)) for name in _FACTORS)):
        return {}
    back = [*map(info.axes.index, range(len(info.axes)))]
    turned = [entry[name].permute(back if to_stock else info.axes) for name in _FACTORS]
    is_swapped = info.axes[-1] < info.axes[-2]
    return dict(zip(_FACTORS, turned[::-1] if is_swapped else turned, strict=True))


def lbfgs_by_parameter(plan: Plan, entry: Mapping[str, Any]) -> list[dict[str, Tensor]]:
    """Split `entry` into the slots of `lbfgs`, for parameters in the stock optimizer's order."""
    rule, sizes = plan.spec.rule, [math.prod(info.shape) for info in plan.infos]
    if not (entry.get("n_iter") and isinstance(rule, LBFGS)):
        return [{} for _ in sizes]
    if len(entry["d"]) != sum(sizes):
        raise CheckpointError(
            f"LBFGS optimizes {len(entry['d'])} numbers, and this model has {sum(sizes)}"
        )
    if len(entry["old_stps"]) > rule.history_size:
        raise CheckpointError(f"LBFGS remembers {len(entry['old_stps'])} steps; raise history_size")
    xp, zeros = TorchOps(entry["d"].device), torch.zeros_like(entry["d"])

    def split(x: Tensor) -> list[Tensor]:
        return [
            part.view(info.shape) for part, info in zip(x.split(sizes), plan.infos, strict=True)
        ]

    def history(vectors: Sequence[Tensor]) -> list[Tensor]:
        rows = map(split, [*vectors, *[zeros] * (rule.history_size - len(vectors))])
        return [
            torch.stack([info.to_canonical(xp, x) for x in parts], info.stacked)
            for info, parts in zip(plan.infos, zip(*rows, strict=True), strict=True)
        ]

    slots = {
        "steps": history(entry["old_stps"]),
        "gradient_changes": history(entry["old_dirs"]),
        "last_step": split(entry["d"] * entry["t"]),
        "last_gradient": split(entry["prev_flat_grad"].clone()),
    }
    return [dict(zip(slots, each, strict=True)) for each in zip(*slots.values(), strict=True)]
