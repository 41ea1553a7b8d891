"""The parity check on Keras 3 or 2: its built-in network, and the watching of a user's layers.

Layers have no hooks, so each instance gets its own `call` for a while, in front of its class's.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from optiframe.backend import Driver
from optiframe.backend.observing import Layer, Loss, Observer, Tap, Trace, settings_of
from optiframe.base.ops import to_numpy
from optiframe.parity import task
from optiframe_keras.describe import loaded_classes, raw_name
from optiframe_keras.step.precision import precision

_SETTINGS = {
    **dict.fromkeys(("epsilon", "eps"), "epsilon"),
    **dict.fromkeys(("kernel_size", "pool_size"), "window"),
    **dict.fromkeys(("num_heads", "_num_heads"), "heads"),
    **{name: name for name in ("momentum", "padding", "groups", "rate")},
    "strides": "stride",
    "dilation_rate": "dilation",
}
_STATISTICS = {"moving_mean": "mean", "moving_variance": "var"}
_LOOPS = {"RNN", "TimeDistributed", "Bidirectional"}
"""These call an inner layer for each position, which no other framework's calls would match."""


@contextlib.contextmanager
def network(weights: task.Weights, dtype: str) -> Iterator[tuple[Any, Callable[..., Any]]]:
    if dtype == "float64" and (framework := keras.backend.backend()) != "tensorflow":
        raise ValueError(
            f"Keras on {framework} computes its layers in float32: check with dtype float32"
        )
    with precision(dtype):
        options = {"kernel_initializer": "zeros", "dtype": dtype}
        layers = [
            keras.Input((task.PIXELS,), dtype=dtype),
            keras.layers.Dense(task.WIDTH, name="hidden", **options),
            keras.layers.LayerNormalization(epsilon=task.NORM_EPS, name="norm", dtype=dtype),
            keras.layers.Activation("tanh", dtype=dtype),
            keras.layers.Dense(task.CLASSES, name="head", **options),
        ]
        model = keras.Sequential(layers, name="digits")
        model.set_weights([x.astype(dtype) for x in weights.values()])
        loss = keras.losses.CategoricalCrossentropy(from_logits=True)
        yield model, lambda model, x, y: loss(y, model(x))


class _TensorFlowTrace(Trace):
    def __init__(self) -> None:
        super().__init__()
        self._tf = importlib.import_module("tensorflow")

    def is_array(self, x: Any) -> bool:
        is_computed = isinstance(x, self._tf.Tensor) and not self._tf.is_symbolic_tensor(x)
        return is_computed and bool(x.dtype.is_floating or x.dtype.is_integer)

    def followed(self, x: Any, tap: Tap, is_output: bool) -> Any:
        tf = self._tf
        if not (x.dtype.is_floating and tf.executing_eagerly()):
            return x

        def backward(gradient: Any) -> Any:
            if self.is_array(dense := tf.convert_to_tensor(gradient)):
                tap.gradients.append(np.array(to_numpy(dense)))
            return gradient

        tap.expects_gradient = is_output
        result = tf.custom_gradient(lambda x: (tf.identity(x), backward))(x)
        for name in ("_keras_mask", "_keras_logits"):  # Keras passes these on with a tensor.
            if hasattr(x, name):
                setattr(result, name, getattr(x, name))
        return result


@contextlib.contextmanager
def _eager_functions() -> Iterator[None]:
    config = importlib.import_module("tensorflow").config
    before = config.functions_run_eagerly()
    config.run_functions_eagerly(True)
    try:
        yield
    finally:
        config.run_functions_eagerly(before)


