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
    """As the model describes them; the optimizer may have been given bare parameters."""
    result: Callable[[], Any] = lambda: None
    """What the caller gets back where nothing changes in place."""


class Listing(NamedTuple):
    """A model's parameters, as an optimizer would find them."""

    infos: Sequence[ParamInfo]
    dtypes: Sequence[Any]
    untrained: Container[str] = ()
    """The names of those that the model itself has frozen."""


class Backend(Protocol):
    """A framework. It imports nothing heavy until a method other than `handles` is called.

    `handles` and `driver` give `optiframe.Optimizer`, with checkpoints. Each further method adds
    the feature that its docstring names, and a subclass that leaves it out refuses that feature.
    """

    name: str
    requires: tuple[str, ...] = ()
    """The packages that it imports, the framework first."""
    extra: str = ""
    """optiframe's extra that installs them."""
    priority: int = 0
    """Backends are asked from the highest down, since a model may belong to two frameworks."""
    keeps_order: bool = False
    """Parameters come in the order of their declaration, by which a checkpoint may pair them."""
    libraries: tuple[str, ...] = ()
    """The dialects whose optimizers `build_stock` makes."""
    packages: tuple[str, ...] = ()
    """The packages whose optimizers `read_spec` reads."""
    call: str = "optiframe.Optimizer({}, model)"
    """The code that makes its optimizer of a spec, for advice."""
    habits: Habits | None = None
    """For `compare`, which shows each optimizer the parameters as its own layers would."""

    def handles(self, params: Any) -> bool:
        """Whether this model or tree is the framework's. Look only at what is imported already."""

    def driver(
        self, spec: Spec, params: Any, members: int | None, infos: Sequence[ParamInfo] | None
    ) -> Driver:
        """Storage, an executor and autodiff. `infos`, if given, describes the leaves of a tree."""

    def describe(self, params: Any, members: int | None) -> Listing:
        """For `explain`. Any backend can tell by an optimizer that keeps no slots."""
        spec = Spec({"name": "sgd", "precision": {"weights": "nearest"}})
        driver = self.driver(spec, params, members, None)
        return Listing(driver.plan.described, [x.dtype for x in driver.storage.read_params()])

    def native(self, spec: Spec, model: Any, **options: Any) -> Any:
        """The framework's own kind of optimizer."""
        self._lacks("an optimizer class of its own")

    def attach(self, optimizer: Any, model: Any, state: Any) -> Attached:
        """For `optiframe.checkpoint` on what `native` made."""
        raise TypeError("pass the model, or the framework's own arrays, that the optimizer trains")

    def read_stock(self, stock: Any, driver: Driver) -> Stock:
        """For `adopt`."""
        raise TypeError("adopt on the stock optimizer's own framework, then load the state here")

    def read_spec(self, optimizer: Any, scheduler: Any, model: Any) -> Spec:
        """For `from_native`."""
        self._lacks("optimizers to read")

    def selectors(self, params: Sequence[Any], model: Any) -> list[str]:
        """For `from_native` on a host's factory: what selects just these of the model's arrays."""
        self._lacks("optimizers to read")

    def build_stock(self, spec: Spec, library: str, params: Any) -> Any:
        """For `to_stock`."""
        self._lacks("optimizers to build")

    def runs(self, optimizer: Any) -> bool:
        """For `compare`: whether `running` takes this. Look only at what is imported already."""
        return False

    def running(
        self, optimizer: Any, stand_ins: StandIns
    ) -> contextlib.AbstractContextManager[Running]:
        """A copy of the optimizer, before its first step."""
        self._lacks("optimizers to run")

    def held_by(self, optimizer: Any) -> Any:
        """The parameters that it was made for, if its settings refer to them."""
        return None

    def parity_network(
        self, weights: Mapping[str, np.ndarray], dtype: str
    ) -> contextlib.AbstractContextManager[tuple[Any, Callable[..., Any]]]:
        """For `check_parity`: the network of `parity.task`, and its loss."""
        self._lacks("a parity network")

    def observer(self, driver: Driver) -> Observer:
        """For `check_parity` to name layers. Without it, a network is checked as a whole."""
        return Observer(driver)

    def networks(self) -> object:
        """For approximators and the transformer: a `Networks` of `optiframe.networks`, or None."""
        return None

    def _lacks(self, what: str) -> NoReturn:
        raise TypeError(f"the {self.name} backend does not have {what}")
