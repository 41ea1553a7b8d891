"""Lets `compare` judge the person's own optimizers over their whole run."""

import re
from typing import Any

import numpy as np

from optiframe.base import trees
from optiframe.checkpoint.names import Checked
from optiframe.compare.report import Comparison
from optiframe.compare.verdict import compare
from optiframe.compare.views import View
from optiframe.dialects import outgoing
from optiframe.params import Described
from optiframe.parity.network import Network
from optiframe.parity.recording import Recording
from optiframe.spec import Spec
from optiframe.spec.groups import Group


def compared(
    first: Network | Recording,
    port: Network,
    optimizers: tuple[Any, Any],
    names: Checked,
    tolerance: float,
    horizon: int | None,
) -> Comparison | None:
    """None if a recording knows no more of its optimizer than the recorded steps."""
    reference, own = optimizers
    if isinstance(first, Network):
        model = first.model
        leaves = trees.flatten((model, port.model)).values()
        if first.backend == port.backend and any(hasattr(leaf, "shape") for leaf in leaves):
            model = _described(View.of(model))  # Two trees of one framework would pass for one.
    elif first.spec is None:
        return None
    else:
        reference, model = _with_frozen(first.spec, first.view), _described(first.view)
        if first.reach is not None:
            horizon = min(horizon or first.reach, first.reach)
    models = model, port.model
    return compare(
        reference, own, models, tolerance=tolerance, names=names, quiet=True, horizon=horizon
    )


def _described(view: View) -> Described:
    return Described([np.zeros(info.shape) for info in view.infos], view.infos)


def _with_frozen(spec: Spec, view: View) -> Spec:
    """Bare arrays cannot say that the network froze them."""
    frozen = [f"re:^{re.escape(x.name)}$" for x in view.infos if x.name in view.untrained]
    if not frozen:
        return spec
    return outgoing.changed(spec, groups=(*spec.groups, Group(match=tuple(frozen), frozen=True)))
