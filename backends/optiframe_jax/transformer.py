"""Training a Decision Transformer's flax NNX network."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from optiframe.ops import Array
from optiframe.optimizer import Optimizer
from optiframe.spec import Spec
from optiframe.transformer import learner
from optiframe.transformer.batch import Batch
from optiframe.transformer.config import Config
from optiframe_jax.describe import describe, named_leaves
from optiframe_jax.transformer_network import Network


class Learner(learner.Learner):
    """Walking an NNX model costs more than a small step, so the arrays are held outside it."""

    def __init__(
        self, config: Config, spec: Spec, factory: learner.NetworkFactory | None, device: Any
    ) -> None:
        learner.refuse_torch_options("jax", device)
        if config.dtype == "float64" and not jax.config.jax_enable_x64:
            raise ValueError("dtype: float64 needs jax.config.update('jax_enable_x64', True)")
        network = (factory or Network)(config)
        if not isinstance(network, nnx.Module):
            raise TypeError(f"network: got {type(network)}, expected a flax NNX module")
        self._discrete = config.discrete
        network.train()
        self._training = nnx.graphdef(network)
        network.eval()
        self._evaluating, params, self._random, self._others = nnx.split(
            network, nnx.Param, nnx.RngState, ...
        )
        self._structure = jax.tree.structure(params)
        infos = learner.portable(describe(params))
        self._names = [info.name for info in infos]
        arrays = dict(zip(self._names, jax.tree.leaves(params), strict=True))
        infos = sorted(infos, key=lambda info: info.name)  # As JAX does.
        self.optimizer = Optimizer._described(spec, arrays, infos)
        self._gradients = jax.jit(jax.value_and_grad(self._loss, has_aux=True))
        self._outputs = jax.jit(lambda params, others, x: self._merged(params, others)(x))

    @property
    def network(self) -> nnx.Module:
        """A copy with the current weights."""
        return nnx.clone(self._merged(self.optimizer.params, self._others))

    def update(self, inputs: Batch, weights: np.ndarray, seed: int) -> float:
        (loss, others), grads = self._gradients(
            self.optimizer.params, self._others, inputs._asdict(), weights, seed
        )
        self.optimizer.step(grads)
        self._others = others
        return float(loss)

    def forward(self, inputs: Batch) -> np.ndarray:
        return np.array(self._outputs(self.optimizer.params, self._others, inputs._asdict()))

    def buffers(self) -> dict[str, np.ndarray]:
        return {name: np.array(x) for name, x in named_leaves(self._others).items()}

    def set_buffers(self, buffers: Mapping[str, np.ndarray]) -> None:
        held = named_leaves(self._others)
        arrays = [jnp.asarray(buffers[name], jnp.result_type(x)) for name, x in held.items()]
        self._others = jax.tree.structure(self._others).unflatten(arrays)

    def _merged(self, params: Mapping[str, Array], others: Any, seed: Array = None) -> nnx.Module:
        """The network in evaluation mode or, given a seed for its dropout, in training mode."""
        state = self._structure.unflatten(params[name] for name in self._names)
        streams, structure = jax.tree.flatten(self._random)
        if seed is not None:
            keys = jax.random.split(jax.random.key(seed), len(streams))
            streams = [
                key if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
                for key, x in zip(keys, streams, strict=True)
            ]
        graph = self._evaluating if seed is None else self._training
        # A round trip makes new variables, which this trace may change.
        return nnx.merge(
            graph, state, structure.unflatten(streams), jax.tree.map(lambda x: x, others)
        )

    def _loss(
        self, params: Any, others: Any, inputs: dict[str, Any], weights: Array, seed: Array
    ) -> tuple[Array, Any]:
        network = self._merged(params, others, seed)
        outputs, actions = network(inputs), inputs["actions"]
        if self._discrete:
            losses = optax.softmax_cross_entropy_with_integer_labels(outputs, actions)
        else:
            losses = optax.squared_error(outputs, actions).sum(-1)
        return jnp.sum(losses * weights), nnx.split(network, nnx.Param, nnx.RngState, ...)[3]
