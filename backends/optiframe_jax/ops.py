"""The array interface on JAX."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from optiframe.base.halves import HALVES
from optiframe.base.ops import NUMPY, Array, Ops, known
from optiframe.errors import SpecError
from optiframe_jax import host


@jax.custom_jvp
def _root(x: Array) -> Array:
    return jnp.sqrt(x)


@_root.defjvp
def _root_slope(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The slope at 0 is taken as 0. An infinite one turns a zero gradient's meta-gradient NaN."""
    (x,), (change,) = primals, tangents
    return _root(x), change * jnp.where(x == 0, 0, 0.5 / _root(jnp.where(x == 0, 1, x)))


_traced_once = jax.jit(_root, inline=True)
_add_scaled = jax.jit(NUMPY.add_scaled)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_slope_one(rounding: Callable[..., Array], x: Array, *others: Array) -> Array:
    """Round `x` with a slope of 1, as a cast does, so that meta-gradients pass through."""
    return rounding(x, *others)


_with_slope_one.defjvp(lambda rounding, primals, tangents: (rounding(*primals), tangents[0]))


@jax.custom_jvp
def _without_slope(x: Array) -> Array:
    return x


@_without_slope.defjvp
def _refuse_slope(primals: Any, tangents: Any) -> NoReturn:
    raise SpecError(
        "precision.state: a gradient cannot pass through 8bit, since its codes are whole numbers. "
        "To differentiate through the optimizer's steps, use bfloat16 or float32."
    )


def _product(a: Array, b: Array) -> Array:
    """A rule that has rounded its operands to 16 bits wants the fast product."""
    return jnp.matmul(a, b, precision="default" if a.dtype.itemsize < 4 else "highest")


@jax.custom_jvp
def _eigh_in_float64(x: Array) -> tuple[Array, Array]:
    with jax.enable_x64(True):
        values, vectors = jnp.linalg.eigh(x.astype(jnp.float64))
        return values.astype(x.dtype), vectors.astype(x.dtype)


