"""Keeps recurrent layers from cuDNN where its kernels cannot do what is asked.

They have no second derivative, and no backward pass in evaluation mode. A layer that is about to
use them also moves its weights into one block of memory, even weights that it was only lent.
"""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def turned_off() -> Iterator[None]:
    """For a forward pass. The backward pass of a convolution may then use cuDNN all the same."""
    # `cudnn.flags` would also set the precision, and `enabled` refuses a write once it is frozen.
    before = torch.backends.cudnn.enabled
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(before)
