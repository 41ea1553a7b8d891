"""Reads a stock Keras 3, Keras 2 or Addons optimizer into a spec."""

import re
import sys
import warnings
from typing import Any

from optiframe.dialects.incoming import NO_SCHEDULER
from optiframe.dialects.libraries import keras_configs, tfa, tfa_multi
from optiframe.dialects.libraries.keras import ALIASED_SLOT
from optiframe.dialects.table import sparing
from optiframe.errors import OptiframeWarning, SpecError
from optiframe.spec import Spec
from optiframe_keras.describe import excludes_by_whole_names, raw_name


def read(optimizer: Any, scheduler: Any, model: Any) -> Spec:
    if scheduler is not None:
        raise SpecError(NO_SCHEDULER)
    if not hasattr(optimizer, "apply_gradients"):
        raise TypeError(f"from_native takes an optimizer, not a {type(optimizer).__name__}")
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)  # Of a LossScaleOptimizer.
    if isinstance(getattr(optimizer, "spec", None), Spec):
        return optimizer.spec
    config = _serialize(optimizer)
    spec = Spec({"dialect": keras_configs.library_of(config), **config})
    if spec.name == "schedule_free_adamw" and sys.modules["keras"].backend.backend() != "jax":
        message = f"{ALIASED_SLOT}. The spec does as it is written."
        warnings.warn(message, OptiframeWarning, stacklevel=3)
    exclude = _excluded(optimizer, model)
    if not (exclude and spec.weight_decay):
        return spec
    data = spec.to_dict()
    for block in (data, *data["groups"]):
        if block["weight_decay"]:
            block["weight_decay"] |= sparing(exclude)
    return Spec(data)


def _serialize(optimizer: Any) -> dict[str, Any]:
    cls = type(optimizer)
    if not keras_configs.is_stock(cls):
        raise SpecError(
            f"{cls.__module__}.{cls.__name__} is not one of the library's own classes, so its "
            "arithmetic is not known."
        )
    if getattr(optimizer, "gradient_transformers", None):
        raise SpecError("gradient_transformers: Python functions cannot be part of a spec.")
    inner = getattr(optimizer, "_optimizer", None)  # Of Addons' wrappers.
    inner = None if inner is None else _serialize(inner)
    # Keras 2 would write a callable's present value, as if it were a constant.
    rates = {"learning_rate": getattr(optimizer, "_learning_rate", None)}
    for key, rate in {**rates, **getattr(optimizer, "_hyper", {})}.items():
        if callable(rate) and not keras_configs.is_stock(type(rate)):
            name = getattr(rate, "__name__", type(rate).__name__)
            raise SpecError(
                f"{key}: {name} is Python code, not one of Keras's schedules. Write the "
                "spec with `dialect`, and give it a schedule or a function of the count."
            )
    config = dict(optimizer.get_config())
    if inner:
        config["optimizer"] = inner
    if tfa_multi.PARTS in config:
        parts = config[tfa_multi.PARTS]
        config[tfa_multi.PARTS] = [x | {"optimizer": _serialize(x["optimizer"])} for x in parts]
    if cls.__name__ in ("NovoGrad", "ProximalAdagrad"):  # Their configs leave these out.
        config["decay"] = optimizer._initial_decay
    if cls.__name__ == "NovoGrad":
        config["amsgrad"] = optimizer.amsgrad
    if cls.__name__ == tfa.EXTENDED:
        base = cls.__bases__[-1]
        if not keras_configs.is_stock(base) or "use_ema" in config:
            raise SpecError(
                f"Addons' weight decay does not work on {base.__module__}.{base.__name__}."
            )
        config["name"] = base.__name__
    return {"module": cls.__module__, "class_name": cls.__name__, "config": config}


def _excluded(optimizer: Any, model: Any) -> list[str]:
    """Selectors for the arguments of `exclude_from_weight_decay()`, which a config leaves out."""
    selectors = []
    if keys := getattr(optimizer, "_exclude_from_weight_decay", None):
        known = getattr(optimizer, "_trainable_variables", None) or ()
        known = model.trainable_variables if model is not None else known
        names = [raw_name(v) for v in known if optimizer._var_key(v) in keys]
        if not known:
            raise SpecError("exclude_from_weight_decay: pass model=... to name its variables.")
        selectors += [f"re:^{re.escape(name)}$" for name in names]
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    if pattern and excludes_by_whole_names():  # Those end in ":0", which ours lack.
        unanchored = re.sub(r"(?<!:0)\$", "(?!)", pattern.pattern)
        selectors.append(f"re:{unanchored.replace(':0', '$')}")
    elif pattern:  # It is searched in the last part of a variable's path.
        start = r"(?<![^/.])"
        inside = re.sub(r"(?<![\[\\])\^", lambda _: start, pattern.pattern)
        selectors.append(f"re:{start}(?=[^/.]*$).*({inside})")
    older = getattr(optimizer, "_exclude_from_weight_decay_names", None)  # TensorFlow 2.11 to 2.15.
    return selectors + [f"re:{name}" for name in older or ()]
