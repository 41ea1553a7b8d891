"""From a spec to a framework's own kind of optimizer."""

from typing import Any

from optiframe import backends
from optiframe.spec import Spec, SpecLike


def to_torch(spec: SpecLike, model_or_params: Any) -> Any:
    """A `torch.optim.Optimizer` for a module, (named) parameters, or a list of group dicts."""
    return backends.load("torch").part("optimizer").Optimizer(model_or_params, spec=spec)


def to_keras(spec: SpecLike, model: Any = None, *, legacy: bool = False) -> Any:
    """A Keras 3 optimizer, or with `legacy` an OptimizerV2 for Keras 2 and tf_keras.

    Roles and layouts come from the variables' names. Given the built `model`, they come from its
    layers, which matters for transposed or depthwise convolutions that were renamed.
    """
    spec = Spec(spec)
    return backends.load("keras").part("legacy" if legacy else "optimizer").create(spec, model)


def to_optax(spec: SpecLike) -> Any:
    """An optax transformation over ordinary parameters."""
    return backends.load("jax").part("transformation").create(Spec(spec))
