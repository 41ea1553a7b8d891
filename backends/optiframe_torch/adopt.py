"""Reading stock `torch.optim` state, and driving an existing optiframe optimizer."""

from typing import Any

import numpy as np
import torch

from optiframe.checkpoint.adoption import ADAM, RADAM, SGD, Held, Stock, counterparts
from optiframe.checkpoint.native import Attached
from optiframe.driver import Driver
from optiframe.errors import CheckpointError
from optiframe.rules import RULES
from optiframe_torch import sharding
from optiframe_torch.describe import describe_module
from optiframe_torch.driver import TorchDriver
from optiframe_torch.optimizer import Optimizer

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
    ours = driver.native._params()
    theirs = [param for group in stock.param_groups for param in group["params"]]
    result = Stock(name, [], set())
    for own, param in zip(ours, counterparts(ours, theirs, id, driver.to_numpy, name), strict=True):
        if param is None:
            result.held.append(None if own.requires_grad else Held(tuple(RULES)))
            continue
        entry = {n: x for n, x in stock.state.get(param, {}).items() if x is not None}
        if step := int(entry.pop("step", 0)):  # Adagrad counts 0 for what never had a gradient.
            result.steps.add(step)
        slots = {n: _to_numpy(driver, x) for n, x in entry.items()}
        factors = {axis: slots.pop(n).squeeze(axis) for n, axis in _FACTORS.items() if n in slots}
        options = {key: x for slot in slots for key, x in _OPTIONS.get(slot, {}).items()}
        result.held.append(Held(_RULES[kind], slots, {} if kind == "Muon" else options, factors))
    if kind not in _UNCOUNTED and not result.steps:
        result.steps.add(0)
    return result


def _to_numpy(driver: Driver, value: Any) -> np.ndarray:
    return driver.to_numpy(value.to_dense()) if torch.is_tensor(value) else np.array(value)


class _GroupedDriver(TorchDriver):
    def set_rate(self, rate: float) -> None:
        """The first group gets the rate, and the others keep their ratios to it."""
        before = self.get_rate()
        for group in self.native.param_groups if rate != before else ():
            share = float(group["lr"]) / before if before else 1.0
            group["lr"] = rate * share


def attach(optimizer: Any, model: Any, state: None) -> Attached:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected the result of to_torch, got a {type(optimizer).__name__}")
    if optimizer._engine.swapped:
        raise RuntimeError("checkpoints cannot be used inside `with optimizer.averaged()`")
    driver = _GroupedDriver(optimizer, model)
    infos = driver.plan.infos
    if isinstance(model, torch.nn.Module):
        sharding.reshard(sharding.fsdp_modules(model))
        described, params = describe_module(model), optimizer._params()
        if not any(param in described for param in params):
            raise ValueError("this optimizer does not train this model")
        infos = [described.get(param, info) for param, info in zip(params, infos, strict=True)]
    return Attached(driver, infos)
