"""One safetensors file with a JSON header and a checksum.

The header may hold NumPy arrays at any depth, so a `state_dict()` can be put in it as it is. They
are stored as tensors named by their path, and `read` puts them back. Tuples come back as lists.

The metadata is `optiframe`, the version of this layout (1), `kind`, `header` and `crc32`, a
checksum of the header and the tensors.
"""

import contextlib
import json
import math
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from optiframe.base import atomic, versions
from optiframe.errors import CheckpointError
from optiframe.spec import Spec

FORMAT = 1
PathLike = str | os.PathLike[str]

_ARRAY, _FLOAT = "$array", "$float"


class DamagedError(CheckpointError):
    """The file is not as it was written."""


def write(
    path: PathLike, kind: str, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    """Write the file, or raise and leave what was at `path` whole."""
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps(_encoded(header, "", tensors), allow_nan=False)
    metadata = {
        "optiframe": str(FORMAT),
        "kind": kind,
        "header": text,
        "crc32": _checksum(text, tensors),
    }
    with atomic.replacing(path) as scratch:
        try:
            safetensors.numpy.save_file(tensors, scratch, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {os.fspath(path)}: {error}") from error


class Stored:
    """An array in an open file, which is read whenever NumPy asks for it."""

    def __init__(self, file: Any, name: str) -> None:
        self._file, self._name = file, name
        self.shape = tuple(file.get_slice(name).get_shape())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._file.get_tensor(self._name), dtype)


def read(path: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and arrays that `write` was given, after checking the whole file."""
    with _checked(path, kind, lambda file, name: file.get_tensor(name)) as content:
        return content


@contextlib.contextmanager
def opened(path: PathLike, kind: str) -> Iterator[dict[str, Any]]:
    """Yield the header with `Stored` arrays, so that they need not all be in memory at once."""
    with _checked(path, kind, Stored) as (header, _):
        yield header


@contextlib.contextmanager
def _checked(path: PathLike, kind: str, array: Callable[[Any, str], Any]) -> Iterator[Any]:
    where = os.fspath(path)
    with open(where, "rb"):  # For a missing file or a folder, Python's error is clearer.
        pass
    with contextlib.ExitStack() as stack:
        try:
            # A mapped file would count as the process's memory too.
            file = stack.enter_context(safetensors.safe_open(where, "numpy", backend="pread"))
            metadata = file.metadata() or {}
            _check_kind(where, metadata, kind)
            tensors = {name: array(file, name) for name in file.keys()}  # noqa: SIM118
            checksum = _checksum(text := metadata.get("header", ""), tensors)
        except (safetensors.SafetensorError, TypeError) as error:
            raise DamagedError(
                f"{where} is truncated, corrupted or not a safetensors file ({error})"
            ) from error
        if metadata.get("crc32") != checksum:
            raise DamagedError(f"{where} is corrupted: its content does not match its checksum")
        try:
            header = _decoded(json.loads(text), tensors)
        except (KeyError, TypeError, ValueError) as error:
            raise DamagedError(f"{where} has a corrupted header ({error!r})") from error
        yield header, tensors


def read_spec(path: PathLike) -> Spec:
    """Read the spec of the optimizer that saved a file, so that you can build that optimizer again.

    Args:
        path: A file that `checkpoint.save` or `Optimizer.save` wrote.

    Returns:
        The spec that the optimizer was made with. Settings that were written during the run, such
            as a scheduler's rate, are not part of it. `load` restores those.

    Raises:
        CheckpointError: The file is damaged, has a newer format or does not hold an optimizer. Or
            the spec contained a Python function, and so was not saved.
        OSError: The file cannot be opened.
        SpecError: The spec names a rule or a stage of your own that is not registered yet.

    Examples:
        >>> import optiframe, torch
        >>> optimizer = optiframe.Optimizer({"name": "lion", "lr": 0.001}, torch.nn.Linear(2, 1))
        >>> optimizer.save("run.safetensors")
        >>> spec = optiframe.checkpoint.read_spec("run.safetensors")
        >>> spec.name, spec.lr
        ('lion', 0.001)
    """
    with opened(path, "optimizer") as saved:
        spec = saved.get("spec")
    if spec is None:
        raise CheckpointError(f"{os.fspath(path)} has no spec: it held a Python callable")
    return Spec(spec)


def _check_kind(where: str, metadata: Mapping[str, str], kind: str) -> None:
    if "optiframe" not in metadata:
        raise CheckpointError(f"{where} is a safetensors file, but optiframe did not write it")
    versions.readable(metadata["optiframe"], FORMAT, where)
    if metadata.get("kind") != kind:
        raise CheckpointError(f"{where} holds a saved {metadata.get('kind')}, not a saved {kind}")


def _checksum(text: str, tensors: Mapping[str, np.ndarray]) -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        array = np.asarray(tensors[name])
        crc = zlib.crc32(f"{name} {array.dtype.name} {list(array.shape)}".encode(), crc)
        crc = zlib.crc32(array.reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"


def _encoded(value: Any, path: str, tensors: dict[str, np.ndarray]) -> Any:
    """`value` as strict JSON data. Its arrays are added to `tensors`."""
    if isinstance(value, np.ndarray):
        name = path[1:]
        while name in tensors:
            name += "'"
        tensors[name] = np.asarray(value, order="C")
        return {_ARRAY: name}
    if isinstance(value, Mapping):
        return {key: _encoded(item, f"{path}/{key}", tensors) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_encoded(item, f"{path}/{i}", tensors) for i, item in enumerate(value)]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT: str(value)}
    return value


def _decoded(value: Any, tensors: dict[str, np.ndarray]) -> Any:
    """The inverse of `_encoded`. The arrays that it uses are taken out of `tensors`."""
    if isinstance(value, list):
        return [_decoded(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {_ARRAY}:
        return tensors.pop(value[_ARRAY])
    if value.keys() == {_FLOAT}:
        return float(value[_FLOAT])
    return {key: _decoded(item, tensors) for key, item in value.items()}
