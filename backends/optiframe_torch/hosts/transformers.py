"""The adapter for transformers' `Trainer`."""

import contextlib
import dataclasses
import math
import sys
from typing import Any, TypeVar

import numpy as np
import torch
import transformers

from optiframe.base.ops import NUMPY
from optiframe.dialects.libraries.transformers import BY_A_METRIC, EIGHT_BITS
from optiframe.dialects.outgoing import changed
from optiframe.errors import SpecError
from optiframe.hosted import unwrap
from optiframe.plan.plan import Plan
from optiframe.schedules import Clock, Schedule
from optiframe.spec import Spec, SpecLike
from optiframe.state import averaging, hosting, life, run_length
from optiframe_torch.hosts.subclassing import Overrides, has, mix_into
from optiframe_torch.optimizer import Optimizer
from optiframe_torch.scheduler import SpecScheduler

__all__ = ["attach"]

T = TypeVar("T")
_NUMBERS = {
    "learning_rate": "lr",
    "weight_decay": "weight_decay",
    "adam_beta1": "betas[0]",
    "adam_beta2": "betas[1]",
    "adam_epsilon": "eps",
}
"""The Trainer's arguments, each with the spec's setting."""
_TAKEN_OVER = ("max_grad_norm", "gradient_accumulation_steps", "include_num_input_tokens_seen")


def attach(trainer: T, spec: SpecLike) -> T:
    """Make a transformers `Trainer` train with a spec.

    Call it before `train()`. The spec then replaces the Trainer's own optimizer, learning rate,
    schedule and clipping. The Trainer still accumulates the gradients, also if the number comes
    from the spec's `accumulate`. A schedule with `steps: auto` lasts as long as the Trainer's run.

    If the spec keeps an average of the weights, then `evaluate`, `predict`, `save_model`,
    `push_to_hub` and the best model use the average. Checkpoints for resuming hold the training
    weights. [Trainers](../hosts.md#transformers) has the details.

    Each call of `train()` makes a new optimizer. `optiframe.unwrap(trainer.optimizer)` returns it.

    Args:
        trainer: A `transformers.Trainer`, or an instance of any subclass. It is changed in place.
            It must have been made without `optimizers` and `optimizer_cls_and_kwargs`.
        spec: The optimizer's description: a dict, the path of a file, the name of a preset or a
            rule, or a `Spec`.

    Returns:
        The same trainer.

    Raises:
        TypeError: `trainer` is not a `transformers.Trainer`.
        SpecError: The spec is invalid, the trainer uses DeepSpeed, or the trainer already has an
            optimizer or a scheduler of its own. It is also raised if one of the
            `TrainingArguments` differs from its default and contradicts the spec. For the warm-up
            and the type of schedule, that error comes from `train()`.

    Examples:
        >>> import optiframe, torch, transformers
        >>> from optiframe_torch.hosts.transformers import attach
        >>> config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2)
        >>> model = transformers.GPT2LMHeadModel(config)
        >>> texts = [{"input_ids": row, "labels": row} for row in torch.randint(16, (8, 4))]
        >>> args = transformers.TrainingArguments("run", max_steps=2)
        >>> trainer = transformers.Trainer(model, args, train_dataset=texts)
        >>> rate = {"schedule": "linear", "peak": 0.5, "steps": "auto"}
        >>> result = attach(trainer, {"name": "sgd", "lr": rate}).train()
        {'train_runtime': ...}
        >>> optiframe.unwrap(trainer.optimizer).metrics["lr"]  # The rate of the second update.
        0.25
    """
    host: Any = trainer
    spec = Spec(spec)
    if not isinstance(host, transformers.Trainer):
        raise TypeError(f"expected a transformers.Trainer, got a {type(host).__name__}")
    if host.is_deepspeed_enabled:
        raise SpecError(
            "DeepSpeed clips and steps by itself, so the spec cannot. Use FSDP instead."
        )
    has_own = host.optimizer or host.lr_scheduler or host.optimizer_cls_and_kwargs
    if has_own and not has(host, _SpecTrainer):
        raise SpecError(
            "this Trainer has an optimizer or a scheduler already. Leave out optimizers= and "
            "optimizer_cls_and_kwargs=, and call attach before train()."
        )
    _check_arguments(host.args, spec)
    mix_into(host, _SpecTrainer)
    host.pop_callback(_Run)
    host.optimizer, host.lr_scheduler, host.spec_run = None, None, _Run(host, spec)
    host.callback_handler.callbacks.insert(0, host.spec_run)  # Others see its counts and weights.
    return trainer


