"""The chain of stages around a rule, and the life of its state.

`plan` resolves a spec against parameters. `step` runs one call: `scalars` does its scalar work, and
an `executor` runs the arithmetic of `elementwise`. `life` is what happens to the state between
steps, wherever a backend's `storage` keeps it, and `averaging` reads the average from there.
"""

from optiframe.chain.executor import ArrayExecutor, Executor, Rows
from optiframe.chain.plan import Cohort, Counters, Plan
from optiframe.chain.step import run_step
from optiframe.chain.storage import State, Storage

__all__ = [
    "ArrayExecutor",
    "Cohort",
    "Counters",
    "Executor",
    "Plan",
    "Rows",
    "State",
    "Storage",
    "run_step",
]
