"""Reading a live `torch.optim` optimizer's state."""

import functools
from typing import Any

import numpy as np
import torch

from optiframe.backend import Driver
from optiframe.backend.stock import Deferred, Held, Stock, counterparts
from optiframe.errors import CheckpointError
from optiframe.rules import RULES
from optiframe_torch.counts.run_counters import PREFIX
from optiframe_torch.interop.reading import params_of
from optiframe_torch.state import stock_state


def read_stock(stock: Any, driver: Driver) -> Stock:
    name = type(stock).__name__
    kind = next((c.__name__ for c in type(stock).__mro__ if c.__module__.startswith("torch.")), "")
    if not isinstance(stock, torch.optim.Optimizer) or kind not in stock_state.RULES_OF:
        known = ", ".join(stock_state.RULES_OF)
        raise CheckpointError(f"cannot adopt a {name} on torch; expected torch.optim's {known}")
    ours, theirs = params_of(driver.native), params_of(stock)
    theirs = counterparts(ours, [*dict.fromkeys(theirs)], id, driver.storage.to_numpy, name)
    entries = [None if param is None else _own_state(stock, param) for param in theirs]
    if kind == "LBFGS":
        if [*map(id, theirs)] != [*map(id, stock.param_groups[0]["params"])]:
            raise CheckpointError("LBFGS's state needs the same parameters, in the same order")
        entries = [*stock_state.lbfgs_by_parameter(driver.plan, entries[0] or {})]
    result = stock_state.read(name, kind, entries, functools.partial(_to_numpy, driver))
    for index, mine in enumerate(ours):
        if theirs[index] is None and not mine.requires_grad:
            result.held[index] = Held(tuple(RULES), step=0)
    return result


def _own_state(stock: Any, param: Any) -> dict[str, Any]:
    """Leave out our run's counters, which a stock optimizer keeps if it has loaded our state."""
    return {n: x for n, x in stock.state.get(param, {}).items() if not str(n).startswith(PREFIX)}


def _to_numpy(driver: Driver, value: Any) -> Any:
    return Deferred(value, driver.storage.to_numpy) if torch.is_tensor(value) else np.array(value)
