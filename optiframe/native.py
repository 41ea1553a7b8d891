"""From a spec to a framework's own kind of optimizer.

The core imports no backend, so the results' types are in `native.pyi`.
"""

from typing import Any

from optiframe import backend
from optiframe.spec import Spec, SpecLike


def to_torch(spec: SpecLike, model_or_params: Any) -> Any:
    """A `torch.optim.Optimizer` for a module, (named) parameters, or a list of group dicts."""
    return backend.load("torch").native(Spec(spec), model_or_params, source=spec)


def to_keras(spec: SpecLike, model: Any = None, *, legacy: bool = False) -> Any:
    """A Keras 3 optimizer, or with `legacy` an OptimizerV2 for Keras 2 and tf_keras.

    Roles and layouts come from the variables' names. Given the built `model`, they come from its
    layers, which matters for transposed or depthwise convolutions that were renamed.
    """
    spec = Spec(spec)
    return backend.load("keras").native(spec, model, legacy=legacy)


def to_optax(spec: SpecLike) -> Any:
    """An optax transformation over ordinary parameters."""
    spec = Spec(spec)
    spec.require_lengths()
    return backend.load("jax").native(spec, None)
