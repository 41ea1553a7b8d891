"""NorMuon."""

import math
from collections.abc import Hashable
from typing import Literal

from optiframe.base.fields import Beta, Positive
from optiframe.base.ops import Array, Ops
from optiframe.rules.base import Scalars, Slot, Slots, register_rule
from optiframe.rules.muon import Muon


@register_rule("normuon")
class NorMuon(Muon, frozen=True):
    """muon, with the update of each output divided by a running average of its size.

    v = beta2 v + (1 - beta2) mean(X^2), over each row of muon's X, which is (outputs, the rest)
    Y = X / (sqrt(v) + row_eps);  p -= lr length Y / (|Y| + row_eps)

    length is 0.2 sqrt(rows columns), which gives the step an RMS of 0.2 lr and lets adamw share the
    rate. That is `update_scale="match_rms"` in pytorch_optimizer, whose equations these are. With
    `adjust_lr: original`, as in the authors' code, length is |X| sqrt(max(1, outputs/inputs)), and
    with `none` it is |X|. The rate, the decay and the other options have muon's defaults,
    but `bare_outputs` is null, which guesses the first axis, with a warning.
    Li et al. 2025, "NorMuon: Making Muon more efficient and scalable".
    """

    bare_outputs: Literal["first", "last"] | None = None  # type: ignore[assignment]
    beta2: Beta = 0.95
    row_eps: Positive = 1e-10

    def layout_key(self, layout: tuple[tuple[int, ...], ...]) -> Hashable:
        return self.matrix_layout(layout)

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return super().slots(shape) | {"row_exp_avg_sq": Slot(shape=self.sides(shape)[:1])}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        own = {"1-beta2": xp.complement(self.beta2), "row_eps": self.row_eps}
        return super().scalars(xp, t, lr, carried) | own

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        outputs, inputs = self.sides(g.shape)
        x, m = self.orthogonalized(xp, g, s, k)
        squares = xp.mean(x * x, 1 if self.bare_outputs != "last" else 0)
        v = xp.lerp(xp.reshape(s["row_exp_avg_sq"], squares.shape), squares, k["1-beta2"])
        factors = 1 / (xp.sqrt(v) + k["row_eps"])
        # Both norms follow from the rows' means, without another pass over the matrix.
        norm = xp.sqrt(inputs * xp.sum(squares * factors * factors))
        if self.adjust_lr == "match_rms_adamw":
            length = 0.2 * math.sqrt(outputs * inputs)
        else:
            length = self.scale(g.shape) * xp.sqrt(inputs * xp.sum(squares))
        change = x * factors * (-k["lr"] * length / (norm + k["row_eps"]))
        slots = {"momentum_buffer": m, "row_exp_avg_sq": xp.reshape(v, (outputs,))}
        return xp.reshape(change, g.shape), slots
