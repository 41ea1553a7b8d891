"""The base of the stages that work on units. A unit is the weights of one output of a layer."""

from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, Literal

from optiframe.base.fields import join
from optiframe.params import ParamInfo, read_selectors, selects
from optiframe.params.selectors import Selecting
from optiframe.stages.base import Stage


class UnitStage(Stage, Selecting, frozen=True, kw_only=True):
    takes_rows: ClassVar = False

    exclude: tuple[str, ...] = ()
    bare_outputs: Literal["first", "last"] | None = None
    """The axis of outputs where no layer shows it. Null guesses the first, with a warning."""
    optional: bool = False

    @classmethod
    def selectors(cls, data: Mapping[str, Any]) -> tuple[str, ...]:
        block = data.get(cls.key)
        given = block.get("exclude", ()) if isinstance(block, Mapping) else ()
        return read_selectors(given, join(cls.key, "exclude"))

    def for_param(self, info: ParamInfo) -> "UnitStage | None":
        return None if any(selects(selector, info) for selector in self.exclude) else self

    def layout_key(self, info: ParamInfo) -> Hashable:
        return self.axes_of_unit(info)

    def axes_of_unit(self, info: ParamInfo) -> tuple[int, ...]:
        """The stored axes that one unit spans, which are all but those of the outputs."""
        rank = len(info.shape)
        outputs = (
            info.layout[-1 if info.bare and self.bare_outputs == "last" else 0] if rank else ()
        )
        return tuple(axis for axis in range(rank) if axis not in outputs)