@_eigh_in_float64.defjvp
def _eigh_slope(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """In the matrix's own dtype, since JAX would derive its float64 slope outside x64 mode."""
    (x,), (change,) = primals, tangents
    values, vectors = _eigh_in_float64(x)
    turned = _product(vectors.mT, _product((change + change.mT) / 2, vectors))
    eye = jnp.eye(x.shape[-1], dtype=x.dtype)
    mixing = (1 - eye) / (values[..., None, :] - values[..., None] + eye)
    return (values, vectors), (jnp.linalg.diagonal(turned), _product(vectors, mixing * turned))


def _on_gpu() -> bool:
    return bool(jax.default_backend() == "gpu")


def is_compiling() -> bool:
    return isinstance(jnp.zeros(1), jax.core.Tracer)


class JaxOps(Ops):
    """Scalars are float64 in x64 mode and float32 otherwise, so each trace needs a new `JaxOps`."""

    lib = jnp
    fuses = True

    def __init__(self) -> None:
        self.wide = jax.dtypes.canonicalize_dtype(jnp.float64)
        self.integer = jax.dtypes.canonicalize_dtype(jnp.int64)
        self.narrow = self.integer.itemsize < 8
        self._complements: dict[int, tuple[Array, Array]] = {}

    def sqrt(self, x: Array) -> Array:
        return math.sqrt(x) if known(x) else _traced_once(x)

    def complement(self, x: Array) -> Array:
        return self._complements[id(x)][1] if id(x) in self._complements else 1 - x

    def with_complement(self, x: Array, complement: Array) -> None:
        self._complements[id(x)] = x, complement  # Holding `x` stops its id from being reused.

    def detached(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)

    def bitcast(self, x: Array, dtype: Any) -> Array:
        return jax.lax.bitcast_convert_type(x, dtype)

    def round_bfloat16(self, x: Array) -> Array:
        return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)

    def round_float16(self, x: Array) -> Array:
        # `reduce_precision` would flush the subnormals.
        return _with_slope_one(super().round_float16, x)

    def as_stored(self, x: Array, like: Array, half: str | None) -> Array:
        # On a GPU, XLA drops a cast to 16 bits and back, so a later stage would see all digits.
        return self.cast(HALVES[half].rounded(self, x) if half else x, like)

    def dither_bfloat16(self, x: Array, dither: Array) -> Array:
        return _with_slope_one(super().dither_bfloat16, x, dither)

    def to_level(self, x: Array, dither: Array) -> Array:
        return super().to_level(_without_slope(x), dither)

    def readable(self, x: Array) -> Array:
        return None if isinstance(x, jax.core.Tracer) else np.asarray(x)

    def unstack(self, x: Array) -> Sequence[Array]:
        return jnp.unstack(x, axis=-1)

    def row(self, matrix: Array, index: Array) -> Array:
        first = jax.lax.index_in_dim(jax.lax.optimization_barrier(index), 0, keepdims=False)
        return jax.lax.dynamic_index_in_dim(matrix, first, 0, False, allow_negative_indices=False)

    def signature(self, arguments: Any) -> Any:
        return tuple(map(jax.typeof, jax.tree.leaves(arguments)))

    def traced_once(self, function: Callable[..., Any], arguments: Any) -> Callable[..., Any]:
        """Jit `function` only inside compiled code, since an eager step would compile it anew."""
        return jax.jit(function) if is_compiling() else function

    def over_slices(
        self, function: Callable[..., tuple[Array, ...]], arrays: Sequence[Array], at_once: bool
    ) -> Sequence[Array]:
        if at_once:
            return list(jax.vmap(functools.partial(function, self))(*arrays))
        return list(jax.lax.map(lambda slices: function(self, *slices), arrays))

    def branch(self, flag: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return jax.lax.cond(flag, then, otherwise)

    def loop(self, goes_on: Callable[[Any], Array], body: Callable[[Any], Any], start: Any) -> Any:
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(start)):
            return super().loop(goes_on, body, start)
        return jax.lax.while_loop(goes_on, body, jax.tree.map(jnp.asarray, start))

    def sum_squares(self, x: Array) -> Array:
        # XLA would share `x * x` with a rule's own, and so write it to memory.
        return jnp.sum(jnp.square(jax.lax.optimization_barrier(x)))

    def can_join(self, vector: Array) -> bool:
        """Joining sharded vectors would gather them, or on an explicit mesh be refused."""
        return jax.device_count() == 1 and jax.typeof(vector).sharding.mesh.empty

    def has_exact_products(self, x: Array) -> bool:
        return True  # `executor.step` runs under `full_products`.

    def add_scaled_into(self, out: Array | None, a: Array, b: Array, scale: float) -> Array:
        return _add_scaled(a, b, scale)  # Outside `jit`, the operators would take two passes.

    def eigh(self, x: Array) -> tuple[Array, Array]:
        """In float32, a GPU's solver mixes the vectors of close eigenvalues, which SOAP keeps."""
        if x.dtype != jnp.float32 or not _on_gpu():
            return super().eigh(x)
        values, vectors = self.decomposed(_eigh_in_float64, x)
        return values, vectors

    def gram(self, x: Array) -> Array:
        return _product(x, x.T)

    def add_product(self, beta: Array, x: Array, alpha: Array, a: Array, b: Array) -> Array:
        return beta * x + alpha * _product(a, b)

    def elements(self, x: Array, shape: tuple[int, ...], positions: np.ndarray) -> Array:
        """Index each axis separately, since flattening a sharded array would gather it."""
        if not shape:
            return jnp.repeat(x[..., None], len(positions), -1)
        at, sharding = x.at[(..., *np.unravel_index(positions, shape))], jax.typeof(x).sharding
        if not any(sharding.spec):
            return at.get(mode="promise_in_bounds", wrap_negative_indices=False)
        lead = jax.P(*tuple(sharding.spec)[: x.ndim - len(shape)])
        return at.get(out_sharding=jax.NamedSharding(sharding.mesh, lead))

    def full(self, shape: Sequence[int] | None, value: float, like: Array) -> Array:
        if shape is None:
            return jnp.full_like(like, value, dtype=like.dtype)  # Keeps the sharding.
        return jnp.full(tuple(shape), value, like.dtype)

    def copy(self, x: Array) -> Array:
        return jnp.array(x, dtype=x.dtype, copy=True)

    def call(self, function: Callable[[Any], Any], index: Array) -> Array:
        if known(index):
            return float(function(index))
        try:
            return jnp.asarray(function(index), self.wide)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            # The function is plain Python, so it is called when the compiled step runs.
            return host.elementwise(
                lambda n: NUMPY.call(function, n).astype(self.wide), index, self.wide
            )


def like(new: Array, old: Array) -> Array:
    """A copy of `new` with the dtype of `old` and, if `old` is committed, its sharding."""
    copy = jnp.array(new, jnp.result_type(old), copy=True)
    placed = not isinstance(old, jax.core.Tracer) and getattr(old, "committed", False)
    return jax.device_put(copy, old.sharding) if placed else copy


def full_products() -> contextlib.AbstractContextManager[None]:
    """Unless asked, a GPU multiplies float32 matrices in TF32, and a TPU in bfloat16."""
    asked: contextlib.AbstractContextManager[None] = jax.default_matmul_precision("highest")
    return asked


@contextlib.contextmanager
def precision(dtype: str) -> Iterator[None]:
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", dtype == "float64")
    try:
        with full_products():
            yield
    finally:
        jax.config.update("jax_enable_x64", before)
