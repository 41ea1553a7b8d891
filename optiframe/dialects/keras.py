"""Keras 3, and the optimizers of TensorFlow 2.11 to 2.15 that it grew from."""

from collections.abc import Mapping
from typing import Any, ClassVar

from optiframe.dialects.keras_configs import KerasFamily
from optiframe.dialects.table import HINT, Data, Entry, Key, Only, drop_idle_momentum
from optiframe.errors import SpecError
from optiframe.fields import NonNegative, read
from optiframe.schedules import nominal
from optiframe.spec import Spec

CLIPS = ("clipnorm", "global_clipnorm", "clipvalue")
BETAS = {"beta_1": Key(0.9, "betas[0]"), "beta_2": Key(0.999, "betas[1]")}
EPSILON = {"epsilon": Key(1e-7, "eps")}
ADAM = BETAS | EPSILON | {"amsgrad": Key(False, "amsgrad")}
_ACCUMULATOR = {"initial_accumulator_value": Key(0.1, "initial_accumulator_value")}

CLASSIC = {
    "SGD": Entry(
        "sgd",
        1e-2,
        {"momentum": Key(0.0, "momentum"), "nesterov": Key(False, "nesterov")},
        {"lr_in_momentum": True},
        adjust=(drop_idle_momentum,),
    ),
    "Adam": Entry("adam", 1e-3, ADAM, {"eps_mode": "raw"}),
    "Adamax": Entry("adamax", 1e-3, BETAS | EPSILON, {"eps_mode": "outside"}),
    "Nadam": Entry("nadam", 1e-3, BETAS | EPSILON, {"momentum_decay": 1.0}),
    "Adadelta": Entry("adadelta", 1e-3, {"rho": Key(0.95, "rho")} | EPSILON),
    "Adagrad": Entry("adagrad", 1e-3, _ACCUMULATOR | EPSILON, {"eps_mode": "inside"}),
    "RMSprop": Entry(
        "rmsprop",
        1e-3,
        {"rho": Key(0.9, "alpha"), "momentum": Key(0.0, "momentum")}
        | EPSILON
        | {"centered": Key(False, "centered")},
        {"eps_mode": "inside", "lr_in_momentum": True},
    ),
    "Ftrl": Entry(
        "ftrl",
        1e-3,
        _ACCUMULATOR
        | {
            "learning_rate_power": Key(-0.5, "lr_power"),
            "l1_regularization_strength": Key(0.0, "l1"),
            "l2_regularization_strength": Key(0.0, "l2"),
            "l2_shrinkage_regularization_strength": Key(0.0, "l2_shrinkage"),
            "beta": Key(0.0, "beta"),
        },
    ),
}
"""The optimizers that Keras 2 has too."""

_LATER = {
    "AdamW": Entry(
        "adamw", 1e-3, ADAM | {"weight_decay": Key(4e-3, "weight_decay")}, {"eps_mode": "raw"}
    ),
    "Lion": Entry("lion", 1e-3, BETAS | {"beta_2": Key(0.99, "betas[1]")}),
    "Lamb": Entry("lamb", 1e-3, BETAS | EPSILON),
}

_BASE: dict[str, Key | Only] = {
    "weight_decay": Key(None, "weight_decay"),
    **dict.fromkeys(CLIPS, Key(None)),
    "use_ema": Key(False),
    "ema_momentum": Key(0.99),
    "ema_overwrite_frequency": Key(None),
    "gradient_accumulation_steps": Key(None),
    "loss_scale_factor": Only(None, "A spec's gradients are unscaled: use LossScaleOptimizer"),
    "jit_compile": HINT,
    "is_legacy_optimizer": Key(None),  # Only TensorFlow 2.11 to 2.15 write it.
}


def read_clips(limits: Mapping[str, Any], native: Data) -> None:
    if len(limits) > 1:
        raise SpecError(
            f"{' and '.join(limits)}: give one. Keras 3 refuses both, and Keras 2 clips by value "
            "first where a spec clips by norm first."
        )
    for key, limit in limits.items():
        if key == "clipvalue":
            native["clip_value"] = limit
        else:
            native["clip_norm"] = {"value": limit, "per_tensor": key == "clipnorm"}


def write_clips(spec: Spec) -> Data:
    if clip := spec.clip_norm:
        return {"clipnorm" if clip.per_tensor else "global_clipnorm": nominal(clip.value)}
    return {"clipvalue": nominal(spec.clip_value)} if spec.clip_value else {}


def _stages(given: Data, native: Data) -> None:
    limits = {key: read(given[key], NonNegative | None, key) for key in CLIPS}
    read_clips({key: limit for key, limit in limits.items() if limit}, native)
    if given["use_ema"]:
        native["moving_average"] = {
            "decay": given["ema_momentum"],
            "init": "first" if given["is_legacy_optimizer"] is None else "params",
            "overwrite_every": given["ema_overwrite_frequency"] or None,
        }
    if given["gradient_accumulation_steps"]:
        if given["use_ema"] or isinstance(native["lr"], Mapping) or callable(native["lr"]):
            raise SpecError(
                "gradient_accumulation_steps: Keras advances its schedule and its average on "
                "every gradient, and a spec (accumulate) on every update."
            )
        native["accumulate"] = given["gradient_accumulation_steps"]


def _with_base(entry: Entry) -> Entry:
    keys = {**entry.keys, **_BASE, **entry.keys}
    adjust = (*entry.adjust, _stages)
    return Entry(entry.rule, entry.lr, keys, entry.fixed, "decoupled", adjust, entry.propose)


class Keras(KerasFamily):
    name = "keras"
    title = "Keras"
    entries: ClassVar = {name: _with_base(entry) for name, entry in (CLASSIC | _LATER).items()}
    refused: ClassVar = {"MultiOptimizer": "write its optimizers as the groups of one spec"}

    def assemble(self, spec: Spec, name: str, keywords: Data) -> Data:
        keywords |= write_clips(spec)
        if average := spec.moving_average:
            keywords |= {"use_ema": True, "ema_momentum": nominal(average.decay)}
            keywords["ema_overwrite_frequency"] = average.overwrite_every
        scheduled = isinstance(keywords["learning_rate"], Mapping)
        if spec.accumulate > 1 and not (average or scheduled):
            keywords["gradient_accumulation_steps"] = spec.accumulate
        return {"module": "keras.optimizers", "class_name": name, "config": keywords}
