"""The fit loop. A single network counts as one member here."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from optiframe.approximators import weights
from optiframe.approximators.data import Data
from optiframe.approximators.tasks import Objective
from optiframe.errors import require_count
from optiframe.networks import ending
from optiframe.networks.runner import Batch, Runner, Step
from optiframe.state import averaging, life, run_length


@dataclasses.dataclass(frozen=True)
class History:
    """The losses of one call of `fit`, by epoch.

    Attributes:
        loss: The mean training loss of each epoch, shaped (epochs,). For an ensemble the shape is
            (epochs, members), with NaN where a member had stopped or was left out by `idx`.
        validation_loss: The loss on the held-out rows after each epoch, shaped like `loss`. It is
            None if the fit had no `validation_split`.
        n_epochs: How many epochs ran. For an ensemble it is an array with each member's count.
    """

    loss: np.ndarray
    validation_loss: np.ndarray | None
    n_epochs: Any


@dataclasses.dataclass(frozen=True)
class Settings:
    """How long to train, and on which rows."""

    batch_size: int
    bootstrap: bool
    n_epochs: int | None
    epsilon: float
    patience: int | None
    restore_best: bool
    quiet: bool | None


class Streams:
    """Each member's source of shuffles, dropout masks and fresh weights."""

    def __init__(self, seeds: Sequence[int]) -> None:
        self.seeds = list(seeds)
        self.generators = [np.random.Generator(np.random.PCG64(seed)) for seed in seeds]

    @classmethod
    def of(cls, seed: Any, members: int | None) -> "Streams":
        """Make the streams from one seed. An ensemble may give one seed for each member."""
        if members is None:
            return cls([require_count("seed", seed, least=0)])
        if np.ndim(seed) == 0:
            sequence = np.random.SeedSequence(require_count("seed", seed, least=0))
            return cls(sequence.generate_state(members).tolist())
        if len(seed) != members:
            raise ValueError(f"seed: got {len(seed)} seeds for {members} members")
        return cls([require_count("seed", x, least=0) for x in seed])

    def draw_seed(self, member: int) -> int:
        return int(self.generators[member].integers(2**31))

    def resample(self, member: int, size: int) -> np.ndarray:
        """A bootstrap sample. It is the same in every fit, or fits would average it away."""
        return np.random.default_rng([self.seeds[member], size]).integers(size, size=size)


