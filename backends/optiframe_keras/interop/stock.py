"""Builds a spec from the classes of Keras 3, or of Keras 2 and Addons."""

import importlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import keras

from optiframe.dialects import outgoing
from optiframe.dialects.libraries import tfa
from optiframe.dialects.libraries.keras import ALIASED_SLOT
from optiframe.errors import not_installed
from optiframe.params import ParamInfo
from optiframe.spec import Spec
from optiframe_keras.describe import describe, layer_types, raw_name


def build(spec: Spec, model: Any) -> Any:
    if not keras.__version__.startswith("3"):
        raise ImportError(f"Keras {keras.__version__} is installed: use to_stock(spec, 'keras2')")
    _check_model(spec, model)
    exempt = undecayed(spec, model)
    config = outgoing.exact(spec if model is None else outgoing.excluding(spec), "keras")
    if spec.name == "schedule_free_adamw" and keras.backend.backend() != "jax":
        raise outgoing.lacking("Keras", [f"name: {ALIASED_SLOT}"])
    # Keras 3.10's `deserialize` does not know Lamb, and returns its name.
    optimizer = getattr(keras.optimizers, config["class_name"]).from_config(config["config"])
    if exempt:
        optimizer.exclude_from_weight_decay(var_list=exempt)
        optimizer.__reduce_ex__ = _refuse_copy
    return optimizer


def _refuse_copy(protocol: int) -> NoReturn:
    raise TypeError(
        "Keras leaves exclude_from_weight_decay out of a copy or a pickle, which would then decay "
        "every variable. Call to_stock again for the other model, or use to_keras."
    )


def _check_model(spec: Spec, model: Any) -> None:
    if model is not None:
        outgoing.check_precision(spec, "Keras", (x.dtype for x in _variables_of(model)))
        outgoing.check_tensors(spec, "Keras", _described(model))


def undecayed(spec: Spec, model: Any) -> Sequence[Any]:
    """The variables, of a model or a list, that the spec exempts from weight decay."""
    if model is None or not (spec.weight_decay and spec.weight_decay.exclude):
        return []
    variables = _variables_of(model)
    if not variables:
        raise ValueError("the model has no trainable variables yet: build it first")
    return [variables[i] for i in outgoing.undecayed(spec, _described(model))]


def _described(model: Any) -> list[ParamInfo]:
    variables = _variables_of(model)
    return describe(variables, None if variables is model else layer_types(model))


def _variables_of(model: Any) -> Sequence[Any]:
    return getattr(model, "trainable_variables", model)


def build_legacy(spec: Spec, model: Any) -> Any:
    if model is not None:
        _check_model(spec, model)
        if spec.groups or spec.layer_decay:
            return _build_parts(spec, model)
        names = (re.escape(raw_name(variable)) for variable in undecayed(spec, model))
        spec = outgoing.excluding(spec, [f"re:^{name}$" for name in names])
    outer = layer = _instantiate(outgoing.exact(spec, "tfa"))
    if spec.lookahead and spec.moving_average:
        # Each wrapper hands its counter one level down only, which leaves the innermost at 0.
        while (layer := getattr(layer, "_optimizer", None)) is not None:
            layer.iterations = outer.iterations
    return outer


def _build_parts(spec: Spec, model: Any) -> Any:
    if spec.clip_norm and not spec.clip_norm.per_tensor:
        reason = "groups: each optimizer of a MultiOptimizer would clip by a norm of its own"
        raise outgoing.lacking("Addons", [reason])
    variables = _variables_of(model)
    if len({variable.name for variable in variables}) < len(variables):
        raise outgoing.lacking(
            "Addons", ["groups: a MultiOptimizer needs a name for each variable"]
        )
    parts = [
        {"optimizer": build_legacy(part, None), "weights": [variables[i].name for i in indices]}
        for part, indices in outgoing.split(spec, _described(model))
    ]
    return _import("tensorflow_addons", "tfa").optimizers.MultiOptimizer(optimizer_specs=parts)


def _import(package: str, extra: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise not_installed(package, extra) from error


def _instantiate(config: Mapping[str, Any]) -> Any:
    keywords = {
        key: _instantiate(value) if isinstance(value, Mapping) else value
        for key, value in config["config"].items()
    }
    stock = (keras if keras.__version__.startswith("2") else _import("tf_keras", "tfa")).optimizers
    name, module = config["class_name"], config.get("module", "").rpartition(".")[2]
    if module in ("legacy", "schedules"):
        return getattr(getattr(stock, module), name)(**keywords)
    addons = _import("tensorflow_addons", "tfa").optimizers
    if name == tfa.EXTENDED:
        base = getattr(stock.legacy, keywords["name"])
        return addons.extend_with_decoupled_weight_decay(base)(**keywords)
    return getattr(addons, name)(**keywords)