def _given(args: Any) -> dict[str, Any]:
    """The arguments that are off their defaults, which a subclass may have changed."""
    found = {}
    for field in dataclasses.fields(args):
        value = getattr(args, field.name, None)
        if field.init and isinstance(value, (str, int, float, dict)) and value != field.default:
            found[field.name] = getattr(value, "value", value)
    return found


def _check_arguments(args: Any, spec: Spec) -> None:
    given, settings = _given(args), Plan(spec, []).settings
    for name, key in _NUMBERS.items():
        if name in given and (given[name] or key in settings):
            ours = settings[key].value if key in settings else None
            hosting.require_same(f"the Trainer's {name}", given[name], key, ours)
    hosting.require_same_clip("the Trainer's max_grad_norm", given.get("max_grad_norm"), spec)
    _calls(args, spec)
    _check_optim(given.get("optim", spec.name), spec)
    if given.get("optim_args"):
        raise hosting.given_twice("the Trainer has optim_args", "the rule's options")
    if given.get("lr_scheduler_type") in BY_A_METRIC:
        hosting.require_no_schedule(f"the Trainer's {given['lr_scheduler_type']}", spec)


def _check_optim(optim: str, spec: Spec) -> None:
    theirs, is_8bit = f"the Trainer's optim is {optim}", optim in EIGHT_BITS
    if spec.name != ("adamw" if is_8bit else optim.removesuffix("_fused").removesuffix("_torch")):
        raise hosting.given_twice(theirs, f"name: {spec.name}")
    if is_8bit and spec.precision.state != "8bit":
        raise hosting.given_twice(theirs, f"precision.state: {spec.precision.state}")


def _calls(args: Any, spec: Spec) -> int:
    theirs = "the Trainer's gradient_accumulation_steps"
    return hosting.calls_per_update(theirs, args.gradient_accumulation_steps, spec)


def _check_schedule(args: Any, plan: Plan, steps: int) -> None:
    """A warm-up or a curve that the Trainer was given must be the spec's too."""
    given, rate = _given(args), plan.settings["lr"]
    kind = given.get("lr_scheduler_type")
    sized = getattr(rate.value, "sized", rate.value)
    warmup = sized.warmup_steps if isinstance(sized, Schedule) and rate.unit == "updates" else 0
    if (theirs := args.get_warmup_steps(steps)) not in (0, warmup):
        raise hosting.given_twice(
            f"the Trainer warms up for {theirs} steps", f"a warm-up of {warmup}"
        )
    if kind in ("constant", *BY_A_METRIC) or not (kind or given.get("lr_scheduler_kwargs")):
        return
    idle = torch.optim.SGD([torch.zeros(())], lr=rate.nominal)
    options = (args.lr_scheduler_type, idle, warmup, steps, args.lr_scheduler_kwargs)
    (factor,) = transformers.get_scheduler(*options).lr_lambdas
    for n in np.unique(np.linspace(0, steps - 1, 200).astype(int)).tolist():
        ours, theirs = rate.at(NUMPY, Clock(n)), factor(n) * rate.nominal
        if rate.unit != "updates" or not math.isclose(ours, theirs, abs_tol=1e-6 * rate.nominal):
            name = args.lr_scheduler_type.value
            raise hosting.given_twice(f"the Trainer's lr_scheduler_type is {name}", "another curve")


