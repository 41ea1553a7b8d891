"""torch's LBFGS keeps flat vectors over all parameters, in the entry of the first."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optiframe.errors import CheckpointError
from optiframe.plan.plan import Plan
from optiframe.solvers.lbfgs import LBFGS
from optiframe_torch.ops import TorchOps


def by_parameter(plan: Plan, entry: Mapping[str, Any]) -> list[dict[str, Tensor]]:
    """Split `entry` into the slots of `lbfgs`, for parameters in the stock optimizer's order."""
    rule, sizes = plan.spec.rule, [math.prod(info.shape) for info in plan.infos]
    if not (entry.get("n_iter") and isinstance(rule, LBFGS)):
        return [{} for _ in sizes]
    if len(entry["d"]) != sum(sizes):
        raise CheckpointError(
            f"LBFGS optimizes {len(entry['d'])} numbers, and this model has {sum(sizes)}"
        )
    if len(entry["old_stps"]) > rule.history_size:
        raise CheckpointError(f"LBFGS remembers {len(entry['old_stps'])} steps; raise history_size")
    xp, zeros = TorchOps(entry["d"].device), torch.zeros_like(entry["d"])

    def split(x: Tensor) -> list[Tensor]:
        return [
            part.view(info.shape) for part, info in zip(x.split(sizes), plan.infos, strict=True)
        ]

    def history(vectors: Sequence[Tensor]) -> list[Tensor]:
        rows = map(split, [*vectors, *[zeros] * (rule.history_size - len(vectors))])
        return [
            torch.stack([info.to_canonical(xp, x) for x in parts], info.stacked)
            for info, parts in zip(plan.infos, zip(*rows, strict=True), strict=True)
        ]

    slots = {
        "steps": history(entry["old_stps"]),
        "gradient_changes": history(entry["old_dirs"]),
        "last_step": split(entry["d"] * entry["t"]),
        "last_gradient": split(entry["prev_flat_grad"].clone()),
    }
    return [dict(zip(slots, each, strict=True)) for each in zip(*slots.values(), strict=True)]
