"""The weights and gradients on which optimizers are compared, and the steps that they make."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from optiframe.backend.running import Running, StandIns
from optiframe.compare.sides import Side
from optiframe.compare.simulation import Simulation
from optiframe.compare.views import View
from optiframe.spec import Spec, optional

_SMALLEST = 1e-6
"""A tensor's elements go down to this share of its largest, for epsilons to show."""
_NORMS = (10.0, 0.1)
"""The steps' gradients have these norms, whatever the model's size, for clipping to show."""
_TURN = 100
"""The gradients' mean changes its sign after so many steps, or a long run would overflow."""


class Runner(NamedTuple):
    """A side, with the names and the layout in which it sees the weights."""

    side: Side
    view: View


def simulated(spec: Spec, view: View) -> Runner:
    """For a spec of our own making, whose patterns need not match."""
    return Runner(Side(optional.everywhere(spec)), view.all_named())


class CannotSkipError(Exception):
    """A side keeps a count that cannot be moved, so it must make each step."""


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    view: View
    """The vector is in its order."""
    counts: Sequence[int]
    """The steps that are made, in order and counted from 0. The sides skip the others."""
    scale: float = 1.0
    """Of the gradients."""
    paces: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """For each unit of a schedule, such as epochs, how many pass in one step."""
    of_average: bool = False
    """It looks at the average of each side that keeps one, in place of the weights."""
    is_steady: bool = False
    """Each step has the gradient of the first."""

    @functools.cached_property
    def start(self) -> np.ndarray:
        """Not the model's weights, whose biases of 0 would hide a decay."""
        random, is_trained = np.random.default_rng(0), self.spread(self.view.trained)
        start = np.empty(is_trained.size)
        for where in (is_trained, ~is_trained):
            start[where] = random.normal(size=where.sum())
        return start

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
        """Like `start`, they do not depend on the untrained tensors, which can so be cut out."""
        random, is_trained = np.random.default_rng(1), self.spread(self.view.trained)
        norms = self.scale * random.permutation(np.geomspace(*_NORMS, len(self.counts)))
        lengths = itertools.compress(self.view.sizes, self.view.trained)
        spans = (random.permutation(np.geomspace(1, _SMALLEST, n)) for n in lengths)
        sizes = np.concatenate([[], *(x / (np.linalg.norm(x) or 1) for x in spans)])
        for position, norm in enumerate(norms):
            drawn = random.normal(0.3 * (-1) ** (position // _TURN), 1, sizes.size) * sizes
            gradient = np.zeros(is_trained.size)
            gradient[is_trained] = drawn * (norm / (np.linalg.norm(drawn) or 1))
            yield gradient

    def follow(self, runs: Sequence[tuple[Running, View]]) -> Iterator[np.ndarray]:
        """After each step and for each run, how far each element is from its start."""
        trained, done = self.spread(self.view.trained), 0
        gradients = itertools.repeat(next(self.gradients())) if self.is_steady else self.gradients()
        for count, gradient in zip(self.counts, gradients, strict=False):
            weights = []
            for running, view in runs:
                if count > done and not running.skip(count - done):
                    raise CannotSkipError
                self._advance(running, count - done)
                running.step(view.split(gradient))
                self._advance(running, 1)
                shown = (running.average if self.of_average else None) or running.weights
                weights.append(view.join(shown()))
            done = count + 1
            yield np.where(trained, weights - self.start, 0.0)

    def _advance(self, running: Running, steps: int) -> None:
        if steps and self.paces and running.advance:
            running.advance(**{unit: pace * steps for unit, pace in self.paces.items()})

    @contextlib.contextmanager
    def started(self, runners: Sequence[Runner]) -> Iterator[list[tuple[Running, View]]]:
        with contextlib.ExitStack() as stack:
            runs = ((x.running(view, self.start, len(self.counts)), view) for x, view in runners)
            yield [(stack.enter_context(running), view) for running, view in runs]

    def simulation(self, spec: Spec) -> Simulation:
        """As `simulated`, for a caller that makes the steps itself."""
        view = self.view.all_named()
        stand_ins = StandIns(view.infos, view.split(self.start), view.untrained)
        return Simulation(optional.everywhere(spec), stand_ins)

    def path(self, runner: Runner) -> np.ndarray:
        """By step and element."""
        with self.started([runner]) as runs:
            return np.concatenate([*self.follow(runs)])

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From a value for each tensor to one for each element."""
        return np.repeat(values, self.view.sizes)
