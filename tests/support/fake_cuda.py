"""Tensors that claim to be on a GPU, and obey CUDA's rules on mixing devices.

They are CPU tensors whose storage bears a mark. One mode answers Python's questions about devices,
and another hands the mark on through each operation, and refuses what CUDA would.
"""

import contextlib
from unittest import mock

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

CPU, aten = torch.device("cpu"), torch.ops.aten
_COPIES = {aten.copy_, aten._foreach_copy_, aten.set_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_TAKE_A_HOST_SCALAR = {aten.fill_, aten.masked_fill, aten.masked_fill_}
_ANSWERS = {
    Tensor.device.__get__: lambda device: device,
    Tensor.is_cuda.__get__: lambda device: True,
    Tensor.is_cpu.__get__: lambda device: False,
    Tensor.get_device: lambda device: device.index,
    Tensor.is_shared: lambda device: True,
}


def _storage(x):
    while _functorch.is_functorch_wrapped_tensor(x):
        x = _functorch.get_unwrapped(x)
    if is_traceable_wrapper_subclass(x):  # A DTensor is where its shard is.
        return _storage(getattr(x, x.__tensor_flatten__()[0][0]))
    return (x._values() if x.is_sparse else x).untyped_storage()


def _tensors(*trees):
    return [x for x in tree_leaves(trees) if isinstance(x, Tensor)]


def _device(x):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return getattr(_storage(x), "claimed", CPU)


def _first_gpu(tensors):
    return next((device for device in map(_device, tensors) if device != CPU), CPU)


def _claim(results, device):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        for x in _tensors(results):
            for part in (x._indices(), x._values()) if x.is_sparse else (x,):
                _storage(part).claimed = device
    return results


class _Machine:
    def __init__(self):
        self.current = 0
        self.ambient = CPU
        """Where C++ makes a tensor from nothing: beside the arguments of the call from Python."""

    def named(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        is_current = device.type == "cuda" and device.index is None
        return torch.device("cuda", self.current) if is_current else device

    def set_device(self, device):
        self.current = self.named(device).index

    @contextlib.contextmanager
    def making_on(self, device):
        before, self.ambient = self.ambient, device
        try:
            yield
        finally:
            self.ambient = before


class _Claims(TorchFunctionMode):
    def __init__(self, machine):
        super().__init__()
        self._machine = machine

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, machine = dict(kwargs or {}), self._machine
        device = _first_gpu(_tensors(args, kwargs))
        if func in _ANSWERS and device != CPU:
            return _ANSWERS[func](device)
        if func in (Tensor.numpy, Tensor.__array__) and device != CPU and not kwargs.get("force"):
            raise TypeError(f"can't convert {device} device type tensor to numpy")
        if func in (Tensor.to, Tensor.type_as, Tensor.cpu, Tensor.cuda):
            return self._moved(func, *args, **kwargs)
        if func is Tensor.pin_memory:
            return args[0].clone()
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is not None and machine.named(kwargs["device"]).type != "meta":
            device, kwargs["device"] = machine.named(kwargs["device"]), CPU
            if func in (torch.as_tensor, torch.asarray) and not torch.is_tensor(args[0]):
                func = torch.tensor  # Another device shares no memory with NumPy.
            elif func in (torch.as_tensor, torch.asarray):
                return self._moved(Tensor.to, args[0], device, kwargs.get("dtype"))
            with machine.making_on(device):
                return _claim(func(*args, **kwargs), device)
        with machine.making_on(device):
            result = func(*args, **kwargs)
        return (
            _claim(result, device) if func in (Tensor.__deepcopy__, Tensor.new_tensor) else result
        )

    def _moved(self, func, x, *args, copy=False, **kwargs):
        device, dtype = {Tensor.cpu: CPU, Tensor.cuda: "cuda"}.get(func, _device(x)), x.dtype
        for given in (*args, *kwargs.values()):
            if isinstance(given, Tensor):
                device, dtype = _device(given), given.dtype
            elif isinstance(given, torch.dtype):
                dtype = given
            elif type(given) in (str, int, torch.device):
                device = given
        device, layout = self._machine.named(device), kwargs.get("memory_format")
        if device.type == "meta":
            return x.to(device, dtype)
        moved = x.to(dtype, copy=copy or device != _device(x), memory_format=layout)
        return _claim(moved, device)


class _Rules(TorchDispatchMode):
    def __init__(self, machine):
        super().__init__()
        self._machine = machine

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not Tensor and hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # A DTensor comes back with its shard.
        kwargs, name = kwargs or {}, func.name()
        tensors = _tensors(args, kwargs)
        if (
            func.namespace in ("c10d", "_c10d_functional")
            and _first_gpu(tensors) == CPU
            and tensors
        ):
            raise RuntimeError("No backend type associated with device type cpu")
        if func.overloadpacket in _COPIES or func.is_view:
            return func(*args, **kwargs)
        if name.startswith("aten::_foreach_"):
            return self._for_each(func, args, kwargs)
        device = _common_device(func, args, kwargs) if tensors else self._machine.ambient
        return _claim(func(*args, **kwargs), device)

    def _for_each(self, func, args, kwargs):
        rows = ([x[i] if isinstance(x, list) else x for x in args] for i in range(len(args[0])))
        devices = [_common_device(func, row, {}) for row in rows]
        results = func(*args, **kwargs)
        for result, device in zip(results or (), devices, strict=False):
            _claim(result, device)
        return results


def _common_device(func, args, kwargs):
    """Only indices, and single numbers that an element-wise operation reads, may be on the host."""
    packet, tensors = func.overloadpacket, _tensors(args, kwargs)
    written = _tensors(args[:1] * packet.__name__.endswith("_"), kwargs.get("out"))
    if packet in _INDEXING:
        indices = [x for x in _tensors(args[1]) if _device(x) != CPU]
        tensors, written = [args[0], *indices, *_tensors(args[2:3])], [args[0]]
    is_pointwise = torch.Tag.pointwise in func.tags or packet.__name__.startswith("_foreach_")
    if is_pointwise or packet in _TAKE_A_HOST_SCALAR | _INDEXING:
        tensors = [*written, *(x for x in tensors if x.ndim or _device(x) != CPU)]
    if len(devices := {*map(_device, tensors)}) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got {found}")
    return devices.pop() if devices else CPU


def _cloned(storage, clone=torch.UntypedStorage.clone):
    (copy := clone(storage)).claimed = getattr(storage, "claimed", CPU)
    return copy


def _grouped(lists, with_indices=False):
    """For torch's own optimizers, which ask C++ where their tensors are."""
    groups = {}
    for position, first in enumerate(lists[0]):
        key = first.device, first.dtype
        columns, positions = groups.setdefault(key, ([[] for _ in lists], []))
        positions += [position] * with_indices
        for column, tensors in zip(columns, lists, strict=True):
            column += tensors[position : position + 1]
    return groups


@contextlib.contextmanager
def fake_cuda(count=1):
    """In this context torch seems to have so many GPUs."""
    machine = _Machine()
    functions = {
        "device_count": lambda: count,
        "current_device": lambda: machine.current,
        "set_device": machine.set_device,
        # All draws come from the CPU's generator.
        "get_rng_state": lambda device: torch.get_rng_state(),
        "set_rng_state": lambda state, device: torch.set_rng_state(state),
    }
    generator = torch.Generator

    class Generator(generator):
        def __new__(cls, device=None):
            return generator()

    with (
        mock.patch.multiple(torch.cuda, **functions),
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(torch.UntypedStorage, "clone", _cloned),
        mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", _grouped),
        _Claims(machine),
        _Rules(machine),
    ):
        yield
