"""`parameters`: the roles and layouts that a spec states, where the layers do not show them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta

from optiframe.base.fields import Count, invalid, join, read, read_options, refuse_unknown
from optiframe.errors import SpecError
from optiframe.params import ParamInfo, read_selectors, selects, stating
from optiframe.params.selectors import Selecting
from optiframe.stages.base import is_off

Axes = tuple[Annotated[int, Meta(ge=-64, lt=64)], ...]
Depth = Annotated[int, Meta(ge=0, le=64)]


class Statement(Selecting, frozen=True, kw_only=True):
    """The role and layout of the parameters that `match` selects and that have this `shape`."""

    match: tuple[str, ...] | None = None
    shape: tuple[Count | None, ...] | None = None
    role: Literal["kernel", "bias", "norm", "embedding", "other"] | None = None
    stacked: Depth | Axes | None = None
    outputs: Axes | None = None
    window: Axes | None = None
    optional: bool = False

    def check(self) -> None:
        if not self.match and self.shape is None:
            raise ValueError("give match or shape, to say which parameters it is for")
        if self.role is self.stacked is self.outputs is None:
            raise ValueError("give role, stacked or outputs")
        if self.outputs == () or (self.window is not None and self.outputs is None):
            raise ValueError("outputs must list an axis")
        if self.outputs and self.role not in (None, "kernel"):
            raise ValueError(f"outputs is for a kernel, but the role is {self.role}")

    def selects(self, info: ParamInfo) -> bool:
        if self.shape is not None:
            sizes = zip(self.shape, info.shape, strict=False)
            if len(self.shape) != len(info.shape) or any(a not in (None, b) for a, b in sizes):
                return False
        return not self.match or any(selects(selector, info) for selector in self.match)

    def applied(self, info: ParamInfo) -> ParamInfo:
        """`info` with what is stated. `outputs` skips a bias that a layer's pattern selects."""
        if (stack := self.stacked) is not None:
            info = stating.with_stack(info, range(stack) if isinstance(stack, int) else stack)
        if self.role is not None:
            info = stating.with_role(info, self.role)
        if self.outputs and len(info.slice_shape) > 1:
            info = stating.with_outputs(info, self.outputs, self.window)
        return info


def stated(statements: tuple[Statement, ...], info: ParamInfo) -> ParamInfo:
    """Apply the statements in order. Each selects by the original `info`, and later ones win."""
    result = info
    for position, statement in enumerate(statements):
        try:
            result = statement.applied(result) if statement.selects(info) else result
        except ValueError as error:
            raise SpecError(f"parameters[{position}]: {error}.") from None
    return result


def read_parameters(data: Any) -> tuple[Statement, ...]:
    if is_off(data):
        return ()
    if not isinstance(data, list):
        raise invalid("parameters", data, "a list such as [{match: pos_embed, role: embedding}]")
    return tuple(_read_statement(item, f"parameters[{i}]") for i, item in enumerate(data))


def _read_statement(data: Any, path: str) -> Statement:
    if not isinstance(data, Mapping):
        raise invalid(path, data, "a dict with 'match' and its role or layout")
    refuse_unknown(data, Statement.__struct_fields__, path, "an entry of parameters")
    given = {key: value for key, value in data.items() if value is not None}
    ready: dict[str, Any] = {}
    if "match" in given:
        where, items = join(path, "match"), _listed(given["match"])
        names = [str(read(x, Count, where)) if type(x) is int else x for x in items]
        ready["match"] = read_selectors(names, where)
    for key in given.keys() & {"outputs", "window"}:
        ready[key] = read(_listed(given[key]), Axes, join(path, key))
    if "stacked" in given:
        kind = Axes if isinstance(given["stacked"], list) else Depth
        ready["stacked"] = read(given["stacked"], kind, join(path, "stacked"))
    return read_options(Statement, given, path, **ready)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
