"""The levels that torch's wrappers add to a parameter's name."""

import dataclasses
import re
from collections.abc import Sequence

from optiframe.params.info import BY_RANK, ParamInfo

INSIDE = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""Where `torch.compile`, `checkpoint_wrapper` and FSDP keep the module that they wrap."""
PARALLEL = "module"
"""Where DDP and DataParallel keep their module. A model's own layer may have this name too."""
_SPELLED = re.compile(rf"(?<!\w)({'|'.join([*INSIDE, PARALLEL])})(?!\w)")


def is_spelled_in(pattern: str) -> bool:
    return _SPELLED.search(pattern) is not None


def renamed(info: ParamInfo, plain: str) -> ParamInfo:
    """A copy of `info` with the name that it has in the model without wrappers."""
    if plain == info.name:
        return info
    return dataclasses.replace(info, name=plain, wrapped_name=info.wrapped_name or info.name)


def unwrapped(infos: Sequence[ParamInfo]) -> list[ParamInfo]:
    """Take the wrappers' levels off the names from `named_parameters()`, if they stay distinct."""
    paths = [[part for part in info.name.split(".") if part not in INSIDE] for info in infos]
    is_parallel = all(path[:1] == [PARALLEL] for path in paths if len(path) > 1)
    names = []
    for info, path in zip(infos, paths, strict=True):
        is_inside = (
            is_parallel and len(path) > 1 and BY_RANK in info.doubts and not info.wrapped_name
        )
        names.append(".".join(path[1:] if is_inside else path))
    return list(map(renamed, infos, names)) if len({*names}) == len(names) else list(infos)
