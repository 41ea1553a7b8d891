"""torch.optim."""

from collections.abc import Mapping
from typing import Any

from optiframe.base.fields import NonNegative, read, rename
from optiframe.dialects import curves
from optiframe.dialects.libraries import torch_schedulers
from optiframe.dialects.table import HINT, Data, Dialect, Entry, Key, Only, alike
from optiframe.errors import SpecError
from optiframe.rules import RULES
from optiframe.schedules import Schedule, nominal
from optiframe.solvers.lbfgs import usual_max_eval
from optiframe.spec import Spec

CLIP_EPS = 1e-6


def _schedule(given: Data, native: Data) -> None:
    if given["lr_scheduler"] is not None:
        lr = read(native["lr"], NonNegative, "lr")
        scheduler = given["lr_scheduler"]
        native["lr"], momentum = torch_schedulers.read_with_momentum(scheduler, lr, "lr_scheduler")
        if momentum and "betas" in given:
            native["betas"] = [momentum, *native["betas"][1:]]
        elif momentum and "momentum" in given:
            native["momentum"] = momentum
        elif momentum:
            raise SpecError("lr_scheduler.cycle_momentum: this optimizer has no momentum to cycle.")


def _decouple(given: Data, native: Data) -> None:
    if given["decoupled_weight_decay"] and native["weight_decay"]:
        native["weight_decay"]["mode"] = "decoupled"


def _propose_decoupled(spec: Spec) -> Data:
    decay = spec.weight_decay
    if not decay or decay.mode == "l2" or decay.value == 0:
        return {}
    value = nominal(curves.decay_as(spec, "decoupled"))
    return {"weight_decay": value, "decoupled_weight_decay": True}


def _adafactor_eps(given: Data, native: Data) -> None:
    if isinstance(eps := given["eps"], (list, tuple)) and eps and eps[0] is None:
        native["eps"] = [2.0**-23, *eps[1:]]  # torch takes the dtype's epsilon; this is float32's.


def _muon_scale(given: Data, native: Data) -> None:
    native["adjust_lr"] = "original" if given["adjust_lr_fn"] is None else given["adjust_lr_fn"]


def _propose_muon(spec: Spec) -> Data:
    original = spec.rule.to_data()["adjust_lr"] == "original"
    return {"adjust_lr_fn": "original" if original else "match_rms_adamw"}


def _drop_usual_max_eval(given: Data, native: Data) -> None:
    """torch fills in `max_eval` when it is not given, so that value is read as null."""
    if type(given["max_iter"]) is int and given["max_eval"] == usual_max_eval(given["max_iter"]):
        native["max_eval"] = None


def _entry(rule: str, lr: float, keys: Mapping[str, Key | Only], **more: Any) -> Entry:
    shared: dict[str, Key | Only] = {
        "weight_decay": Key(0.0, "weight_decay"),
        "maximize": Key(False, "maximize"),
        "lr_scheduler": Key(None),
        **_OF_EXECUTION,
    }
    if keys.get("decoupled_weight_decay") is _DECOUPLED:
        more |= {"adjust": (_decouple,), "propose": _propose_decoupled}
    entry = Entry(rule, lr, {**keys, **shared, **keys}, **{"decay": "l2", **more})
    return entry.plus({}, _schedule)


_OF_EXECUTION: dict[str, Key | Only] = {
    "differentiable": Only(False, "The update is not differentiable"),
    **dict.fromkeys(("foreach", "fused", "capturable"), HINT),
}
_DECOUPLED = Key(False)
_MOMENTS = alike(betas=(0.9, 0.999), eps=1e-8)
_ADAM = _MOMENTS | alike(amsgrad=False)

