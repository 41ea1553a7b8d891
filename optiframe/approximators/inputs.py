"""The inputs of one call of `fit`, `predict` or `diff`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.approximators import checks, nesting
from optiframe.approximators.nesting import Path
from optiframe.networks.adapter import Example


class Inputs(NamedTuple):
    arrays: dict[Path, Any]
    own: bool
    """Whether each array starts with the members' axis."""

    @classmethod
    def read(
        cls, given: Sequence[Any], own: bool | None, keep: Callable[[Any], bool] | None = None
    ) -> "Inputs":
        """Each array becomes NumPy's, unless `keep` is true of it."""
        if not given:
            raise TypeError("at least one input is needed")
        arrays = nesting.flatten(given)
        for path, x in arrays.items():
            if keep is None or not keep(x):
                arrays[path] = checks.numeric(nesting.name(path), x)
        return cls(arrays, bool(own))

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(self.arrays)

    @property
    def named(self) -> dict[str, Any]:
        return {nesting.name(path): x for path, x in self.arrays.items()}

    @property
    def shapes(self) -> dict[Path, tuple[int, ...]]:
        """The shapes as one member sees them."""
        start = 1 if self.own else 0
        return {path: tuple(x.shape)[start:] for path, x in self.arrays.items()}

    def check_lengths(self) -> None:
        checks.check_lengths({nesting.name(path): x for path, x in self.shapes.items()})

    def as_batch_of_one(self) -> "Inputs":
        arrays = {path: x[:, None] if self.own else x[None] for path, x in self.arrays.items()}
        return Inputs(arrays, self.own)

    def cast(self, dtype: np.dtype) -> tuple[Any, ...]:
        """The arrays, with NumPy's floats in this dtype."""
        arrays = self.arrays.values()
        return tuple(checks.as_dtype(x, dtype) if isinstance(x, np.ndarray) else x for x in arrays)

    def example(self) -> Example:
        """The network's arguments for one row of zeros."""
        rows = [x[0, :1] if self.own else x[:1] for x in self.arrays.values()]
        zeros = [np.zeros_like(checks.numeric("input", row)) for row in rows]
        return nesting.arguments(self.paths, zeros)
