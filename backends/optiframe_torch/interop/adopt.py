"""Reading stock `torch.optim` state."""

from typing import Any

import numpy as np
import torch

from optiframe.backend import Driver
from optiframe.backend.stock import ADAM, RADAM, SGD, Held, Stock, counterparts
from optiframe.errors import CheckpointError
from optiframe.rules import RULES

# The rules' slots have torch's names.
_RULES = {
    "SGD": SGD,
    "Adam": ADAM,
    "AdamW": ADAM,
    "SparseAdam": ADAM,
    "Adamax": ("adamax",),
    "NAdam": ("nadam",),
    "RAdam": RADAM,
    "Adadelta": ("adadelta",),
    "Adagrad": ("adagrad",),
    "RMSprop": ("rmsprop",),
    "Adafactor": ("adafactor",),
    "Muon": ("muon",),
}
_UNCOUNTED = ("SGD", "Muon")
_FACTORS = {"row_var": -1, "col_var": -2}
_OPTIONS: dict[str, dict[str, Any]] = {
    "momentum_buffer": {"lr_in_momentum": False},
    "max_exp_avg_sq": {"amsgrad_mode": "raw"},
}


def read_stock(stock: Any, driver: Driver) -> Stock:
    name = type(stock).__name__
    kind = next((c.__name__ for c in type(stock).__mro__ if c.__module__.startswith("torch.")), "")
    if not isinstance(stock, torch.optim.Optimizer) or kind not in _RULES:
        raise CheckpointError(
            f"cannot adopt a {name} on torch; expected torch.optim's {', '.join(_RULES)}"
        )
    ours = [param for group in driver.native.param_groups for param in group["params"]]
    theirs = [param for group in stock.param_groups for param in group["params"]]
    result = Stock(name, [], set())
    for mine, param in zip(
        ours, counterparts(ours, theirs, id, driver.storage.to_numpy, name), strict=True
    ):
        if param is None:
            result.held.append(None if mine.requires_grad else Held(tuple(RULES), step=0))
            continue
        entry = {n: x for n, x in stock.state.get(param, {}).items() if x is not None}
        if step := int(entry.pop("step", 0)):  # Adagrad counts 0 for what never had a gradient.
            result.steps.add(step)
        slots = {n: _to_numpy(driver, x) for n, x in entry.items()}
        factors = {axis: slots.pop(n).squeeze(axis) for n, axis in _FACTORS.items() if n in slots}
        options = {key: x for slot in slots for key, x in _OPTIONS.get(slot, {}).items()}
        count = None if kind in _UNCOUNTED and (slots or not stock.state) else step
        result.held.append(
            Held(_RULES[kind], slots, {} if kind == "Muon" else options, factors, count)
        )
    if kind not in _UNCOUNTED and not result.steps:
        result.steps.add(0)
    return result


def _to_numpy(driver: Driver, value: Any) -> np.ndarray:
    return driver.storage.to_numpy(value.to_dense()) if torch.is_tensor(value) else np.array(value)
