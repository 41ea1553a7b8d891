"""A module's buffers, whose averages are in the entries of `optimizer.state` for their layers."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from optiframe.base.ops import Array
from optiframe.plan.plan import STEP
from optiframe.state import buffers
from optiframe.state.buffer_storage import BufferStorage, Named, is_real
from optiframe_torch import capture
from optiframe_torch.counts import run_counters
from optiframe_torch.describe import plain_paths
from optiframe_torch.state import lending
from optiframe_torch.step.buffers import FIRST_STEP

AVERAGE = "buffer_average."
"""Starts the key of each average in an entry."""
_PLAIN = (Tensor, nn.Parameter)

Table = tuple[str, dict[str, Any], Any]
"""A module's path, its buffers by their keys, and the keys of those that are not persistent."""


def tables_of(source: nn.Module | Mapping[str, Tensor]) -> list[Table]:
    if not isinstance(source, nn.Module):
        return [("", dict(source), ())]
    modules = dict(source.named_modules())
    paths = plain_paths(modules)
    return [
        (f"{paths[path]}.".lstrip("."), x._buffers, x._non_persistent_buffers_set)
        for path, x in modules.items()
    ]


def persistent_buffers(module: nn.Module) -> Iterator[Tensor]:
    for _, table, transient in tables_of(module):
        yield from (x for key, x in table.items() if key not in transient)


def _no_module() -> None:
    return None


class TorchBuffers(BufferStorage):
    """Holds only the modules' tables, so that the optimizer can be pickled without the model."""

    def __init__(self, source: nn.Module | Mapping[str, Tensor]) -> None:
        self._tables = tables_of(source)
        self._module: Any = weakref.ref(source) if isinstance(source, nn.Module) else _no_module
        self._containers: list[Any] = []
        self._children: list[Any] | None = None
        """What the modules' tables of submodules held when `_tables` was made."""
        self._homes: dict[str, Tensor] = {}
        """For each average, the parameter in whose entry it was last seen."""
        self._marks: dict[str, tuple[int, int]] = {}
        """The identity and version of each average, as we left it."""
        self.kept: dict[str, lending.Kept] = {}
        """Inside `averaged()`, the training buffers."""

    def join(self, storage: Any, optimizer: Any) -> "TorchBuffers":
        self._storage: Any = weakref.proxy(storage)
        self._optimizer = optimizer
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("_tables", "is_in_loop", "tentative")}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        TorchBuffers.__init__(self, {})
        vars(self).update(saved)

    def _places(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        """A buffer that is not persistent is a cache, which must fit its layer's attributes."""
        if self._children != _held_in(self._containers) and (module := self._module()) is not None:
            self._tables = tables_of(module)
            self._containers = [x._modules for x in module.modules() if x._modules or x is module]
            self._children = _held_in(self._containers)
        for prefix, table, transient in self._tables:
            for key, x in table.items():
                if x is not None and key not in transient:
                    yield prefix + key, table, key

    def read(self) -> Named:
        found: dict[int, tuple[str, Tensor]] = {}
        for name, table, key in self._places():
            x = table[key]
            if type(x) in _PLAIN and x.layout is torch.strided and not x.is_quantized:
                found.setdefault(id(x), (name, x))
            elif buffers.are_asked_for(self._optimizer.spec) and not nn.parameter.is_lazy(x):
                raise buffers.refusal(
                    f"the buffer {name} is not a plain dense tensor",
                    "If it is a constant, register it with persistent=False",
                )
        return dict(found.values())

    @torch.no_grad()
    def write(self, values: Mapping[str, Array]) -> None:
        every = self.read()
        for name, value in values.items():
            every[name].copy_(value)

    def read_averages(self, buffers: Mapping[str, Array]) -> Named:
        state, found = self._optimizer.state, {}
        for name, buffer in buffers.items():
            key = AVERAGE + name
            if key not in (entry := state.get(self._homes.get(name), ())):
                if not self._find(name):
                    continue
                entry = state[self._homes[name]]
            x = entry[key]
            if self._marks.get(name) != (mark := (id(x), x._version)):
                if name in self._marks and _is_wiped(entry, x):
                    continue
                self._marks[name] = mark
            if x.dtype is not buffer.dtype or x.device != buffer.device:
                with torch.inference_mode(False):
                    x = entry[key] = x.to(buffer.device, _dtype_of_average(buffer))
            found[name] = x
        return found

    def _find(self, name: str) -> bool:
        key, state = AVERAGE + name, self._optimizer.state
        for param in self._storage.params:
            if key in state.get(param, ()):
                self._homes[name] = param
                return True
        return False

    @torch.inference_mode(False)
    @torch.no_grad()
    def write_averages(self, values: Mapping[str, Array]) -> None:
        if not values:
            return
        capture.refuse(FIRST_STEP)
        self._storage.entries(create=True)
        state, layers = self._optimizer.state, buffers.layers(self._storage, self.read())
        for name, value in values.items():
            key = AVERAGE + name
            if key not in state.get(self._homes.get(name), ()) and not self._find(name):
                self._homes[name] = self._home(layers[name].indices)
            entry = state[self._homes[name]]
            old = entry.get(key)
            if old is not None and _form(old) == _form(value):
                old.copy_(value)  # A caller, or a captured graph, may hold it.
            else:
                entry[key] = value.clone()
        self.note({name: state[self._homes[name]][AVERAGE + name] for name in values})

    def note(self, averages: Named) -> None:
        """Take the last writes to these averages for our own."""
        self._marks.update((name, (id(x), x._version)) for name, x in averages.items())

    def _home(self, indices: list[int]) -> Tensor:
        """Distributed checkpoints restore only the entries of trained parameters."""
        params: list[Tensor] = self._storage.params
        trained = (params[index] for index in indices if params[index].requires_grad)
        return next(trained, params[run_counters.holder(params)])

    @torch.inference_mode(False)
    def keep(self, copies: Named) -> Any:
        every = self.read()
        self.kept = {name: lending.Kept.of(every[name], True, True) for name in copies}
        return self.kept, [(table, key, table[key]) for _, table, key in self._places()]

    @torch.inference_mode(False)
    def lend(self, values: Named) -> None:
        shared = {name for name, kept in self.kept.items() if kept.is_shared}
        self.write({name: x for name, x in values.items() if name not in shared})
        lending.move_out([*self.kept.values()])
        self.write({name: values[name] for name in shared})

    @torch.inference_mode(False)
    def give_back(self, kept: Any) -> None:
        every, places = kept
        for table, key, buffer in places:  # A layer may have replaced one, or `to` all of them.
            now = table[key]
            if now is None or (now.dtype, now.device) == (buffer.dtype, buffer.device):
                table[key] = buffer
        lending.move_back([*every.values()])
        self.write({n: x.weights for n, x in every.items() if not (x.is_shared and x.is_home)})
        self.kept = {}


def _held_in(containers: list[Any]) -> list[Any]:
    return [child for container in containers for child in container.values()]


def _form(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.dtype, x.device


def _dtype_of_average(buffer: Tensor) -> torch.dtype:
    return torch.float32 if is_real(buffer) and buffer.itemsize < 4 else buffer.dtype


def _is_wiped(entry: Mapping[str, Any], average: Tensor) -> bool:
    """Whether a host has zeroed the whole entry, as one that resets a layer does."""
    return not (torch.as_tensor(entry.get(STEP, 0)).any() or average.any())
