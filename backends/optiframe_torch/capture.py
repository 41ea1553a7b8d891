"""CUDA graphs. A replay runs no Python, so a step may depend on nothing but the device's memory."""

import torch

WARM_UP = "Before capturing, make one update with the same parameters and settings."


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def refuse(what: str, remedy: str = WARM_UP) -> None:
    """Raise if a graph is being captured."""
    if is_capturing():
        raise RuntimeError(f"{what} cannot be captured in a CUDA graph. {remedy}".strip())
