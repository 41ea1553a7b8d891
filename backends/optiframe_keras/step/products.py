"""Matrix products with all the digits of float32, on TensorFlow's GPUs and TPUs.

A GPU rounds the operands to TF32, and a TPU to bfloat16. TensorFlow's only switch is global, and is
read when the product runs or is compiled, which may be in someone else's graph. So each product is
exchanged while the step is traced. That also reaches a user's rule that writes `@`.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.python.framework import op_callbacks

from optiframe.base.ops import Array

_ADJOINTS = {
    "MatMul": ("transpose_a", "transpose_b"),
    "BatchMatMulV2": ("adj_x", "adj_y"),
    "BatchMatMulV3": ("adj_x", "adj_y"),
}
"""The operations that `@` becomes, with the attributes that transpose their operands."""


def may_round(variables: Iterable[Any]) -> bool:
    return any(tf.DeviceSpec.from_string(x.device).device_type != "CPU" for x in variables)


@contextlib.contextmanager
def in_full_precision(by_xla: bool) -> Iterator[None]:
    """Make the products that this thread traces exact: by XLA's precision, or else in float64."""

    def exchange(
        kind: str, inputs: Sequence[Array], attrs: Sequence[Any], *_: Any, **__: Any
    ) -> Any:
        if kind not in _ADJOINTS or any(x.dtype != tf.float32 for x in inputs):
            return None
        named = dict(zip(attrs[::2], attrs[1::2], strict=True))
        a, b = (
            tf.linalg.matrix_transpose(x) if named[attribute].b else x
            for x, attribute in zip(inputs, _ADJOINTS[kind], strict=True)
        )
        if by_xla and kind == "MatMul":
            return [_highest(tuple(a.shape), tuple(b.shape))(a, b)]
        return [tf.cast(tf.cast(a, tf.float64) @ tf.cast(b, tf.float64), tf.float32)]

    op_callbacks.add_op_callback(exchange)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(exchange)


@functools.lru_cache(256)
def _highest(*shapes: tuple[int, ...]) -> Any:
    axes, precision = xla_data_pb2.DotDimensionNumbers(), xla_data_pb2.PrecisionConfig()
    axes.lhs_contracting_dimensions.append(1)
    axes.rhs_contracting_dimensions.append(0)
    precision.operand_precision.extend([precision.HIGHEST] * 2)

    def product(a: Array, b: Array) -> Array:
        result = xla.dot_general(a, b, axes, precision)
        return tf.ensure_shape(result, (a.shape[0], b.shape[1]))

    function = tf.function(product, jit_compile=True, autograph=False)
    return function.get_concrete_function(*(tf.TensorSpec(x, tf.float32) for x in shapes))
