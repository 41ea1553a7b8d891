"""Calls Python from compiled code, even with no CPU device, as under JAX_PLATFORMS=cuda."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from optiframe.base.ops import Array

_call = Primitive("optiframe_host_call")


def elementwise(function: Callable[[Any], np.ndarray], x: Array, dtype: Any) -> Array:
    """`function(x)`, which has the shape of `x` and this dtype."""
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError:
        return _call.bind(x, function=function, dtype=np.dtype(dtype))
    # JAX's own callback keeps the function's use of JAX off the device that is waiting for it.
    result = jax.ShapeDtypeStruct(x.shape, dtype)
    return jax.pure_callback(function, result, x, vmap_method="expand_dims")


def _lowered(context: Any, x: Any, function: Any, dtype: Any) -> Any:
    results, *_ = mlir.emit_python_callback(
        context,
        lambda value: (np.asarray(function(value), dtype),),
        None,
        [x],
        context.avals_in,
        context.avals_out,
        has_side_effect=False,
    )
    return results


_call.def_impl(lambda x, function, dtype: jax.numpy.asarray(function(np.asarray(x)), dtype))
_call.def_abstract_eval(lambda x, function, dtype: x.update(dtype=dtype, weak_type=False))
batching.defvectorized(_call)
mlir.register_lowering(_call, _lowered, cacheable=False)
