"""What is known of each tensor in `param_groups`, which hosts reorder, extend and replace."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from optiframe.params import ParamInfo
from optiframe.params.infer.trees import without_settled_doubts


class Names:
    def __init__(self, members: int | None) -> None:
        self._lead = int(members is not None)
        self.known: dict[Tensor, ParamInfo] = {}
        """Also of a tensor that is in no group for now. torch cannot swap one that has weakrefs."""

    def describe(
        self, groups: Sequence[Mapping[str, Any]], params: list[Tensor], before: list[Tensor]
    ) -> list[ParamInfo]:
        """A tensor in another's place, as after loading or resizing, takes its name and role."""
        present = set(params)
        if len(present) != len(params):
            raise ValueError("a parameter is listed twice in param_groups; pass tied weights once")
        given = {
            param: name
            for group in groups
            for param, name in zip(group["params"], group.get("param_names", ()), strict=False)
        }
        taken = {info.name for info in self.known.values()}
        for param, old in zip(params, before, strict=False):
            renamed = param in given and given[param] not in taken
            if not (param in self.known or old in present or renamed):
                self.known[param] = self.known.pop(old).resized(param.shape[self._lead :])
        for position, param in enumerate(params):
            if param not in self.known:
                name = given.get(param, str(position))
                while name in taken:
                    name = str(int(name) + 1 if name.isdecimal() else position)
                shape = param.shape[self._lead :]
                self.known[param] = ParamInfo.of_bare(name, shape, named=not name.isdecimal())
                taken.add(name)
        return without_settled_doubts([self.known[param] for param in params])
