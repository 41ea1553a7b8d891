"""The mask of padded sequences, and what keeps a masked step out of the loss."""

from collections.abc import Callable, Sequence

import numpy as np

from optiframe.base.ops import Array

Shape = tuple[int, ...]


def read(mask: np.ndarray) -> np.ndarray:
    """The mask as booleans."""
    flags = mask.astype(bool)
    if (flags != mask).any():
        raise ValueError(
            f"mask holds {mask[flags != mask][0]}, but it must be True or 1 for a real step, and "
            "False or 0 for a masked one. weights gives each row a weight."
        )
    return flags


def cleared(name: str, target: np.ndarray, mask: np.ndarray, is_own: bool) -> np.ndarray:
    """A copy of the target with 0 in the masked steps.

    Both have their rows first. The members come second in a mask with three axes, and in a target
    that `is_own`.
    """
    if is_own and mask.ndim == 2:
        mask = mask[:, None]
    elif not is_own and mask.ndim == 3:
        mask = np.asarray(mask.any(1))
    sample = target.shape[mask.ndim - 1 :]
    if sample[:1] != mask.shape[-1:]:
        raise ValueError(
            f"mask has {mask.shape[-1]} steps, but {name} has samples shaped {sample}. With a "
            "mask, every target starts with (rows, steps): repeat one that is for a whole row."
        )
    return np.where(_widened(mask, target), target, np.zeros((), target.dtype))


def is_by_step(weights: Sequence[Array]) -> bool:
    """Whether one member's `Batch.weights` come from a mask."""
    return bool(weights) and len(weights[0].shape) == 2


def zeroed(where: Callable[..., Array], x: Array, shares: Array) -> Array:
    """`x` with 0 in the steps that have no share. No gradient passes through those."""
    return where(_widened(shares > 0, x), x, 0)


def _widened(flags: Array, like: Array) -> Array:
    return flags[(..., *[None] * (len(like.shape) - len(flags.shape)))]


def check_outputs(outputs: Sequence[Shape], mask: Shape) -> None:
    for number, output in enumerate(outputs):
        if output[:2] != mask:
            raise ValueError(
                f"with a mask, every output starts with (rows, steps), but for {mask[0]} rows of "
                f"{mask[1]} steps, output {number} has the shape {output}. Repeat it over the "
                "steps, or return it only outside fit, by an argument in network_kwargs."
            )


def check_losses(losses: Shape, mask: Shape) -> None:
    pairs = zip(losses, mask, strict=False)  # A traced length may be None.
    if len(losses) < 2 or any(a != b and None not in (a, b) for a, b in pairs):
        raise ValueError(
            f"with a mask, the loss must return a value for each step, but for {mask[0]} rows of "
            f"{mask[1]} steps it returned the shape {losses}. Leave the mean to fit."
        )
