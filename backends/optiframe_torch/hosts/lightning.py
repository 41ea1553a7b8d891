"""The adapter for Lightning's `Trainer`, under either of the package's names."""

import contextlib
import functools
import importlib
import importlib.util
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from optiframe.dialects.outgoing import changed
from optiframe.errors import SpecError
from optiframe.hosted import innermost
from optiframe.state import averaging, buffers, hosting, life, run_length
from optiframe_torch import sharding
from optiframe_torch.optimizer import Optimizer
from optiframe_torch.scheduler import SpecScheduler

__all__ = ["SpecCallback"]

_NAMES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_FOUND = [module for package, module in _NAMES.items() if importlib.util.find_spec(package)]
_CALLBACKS = [importlib.import_module(f"{x}.callbacks") for x in _FOUND or ["lightning.pytorch"]]
_AVERAGE = "optiframe_average"
"""A checkpoint's key for the averaged weights. They share the memory of the optimizer's state."""
_handed_over: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
"""The `accumulate` that each optimizer has left to Lightning. A later fit may use it again."""


def _classes(name: str) -> Any:
    return tuple(getattr(module, name) for module in _CALLBACKS)


def _ours(trainer: Any) -> list[Optimizer]:
    return [x for x in map(innermost, trainer.optimizers) if isinstance(x, Optimizer)]


