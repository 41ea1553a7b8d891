"""Builds a spec from Keras 3's own classes."""

from collections.abc import Sequence
from typing import Any, NoReturn

import keras

from optiframe.dialects import outgoing
from optiframe.dialects.libraries.keras import ALIASED_SLOT
from optiframe.params import ParamInfo
from optiframe.spec import Spec
from optiframe_keras.describe import describe, layer_types


def build(spec: Spec, model: Any) -> Any:
    if not keras.__version__.startswith("3"):
        raise ImportError(f"Keras {keras.__version__} is installed: use to_stock(spec, 'keras2')")
    check_model(spec, model)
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


def check_model(spec: Spec, model: Any) -> None:
    if model is not None:
        outgoing.check_precision(spec, "Keras", (x.dtype for x in variables_of(model)))
        outgoing.check_tensors(spec, "Keras", described(model))


def undecayed(spec: Spec, model: Any) -> Sequence[Any]:
    """The variables, of a model or a list, that the spec exempts from weight decay."""
    if model is None or not (spec.weight_decay and spec.weight_decay.exclude):
        return []
    variables = variables_of(model)
    if not variables:
        raise ValueError("the model has no trainable variables yet: build it first")
    return [variables[i] for i in outgoing.undecayed(spec, described(model))]


def described(model: Any) -> list[ParamInfo]:
    variables = variables_of(model)
    return describe(variables, None if variables is model else layer_types(model))


def variables_of(model: Any) -> Sequence[Any]:
    return getattr(model, "trainable_variables", model)
