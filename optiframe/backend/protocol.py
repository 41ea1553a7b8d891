"""All that the core asks of a framework."""

import contextlib
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from optiframe.backend.comparing import Habits, Running, StandIns
from optiframe.backend.driver import Driver
from optiframe.backend.observing import Observer
from optiframe.backend.stock import Stock
from optiframe.params import ParamInfo
from optiframe.spec import Spec


class Attached(NamedTuple):
    """A driver around an optimizer that exists already."""

    driver: Driver
    infos: Sequence[ParamInfo]
    """The parameters as the model describes them. The optimizer may know only bare arrays."""
    result: Callable[[], Any] = lambda: None
    """Gives what the caller gets back, on a framework where nothing changes in place."""


class Listing(NamedTuple):
    """A model's parameters, as an optimizer would find them."""

    infos: Sequence[ParamInfo]
    dtypes: Sequence[Any]
    untrained: Container[str] = ()
    """The names of the parameters that the model itself has frozen."""


class Backend(Protocol):
    """A framework. It imports nothing heavy until a method other than `handles` is called.

    `handles` and `driver` give `optiframe.Optimizer`, with checkpoints. Each further method adds
    the feature that its docstring names, and a subclass that leaves it out refuses that feature.
    """

    name: str
    requires: tuple[str, ...] = ()
    """The packages that the backend imports, with the framework first."""
    extra: str = ""
    """optiframe's extra that installs them."""
    priority: int = 0
    """Backends are asked from the highest down, since a model may belong to two frameworks."""
    keeps_order: bool = False
    """Whether parameters come in the order of declaration, by which a checkpoint may pair them."""
    libraries: tuple[str, ...] = ()
    """The dialects whose optimizers `build_stock` makes."""
    packages: tuple[str, ...] = ()
    """The packages whose optimizers `read_spec` reads."""
    call: str = "optiframe.Optimizer({}, model)"
    """The code that makes the backend's optimizer from a spec, for advice in messages."""
    habits: Habits | None = None
    """How the framework's layers name and store parameters, which `compare` imitates."""

    def handles(self, params: Any) -> bool:
        """Whether this model or tree is the framework's. Look only at what is imported already."""

    def driver(
        self, spec: Spec, params: Any, members: int | None, infos: Sequence[ParamInfo] | None
    ) -> Driver:
        """Storage, an executor and autodiff for `params`. `infos` may describe a tree's leaves."""

    def describe(self, params: Any, members: int | None) -> Listing:
        """List the parameters for `explain`. By default, an optimizer without slots finds them."""
        spec = Spec({"name": "sgd", "precision": {"weights": "nearest"}})
        driver = self.driver(spec, params, members, None)
        return Listing(driver.plan.described, [x.dtype for x in driver.storage.read_params()])

    def native(self, spec: Spec, model: Any, **options: Any) -> Any:
        """The framework's own kind of optimizer."""
        self._lacks("an optimizer class of its own")

    def attach(self, optimizer: Any, model: Any, state: Any) -> Attached:
        """Wrap an optimizer that `native` made in a driver, for `optiframe.checkpoint`."""
        raise TypeError(
            "pass the model, or the framework's own arrays, that the optimizer trains. If a "
            "restore left NumPy arrays in a JAX tree, call jax.device_put on it first."
        )

    def read_stock(self, stock: Any, driver: Driver) -> Stock:
        """Read a stock optimizer's state, for `adopt`."""
        raise TypeError("adopt on the stock optimizer's own framework, then load the state here")

    def read_spec(self, optimizer: Any, scheduler: Any, model: Any) -> Spec:
        """Read a stock optimizer's settings, for `from_native`."""
        self._lacks("optimizers to read")

    def selectors(self, params: Sequence[Any], model: Any) -> list[str]:
        """Patterns for just these arrays of the model, for `from_native` on a host's factory."""
        self._lacks("optimizers to read")

    def build_stock(self, spec: Spec, library: str, params: Any) -> Any:
        """Build the library's own optimizer for a spec, for `to_stock`."""
        self._lacks("optimizers to build")

    def runs(self, optimizer: Any) -> bool:
        """Whether `compare` can give this to `running`. Look only at what is imported already."""
        return False

    def running(
        self, optimizer: Any, stand_ins: StandIns
    ) -> contextlib.AbstractContextManager[Running]:
        """A copy of the optimizer as it was before its first step, for `compare` to run."""
        self._lacks("optimizers to run")

    def held_by(self, optimizer: Any) -> Any:
        """The parameters that a stock optimizer was made for, if its settings refer to them."""
        return None

    def parity_network(
        self, weights: Mapping[str, np.ndarray], dtype: str
    ) -> contextlib.AbstractContextManager[tuple[Any, Callable[..., Any]]]:
        """The network of `parity.task` and its loss, for `check_parity`."""
        self._lacks("a parity network")

    def observer(self, driver: Driver) -> Observer:
        """Lets `check_parity` name the layers that differ. The default checks the whole network."""
        return Observer(driver)

    def networks(self) -> object:
        """A `Networks` of `optiframe.networks`, for approximators and the transformer, or None."""
        return None

    def _lacks(self, what: str) -> NoReturn:
        raise TypeError(f"the {self.name} backend does not have {what}")
