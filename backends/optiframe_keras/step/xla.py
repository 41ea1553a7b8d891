"""Where the step may use TensorFlow's XLA without being asked, and how it compiles quickly."""

from collections.abc import Iterable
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


def call(function: Any, arguments: Any) -> Any:
    """Call a concrete function many times in one graph, so that XLA translates it only once.

    TensorFlow would inline an ordinary call first, and takes milliseconds to translate each square
    root. It keeps the branch of a `Case` whole, and XLA then removes a choice among one.
    """
    if not is_compiling():
        return function(*arguments)
    results = tf.raw_ops.StatelessCase(
        branch_index=0,
        input=[*tf.nest.flatten(arguments), *function.captured_inputs],
        Tout=[x.dtype for x in function.outputs],
        branches=[function],
        output_shapes=[x.shape for x in function.outputs],
    )
    return tf.nest.pack_sequence_as(function.structured_outputs, results)