class SpecCallback(*_classes("Callback")):  # type: ignore[misc]
    """Makes the spec decide the updates of the optimizers that `configure_optimizers` returns.

    Lightning's clipping is off, and it alone accumulates. `steps: auto` gets the fit's updates or
    epochs. Validation, testing, prediction and a checkpoint that is kept for its score use the
    averaged weights. Every full checkpoint resumes from the training weights.

    It raises `SpecError` for a scheduler, or a setting of the Trainer, that contradicts the spec.
    """

    def __init__(self) -> None:
        self._evaluation = hosting.Evaluation()
        self._fit, self._swap = contextlib.ExitStack(), contextlib.ExitStack()
        self._epochs_before: list[int] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # Spawning pickles the callbacks, which must not bring an old fit.

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if not (optimizers := _ours(trainer)):
            raise SpecError(
                "SpecCallback needs configure_optimizers to return to_torch(spec, self)."
            )
        _check_schedulers(trainer)
        if module.automatic_optimization:
            self._take_over(trainer, optimizers[0])
        self._evaluation = hosting.Evaluation([x.storage for x in optimizers])
        self._set(
            trainer,
            "save_checkpoint",
            functools.partial(self._save, trainer, trainer.save_checkpoint),
        )
        for callback in trainer.callbacks:
            if isinstance(callback, _classes("LearningRateMonitor")):
                shown = functools.partial(_with_coming_rate, optimizers, callback._extract_lr)
                self._set(callback, "_extract_lr", shown)

    def _set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of one object until the fit ends."""
        if name in vars(owner):
            self._fit.callback(setattr, owner, name, getattr(owner, name))
        else:
            self._fit.callback(delattr, owner, name)
        setattr(owner, name, value)

    def _take_over(self, trainer: Any, optimizer: Optimizer) -> None:
        spec, limit = optimizer.spec, trainer.gradient_clip_val
        if limit and trainer.gradient_clip_algorithm == "value":
            hosting.require_same("gradient_clip_val", limit, "clip_value", spec.clip_value)
        else:
            hosting.require_same_clip("gradient_clip_val", limit, spec)
        asked = changed(spec, accumulate=_handed_over.setdefault(optimizer, spec.accumulate))
        theirs = trainer.accumulate_grad_batches
        calls = hosting.calls_per_update("accumulate_grad_batches", theirs, asked)
        if spec.accumulate > 1:
            optimizer.storage.take_spec(changed(spec, accumulate=1))
        self._set(trainer, "accumulate_grad_batches", calls)
        self._set(trainer, "gradient_clip_val", None)

    def _save(
        self, trainer: Any, save: Callable[..., None], filepath: Any, *args: Any, **options: Any
    ) -> None:
        """No hook comes before a checkpoint is gathered, and none sees one of weights alone."""
        scored = (x for x in trainer.checkpoint_callbacks if getattr(x, "monitor", None))
        is_best = any(str(filepath) in getattr(x, "best_k_models", ()) for x in scored)
        with self._evaluation.weights() if is_best else contextlib.nullcontext():
            save(filepath, *args, **options)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        is_new, self._epochs_before = trainer.global_step == 0, []
        for optimizer in _ours(trainer):
            optimizer.train()  # A checkpoint that was kept for its score has loaded the average.
            run_length.begin(optimizer.storage, "Lightning", _lengths(trainer, module), is_new)
            self._epochs_before.append(hosting.count(optimizer.storage, "epochs") if is_new else 0)

    def _count_epochs(self, trainer: Any, epochs: int) -> None:
        for optimizer, before in zip(_ours(trainer), self._epochs_before, strict=True):
            hosting.count_up_to(optimizer.storage, "epochs", before + epochs)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if index == 0:  # A resumed fit may leave out the hooks around an epoch.
            self._count_epochs(trainer, trainer.current_epoch)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._count_epochs(trainer, trainer.current_epoch + trainer.is_last_batch)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        # Reading the metrics waits for the device, so do it only when they are written.
        if trainer._logger_connector.should_update_logs:
            optimizers = _ours(trainer)
            for number, optimizer in enumerate(optimizers):
                start = f"optimizer_{number}/" if len(optimizers) > 1 else ""
                values = hosting.logs(optimizer.storage).items()
                module.log_dict({start + name: float(x) for name, x in values})

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._evaluation.take_average()

    def _swap_in(self, trainer: Any, module: Any) -> None:
        self._swap.enter_context(self._evaluation.weights())

    def _swap_back(self, trainer: Any, module: Any) -> None:
        self._swap.close()

    on_validation_start = on_test_start = on_predict_start = _swap_in
    on_validation_end = on_test_end = on_predict_end = _swap_back

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._evaluation.is_current and (found := dict(self._averages(module))):
            checkpoint[_AVERAGE] = found

    def _averages(self, module: Any) -> Iterator[tuple[str, torch.Tensor]]:
        names = {x: name for name, x in (*module.named_parameters(), *module.named_buffers())}
        storage: Any
        for storage in self._evaluation.storages:
            if not (storage.swapped or any(map(sharding.is_sharded, storage.params))):
                values = averaging.views(storage)
                for index in storage.swappable():
                    if storage.params[index] in names:
                        yield names[storage.params[index]], values[index]
                own = buffers.read(storage) if storage.buffers else {}
                for name, value in buffers.views(storage).items():
                    if own[name] in names:
                        yield names[own[name]], value

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            self._evaluation = hosting.Evaluation()
            module.load_state_dict(checkpoint.get(_AVERAGE, {}), strict=False)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._swap.close()
        self._fit.close()
        if stage == "fit":
            self._evaluation.end_run()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.teardown(trainer, module, trainer.state.fn)


def _check_schedulers(trainer: Any) -> None:
    for config in trainer.lr_scheduler_configs:
        optimizer, name = innermost(config.scheduler), type(config.scheduler).__name__
        if not isinstance(optimizer, Optimizer) or isinstance(config.scheduler, SpecScheduler):
            continue
        if not isinstance(config.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise hosting.given_twice(f"configure_optimizers returns a {name}", "its own lr")
        hosting.require_no_schedule(name, optimizer.spec)


def _lengths(trainer: Any, module: Any) -> dict[str, int | None]:
    """Under manual optimization the module decides how often it steps."""
    updates, epochs = trainer.estimated_stepping_batches, trainer.max_epochs
    if trainer.max_steps > 0:
        each = math.ceil(min(trainer.num_training_batches, 2**60) / trainer.accumulate_grad_batches)
        epochs = math.ceil(updates / each) if trainer.num_training_batches < math.inf else -1
    varies = any(
        isinstance(x, _classes("GradientAccumulationScheduler")) for x in trainer.callbacks
    )
    if varies or not module.automatic_optimization:
        updates, epochs = -1, -1 if trainer.max_steps > 0 else epochs
    every = {"updates": updates, "epochs": epochs}
    return {unit: int(x) if 0 < x < math.inf else None for unit, x in every.items()}


def _with_coming_rate(
    optimizers: list[Optimizer], extract: Callable[..., Any], group: dict[str, Any], name: str
) -> Any:
    """`LearningRateMonitor` reads the param group, which has a schedule's peak."""
    for optimizer in optimizers:
        for number, own in enumerate(optimizer.param_groups):
            if own is group:
                group = group | {"lr": life.next_rate(optimizer.storage, number)}
    return extract(group, name)
