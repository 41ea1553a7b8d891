"""Training a Decision Transformer's Keras 3 network, on any of Keras's backends."""

import contextlib
import importlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from optiframe.ops import Array
from optiframe.optimizer import Optimizer
from optiframe.params import describe_by_name
from optiframe.spec import Spec
from optiframe.transformer import learner
from optiframe.transformer.batch import Batch, mapped
from optiframe.transformer.config import Config
from optiframe_keras.state import to_numpy
from optiframe_keras.transformer_network import Network


class Learner(learner.Learner):
    def __init__(
        self, config: Config, spec: Spec, factory: learner.NetworkFactory | None, device: Any
    ) -> None:
        learner.refuse_torch_options("keras", device)
        framework = keras.backend.backend()
        if config.dtype == "float64" and framework != "tensorflow":
            raise ValueError(f"dtype: Keras rounds float64 to float32 on its {framework} backend")
        self._discrete, self._lib = config.discrete, importlib.import_module(framework)
        with _seeded(config.seed):
            self._network = (factory or Network)(config)
            if not isinstance(self.network, keras.Layer):
                raise TypeError(f"network: got {type(self.network)}, expected a Keras model")
            self.network(_tensors(learner.example_inputs(config)), training=False)
        trainable = set(map(id, self.network.trainable_weights))
        self._params, self._buffers, infos = [], {}, []
        for name, variable, owner in _named_weights(self.network, "", set()):
            if id(variable) in trainable:
                self._params.append(variable)
                infos.append(describe_by_name(name, variable.shape, type(owner).__name__))
            else:
                self._buffers[name] = variable
        infos = learner.portable(infos)
        params = {info.name: variable for info, variable in zip(infos, self._params, strict=True)}
        self.optimizer = Optimizer._described(spec, params, infos)
        self._seeds = [v for v in self.network.variables if v.name == "seed_generator_state"]
        self._gradients, self._outputs = getattr(self, f"_on_{framework}")()

    def update(self, inputs: Batch, weights: np.ndarray, seed: int) -> float:
        loss, grads = self._gradients(_tensors(inputs), ops.convert_to_tensor(weights), seed)
        self.optimizer.step(dict(zip(self.optimizer.params, grads, strict=True)))
        return float(loss)

    def forward(self, inputs: Batch) -> np.ndarray:
        return to_numpy(self._outputs(_tensors(inputs)))

    def buffers(self) -> dict[str, np.ndarray]:
        return {name: np.array(variable.numpy()) for name, variable in self._buffers.items()}

    def set_buffers(self, buffers: Mapping[str, np.ndarray]) -> None:
        for name, variable in self._buffers.items():
            variable.assign(buffers[name])

    def _loss(self, inputs: dict[str, Any], weights: Array, seed: Array) -> Array:
        for index, state in enumerate(self._seeds):  # A seed and a count; layers count apart.
            state.assign(ops.stack([ops.cast(x, state.dtype) for x in (seed, index << 16)]))
        outputs, actions = self.network(inputs, training=True), inputs["actions"]
        if self._discrete:
            losses = ops.sparse_categorical_crossentropy(actions, outputs, from_logits=True)
        else:
            losses = ops.sum(ops.square(outputs - actions), -1)
        return sum(self.network.losses, ops.sum(losses * weights))

    def _evaluate(self, inputs: dict[str, Any]) -> Array:
        return self.network(inputs, training=False)

    def _on_tensorflow(self) -> tuple[Any, Any]:
        tf = self._lib

        def gradients(*args: Any) -> tuple[Array, list[Array]]:
            with tf.GradientTape() as tape:
                loss = self._loss(*args)
            # Dense, so that an embedding's unused rows decay and coast as on the other backends.
            grads = tape.gradient(loss, self._params)
            return loss, [None if g is None else tf.convert_to_tensor(g) for g in grads]

        compiled = tf.function(gradients, jit_compile=True)
        return (
            lambda inputs, weights, seed: compiled(inputs, weights, tf.constant(seed)),
            tf.function(self._evaluate, jit_compile=True),
        )

    def _on_torch(self) -> tuple[Any, Any]:
        torch = self._lib

        @torch.enable_grad()
        def gradients(*args: Any) -> tuple[Array, list[Array]]:
            loss, values = self._loss(*args), [variable.value for variable in self._params]
            return loss.detach(), torch.autograd.grad(loss, values, allow_unused=True)

        return gradients, torch.no_grad()(self._evaluate)

    def _on_jax(self) -> tuple[Any, Any]:
        jax, buffers = self._lib, list(self._buffers.values())

        def pure(function: Any) -> Any:
            def call(params: list[Array], others: list[Array], *args: Any) -> tuple[Array, Any]:
                mapping = list(zip(self._params + buffers, params + others, strict=True))
                with keras.StatelessScope(mapping, collect_losses=True) as scope:
                    return function(*args), [scope.get_current_value(v) for v in buffers]

            return call

        def values() -> list[list[Array]]:
            return [[variable.value for variable in group] for group in (self._params, buffers)]

        differentiated = jax.jit(jax.value_and_grad(pure(self._loss), has_aux=True))
        evaluated = jax.jit(pure(self._evaluate))

        def gradients(*args: Any) -> tuple[Array, list[Array]]:
            (loss, updated), grads = differentiated(*values(), *args)
            for variable, value in zip(buffers, updated, strict=True):
                variable.assign(value)
            return loss, grads

        return gradients, lambda inputs: evaluated(*values(), inputs)[0]


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Keras's initializers draw their seeds from Python's generator."""
    before = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before)


def _tensors(inputs: Batch) -> dict[str, Any]:
    return mapped(lambda x: ops.convert_to_tensor(x, x.dtype.name), inputs)._asdict()


def _named_weights(layer: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any, Any]]:
    """Each weight once, with its layer, named by the attributes that lead to it.

    Keras's own paths number the layers of the whole process, so they differ from run to run.
    """
    for name, child in _children(layer):
        yield from _named_weights(child, f"{path}{name}/", seen)
    names = [variable.name for variable in layer.weights if id(variable) not in seen]
    for index, variable in enumerate([v for v in layer.weights if id(v) not in seen]):
        seen.add(id(variable))
        unnamed = variable.name.startswith("variable") or names.count(variable.name) > 1
        yield f"{path}{index if unnamed else variable.name}", variable, layer


def _children(layer: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(layer, (keras.Sequential, keras.Function)):
        inner = [x for x in layer.layers if not isinstance(x, keras.layers.InputLayer)]
        yield from ((str(index), child) for index, child in enumerate(inner))
        return
    # On torch, a layer is a module, which keeps the layers that it is given in `_modules`.
    attributes = vars(layer) | vars(layer).get("_modules", {})
    # Private lists come last: Keras and TensorFlow hold every layer a second time in theirs.
    for name in sorted(attributes, key=lambda n: (n[0] == "_", not hasattr(attributes[n], "call"))):
        value = attributes[name]
        if isinstance(value, keras.Layer):
            yield name.strip("_").removesuffix("_dense"), value
        elif isinstance(value, (list, tuple, dict)):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}/{key}", x) for key, x in items if isinstance(x, keras.Layer))
