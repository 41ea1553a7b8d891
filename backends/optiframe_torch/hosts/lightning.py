"""The adapter for Lightning's `Trainer`, under either of the package's names."""

import contextlib
import functools
import importlib
import importlib.util
import math
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from optiframe.dialects.outgoing import changed
from optiframe.errors import OptiframeWarning, SpecError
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
    return tuple(getattr(module, name) for module in _CALLBACKS if hasattr(module, name))


def _ours(trainer: Any) -> list[Optimizer]:
    return [x for x in map(innermost, trainer.optimizers) if isinstance(x, Optimizer)]


def _evaluating(trainer: Any) -> contextlib.AbstractContextManager[None]:
    return hosting.evaluating(x.storage for x in _ours(trainer))


class SpecCallback(*_classes("Callback")):  # type: ignore[misc]
    """A Lightning callback that lets the spec alone decide the updates.

    Return `optiframe.to_torch(spec, self)` from `configure_optimizers`, and add this callback to
    the Trainer. It takes no arguments, and works with both `lightning` and `pytorch_lightning`.

    The callback turns Lightning's own clipping off. Under automatic optimization, Lightning
    accumulates the gradients, also if the number comes from the spec's `accumulate`. A schedule
    with `steps: auto` lasts as long as the fit. The logs get `learning_rate`, `grad_norm` and
    `skipped`.

    If the spec keeps an average of the weights, then validation, testing and prediction use the
    average. So does a checkpoint that `ModelCheckpoint` keeps for its `monitor`. A fit that resumes
    from any full checkpoint goes on from the training weights.
    [Trainers](../hosts.md#lightning) has the details.

    Raises:
        SpecError: Raised by `fit` if `configure_optimizers` returns no optiframe optimizer, or if
            a scheduler, an averaging callback or a setting of the Trainer contradicts the spec.
            It is also raised if a schedule has `steps: auto` and the fit's length is not known.

    Examples:
        >>> import lightning, optiframe, torch
        >>> from optiframe_torch.hosts.lightning import SpecCallback
        >>> class Model(lightning.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.net = torch.nn.Linear(2, 1)
        ...
        ...     def training_step(self, batch):
        ...         return self.net(batch).square().mean()
        ...
        ...     def configure_optimizers(self):
        ...         rate = {"schedule": "linear", "peak": 0.5, "steps": "auto"}
        ...         return optiframe.to_torch({"name": "sgd", "lr": rate}, self)
        >>> quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        >>> trainer = lightning.Trainer(max_epochs=1, callbacks=[SpecCallback()], **quiet)
        >>> trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(2, 2)))
        >>> trainer.optimizers[0].metrics["lr"]  # The rate of the second update.
        0.25
    """

    def __init__(self) -> None:
        self._fit, self._swap = contextlib.ExitStack(), contextlib.ExitStack()
        self._epochs_before: list[int] = []

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if not (optimizers := _ours(trainer)):
            raise SpecError(
                "SpecCallback needs configure_optimizers to return to_torch(spec, self)."
            )
        _check_schedulers(trainer)
        if module.automatic_optimization:
            self._take_over(trainer, optimizers[0])
        _check_averaging(trainer, any(x.storage.plan.has_average for x in optimizers))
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
        with _evaluating(trainer) if is_best else contextlib.nullcontext():
            save(filepath, *args, **options)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        storages, is_new = [x.storage for x in _ours(trainer)], trainer.global_step == 0
        self._epochs_before = [hosting.count(x, "epochs") if is_new else 0 for x in storages]
        self._count_epochs(trainer, trainer.current_epoch)
        for optimizer in _ours(trainer):
            optimizer.train()  # A checkpoint that was kept for its score has loaded the average.
            run_length.begin(optimizer.storage, "Lightning", *_lengths_and_done(trainer, module))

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
        for optimizer in _ours(trainer):
            hosting.take_average(optimizer.storage)

    def _swap_in(self, trainer: Any, module: Any) -> None:
        self._swap.enter_context(_evaluating(trainer))

    def _swap_back(self, trainer: Any, module: Any) -> None:
        self._swap.close()

    on_validation_start = on_test_start = on_predict_start = _swap_in
    on_validation_end = on_test_end = on_predict_end = _swap_back

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        names = {x: name for name, x in (*module.named_parameters(), *module.named_buffers())}
        pairs = (pair for optimizer in _ours(trainer) for pair in _averages(optimizer.storage))
        if found := {names[tensor]: average for tensor, average in pairs if tensor in names}:
            checkpoint[_AVERAGE] = found

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            module.load_state_dict(checkpoint.get(_AVERAGE, {}), strict=False)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._swap.close()
        self._fit.close()
        if stage == "fit":
            for optimizer in _ours(trainer):
                hosting.end_run(optimizer.storage)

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


def _check_averaging(trainer: Any, has_average: bool) -> None:
    for callback in trainer.callbacks:
        name = type(callback).__name__
        if isinstance(callback, _classes("StochasticWeightAveraging")):
            raise hosting.given_twice(f"{name} sets the rate", "its own lr")
        if has_average and isinstance(callback, _classes("WeightAveraging")):
            raise hosting.given_twice(f"{name} averages the weights", "its own average")
    if has_average and str(getattr(trainer.strategy, "_start_method", "popen")) != "popen":
        warnings.warn(
            "this strategy spawns its processes, and the average stays in them. After the fit, "
            "give validate, test and predict a ckpt_path, or they use the training weights.",
            OptiframeWarning,
            stacklevel=1,
        )


def _averages(storage: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each tensor with its average, unless the model has that already."""
    is_sharded = any(map(sharding.is_sharded, storage.params))
    if storage.swapped or is_sharded or not hosting.is_average_current(storage):
        return
    values = averaging.views(storage)
    yield from ((storage.params[index], values[index]) for index in storage.swappable())
    if storage.buffers:
        own = buffers.read(storage)
        yield from ((own[name], value) for name, value in buffers.views(storage).items())


def _lengths_and_done(trainer: Any, module: Any) -> tuple[run_length.Lengths, dict[str, int]]:
    updates, epochs = trainer.estimated_stepping_batches, trainer.max_epochs
    done = {"updates": trainer.global_step, "epochs": trainer.current_epoch}
    if trainer.num_training_batches < math.inf:
        each = max(math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches), 1)
        if trainer.max_steps > 0:
            epochs = math.ceil(updates / each)
        elif not 0 <= trainer.global_step - trainer.current_epoch * each <= each:
            done["updates"] = trainer.current_epoch * each  # Earlier epochs had another size.
    elif trainer.max_steps > 0:
        epochs = -1
    varies = any(
        isinstance(x, _classes("GradientAccumulationScheduler")) for x in trainer.callbacks
    )
    if varies or not module.automatic_optimization:  # Nobody knows how often these will step.
        updates, epochs = -1, -1 if trainer.max_steps > 0 else epochs
    every = {"updates": updates, "epochs": epochs}
    return {unit: int(x) if 0 < x < math.inf else None for unit, x in every.items()}, done


def _with_coming_rate(
    optimizers: list[Optimizer], extract: Callable[..., Any], group: dict[str, Any], name: str
) -> Any:
    """`LearningRateMonitor` reads the param group, which has a schedule's peak."""
    for optimizer in optimizers:
        for number, own in enumerate(optimizer.param_groups):
            if own is group:
                group = group | {"lr": life.next_rate(optimizer.storage, number)}
    return extract(group, name)
