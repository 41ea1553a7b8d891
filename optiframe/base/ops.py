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
"""The type of each array and scalar that a rule or stage computes with.

A value is an array of the running framework, a symbol that optiframe is tracing, or a Python
number. Compute with it only by Python's operators and the methods of `Ops`.
"""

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


class Ops:
    """The array operations that a rule or stage gets as `xp`.

    Each operation means the same on every framework. Arithmetic, `@` and comparisons are Python's
    own operators. The element-wise operations also take Python numbers, and then return one. A mask
    is the result of a comparison. [The array interface](../rules.md#the-array-interface) has an
    overview.

    Attributes:
        lib: The running framework's own array module, such as `torch` or `jax.numpy`. A method that
            uses it runs slowly, one tensor at a time.
    """

    # These methods run on NumPy. A backend overrides what its framework spells otherwise.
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
    def sqrt(self, x: Array) -> Array:
        """Take the square root of each element.

        Args:
            x: An array or a number.

        Returns:
            The square roots, in the shape of `x`.
        """
        return math.sqrt(x) if type(x) in _PLAIN else self._apply("sqrt", x)

    def abs(self, x: Array) -> Array:
        """Take the absolute value of each element.

        Args:
            x: An array or a number.

        Returns:
            The absolute values, in the shape of `x`.
        """
        return abs(x) if type(x) in _PLAIN else self._apply("abs", x)

    def sign(self, x: Array) -> Array:
        """Take the sign of each element.

        Args:
            x: An array or a number.

        Returns:
            -1, 0 or 1 for each element, in the shape of `x`.
        """
        return float((x > 0) - (x < 0)) if type(x) in _PLAIN else self._apply("sign", x)

    def exp(self, x: Array) -> Array:
        """Raise e to the power of each element.

        Args:
            x: An array or a number.

        Returns:
            The powers, in the shape of `x`.
        """
        return math.exp(x) if type(x) in _PLAIN else self._apply("exp", x)

    def expm1(self, x: Array) -> Array:
        """Compute `exp(x) - 1`, without losing digits where `x` is near 0.

        Args:
            x: An array or a number.

        Returns:
            The results, in the shape of `x`.
        """
        return math.expm1(x) if type(x) in _PLAIN else self._apply("expm1", x)

    def log(self, x: Array) -> Array:
        """Take the natural logarithm of each element.

        Args:
            x: An array or a number.

        Returns:
            The logarithms, in the shape of `x`.
        """
        return math.log(x) if type(x) in _PLAIN else self._apply("log", x)

    def log1p(self, x: Array) -> Array:
        """Compute `log(1 + x)`, without losing digits where `x` is near 0.

        Args:
            x: An array or a number.

        Returns:
            The logarithms, in the shape of `x`.
        """
        return math.log1p(x) if type(x) in _PLAIN else self._apply("log1p", x)

    def cos(self, x: Array) -> Array:
        """Take the cosine of each element, which is an angle in radians.

        Args:
            x: An array or a number.

        Returns:
            The cosines, in the shape of `x`.
        """
        return math.cos(x) if type(x) in _PLAIN else self._apply("cos", x)

    def tanh(self, x: Array) -> Array:
        """Take the hyperbolic tangent of each element.

        Args:
            x: An array or a number.

        Returns:
            Numbers between -1 and 1, in the shape of `x`.
        """
        return math.tanh(x) if type(x) in _PLAIN else self._apply("tanh", x)

    def floor(self, x: Array) -> Array:
        """Round each element down to a whole number.

        Args:
            x: An array or a number.

        Returns:
            The whole numbers as floats, in the shape of `x`.
        """
        return float(math.floor(x)) if type(x) in _PLAIN else self._apply("floor", x)

    def isfinite(self, x: Array) -> Array:
        """Tell which elements are neither NaN nor infinite.

        Args:
            x: An array or a number.

        Returns:
            A mask that is true for the finite elements.
        """
        return math.isfinite(x) if type(x) in _PLAIN else self._apply("isfinite", x)

    def logical_not(self, x: Array) -> Array:
        """Negate a mask, as `~x` does.

        Args:
            x: A mask, such as `g > 0`. Any number but 0 counts as true.

        Returns:
            A mask that is true where `x` is false.
        """
        return not x if type(x) in _PLAIN else self._apply("logical_not", x)

    def maximum(self, a: Array, b: Array) -> Array:
        """Take the larger of two values, element by element.

        Args:
            a: An array or a number.
            b: An array or a number, which is broadcast with `a`.

        Returns:
            The larger value at each position.
        """
        if type(a) in _PLAIN and type(b) in _PLAIN:
            return max(a, b)
        return self._apply("maximum", *self._lift_pair(a, b))

    def minimum(self, a: Array, b: Array) -> Array:
        """Take the smaller of two values, element by element.

        Args:
            a: An array or a number.
            b: An array or a number, which is broadcast with `a`.

        Returns:
            The smaller value at each position.
        """
        if type(a) in _PLAIN and type(b) in _PLAIN:
            return min(a, b)
        return self._apply("minimum", *self._lift_pair(a, b))

    def power(self, base: Array, exponent: Array) -> Array:
        """Raise a base to a power, element by element.

        Args:
            base: An array or a number.
            exponent: An array or a number, such as the count `t`.

        Returns:
            `base ** exponent`.
        """
        if type(base) in _PLAIN and type(exponent) in _PLAIN:
            try:
                return float(base) ** exponent
            except OverflowError:
                return math.inf
        if known(exponent) and exponent == 0.5:
            return self.sqrt(base)
        return self._apply("power", *self._lift_pair(base, exponent))

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        """Choose between two values, element by element. Use this in place of `if`.

        Both values are computed. `cond` can spare the cost of one.

        Args:
            condition: A mask, such as `g > 0`. Any number but 0 counts as true.
            a: The array or number to take where the condition is true.
            b: The array or number to take elsewhere.

        Returns:
            The chosen values.
        """
        if type(condition) in _PLAIN:
            return a if condition else b
        return self._apply("where", condition, *self._lift_pair(a, b))

    def both(self, a: Array, b: Array) -> Array:
        """Take the logical and of two masks, as `a & b` does.

        Args:
            a: A mask, such as `g > 0`. Any number but 0 counts as true.
            b: Another mask.

        Returns:
            A mask that is true where both are true.
        """
        if type(a) in _PLAIN:
            return b if a else False
        if type(b) in _PLAIN:
            return a if b else False
        return self._apply("logical_and", a, b)

    def complement(self, x: Array) -> Array:
        """Compute `1 - x` for a setting near 1, such as a beta, without losing digits.

        Call this in `scalars`. Where the scalars have only 32 bits, as on JAX by default, a plain
        `1 - beta` loses digits.

        Args:
            x: The setting as it is read from `self`, such as `self.beta`.

        Returns:
            `1 - x`.
        """
        return 1 - x

    def lerp(self, a: Array, b: Array, weight: Array) -> Array:
        """Interpolate between two values, as a moving average does.

        Args:
            a: The array that a weight of 0 gives.
            b: The array that a weight of 1 gives.
            weight: The share of `b`, as a number or an array.

        Returns:
            `a + weight * (b - a)`.
        """
        return a + weight * (b - a)

    def finite_or_zero(self, x: Array) -> Array:
        return self.where(self.abs(x) < math.inf, x, 0.0)

    def add_scaled(self, a: Array, b: Array, scale: Array) -> Array:
        return a + scale * b

    def add_scaled_into(self, out: Array | None, a: Array, b: Array, scale: float) -> Array:
        """`add_scaled`, whose result may take the memory of `out`."""
        return a + b if scale == 1 else a - b if scale == -1 else a + scale * b

    def norm(self, x: Array) -> Array:
        """Take the 2-norm of all elements of one array.

        For a norm along an axis, write `xp.sqrt(xp.sum(x * x, axis))`.

        Args:
            x: An array.

        Returns:
            The norm, as a scalar.
        """
        return self.sqrt(self.sum_squares(x))

    def rms(self, x: Array) -> Array:
        """Take the root of the mean square of all elements of one array.

        Args:
            x: An array.

        Returns:
            The root mean square, as a scalar.
        """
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
        """Sum the elements of one array.

        Args:
            x: An array.
            axis: One axis, a tuple of axes, or None for all elements.

        Returns:
            The sums. The reduced axes are kept with length 1. With None, the result is a scalar.
        """
        return self.lib.sum(x, axis=axis, keepdims=axis is not None)

    def mean(self, x: Array, axis: int | tuple[int, ...] | None = None) -> Array:
        """Average the elements of one array.

        Args:
            x: An array.
            axis: One axis, a tuple of axes, or None for all elements.

        Returns:
            The means. The reduced axes are kept with length 1. With None, the result is a scalar.
        """
        return self.sum(x, axis) / (math.prod(x.shape[at] for at in axes_of(x, axis)) or 1)

    def max(self, x: Array, axes: int | tuple[int, ...] | None = None) -> Array:
        """Find the largest elements of one array. For the smallest, write `-xp.max(-x)`.

        Args:
            x: An array.
            axes: One axis, a tuple of axes, or None for all elements.

        Returns:
            The maxima. The reduced axes are kept with length 1. With None, the result is a scalar.
        """
        return self.lib.max(x, axis=axes, keepdims=axes is not None)

    def total(self, x: Array) -> Array:
        """Sum the elements of `x` over all parameters that the rule or stage updates.

        A method must make the same calls of `total` for each parameter, since the calls are matched
        by their order. [A sum over the model](../rules.md#a-sum-over-the-model) says which
        parameters count, and what a total costs.

        Args:
            x: This parameter's part of the sum. `xp.total(g * g)` is the square of the global norm
                of the gradients.

        Returns:
            The sum, as a scalar that is the same for every parameter.

        Raises:
            TypeError: It is called in `scalars` or in a branch of `cond`, or more often for one
                parameter than for another.
        """
        raise TypeError("xp.total works only in a rule's update, and a stage's gradient or change")

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        """Give an array another shape, with its elements in the same order.

        Args:
            x: An array.
            shape: The new shape. One length may be -1, which stands for the rest.

        Returns:
            The array in the new shape.
        """
        return self.lib.reshape(x, tuple(shape))

    def transpose(self, x: Array, axes: Sequence[int] = (1, 0)) -> Array:
        """Reorder the axes of an array.

        Args:
            x: An array.
            axes: The old axes in their new order. The default transposes a matrix.

        Returns:
            The array with its axes in that order.
        """
        return self.lib.transpose(x, tuple(axes))

    def take(self, x: Array, indices: Array, axis: int = 0) -> Array:
        """Pick slices of an array by their indices.

        Args:
            x: An array.
            indices: A vector of indices, such as a result of `argsort`.
            axis: The axis that the indices refer to.

        Returns:
            The slices of `x` at those indices, in the order of the indices.
        """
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
        """Make an identity matrix.

        Args:
            size: The number of rows and of columns.
            like: An array whose dtype and device the result gets.

        Returns:
            The identity matrix.
        """
        return self.diagonal_matrix(self.full((size,), 1.0, like))

    def diagonal(self, x: Array) -> Array:
        return self.lib.diagonal(x)

    def diagonal_matrix(self, x: Array) -> Array:
        return self.lib.diag(x)

    def has_exact_products(self, x: Array) -> bool:
        """Whether `@` is certain to use all digits of `x`. A GPU or TPU may round it first."""
        return self.lib is np

    def argsort(self, x: Array) -> Array:
        """Find the order that sorts an array along its last axis.

        Args:
            x: An array.

        Returns:
            The indices that sort the last axis in ascending order. `take` accepts them.
        """
        return self.lib.argsort(x)

    def eigh(self, x: Array) -> tuple[Array, Array]:
        """Decompose a symmetric matrix into eigenvalues and eigenvectors.

        Args:
            x: A symmetric matrix.

        Returns:
            `values, vectors`. The values are ascending, and the vectors are the columns of a
            matrix.
        """
        values, vectors = self.decomposed(self.lib.linalg.eigh, x)
        return values, vectors

    def svd(self, x: Array) -> tuple[Array, Array, Array]:
        """Take the thin singular value decomposition of a matrix.

        Args:
            x: A matrix.

        Returns:
            `u, s, vt`, such that `x` is `(u * s) @ vt`. The singular values `s` are descending.
        """
        u, s, vt = self.decomposed(lambda x: self.lib.linalg.svd(x, full_matrices=False), x)
        return u, s, vt

    def solve(self, a: Array, b: Array) -> Array:
        """Solve a system of linear equations.

        Args:
            a: A square matrix.
            b: A vector or a matrix.

        Returns:
            The `x` for which `a @ x` equals `b`.
        """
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
        """Move a matrix's singular values towards 1 by Newton-Schulz iterations, as Muon does.

        Args:
            x: A matrix.
            coefficients: One triple (a, b, c) for each iteration. An iteration computes `A = x @
                x.T` and then `x = a * x + (b * A + c * A @ A) @ x`. The default is Muon's five
                iterations.
            normalize: Whether to divide `x` by its norm first. The iterations need singular values
                of at most 1.
            scale: A factor for the result, which costs less here than in a product afterwards.
            in_bfloat16: Whether to iterate in bfloat16. NumPy has no such dtype, and ignores this.

        Returns:
            The matrix after the iterations, with the shape and dtype of `x`.
        """
        if normalize:
            x = x / self.maximum(self.norm(x), 1e-30)
        return self.iterate_newton_schulz(x, coefficients, scale, in_bfloat16)

    def iterate_newton_schulz(
        self, x: Array, triples: newton_schulz.Triples, scale: Array, in_bfloat16: bool
    ) -> Array:
        return newton_schulz.iterate(self, x, triples, scale, in_bfloat16)

    def orthonormal(self, x: Array) -> Array:
        """Make the columns of a matrix orthonormal.

        Args:
            x: A matrix.

        Returns:
            Q of the thin QR decomposition of `x`.
        """
        return self.lib.linalg.qr(x)[0]

    def to_bfloat16(self, x: Array) -> Array:
        """`x` in bfloat16. NumPy has no such type, so the reference stays exact."""
        return self.astype(x, self.lib.bfloat16) if hasattr(self.lib, "bfloat16") else x

    def cond(self, condition: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Choose between two costly computations, such as a decomposition that is seldom due.

        Only the chosen function runs, where the framework allows that. Neither function may call
        `total`.

        Args:
            condition: A scalar flag. Any number but 0 counts as true.
            then: A function without arguments that returns a tuple of arrays. It is chosen if the
                condition is true.
            otherwise: The function that is chosen if the condition is false. It must return as many
                arrays as `then`, of the same shapes.

        Returns:
            The tuple from the chosen function, as in `(x,) = xp.cond(flag, lambda: (a,), lambda:
            (b,))`.
        """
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
        """Make an array whose elements all have one value.

        Args:
            shape: The array's shape, or None for the shape of `like`.
            value: The value of each element.
            like: An array whose dtype and device the result gets.

        Returns:
            The new array. `xp.full(None, 0.0, p)` gives zeros in the shape of `p`.
        """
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
