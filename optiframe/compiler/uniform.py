"""Runs a user's method so that it means the same on every framework.

Frameworks disagree on a comparison in arithmetic, on a number as a condition, on `.T` and on `+=`.
So the method gets wrapped arrays and a wrapped `xp`, which convert wherever the two kinds meet.
`spec.probing` finds the methods that need this. All others get the framework's own arrays.
"""

import functools
import inspect
import operator
import types
from collections.abc import Callable, Container
from typing import Any, NoReturn

from optiframe.base.ops import Array, Ops, known
from optiframe.compiler.graph import REAL, Graph, Symbol
from optiframe.errors import MethodError, suggestion
from optiframe.schedules.blocks import reals, with_reals

NUMBER, MASK, INDEX = "number", "mask", "index"

OPERATIONS = (
    *("sqrt", "abs", "sign", "exp", "expm1", "log", "log1p", "cos", "tanh", "floor", "power"),
    *("isfinite", "maximum", "minimum", "where", "both", "logical_not", "lerp", "complement"),
    *("full", "reshape", "transpose", "sum", "mean", "max", "norm", "rms", "total", "take"),
    *("argsort", "eigh", "svd", "solve", "eye", "orthonormal", "orthogonalize", "cond"),
)
"""The operations that the manual lists."""
_SPELLINGS = {
    **dict.fromkeys(("clip", "clamp"), "xp.minimum(xp.maximum(x, low), high)"),
    **dict.fromkeys(("min", "amin"), "-xp.max(-x)"),
    "rsqrt": "1 / xp.sqrt(x)",
    "square": "x * x",
    "zeros_like": "xp.full(None, 0.0, x)",
    "ones_like": "xp.full(None, 1.0, x)",
    "logical_or": "a | b",
    "logical_and": "a & b",
    "matmul": "a @ b",
}
_KEEP_KIND = ("reshape", "transpose", "take", "copy")
_KEEP_INDICES = ("add", "sub", "mul", "neg", "mod", "floordiv")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class Value:
    """An array or scalar in the hands of a method. No operator changes the array inside."""

    __array_ufunc__ = None  # So that NumPy scalars defer to the operators.
    __hash__ = object.__hash__

    def __init__(self, run: "Run", raw: Array, kind: str) -> None:
        self._run, self._raw, self._kind = run, raw, kind
        self._updates: list[str] = []
        """The operators such as `+=` that it has met. Views share the list."""

    def _read(self) -> Array:
        if self._updates:
            self._run.refuse(
                f"reads an array again after `{self._updates[0]}` on it, which changes it only on "
                "some frameworks. Write `m = m + g` for `m += g`, and return the new slots"
            )
        return self._raw

    @property
    def shape(self) -> tuple[int, ...]:
        return () if known(self._raw) else tuple(self._raw.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return (self._run.like if known(self._raw) else self._raw).dtype

    @property
    def T(self) -> Array:
        self._run.converts = True
        return self if self.ndim < 2 else self._run.call("transpose", self, range(self.ndim)[::-1])

    def __len__(self) -> int:
        self._run.converts = True
        return len(range(*self.shape[:1]))

    def __iter__(self) -> Any:
        return (self[at] for at in range(len(self)))

    def __getitem__(self, index: Any) -> "Value":
        view = Value(self._run, self._read()[_each(_as_it_is, index)], self._kind)
        view._updates = self._updates
        return view

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("NumPy would take this array for a list, and read it element by element")

    def __bool__(self) -> bool:
        return bool(self._read())

    def __float__(self) -> float:
        return float(self._read())

    def __int__(self) -> int:
        return int(self._read())

    def __invert__(self) -> Array:
        self._run.converts = True  # On one of Python's bools, `~` gives -1 or -2.
        return self._run.logical_not(self)

    def __and__(self, other: Array) -> Array:
        self._run.converts = True
        return self._run.both(self, other)

    def __or__(self, other: Array) -> Array:
        return ~(~self & self._run.logical_not(other))

    __rand__, __ror__ = __and__, __or__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._run.foreign(getattr(self._read(), name))


def _operator(name: str, reflected: bool = False) -> Callable[..., Array]:
    return lambda a, *b: a._run.operate(name, *((*b, a) if reflected else (a, *b)))


def _in_place(name: str, sign: str) -> Callable[[Value, Array], Array]:
    def method(a: Value, b: Array) -> Array:
        result, a._run.converts, a._run.works_in_place = a._run.operate(name, a, b), True, True
        # Python's numbers never change in place, so no scalar is expected to.
        if a._run.like is not None and _shape(a._raw):
            a._updates.append(sign)
        return result

    return method


_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "pow": "**", "matmul": "@"}
for _name, _sign in (_SIGNS | {"mod": "%", "floordiv": "//"}).items():
    setattr(Value, f"__{_name}__", _operator(_name))
    setattr(Value, f"__r{_name}__", _operator(_name, reflected=True))
    setattr(Value, f"__i{_name}__", _in_place(_name, f"{_sign}="))
for _name in (*_COMPARISONS, "neg", "abs"):
    setattr(Value, f"__{_name}__", _operator(_name))


