"""Addons' MultiOptimizer, as the groups of one spec."""

from collections.abc import Mapping
from typing import Any

from optiframe.base.fields import invalid, read, to_data
from optiframe.dialects.table import Data
from optiframe.errors import SpecError
from optiframe.spec import Spec
from optiframe.stages.mask import selecting

NAME, PARTS = "MultiOptimizer", "optimizer_specs"
_OF_A_GROUP = ("lr", "weight_decay")


def read_parts(parts: Any) -> Data:
    """The spec's data for a MultiOptimizer's parts. A variable that no part lists is frozen."""
    if not (isinstance(parts, list) and parts and all(map(_is_part, parts))):
        raise invalid(PARTS, parts, "a list of dicts, each with an optimizer and its weights")
    specs = [Spec({"dialect": "tfa", **part["optimizer"]}) for part in parts]
    names = [read(part["weights"], tuple[str, ...], f"{PARTS}.weights") for part in parts]
    if len({name for each in names for name in each}) < sum(len({*each}) for each in names):
        raise SpecError(f"{PARTS}: a variable is in two of them, and a spec updates it once.")
    for spec in specs:
        _check_shared(spec, specs[0])
    groups = [{"match": "re:.", "frozen": True}]
    groups += [_group(spec, each) for spec, each in zip(specs, names, strict=True) if each]
    shared = {key: x for key, x in specs[0].to_dict().items() if key not in ("format", "tensors")}
    return shared | {"weight_decay": {"value": 0, "mode": "decoupled"}, "groups": groups}


def _is_part(part: Any) -> bool:
    return (
        isinstance(part, Mapping)
        and isinstance(part.get("optimizer"), Mapping)
        and "weights" in part
    )


def _check_shared(spec: Spec, first: Spec) -> None:
    if spec.clip_norm and not spec.clip_norm.per_tensor:
        raise SpecError("global_clipnorm: a spec has one norm for all groups, not one for each.")
    for key, value in vars(spec).items():
        if key == "groups" and value:
            raise SpecError(
                f"{PARTS}: an optimizer that treats some of its variables apart cannot be a group."
            )
        if key not in ("rule", "tensors", *_OF_A_GROUP) and value != getattr(first, key):
            raise SpecError(f"{key}: the optimizers differ in it, and a spec's groups share it.")


def _group(spec: Spec, names: tuple[str, ...]) -> Data:
    own = {key: to_data(getattr(spec, key)) for key in ("rule", *_OF_A_GROUP)}
    match = selecting(name.removesuffix(":0") for name in names)
    return {"match": list(match), "frozen": False, "optional": True, **own}
