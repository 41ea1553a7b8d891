"""The buffers of a Keras model or a `tf.Module`, and their averages."""

import contextlib
import importlib
from collections.abc import Mapping
from typing import Any

from optiframe.base.ops import Array, Ops
from optiframe.state.buffer_storage import BufferStorage, Named, is_numeric
from optiframe_keras.state.variables import read, write


class KerasBuffers(BufferStorage):
    def __init__(self, source: Any, variables: Mapping[str, Any], xp: Ops) -> None:
        super().__init__(source)
        self._variables = {name: x for name, x in variables.items() if is_numeric(x)}
        self._xp = xp

    def read(self) -> Named:
        return {name: read(variable) for name, variable in self._variables.items()}

    def write(self, values: Mapping[str, Array]) -> None:
        for name, value in values.items():
            write(self._xp, self._variables[name], value)


class TfBuffers(KerasBuffers):
    """The averages are variables, which a traced step reads and assigns."""

    def read_averages(self, buffers: Mapping[str, Array]) -> Named:
        return {name: read(x) for name, x in super().read_averages(buffers).items()}

    def write_averages(self, values: Mapping[str, Array]) -> None:
        tf = importlib.import_module("tensorflow")
        for name, value in values.items():
            if name in self.averages:
                self.averages[name].assign(value)
            else:
                self.averages[name] = tf.Variable(value, trainable=False)

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        return importlib.import_module("tensorflow").init_scope()
