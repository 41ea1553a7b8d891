"""The array interface on TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from optiframe.base.ops import NUMPY, Array, Ops, known

_RENAMED = {"isfinite": "is_finite", "power": "pow"}


class TfOps(Ops):
    lib = tf
    fuses, branches = True, False
    wide = tf.float64
    integer = tf.int64

    def branch(self, flag: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return tf.cond(flag, then, otherwise)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return super().where(condition if known(condition) else tf.cast(condition, tf.bool), a, b)

    def sum(self, x: Array, axis: int | tuple[int, ...] | None = None) -> Array:
        return tf.reduce_sum(x, axis, keepdims=axis is not None)

    def max(self, x: Array, axes: int | tuple[int, ...] | None = None) -> Array:
        return tf.reduce_max(x, axes, keepdims=axes is not None)

    def concatenate(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        return tf.concat(list(arrays), axis)

    def sum_squares(self, x: Array) -> Array:
        if not is_compiling():
            return 2 * tf.nn.l2_loss(x)
        # XLA would share `x * x` with a rule's own, and so write it to memory.
        return 0.0 - tf.reduce_sum(x * -x)  # A plain minus would give a negative zero.

    def can_join(self, vector: Array) -> bool:
        return True

    def diagonal(self, x: Array) -> Array:
        return tf.linalg.diag_part(x)

    def diagonal_matrix(self, x: Array) -> Array:
        return tf.linalg.diag(x)

    def svd(self, x: Array) -> tuple[Array, Array, Array]:
        s, u, v = _converged_svd(x) if is_compiling() else tf.linalg.svd(x)
        return u, s, tf.transpose(v)

    def solve(self, a: Array, b: Array) -> Array:
        """By QR, as under XLA. `tf.linalg.solve` would raise for the NaN of a skipped update."""
        q, r = tf.linalg.qr(a)
        columns = b if len(b.shape) > 1 else b[:, None]
        x = tf.linalg.triangular_solve(r, tf.transpose(q) @ columns, lower=False)
        return tf.reshape(x, b.shape)

    def has_exact_products(self, x: Array) -> bool:
        return True  # The step asks a GPU or TPU for them, through `step.products`.

    def take(self, x: Array, indices: Array, axis: int = 0) -> Array:
        return tf.gather(x, indices, axis=axis)

    def dense(self, x: Any) -> Array:
        return tf.convert_to_tensor(x)

    def unstack(self, x: Array) -> Sequence[Array]:
        return list(tf.unstack(x, axis=-1))

    def row(self, matrix: Array, index: Array) -> Array:
        return tf.unstack(tf.gather(matrix, index))[0]

    def signature(self, arguments: Any) -> Any:
        return tuple((x.dtype, *x.shape) for x in tf.nest.flatten(arguments))

    def traced_once(self, function: Callable[..., Any], arguments: Any) -> Callable[..., Any]:
        return _traced_once(function, arguments)

    def detached(self, x: Array) -> Array:
        return tf.stop_gradient(x)

    def bitcast(self, x: Array, dtype: Any) -> Array:
        return tf.bitcast(x, dtype)

    def readable(self, x: Array) -> Array:
        return x.numpy() if tf.executing_eagerly() else None

    def constant(self, value: Any, dtype: Any, like: Array = None) -> Array:
        return tf.constant(value, dtype)

    def astype(self, x: Array, dtype: Any) -> Array:
        return tf.cast(x, dtype)

    def full(self, shape: Sequence[int] | None, value: float, like: Array) -> Array:
        return tf.fill(tf.shape(like) if shape is None else shape, tf.constant(value, like.dtype))

    def copy(self, x: Array) -> Array:
        return tf.identity(x)

    def widen(self, x: Array) -> Array:
        return x if x.dtype.size >= 4 else tf.cast(x, tf.float32)

    def call(self, function: Callable[[Any], Any], index: Array) -> Array:
        if known(index):
            return float(function(index))
        try:
            value = function(tf.cast(index, self.wide))
        except (TypeError, NotImplementedError):  # Plain Python is called when the step runs.
            value = tf.numpy_function(
                lambda n: NUMPY.call(function, n), [index], self.wide, stateful=False
            )
            return tf.ensure_shape(value, index.shape)
        return self.constant(value, self.wide) if known(value) else tf.cast(value, self.wide)

    def _apply(self, name: str, *args: Array) -> Array:
        return getattr(tf if name == "where" else tf.math, _RENAMED.get(name, name))(*args)


class MemberOps(TfOps):
    """For one member of an ensemble, inside `tf.vectorized_map`."""

    def traced_once(self, function: Callable[..., Any], arguments: Any) -> Callable[..., Any]:
        """With a hundred members, XLA takes minutes to compile a `Case` that the map converted."""
        return function


def is_compiling() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def _converged_svd(x: Array) -> tuple[Array, Array, Array]:
    """Under XLA, `tf.linalg.svd` stops iterating at a tolerance of 1e-6, even in float64."""
    rank, tolerance = min(x.shape), float(np.finfo(x.dtype.as_numpy_dtype).eps)

    def decompose(x: Array) -> tuple[Array, Array, Array]:
        s, u, v = xla.svd(x, max_iter=100, epsilon=tolerance)
        thin = (
            (s[:rank], [rank]),
            (u[:, :rank], [x.shape[0], rank]),
            (v[:, :rank], [x.shape[1], rank]),
        )
        return tuple(tf.ensure_shape(*each) for each in thin)

    # The step's graph may later run outside XLA, where this operation has no kernel.
    return tf.function(decompose, jit_compile=True, autograph=False)(x)


def _traced_once(function: Callable[..., Any], arguments: Sequence[Any]) -> Callable[..., Any]:
    """`function`, traced for tensors like `arguments`. XLA translates it once for all calls.

    TensorFlow would inline an ordinary call first, and takes milliseconds to translate each square
    root. It keeps the branch of a `Case` whole, and XLA then removes the choice among one branch.
    """
    traced = tf.function(function, autograph=False).get_concrete_function(*arguments)
    if not is_compiling():
        return traced
    first = tf.constant(0)

    def call(*arguments: Any) -> Any:
        results = tf.raw_ops.StatelessCase(
            branch_index=first,
            input=[*tf.nest.flatten(arguments), *traced.captured_inputs],
            Tout=[x.dtype for x in traced.outputs],
            branches=[traced],
            output_shapes=[x.shape for x in traced.outputs],
        )
        rest, outputs = iter(results), traced.structured_outputs
        return tf.nest.map_structure(lambda x: x if x is None else next(rest), outputs)

    return call
