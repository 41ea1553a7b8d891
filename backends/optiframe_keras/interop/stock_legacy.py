"""Builds a spec from the classes of Keras 2 and, where they fall short, of Addons."""

import importlib
import re
from collections.abc import Mapping
from typing import Any

import keras

from optiframe.dialects import outgoing
from optiframe.dialects.libraries import tfa
from optiframe.errors import not_installed
from optiframe.spec import Spec
from optiframe_keras.describe import raw_name
from optiframe_keras.interop.stock import check_model, described, undecayed, variables_of


def build(spec: Spec, model: Any) -> Any:
    if model is not None:
        check_model(spec, model)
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
    variables = variables_of(model)
    if len({variable.name for variable in variables}) < len(variables):
        raise outgoing.lacking(
            "Addons", ["groups: a MultiOptimizer needs a name for each variable"]
        )
    parts = [
        {"optimizer": build(part, None), "weights": [variables[i].name for i in indices]}
        for part, indices in outgoing.split(spec, described(model))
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
