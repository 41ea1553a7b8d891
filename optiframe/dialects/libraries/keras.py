"""Keras 3, and the optimizers of TensorFlow 2.11 to 2.15 that it grew from."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from optiframe.base.fields import Beta, Count, NonNegative, Positive, invalid, read
from optiframe.base.ops import Array, Ops
from optiframe.dialects import curves
from optiframe.dialects.libraries import muon_parts
from optiframe.dialects.libraries.keras_configs import KerasFamily
from optiframe.dialects.table import (
    HINT,
    Data,
    Entry,
    Key,
    Only,
    alike,
    drop_idle_momentum,
    takes_nothing,
)
from optiframe.errors import SpecError
from optiframe.schedules import Clock, Function, nominal
from optiframe.spec import Spec

ALIASED_SLOT = (
    "except on its JAX backend, Keras's ScheduleFreeAdamW overwrites the previous z before it "
    "reads it, and so trains as if beta_1 were 1"
)
CLIPS = ("clipnorm", "global_clipnorm", "clipvalue")
BETAS = {"beta_1": Key(0.9, "betas[0]"), "beta_2": Key(0.999, "betas[1]")}
EPSILON = {"epsilon": Key(1e-7, "eps")}
ADAM = BETAS | EPSILON | {"amsgrad": Key(False, "amsgrad")}
_ACCUMULATOR = {"initial_accumulator_value": Key(0.1, "initial_accumulator_value")}

CLASSIC = {
    "SGD": Entry(
        "sgd",
        1e-2,
        alike(momentum=0.0, nesterov=False),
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
        {"rho": Key(0.9, "alpha"), **alike(momentum=0.0), **EPSILON, **alike(centered=False)},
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


def _muon(given: Data, native: Data) -> None:
    if given["rms_rate"] not in (0.2, None):
        raise invalid("rms_rate", given["rms_rate"], "0.2 or null")
    native["adjust_lr"] = "match_rms_adamw" if given["rms_rate"] else "none"
    native["orthogonalize"] = "hidden_matrices" if given["exclude_embeddings"] else "matrices"
    # Keras sums the gradients where a spec averages them, and adds 1e-7 to the norm of that sum.
    native["eps"] = 1e-7 * (1 - read(given["momentum"], Beta, "momentum"))
    patterns = read(given["exclude_layers"] or [], tuple[str, ...], "exclude_layers")
    if match := [f"re:{pattern}" for pattern in patterns]:
        adam = {"betas": native["adamw_betas"], "eps": given["epsilon"], "eps_mode": "raw"}
        native["groups"] = [{"match": match, "rule": {"name": "adam", **adam}, "optional": True}]
    embeddings = muon_parts.EMBEDDINGS if given["exclude_embeddings"] else ()
    ratio = read(given["adam_lr_ratio"], Positive, "adam_lr_ratio")
    if ratio != 1 and isinstance(given["weight_decay"], Mapping):
        raise invalid("adam_lr_ratio", ratio, "1, since weight_decay is not a plain number")
    # The ratio scales Adam's step and not its decay, where `lr_scale` scales both.
    rate = {} if ratio == 1 else {"lr_scale": ratio}
    match = [*muon_parts.NO_MATRICES, *embeddings, *match]
    muon_parts.read_group(given, native, match, 1 / ratio, **rate)


def _propose_muon(spec: Spec) -> Data:
    rule, group = spec.rule.to_data(), muon_parts.group_of(spec)
    ratio = nominal(group.lr_scale) if group and group.lr_scale else 1.0
    decay = muon_parts.adam_decay(spec)
    # Rounding undoes the division that reading makes, so that the result reads back the same.
    return ({} if ratio == 1 else {"adam_lr_ratio": ratio}) | {
        "adam_weight_decay": decay if ratio == 1 else float(f"{decay * ratio:.15g}"),
        "rms_rate": None if rule["adjust_lr"] == "none" else 0.2,
        "exclude_embeddings": rule["orthogonalize"] != "matrices",
    }


def _schedule_free_warmup(given: Data, native: Data) -> None:
    if steps := read(given["warmup_steps"], Count, "warmup_steps"):
        native["lr"] = curves.times_curve(native["lr"], "constant", warmup_steps=steps, offset=1)


_LATER = {
    "AdamW": Entry("adamw", 1e-3, ADAM | alike(weight_decay=4e-3), {"eps_mode": "raw"}),
    "Lion": Entry("lion", 1e-3, BETAS | {"beta_2": Key(0.99, "betas[1]")}),
    "Lamb": Entry("lamb", 1e-3, BETAS | EPSILON),
    "Adafactor": Entry(
        "adafactor",
        1e-3,
        {
            "beta_2_decay": Key(-0.8, "beta2_decay"),
            "epsilon_1": Key(1e-30, "eps[0]"),
            "epsilon_2": Key(1e-3, "eps[1]"),
            "clip_threshold": Key(1.0, "d"),
            "relative_step": HINT,  # Keras caps the rate at 1/sqrt(t) either way.
        },
        {"eps_mode": "add", "param_scale": "after_decay", "factored_axes": "channels"},
    ),
    "Muon": Entry(
        "muon",
        1e-3,
        {
            "adam_beta_1": Key(0.9, "adamw_betas[0]"),
            "adam_beta_2": Key(0.999, "adamw_betas[1]"),
            "epsilon": Key(1e-7, "adamw_eps"),
            "weight_decay": Key(4e-3, "weight_decay"),
            "adam_weight_decay": Key(4e-3, optional=True),
            "adam_lr_ratio": Key(1),
            "muon_a": Key(3.4445, "ns_coefficients[0]"),
            "muon_b": Key(-4.775, "ns_coefficients[1]"),
            "muon_c": Key(2.0315, "ns_coefficients[2]"),
            **alike(momentum=0.95, ns_steps=5, nesterov=True),
            "rms_rate": Key(0.2, optional=True),
            "exclude_embeddings": Key(True),
            "exclude_layers": Key(None),
        },
        {"eps_mode": "add", "adamw_eps_mode": "raw"},
        adjust=(_muon,),
        propose=_propose_muon,
    ),
    "ScheduleFreeAdamW": Entry(
        "schedule_free_adamw",
        2.5e-3,
        {
            **BETAS,
            "epsilon": Key(1e-8, "eps"),
            "warmup_steps": Key(0),
            "weight_decay": Only(None, "Keras decays the training weights and not their average"),
        },
        {"weight_lr_power": 0.0},
        adjust=(_schedule_free_warmup,),
    ),
}

_BASE: dict[str, Key | Only] = {
    "weight_decay": Key(None, "weight_decay"),
    **dict.fromkeys(CLIPS, Key(None)),
    "use_ema": Key(False),
    "ema_momentum": Key(0.99),
    "ema_overwrite_frequency": Key(None),
    "gradient_accumulation_steps": Key(None),
    "loss_scale_factor": Only(
        None,
        "A spec's gradients are unscaled: use LossScaleOptimizer, or "
        "optiframe_keras.Optimizer(spec, loss_scale_factor=...)",
    ),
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
            "overwrite_on_finalize": True,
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


class PolledRate(Function, frozen=True, kw_only=True):
    """A rate that is given as a callable without arguments.

    A compiled step would keep its first value. A Keras optimizer therefore takes it out of the
    spec, and calls it before each step.
    """

    def at(self, xp: Ops, clock: Clock) -> Array:
        return self.nominal

    @property
    def nominal(self) -> float:
        raise SpecError(
            f"{self.path}: a callable must take the number of updates done. One without arguments "
            "works only as the whole rate of a Keras optimizer."
        )


class PollingFamily(KerasFamily):
    def read_value(self, value: Any, path: str) -> Any:
        if path == self.rate_key and callable(value) and takes_nothing(value):
            return PolledRate(function=value, path=path)
        return super().read_value(value, path)


class Keras(PollingFamily):
    name = "keras"
    title = "Keras"
    entries: ClassVar = {name: _with_base(entry) for name, entry in (CLASSIC | _LATER).items()}
    refused: ClassVar = {"MultiOptimizer": "write its optimizers as the groups of one spec"}

    def caveats(self, spec: Spec) -> Iterator[str]:
        if spec.name == "schedule_free_adamw":
            yield ALIASED_SLOT

    def assemble(self, spec: Spec, name: str, keywords: Data) -> Data:
        keywords |= write_clips(spec)
        if average := spec.moving_average:
            keywords |= {"use_ema": True, "ema_momentum": nominal(average.decay)}
            keywords["ema_overwrite_frequency"] = average.overwrite_every
        scheduled = isinstance(keywords["learning_rate"], Mapping)
        if spec.accumulate > 1 and not (average or scheduled):
            keywords["gradient_accumulation_steps"] = spec.accumulate
        return {"module": "keras.optimizers", "class_name": name, "config": keywords}
