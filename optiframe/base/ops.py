"""The array interface that rules, schedules and the chain are written against.

Arithmetic and comparisons use Python's operators; all else is a method of `Ops`. Each method
also takes plain Python numbers and then answers with one, so a value that is known before a
step is traced stays known, and a branch on it costs nothing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optiframe.base import newton_schulz

Array = Any
"""An array of the running framework, a symbol that is being traced, or a Python number."""

_PLAIN = frozenset((bool, int, float))


def known(value: Array) -> bool:
    """Whether `value` is a Python number, on which Python may branch."""
    return type(value) in _PLAIN


def known_zero(value: Array) -> bool:
    """Whether `value` is certain to be 0 or False."""
    return type(value) in _PLAIN and not value


def to_numpy(value: Array) -> np.ndarray:
    """Any framework's array or variable in NumPy, maybe without a copy; bfloat16 as float32."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def axes_of(x: Array, axis: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes of a reduction, in order and counted from the first."""
    rank = len(x.shape)
    if axis is None:
        return tuple(range(rank))
    return tuple(sorted(range(rank)[at] for at in ([axis] if isinstance(axis, int) else axis)))


def _unary(name: str, plain: Callable[[Any], Any]) -> Callable[["Ops", Array], Array]:
    def method(self: "Ops", x: Array) -> Array:
        return plain(x) if type(x) in _PLAIN else self._apply(name, x)

    return method


def _binary(name: str, plain: Callable[[Any, Any], Any]) -> Callable[["Ops", Array, Array], Array]:
    def method(self: "Ops", a: Array, b: Array) -> Array:
        if type(a) in _PLAIN and type(b) in _PLAIN:
            return plain(a, b)
        return self._apply(name, *self._lift_pair(a, b))

    return method


