"""Watches and captures torch steps, on a GPU or on CPU tensors that are treated as a GPU's."""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from optiframe_torch import capture
from optiframe_torch.step import kernels
from support import DEVICE

_READS = ("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__array__", "cpu")


class _NoReads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func.__name__ not in _READS, f"{func.__name__} would wait for the device"
        return func(*args, **kwargs or {})


class Recording(TorchDispatchMode):
    """The operations, views left out, and the kernels of a block, in which nothing may be read."""

    def __init__(self):
        super().__init__()
        self.calls, self.launches = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "it waits for the device"
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    @classmethod
    @contextlib.contextmanager
    def made(cls):
        def launch(*args):
            recording.calls.append((original, args, {}, None))
            recording.launches += 1
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                original(*args)

        recording, jit = cls(), kernels.gpu_module("jit")
        with contextlib.ExitStack() as stack:
            if jit:
                original = jit.launch
                stack.enter_context(mock.patch.object(jit, "launch", launch))
            stack.enter_context(_NoReads())
            yield stack.enter_context(recording)

    @property
    def largest_result(self):
        results = tree_leaves([result for *_, result in self.calls])
        return max((x.numel() for x in results if x is not None), default=0)

    @torch.no_grad()
    def replay(self):
        """As a CUDA graph does: no Python of ours runs, and each result lands where it did."""
        for func, args, kwargs, result in self.calls:
            pairs = zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True)
            for place, value in pairs:
                if place is not value:
                    place.copy_(value)


class SimulatedGraph:
    """For `torch.cuda.CUDAGraph`. Unlike a real capture, this one also runs what it records."""

    @contextlib.contextmanager
    def capturing(self):
        with mock.patch.object(capture, "is_capturing", lambda: True), Recording.made() as made:
            yield
        self.replay = made.replay


def graphs():
    """The context in which `torch.cuda.graph` works on `DEVICE`."""
    if DEVICE == "cuda":
        return contextlib.nullcontext()
    return mock.patch.multiple(torch.cuda, CUDAGraph=SimulatedGraph, graph=SimulatedGraph.capturing)


def captured(function):
    """Runs `function` once, and returns what replays it."""
    with graphs(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    if DEVICE == "cuda":
        graph.replay()
    return graph.replay
