"""The attributes by which Keras's own optimizers show their settings, to read and to write."""

from collections.abc import Callable
from typing import Any

from optiframe.errors import SpecError
from optiframe.spec import Spec
from optiframe.state import life
from optiframe.state.hyperparams import Hyperparams, by_name
from optiframe_keras.state.storage import KerasStorage

_OF_RULE = {
    "beta_1": ("betas[0]",),
    "beta_2": ("betas[1]",),
    "epsilon": ("eps", "eps[0]"),
    "epsilon_1": ("eps[0]",),
    "epsilon_2": ("eps[1]",),
    "rho": ("rho", "alpha"),
    "beta_2_decay": ("beta2_decay",),
    "clip_threshold": ("d",),
    "learning_rate_power": ("lr_power",),
    "l1_regularization_strength": ("l1",),
    "l2_regularization_strength": ("l2",),
    "l2_shrinkage_regularization_strength": ("l2_shrinkage",),
    "adam_beta_1": ("adamw_betas[0]",),
    "adam_beta_2": ("adamw_betas[1]",),
    "schedule_decay": ("momentum_decay",),
    **{f"muon_{letter}": (f"ns_coefficients[{i}]",) for i, letter in enumerate("abc")},
    **{name: (name,) for name in ("momentum", "beta", "initial_accumulator_value", "nesterov")},
    **{name: (name,) for name in ("amsgrad", "centered", "ns_steps", "relative_step")},
    **dict.fromkeys(
        ("adam_weight_decay", "adam_lr_ratio", "rms_rate", "decay", "warmup_steps"), ()
    ),
    **dict.fromkeys(("exclude_embeddings", "exclude_layers"), ()),
}
"""The rule options that each attribute may stand for. A rule with none lacks the attribute."""

_OF_CHAIN: dict[str, tuple[str, Callable[[Spec], Any], Any]] = {
    "weight_decay": ("weight_decay", lambda spec: spec.weight_decay, None),
    "clipnorm": ("clip_norm", lambda spec: spec.clip_norm and spec.clip_norm.per_tensor, None),
    "global_clipnorm": ("clip_norm", lambda x: x.clip_norm and not x.clip_norm.per_tensor, None),
    "clipvalue": ("clip_value", lambda spec: spec.clip_value, None),
    "ema_momentum": ("moving_average.decay", lambda spec: spec.moving_average, 0.99),
}
"""For each attribute: its setting, whether a spec has it on, and the value shown while off."""

_STRUCTURE: dict[str, tuple[str, Callable[[Spec], Any]]] = {
    "use_ema": ("moving_average", lambda spec: spec.moving_average is not None),
    "ema_overwrite_frequency": (
        "moving_average.overwrite_every",
        lambda spec: spec.moving_average and spec.moving_average.overwrite_every,
    ),
    "gradient_accumulation_steps": (
        "accumulate",
        lambda x: x.accumulate if x.accumulate > 1 else None,
    ),
}

NAMES = (*_OF_RULE, *_OF_CHAIN, *_STRUCTURE)


def off(name: str) -> Any:
    """The value for "off", which keeps Keras's base class from clipping, decaying or averaging."""
    if name in _OF_RULE:
        raise AttributeError(name)
    if name in _OF_CHAIN:
        return _OF_CHAIN[name][2]
    return False if name == "use_ema" else None


def _key(storage: KerasStorage, name: str) -> str | None:
    """The setting behind an attribute, if this optimizer has it."""
    plan = storage.plan
    if name in _OF_CHAIN:
        key, is_on, _ = _OF_CHAIN[name]
        return key if is_on(plan.spec) else None
    options = (*plan.settings, *plan.spec.rule.__struct_fields__)
    keys = [key for key in _OF_RULE.get(name, ()) if key in options]
    keys = [key for key in keys if key != "alpha" or plan.spec.name == "rmsprop"]
    return next((key for key in keys if key in plan.settings), keys[0] if keys else None)


def numbers(storage: KerasStorage) -> list[str]:
    """The attributes that are settings of this optimizer."""
    return [name for name in NAMES if _key(storage, name) in storage.plan.settings]


def read(storage: KerasStorage, name: str) -> Any:
    if name in _STRUCTURE:
        return _STRUCTURE[name][1](storage.plan.spec)
    if (key := _key(storage, name)) is None:
        return off(name)
    if key not in storage.plan.settings:
        return getattr(storage.plan.spec.rule, key)
    return life.settings(storage)[key]


def write(storage: KerasStorage, name: str, value: Any) -> None:
    key, spec = _key(storage, name), storage.plan.spec
    if key is None and name in _OF_RULE:
        raise SpecError(f"{name}: {spec.name} has no such option.")
    if key in storage.plan.settings and value is not None:
        Hyperparams(storage)[key] = value
    elif key == "weight_decay":
        Hyperparams(storage)[key] = 0.0
    elif (value or None) != (now := read(storage, name) or None):
        where = key or (_OF_CHAIN.get(name) or _STRUCTURE[name])[0]
        raise SpecError(f"{name}: {'change' if now else 'put'} {where} in the spec instead.")


def refuse_idle_write(optimizer: Any, storage: KerasStorage, name: str) -> None:
    """Refuse to set an attribute under the spec's name for a setting, which would do nothing."""
    if name in by_name(storage.plan.settings) and not hasattr(optimizer, name):
        raise SpecError(
            f"{name}: Keras has no such attribute, so setting it would have no effect. "
            f"Write optimizer.hyperparams[{name!r}] instead."
        )
