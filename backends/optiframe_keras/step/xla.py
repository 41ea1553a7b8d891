"""Where the step may use TensorFlow's XLA without being asked, and how it compiles quickly."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled


def can_compile(variables: Iterable[Any]) -> bool:
    """Whether one program of XLA's can work on all of these `tf.Variable`s.

    It reaches one device only, and none of a plug-in, such as Apple's GPU. Under op determinism it
    refuses some operations, so Keras turns it off there too.
    """
    devices = {variable.device for variable in variables}
    kinds = {tf.DeviceSpec.from_string(device).device_type for device in devices}
    supported = {None, "CPU", "TPU", *["GPU"] * tf.test.is_built_with_gpu_support()}
    return len(devices) <= 1 and kinds <= supported and not is_op_determinism_enabled()


def is_compiling() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def traced_once(function: Callable[..., Any], arguments: Sequence[Any]) -> Callable[..., Any]:
    """`function` for many calls in one graph, with tensors like these. XLA translates it once.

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
