"""The torch backend. Importing it does not import torch."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.backend import Attached, Backend, Driver, Listing
from optiframe.backend.comparing import Habits, Running, StandIns
from optiframe.backend.observing import Observer
from optiframe.backend.stock import Stock
from optiframe.base import trees
from optiframe.params import ParamInfo
from optiframe.spec import Spec


class TorchBackend(Backend):
    name = extra = "torch"
    requires = libraries = packages = ("torch",)
    keeps_order = True
    call = "optiframe.to_torch({}, model)"
    habits = Habits(".", "weight", "weight", "weight", "bias", outputs_first=True)

    def handles(self, params: Any) -> bool:
        torch, leaves = sys.modules.get("torch"), trees.flatten(params).values()
        return torch is not None and any(
            isinstance(x, (torch.nn.Module, torch.Tensor)) for x in leaves
        )

    def driver(
        self, spec: Spec, params: Any, members: int | None, infos: Sequence[ParamInfo] | None
    ) -> Driver:
        from optiframe_torch import driver

        return driver.create(spec, params, members, infos)

    def describe(self, params: Any, members: int | None) -> Listing:
        from optiframe_torch import driver

        return driver.listing(params, members)

    def native(self, spec: Spec, model: Any, **options: Any) -> Any:
        from optiframe_torch.optimizer import Optimizer

        optimizer = Optimizer(model, spec=spec)
        optimizer.storage.follow(options.get("source"))
        return optimizer

    def attach(self, optimizer: Any, model: Any, state: Any) -> Attached:
        from optiframe_torch import driver

        return driver.attach(optimizer, model, state)

    def read_stock(self, stock: Any, driver: Driver) -> Stock:
        from optiframe_torch.interop import adopt

        return adopt.read_stock(stock, driver)

    def read_spec(self, optimizer: Any, scheduler: Any, model: Any) -> Spec:
        from optiframe_torch.interop import reading

        return reading.read(optimizer, scheduler, model)

    def selectors(self, params: Sequence[Any], model: Any) -> list[str]:
        from optiframe_torch.interop import reading

        return reading.selectors(params, reading.infos_of(model))

    def build_stock(self, spec: Spec, library: str, params: Any) -> Any:
        from optiframe_torch.interop import stock

        return stock.build(spec, params)

    def runs(self, optimizer: Any) -> bool:
        """Any function is taken for one of torch parameters."""
        first = optimizer[0] if isinstance(optimizer, (tuple, list)) and optimizer else optimizer
        holds_groups = hasattr(getattr(first, "optimizer", first), "param_groups")
        return holds_groups or (callable(optimizer) and not hasattr(optimizer, "parameters"))

    def running(
        self, optimizer: Any, stand_ins: StandIns
    ) -> contextlib.AbstractContextManager[Running]:
        from optiframe_torch.interop import comparing

        return comparing.running(optimizer, stand_ins)

    def held_by(self, optimizer: Any) -> Any:
        from optiframe_torch.interop import comparing

        return comparing.held_by(optimizer)

    def parity_network(
        self, weights: Mapping[str, np.ndarray], dtype: str
    ) -> contextlib.AbstractContextManager[Any]:
        from optiframe_torch.networks import parity

        return parity.network(weights, dtype)

    def observer(self, driver: Driver) -> Observer:
        from optiframe_torch.networks.parity import TorchObserver

        return TorchObserver(driver)

    def networks(self) -> object:
        from optiframe_torch.networks.adapter import TorchNetworks

        return TorchNetworks()


BACKEND = TorchBackend()
