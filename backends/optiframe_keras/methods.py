"""What optiframe adds to a Keras optimizer of either generation."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

from optiframe.base.ops import Array
from optiframe.chain import Plan, life
from optiframe.errors import OptiframeWarning, SpecError
from optiframe.spec import Spec
from optiframe_keras.step.storage import KerasStorage

_IN_THE_SPEC = {
    "clipnorm": "clip_norm",
    "global_clipnorm": "clip_norm",
    "clipvalue": "clip_value",
    "weight_decay": "weight_decay",
    "use_ema": "moving_average",
    "gradient_accumulation_steps": "accumulate",
}


class SpecMethods:
    storage: KerasStorage
    stepper: Any
    """Once the optimizer is built, what runs its step."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _IN_THE_SPEC and value not in (None, False):
            raise SpecError(f"{name}: put {_IN_THE_SPEC[name]} in the spec instead.")
        super().__setattr__(name, value)

    @property
    def spec(self) -> Spec:
        return self.storage.plan.spec

    @property
    def metrics(self) -> dict[str, Any]:
        """Updates done and skipped, and the last update's rate and gradient norm."""
        return life.metrics(self.storage)

    def advance(self, *, timesteps: Array = 0, episodes: Array = 0, tokens: Array = 0) -> None:
        """Add to the counts that schedules may use as their unit."""
        xp, count = self.storage.xp, self.storage.counts.counters["step"]
        amounts = {"timesteps": timesteps, "episodes": episodes, "tokens": tokens}
        # TensorFlow adds no int32 tensor to an int64 one.
        life.advance(
            self.storage,
            {n: xp.cast(x, count) if hasattr(x, "ref") else x for n, x in amounts.items()},
        )

    def resync(self) -> None:
        """Restart the slow weights and the average from weights that were set from outside."""
        life.resync(self.storage)

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Swap the averaged weights in. The training weights come back bit for bit."""
        if self.storage.params:
            return life.averaged(self.storage)
        if life.metrics(self.storage)["step"]:
            raise RuntimeError(
                "the optimizer was loaded but does not know its variables yet; "
                "call optimizer.build(model.trainable_variables) first"
            )
        Plan.of_samples(self.spec).require_average()
        return contextlib.nullcontext()

    def __reduce_ex__(self, protocol: Any) -> Any:
        life.require_training_weights(self.storage, "copying or pickling")
        return super().__reduce_ex__(protocol)


def constrain(storage: KerasStorage, grads: Sequence[Array]) -> None:
    for variable, grad, cohort in zip(storage.params, grads, storage.plan.cohort_of, strict=True):
        if cohort and grad is not None and variable.constraint is not None:
            variable.assign(variable.constraint(variable))


def warn_if_averaged(storage: KerasStorage) -> None:
    """Keras saves and copies a model by one path, and exporting the average that way is sound."""
    if storage.swapped:
        warnings.warn(
            "a model that is saved or copied inside `with optimizer.averaged()` has the averaged "
            "weights and not the training weights, so its run cannot be resumed from there",
            OptiframeWarning,
            stacklevel=2,
        )
