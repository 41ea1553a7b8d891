"""Support for GradScaler, which silently drops a call of `step` whose gradients overflowed."""

import torch

from optiframe.errors import NonFiniteError
from optiframe_torch import sharding
from optiframe_torch.state.storage import TorchStorage


def takes_overflow(storage: TorchStorage) -> bool:
    """Whether the scaler is to call `step` although the gradients are not finite.

    Under `accumulate` it must, since the whole window is then skipped, as without a scaler. Such
    gradients need no unscaling, so that always stays the scaler's job.
    """
    spec = storage.plan.spec
    storage.calls_of_scaler += 1
    if spec.accumulate > 1 and spec.on_nonfinite == "skip":
        return _overflows(storage)
    is_endless = storage.calls_of_scaler >= spec.max_skips and spec.on_nonfinite != "ignore"
    if is_endless and _overflows(storage):
        raise NonFiniteError(
            f"GradScaler has skipped the last {spec.max_skips} updates, whose gradients were not "
            f"finite at any scale, and so stopped training (max_skips: {spec.max_skips}). Look for "
            "a NaN or an infinity in the data, the weights or the loss."
        )
    return False


def _overflows(storage: TorchStorage) -> bool:
    grads = (storage.params[index].grad for index in storage.plan.trained)
    values = [x.coalesce().values() if x.is_sparse else x for x in grads if x is not None]
    # A product with 0 is NaN exactly where the gradient is not finite.
    sums = [sharding.whole((x.detach() * 0).sum()) for x in values]
    return bool(sums and torch.stack([x.to(sums[0].device) for x in sums]).isnan().any())
