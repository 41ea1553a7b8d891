"""A number for each element of a model, which does not depend on the framework."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from optiframe.base.ops import NUMPY
from optiframe.params.info import ParamInfo

PLACES = 2**24
"""The numbers wrap around here, since float32 cannot hold larger ones exactly."""


class Places(NamedTuple):
    """The numbers of one parameter's elements. They count up in its canonical layout."""

    first: int
    info: ParamInfo

    def values(self) -> np.ndarray:
        numbers = (self.first + np.arange(math.prod(self.info.shape))) % PLACES
        canonical = numbers.astype(np.float32).reshape(self.info.canonical_shape)
        return np.asarray(self.info.from_canonical(NUMPY, canonical))


def in_order(infos: Sequence[ParamInfo], indices: Iterable[int]) -> list[int]:
    """Sort parameters by shape and then by the numbers in their names, as every framework can."""

    def key(index: int) -> tuple[tuple[int, ...], list[int], str]:
        info = infos[index]
        return info.canonical_shape, [*map(int, re.findall(r"\d+", info.name))], info.name

    return sorted(indices, key=key)


def places(infos: Sequence[ParamInfo], indices: Iterable[int]) -> dict[int, Places]:
    order = in_order(infos, indices)
    firsts = itertools.accumulate((math.prod(infos[i].shape) for i in order), initial=0)
    return {i: Places(first, infos[i]) for i, first in zip(order, firsts, strict=False)}
