"""Keras 3 models as approximators, on whichever framework Keras runs."""

import contextlib
import importlib
import inspect
import random
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from optiframe.approximators.adapter import Batch, Called, Options, Parts
from optiframe.approximators.building import Example
from optiframe.ops import Array
from optiframe_keras.describe import describe, raw_name

_RUNNERS = {
    "tensorflow": ("optiframe_keras.network_runner", "TfRunner"),
    "jax": ("optiframe_jax.network_runner", "JaxRunner"),
    "torch": ("optiframe_torch.network_runner", "TorchRunner"),
}
_DRAWS_PER_GENERATOR = 2**16


def accepts(network: Any) -> bool:
    return isinstance(network, keras.layers.Layer) and hasattr(network, "stateless_call")


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Initializers without a seed take one from Python's generator."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


class _Cell:
    """A Keras variable as the JAX runner reads and writes it."""

    def __init__(self, variable: Any) -> None:
        self.get_value, self.set_value = lambda: variable.value, variable.assign
        self.shape = variable.shape


def take_apart(network: Any, example: Example | None, seed: int) -> Parts | None:
    if not (network.built and network.weights):
        if example is None:
            return None
        inputs = [keras.ops.convert_to_tensor(x) for x in example]
        network(*_arguments(network, inputs))

    # `trainable = False` leaves a kernel among its layer's trainable variables, unlike a moving
    # mean. Keras has no public way to tell the two apart, or to list the layers of a layer.
    owners = {
        id(variable): type(layer).__name__
        for layer in network._flatten_layers()
        for variable in layer._trainable_variables
    }
    params = [variable for variable in network.weights if id(variable) in owners]
    buffers = [variable for variable in network.weights if id(variable) not in owners]
    weights = set(map(id, network.weights))
    noise = [v for v in network.variables if id(v) not in weights and "seed_generator" in v.name]
    if constrained := [variable.path for variable in params if variable.constraint is not None]:
        raise ValueError(f"{constrained[0]} has a constraint, which approximators do not apply")

    def call(
        values: Sequence[Array],
        statistics: Sequence[Array],
        batch: Batch,
        training: bool,
        options: Options,
    ) -> Called:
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

    framework = keras.backend.backend()
    module, name = _RUNNERS[framework]
    held = _Cell if framework == "jax" else lambda variable: variable.value
    return Parts(
        getattr(importlib.import_module(module), name),
        network,
        describe(params, [owners[id(variable)] for variable in params]),
        [held(variable) for variable in params],
        [variable.trainable for variable in params],
        {f"{raw_name(variable)}:{i}": held(variable) for i, variable in enumerate(buffers)},
        call,
    )


def _arguments(network: Any, inputs: Sequence[Array]) -> Sequence[Any]:
    """Several inputs go in as one list, unless `call` names a parameter for each."""
    names = list(inspect.signature(network.call).parameters)
    separate = len(names) > 1 and names[1] not in ("training", "mask", "kwargs")
    return inputs if len(inputs) == 1 or separate else [list(inputs)]
