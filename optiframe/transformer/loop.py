"""`fit`: epochs of updates, with evaluation, logs and checkpoints, from the start or resumed."""

import contextlib
import dataclasses
import importlib
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from optiframe.base.fields import Period, read
from optiframe.errors import CheckpointError
from optiframe.networks import ending
from optiframe.plan.plan import Plan
from optiframe.spec import Spec, optional
from optiframe.transformer import experiment, saving
from optiframe.transformer.config import Config
from optiframe.transformer.episodes import Episodes
from optiframe.transformer.experiment import TIMINGS, Experiment, Row
from optiframe.transformer.rollout import (
    Sampler,
    check_environment,
    is_several,
    make_sampler,
    targets,
)
from optiframe.transformer.trainer import Trainer

_NEEDS = {
    "eval_env": ("eval_target_return", "eval_action_sampler", "eval_averaged"),
    "folder": ("checkpoint_interval", "resume", "tensorboard"),
}


class FitOptions(NamedTuple):
    """The arguments of `DecisionTransformer.fit`."""

    n_steps: int
    n_steps_per_epoch: int
    eval_env: Any
    eval_target_return: Any
    eval_episodes: int
    eval_action_sampler: str | Sampler | None
    eval_averaged: bool
    folder: Any
    checkpoint_interval: int | None
    resume: bool
    tensorboard: bool
    logger: Callable[..., Any] | None
    callback: Callable[..., Any] | None
    show_progress: bool

    def checked(self) -> "FitOptions":
        given = {n for n, value in self._asdict().items() if not (value is None or value is False)}
        for needed, names in _NEEDS.items():
            for name in names:
                if name in given and needed not in given:
                    raise ValueError(f"{name} needs {needed}")
        if "eval_env" in given and "eval_target_return" not in given:
            raise ValueError("eval_env needs eval_target_return, the return to ask the model for")
        for name in given.intersection(("logger", "callback")):
            if not callable(getattr(self, name)):
                raise TypeError(f"{name}: got {getattr(self, name)!r}, expected a function")
        if self.tensorboard:
            importlib.import_module("tensorboard")
        counts = ["n_steps", "n_steps_per_epoch", "eval_episodes"]
        if self.checkpoint_interval is not None:
            counts.append("checkpoint_interval")
        values = {name: read(getattr(self, name), Period, name) for name in counts}
        if "eval_env" in given:
            wanted = targets(self.eval_target_return, "eval_target_return")
            several = is_several(self.eval_target_return)
            values["eval_target_return"] = wanted if several else wanted[0]
        return self._replace(folder=Path(self.folder) if "folder" in given else None, **values)

    @property
    def returns(self) -> list[str]:
        """The metrics' names for each of several targets."""
        several = self.eval_target_return if is_several(self.eval_target_return) else ()
        return [f"return@{target:.12g}" for target in several]


@dataclasses.dataclass
class Run:
    """What a checkpoint holds beside the model."""

    first_step: int
    data: str
    """The data's fingerprint."""
    history: list[Row] = dataclasses.field(default_factory=list)
    sums: Row = dataclasses.field(default_factory=lambda: dict.fromkeys(("loss", *TIMINGS), 0.0))
    """The summed loss and timings of the epoch in progress."""

    @property
    def epoch_start(self) -> int:
        return int(self.history[-1]["step"]) if self.history else self.first_step

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.sums[name] += time.perf_counter() - start


def fit(model: Any, trainer: Trainer, data: Episodes, options: FitOptions) -> list[Row]:
    """Run `DecisionTransformer.fit`. `model` is needed for the callback and for evaluation."""
    run = _start(trainer, data, options)
    done, each = trainer.step - run.first_step, options.n_steps_per_epoch
    # A run that grows may have ended on a short epoch, which has counted as one.
    epochs = len(run.history) + math.ceil(options.n_steps / each) - done // each
    trainer.begin_run(options.n_steps, epochs, (done, len(run.history)))
    processes, folder = trainer.built.learner.processes, options.folder
    writes = processes.rank == 0
    processes.barrier()  # Every rank has looked at the folder before one of them changes it.
    loggers = [options.logger] if writes and options.logger else []
    if writes and folder:
        described = _described(trainer, run, options)
        files = Experiment(
            folder, described, run.history, trainer.step, options.tensorboard, options.returns
        )
        loggers.insert(0, files.log)
    interval = options.checkpoint_interval or options.n_steps_per_epoch
    hidden = not (writes and options.show_progress)
    if done == options.n_steps:  # The checkpoint may be from the middle of a longer run.
        trainer.built.learner.finish()
    with tqdm(total=options.n_steps, initial=done, unit="step", disable=hidden) as bar:
        while done < options.n_steps:
            with run.timing("time_total"):
                _step(trainer, data, run, bar)
                if options.callback:
                    options.callback(model, len(run.history) + 1, trainer.step)
            done += 1
            last = done == options.n_steps
            if last:
                _finish(trainer, folder if writes else None)
            if last or done % options.n_steps_per_epoch == 0:
                row = _end_epoch(model, trainer, run, options)
                for log in loggers:
                    log(dict(row))
            if writes and folder and (last or done % interval == 0):
                saving.write(saving.checkpoint_path(folder, trainer.step), trainer.saved(vars(run)))
    processes.barrier()  # No rank goes on before the last checkpoint is there.
    return run.history


