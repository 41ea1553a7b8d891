"""From a spec to a framework's own kind of optimizer.

The core imports no backend, so the results' types are in `native.pyi`.
"""

from typing import Any

from optiframe import backend
from optiframe.spec import Spec, SpecLike


def to_torch(spec: SpecLike, model_or_params: Any) -> Any:
    """Make a `torch.optim.Optimizer` from a spec.

    Args:
        spec: The optimizer's description: a dict, a `Spec`, the name of a rule or a preset, or the
            path of a spec file.
        model_or_params: A module, or whatever torch's optimizers take: parameters, named
            parameters or a list of group dicts. Prefer the module, since its layers tell each
            parameter's [role](../models.md), such as `norm` or `embedding`.

    Returns:
        An `optiframe_torch.Optimizer`, which you use like any torch optimizer.

    Raises:
        SpecError: The spec is invalid, a pattern in it matches no parameter, or a group dict has a
            key that would have no effect. `moving_average.buffers` is refused without a module.
        ValueError: There are no parameters.
        ImportError: torch is not installed.

    Examples:
        >>> import optiframe, torch
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = optiframe.to_torch({"name": "adamw", "lr": 3e-4, "clip_norm": 1.0}, model)
        >>> model(torch.ones(2)).sum().backward()
        >>> optimizer.step()
        >>> optimizer.metrics["step"], optimizer.metrics["lr"]
        (1, 0.0003)
    """
    return backend.load("torch").native(Spec(spec), model_or_params, source=spec)


def to_keras(spec: SpecLike, model: Any = None, *, legacy: bool = False) -> Any:
    """Make a Keras optimizer from a spec.

    Args:
        spec: The optimizer's description: a dict, a `Spec`, the name of a rule or a preset, or the
            path of a spec file.
        model: The built model that the optimizer will train. Its layers then tell each variable's
            [role and layout](../models.md). With None, these come from the variables' names, which
            can mislead for a transposed or depthwise convolution that you have renamed.
        legacy: Whether to make an OptimizerV2 for Keras 2 and `tf_keras`, instead of a Keras 3
            optimizer.

    Returns:
        An `optiframe_keras.Optimizer`, or with `legacy` an `optiframe_keras.LegacyOptimizer`.

    Raises:
        SpecError: The spec is invalid, or has `moving_average.buffers: true`. With `legacy`, a
            `precision.state` other than float32 is refused too.
        ImportError: Keras is not installed, or not in the version that `legacy` asks for.

    Examples:
        >>> import keras, optiframe
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> model.compile(optiframe.to_keras({"name": "adamw", "clip_norm": 1.0}, model), "mse")
        >>> model.optimizer.hyperparams["clip_norm"]
        1.0
    """
    spec = Spec(spec)
    return backend.load("keras").native(spec, model, legacy=legacy)


def to_optax(spec: SpecLike) -> Any:
    """Make an optax transformation from a spec.

    The transformation is a whole optimizer, with its learning rate. Pass its updates straight to
    `optax.apply_updates`.

    Args:
        spec: The optimizer's description: a dict, a `Spec`, the name of a rule or a preset, or the
            path of a spec file. A dict may hold
            [traced numbers](../settings.md#sweeps-and-meta-gradients-on-jax).

    Returns:
        A `Transformation`, with optax's `init` and `update` and some further pure methods.

    Raises:
        SpecError: The spec is invalid, or has `steps: auto` or `moving_average.buffers: true`.
        ImportError: JAX or optax is not installed.

    Examples:
        >>> import jax.numpy as jnp, optax, optiframe
        >>> tx = optiframe.to_optax({"name": "sgd", "lr": 0.5})
        >>> params, grads = {"w": jnp.ones(2)}, {"w": jnp.ones(2)}
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> optax.apply_updates(params, updates)["w"].tolist()
        [0.5, 0.5]
    """
    spec = Spec(spec)
    spec.require_lengths()
    return backend.load("jax").native(spec, None)
