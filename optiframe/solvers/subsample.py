"""Updates on some rows of the batch."""

import functools
import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta

from optiframe.base.fields import Count, Period
from optiframe.rules import Rule
from optiframe.solvers.base import Problem, Solver
from optiframe.stages.base import read_stage


class Subsample(Solver, frozen=True, kw_only=True):
    """Each update sees a `fraction` of the batch's rows, or a number of `rows`. They are drawn from
    the seed and the count, without replacement unless `replace` is true.

    A bare whole number above 1 is `rows`. Arrays may be in dicts, lists and tuples; any other
    object is passed whole.
    """

    key: ClassVar = "subsample"

    fraction: Annotated[float, Meta(gt=0, le=1)] | None = None
    rows: Period | None = None
    replace: bool = False
    seed: Count = 0

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> "Subsample | None":
        given = data.get(cls.key)
        is_count = type(given) is int and given > 1
        stage = read_stage(cls, {cls.key: {"rows": given} if is_count else given})
        return None if stage and stage.fraction == 1 else stage

    def check(self) -> None:
        if (self.fraction is None) == (self.rows is None):
            raise ValueError("give either fraction or rows")

    def draw(self, problem: Problem) -> None:
        problem.use_rows(functools.partial(self._rows, problem))

    def _rows(self, problem: Problem, total: int) -> np.ndarray | None:
        size = self.rows or max(1, math.floor((self.fraction or 0) * total + 1e-9))
        if size >= total:
            return None
        generator = np.random.default_rng([self.seed, int(problem.calls())])
        return generator.choice(total, size, replace=self.replace)
