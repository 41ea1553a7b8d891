"""The step and state API that is the same on every framework."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe import backends
from optiframe.chain import progress
from optiframe.checkpoint import adoption, file, state
from optiframe.checkpoint.names import Names
from optiframe.driver import Driver, check_shape
from optiframe.params import ParamInfo
from optiframe.spec import Spec, SpecLike


class Optimizer:
    """An optimizer for a torch module, a Keras model, a flax NNX model or a tree of arrays.

    Models and the tensors and variables of torch and TensorFlow are updated in place. NumPy and
    JAX arrays are left alone: use what `step` returns, or `params`.

    With `members=n`, every parameter has a leading axis of n independent models, each with its
    own counters, norms and decision to skip.
    """

    def __init__(self, spec: SpecLike, params: Any, *, members: int | None = None) -> None:
        self._start(spec, params, members, None)

    @classmethod
    def _described(
        cls, spec: SpecLike, params: Any, infos: Sequence[ParamInfo], members: int | None = None
    ) -> "Optimizer":
        """For arrays that were taken out of their layers: `infos` follows the leaves' order."""
        optimizer = cls.__new__(cls)
        optimizer._start(spec, params, members, infos)
        return optimizer

    def _start(
        self, spec: SpecLike, params: Any, members: int | None, infos: Sequence[ParamInfo] | None
    ) -> None:
        if members is not None and (type(members) is not int or members < 1):
            raise ValueError(f"members: got {members!r}, expected a whole number >= 1")
        if isinstance(params, Iterator):
            params = list(params)
        self.spec = Spec(spec)
        self.backend, module = backends.detect(params)
        create = module.ReferenceDriver if self.backend == "numpy" else module.part("driver").create
        self._driver: Driver = create(self.spec, params, members, infos)
        if not self._driver.plan.infos:
            raise ValueError("there are no parameters to optimize")
        self._swapped = False
        self._started = self._driver.finds_initial_weights

    def step(self, grads: Any = None, *, active: Sequence[bool] | np.ndarray | None = None) -> Any:
        """Apply gradients shaped like the parameters, and return the parameters.

        For a model, `grads` is a dict by name or a list; torch may omit it and use `.grad`.
        A parameter whose gradient is None is left alone, as is a member that is not `active`.
        """
        self._require_training_weights("step")
        mask = None if active is None else np.asarray(active, bool)
        if mask is not None and mask.shape != (self._driver.members,):
            raise ValueError(f"active needs one flag per member, got shape {mask.shape}")
        self._follow_until_started()
        self._driver.step(grads, mask)
        return self._driver.params

    def minimize(self, loss_fn: Callable[..., Any], *args: Any, return_deltas: bool = False) -> Any:
        """Differentiate `loss_fn(params, *args)` and step. Return the loss from before the step.

        With `return_deltas`, return the loss and how each parameter changed.
        """
        self._require_training_weights("minimize")
        driver = self._driver
        loss, grads = driver.differentiate(loss_fn, args)
        before = driver.arrays() if return_deltas else []
        self._follow_until_started()
        driver.step(grads, None)
        if not return_deltas:
            return loss
        pairs = zip(driver.arrays(), before, strict=True)
        return loss, driver.shaped([after - earlier for after, earlier in pairs])

    @property
    def params(self) -> Any:
        """The model, or the current tree of arrays. After setting it, call `resync`."""
        return self._driver.params

    @params.setter
    def params(self, values: Any) -> None:
        driver = self._driver
        arrays = driver.flatten(values)
        for info, array in zip(driver.plan.infos, arrays, strict=True):
            if array is None:
                raise ValueError(f"the new parameters lack {info.name}")
            check_shape(info, np.shape(array), driver.members, "new value")
        driver.assign(arrays)

    @property
    def average(self) -> Any:
        """A copy of the averaged weights: a tree like the parameters, or a dict by name."""
        self._require_training_weights("average")
        self._driver.plan.require_average()
        self._follow_until_started()
        return self._driver.shaped(self._driver.averages())

    @property
    def native(self) -> Any:
        """The torch optimizer, Keras optimizer or optax transformation; None on NumPy."""
        return self._driver.native

    @property
    def lr(self) -> float:
        """The nominal rate. Setting it replaces a schedule's peak and keeps its shape."""
        return self._driver.get_rate()

    @lr.setter
    def lr(self, rate: float) -> None:
        self._driver.set_rate(progress.checked_rate(rate))

    @property
    def metrics(self) -> dict[str, Any]:
        """Updates done and skipped, and the last update's rate and gradient norm."""
        values = progress.metrics(dict(self._driver.counters()))
        return {name: progress.to_python(value) for name, value in values.items()}

    @contextlib.contextmanager
    def averaged(self) -> Iterator[Any]:
        """Swap the averaged weights in. The training weights come back bit for bit."""
        self._driver.plan.require_average()
        if self._swapped:
            yield self.params
            return
        self._follow_until_started()
        with self._driver.averaged():
            self._swapped = True
            try:
                yield self.params
            finally:
                self._swapped = False

    def advance(self, *, timesteps: int = 0, episodes: int = 0, tokens: int = 0) -> None:
        """Add to the counts that schedules may use as their unit."""
        self._driver.advance({"timesteps": timesteps, "episodes": episodes, "tokens": tokens})

    def resync(self) -> None:
        """Restart the slow weights and the average from weights that were set from outside."""
        self._require_training_weights("resync")
        self._driver.resync()

    def state_dict(self, *, params: bool = False) -> dict[str, Any]:
        """A copy of all state as plain data and NumPy arrays, keyed by parameter name.

        With `params`, it holds the parameters too, and loading it sets them.
        """
        if params:
            self._require_training_weights("params=True")
        self._follow_until_started()
        return state.export_state(self._driver, self.backend, params)

    def load_state_dict(self, saved: Mapping[str, Any], *, names: Names | None = None) -> None:
        """Continue from any backend's `state_dict()`. All is checked before anything changes.

        Equal architectures are matched layer by layer. `names` maps the saved name of a
        parameter or layer to its name here, wherever that is not enough.
        """
        self._require_training_weights("loading")
        state.import_state(self._driver, self.backend, saved, names)
        self._started = self._driver.finds_initial_weights

    def save(self, path: file.PathLike, *, params: bool = False) -> None:
        """Write `state_dict()` as one safetensors file. A failure leaves the old file whole."""
        file.write(path, "optimizer", self.state_dict(params=params), {})

    def load(self, path: file.PathLike, *, names: Names | None = None) -> None:
        """Continue from a file that `save` wrote on any backend; see `load_state_dict`."""
        self.load_state_dict(file.read(path, "optimizer")[0], names=names)

    def adopt(self, stock: Any, *, step: int | None = None) -> None:
        """Take over the state of a stock torch or Keras optimizer, or an optax state, in mid-run.

        The hyperparameters come from the spec. `step` is the number of updates so far, for a
        stock optimizer that keeps no count, or one for each parameter.
        """
        self._require_training_weights("adopt")
        if self.backend == "numpy":
            raise TypeError(
                "adopt on the stock optimizer's own framework, then load the state here"
            )
        read = backends.load(self.backend).part("adopt").read_stock
        adoption.adopt(self._driver, read(stock, self._driver), step)
        self._started = False

    def _require_training_weights(self, action: str) -> None:
        if self._swapped:
            raise RuntimeError(f"{action} cannot be used inside `with optimizer.averaged()`")

    def _follow_until_started(self) -> None:
        """Weights loaded between construction and the first step are the initial weights."""
        if not (self._started or self._swapped):
            self._started = bool(np.any(self.metrics["step"]))  # The native optimizer may have run.
            if not self._started:
                state.start_from_current_weights(self._driver)
