"""The parity check on JAX: its built-in network, and the watching of a user's layers.

Those of a linen model are watched through its interceptor, and those of NNX through subclasses.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optiframe.backend import Driver
from optiframe.backend.observing import Layer, Loss, Observer, Tap, Trace, settings_of
from optiframe.base.ops import to_numpy
from optiframe.parity import task
from optiframe_jax import ops
from optiframe_jax.describe import named_leaves

_SETTINGS = {
    **dict.fromkeys(("epsilon", "eps"), "epsilon"),
    **dict.fromkeys(("feature_group_count", "num_groups"), "groups"),
    **{name: name for name in ("momentum", "padding", "rate")},
    "kernel_size": "window",
    "strides": "stride",
    "kernel_dilation": "dilation",
    "num_heads": "heads",
}
_STATISTICS = ("mean", "var")


@contextlib.contextmanager
def network(weights: task.Weights, dtype: str) -> Iterator[tuple[Any, Callable[..., Any]]]:
    with ops.precision(dtype):
        yield {name: jnp.asarray(x, dtype) for name, x in weights.items()}, _loss


@jax.jit
def _loss(w: Any, x: Any, y: Any) -> Any:
    import optax  # Keras on JAX uses this module too, and does not need optax.

    hidden = x @ w["hidden/kernel"] + w["hidden/bias"]
    normal = jax.nn.standardize(hidden, epsilon=task.NORM_EPS)
    active = jnp.tanh(normal * w["norm/scale"] + w["norm/bias"])
    return optax.softmax_cross_entropy(active @ w["head/kernel"] + w["head/bias"], y).mean()


class JaxTrace(Trace):
    """Callbacks give the values, since inside `grad`, `vmap` or `remat` an array has none yet."""

    was_staged = False
    """Whether a callback went into a jaxpr, which `jax.checkpoint` keeps for the next call."""

    def close(self) -> None:
        jax.effects_barrier()
        super().close()

    def is_array(self, x: Any) -> bool:
        return isinstance(x, jax.Array) and any(
            jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer)
        )

    def read(self, x: Any, tap: Tap) -> None:
        def keep(value: Any) -> None:
            if not (self.is_closed and tap.arrays):  # `remat` computes it again for the gradient.
                tap.arrays.append(np.array(to_numpy(value)))

        jax.debug.callback(keep, x)
        self.was_staged |= not tap.arrays

    def followed(self, x: Any, tap: Tap, is_output: bool) -> Any:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x

        def forward(x: Any) -> tuple[Any, None]:
            tap.expects_gradient = True
            return x, None

        def backward(_: None, gradient: Any) -> tuple[Any]:
            jax.debug.callback(lambda x: tap.gradients.append(np.array(to_numpy(x))), gradient)
            return (gradient,)

        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(forward, backward)
        return identity(x)


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Turns jit off, or a jitted function would not be traced again or would keep callbacks."""
    with jax.disable_jit():
        yield
    jax.effects_barrier()


def precision_now() -> Callable[[], contextlib.AbstractContextManager[None]]:
    dtype = "float64" if jax.config.jax_enable_x64 else "float32"
    return functools.partial(ops.precision, dtype)


class FlaxObserver(Observer):
    def __init__(self, driver: Driver) -> None:
        super().__init__(driver)
        self._precision = precision_now()

    def undisturbed(self) -> contextlib.AbstractContextManager[None]:
        return self._precision()

    @contextlib.contextmanager
    def observing(self, loss: Loss) -> Iterator[tuple[Loss, Trace | None]]:
        trace = JaxTrace()
        try:
            with self._watching(loss, trace) as result:
                yield result
        finally:
            if trace.was_staged:
                jax.clear_caches()

    @contextlib.contextmanager
    def _watching(self, loss: Loss, trace: Trace) -> Iterator[tuple[Loss, Trace | None]]:
        model = self.driver.params
        names = [info.name for info in self.driver.plan.infos if not info.is_statistic]
        nnx, linen = sys.modules.get("flax.nnx"), sys.modules.get("flax.linen")
        if nnx and isinstance(model, nnx.Module):
            with uncompiled(), contextlib.ExitStack() as stack:
                for path, module in nnx.iter_graph(model):
                    if isinstance(module, nnx.Module) and callable(module):
                        layer = _described("/".join(map(str, path)), module, names)
                        stack.enter_context(_subclassed(module, layer, trace))
                yield loss, trace
        elif linen:

            def intercepted(params: Any, *batch: Any) -> Any:
                with linen.intercept_methods(_Interceptor(params, names, trace)):
                    return loss(params, *batch)

            with uncompiled():
                yield intercepted, trace
        else:
            yield loss, None


