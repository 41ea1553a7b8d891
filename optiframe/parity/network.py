"""The user's network with its loss, run at given weights and then put back as it was."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe import backend
from optiframe.backend.observing import Call, Loss, Trace
from optiframe.base import trees
from optiframe.base.ops import NUMPY, to_numpy
from optiframe.compare.views import View
from optiframe.errors import listed
from optiframe.optimizer import Optimizer
from optiframe.params import ParamInfo
from optiframe.state.constraints import ConstrainedStorage, Constraints

DTYPES = ("float64", "float32")


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """One forward and backward pass. The vectors are in the order of the first network's."""

    view: View
    weights: np.ndarray
    batch: Sequence[Any]
    loss: np.ndarray
    gradient: np.ndarray
    calls: Sequence[Call] = ()
    """The layers' calls. It is empty unless the pass was watched."""
    moved: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """The new values of the statistics and buffers that a watched pass changed."""

    @functools.cached_property
    def _arrays(self) -> dict[str, tuple[ParamInfo, np.ndarray]]:
        pairs = zip(self.view.infos, self.view.split(self.weights), strict=True)
        return {info.name: (info, x) for info, x in pairs}

    def params_of(self, call: Call) -> list[tuple[ParamInfo, np.ndarray]]:
        """The parameters of the call's layer, in the canonical layout."""
        held = (self._arrays[name] for name in call.layer.params)
        return [(info, info.to_canonical(NUMPY, x).astype(float)) for info, x in held]


