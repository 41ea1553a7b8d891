"""torch at full precision for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_OTHER_FLAGS = ("enabled", "benchmark", "benchmark_limit", "deterministic")


@contextlib.contextmanager
def full_products() -> Iterator[None]:
    """Unless asked, cuDNN computes float32 convolutions in TF32."""
    cudnn: Any = torch.backends.cudnn
    with contextlib.ExitStack() as stack:
        # torch refuses this flag once a program has chosen precisions by its newer interface.
        with contextlib.suppress(RuntimeError):
            kept = {name: getattr(cudnn, name) for name in _OTHER_FLAGS}
            if cudnn.allow_tf32:
                stack.enter_context(cudnn.flags(**kept, allow_tf32=False))
        yield