class Run:
    """One call of the method `owner`. `like` has the dtype to compute in; None is for scalars."""

    def __init__(self, owner: str, xp: Ops, like: Array) -> None:
        self.owner, self.like, self._xp = owner, like, xp
        self.converts = False
        """Whether the method has done anything that needs the wrappers."""
        self.works_in_place = self.adds_masks = False
        self._depth = 0

    @property
    def xp(self) -> Any:
        """What the method gets for `xp`. It is made anew, since a cycle would keep arrays alive."""
        return _Namespace(self._operation)

    def wrapped(self, tree: Any) -> Any:
        """Inputs for the method. A flag among them is a number, as it is in the kernels."""
        return _each(lambda x: self._value(float(x) if known(x) else x), tree)

    def with_settings(self, part: Any, fixed: Container[str]) -> Any:
        """A rule or stage with its settings wrapped, other than the `fixed` ones."""
        moving = (real for real in reals(part) if real.field not in fixed)
        return with_reals(part, [(real, self.wrapped(real.of(part))) for real in moving])

    def unwrapped(self, tree: Any) -> Any:
        """The method's results, with numbers in place of masks."""
        return _each(self._number, tree)

    def refuse(self, problem: str) -> NoReturn:
        raise MethodError(f"{self.owner} {problem}.")

    def _value(self, x: Any) -> Any:
        if isinstance(x, Value) or not (known(x) or hasattr(x, "dtype")):
            return x
        dtype = str(type(x) if type(x) is bool else getattr(x, "dtype", ""))
        return Value(self, x, MASK if "bool" in dtype else INDEX if "int" in dtype else NUMBER)

    def _number(self, x: Any) -> Any:
        if not isinstance(x, Value):
            return x
        raw, xp = x._read(), self._xp
        if x._kind == NUMBER:
            return raw
        self.converts = True
        if known(raw) or self.like is None:
            return xp.real(raw)
        if not isinstance(xp, Graph):
            return xp.cast(raw, self.like)
        if x._kind == MASK:  # A call may replay this on a framework, which needs the dtype.
            return xp.where(raw, xp.full((), 1.0, self.like), 0.0)
        return xp.opaque("cast", lambda xp, *xs: xp.cast(*xs), [raw, self.like], _shape(raw), REAL)

    def _flag(self, x: Array) -> Array:
        if not isinstance(x, Value):
            return x
        self.converts |= x._kind != MASK
        return x._read() if x._kind == MASK else self._number(x) != 0

    def operate(self, name: str, *args: Array) -> Array:
        function, kinds = getattr(operator, name), [*map(_kind, args)]
        if name in _KEEP_INDICES and all(_kind(x) == INDEX or type(x) is int for x in args):
            self.converts = True
            return Value(self, self._on_indices(name, [*map(_as_it_is, args)]), INDEX)
        self.adds_masks |= name == "add" and kinds == [MASK, MASK]
        result = function(*map(self._number, args))
        return Value(self, result, MASK if name in _COMPARISONS else NUMBER)

    def _on_indices(self, name: str, args: list[Array]) -> Array:
        function = getattr(operator, name)
        if not isinstance(self._xp, Graph):
            return function(*args)
        fixed = [x if known(x) else None for x in args]  # A graph would make floats of them.

        def computed(_: Ops, *arrays: Array) -> Array:
            rest = iter(arrays)
            return function(*(next(rest) if x is None else x for x in fixed))

        arrays = [x for x in args if not known(x)]
        return self._xp.opaque(name, computed, arrays, _shape(sum(arrays[1:], arrays[0])))

    def foreign(self, found: Any) -> Any:
        """Something of the framework's own, made to take and give wrapped arrays."""
        if isinstance(found, types.ModuleType):
            return _Namespace(lambda name: self.foreign(getattr(found, name)))
        if isinstance(found, type) or not callable(found):
            return found if known(found) or isinstance(found, type) else self._value(found)

        def called(*args: Any, **options: Any) -> Any:
            result = found(*_each(_as_it_is, args), **_each(_as_it_is, options))
            return _each(lambda x: x if known(x) else self._value(x), result)

        return called

    def _operation(self, name: str) -> Any:
        if name == "lib":
            return self.foreign(self._xp.lib)
        if not hasattr(Ops, name):
            hint = suggestion(name, OPERATIONS)
            hint = f" Write {_SPELLINGS[name]}." if name in _SPELLINGS else hint
            self.refuse(
                f"uses xp.{name}, but xp has no such operation.{hint} It has "
                + ", ".join(sorted(OPERATIONS))
            )
        if callable(getattr(Ops, name)) and not isinstance(getattr(Ops, name), type):
            return functools.partial(self.call, name)
        return getattr(self._xp, name)

    def call(self, name: str, /, *args: Any, **options: Any) -> Any:
        try:
            bound = _signature(name).bind(*args, **options)
        except TypeError as error:
            self.refuse(f"calls xp.{name} wrongly: {error}. Call it as {_usage(name)}")
        args, options = bound.args, bound.kwargs
        if name in ("where", "both", "logical_not", "cond"):
            return getattr(self, name)(*args)
        if name == "total" and self._depth:
            self.refuse("calls xp.total in a branch of xp.cond. Take the total before xp.cond")
        if name == "orthogonalize" and args[1:] and not _are_triples(args[1]):
            self.refuse(
                f"gives xp.orthogonalize the coefficients {args[1]!r}. Give one triple for each "
                "iteration, as in [(3.4445, -4.775, 2.0315)] * 5, or leave them out"
            )
        as_given = name in (*_KEEP_KIND, "count")
        given = _each(_as_it_is if as_given else self._number, args)
        result = getattr(self._xp, name)(*given, **_each(self._number, options))
        if known(result) and not any(isinstance(x, Value) for x in args):
            return result
        if name == "isfinite":
            return Value(self, result, MASK)
        if name not in _KEEP_KIND:
            return _each(self._value, result)
        value = Value(self, result, _kind(args[0]))
        if name in ("reshape", "transpose") and isinstance(args[0], Value):
            value._updates = args[0]._updates
        return value

    def logical_not(self, x: Array) -> Array:
        return not x if known(x) else Value(self, self._xp.logical_not(self._flag(x)), MASK)

    def both(self, a: Array, b: Array) -> Array:
        if known(a) and known(b):
            return bool(a and b)
        return Value(self, self._xp.both(self._flag(a), self._flag(b)), MASK)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        if known(condition):
            return a if condition else b
        flag = self._number(condition) if _kind(condition) == INDEX else _as_it_is(condition)
        if _kind(a) == _kind(b) == INDEX:
            return Value(self, self._xp.where(flag, a._read(), b._read()), INDEX)
        a, b = self._number(a), self._number(b)
        if known(a) and known(b) and not known(flag) and self.like is not None:
            self.converts, a = True, self._xp.full((), float(a), self.like)
        return Value(self, self._xp.where(flag, a, b), NUMBER)

    def cond(self, condition: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        if known(condition):
            return then() if condition else otherwise()
        shapes: list[list[tuple[int, ...]]] = []

        def taken(branch: Callable[[], Any], other: Callable[[], Any]) -> tuple[Array, ...]:
            results = self._of_branch(branch)
            if any(map(known, results)):  # A number takes the shape that the other branch gives.
                self.converts, likes = True, self._of_branch(other)
                for at, (x, like) in enumerate(zip(results, likes, strict=False)):
                    if known(x):
                        results[at] = self._filled(x, _as_it_is(like))
            arrays = [_as_it_is(x) if _kind(x) == INDEX else self._number(x) for x in results]
            shapes.append([*map(_shape, arrays)])
            if shapes[0] != shapes[-1]:
                self.refuse(
                    f"gives xp.cond branches that return the shapes {shapes[0]} and {shapes[-1]}. "
                    "Return as many arrays, of the same shapes, from both"
                )
            return tuple(arrays)

        branches = (lambda: taken(then, otherwise)), (lambda: taken(otherwise, then))
        return tuple(map(self._value, self._xp.cond(self._flag(condition), *branches)))

    def _filled(self, number: float, like: Array) -> Array:
        if self.like is None:
            return self._xp.constant(number, self._xp.wide) + 0.0 * like
        return self._xp.full(_shape(like), float(number), self.like)

    def _of_branch(self, branch: Callable[[], Any]) -> list[Array]:
        self._depth += 1
        results = branch() if callable(branch) else None
        self._depth -= 1
        if not isinstance(results, (tuple, list)):
            self.refuse(
                "gives xp.cond a branch that does not return a tuple. Write "
                "`(x,) = xp.cond(flag, lambda: (a,), lambda: (b,))`"
            )
        return list(results)


class _Namespace:
    def __init__(self, find: Callable[[str], Any]) -> None:
        self._find = find

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._find(name)


def _each(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: _each(function, x) for name, x in tree.items()}
    if isinstance(tree, (tuple, list)):
        items = [_each(function, x) for x in tree]
        return items if isinstance(tree, list) else tuple(items)
    return function(tree)


def _as_it_is(x: Any) -> Any:
    return x._read() if isinstance(x, Value) else x


def _kind(x: Any) -> str:
    return x._kind if isinstance(x, Value) else NUMBER


def _shape(x: Array) -> tuple[int, ...]:
    """A symbol's `shape` would count as a read by the arithmetic."""
    return x.node.shape if isinstance(x, Symbol) else tuple(getattr(x, "shape", ()))


def _are_triples(given: Any) -> bool:
    return isinstance(given, (tuple, list)) and all(
        isinstance(x, (tuple, list)) and len(x) == 3 for x in given
    )


@functools.cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(getattr(Ops(), name))


def _usage(name: str) -> str:
    parts = (
        x.name if x.default is x.empty else f"{x.name}={'None' if x.default is None else '...'}"
        for x in _signature(name).parameters.values()
    )
    hint = {
        **dict.fromkeys(("sum", "mean", "max"), "; the axes are always kept, with length 1"),
        **dict.fromkeys(("norm", "rms"), "; along an axis, take xp.sqrt(xp.sum(x * x, axis))"),
    }
    return f"xp.{name}({', '.join(parts)}){hint.get(name, '')}"
