"""The Keras backend. Importing it imports neither Keras nor TensorFlow."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.backend import Attached, Backend, Driver
from optiframe.backend.comparing import Habits, Running, StandIns
from optiframe.backend.observing import Observer
from optiframe.backend.stock import Stock
from optiframe.base import trees
from optiframe.errors import not_installed
from optiframe.params import ParamInfo
from optiframe.spec import Spec
from optiframe_keras.describe import loaded_classes


class KerasBackend(Backend):
    name, requires, extra = "keras", ("keras",), "tensorflow"
    priority = 1  # A Keras model on torch is also a torch module.
    keeps_order = True
    libraries = ("keras", "keras2", "tfa")
    packages = ("keras", "tf_keras", "tensorflow")
    call = "optiframe.to_keras({})"
    habits = Habits("/", "kernel", "embeddings", "gamma", "beta", outputs_first=False)

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Keras runs on TensorFlow unless told otherwise, and does not install it."""
        try:
            yield
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] == "tensorflow":
                raise not_installed("tensorflow", self.extra) from error
            raise

    def handles(self, params: Any) -> bool:
        classes = loaded_classes(
            "keras.layers.Layer", "keras.Variable", "tensorflow.Module", "tensorflow.Variable"
        )
        return any(isinstance(leaf, classes) for leaf in trees.flatten(params).values())

    def driver(
        self, spec: Spec, params: Any, members: int | None, infos: Sequence[ParamInfo] | None
    ) -> Driver:
        from optiframe_keras.driver import KerasDriver

        return KerasDriver(spec, params, members, infos)

    def native(self, spec: Spec, model: Any, **options: Any) -> Any:
        with self.importing():
            from optiframe_keras import driver, methods

            methods.refuse_buffers(spec)
            return driver.create_native(spec, model, options["legacy"])

    def attach(self, optimizer: Any, model: Any, state: Any) -> Attached:
        from optiframe_keras import driver

        return driver.attach(optimizer, model, state)

    def read_stock(self, stock: Any, driver: Driver) -> Stock:
        from optiframe_keras.interop import adopt

        return adopt.read_stock(stock, driver)

    def read_spec(self, optimizer: Any, scheduler: Any, model: Any) -> Spec:
        from optiframe_keras.interop import reading

        return reading.read(optimizer, scheduler, model)

    def build_stock(self, spec: Spec, library: str, params: Any) -> Any:
        with self.importing():
            from optiframe_keras.interop import stock

        if params is not None and not hasattr(params, "trainable_variables"):
            params = list(params)  # It may be a generator, and is read twice.
        return (stock.build if library == "keras" else stock.build_legacy)(spec, params)

    def runs(self, optimizer: Any) -> bool:
        return hasattr(optimizer, "apply_gradients") and hasattr(optimizer, "get_config")

    def running(
        self, optimizer: Any, stand_ins: StandIns
    ) -> contextlib.AbstractContextManager[Running]:
        from optiframe_keras.interop import comparing

        return comparing.running(optimizer, stand_ins)

    def held_by(self, optimizer: Any) -> Any:
        from optiframe_keras.interop import comparing

        return comparing.held_by(optimizer)

    def parity_network(
        self, weights: Mapping[str, np.ndarray], dtype: str
    ) -> contextlib.AbstractContextManager[Any]:
        with self.importing():
            from optiframe_keras.networks import parity

        return parity.network(weights, dtype)

    def observer(self, driver: Driver) -> Observer:
        from optiframe_keras.networks.parity import KerasObserver

        return KerasObserver(driver)

    def networks(self) -> object:
        from optiframe_keras.networks.adapter import KerasNetworks

        return KerasNetworks()


BACKEND = KerasBackend()
