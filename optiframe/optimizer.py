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
    """An optimizer with the same methods on torch, Keras, JAX and NumPy.

    Use this class for code that must run on several frameworks, for ensembles, and for
    [optimizers that evaluate the loss themselves](../solvers.md). For a library that expects its
    framework's own kind of optimizer, use `to_torch`, `to_keras` or `to_optax`.

    A step updates models, torch tensors and TensorFlow variables in place. NumPy and JAX arrays
    are never changed, so take the new arrays from the result of `step`, or from `params`.

    Args:
        spec: The optimizer's description: a dict, a `Spec`, the name of a rule or a preset, or the
            path of a spec file.
        params: What to train: a torch module, a built Keras model, a flax NNX model, or a dict or
            tree of one framework's arrays. The type of `params` chooses the framework.
        members: The number of independent models in an ensemble, or None for one model. `params`
            must then be arrays, each with a leading axis of this length. Each member has its own
            counts, gradient norm and settings, and skips non-finite updates on its own.

    Attributes:
        spec: The checked `Spec` that the optimizer runs.
        backend: The framework's name: "torch", "keras", "jax" or "numpy".

    Raises:
        SpecError: The spec is invalid, or a pattern in it matches no parameter. Also refused are
            traced numbers, `steps: auto`, and a spec that needs the loss together with `members`.
        TypeError: `params` is not a model or a tree of one framework's arrays.
        ValueError: There are no parameters, or `members` does not fit them.

    Examples:
        >>> import numpy as np, optiframe
        >>> optimizer = optiframe.Optimizer({"name": "sgd", "lr": 0.5}, {"w": np.ones(2)})
        >>> optimizer.step({"w": np.array([1.0, 2.0])})
        {'w': array([0.5, 0. ])}
        >>> optimizer.metrics["step"]
        1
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
        """Update the parameters from gradients that you have computed.

        Args:
            grads: The gradients, as a tree like the parameters. For a model, give a dict by
                parameter name, or a list in the parameters' order. A parameter whose gradient is
                None or missing is left alone. On torch, omit `grads` to use each `.grad`.
            active: In an ensemble, a flag for each member. A member whose flag is False sits this
                step out. None updates all members.

        Returns:
            The model, or the tree of updated arrays.

        Raises:
            TypeError: `grads` is omitted on a framework other than torch.
            ValueError: The gradients' names or shapes do not fit the parameters, no parameter has
                a `.grad`, or `active` does not have one flag for each member.
            SpecError: The spec needs the loss. Call `minimize` instead.
            NonFiniteError: A gradient is not finite under `on_nonfinite: raise`, or `max_skips`
                updates in a row have been skipped.
            RuntimeError: The call is inside `averaged()`.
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
        """Compute a loss and its gradients, and update the parameters.

        A spec with a [solver](../solvers.md), such as `lbfgs`, `sam` or `line_search`, evaluates
        the loss as often as the solver needs.

        Args:
            loss_fn: The function to minimize, which is called as `loss_fn(params, *args)`. If it
                returns several losses, such as one for each member, their sum is minimized. NumPy
                cannot differentiate, so on NumPy the function must return `(loss, grads)`.
            *args: Further arguments for `loss_fn` and `divergence`, such as a batch.
            divergence: For the rule `natural_gradient` only. `divergence(params, *args)` returns
                the divergence from the model as it was before this call, such as a KL divergence.
            return_deltas: Whether to return the change of each parameter too.

        Returns:
            The loss from before the update. With `return_deltas`, the result is `(loss, deltas)`,
            where `deltas` is a tree like the parameters, or for a model a dict by name.

        Raises:
            SpecError: `natural_gradient` has no `divergence`, or another rule was given one.
            TypeError: On NumPy, `loss_fn` did not return `(loss, grads)`.
            NonFiniteError: A gradient is not finite under `on_nonfinite: raise`, or `max_skips`
                updates in a row have been skipped.
            RuntimeError: The call is inside `averaged()`.

        Examples:
            >>> import optiframe, torch
            >>> optimizer = optiframe.Optimizer({"name": "sgd", "lr": 0.25}, {"w": torch.ones(2)})
            >>> optimizer.minimize(lambda params: params["w"].square().sum())
            tensor(2.)
            >>> optimizer.params["w"]
            tensor([0.5000, 0.5000])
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
        """The model, or the current tree of arrays.

        To replace the weights, assign a tree like the parameters, or for a model a dict by name.

        Raises:
            ValueError: The assigned values lack a parameter, or one has the wrong shape.
            RuntimeError: The assignment is inside `averaged()`.
        """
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
        """A copy of the averaged weights, in at least float32.

        The result is a tree like the parameters, or for a model a dict by name. Under
        `moving_average.buffers`, a model's dict holds the averaged buffers too.

        Raises:
            SpecError: The spec has neither `moving_average` nor a schedule-free rule.
            RuntimeError: The property is read inside `averaged()`.
        """
        life.require_training_weights(self._driver.storage, "average")
        return self._averages(averaging.copies, buffers.copies)

    @property
    def average_view(self) -> Any:
        """The averaged weights without a copy, for use as a target network.

        The result has the same form as `average`, but in the parameters' dtype. It is valid until
        the next step, so read the property again after each step.

        Raises:
            SpecError: The spec has neither `moving_average` nor a schedule-free rule.
            RuntimeError: The property is read inside `averaged()`.
        """
        return self._averages(averaging.views, buffers.views)

    def _averages(self, of_params: Callable[..., Any], of_buffers: Callable[..., Any]) -> Any:
        storage = self._driver.storage
        found = self._driver.shaped(of_params(storage))
        if storage.buffers and not storage.buffers.is_in_loop and isinstance(found, dict):
            found |= of_buffers(storage)
        return found

    @property
    def native(self) -> Any:
        """The torch optimizer, Keras optimizer or optax transformation inside, or None on NumPy."""
        return self._driver.native

    @property
    def hyperparams(self) -> Hyperparams:
        """The spec's real-valued settings, as a mapping that you can read and write between steps.

        An example is `optimizer.hyperparams["clip_norm"] = 0.5`.
        [Reading and writing](../settings.md#reading-and-writing) describes the keys.
        """
        return Hyperparams(self._driver.storage, self)

    @property
    def lr(self) -> Any:
        """The learning rate, to read and to write.

        If the spec schedules the rate, this is the schedule's peak, and writing it scales the
        whole curve. `metrics["lr"]` gives the rate that the last update applied.

        In an ensemble, write one rate or a list with a rate for each member. Reading gives an
        array if the members' rates differ.

        Raises:
            ValueError: The written rate is negative or not finite.
            SpecError: The rule is `rprop`, which reads the rate only in its first update.
        """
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
        """The run's counts, and the last update's learning rate and gradient norm, for logging.

        `step` counts the updates that were applied, and `skipped` those that were skipped. `lr`
        is the last update's rate, with its schedule. `grad_norm` is the norm before clipping.
        [Watching a run](../watching.md) also lists the keys for each group's rate.

        In an ensemble, each value is an array over the members.
        """
        return life.metrics(self._driver.storage)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[Any]:
        """Put the averaged weights into the model for the length of a `with` block.

        Use the block to evaluate or export the model. The training weights come back bit for bit
        when the block ends. Inside the block, you cannot step, load or copy the optimizer, or
        change the weights. A step in another thread waits up to a minute for the block to end.

        Yields:
            The model or the tree of arrays, with the averaged weights.

        Raises:
            SpecError: The spec has neither `moving_average` nor a schedule-free rule.
            RuntimeError: The weights were changed inside the block. The change is lost.

        Examples:
            >>> import numpy as np, optiframe
            >>> spec = {"name": "sgd", "lr": 1.0, "moving_average": {"decay": 0.5}}
            >>> optimizer = optiframe.Optimizer(spec, {"w": np.ones(1)})
            >>> optimizer.step({"w": np.ones(1)})
            {'w': array([0.])}
            >>> with optimizer.averaged() as params:
            ...     print(params)
            {'w': array([0.5])}
        """
        with averaging.swapped_in(self._driver.storage):
            yield self.params

    def advance(
        self, *, timesteps: int = 0, episodes: int = 0, tokens: int = 0, epochs: int = 0
    ) -> None:
        """Count timesteps, episodes, tokens or epochs for the schedules that have such a `unit`.

        The optimizer counts only its updates by itself. An amount is ignored if no
        [schedule](../schedules.md) has that unit.

        Args:
            timesteps: The environment steps since the last call.
            episodes: The episodes since the last call.
            tokens: The tokens since the last call.
            epochs: The epochs since the last call.

        Raises:
            ValueError: An amount is negative, or is not a whole number.
        """
        amounts = {"timesteps": timesteps, "episodes": episodes, "tokens": tokens, "epochs": epochs}
        life.advance(self._driver.storage, amounts)

    def resync(self) -> None:
        """Restart the moving average from the current weights, after you have set the weights.

        Lookahead's slow weights and all other state that follows the weights restart too. The
        moments and the counts stay. See
        [Weights that you replace](../settings.md#weights-that-you-replace).

        Raises:
            RuntimeError: The call is inside `averaged()`.
        """
        life.resync(self._driver.storage)

    def reset(
        self,
        selector: str | Sequence[str] | None = None,
        *,
        mask: Any = None,
        parts: str | Sequence[str] | None = None,
        idx: int | Sequence[int] | None = None,
    ) -> None:
        """Restart the optimizer's state for some parameters, or for all.

        The weights, the schedules and the settings that you wrote stay as they are.
        [Resetting layers](../settings.md#resetting-layers) explains masks and parts.

        Args:
            selector: The parameters to reset, as a [selector](../groups.md) or a list of selectors.
                None selects all parameters.
            mask: Booleans that mark the elements to reset. Give an array with the parameter's axes,
                a vector over a layer's outputs, or a dict of these by name or selector. None marks
                all elements.
            parts: What to restart: "slots", "count", "average", or a list of these. None restarts
                all three.
            idx: In an ensemble, the member or the list of members to reset. None resets all.

        Raises:
            SpecError: A selector matches no parameter, a part is unknown, or the spec does not
                allow this mask or these parts.
            TypeError: The mask does not hold booleans.
            ValueError: The mask's shape does not fit a parameter, or `idx` is given for an
                optimizer without members.
            IndexError: `idx` is beyond the last member.
            RuntimeError: The call is inside `averaged()`.
        """
        storage = self._driver.storage
        chosen: Any = True
        if idx is not None:
            chosen = np.isin(np.arange(storage.members or 0), member_indices(idx, storage.members))
        resetting.reset(storage, selector, mask, parts, chosen)

    def copy_member(self, source: int, target: int) -> None:
        """Make one member of an ensemble a copy of another, as in population-based training.

        The weights, the optimizer's state and the settings are all copied.

        Args:
            source: The index of the member to copy.
            target: The index of the member to overwrite.

        Raises:
            ValueError: The optimizer has no members, or an index is not a valid whole number.
            IndexError: An index is beyond the last member.
            RuntimeError: The call is inside `averaged()`.
        """
        storage = self._driver.storage
        life.copy_member(storage, *(member_index(x, storage.members) for x in (source, target)))

    def state_dict(self, *, params: bool = False) -> dict[str, Any]:
        """Copy the optimizer's whole state, in a form that loads on any framework.

        Args:
            params: Whether to include the model: its parameters, frozen or not, its statistics and
                its other buffers. Loading then sets the model too.

        Returns:
            A dict of plain data and NumPy arrays for `load_state_dict`. It holds each parameter's
            state by name, the run's counts, the spec and the settings that you wrote.

        Raises:
            RuntimeError: `params=True` is used inside `averaged()`.
        """
        return state.export_state(self._driver, self.backend, params)

    def load_state_dict(
        self,
        saved: Mapping[str, Any],
        *,
        names: Names | None = None,
        flatten: Flatten | None = None,
    ) -> None:
        """Continue a run from the `state_dict()` of an `optiframe.Optimizer` on any framework.

        Parameters with equal names are paired. Otherwise, equal architectures are paired layer by
        layer. [How parameters are matched](../checkpoints.md#how-parameters-are-matched) has the
        rules, and says when you need `names` and `flatten`.

        Args:
            saved: The result of `state_dict()`.
            names: A dict from the saved name of a parameter or a layer to its name in this model,
                for layers that cannot be paired without a guess. A value of `(name, axes)` also
                transposes an array, as `numpy.transpose` does. "in_order" accepts every guess.
                None refuses every guess.
            flatten: For layers next to a flattened feature map, which frameworks order differently.
                The dict maps a layer's name in this model to `(shape, axes)`: the map's saved
                shape, and the order of its axes in this model. None reorders nothing.

        Raises:
            CheckpointError: The state is damaged or does not fit this optimizer, or a pairing would
                be a guess. For a guess, the message gives the `names` that confirm it. Nothing has
                changed then.
            TypeError: `names` is not a dict, "in_order" or None.
            RuntimeError: The call is inside `averaged()`.
        """
        state.import_state(self._driver, self.backend, saved, names, flatten)

    def save(self, path: file.PathLike, *, params: bool = False) -> None:
        """Write the optimizer's state to one safetensors file, which loads on any framework.

        Args:
            path: The file to write. An existing file is replaced.
            params: Whether to include the model: its parameters, frozen or not, its statistics and
                its other buffers. Loading then sets the model too.

        Raises:
            OSError: The file cannot be written. An existing file is left whole then.
            RuntimeError: `params=True` is used inside `averaged()`.

        Examples:
            >>> import numpy as np, optiframe, torch
            >>> on_torch = optiframe.Optimizer("adam", {"w": torch.ones(2)})
            >>> on_torch.save("run.safetensors", params=True)
            >>> on_numpy = optiframe.Optimizer("adam", {"w": np.zeros(2)})
            >>> on_numpy.load("run.safetensors")
            >>> on_numpy.params
            {'w': array([1., 1.])}
        """
        file.write(path, "optimizer", self.state_dict(params=params), {})

    def load(
        self, path: file.PathLike, *, names: Names | None = None, flatten: Flatten | None = None
    ) -> None:
        """Continue a run from a file that `save` wrote on any framework.

        A file that was saved with `params=True` sets the model too.
        [How parameters are matched](../checkpoints.md#how-parameters-are-matched) says when you
        need `names` and `flatten`.

        Args:
            path: The file to read.
            names: A dict from the saved name of a parameter or a layer to its name in this model,
                for layers that cannot be paired without a guess. A value of `(name, axes)` also
                transposes an array, as `numpy.transpose` does. "in_order" accepts every guess.
                None refuses every guess.
            flatten: For layers next to a flattened feature map, which frameworks order differently.
                The dict maps a layer's name in this model to `(shape, axes)`: the map's saved
                shape, and the order of its axes in this model. None reorders nothing.

        Raises:
            CheckpointError: The file is damaged or does not fit this optimizer, or a pairing would
                be a guess. For a guess, the message gives the `names` that confirm it. Nothing has
                changed then.
            OSError: The file is missing or cannot be read.
            TypeError: `names` is not a dict, "in_order" or None.
            RuntimeError: The call is inside `averaged()`.
        """
        with file.opened(path, "optimizer") as saved:
            self.load_state_dict(saved, names=names, flatten=flatten)

    def adopt(self, stock: Any, *, step: int | None = None) -> None:
        """Take over the state of a framework's own optimizer in the middle of a run.

        The moments and the counts come from the stock optimizer, and the settings come from this
        optimizer's spec. [Checkpoints](../checkpoints.md#adopting-a-stock-optimizer) lists what
        can be adopted.

        Args:
            stock: A torch optimizer, a Keras optimizer or an optax state, on the same framework as
                this optimizer. On JAX, a `TrainState` or an `nnx.Optimizer` works too.
            step: The number of updates in the run so far. None takes the stock optimizer's count.
                Give the number if the stock optimizer keeps no count, or if its parameters have
                different counts.

        Raises:
            CheckpointError: The stock optimizer's rule or state does not fit the spec, the spec
                needs a count that is not known, or this optimizer is an ensemble.
            ValueError: `step` is not a whole number of at least 0.
            RuntimeError: The call is inside `averaged()`.
        """
        read = backend.load(self.backend).read_stock
        adoption.adopt(self._driver.storage, read(stock, self._driver), step)
