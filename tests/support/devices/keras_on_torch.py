"""Keras on torch, whose CPU tensors are treated as a device's."""

import keras
import numpy as np
from torch.overrides import TorchFunctionMode

import optiframe
from optiframe_torch import ops
from support import make, native, to_numpy
from support.problem import FULL_CHAIN, draw, relative_error

READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}


class Reads(TorchFunctionMode):
    """Counts the calls that would wait for a device."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in READS
        return function(*args, **(kwargs or {}))


def run(name):
    spec, (start, grads) = {"name": name, **FULL_CHAIN}, draw(16)
    grads[6]["b"] = np.full(7, np.nan)
    variables = {n: keras.Variable(x, dtype="float64", name=n) for n, x in start.items()}
    optimizer, reference, waits = optiframe.to_keras(spec), make("numpy", spec, start), []
    for call, grad in enumerate(grads):
        if call == 10:
            optimizer.learning_rate = reference.lr = 0.07
        tensors = [native("torch", grad[n]).detach() for n in variables]
        with Reads() as reads:
            optimizer.apply(tensors, variables.values())
        reference.step(grad)
        waits += [call] * bool(reads.count)
    assert waits == [0, 10], waits
    assert (optimizer.metrics["step"], optimizer.metrics["skipped"]) == (7, 1)
    assert relative_error(to_numpy(variables), reference.params, start) < 1e-10


if __name__ == "__main__":
    ops.on_host = lambda tensors: False
    for rule in ("nadam", "muon"):
        run(rule)
