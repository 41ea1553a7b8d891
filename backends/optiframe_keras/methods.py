"""What optiframe adds to a Keras optimizer of either generation."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from optiframe.base import interrupts
from optiframe.base.ops import Array
from optiframe.errors import OptiframeWarning
from optiframe.plan.plan import Plan
from optiframe.spec import Spec
from optiframe.state import averaging, buffers, life, resetting
from optiframe.state.constraints import in_chain
from optiframe.state.hyperparams import Hyperparams
from optiframe_keras import attributes
from optiframe_keras.describe import raw_name
from optiframe_keras.state.storage import KerasStorage
from optiframe_keras.step import progress

_UNBUILT = (
    "the optimizer does not know its variables yet; "
    "call optimizer.build(model.trainable_variables) first"
)


def _attribute(name: str) -> property:
    def read(optimizer: "SpecMethods") -> Any:
        if not optimizer.shows_settings:
            return attributes.off(name)
        return attributes.read(optimizer.storage, name)

    return property(read)


class SpecMethods:
    storage: KerasStorage
    stepper: Any
    """The object that runs the step. `build` creates it."""
    shows_settings = False
    """False while Keras's base class sets itself up, since it would act on the settings it saw."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if SpecMethods in cls.__bases__:
            for name in attributes.NAMES:
                setattr(cls, name, _attribute(name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in attributes.NAMES and self.shows_settings:
            attributes.write(self.storage, name, value)
        elif name not in attributes.NAMES:
            if self.shows_settings:
                attributes.refuse_idle_write(self, self.storage, name)
            super().__setattr__(name, value)

    @property
    def spec(self) -> Spec:
        """The checked `Spec` that the optimizer runs."""
        return self.storage.plan.spec

    @property
    def metrics(self) -> dict[str, Any]:
        """The run's counts, and the last update's learning rate and gradient norm, for logging.

        `step` counts the updates that were applied, and `skipped` those that were skipped. `lr`
        is the last update's rate, with its schedule. `grad_norm` is the norm before clipping.
        [Watching a run](../watching.md) also lists the keys for each group's rate.
        """
        return life.metrics(self.storage)

    def advance(
        self, *, timesteps: Array = 0, episodes: Array = 0, tokens: Array = 0, epochs: Array = 0
    ) -> None:
        """Count timesteps, episodes, tokens or epochs for the schedules that have such a `unit`.

        The optimizer counts only its updates by itself. An amount is ignored if no
        [schedule](../schedules.md) has that unit. An amount may be a tensor.

        Args:
            timesteps: The environment steps since the last call.
            episodes: The episodes since the last call.
            tokens: The tokens since the last call.
            epochs: The epochs since the last call.

        Raises:
            ValueError: An amount is negative, or is not a whole number.
        """
        xp, count = self.storage.xp, self.storage.counts.counters["step"]
        amounts = {"timesteps": timesteps, "episodes": episodes, "tokens": tokens, "epochs": epochs}
        # TensorFlow adds no int32 tensor to an int64 one.
        life.advance(
            self.storage,
            {n: xp.cast(x, count) if hasattr(x, "ref") else x for n, x in amounts.items()},
        )

    @property
    def hyperparams(self) -> Hyperparams:
        """The spec's real-valued settings, as a mapping that you can read and write between steps.

        An example is `optimizer.hyperparams["clip_norm"] = 0.5`.
        [Reading and writing](../settings.md#reading-and-writing) describes the keys.
        """
        return Hyperparams(self.storage)

    @property
    def average(self) -> dict[str, Array]:
        """The averaged weights by name, in the order of the variables and without a copy.

        To run a [target network](../settings.md#the-average-as-a-target-network), pass the dict's
        values to `model.stateless_call`. Read the property again at each use.

        Raises:
            AttributeError: The optimizer is not built yet. Call `build` first.
            SpecError: The spec has neither `moving_average` nor a schedule-free rule.
            RuntimeError: The property is read inside `averaged()`.
        """
        if not self.storage.params:
            raise AttributeError(f"there is no average yet: {_UNBUILT}")
        names = [info.name for info in self.storage.plan.infos]
        return dict(zip(names, averaging.views(self.storage), strict=True))

    def reset(
        self,
        selector: str | Sequence[str] | None = None,
        *,
        mask: Any = None,
        parts: str | Sequence[str] | None = None,
    ) -> None:
        """Restart the optimizer's state for some variables, or for all.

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

        Raises:
            SpecError: A selector matches no parameter, a part is unknown, or the spec does not
                allow this mask or these parts.
            TypeError: The mask does not hold booleans.
            ValueError: The mask's shape does not fit a variable.
            RuntimeError: The optimizer is not built yet, or the call is inside `averaged()`.
        """
        if not self.storage.params:
            raise RuntimeError(_UNBUILT)
        resetting.reset(self.storage, selector, mask, parts)

    def resync(self) -> None:
        """Restart the moving average from the current weights, after you have set the weights.

        Lookahead's slow weights and all other state that follows the weights restart too. The
        moments and the counts stay. See
        [Weights that you replace](../settings.md#weights-that-you-replace).

        Raises:
            RuntimeError: The call is inside `averaged()`.
        """
        life.resync(self.storage)

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Put the averaged weights into the model for the length of a `with` block.

        Use the block to evaluate or export the model. The training weights come back bit for bit
        when the block ends. Inside the block, you cannot step, load or copy the optimizer, or
        change the weights. An eager step in another thread waits up to a minute for the block
        to end. A compiled step cannot wait, so it changes nothing.

        Returns:
            A context manager, for `with optimizer.averaged():`.

        Raises:
            SpecError: The spec has neither `moving_average` nor a schedule-free rule.
            RuntimeError: The weights were changed or a compiled step ran inside the block, or the
                optimizer has loaded a run but is not built yet.
        """
        if self.storage.params:
            return averaging.swapped_in(self.storage)
        if life.metrics(self.storage)["step"]:
            raise RuntimeError(_UNBUILT)
        Plan.of_samples(self.spec).require_average()
        return contextlib.nullcontext()

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """End a run. `fit` calls this method last, and a loop of your own may call it too.

        Under `moving_average.overwrite_on_finalize`, the variables take their averages for good.
        The method also warns if the run has ended on skipped updates, or has made no update.

        Args:
            var_list: The variables that the run has trained.
        """
        storage = self.storage
        progress.look_after_fit(storage)
        if averaging.ends_on_average(self.spec) and storage.params:
            with storage.lock:
                life.wait_for_training_weights(storage, "overwriting the weights")
                ours = filter(storage.has, var_list)  # A custom step may train a part of the model.
                averaging.overwrite(storage, set(map(storage.position, ours)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        life.require_training_weights(self.storage, "copying or pickling")
        return super().__reduce_ex__(protocol)


def written_config(storage: KerasStorage) -> dict[str, Any]:
    """For `get_config`: the constructor's arguments that bring back what has been written."""
    (settings,) = storage.read_settings()
    rate = settings.pop("lr", storage.plan.nominal_lr)
    return {"learning_rate": rate, **({"_written": settings} if settings else {})}


def refuse_buffers(spec: Spec) -> None:
    if buffers.are_asked_for(spec):
        raise buffers.refusal(
            "Keras shows an optimizer only the trainable variables",
            "Step with optiframe.Optimizer(spec, model), use an Approximator",
        )


@contextlib.contextmanager
def stepping(optimizer: SpecMethods) -> Iterator[None]:
    """Guard a step. An eager step waits for another thread's `averaged()`, and defers Ctrl-C."""
    storage, stepper = optimizer.storage, optimizer.stepper
    life.require_solver(storage)
    if not storage.is_driven:
        refuse_buffers(storage.plan.spec)
    if not storage.members and stepper.constraints != in_chain(storage.plan, storage.constraints()):
        optimizer.stepper = type(stepper)(storage)  # A constraint has changed since `build`.
    if stepper.is_tracing() or stepper.is_on_replica():  # Replicas' threads wait for each other.
        yield
        return
    with storage.lock:
        life.wait_for_training_weights(storage, "step")
        with interrupts.deferred():
            yield


def step(storage: KerasStorage, stepper: Any, grads: Sequence[Array], **options: Any) -> None:
    """Run one step. Call it inside `stepping`, with `grads` in the order of the variables."""
    storage.poll_rate()
    for observe in storage.observers:
        observe(grads)
    stepper.apply(grads, **options)
    storage.is_compiled_in |= stepper.is_tracing()
    for index, constraint in storage.constraints().items():
        if grads[index] is not None and index not in stepper.constraints:
            storage.params[index].assign(constraint(storage.params[index]))
    progress.watch(storage, stepper)


def hide_from_autograph(cls: type, do_not_convert: Callable[[Any], Any]) -> None:
    """AutoGraph leaves Keras's own classes alone, but would rewrite ours and all that they call."""
    for name, method in (vars(SpecMethods) | vars(cls)).items():
        if inspect.isfunction(method) and not name.startswith("__"):
            setattr(cls, name, do_not_convert(method))


def stand_ins_for_averages(storage: KerasStorage, copy: Callable[[Any], Any]) -> list[Any]:
    """For each variable, the one that Keras's `SwapEMAWeights` trades values with."""
    if any(cohort.half for cohort in storage.plan.cohorts):
        raise ValueError(
            "SwapEMAWeights would round the float32 average of 16-bit variables. "
            "Evaluate inside `with optimizer.averaged()` instead."
        )
    every = zip(storage.params, storage.slots, life.unstarted_flags(storage), strict=True)
    return [
        slots["average"] if "average" in slots and not unstarted else copy(param)
        for param, slots, unstarted in every
    ]


def warn_of_missing(grads: Sequence[Array], variables: Sequence[Any]) -> None:
    """The warning starts with the same words as Keras's, since people filter on those."""
    if names := [raw_name(x) for g, x in zip(grads, variables, strict=True) if g is None]:
        warnings.warn(
            f"Gradients do not exist for variables {names}, which this step leaves as they are. "
            "Does the loss depend on them?",
            OptiframeWarning,
            stacklevel=3,
        )
