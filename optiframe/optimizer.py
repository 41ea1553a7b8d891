"""The step and state API that is the same on every framework."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe import backend
from optiframe.backend.problem import DriverProblem
from optiframe.base import interrupts
from optiframe.checkpoint import adoption, file, state
from optiframe.checkpoint.flattening import Flatten
from optiframe.checkpoint.names import Names
from optiframe.errors import SpecError, require_count
from optiframe.params import Described, check_shape, member_index, member_indices
from optiframe.solvers.natural_gradient import NaturalGradient
from optiframe.spec import Spec, SpecLike
from optiframe.state import averaging, buffers, life, progress, resetting
from optiframe.state.hyperparams import Hyperparams, require_effect
from optiframe.state.written import simplest
from optiframe.upgrade import pickles


class Optimizer:
    """An optimizer for a torch module, a Keras model, a flax NNX model or a tree of arrays.

    Models and the tensors and variables of torch and TensorFlow are updated in place. NumPy and
    JAX arrays are left alone: use what `step` returns, or `params`.

    With `members=n`, every parameter has a leading axis of n independent models, each with its
    own counters, norms and decision to skip.
    """

    def __init__(self, spec: SpecLike, params: Any, *, members: int | None = None) -> None:
        self.spec, infos, their_buffers = Spec(spec), None, None
        if isinstance(params, Described):  # Our own loops give `steps: auto` its length later.
            params, infos, members, their_buffers = params
        else:
            self.spec.require_lengths()
        if members is not None:
            members = require_count("members", members)
        if isinstance(params, Iterator):
            params = list(params)
        if self.spec.is_traced:
            raise SpecError("only to_optax takes a spec with traced settings.")
        if members is not None and self.spec.needs_loss:
            raise SpecError(f"{self.spec.needs_loss} works on one model, and not on an ensemble.")
        found = backend.detect(params)
        self.backend, self._driver = found.name, found.driver(self.spec, params, members, infos)
        if not self._driver.plan.infos:
            raise ValueError("there are no parameters to optimize")
        self._driver.follow(spec)
        if buffers.are_asked_for(self.spec):
            self._driver.follow_buffers(their_buffers)

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
        if pickles.lacks_todays_roles(storage := self._driver.storage):
            today = backend.load(self.backend).describe(self.params, storage.members)
            pickles.warn_against(storage, today.infos)

    @property
    def driver(self) -> backend.Driver:
        """The inner interface, for optiframe's own training loops. It may change."""
        return self._driver

    def step(self, grads: Any = None, *, active: Sequence[bool] | np.ndarray | None = None) -> Any:
        """Apply gradients shaped like the parameters, and return the parameters.

        For a model, `grads` is a dict by name or a list; torch may omit it and use `.grad`.
        A parameter whose gradient is None is left alone, as is a member that is not `active`.
        """
        driver = self._driver
        life.require_solver(driver.storage)
        mask = None if active is None else np.asarray(active, bool)
        if mask is not None and mask.shape != (driver.storage.members,):
            raise ValueError(f"active needs one flag per member, got shape {mask.shape}")
        with driver.storage.lock:
            life.wait_for_training_weights(driver.storage, "step")
            with interrupts.deferred():
                driver.observed_step(driver.gradients(grads), mask)
            life.watch(driver.storage)
            return driver.params

    def minimize(
        self,
        loss_fn: Callable[..., Any],
        *args: Any,
        divergence: Callable[..., Any] | None = None,
        return_deltas: bool = False,
    ) -> Any:
        """Differentiate `loss_fn(params, *args)` and step. Return the loss from before the step.

        A spec with solvers evaluates it as often as they need. `natural_gradient` also needs
        `divergence(params, *args)`, from the model as it was before the call.
        With `return_deltas`, return the loss and how each parameter changed.
        """
        driver = self._driver
        if isinstance(self.spec.rule, NaturalGradient) and divergence is None:
            raise SpecError("natural_gradient needs minimize(loss_fn, *batch, divergence=kl_fn).")
        if divergence is not None and not isinstance(self.spec.rule, NaturalGradient):
            raise SpecError(f"divergence: only natural_gradient takes one, not {self.spec.name}.")
        with driver.storage.lock:  # The gradient too must be that of the training weights.
            life.wait_for_training_weights(driver.storage, "minimize")
            before = life.weights(driver.storage) if return_deltas else []
            if driver.plan.needs_loss:
                loss = DriverProblem(driver, loss_fn, args, divergence).run()
            else:
                loss, grads = driver.differentiate(loss_fn, args)
                self.step(grads)
            if not return_deltas:
                return loss
            pairs = zip(driver.storage.read_params(), before, strict=True)
            return loss, driver.shaped([after - earlier for after, earlier in pairs])

    @property
    def params(self) -> Any:
        """The model, or the current tree of arrays."""
        return self._driver.params

    @params.setter
    def params(self, values: Any) -> None:
        driver = self._driver
        life.require_training_weights(driver.storage, "setting params")
        arrays = driver.flatten(values, "values")
        for info, array in zip(driver.plan.infos, arrays, strict=True):
            if array is None:
                raise ValueError(f"the new parameters lack {info.name}")
            check_shape(info, np.shape(array), driver.storage.members, "new value")
        interrupts.completed(lambda: driver.storage.write_params(arrays))

    @property
    def average(self) -> Any:
        """A copy of the averaged weights: a tree like the parameters, or a dict by name.

        Under `moving_average.buffers`, a model's dict has its averaged buffers too.
        """
        life.require_training_weights(self._driver.storage, "average")
        return self._averages(averaging.copies, buffers.copies)

    @property
    def average_view(self) -> Any:
        """`average` without the copy, for a target network. It is valid until the next step."""
        return self._averages(averaging.views, buffers.views)

    def _averages(self, of_params: Callable[..., Any], of_buffers: Callable[..., Any]) -> Any:
        storage = self._driver.storage
        found = self._driver.shaped(of_params(storage))
        if storage.buffers and not storage.buffers.is_in_loop and isinstance(found, dict):
            found |= of_buffers(storage)
        return found

    @property
    def native(self) -> Any:
        """The torch optimizer, Keras optimizer or optax transformation; None on NumPy."""
        return self._driver.native

    @property
    def hyperparams(self) -> Hyperparams:
        """The real-valued settings by the spec's keys, to read and to write."""
        return Hyperparams(self._driver.storage, self)

    @property
    def lr(self) -> Any:
        """The nominal rate, or the members' if they differ. Setting it keeps a schedule's shape."""
        return simplest(
            self._driver.storage.read_settings()[0].get("lr", self._driver.plan.nominal_lr)
        )

    @lr.setter
    def lr(self, rate: Any) -> None:
        if np.ndim(rate) and self._driver.storage.members:
            self.hyperparams["lr"] = rate
            return
        storage, rate = self._driver.storage, progress.checked_rate(rate)
        require_effect(storage, rate)
        first, *rest = storage.read_settings()
        storage.write_settings([first | {"lr": rate}, *rest])

    @property
    def metrics(self) -> dict[str, Any]:
        """Updates done and skipped, and the last update's rates and gradient norm."""
        return life.metrics(self._driver.storage)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[Any]:
        """Swap the averaged weights in. The training weights come back bit for bit."""
        with averaging.swapped_in(self._driver.storage):
            yield self.params

    def advance(
        self, *, timesteps: int = 0, episodes: int = 0, tokens: int = 0, epochs: int = 0
    ) -> None:
        """Add to the counts that schedules may use as their unit."""
        amounts = {"timesteps": timesteps, "episodes": episodes, "tokens": tokens, "epochs": epochs}
        life.advance(self._driver.storage, amounts)

    def resync(self) -> None:
        """Restart the average, and all other state that follows the weights, from their values."""
        life.resync(self._driver.storage)

    def reset(
        self,
        selector: str | Sequence[str] | None = None,
        *,
        mask: Any = None,
        parts: str | Sequence[str] | None = None,
        idx: int | Sequence[int] | None = None,
    ) -> None:
        """Restart the state of the selected parameters, or of all. Weights and schedules stay.

        `parts` takes any of "slots", "count" and "average", and is all three by default.

        `mask` marks the elements to restart. It is an array of booleans with its parameter's axes,
        any of which may have length 1, or a vector over a layer's outputs. A dict gives masks by
        name or selector, and leaves the other parameters alone. A count belongs to a whole
        parameter, and restarts if any element is marked.

        `idx` limits the reset to some members of an ensemble.
        """
        storage = self._driver.storage
        chosen: Any = True
        if idx is not None:
            chosen = np.isin(np.arange(storage.members or 0), member_indices(idx, storage.members))
        resetting.reset(storage, selector, mask, parts, chosen)

    def copy_member(self, source: int, target: int) -> None:
        """Give the member `target` the weights, state and hyperparameters of `source`."""
        storage = self._driver.storage
        life.copy_member(storage, *(member_index(x, storage.members) for x in (source, target)))

    def state_dict(self, *, params: bool = False) -> dict[str, Any]:
        """A copy of all state as plain data and NumPy arrays, keyed by parameter name.

        With `params`, the copy holds the model too: its parameters, frozen or not, its statistics
        and its other buffers. Loading sets them.
        """
        return state.export_state(self._driver, self.backend, params)

    def load_state_dict(
        self,
        saved: Mapping[str, Any],
        *,
        names: Names | None = None,
        flatten: Flatten | None = None,
    ) -> None:
        """Continue from any backend's `state_dict()`. Nothing changes unless all checks pass.

        Equal architectures are matched layer by layer. `names` maps the saved name of a
        parameter or layer to its name here, wherever that is not enough. `flatten` gives, for a
        layer after a flattened map, that map's saved shape and the order of its axes here.

        Equal names match. Otherwise layers are paired by their roles and shapes, and among equal
        ones by the first of these that applies:

        - their part in attention, such as `k`, `k_proj` and `key`;
        - names that are equal apart from separators and a common prefix;
        - names that differ only in their numbers, in the order of those;
        - the order of declaration in torch or Keras. That is a guess.

        A guess is refused. The error gives the `names` that confirm it, and `names="in_order"`
        accepts every guess. flax and Haiku number layers as they are made, and not as they are
        used. Their numbers are a guess unless the tree, as `init` returns it outside `jit`, shows
        that order of use.

        `nn.MultiheadAttention`'s fused kernel is cut into query, key and value. For a linear layer
        named `qkv` or `c_attn` that is a guess, since some models interleave heads. Adafactor's and
        SOAP's factors cannot be cut, and Muon and LAMB then see one matrix on one side and three on
        the other. A stack matches numbered layers or experts, which must have equal counts to be
        joined. The layout of a custom module's square kernel is a guess, and so is flax's
        `transpose_kernel` where a transposed convolution has as many inputs as outputs.

        An array outside a known layer has no known layout. To match it with a kernel, which counts
        as (outputs, inputs, *window), give `(name, axes)` in `names`, with the axes of
        `numpy.transpose`.

        For a map that is joined with three more inputs, `flatten` takes `[(shape, axes), 3]`. For a
        layer whose outputs are folded into a map, `flatten` gives that map. It cannot reorder
        SOAP's slots. Between convolutional networks, a layer that may need `flatten` is refused
        without it. No shape reveals an image that is flattened without a convolution, so state that
        yourself.
        """
        state.import_state(self._driver, self.backend, saved, names, flatten)

    def save(self, path: file.PathLike, *, params: bool = False) -> None:
        """Write `state_dict()` as one safetensors file. A failure leaves the old file whole."""
        file.write(path, "optimizer", self.state_dict(params=params), {})

    def load(
        self, path: file.PathLike, *, names: Names | None = None, flatten: Flatten | None = None
    ) -> None:
        """Continue from a file that `save` wrote on any backend; see `load_state_dict`."""
        with file.opened(path, "optimizer") as saved:
            self.load_state_dict(saved, names=names, flatten=flatten)

    def adopt(self, stock: Any, *, step: int | None = None) -> None:
        """Take over the state of a stock torch or Keras optimizer, or an optax state, in mid-run.

        The hyperparameters come from the spec. `step` is the number of updates in the run so far,
        for a stock optimizer that keeps no count, or one for each parameter.

        Keras optimizers other than Muon and ScheduleFreeAdamW can be adopted, with `use_ema`,
        accumulation and Addons' wrappers. So can optax's, except the two schedule-free ones, also
        inside `chain`, `masked`, `partition`, `inject_hyperparams`, `apply_if_finite` and
        `MultiSteps`. Pass the state, a `TrainState` or an `nnx.Optimizer`. For `optax.lookahead`
        pass `(state, lookahead_params)`, and train `.fast` from then on.

        Lookahead or an average that only the spec has starts from the current weights. State that
        only the stock optimizer has is an error, since it would be lost. For a schedule over epochs
        or tokens, `advance` by those so far before you adopt. torch's SGD, Muon and LBFGS, and some
        optax chains, keep no count. Where torch's parameters have different counts, the run's is
        the largest, and a spec with a schedule, lookahead or `count: shared` asks for `step`.
        """
        read = backend.load(self.backend).read_stock
        adoption.adopt(self._driver.storage, read(stock, self._driver), step)
