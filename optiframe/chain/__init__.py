"""The chain: accumulate, check finite, clip, L2 term, decay, rule, lookahead, average.

`Plan` resolves a spec against a list of parameters, `Tick` does one call's scalar work,
`elementwise` holds the arithmetic on arrays, and `run_step` joins them for any array library.
"""

from optiframe.chain.plan import Cohort, Counters, Plan
from optiframe.chain.step import ListStore, Rows, Store, run_step
from optiframe.chain.tick import Tick

__all__ = ["Cohort", "Counters", "ListStore", "Plan", "Rows", "Store", "Tick", "run_step"]
