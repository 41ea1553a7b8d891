"""The parameter shapes and specs that the optimizer benchmarks use."""

import functools

import numpy as np


def transformer(width: int, layers: int, tokens: int) -> list[tuple[int, ...]]:
    block = [(3 * width, width), (3 * width,), (width, width), (width,)]
    block += [(4 * width, width), (4 * width,), (width, 4 * width), (width,)] + [(width,)] * 4
    return [(tokens, width), *block * layers, (width,), (width,)]


MODELS = {
    "small": [(256, 17), (256,), (256, 256), (256,), (6, 256), (6,)],  # 6 tensors, 72k
    "medium": transformer(128, 3, 1000),  # 39 tensors, 0.7M
    "large": transformer(512, 8, 8000),  # 99 tensors, 29M
}
GPU_MODELS = {
    "small": MODELS["small"],
    "GPT-2 small": [*transformer(768, 12, 50257), (1024, 768)],  # 148 tensors, 124M
}
SECONDS = {"small": 1.0, "medium": 1.5, "large": 3.0, "GPT-2 small": 2.0}

ADAMW = {"name": "adamw", "lr": 1e-3, "weight_decay": 0.01}
LAMB = {"name": "lamb", "lr": 1e-3, "weight_decay": 0.01}
HALF_MUON = {"name": "muon", "ns_precision": "bfloat16"}
CHAIN = ADAMW | {"clip_norm": 1.0, "lookahead": True, "moving_average": {"decay": 0.99}}


def unchecked(spec: dict) -> dict:
    """The spec without the default check for non-finite gradients, which the peers lack."""
    return spec | {"on_nonfinite": "ignore"}


def arrays(shapes: list[tuple[int, ...]], seed: int) -> list[np.ndarray]:
    """Copy these before changing them."""
    return _drawn(tuple(shapes), seed)


@functools.lru_cache(maxsize=4)
def _drawn(shapes: tuple[tuple[int, ...], ...], seed: int) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    return [0.02 * rng.standard_normal(shape, np.float32) for shape in shapes]
