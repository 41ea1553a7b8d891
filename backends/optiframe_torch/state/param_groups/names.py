"""What is known of each tensor in `param_groups`, which hosts reorder, extend and replace."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from optiframe.params import ParamInfo
from optiframe.params.infer.trees import without_settled_doubts
from optiframe.state.storage import Pin


class Names:
    def __init__(self, members: int | None) -> None:
        self._lead = int(members is not None)
        self.known: dict[Tensor, ParamInfo] = {}
        """Tensors stay known after they leave the groups. torch cannot swap one with weakrefs."""
        self.pin: Pin | None = None
        """The function from a load that pins the roles. It applies to later parameters too."""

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
                self.known[param] = self._bare(name, param)
                taken.add(name)
        return self._settled([self.known[param] for param in params])

    def describe_alone(self, group: Mapping[str, Any], start: int) -> list[ParamInfo]:
        """A new group's parameters, as far as they can be told without looking at the others."""
        params = group["params"]
        names = group.get("param_names") or map(str, range(start, start + len(params)))
        pairs = zip(params, names, strict=False)
        return self._settled([self.known.get(x) or self._bare(name, x) for x, name in pairs])

    def _bare(self, name: str, param: Tensor) -> ParamInfo:
        return ParamInfo.of_bare(name, param.shape[self._lead :], named=not name.isdecimal())

    def _settled(self, infos: list[ParamInfo]) -> list[ParamInfo]:
        infos = without_settled_doubts(infos)
        return self.pin(infos) if self.pin else infos
