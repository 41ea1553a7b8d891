"""The base of the stages that work on units. A unit is the weights of one output of a layer."""

from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, Literal

from msgspec.structs import replace

from optiframe.base.fields import join
from optiframe.params import ParamInfo, read_selectors, selects
from optiframe.params.selectors import Selecting
from optiframe.rules import Rule
from optiframe.stages.base import Stage, read_stage


class UnitStage(Stage, Selecting, frozen=True, kw_only=True):
    canonical: ClassVar = True

    exclude: tuple[str, ...] = ()
    bare_outputs: Literal["first", "last"] | None = None
    """The axis of outputs where no layer shows it. Null guesses the first, with a warning."""
    optional: bool = False

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> "UnitStage | None":
        block = data.get(cls.key)
        given = block.get("exclude", ()) if isinstance(block, Mapping) else ()
        return read_stage(cls, data, exclude=read_selectors(given, join(cls.key, "exclude")))

    def for_param(self, info: ParamInfo) -> "UnitStage | None":
        if any(selects(selector, info) for selector in self.exclude):
            return None
        if self.bare_outputs == "last" and not info.bare:
            return replace(self, bare_outputs="first")
        return self

    def layout_key(self, layout: tuple[tuple[int, ...], ...]) -> Hashable:
        return frozenset(layout[-1 if self.bare_outputs == "last" else 0] if layout else ())

    def axes_of_unit(self, rank: int) -> tuple[int, ...]:
        """The canonical axes that one unit spans, which are all but that of the outputs."""
        return tuple(range(rank - 1) if self.bare_outputs == "last" else range(1, rank))