ENTRIES = {
    "SGD": _entry("sgd", 1e-3, alike(momentum=0.0, dampening=0.0, nesterov=False)),
    "Adam": _entry("adam", 1e-3, _ADAM | {"decoupled_weight_decay": _DECOUPLED}),
    "AdamW": _entry(
        "adamw",
        1e-3,
        _ADAM
        | alike(weight_decay=1e-2)
        | {"decoupled_weight_decay": Only(True, "AdamW's value is weight_decay")},
        decay="decoupled",
    ),
    "Adamax": _entry("adamax", 2e-3, _MOMENTS),
    "NAdam": _entry(
        "nadam",
        2e-3,
        _MOMENTS | alike(momentum_decay=4e-3) | {"decoupled_weight_decay": _DECOUPLED},
    ),
    "RAdam": _entry("radam", 1e-3, _MOMENTS | {"decoupled_weight_decay": _DECOUPLED}),
    "Adadelta": _entry("adadelta", 1.0, alike(rho=0.9, eps=1e-6)),
    "Adagrad": _entry(
        "adagrad", 1e-2, alike(lr_decay=0.0, initial_accumulator_value=0.0, eps=1e-10)
    ),
    "RMSprop": _entry("rmsprop", 1e-2, alike(alpha=0.99, eps=1e-8, momentum=0.0, centered=False)),
    "Adafactor": Entry(
        "adafactor",
        1e-2,
        alike(beta2_decay=-0.8, eps=(None, 1e-3), d=1.0, weight_decay=0.0, maximize=False)
        | {"foreach": HINT, "lr_scheduler": Key(None)},
        decay="decoupled",
        adjust=(_adafactor_eps, _schedule),
    ),
    "Muon": Entry(
        "muon",
        1e-3,
        alike(weight_decay=0.1, momentum=0.95, nesterov=True, eps=1e-7, ns_steps=5)
        | alike(ns_coefficients=(3.4445, -4.775, 2.0315))
        | {"adjust_lr_fn": Key(None), "lr_scheduler": Key(None)},
        {"ns_precision": "bfloat16", "orthogonalize": "matrices"},
        "decoupled",
        (_muon_scale, _schedule),
        _propose_muon,
    ),
    "ASGD": _entry("asgd", 1e-2, alike(lambd=1e-4, alpha=0.75, t0=1e6)),
    "Rprop": Entry(
        "rprop",
        1e-2,
        alike(etas=(0.5, 1.2), step_sizes=(1e-6, 50), maximize=False) | _OF_EXECUTION,
    ),
    "LBFGS": Entry(
        "lbfgs",
        1,
        alike(max_iter=20, max_eval=None, tolerance_grad=1e-7, tolerance_change=1e-9)
        | alike(history_size=100, line_search_fn=None)
        | {"lr_scheduler": Key(None)},
        adjust=(_drop_usual_max_eval, _schedule),
    ),
    "SparseAdam": Entry(
        "lazyadam",
        1e-3,
        _MOMENTS | alike(maximize=False) | {"lr_scheduler": Key(None)},
        adjust=(_schedule,),
    ),
}


def with_clip_eps(chain: Data) -> Data:
    """`clip_norm` stands for `clip_grad_norm_`, which adds an epsilon to the norm."""
    clip = chain.get("clip_norm")
    if not clip:
        return chain
    block = clip if isinstance(clip, Mapping) and "schedule" not in clip else {"value": clip}
    return chain | {"clip_norm": {"eps": CLIP_EPS, **block}}


class Torch(Dialect):
    name = "torch"
    title = "torch"
    entries = ENTRIES
    rate_key = "lr"
    count = "per_parameter"

    def read(self, config: Mapping[str, Any]) -> Data:
        """A decay of 0 keeps its mode, for the groups that set another value."""
        data = super().read(config)
        has_decay = data.get("weight_decay") or data.get("decoupled_weight_decay")
        if "weight_decay" in data and not has_decay:
            is_l2 = RULES[data["name"]].decay_mode in (None, "l2")
            mode = "l2" if is_l2 and not config.get("decoupled_weight_decay") else "decoupled"
            data["weight_decay"] = {"value": 0.0, "mode": mode}
        return data

    def flatten(self, config: Data) -> Data:
        if isinstance(config.get("name"), str):
            config["name"] = config["name"].removeprefix("torch.optim.")
        return rename(config, {"scheduler": "lr_scheduler"}, "")

    def read_chain(self, chain: Data) -> Data:
        return with_clip_eps(chain)

    def read_value(self, value: Any, path: str) -> Any:
        return value  # A scheduler stands beside the rate, under `lr_scheduler`.

    def assemble(self, spec: Spec, name: str, keywords: Data) -> Data:
        if isinstance(spec.lr, Schedule) and (written := torch_schedulers.write(spec.lr)):
            keywords["lr"], keywords["lr_scheduler"] = written
        if spec.clip_norm:
            keywords["clip_norm"] = nominal(spec.clip_norm.value)
        if spec.clip_value:
            keywords["clip_value"] = nominal(spec.clip_value)
        return {"name": name, **keywords}
