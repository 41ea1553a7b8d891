"""Reading and writing a numeric attribute of any object, in the type that it has."""

import sys
from collections.abc import MutableMapping
from typing import Any

import numpy as np

from optiframe.base.ops import to_numpy
from optiframe.errors import suggestion


def as_numbers(value: Any, what: str) -> Any:
    """A finite float, or a float64 array, from a number or any framework's tensor or variable."""
    try:
        array = to_numpy(value)
        if array.dtype.kind not in "fiu":
            raise TypeError
    except (TypeError, ValueError):
        raise TypeError(f"{what} is {value!r}, expected a number or a tensor") from None
    array = array.astype(np.float64)
    if not np.isfinite(array).all():
        raise ValueError(f"{what} is {array}, expected a finite number")
    return array if array.ndim else float(array)


class Attribute:
    """An attribute of an object or of a TorchRL replay buffer's sampler, or an item of a dict."""

    def __init__(self, obj: Any, name: str) -> None:
        self._obj, self.name = obj, name
        owner = self._owner()
        is_dict = isinstance(owner, MutableMapping)
        if not (name in owner if is_dict else hasattr(owner, name)):
            near = suggestion(name, map(str, owner) if is_dict else dir(owner))
            raise ValueError(f"{type(owner).__name__} has no attribute {name!r}.{near}")
        held = self._held()
        if hasattr(held, "dtype") and "float" not in str(held.dtype):
            raise TypeError(f"{name} has dtype {held.dtype}, which cannot hold a fraction")

    def read(self) -> Any:
        return as_numbers(self._held(), self.name)

    def write(self, value: Any) -> None:
        owner, held = self._owner(), self._held()
        value = np.broadcast_to(value, tuple(getattr(held, "shape", ()))).tolist()
        if hasattr(held, "assign"):  # Compiled TensorFlow and Keras code holds the variable itself.
            held.assign(value)
        elif self._is_tensor_in_use(owner, held):
            held.detach().copy_(held.new_tensor(value))
        elif isinstance(owner, MutableMapping):
            owner[self.name] = _like(held, value)
        else:
            setattr(owner, self.name, _like(held, value))

    def _owner(self) -> Any:
        buffer = getattr(sys.modules.get("torchrl.data"), "ReplayBuffer", ())
        return self._obj.sampler if isinstance(self._obj, buffer) else self._obj

    def _held(self) -> Any:
        owner = self._owner()
        return owner[self.name] if isinstance(owner, MutableMapping) else getattr(owner, self.name)

    def _is_tensor_in_use(self, owner: Any, held: Any) -> bool:
        """Whether optimizers, graphs or other processes may hold this torch tensor itself."""
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(held, torch.Tensor):
            return False
        if isinstance(getattr(type(owner), self.name, None), property):
            return False  # Its setter has to run.
        trained = isinstance(held, torch.nn.Parameter) or held.requires_grad
        return trained or isinstance(owner, torch.nn.Module)


def _like(held: Any, value: Any) -> Any:
    if hasattr(held, "new_tensor"):
        return held.new_tensor(value)
    if isinstance(held, np.generic):
        return type(held)(value)
    if isinstance(held, np.ndarray):
        return np.array(value, held.dtype)
    if hasattr(held, "at"):
        return held.at[...].set(np.array(value, held.dtype))
    if hasattr(held, "dtype"):
        return sys.modules["tensorflow"].constant(value, held.dtype)
    return value