def _finish(trainer: Trainer, folder: Path | None) -> None:
    """End the run. If that changes the weights, first save a state for a longer run to resume."""
    learner = trainer.built.learner
    if folder and ending.changes_weights(learner.optimizer):
        saving.write(saving.unfinished_path(folder, trainer.step), trainer.saved())
    learner.finish()


def _step(trainer: Trainer, data: Episodes, run: Run, bar: Any) -> None:
    with run.timing("time_sample"):
        batch = trainer.sample(data)
    with run.timing("time_update"):
        run.sums["loss"] += trainer.update(batch)
    epoch = len(run.history) + 1
    if not bar.disable:
        shown = f"epoch={epoch}, loss={run.sums['loss'] / (trainer.step - run.epoch_start):.4g}"
        if run.history and "return" in run.history[-1]:
            shown += f", return={run.history[-1]['return']:.4g}"
        bar.set_postfix_str(shown, refresh=False)
        bar.update()


def _end_epoch(model: Any, trainer: Trainer, run: Run, options: FitOptions) -> Row:
    optimizer = trainer.built.learner.optimizer
    metrics = optimizer.metrics
    optimizer.advance(epochs=1)
    row: Row = {"epoch": len(run.history) + 1, "step": trainer.step}
    row["loss"] = run.sums["loss"] / (trainer.step - run.epoch_start)
    row |= {name: metrics[name] for name in ("lr", "grad_norm", "skipped")}
    if options.eval_env is not None:
        with run.timing("time_total"), run.timing("time_evaluate"):
            returns = model.evaluate(
                options.eval_env,
                options.eval_target_return,
                options.eval_episodes,
                options.eval_action_sampler,
                averaged=options.eval_averaged,
            )
        means = np.atleast_2d(returns).mean(axis=1).tolist()
        row |= {"return": means[0], **dict(zip(options.returns, means, strict=False))}
    row |= {name: run.sums[name] for name in TIMINGS}
    run.history.append(row)
    run.sums = dict.fromkeys(run.sums, 0.0)
    return row


def _start(trainer: Trainer, data: Episodes, options: FitOptions) -> Run:
    """Check all that can be checked, then build the model or load it from its checkpoint."""
    config, scalers = trainer.prepared(data)
    spec, folder, saved = trainer.spec_for(options.n_steps), options.folder, None
    if options.eval_env is not None:
        check_environment(options.eval_env, config, scalers)
        make_sampler(options.eval_action_sampler, config.discrete, config.seed)
        if options.eval_averaged:
            Plan.of_samples(spec).require_average()
    if folder:
        spec.to_dict()  # A spec that cannot be saved fails now, not at the first checkpoint.
    if folder and experiment.holds_run(folder):
        if not options.resume:
            raise FileExistsError(f"{folder} holds a run: pass resume=True, or another folder")
        if saving.checkpoints(folder):
            saved = saving.read(folder)
        elif experiment.first_step(folder) != trainer.step:
            raise CheckpointError(
                f"the run in {folder} has no checkpoint yet, and this model has moved on from "
                "where that run began: make the model anew"
            )
    if saved is not None:
        run = _resumed(saved, _settings(config, spec), data, options)
        assert folder
        unfinished = saving.unfinished_path(folder, saved.step)
        if saved.step - run.first_step < options.n_steps and unfinished.exists():
            trainer.restore(saving.read(unfinished))
            if run.epoch_start == saved.step:  # It was written before the epoch was counted.
                trainer.built.learner.optimizer.advance(epochs=1)
        else:
            trainer.restore(saved)
        return run
    if trainer.held is None:
        trainer.build(config, scalers, options.n_steps)
    return Run(trainer.step, data.fingerprint if folder else "")


def _resumed(saved: saving.Saved, ours: dict[str, Any], data: Episodes, options: FitOptions) -> Run:
    problem = f"cannot resume the run in {options.folder}: "
    if saved.run is None:
        raise CheckpointError(problem + "its last checkpoint was not written by fit")
    run = Run(**saved.run)
    if run.data != data.fingerprint:
        raise CheckpointError(problem + "it was trained on other data")
    changes = list(_changes(_settings(saved.config, saved.spec), ours))
    if changes:
        hint = ". To train on in another way, load the model and fit it in a new folder"
        raise CheckpointError(problem + "; ".join(changes) + hint)
    if (done := saved.step - run.first_step) > options.n_steps:
        raise CheckpointError(problem + f"it has had {done} steps, more than n_steps")
    return run


def _settings(config: Config, spec: Spec) -> dict[str, Any]:
    """What a resumed run must share with the saved one."""
    return config.to_data() | {"optimizer": optional.ignored(spec).to_dict()}


def _changes(before: Any, now: Any, path: str = "") -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before | now:
            yield from _changes(before.get(key), now.get(key), f"{path}.{key}")
    elif before != now:
        yield f"{path[1:]} was {before} and is now {now}"


def _described(trainer: Trainer, run: Run, options: FitOptions) -> dict[str, Any]:
    numbers = ("n_steps", "n_steps_per_epoch", "eval_target_return", "eval_episodes")
    config, scalers, learner = trainer.built
    return {
        "format": saving.FORMAT,
        "backend": trainer.backend,
        "model": config.to_data() | {"reward_scale": scalers.reward_scale},
        "optimizer": learner.optimizer.spec.to_dict(),
        "run": {"first_step": run.first_step} | {name: getattr(options, name) for name in numbers},
    }
