"""Several updates on one batch."""

from collections.abc import Mapping
from typing import Any, ClassVar

from optiframe.base.fields import Period, Positive
from optiframe.rules import Rule
from optiframe.solvers.base import Problem, Solver, Vector, dot, scaled
from optiframe.stages.base import read_stage
from optiframe.stages.clip import scale_to


class MultiStep(Solver, frozen=True, kw_only=True):
    """Each call makes `steps` updates. Their sum is then shortened to the 2-norm `max_norm`.

    These are the epochs of PPO: Schulman et al. 2017, "Proximal Policy Optimization Algorithms".
    """

    key: ClassVar = "multi_step"

    steps: Period
    max_norm: Positive | None = None
    schedules_count_calls: bool = False
    """Whether a schedule over updates advances only once in each call."""

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> "MultiStep | None":
        stage = read_stage(cls, data)
        return None if stage and stage.steps == 1 and stage.max_norm is None else stage

    def shorten(self, problem: Problem, start: Vector) -> None:
        xp, moved = problem.xp, problem.weights()
        move = moved - start
        share = scale_to(xp, xp.sqrt(dot(problem, move, move)), self.max_norm)
        problem.place(xp.where(share < 1, start + scaled(xp, share, move), moved))
