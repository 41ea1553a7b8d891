"""flax modules, linen and NNX, as functions of their variables."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optiframe.base.ops import Array
from optiframe.base.trees import mapped
from optiframe.networks.adapter import Example, Networks, Standalone
from optiframe.networks.building import require_one_process
from optiframe.networks.runner import Batch, Called, Keywords, Parts
from optiframe_jax.describe import describe, named_leaves
from optiframe_jax.networks.runner import Cell, JaxRunner

# What each conventional argument of `__call__` is during training.
_MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def _is_module_of(network: Any, package: str) -> bool:
    return isinstance(network, getattr(sys.modules.get(package), "Module", ()))


class FlaxNetworks(Networks):
    def accepts(self, network: Any) -> bool:
        return _is_module_of(network, "flax.linen") or _is_module_of(network, "flax.nnx")

    def seeds(self, network: Any) -> bool:
        return not _is_module_of(network, "flax.nnx")

    def take_apart(self, network: Any, example: Example | None, seed: int) -> Parts | None:
        if _is_module_of(network, "flax.nnx"):
            return _nnx_parts(network)
        return None if example is None else _linen_parts(network, example, seed)

    def standalone(
        self, make: Callable[[], Any], example: Example, seed: int, dtype: str, device: Any
    ) -> Standalone:
        from flax import nnx

        require_one_process("jax", device)
        if dtype == "float64" and not jax.config.jax_enable_x64:
            raise ValueError("dtype: float64 needs jax.config.update('jax_enable_x64', True)")
        if not isinstance(network := make(), nnx.Module):
            raise TypeError(f"network: got {type(network)}, expected a flax NNX module")
        return _detached(network)

    def transformer(self, config: Any) -> Any:
        from optiframe_jax.networks import transformer_layers  # It needs flax.

        return transformer_layers.Network(config)


def _mode(network: Any, training: bool) -> dict[str, bool]:
    names = inspect.signature(network.__call__).parameters
    return {name: value == training for name, value in _MODE_FLAGS.items() if name in names}


def _parts(network: Any, params: Mapping[str, Cell], buffers: dict[str, Cell], call: Any) -> Parts:
    by_name = {x.name: x for x in describe({n: x.get_value() for n, x in params.items()})}
    infos, cells = [by_name[name] for name in params], list(params.values())
    return Parts(JaxRunner, network, infos, cells, [True] * len(cells), buffers, call)


def _linen_parts(network: Any, example: Example, seed: int) -> Parts:
    from flax import traverse_util

    # Outside jit, `init` keeps the order in which the layers declared their variables.
    inputs = mapped(jnp.asarray, example)
    variables = network.init(jax.random.key(seed), *inputs, **_mode(network, False))
    cells = {path: Cell(x) for path, x in traverse_util.flatten_dict(variables).items()}
    param_paths = [path for path in cells if path[0] == "params"]
    buffer_paths = [path for path in cells if path[0] != "params"]
    collections = sorted({path[0] for path in buffer_paths})

    def call(
        params: Sequence[Array],
        buffers: Sequence[Array],
        batch: Batch,
        training: bool,
        options: Keywords,
    ) -> Called:
        flat = dict(zip(param_paths + buffer_paths, [*params, *buffers], strict=True))
        outputs, changed = network.apply(
            traverse_util.unflatten_dict(flat),
            *batch.inputs,
            rngs={"params": jax.random.key(batch.seed)},  # flax's other streams fall back on it.
            mutable=collections if training else [],
            **_mode(network, training) | dict(options),
        )
        flat |= traverse_util.flatten_dict(changed)
        return Called(outputs, [flat[path] for path in buffer_paths])

    params = {"/".join(path[1:]): cells[path] for path in param_paths}
    buffers = {
        "/".join([*path[1:-1], f"{path[0]}:{path[-1]}"]): cells[path] for path in buffer_paths
    }
    return _parts(network, params, buffers, call)


def _nnx_parts(network: Any) -> Parts:
    from flax import nnx

    network.eval()
    found = dict(nnx.to_flat_state(nnx.state(network)))
    paths = sorted(found, key=lambda path: list(_declared_positions(network, path)))
    noise = [path for path in paths if isinstance(found[path], nnx.RngKey)]
    held = [p for p in paths if isinstance(found[p], nnx.Variable)]
    param_paths = [path for path in held if isinstance(found[path], nnx.Param)]
    buffer_paths = [p for p in held if not isinstance(found[p], (nnx.Param, nnx.RngState))]

    def call(
        params: Sequence[Array],
        buffers: Sequence[Array],
        batch: Batch,
        training: bool,
        options: Keywords,
    ) -> Called:
        values = dict(zip(param_paths + buffer_paths, [*params, *buffers], strict=True))
        for number, path in enumerate(noise):
            values[path] = jax.random.fold_in(jax.random.key(batch.seed), number)
        given = {
            path: x.replace(values[path]) if path in values else x for path, x in found.items()
        }
        # The graph holds the layers' Python attributes, which may have changed since the last call.
        module = nnx.merge(nnx.graphdef(network), nnx.from_flat_state(given), copy=True)
        (module.train if training else module.eval)()
        outputs = module(*batch.inputs, **_mode(module, training) | dict(options))
        after = dict(nnx.to_flat_state(nnx.state(module)))
        return Called(outputs, [after[path].get_value() for path in buffer_paths])

    params, buffers = (
        {"/".join(map(str, path)): functools.reduce(_child, path, network) for path in group}
        for group in (param_paths, buffer_paths)
    )
    parts = _parts(network, params, buffers, call)
    parts.layers = [node for _, node in nnx.iter_graph(network) if isinstance(node, nnx.Module)]
    return parts


def _detached(network: Any) -> Standalone:
    """All of an NNX module's arrays in cells of their own, so that the module stays as it is."""
    from flax import nnx

    network.eval()
    kinds = (nnx.Param, nnx.RngState, ...)
    graph, trained, noise, others = nnx.split(network, *kinds)
    params, buffers = (
        {name: Cell(jnp.asarray(x)) for name, x in named_leaves(state).items()}
        for state in (trained, others)
    )

    def merged(values: Sequence[Array], statistics: Sequence[Array], seed: Array = None) -> Any:
        streams = jax.tree.leaves(noise)
        if seed is not None:
            keys = zip(jax.random.split(jax.random.key(seed), len(streams)), streams, strict=True)
            streams = [k if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x for k, x in keys]
        pairs = ((trained, values), (noise, streams), (others, statistics))
        return nnx.merge(graph, *(jax.tree.structure(x).unflatten(new) for x, new in pairs))

    def call(
        values: Sequence[Array],
        statistics: Sequence[Array],
        batch: Batch,
        training: bool,
        options: Keywords,
    ) -> Called:
        module = merged(values, statistics, batch.seed if training else None)
        (module.train if training else module.eval)()
        outputs = module(*batch.inputs, **dict(options))
        after = named_leaves(nnx.state(module, *kinds)[-1])
        return Called(outputs, [jnp.asarray(after[name]) for name in buffers])

    def view() -> Any:
        arrays = ([cell.get_value() for cell in cells.values()] for cells in (params, buffers))
        return nnx.clone(merged(*arrays))

    cells = list(params.values())
    parts = Parts(JaxRunner, network, describe(trained), cells, [True] * len(cells), buffers, call)
    return Standalone(parts, lambda: buffers, view)


def _child(node: Any, key: Any) -> Any:
    is_attribute = isinstance(key, str) and not isinstance(node, Mapping)
    return getattr(node, key) if is_attribute else node[key]


def _declared_positions(node: Any, path: Sequence[Any]) -> Iterator[int]:
    """NNX sorts attributes by name, but the flat weights follow the order of declaration."""
    for key in path:
        if isinstance(key, int) and not isinstance(node, Mapping):
            yield key
        else:
            yield list(node if isinstance(node, Mapping) else vars(node)).index(key)
        node = _child(node, key)
