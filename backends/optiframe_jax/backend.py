"""The JAX backend. Importing it does not import JAX."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.backend import Attached, Backend, Driver, Listing
from optiframe.backend.comparing import Habits, Running, StandIns
from optiframe.backend.observing import Observer
from optiframe.backend.stock import Stock
from optiframe.errors import SpecError
from optiframe.params import ParamInfo
from optiframe.spec import Spec


class JaxBackend(Backend):
    name = extra = "jax"
    requires = ("jax", "optax")
    libraries = packages = ("optax",)
    call = "optiframe.to_optax({})"
    habits = Habits("/", "kernel", "embedding", "scale", "bias", outputs_first=False)

    def handles(self, params: Any) -> bool:
        jax = sys.modules.get("jax")
        if isinstance(params, getattr(sys.modules.get("flax.nnx"), "Module", ())):
            return True
        arrays = (jax.Array, jax.ShapeDtypeStruct) if jax else ()
        return jax is not None and any(isinstance(x, arrays) for x in jax.tree.leaves(params))

    def driver(
        self, spec: Spec, params: Any, members: int | None, infos: Sequence[ParamInfo] | None
    ) -> Driver:
        from optiframe_jax.driver import JaxDriver

        return JaxDriver(spec, params, members, infos)

    def describe(self, params: Any, members: int | None) -> Listing:
        from optiframe_jax import driver

        return driver.listing(params, members)

    def native(self, spec: Spec, model: Any, **options: Any) -> Any:
        from optiframe_jax import optimizer

        optimizer.refuse_buffers(spec)
        return optimizer.create(spec)

    def attach(self, optimizer: Any, model: Any, state: Any) -> Attached:
        from optiframe_jax.interop import attach

        return attach.attach(optimizer, model, state)

    def read_stock(self, stock: Any, driver: Driver) -> Stock:
        from optiframe_jax.interop import adopt

        return adopt.read_stock(stock, driver)

    def read_spec(self, optimizer: Any, scheduler: Any, model: Any) -> Spec:
        raise SpecError(
            "an optax transformation is a pair of closures, which cannot be read. Write the call "
            "that made it: {'dialect': 'optax', 'name': 'adamw', 'learning_rate': 1e-3, ...}."
        )

    def build_stock(self, spec: Spec, library: str, params: Any) -> Any:
        from optiframe_jax.interop import stock

        return stock.build(spec, params)

    def runs(self, optimizer: Any) -> bool:
        return all(callable(getattr(optimizer, name, None)) for name in ("init", "update"))

    def running(
        self, optimizer: Any, stand_ins: StandIns
    ) -> contextlib.AbstractContextManager[Running]:
        from optiframe_jax.interop import comparing

        return comparing.running(optimizer, stand_ins)

    def parity_network(
        self, weights: Mapping[str, np.ndarray], dtype: str
    ) -> contextlib.AbstractContextManager[Any]:
        from optiframe_jax.networks import parity

        return parity.network(weights, dtype)

    def observer(self, driver: Driver) -> Observer:
        from optiframe_jax.networks.parity import FlaxObserver

        return FlaxObserver(driver)

    def networks(self) -> object:
        from optiframe_jax.networks.adapter import FlaxNetworks

        return FlaxNetworks()


BACKEND = JaxBackend()
