"""Where the step may use TensorFlow's XLA without being asked."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled


def can_compile(variables: Iterable[Any]) -> bool:
    """Whether one program of XLA's can work on all of these `tf.Variable`s.

    A program runs on one device only, and never on a plug-in's, such as Apple's GPU. Under op
    determinism XLA refuses some operations, so Keras turns it off there too.
    """
    devices = {variable.device for variable in variables}
    kinds = {tf.DeviceSpec.from_string(device).device_type for device in devices}
    supported = {None, "CPU", "TPU"}
    if tf.test.is_built_with_gpu_support():
        supported.add("GPU")
    return len(devices) <= 1 and kinds <= supported and not is_op_determinism_enabled()
