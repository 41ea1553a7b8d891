"""Settings that are given as JAX arrays, as under `vmap`, `grad` and `inject_hyperparams`."""

from typing import Any

import msgspec

from optiframe.errors import SpecError


class Traced:
    """A number that Python cannot read. Unlike the array itself, it can be hashed and compared."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __repr__(self) -> str:
        return "<traced>"


class ArrayZero(float):
    """A 0 from a JAX array. It will be traced under `jit`, so it must not switch anything off."""


def of_array(array: Any) -> Any:
    """Plain data for a JAX array, with a `Traced` for each number that is not known yet."""
    if str(array.dtype).startswith("key<"):
        raise SpecError("a JAX random key cannot be part of a spec: give its seed, a whole number.")
    if array.shape:
        return [of_array(item) for item in array]
    try:
        value = array.tolist()
    except TypeError:
        return Traced(array)
    return ArrayZero() if type(value) is float and not value else value


def holds(value: Any, kind: type | tuple[type, ...]) -> bool:
    """Whether a setting, or any part of it, is of this kind."""
    if isinstance(value, kind):
        return True
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.astuple(value)
    return isinstance(value, tuple) and any(holds(item, kind) for item in value)


def unwrapped(value: Any) -> Any:
    """A copy of a setting in which each `Traced` is replaced by its array."""
    if isinstance(value, Traced):
        return value.array
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value).items()
        return msgspec.structs.replace(value, **{name: unwrapped(x) for name, x in fields})
    return tuple(map(unwrapped, value)) if isinstance(value, tuple) else value
