"""The buffers of an NNX model or of a network's cells, and their averages."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from optiframe.base.ops import Array
from optiframe.state.buffer_storage import BufferStorage, Named, is_numeric
from optiframe_jax import ops
from optiframe_jax.state import untrained


class JaxBuffers(BufferStorage):
    def __init__(self, source: Any, variables: Mapping[str, Any]) -> None:
        super().__init__(source)
        self._variables = variables

    def read(self) -> Named:
        values = {name: variable.get_value() for name, variable in self._variables.items()}
        arrays = {name: jnp.asarray(x) for name, x in values.items() if untrained.is_numeric(x)}
        return {name: x for name, x in arrays.items() if is_numeric(x)}

    def write(self, values: Mapping[str, Array]) -> None:
        for name, value in values.items():
            variable = self._variables[name]
            variable.set_value(ops.like(value, jnp.asarray(variable.get_value())))


def of_nnx(nnx: Any, model: Any) -> dict[str, Any]:
    """The model's variables but its parameters, its random state and what a call has sown."""
    others = (nnx.Param, nnx.RngState, nnx.Intermediate)
    return {
        "/".join(map(str, path)): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Variable) and not isinstance(node, others)
    }