class KerasObserver(Observer):
    def __init__(self, driver: Driver) -> None:
        super().__init__(driver)
        is_legacy = isinstance(driver.params, loaded_classes("tf_keras.layers.Layer"))
        framework = "tensorflow" if is_legacy else keras.backend.backend()
        self._floatx, self._variables = keras.backend.floatx(), driver.native.storage.params
        self._trace: Callable[[], Trace] = _TensorFlowTrace
        self._uncompiled: Callable[[], Any] = _eager_functions
        self._of_framework: Callable[[], Any] = contextlib.nullcontext
        if framework == "tensorflow":
            return
        own = importlib.import_module(f"optiframe_{framework}.networks.parity")
        self._uncompiled = own.uncompiled
        if framework == "jax":
            self._trace, self._of_framework = own.JaxTrace, own.precision_now()
        else:
            dtype = importlib.import_module("torch").get_default_dtype()
            self._trace = own.TorchTrace
            self._of_framework = lambda: own.undisturbed(dtype, [x.value for x in self._variables])

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._of_framework())
            stack.callback(keras.backend.set_floatx, keras.backend.floatx())
            keras.backend.set_floatx(self._floatx)
            yield

    @contextlib.contextmanager
    def observing(self, loss: Loss) -> Iterator[tuple[Loss, Trace | None]]:
        infos, trace = self.driver.plan.infos, self._trace()
        names = {id(x): info.name for x, info in zip(self._variables, infos, strict=True)}
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._uncompiled())
            for layer in _layers(self.driver.params):
                observed = _observed(layer, _described(layer, names), trace)
                stack.enter_context(_replaced(layer, "call", observed))
            yield loss, trace


def _inside(layer: Any) -> list[Any]:
    """The layer and all within it. Keras has no public way to list them."""
    return list(layer._flatten_layers()) if hasattr(layer, "_flatten_layers") else []


def _kinds(layer: Any) -> set[str]:
    return {cls.__name__ for cls in type(layer).__mro__}


def _layers(model: Any) -> list[Any]:
    every = _inside(model) or [x for x in getattr(model, "submodules", ()) if "Layer" in _kinds(x)]
    looped = {id(x) for layer in every if _kinds(layer) & _LOOPS for x in _inside(layer)[1:]}
    return [layer for layer in every if id(layer) not in looped]


def _described(layer: Any, names: Mapping[int, str]) -> Layer:
    settings = settings_of(layer, _SETTINGS)
    if "momentum" in settings:
        settings["decay"] = settings["momentum"]
    if "window" in settings:
        settings["channels_first"] = getattr(layer, "data_format", "") == "channels_first"
    if any(kind.startswith("AveragePooling") for kind in _kinds(layer)):
        settings["counts_padding"] = False
    held = [x for x in layer.weights if id(x) in names]
    path = raw_name(held[0]).split("/")[:-1] if held else []
    name = "/".join(path[: path.index(layer.name) + 1]) if layer.name in path else layer.name
    return Layer(name, type(layer).__name__, [names[id(x)] for x in held], settings)


@contextlib.contextmanager
def _replaced(layer: Any, name: str, value: Any) -> Iterator[None]:
    """Replaces an instance's attribute for a while. Keras would track a value from `setattr`."""
    attributes = vars(layer)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def _observed(layer: Any, described: Layer, trace: Trace) -> Callable[..., Any]:
    own_call, kinds, activation = layer.call, _kinds(layer), vars(layer).get("activation")
    is_stock = type(layer).call.__module__.partition(".")[0] in ("keras", "tf_keras")
    is_fused = is_stock and described.params and not hasattr(layer, "state_size")
    is_fused = is_fused and callable(activation) and not kinds & _LOOPS
    # A mask that an inner layer needs, or the logits behind a softmax, go with the very tensor.
    is_whole = len(_inside(layer)) == 1 or bool(kinds & {"MultiHeadAttention", *_LOOPS})
    with_gradients = is_whole and not kinds & {"Activation", "Softmax"}

    def statistics() -> dict[str, Any]:
        held = {key: getattr(layer, name, None) for name, key in _STATISTICS.items()}
        return {key: _tensor(x) for key, x in held.items() if hasattr(x, "assign")}

    @functools.wraps(own_call)
    def observed(*args: Any, **kwargs: Any) -> Any:
        call, args, kwargs = trace.enter(described, args, kwargs, statistics, with_gradients)
        if not is_fused:
            return trace.leave(call, own_call(*args, **kwargs))

        def apart(x: Any) -> Any:
            """The layer ends before its activation, as it does in the other frameworks."""
            x = trace.leave(call, x)
            after = Layer(f"{described.name}'s activation", "Activation")
            return trace.leave(trace.enter(after, (x,), {}, dict, False)[0], activation(x))

        with _replaced(layer, "activation", apart):
            result = own_call(*args, **kwargs)
        return result if call.outputs else trace.leave(call, result)

    return observed


def _tensor(variable: Any) -> Any:
    value = variable.value
    if callable(value):  # One of TensorFlow's own variables.
        return value()
    return value.value() if hasattr(value, "assign") else value
