"""torch at full precision for a while."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def full_products() -> Iterator[None]:
    """Unless asked, cuDNN computes float32 convolutions in TF32."""
    with contextlib.ExitStack() as stack:
        # torch refuses this flag once a program has chosen precisions by its newer interface.
        with contextlib.suppress(RuntimeError):
            stack.callback(
                setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32
            )
            torch.backends.cudnn.allow_tf32 = False
        yield