class _Run(transformers.TrainerCallback):
    """Follows the Trainer's counts, and ends the run on the right weights."""

    def __init__(self, trainer: Any, spec: Spec) -> None:
        self._trainer, self.spec = trainer, spec
        self.has_begun = False
        """Whether the Trainer's optimizer belongs to an earlier run."""

    @property
    def storage(self) -> Any:
        return unwrap(self._trainer.optimizer).storage

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        return hosting.evaluating([self.storage] if self._trainer.optimizer else [])

    def take_over(self, args: Any) -> None:
        _check_arguments(args, self.spec)
        args.max_grad_norm, args.gradient_accumulation_steps = 0.0, _calls(args, self.spec)
        if "tokens" in Plan(self.spec, []).units and args.include_num_input_tokens_seen == "no":
            args.include_num_input_tokens_seen = "non_padding"

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        storage, self.has_begun = self.storage, True
        epochs = state.num_train_epochs if _has_length(state) else None
        lengths = {"updates": state.max_steps, "epochs": epochs, "tokens": None}
        done = {"updates": state.global_step, "epochs": math.floor(state.epoch or 0)}
        self.on_step_end(args, state, control)
        run_length.begin(storage, "the Trainer", lengths, done)
        _check_schedule(args, storage.plan, state.max_steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """An epoch counts at its last step, since a checkpoint of that step resumes in the next."""
        hosting.count_up_to(self.storage, "tokens", state.num_input_tokens_seen)
        if _has_length(state):
            hosting.count_up_to(self.storage, "epochs", math.floor(state.epoch or 0))

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop:
            return
        if _has_length(state):  # A callback may have cut the epoch short.
            hosting.count_up_to(self.storage, "epochs", math.ceil(state.epoch or 0))
        else:  # The Trainer's own count starts again at a resume.
            life.advance(self.storage, {"epochs": 1})

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        storage = self.storage
        if not (args.load_best_model_at_end and state.best_model_checkpoint):
            hosting.take_average(storage)
        elif storage.plan.has_average and args.save_only_model:  # That checkpoint is the average.
            life.resync(storage)
        elif storage.plan.has_average:  # The Trainer has loaded the training weights.
            self._trainer._load_optimizer_and_scheduler(state.best_model_checkpoint)
            averaging.overwrite(storage, storage.plan.trained)
        hosting.end_run(storage)


def _has_length(state: Any) -> bool:
    return bool(state.num_train_epochs < sys.maxsize)


class _SpecTrainer(Overrides):
    spec_run: _Run
    args: Any
    is_in_train: bool
    model: Any
    optimizer: Any
    lr_scheduler: Any

    def train(self, *args: Any, **options: Any) -> Any:
        """The arguments get their values back, since a sweep may give them to the next Trainer."""
        run, before = self.spec_run, {name: getattr(self.args, name) for name in _TAKEN_OVER}
        try:
            run.take_over(self.args)
            return self.as_host.train(*args, **options)
        except KeyboardInterrupt:
            if run.has_begun and self.optimizer:
                hosting.end_run(run.storage)
            raise
        finally:
            vars(self.args).update(before)

    def create_optimizer(self, model: Any = None) -> Any:
        run = self.spec_run
        if self.optimizer is None or run.has_begun:
            model = self.model if model is None else model
            self.optimizer = Optimizer(model, spec=changed(run.spec, accumulate=1))
            run.has_begun = False
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.is_in_train:
            self.spec_run.take_over(self.args)  # A search has written its trial into them by now.
        self.lr_scheduler = None
        if self.args.lr_scheduler_type in BY_A_METRIC:
            return self.as_host.create_scheduler(num_training_steps, optimizer)
        self.lr_scheduler = SpecScheduler(self.optimizer)
        return self.lr_scheduler

    def _get_grad_norm(self, *args: Any, **options: Any) -> None:
        """The Trainer's clip at infinity costs a pass, and spreads one NaN to every gradient."""

    def log(self, logs: dict[str, float], *args: Any, **options: Any) -> None:
        if "learning_rate" in logs:
            logs.update(hosting.logs(self.spec_run.storage))
        self.as_host.log(logs, *args, **options)

    def evaluate(self, *args: Any, **options: Any) -> Any:
        with self.spec_run.evaluating():
            return self.as_host.evaluate(*args, **options)

    def predict(self, *args: Any, **options: Any) -> Any:
        with self.spec_run.evaluating():
            return self.as_host.predict(*args, **options)

    def push_to_hub(self, *args: Any, **options: Any) -> Any:
        with self.spec_run.evaluating():
            return self.as_host.push_to_hub(*args, **options)

    def save_model(self, *args: Any, **options: Any) -> Any:
        is_for_resuming = options.get("_internal_call") and not self.args.save_only_model
        with contextlib.nullcontext() if is_for_resuming else self.spec_run.evaluating():
            return self.as_host.save_model(*args, **options)
