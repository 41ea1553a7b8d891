"""What the words in a layer's or parameter's name conventionally mean."""

import functools
import re
from collections.abc import Sequence

BIAS = frozenset({"bias", "biases", "b"})
WEIGHT = frozenset({"weight", "weights", "kernel", "kernels", "w"})
EMBEDDING = frozenset({"embed", "embeds", "embedding", "embeddings", "emb", "embs", "wte", "wpe"})
COPIES = frozenset({"expert", "experts", "ensemble", "ensembled", "parallel", "batched", "moe"})
"""Words for a layer that holds several copies of its weights."""

QUERY, KEY, VALUE = QKV = ("query", "key", "value")
FUSED, OUTPUT = "qkv", "output"
_ATTENTION = {
    **dict.fromkeys(("q", "query", "queries", "wq"), QUERY),
    **dict.fromkeys(("k", "key", "keys", "wk"), KEY),
    **dict.fromkeys(("v", "value", "values", "wv"), VALUE),
    **dict.fromkeys(("qkv", "wqkv"), FUSED),
    **dict.fromkeys(("o", "out", "output", "wo"), OUTPUT),
}
_FILLERS = frozenset(
    {"proj", "projection", "linear", "lin", "dense", "fc", "to", "layer", "einsum", "w", "self"}
    | {"attention", "attn"}
)


@functools.lru_cache(maxsize=4096)
def words(name: str) -> frozenset[str]:
    """The words in a name: `RMSNorm2d` has rms, norm and d, and `pos_embed` has pos and embed."""
    return frozenset(x.lower() for x in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))


def parts(name: str) -> Sequence[str]:
    return re.split(r"[./]", name)


def in_attention(part: str) -> str | None:
    """Which of attention's projections a layer of this name would be."""
    word, *more = words(part) - _FILLERS or [""]
    return None if more else _ATTENTION.get(word)


def is_norm(name: str) -> bool:
    short = words(name) & {"ln", "bn", "grn"}
    return bool(short) or any(word.endswith(("norm", "normalization")) for word in words(name))


def is_convolution(name: str) -> bool:
    return any(word.startswith("conv") or word.endswith("conv") for word in words(name))


def stem(leaf: str) -> str:
    """What a kernel's name shares with its bias's: "1" of `w1` and `b1`, "up" of `up_bias`."""
    pieces = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", leaf)
    kept = "_".join(x.lower() for x in pieces if x.lower() not in WEIGHT | BIAS)
    return kept[1:] if re.fullmatch("[wb][ioqkv]", kept) else kept
