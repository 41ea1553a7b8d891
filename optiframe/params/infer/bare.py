"""What the names of bare arrays tell, beyond the role that their rank suggests."""

import dataclasses
import re
from collections.abc import Sequence

from optiframe.params.infer import words as named
from optiframe.params.infer.words import words
from optiframe.params.info import BY_RANK, ParamInfo

_LINEAR = {"linear", "dense", "fc", "proj", "projection", "head"}
_NOT_A_TABLE = _LINEAR | {"patch", "out", "output", "to", "mlp"}


def named_role(info: ParamInfo) -> str | None:
    """The role of an array such as `embedding/weight`, `ln_f.bias` or `linear/weight`."""
    if BY_RANK not in info.doubts:
        return None
    *path, leaf = named.parts(info.name)
    is_generic = words(leaf) <= named.WEIGHT | named.BIAS
    title, rank = path[-1] if path and is_generic else leaf, len(info.slice_shape)
    if rank == 1 and named.is_norm(title) and not words(title) & _LINEAR:
        return "norm"
    if rank == 2 and words(title) & named.EMBEDDING and not words(title) & _NOT_A_TABLE:
        return "embedding"
    is_linear = words(title) & _LINEAR and not words(title) & named.EMBEDDING
    return "kernel" if rank == 2 and is_linear else None


def by_rank(info: ParamInfo) -> ParamInfo:
    """The description with the role and the doubts that the rank alone gives."""
    plain = ParamInfo.of_bare(info.name, info.shape, info.named, info.stacked)
    return dataclasses.replace(info, role=plain.role, doubts=plain.doubts)


def settled(infos: Sequence[ParamInfo]) -> list[ParamInfo]:
    """Settle by names and neighbours whether a matrix is a table, and a vector a norm's."""
    ranks = {info.name: len(info.shape) for info in infos}

    def is_of_dense_layer(name: str) -> bool:
        if not (found := re.fullmatch(r"(.*[./])(weight|bias)", name)):
            return False
        return ranks.get(f"{found[1]}weight", 0) > 1 and ranks.get(f"{found[1]}bias") == 1

    def told(info: ParamInfo) -> ParamInfo:
        if BY_RANK not in info.doubts:
            return info
        role = by_rank(info).role if is_of_dense_layer(info.name) else named_role(info)
        if role is None:
            return info
        return dataclasses.replace(info, role=role, doubts=(BY_RANK,))

    return list(map(told, infos))
