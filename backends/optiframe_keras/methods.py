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
        return self.storage.plan.spec

    @property
    def metrics(self) -> dict[str, Any]:
        """Updates done and skipped, and the last update's rates and gradient norm."""
        return life.metrics(self.storage)

    def advance(
        self, *, timesteps: Array = 0, episodes: Array = 0, tokens: Array = 0, epochs: Array = 0
    ) -> None:
        """Add to the counts that schedules may use as their unit."""
        xp, count = self.storage.xp, self.storage.counts.counters["step"]
        amounts = {"timesteps": timesteps, "episodes": episodes, "tokens": tokens, "epochs": epochs}
        # TensorFlow adds no int32 tensor to an int64 one.
        life.advance(
            self.storage,
            {n: xp.cast(x, count) if hasattr(x, "ref") else x for n, x in amounts.items()},
        )

    @property
    def hyperparams(self) -> Hyperparams:
        """The real-valued settings by the spec's keys, to read and to write."""
        return Hyperparams(self.storage)

    @property
    def average(self) -> dict[str, Array]:
        """The averaged weights by name, in the order of the variables. No copies."""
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
        """Restart the state of the selected parameters, or of all. Schedules go on.

        `mask` limits that to some elements, and `parts` to any of "slots", "count" and "average".
        See `optiframe.Optimizer.reset`.
        """
        if not self.storage.params:
            raise RuntimeError(_UNBUILT)
        resetting.reset(self.storage, selector, mask, parts)

    def resync(self) -> None:
        """Restart the slow weights and the average from weights that were set from outside."""
        life.resync(self.storage)

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Swap the averaged weights in. The training weights come back bit for bit."""
        if self.storage.params:
            return averaging.swapped_in(self.storage)
        if life.metrics(self.storage)["step"]:
            raise RuntimeError(_UNBUILT)
        Plan.of_samples(self.spec).require_average()
        return contextlib.nullcontext()

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """`fit` calls this last. With `overwrite_on_finalize`, variables take their averages."""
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
