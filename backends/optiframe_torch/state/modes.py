"""`eval()` and `train()`, which hosts call on optimizers for the sake of schedule-free rules.

After `eval()` the training weights wait in `optimizer.state`, so that a host's checkpoint has them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from optiframe.base import interrupts
from optiframe.state import averaging, life
from optiframe_torch import sharding
from optiframe_torch.state.state_dict.buffers import restore_training_buffers
from optiframe_torch.state.storage import TorchStorage

TRAINING = "training_weights"


@torch.inference_mode(False)
def evaluate(storage: TorchStorage, state: Any) -> None:
    with storage.lock:
        has_two_points = any(cohort.rule.keeps_average for cohort in storage.plan.cohorts)
        if storage.swapped or not has_two_points or not any(state.values()):
            return
        values, params = averaging.views(storage), storage.read_params()
        kept = {
            storage.params[index]: params[index].clone()
            for index in storage.plan.trained
            if storage.params[index].requires_grad or not _equal(values[index], params[index])
        }

        def swap() -> None:
            for param, weights in kept.items():
                state[param][TRAINING] = weights
            storage.write_params(values)
            follow(storage, state)

        interrupts.completed(swap)


def follow(storage: TorchStorage, state: Any) -> None:
    """Take the mode that `state` was saved in."""
    if any(TRAINING in state.get(param, ()) for param in storage.params):
        storage.swapped = storage.is_evaluating = True


def train(storage: TorchStorage, state: Any) -> None:
    """Weights that were set since `eval()` stay, and the next step starts again from them."""
    with storage.lock:
        if not storage.is_evaluating:
            return
        found = life.weights(storage)
        pairs = zip(storage.params, found, strict=True)
        training = [state.get(param, {}).get(TRAINING, now).to(now) for param, now in pairs]

        def swap_back() -> None:
            restore_training_buffers(storage, state)
            storage.write_params(training)
            storage.swapped = storage.is_evaluating = False
            for param in storage.params:
                state.get(param, {}).pop(TRAINING, None)
            averages = averaging.views(storage) if storage.plan.has_average else found
            is_set = [
                not (_equal(now, old) or _is_close(now, average))
                for now, old, average in zip(found, training, averages, strict=True)
            ]
            if any(is_set):
                triples = zip(is_set, found, training, strict=True)
                storage.write_params(now if flag else old for flag, now, old in triples)

        interrupts.completed(swap_back)


@contextlib.contextmanager
def training(storage: TorchStorage, state: Any) -> Iterator[None]:
    """Switch to training mode for the block, and then back to the previous mode."""
    was_evaluating = storage.is_evaluating
    train(storage, state)
    try:
        yield
    finally:
        if was_evaluating:
            evaluate(storage, state)


def _equal(a: Tensor, b: Tensor) -> bool:
    return torch.equal(sharding.whole(a), sharding.whole(b))


def _is_close(a: Tensor, b: Tensor) -> bool:
    """A checkpoint may hold an average that another device has rounded."""
    a, b = sharding.whole(a), sharding.whole(b)
    slack = 8 * torch.finfo(b.dtype).eps * b.abs().max()
    return not bool(((a - b).abs() > slack).any())
