"""Keras 3 models as functions of their weights, on whichever framework Keras runs."""

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from optiframe.base.ops import Array
from optiframe.base.trees import mapped
from optiframe.networks.adapter import Example, Networks, Standalone
from optiframe.networks.building import require_one_process
from optiframe.networks.runner import Batch, Called, Keywords, Parts, Runner
from optiframe_keras.describe import describe, layer_type, raw_name
from optiframe_keras.state import untrained

_DRAWS_PER_GENERATOR = 2**16


class KerasNetworks(Networks):
    def accepts(self, network: Any) -> bool:
        return isinstance(network, keras.layers.Layer) and hasattr(network, "stateless_call")

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Initializers without a seed take one from Python's generator."""
        state = random.getstate()
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(state)

    def take_apart(self, network: Any, example: Example | None, seed: int) -> Parts | None:
        if not (network.built and network.weights):
            if example is None:
                return None
            network(*_arguments(network, mapped(keras.ops.convert_to_tensor, example)))
        return _parts(network)[0]

    def standalone(
        self, make: Callable[[], Any], example: Example, seed: int, dtype: str, device: Any
    ) -> Standalone:
        require_one_process("keras", device)
        if dtype == "float64" and (framework := keras.backend.backend()) != "tensorflow":
            raise ValueError(f"dtype: Keras rounds float64 to float32 on its {framework} backend")
        with self.seeded(seed):
            if not self.accepts(network := make()):
                raise TypeError(f"network: got {type(network)}, expected a Keras model")
            inputs = mapped(lambda x: keras.ops.convert_to_tensor(x, x.dtype.name), example)
            network(*inputs, training=False)
        parts, params = _parts(network, network.metrics_variables)
        found = list(_named_weights(network, "", set()))
        names, variables, layers = zip(*found, strict=True)
        described = describe(variables, list(map(layer_type, layers)), names)
        infos = dict(zip(map(id, variables), described, strict=True))
        parts.infos = [infos[id(variable)] for variable in params]
        named = dict(zip(map(id, variables), names, strict=True))
        held = [*_buffers(network), *network.metrics_variables]
        parts.buffer_names = [named.get(id(x)) for x in held]  # A metric is no weight.
        trained = set(map(id, network.trainable_weights))
        untrained = {name: _rebindable(x) for name, x, _ in found if id(x) not in trained}
        return Standalone(parts, lambda: untrained, lambda: network)

    def transformer(self, config: Any) -> Any:
        from optiframe_keras.networks import transformer_layers  # It needs Keras 3.

        return transformer_layers.Network(config)


class _Cell:
    """A Keras variable as the JAX runner reads and writes it."""

    def __init__(self, variable: Any) -> None:
        self.get_value, self.set_value = lambda: variable.value, variable.assign
        self.variable, self.shape = variable, variable.shape


def _rebindable(variable: Any) -> Any:
    return _Cell(variable) if keras.backend.backend() == "jax" else variable.value


def _buffers(network: Any) -> list[Any]:
    owners = untrained.owning_layers(network)
    return [variable for variable in network.weights if id(variable) not in owners]


def _parts(network: Any, metrics: Sequence[Any] = ()) -> tuple[Parts, list[Any]]:
    """The network's `Parts`, and the Keras variables of its parameters."""
    owners = untrained.owning_layers(network)
    params = [variable for variable in network.weights if id(variable) in owners]
    buffers = [*_buffers(network), *metrics]
    weights, trainable = set(map(id, network.weights)), [x.trainable for x in params]
    noise = [v for v in network.variables if id(v) not in weights and "seed_generator" in v.name]

    def call(
        values: Sequence[Array],
        statistics: Sequence[Array],
        batch: Batch,
        training: bool,
        options: Keywords,
    ) -> Called:
        # On torch, `trainable` sets `requires_grad`, which the optimizer does follow.
        is_fixed = keras.backend.backend() != "torch"
        if training and is_fixed and trainable != [variable.trainable for variable in params]:
            raise ValueError(
                "a layer's `trainable` has changed since the network was made, and the optimizer "
                "cannot follow that. Set it inside make_network, and take the weights over with "
                "get_weights and set_weights."
            )
        mapping = list(zip([*params, *buffers], [*values, *statistics], strict=True))
        for number, state in enumerate(noise):
            pair = (batch.seed, number * _DRAWS_PER_GENERATOR)
            mapping.append((state, keras.ops.stack([keras.ops.cast(x, state.dtype) for x in pair])))
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            arguments = _arguments(network, batch.inputs)
            outputs = network(*arguments, training=training, **dict(options))
            penalties = [keras.ops.sum(loss) for loss in network.losses]
        changed = [scope.get_current_value(variable) for variable in buffers]
        return Called(outputs, changed, sum(penalties) if penalties else None)

    constrained = [x for x in params if x.constraint and x.trainable]
    return Parts(
        _runner(),
        network,
        describe(params, [owners[id(variable)] for variable in params]),
        list(map(_rebindable, params)),
        trainable,
        {f"{raw_name(variable)}:{i}": _rebindable(variable) for i, variable in enumerate(buffers)},
        call,
        {x.path: lambda x=x: x.assign(x.constraint(x)) for x in constrained},
        list(network._flatten_layers()),
        [functools.partial(getattr, variable, "trainable") for variable in params],
        functools.partial(untrained.finalize, network),
    ), params


def _runner() -> type[Runner]:
    if keras.backend.backend() == "jax":
        from optiframe_jax.networks.runner import JaxRunner

        return JaxRunner
    if keras.backend.backend() == "torch":
        from optiframe_torch.networks.runner import TorchRunner

        return TorchRunner
    from optiframe_keras.networks.runner import TfRunner

    return TfRunner


def _arguments(network: Any, inputs: Sequence[Array]) -> Sequence[Any]:
    """Several inputs go in as one list, unless `call` names a parameter for each."""
    names = list(inspect.signature(network.call).parameters)
    separate = len(names) > 1 and names[1] not in ("training", "mask", "kwargs")
    return inputs if len(inputs) == 1 or separate else [list(inputs)]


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
