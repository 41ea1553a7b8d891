"""The weights and gradients on which optimizers are compared, and the measure of their gap."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from optiframe.backend.running import Running
from optiframe.comparing.sides import Side
from optiframe.comparing.views import View, relative

_SMALLEST = 1e-6
"""A tensor's elements go down to this share of its largest, for epsilons to show."""
_NORMS = (10.0, 0.1)
"""The steps' gradients have these norms, whatever the model's size, for clipping to show."""
_ROUNDINGS = 30
"""How many of the weights' own roundings a gap may hold and still count as none."""


@dataclasses.dataclass(frozen=True)
class Trial:
    view: View
    """The vector is in its order."""
    steps: int
    scale: float
    """Of the gradients."""

    @functools.cached_property
    def start(self) -> np.ndarray:
        """Not the model's weights, whose biases of 0 would hide a decay."""
        return np.random.default_rng(0).normal(size=sum(self.view.sizes))

    def with_few_tensors(self) -> "Trial | None":
        """With gradients only for the first and last of each role, if that spares much."""
        by_role: dict[str, list[str]] = {}
        for info in itertools.compress(self.view.infos, self.view.trained):
            by_role.setdefault(info.role, []).append(info.name)
        kept = {name for names in by_role.values() for name in (names[0], names[-1])}
        if self.view.trained.sum() < 2 * len(kept):
            return None
        others = {info.name for info in self.view.infos} - kept
        return dataclasses.replace(self, view=dataclasses.replace(self.view, untrained=others))

    def gradients(self) -> Iterator[np.ndarray]:
        random = np.random.default_rng(1)
        norms = self.scale * random.permutation(np.geomspace(*_NORMS, self.steps))
        spans = (random.permutation(np.geomspace(1, _SMALLEST, n)) for n in self.view.sizes)
        sizes = np.concatenate([x / (np.linalg.norm(x) or 1) for x in spans])
        sizes *= self.spread(self.view.trained)
        for norm in norms:
            gradient = random.normal(0.3, 1, sizes.size) * sizes
            yield gradient * (norm / (np.linalg.norm(gradient) or 1))

    def follow(self, runs: Sequence[tuple[Running, View]]) -> Iterator[np.ndarray]:
        """After each step and for each run, how far each element is from its start."""
        trained = self.spread(self.view.trained)
        for gradient in self.gradients():
            for running, view in runs:
                running.step(view.split(gradient))
            weights = [view.join(running.weights()) for running, view in runs]
            yield np.where(trained, weights - self.start, 0.0)

    def path(self, side: Side, view: View) -> np.ndarray:
        """By step and element."""
        with side.running(view, self.start) as running:
            return np.concatenate([*self.follow([(running, view)])])

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From a value for each tensor to one for each element."""
        return np.repeat(values, self.view.sizes)

    def floors(self, rounding: float) -> np.ndarray:
        """For each tensor, the gap that the rounding of its weights may make."""
        return _ROUNDINGS * rounding * self.view.norms(self.start)

    def relative(self, gaps: np.ndarray, travels: np.ndarray, rounding: float) -> np.ndarray:
        """Each tensor's gap at each step, over the furthest that it got from its start."""
        furthest = np.where(np.isfinite(travels), travels, 0.0).max(axis=0)
        return relative(gaps, furthest, self.floors(rounding))
