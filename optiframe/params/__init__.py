"""Each parameter's name, role and layout, the evidence for them, and how specs select by them."""

from optiframe.params.infer.trees import describe_leaves
from optiframe.params.info import (
    ROLES,
    Described,
    ParamInfo,
    check_shape,
    member_index,
    member_indices,
    member_shape,
)
from optiframe.params.selectors import read_selectors, selects

__all__ = [
    "ROLES",
    "Described",
    "ParamInfo",
    "check_shape",
    "describe_leaves",
    "member_index",
    "member_indices",
    "member_shape",
    "read_selectors",
    "selects",
]