def _described(name: str, module: Any, names: Sequence[str]) -> Layer:
    settings = settings_of(module, _SETTINGS)
    if "momentum" in settings:
        settings["decay"] = settings["momentum"]
    params = [x for x in names if not name or x.startswith(f"{name}/")]
    return Layer(name, type(module).__name__, params, settings)


@contextlib.contextmanager
def _subclassed(module: Any, layer: Layer, trace: Trace) -> Iterator[None]:
    """Gives this one module a subclass that reports its calls, for a while.

    NNX has no hooks, and its transforms remake each module from its class and attributes.
    """
    cls: Any = type(module)

    def observed(self: Any, *args: Any, **kwargs: Any) -> Any:
        def statistics() -> dict[str, Any]:
            held: dict[str, Any] = {key: getattr(self, key, None) for key in _STATISTICS}
            return {key: x[...] for key, x in held.items() if hasattr(x, "get_metadata")}

        call, args, kwargs = trace.enter(layer, args, kwargs, statistics)
        return trace.leave(call, cls.__call__(self, *args, **kwargs))

    members = {"__call__": functools.wraps(cls.__call__)(observed), "__module__": cls.__module__}
    object.__setattr__(module, "__class__", type(cls)(cls.__name__, (cls,), members))
    try:
        yield
    finally:
        object.__setattr__(module, "__class__", cls)


class _Interceptor:
    """Reports linen's calls. A loss may apply several modules, each to a part of the tree."""

    def __init__(self, params: Any, names: Sequence[str], trace: Trace) -> None:
        self._by_identity = {id(x): name for name, x in named_leaves(params).items()}
        self._names, self._trace = names, trace
        self._open: list[tuple[Any, str | None]] = []
        """The modules that are running, each with the place of its root in the tree."""

    def __call__(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        is_inner = self._open and self._open[-1][0] is module  # As by `super().__call__`.
        if context.method_name != "__call__" or module.scope is None or is_inner:
            return method(*args, **kwargs)
        root = self._root(module)
        self._open.append((module, root))
        try:
            if root is None:
                return method(*args, **kwargs)
            layer = _described("/".join(filter(None, (root, *module.path))), module, self._names)
            call, args, kwargs = self._trace.enter(layer, args, kwargs, lambda: _statistics(module))
            return self._trace.leave(call, method(*args, **kwargs))
        finally:
            self._open.pop()

    def _root(self, module: Any) -> str | None:
        """The module's root in the tree, or None if its parameters are not the network's."""
        if self._open and self._open[-1][1] is not None and module.path:
            return self._open[-1][1]
        held = named_leaves(module.variables.get("params", {}))
        ends = {"/".join((*module.path, name)): x for name, x in held.items()}
        for end, leaf in ends.items():
            if (name := self._by_identity.get(id(leaf), "")).endswith(end):
                return name.removesuffix(end).rstrip("/")
        # A loss may have cast or mapped the arrays. Then only their names can tell.
        roots = [
            {x.removesuffix(end).rstrip("/") for x in self._names if f"/{x}".endswith(f"/{end}")}
            for end in ends
        ]
        common = set.intersection(*roots) if roots else set()
        return common.pop() if len(common) == 1 else None


def _statistics(module: Any) -> Mapping[str, Any]:
    held = module.variables.get("batch_stats", {})
    return {key: held[key] for key in _STATISTICS if key in held}