class Fit:
    """One call of `fit`.

    If a single member is `chosen`, it runs alone. Otherwise all members run, and those not chosen
    are kept from learning. An array over members has an entry for each member that runs.
    """

    def __init__(
        self,
        runner: Runner,
        objective: Objective,
        streams: Streams,
        settings: Settings,
        chosen: np.ndarray,
    ) -> None:
        idx = int(chosen.argmax()) if runner.members and chosen.sum() == 1 < len(chosen) else None
        self._runner, self._objective, self._streams = runner, objective, streams
        self._settings, self._idx = settings, idx
        self._members = list(range(runner.members or 1)) if idx is None else [idx]
        self._stacked = runner.members is not None and idx is None
        self._running = chosen[self._members]

    def run(self, training: Data, validation: Data | None) -> History:
        settings, runner = self._settings, self._runner
        if self._idx is not None:
            training = training.of_member(self._idx)
        spans = self._spans(training.size)
        storage = runner.optimizer.driver.storage
        self._begin_run(len(spans))
        losses, validation_losses = [], []
        counts = np.zeros(len(self._members), int)
        stopping = _Stopping(settings, len(self._members))
        best = self._outcome() if settings.restore_best else []
        limit = settings.n_epochs
        epochs = itertools.count(1) if limit is None else range(1, limit + 1)
        chosen = self._spread(self._running)
        with runner.fitting(), _Bar(settings, len(spans)) as bar, contextlib.ExitStack() as stack:
            stack.callback(runner.rest)
            for epoch in epochs:
                losses.append(self._train_epoch(training, spans, bar))
                if epoch == settings.n_epochs:  # Validation judges the weights that the fit leaves.
                    ending.apply_last_window(runner.optimizer, self._spread(self._running))
                if validation is not None:
                    validation_losses.append(self._validate(validation))
                counts += self._running
                if "epochs" in storage.plan.units:
                    passed = self._spread(self._running).astype(int)
                    life.advance(storage, {"epochs": passed if runner.members else 1})
                watched = (validation_losses or losses)[-1]
                bar.end_epoch(watched[self._running])
                if settings.restore_best and (lowest := stopping.is_lowest(watched)).any():
                    pairs = zip(self._outcome(), best, strict=True)
                    best = [weights.merged(new, old, self._spread(lowest)) for new, old in pairs]
                if settings.patience is not None:
                    self._running = self._running & stopping.has_patience(watched)
                    if not self._running.any():
                        break
            # Members that stopped early may still have an open window of gradients.
            moved = ending.apply_last_window(runner.optimizer, chosen)
        life.watch(storage, now=True)
        ending.take_average(runner.optimizer, chosen)
        past = self._spread(stopping.is_past_lowest(counts)) | moved
        if settings.restore_best and past.any():
            weights.write(runner, best, past)
            life.resync(storage, past)
        return History(
            self._table(losses),
            self._table(validation_losses) if validation_losses else None,
            self._spread(counts) if runner.members else int(counts[0]),
        )

    def _begin_run(self, n_batches: int) -> None:
        storage, epochs = self._runner.optimizer.driver.storage, self._settings.n_epochs
        calls = epochs and run_length.updates_in(
            storage.plan, epochs * n_batches, closes_window=True
        )
        host = "a fit without n_epochs" if epochs is None else "fit"
        chosen = self._spread(self._running).reshape(storage.lead)
        lengths = {"updates": calls, "epochs": epochs}
        run_length.require_end_of_warmup(storage.plan, lengths)
        run_length.begin(storage, host, lengths, chosen=chosen)

    def _outcome(self) -> list[np.ndarray]:
        """The parameters and buffers that the fit would leave if it ended now."""
        runner, values = self._runner, weights.read_all(self._runner)
        if averaging.ends_on_average(runner.optimizer.spec):
            averages = {name: runner.read(x) for name, x in runner.buffer_averages().items()}
            count = len(runner.params)
            values[count:] = runner.with_buffers(values[count:], averages)
            return runner.with_trained(values, [*map(runner.read, runner.averages())])
        return values

    def _spans(self, size: int) -> list[slice]:
        starts = list(range(0, size, self._settings.batch_size or size))
        if self._runner.buffers and len(starts) > 1 and size - starts[-1] == 1 < starts[1]:
            starts.pop()  # One row has no batch statistics, so it joins the batch before it.
        return [slice(*span) for span in itertools.pairwise([*starts, size])]

    def _draw_epoch(self, size: int, n_batches: int) -> tuple[np.ndarray, np.ndarray]:
        """Each member's order of rows, and a seed for each of its batches."""
        order = np.zeros((len(self._members), size), np.intp)
        seeds = np.zeros((n_batches, len(self._members)), np.int32)
        for row, member in enumerate(self._members):
            if self._running[row]:
                generator = self._streams.generators[member]
                resampled = self._settings.bootstrap
                order[row] = self._streams.resample(member, size) if resampled else np.arange(size)
                if n_batches > 1:
                    generator.shuffle(order[row])
                seeds[:, row] = generator.random(n_batches) * 2**31
        return (order, seeds) if self._stacked else (order[0], seeds[:, 0])

    def _train_epoch(self, data: Data, spans: Sequence[slice], bar: "_Bar") -> np.ndarray:
        masses: list[Any] = []
        steps = self._steps(data, spans, masses, bar)
        first = next(steps, None)
        if first is None:  # A bootstrap sample may hold only rows without weight.
            return np.full(len(self._members), np.nan)
        runner, steps = self._runner, itertools.chain([first], steps)
        if runner.optimizer.driver.plan.needs_loss:
            return self._mean(runner.solve(self._objective, steps), masses)
        return self._mean(runner.train(self._objective, steps, self._idx), masses)

    def _steps(
        self, data: Data, spans: Sequence[slice], masses: list[Any], bar: "_Bar"
    ) -> Iterator[Step]:
        """One epoch's steps. Each step's weight in the epoch's loss is appended to `masses`."""
        order, seeds = self._draw_epoch(data.size, len(spans))
        as_given = len(spans) == 1 and not (self._stacked or self._settings.bootstrap)
        for span, seed in zip(spans, seeds, strict=True):
            batch, mass = self._batch(data if as_given else data.rows(order[..., span]), span, seed)
            # Rows without weight teach nothing, and must not cause decay.
            learning = self._running & (mass > 0) if batch.weights else self._running
            if not batch.weights or learning.any():
                masses.append(mass)
                yield Step(batch, self._spread(learning) if self._runner.members else None)
            bar.advance()

    def _validate(self, data: Data) -> np.ndarray:
        if data.own:  # The members have different rows.
            found = [self._losses(data.of_member(x), x) for x in self._members]
            losses, masses = (np.concatenate(part, 1) for part in zip(*found, strict=True))
            return self._mean(losses, masses)
        return self._mean(*self._losses(data, self._idx))

    def _losses(self, data: Data, idx: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Each batch's loss, and how much it counts."""
        objective = dataclasses.replace(self._objective, training=False)
        runner, losses, masses = self._runner, [], []
        for span in self._spans(data.size):
            seed = np.zeros((runner.members or ()) if idx is None else (), np.int32)
            batch, mass = self._batch(data.rows(span), span, seed)
            loss, _ = runner.run(objective, batch, idx)
            losses.append(runner.read(loss).reshape(-1))
            masses.append(np.reshape(mass, -1))
        return np.array(losses, np.float64), np.array(masses)

    def _batch(self, rows: Data, span: slice, seed: Any) -> tuple[Batch, Any]:
        """The batch, and how much it counts in the epoch's loss."""
        shares, mass = rows.shares(self._runner.dtype)
        batch = Batch(rows.inputs, rows.targets, shares, seed)
        return batch, span.stop - span.start if mass is None else mass

    def _mean(self, losses: np.ndarray, masses: Any) -> np.ndarray:
        shares = np.array(masses, np.float64).reshape(len(losses), -1)
        with np.errstate(invalid="ignore"):
            return np.where(self._running, (losses * shares).sum(0) / shares.sum(0), np.nan)

    def _spread(self, values: np.ndarray, fill: Any = 0) -> np.ndarray:
        """Widen the last axis from the members that run to all members, filling the gaps."""
        if self._idx is None:
            return values
        every = np.full((*values.shape[:-1], self._runner.members or 1), fill, values.dtype)
        every[..., self._members] = values
        return every

    def _table(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        table = np.array(rows)
        return self._spread(table, np.nan) if self._runner.members else table[:, 0]


class _Stopping:
    """Tracks each member's loss for early stopping. NaN, as after a stop, never improves on it."""

    def __init__(self, settings: Settings, count: int) -> None:
        self._settings, self._epoch = settings, 0
        self._to_beat, self._lowest = np.full((2, count), np.inf)
        self._failures, self._lowest_epoch = np.zeros((2, count), int)

    def has_patience(self, losses: np.ndarray) -> np.ndarray:
        improved = losses < self._to_beat - self._settings.epsilon
        self._to_beat = np.where(improved, losses, self._to_beat)
        self._failures = np.where(improved, 0, self._failures + 1)
        return np.less(self._failures, self._settings.patience or 0)

    def is_lowest(self, losses: np.ndarray) -> np.ndarray:
        self._epoch += 1
        lowest = losses < self._lowest
        self._lowest[lowest], self._lowest_epoch[lowest] = losses[lowest], self._epoch
        return lowest

    def is_past_lowest(self, n_epochs: np.ndarray) -> np.ndarray:
        return self._lowest_epoch < n_epochs


class _Bar:
    """Counts batches. By default it shows only on a terminal, once a fit has taken a second."""

    def __init__(self, settings: Settings, n_batches: int) -> None:
        total = None if settings.n_epochs is None else settings.n_epochs * n_batches
        self._bar, self._epochs = None, itertools.count(1)
        if settings.quiet is False or (settings.quiet is None and total != 1 and _on_terminal()):
            from tqdm.auto import tqdm

            self._bar = tqdm(total=total, desc="fit", unit="batch", delay=settings.quiet is None)

    def __enter__(self) -> "_Bar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def end_epoch(self, losses: np.ndarray) -> None:
        if self._bar is not None:
            self._bar.set_postfix(epoch=next(self._epochs), loss=losses.mean(), refresh=False)


def _on_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())