class Ops:
    """Array operations, here on NumPy. A backend overrides what its framework spells otherwise."""

    lib: Any = np
    wide: Any = np.float64
    """The dtype of per-step scalars."""
    integer: Any = np.int64
    """The dtype of counters. Code may rely on 32 bits only."""

    narrow = False
    """Whether `wide` and `integer` have only 32 bits."""
    branches = True
    """Whether `cond` is worth its cost just to spare a pass over some arrays."""
    fuses = False
    """Whether a compiler will fuse the operations, and reuse the slots' memory if it can."""

    # Element-wise.
    sqrt = _unary("sqrt", math.sqrt)
    abs = _unary("abs", abs)
    sign = _unary("sign", lambda x: float((x > 0) - (x < 0)))
    exp = _unary("exp", math.exp)
    expm1 = _unary("expm1", math.expm1)
    log = _unary("log", math.log)
    log1p = _unary("log1p", math.log1p)
    cos = _unary("cos", math.cos)
    tanh = _unary("tanh", math.tanh)
    floor = _unary("floor", lambda x: float(math.floor(x)))
    isfinite = _unary("isfinite", math.isfinite)
    logical_not = _unary("logical_not", lambda x: not x)
    maximum = _binary("maximum", max)
    minimum = _binary("minimum", min)

    def power(self, base: Array, exponent: Array) -> Array:
        if type(base) in _PLAIN and type(exponent) in _PLAIN:
            try:
                return float(base) ** exponent
            except OverflowError:
                return math.inf
        if known(exponent) and exponent == 0.5:
            return self.sqrt(base)
        return self._apply("power", *self._lift_pair(base, exponent))

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        if type(condition) in _PLAIN:
            return a if condition else b
        return self._apply("where", condition, *self._lift_pair(a, b))

    def both(self, a: Array, b: Array) -> Array:
        """Logical and."""
        if type(a) in _PLAIN:
            return b if a else False
        if type(b) in _PLAIN:
            return a if b else False
        return self._apply("logical_and", a, b)

    def complement(self, x: Array) -> Array:
        """1 - x, which for a setting keeps its digits even where `wide` has 32 bits."""
        return 1 - x

    def lerp(self, a: Array, b: Array, weight: Array) -> Array:
        return a + weight * (b - a)

    def finite_or_zero(self, x: Array) -> Array:
        return self.where(self.abs(x) < math.inf, x, 0.0)

    def add_scaled(self, a: Array, b: Array, scale: Array) -> Array:
        return a + scale * b

    def add_scaled_into(self, out: Array | None, a: Array, b: Array, scale: float) -> Array:
        """`add_scaled`, whose result may take the memory of `out`."""
        return a + b if scale == 1 else a - b if scale == -1 else a + scale * b

    def norm(self, x: Array) -> Array:
        """The 2-norm over all elements."""
        return self.sqrt(self.sum_squares(x))

    def rms(self, x: Array) -> Array:
        """The root of the mean square over all elements."""
        return self.norm(x) / math.sqrt(math.prod(x.shape) or 1)

    # Shapes and linear algebra.
    def sum_squares(self, x: Array) -> Array:
        return self.sum(x * x)

    def can_join(self, vector: Array) -> bool:
        """Whether it pays to concatenate a short vector with others, and to sum them at once."""
        return False

    def inner(self, a: Array, b: Array) -> Array:
        """The inner product of two vectors."""
        return self.sum(a * b)

    def sum(self, x: Array, axis: int | tuple[int, ...] | None = None) -> Array:
        """The sum of all elements, or along `axis`, which is kept with length 1."""
        return self.lib.sum(x, axis=axis, keepdims=axis is not None)

    def mean(self, x: Array, axis: int | tuple[int, ...] | None = None) -> Array:
        """The mean of all elements, or along `axis`, which is kept with length 1."""
        return self.sum(x, axis) / (math.prod(x.shape[at] for at in axes_of(x, axis)) or 1)

    def max(self, x: Array, axes: int | tuple[int, ...] | None = None) -> Array:
        """The largest element, or the maximum along `axes`, which are kept with length 1."""
        return self.lib.max(x, axis=axes, keepdims=axes is not None)

    def total(self, x: Array) -> Array:
        """The sum of the elements of `x`, over all the parameters that the rule or stage has."""
        raise TypeError("xp.total works only in a rule's update, and a stage's gradient or change")

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        return self.lib.reshape(x, tuple(shape))

    def transpose(self, x: Array, axes: Sequence[int] = (1, 0)) -> Array:
        return self.lib.transpose(x, tuple(axes))

    def take(self, x: Array, indices: Array, axis: int = 0) -> Array:
        return self.lib.take(x, indices, axis=axis)

    def add_product(self, beta: Array, x: Array, alpha: Array, a: Array, b: Array) -> Array:
        """beta x + alpha a @ b"""
        return beta * x + alpha * (a @ b)

    def add_product_to_slot(
        self, beta: Array, slot: Array, alpha: Array, a: Array, b: Array
    ) -> Array:
        """`add_product` for a slot's new value. The result may reuse the old slot's memory."""
        return self.add_product(beta, slot, alpha, a, b)

    def gram(self, x: Array) -> Array:
        """The products of a matrix's rows with each other."""
        return x @ self.transpose(x)

    def quadratic(self, x: Array, a: Array, b: Array, c: Array) -> Array:
        """a I + b x + c x @ x"""
        ones = self.full(x.shape[:1], 1.0, x)
        return self.add_product(b, x, c, x, x) + self.diagonal_matrix(a * ones)

    def eye(self, size: int, like: Array) -> Array:
        """The identity matrix, with the dtype and device of `like`."""
        return self.diagonal_matrix(self.full((size,), 1.0, like))

    def diagonal(self, x: Array) -> Array:
        return self.lib.diagonal(x)

    def diagonal_matrix(self, x: Array) -> Array:
        return self.lib.diag(x)

    def has_exact_products(self, x: Array) -> bool:
        """Whether `@` is certain to use all digits of `x`. A GPU or TPU may round it first."""
        return self.lib is np

    def argsort(self, x: Array) -> Array:
        return self.lib.argsort(x)

    def eigh(self, x: Array) -> tuple[Array, Array]:
        """A symmetric matrix's eigenvalues, and its eigenvectors as columns."""
        values, vectors = self.decomposed(self.lib.linalg.eigh, x)
        return values, vectors

    def svd(self, x: Array) -> tuple[Array, Array, Array]:
        """A matrix's thin decomposition u, s, vt, with x = u diag(s) vt and s descending."""
        u, s, vt = self.decomposed(lambda x: self.lib.linalg.svd(x, full_matrices=False), x)
        return u, s, vt

    def solve(self, a: Array, b: Array) -> Array:
        """The x with a @ x = b, for a square `a` and a vector or matrix `b`."""
        return self.lib.linalg.solve(a, b)

    def orthogonalize(
        self,
        x: Array,
        coefficients: newton_schulz.Triples = newton_schulz.MUON,
        *,
        normalize: bool = True,
        scale: Array = 1.0,
        in_bfloat16: bool = False,
    ) -> Array:
        """Move a matrix's singular values towards 1, by one Newton-Schulz step for each triple.

        The iteration needs them to be at most 1, so `normalize` first divides `x` by its norm. The
        result is multiplied by `scale`, which is cheaper here than afterwards.
        """
        if normalize:
            x = x / self.maximum(self.norm(x), 1e-30)
        return self.iterate_newton_schulz(x, coefficients, scale, in_bfloat16)

    def iterate_newton_schulz(
        self, x: Array, triples: newton_schulz.Triples, scale: Array, in_bfloat16: bool
    ) -> Array:
        return newton_schulz.iterate(self, x, triples, scale, in_bfloat16)

    def orthonormal(self, x: Array) -> Array:
        """Q of the QR decomposition."""
        return self.lib.linalg.qr(x)[0]

    def to_bfloat16(self, x: Array) -> Array:
        """`x` in bfloat16. NumPy has no such type, so the reference stays exact."""
        return self.astype(x, self.lib.bfloat16) if hasattr(self.lib, "bfloat16") else x

    def cond(self, condition: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Like `where` for costly branches, each of which returns a tuple of arrays."""
        if known(condition):
            return then() if condition else otherwise()
        if not len(condition.shape):
            return self.branch(condition, then, otherwise)
        return Ops.branch(self, condition, then, otherwise)

    def branch(self, flag: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """`cond` on an array. A framework that can run only one of the branches overrides this."""
        pairs = zip(then(), otherwise(), strict=True)
        return tuple(self.where(flag, a, b) for a, b in pairs)

    # Types and ensembles. Rules do not need these.
    def binade(self, x: Array) -> Array:
        """The power of two at or below |x|, for float32. No gradient flows through it."""
        real, whole = self.lib.float32, self.lib.int32  # NumPy 1 widens scalars, hence `astype`.
        bits = self.bitcast(self.astype(self.detached(x), real), whole) & 0x7F800000
        return self.bitcast(self.astype(bits, whole), real)

    def round_bfloat16(self, x: Array) -> Array:
        """Round float32 to the nearest bfloat16, ties to even. The result is still float32."""
        return self._round(x, 2.0**-7, 2.0**-119)  # Finer steps may be flushed to 0.

    def round_float16(self, x: Array) -> Array:
        """Round float32 to the nearest float16. An overflow may stay finite until it is stored."""
        return self._round(x, 2.0**-10, 2.0**-14)

    def _round(self, x: Array, epsilon: float, least_binade: float) -> Array:
        """Round by arithmetic, since XLA may leave out a conversion there and back."""
        step = self.minimum(self.maximum(self.binade(x), least_binade), 2.0**127) * epsilon
        return self._apply("round", x / step) * step

    def dither_bfloat16(self, x: Array, dither: Array) -> Array:
        """`x` cut to a bfloat16 number, after the whole number `dither` is added to its bits."""
        cut = self.bitcast(self._cut(self._bits(x), dither, 16), self.lib.float32)
        return self.where(x >= -math.inf, self.cast(cut, x), x)  # The sum may ruin a NaN.

    def to_level(self, x: Array, dither: Array) -> Array:
        """The 11 leading bits of |x| in float32, as a number, after `dither` is added to all 31."""
        size = self.minimum(self.astype(self._bits(x) & 0x7FFFFFFF, self.lib.int32), 0x7FC00000)
        return self.cast(self._cut(size, dither, 20), x) * 2.0**-20

    def from_level(self, level: Array) -> Array:
        """The float32 number with these 11 leading bits, in the dtype of `level`."""
        bits = self.astype(level * 2.0**20, self.lib.int32)
        return self.cast(self.bitcast(bits, self.lib.float32), level)

    def in_blocks(self, x: Array, shape: Sequence[int]) -> Array:
        """`x` as the next two methods take it. The last axis of `shape` runs through a block."""
        return self.reshape(x, shape)

    def block_max(self, blocks: Array, shape: Sequence[int]) -> Array:
        """The largest element of each block, in an array of shape (*shape, 1)."""
        return self.max(blocks, len(shape))

    def over_blocks(self, values: Array, blocks: Array) -> Array:
        """A value for each block, shaped as by `block_max`, so that it broadcasts to `blocks`."""
        return values

    def _bits(self, x: Array) -> Array:
        return self.bitcast(self.astype(x, self.lib.float32), self.lib.int32)

    def _cut(self, bits: Array, dither: Array, dropped: int) -> Array:
        dither = int(dither) if known(dither) else self.cast(dither, bits)
        return self.astype((bits + dither) & -(2**dropped), self.lib.int32)

    def decomposed(self, function: Callable[[Array], Any], x: Array) -> list[Array]:
        """NaN for an `x` that is not finite, as in a skipped update. The libraries would raise."""
        zero_or_nan = self.sum(x - x)
        return [part + zero_or_nan for part in function(self.finite_or_zero(x))]

    def as_stored(self, x: Array, like: Array, half: str | None) -> Array:
        """`cast` to a parameter's dtype. `half` names a 16-bit dtype, since a symbol has none."""
        return self.cast(x, like)

    def bitcast(self, x: Array, dtype: Any) -> Array:
        return x.view(dtype)

    def with_complement(self, x: Array, complement: Array) -> None:
        """Tell `complement` what to answer for this very array."""

    def detached(self, x: Array) -> Array:
        """`x` as a constant to autodiff. torch's storages give out only such arrays."""
        return x

    def readable(self, x: Array) -> Array:
        """`x` in NumPy, or None if it is being traced."""
        return to_numpy(x)

    def select(self, flags: Array, a: Array, b: Array) -> Array:
        """`where` with one flag for each member of an ensemble, or one for the whole array."""
        if isinstance(flags, (np.ndarray, np.bool_)):
            if flags.all() or not flags.any():
                return a if flags.all() else b
            flags = self.constant(flags, None, b)
        if not known(flags) and len(flags.shape):
            flags = self.reshape(flags, (-1, *[1] * (len(b.shape) - 1)))
        return self.where(flags, a, b)

    def unstack(self, x: Array) -> Sequence[Array]:
        """Split `x` along its last axis."""
        return [x[..., index] for index in range(x.shape[-1])]

    def row(self, matrix: Array, index: Array) -> Array:
        """The row at `index[0]`, read so that a compiler that `fuses` does not know which it is."""
        return matrix[index[0]]

    def signature(self, arguments: Any) -> Any:
        """A key that holds all that tracing sees of a tree of arrays."""
        return None

    def traced_once(self, function: Callable[..., Any], arguments: Any) -> Callable[..., Any]:
        """Wrap `function` so that calls in one trace with the same `signature` are traced once."""
        return function

    def elements(self, x: Array, shape: tuple[int, ...], positions: np.ndarray) -> Array:
        """The elements at these flat positions in the last axes of `x`, which have this `shape`."""
        lead = tuple(x.shape[: len(x.shape) - len(shape)])
        flat = self.reshape(x, (*lead, math.prod(shape)))
        return self.take(flat, self.constant(positions, self.integer, x), len(lead))

    def stack(self, arrays: Sequence[Array]) -> Array:
        return self.lib.stack(list(arrays))

    def concatenate(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        return self.lib.concatenate(list(arrays), axis)

    def loop(self, goes_on: Callable[[Any], Array], body: Callable[[Any], Any], start: Any) -> Any:
        """Apply `body` for as long as `goes_on` holds. Only JAX can trace this loop."""
        while goes_on(start):
            start = body(start)
        return start

    def over_slices(
        self, function: Callable[..., tuple[Array, ...]], arrays: Sequence[Array], at_once: bool
    ) -> Sequence[Array]:
        """Map `function(xp, *slices)` over the first axis. `at_once` allows vectorising it."""
        results = [function(self, *(x[i] for x in arrays)) for i in range(arrays[0].shape[0])]
        return [self.stack(each) for each in zip(*results, strict=True)]

    def constant(self, value: Any, dtype: Any, like: Array = None) -> Array:
        """An array holding `value`, on the device of `like`."""
        return self.lib.asarray(value, dtype=dtype)

    def astype(self, x: Array, dtype: Any) -> Array:
        return x.astype(dtype)

    def full(self, shape: Sequence[int] | None, value: float, like: Array) -> Array:
        """An array with the dtype and device of `like`, and its shape if `shape` is None."""
        return self.lib.full_like(like, value, shape=shape)

    def unknown(self, name: str, like: Array) -> Array:
        """A stand-in for a scalar that has no value yet."""
        return self.constant(1.0, like.dtype, like)

    def as_number(self, mask: Array) -> Array:
        """A comparison as a graph's replay hands it on. A kernel would make it 0 or 1."""
        return mask

    def broadcast(self, number: Array, shape: Sequence[int]) -> Array:
        """An array that holds one number. Only a graph's replay on torch needs this."""
        raise NotImplementedError

    def copy(self, x: Array) -> Array:
        return self.lib.array(x, copy=True)

    def widen(self, x: Array) -> Array:
        """`x` in the dtype that updates are computed in: its own, but at least float32."""
        return x if x.dtype.itemsize >= 4 else self.astype(x, self.lib.float32)

    def cast(self, x: Array, like: Array) -> Array:
        return x if known(x) else self.astype(x, like.dtype)

    def convert(self, x: Any, like: Array) -> Array:
        """A number, or NumPy's or this framework's array, as an array with the dtype of `like`."""
        plain = known(x) or isinstance(x, (np.ndarray, np.generic))
        return self.constant(x, like.dtype, like) if plain else self.cast(x, like)

    def dense(self, x: Any) -> Array:
        """Turn a gradient, which may be sparse or a list, into an array that `convert` takes."""
        return x if hasattr(x, "dtype") else np.asarray(x)

    def spread(self, values: np.ndarray, like: Array) -> Array:
        """`convert`, with the result sharded as `like` is, since the two will be combined."""
        return self.convert(values, like)

    def real(self, x: Array) -> Array:
        """A counter or other scalar as a wide float."""
        return float(x) if type(x) in _PLAIN else self.astype(x, self.wide)

    def count(self, flag: Array) -> Array:
        """A flag or a whole number as an integer."""
        return int(flag) if type(flag) in _PLAIN else self.astype(flag, self.integer)

    def call(self, function: Callable[[Any], Any], index: Array) -> Array:
        """Evaluate a user's schedule."""
        if known(index):
            return float(function(index))
        return np.vectorize(lambda n: float(function(int(n))))(index)

    def _apply(self, name: str, *args: Array) -> Array:
        return getattr(self.lib, name)(*args)

    def _lift_pair(self, a: Array, b: Array) -> tuple[Array, Array]:
        """Give Python numbers the other operand's dtype, which frameworks do not agree on."""
        if known(a):
            a = self.constant(a, self.wide if known(b) else b.dtype, b)
        return a, self.constant(b, a.dtype, a) if known(b) else b


NUMPY = Ops()
