"""A runner's variables as NumPy arrays.

`chosen` has one flag for each member; a single network counts as one member.
"""

import math
from collections.abc import Sequence

import numpy as np

from optiframe.base.ops import NUMPY
from optiframe.networks.runner import Parts, Runner
from optiframe.params import ParamInfo
from optiframe.params.flat_order import in_vector


def flatten(infos: Sequence[ParamInfo], arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Join parameters in their canonical layout along the last axis. Leading axes stay."""
    flat = []
    for info, array in zip(map(in_vector, infos), arrays, strict=True):
        lead = array.shape[: array.ndim - len(info.shape)]
        flat.append(info.to_canonical(NUMPY, array, lead).reshape(*lead, math.prod(info.shape)))
    return np.concatenate(flat, -1)


def unflatten(runner: Runner, flat: np.ndarray) -> list[np.ndarray]:
    infos, lead = list(map(in_vector, runner.parts.infos)), flat.shape[:-1]
    ends = np.cumsum([math.prod(info.shape) for info in infos])
    return [
        info.from_canonical(NUMPY, x.reshape(lead + info.canonical_shape), lead)
        for info, x in zip(infos, np.split(flat, ends[:-1], -1), strict=True)
    ]


def read_all(runner: Runner) -> list[np.ndarray]:
    """The parameters and then the buffers."""
    return [runner.read(variable) for variable in (*runner.params, *runner.buffers)]


def values_of(parts: Sequence[Parts], members: int | None) -> list[np.ndarray]:
    """What `read_all` would give for these networks."""
    every = [[p.runner.read(x) for x in (*p.params, *p.buffers.values())] for p in parts]
    return every[0] if members is None else [np.stack(x) for x in zip(*every, strict=True)]


def merged(new: np.ndarray, old: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    if chosen.all():
        return new
    return np.where(chosen.reshape(-1, *[1] * (old.ndim - 1)), new, old)


def write(runner: Runner, values: Sequence[np.ndarray], chosen: np.ndarray) -> None:
    """Set the parameters, and the buffers too if `values` includes them."""
    runner.require_training_weights("setting weights")
    for variable, value in zip((*runner.params, *runner.buffers), values, strict=False):
        runner.write(
            variable, value if chosen.all() else merged(value, runner.read(variable), chosen)
        )
