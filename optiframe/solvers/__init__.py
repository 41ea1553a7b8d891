"""Methods that need the loss itself. Importing this package adds them to the rules and stages.

A solver sees the model as one vector, through a `Problem`. What it finds goes through the chain
like any gradient, so counts, skips, averages and checkpoints are the chain's.
"""

from optiframe.solvers import evolutionary, lbfgs, natural_gradient, polyak  # noqa: F401
from optiframe.solvers.base import LossRule, Problem, Solver
from optiframe.solvers.line_search import LineSearch
from optiframe.solvers.minimize import minimize
from optiframe.solvers.multi_step import MultiStep
from optiframe.solvers.sam import Sam
from optiframe.solvers.subsample import Subsample
from optiframe.stages import registry

__all__ = [
    "LineSearch",
    "LossRule",
    "MultiStep",
    "Problem",
    "Sam",
    "Solver",
    "Subsample",
    "minimize",
]

registry.append(Sam, LineSearch, Subsample, MultiStep)