class Network:
    """The user's network is changed in place and not copied, since a loss may refer to it."""

    def __init__(self, given: Any, loss: Loss) -> None:
        self._keeper, self._loss = Optimizer("sgd", given), loss
        self.given, self.driver, self.backend = given, self._keeper.driver, self._keeper.backend
        if frozen := [x.info.name for x in self.driver.untrained().frozen]:
            raise ValueError(
                f"networks: an optimizer cannot reach the frozen {listed(frozen)}, to give them "
                "equal weights. Make them trainable, and freeze them in the spec."
            )
        self.observer = backend.load(self.backend).observer(self.driver)
        self.state = self._keeper.state_dict(params=True)
        whole = View.of(given)
        self._places = [at for at, info in enumerate(whole.infos) if not info.is_statistic]
        self.view = dataclasses.replace(whole, infos=[whole.infos[at] for at in self._places])
        self.obstacle: Exception | None = None
        """The error that kept its layers from being watched."""

    @property
    def complaint(self) -> str:
        error = described(self.obstacle)
        return (
            f"The loss of the {self.backend} network fails while its layers are watched ({error})."
        )

    @property
    def dtypes(self) -> set[str]:
        params = self.trained(self.driver.storage.read_params())
        return {re.findall(r"b?float\d+|$", str(x.dtype))[0] for x in params}

    @property
    def model(self) -> Any:
        """What the user's optimizer trains. For flax's variables, that is their `params`."""
        has_statistics = len(self._places) < len(self.driver.plan.infos)
        if has_statistics and isinstance(self.given, Mapping) and "params" in self.given:
            return self.given["params"]
        return self.given

    def trained(self, items: Sequence[Any]) -> list[Any]:
        """Drops the items of running statistics from a list with an item for each leaf."""
        return [items[at] for at in self._places]

    def with_trained(self, items: Sequence[Any], trained: Sequence[Any]) -> list[Any]:
        """The inverse of `trained`."""
        new = dict(zip(self._places, trained, strict=True))
        return [new.get(at, item) for at, item in enumerate(items)]

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        try:
            with self.driver.full_products():
                yield
        finally:
            self._keeper.load_state_dict(self.state)

    def weights(self) -> np.ndarray:
        return self.vector(self.driver.storage.read_params())

    def vector(self, params: Sequence[Any]) -> np.ndarray:
        """The flat vector of the trained weights, from the framework's array for each leaf."""
        return self.view.join([*map(self.driver.storage.to_numpy, self.trained(params))])

    def evaluate(self, weights: np.ndarray, batch: Sequence[Any]) -> Evaluation:
        with self._at(weights):
            return self._differentiated(self._loss, weights, batch, None)

    def watched(self, plain: Evaluation) -> Evaluation:
        """The same evaluation with its layers' calls, if they can be seen."""
        if self.obstacle:
            return plain
        try:
            with self._at(plain.weights) as before:
                with self.observer.observing(self._loss) as (loss, trace):
                    if trace is None:
                        return plain
                    self._differentiated(loss, plain.weights, plain.batch, trace)
                after = self._untrained()
        except Exception as error:  # The loss has just run, so it only objects to being watched.
            self.obstacle = error
            return plain
        moved = {
            name: x
            for name, x in after.items()
            if x.dtype.kind == "f" and not np.array_equal(x, before.get(name, x), equal_nan=True)
        }
        return dataclasses.replace(plain, calls=trace.calls(), moved=moved)

    @property
    def constraints(self) -> Constraints:
        storage = self.driver.storage
        return storage.constraints() if isinstance(storage, ConstrainedStorage) else {}

    def constrained(self, weights: np.ndarray) -> np.ndarray:
        """The weights as the parameters' own constraints leave them after an update."""
        with self._at(weights):
            params = list(self.driver.storage.read_params())
            for at, constraint in self.constraints.items():
                params[at] = constraint(params[at])
            return self.vector(params)

    def _untrained(self) -> dict[str, np.ndarray]:
        driver, rest = self.driver, self.driver.untrained()
        held = {**driver.statistics(), **rest.frozen_statistics, **rest.buffers, **rest.random}
        return {name: np.array(driver.storage.to_numpy(x)) for name, x in held.items()}

    @contextlib.contextmanager
    def _at(self, weights: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
        """Sets the weights. The statistics, buffers and random state are put back afterwards."""
        driver, storage = self.driver, self.driver.storage
        with self.observer.undisturbed():
            storage.write_params(self.with_trained(storage.read_params(), self.view.split(weights)))
            before = self._untrained()
            try:
                yield before
            finally:
                driver.write_untrained(before)

    def _differentiated(
        self, loss_fn: Loss, weights: np.ndarray, batch: Sequence[Any], trace: Trace | None
    ) -> Evaluation:
        driver, storage = self.driver, self.driver.storage

        def weighted(*arguments: Any) -> Any:
            """Weights the loss at random, since a plain sum may be constant, as a softmax's is."""
            loss = loss_fn(*arguments)
            if trace:
                trace.close()
            if not hasattr(loss, "shape"):
                raise TypeError(f"loss: it returned a {type(loss).__name__}, expected an array")
            if math.prod(shape := tuple(loss.shape)) == 1:
                return loss
            shares = np.random.default_rng(0).uniform(0.5, 1.5, shape)
            return loss * driver.from_numpy(shares.astype(weights.dtype))

        def own(x: Any) -> Any:
            return driver.from_numpy(x.copy()) if isinstance(x, np.ndarray) else x

        loss, grads = driver.loss_and_gradients(weighted, trees.mapped(own, batch))
        dense = [
            np.zeros(info.shape) if x is None else storage.to_numpy(storage.xp.dense(x))
            for info, x in zip(self.view.infos, self.trained(grads), strict=True)
        ]
        gradient = self.view.join(dense).astype(weights.dtype)
        return Evaluation(self.view, weights, batch, np.array(to_numpy(loss), float), gradient)


def described(error: Exception | None) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def common_dtype(found: set[str], wanted: str | None) -> str:
    if len(found) > 1 or not found <= ({wanted} if wanted else {*DTYPES}):
        raise ValueError(
            f"dtype: the networks are in {' and '.join(sorted(found))}; expected all of them in "
            + (wanted or "float32, or all in float64")
        )
    return next(iter(found))


def read_batch(batch: Any, dtype: str) -> Sequence[Any]:
    """The loss's arguments after the network, as NumPy arrays."""

    def as_array(value: Any) -> Any:
        if not hasattr(value, "shape"):
            return value
        array = np.asarray(to_numpy(value))
        return array.astype(dtype) if array.dtype.kind == "f" else array

    if batch is None:
        return ()
    arguments: Sequence[Any] = batch if isinstance(batch, (tuple, list)) else (batch,)
    return tuple(trees.mapped(as_array, arguments))
