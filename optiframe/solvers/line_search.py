"""Backtracking along the chain's step."""

import math
from typing import Annotated, ClassVar, Literal, NamedTuple

from msgspec import Meta

from optiframe.base.fields import Fraction, Period
from optiframe.base.ops import Array, Ops
from optiframe.rules import Scalars, Slots
from optiframe.solvers.base import Number, Problem, Proposal, Solver, scaled
from optiframe.stages.base import PREVIEW, Step

SHARE = "step_share"
"""The counter that tells the chain how much of its step to take."""
_LEAST_GAIN = 1e-6


class _Trial(NamedTuple):
    share: Number
    score: Number
    """Above 0 if the loss has fallen, and -inf for a step that must not be taken."""


class _Search(NamedTuple):
    tried: Number
    latest: _Trial
    before: _Trial


class LineSearch(Solver, frozen=True, kw_only=True):
    """Tries the shares 1, factor, factor^2, ... of the step, at most `trials` of them.

    `accept` takes the `first` that lowers the loss and keeps the divergence within its limit,
    or the `best` before the loss rises again. `ratio` is the search of Tensorforce 0.5: its k-th
    share is 1 - factor^2 - ... - factor^(k+1), and it stops at `ratio` factor^k times the expected
    gain. `undo` says when no step is taken. The rule's state goes on in any case.
    Schulman et al. 2015, "Trust Region Policy Optimization", appendix C.
    """

    key: ClassVar = "line_search"

    trials: Period = 10
    factor: Annotated[float, Meta(gt=0, lt=1)] = 0.5
    accept: Literal["first", "best", "ratio"] = "first"
    undo: Literal["if_no_better", "if_full_step_no_better", "never"] = "if_no_better"
    ratio: Fraction | None = None

    def check(self) -> None:
        if (self.accept == "ratio") != (self.ratio is not None):
            raise ValueError("accept: ratio needs a ratio, and nothing else takes one")

    def counters(self) -> dict[str, float]:
        return {SHARE: 1.0, PREVIEW: 0.0}

    def step_scalars(self, step: Step) -> Scalars:
        return {f"{self.key}.share": step.counter(SHARE)}

    def change(
        self, xp: Ops, p: Array, g: Array, change: Array, s: Slots, k: Scalars
    ) -> tuple[Array, Slots]:
        return xp.where(k["share"] > 0, k["share"] * change, xp.full(None, 0.0, change)), {}

    def share(self, problem: Problem, proposal: Proposal) -> Number:
        """How much to take of the proposal's move."""
        xp, start = problem.xp, problem.weights()
        gain = xp.abs(proposal.loss) if proposal.gain is None else proposal.gain

        def expected(shrunk: Number) -> Number:
            return gain * xp.power(self.factor, shrunk)

        def trial(share: Number, shrunk: Number) -> _Trial:
            x = start + scaled(xp, share, proposal.move)
            score = proposal.loss - problem.loss(x)
            is_allowed = xp.isfinite(score)
            if self.accept == "ratio":
                score = score / xp.maximum(expected(shrunk), _LEAST_GAIN)
            elif self.accept == "first" and proposal.limit is not None:
                is_allowed = xp.both(is_allowed, problem.divergence(x) < proposal.limit)
            return _Trial(xp.real(share), xp.real(xp.where(is_allowed, score, -math.inf)))

        def goes_on(search: _Search) -> Array:
            score = search.latest.score
            wants_more = score <= 0 if self.accept == "first" else score > search.before.score
            if self.accept == "ratio":
                is_short = xp.both(score < self.ratio, expected(search.tried - 1) > _LEAST_GAIN)
                wants_more = xp.both(wants_more, is_short)
            wants_more = xp.where(xp.isfinite(score), wants_more, True)
            return xp.both(xp.both(wants_more, search.tried < self.trials), may_move)

        def shrink(search: _Search) -> _Search:
            share = xp.power(self.factor, search.tried)
            share = search.latest.share - share * self.factor if self.accept == "ratio" else share
            return _Search(search.tried + 1, trial(share, search.tried), search.latest)

        full = trial(1.0, 0.0)
        may_move = full.score > 0 if self.undo == "if_full_step_no_better" else True
        _, latest, before = xp.loop(goes_on, shrink, _Search(1.0, full, _Trial(0.0, -math.inf)))
        share = xp.where(latest.score >= before.score, latest.share, before.share)
        score = xp.maximum(latest.score, before.score)
        is_taken = score > 0 if self.undo == "if_no_better" else xp.isfinite(score)
        return xp.where(xp.both(is_taken, may_move), share, 0.0)
