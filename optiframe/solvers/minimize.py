"""One call of an optimizer that needs the loss."""

import functools
import math

from optiframe.solvers.base import Gradient, LossRule, Problem, Proposal
from optiframe.solvers.line_search import SHARE, LineSearch
from optiframe.solvers.multi_step import MultiStep
from optiframe.solvers.sam import Sam
from optiframe.solvers.subsample import Subsample
from optiframe.stages.base import PREVIEW


def minimize(problem: Problem) -> None:
    """Run one call. From the outside in: multi_step, subsample, line_search, sam, and the rule."""
    repeats = problem.settings()[2].get(MultiStep.key)
    start = problem.weights() if repeats and repeats.max_norm is not None else None
    for _ in range(repeats.steps if repeats else 1):
        _update(problem)
    if repeats and start is not None:
        repeats.shorten(problem, start)


def _update(problem: Problem) -> None:
    xp, (rule, lr, stages) = problem.xp, problem.settings()
    sam, search = stages.get(Sam.key), stages.get(LineSearch.key)
    if subsample := stages.get(Subsample.key):
        subsample.draw(problem)
    gradient: Gradient = (
        functools.partial(sam.gradient_uphill, problem) if sam else problem.gradient
    )
    if isinstance(rule, LossRule):
        proposal = rule.propose(problem, gradient, lr)
        g = -proposal.move
    elif sam or search:
        loss, g = gradient(None)
        proposal = Proposal(loss, None)
    else:
        problem.step(None)
        return

    is_finite = xp.both(proposal.is_finite, xp.isfinite(proposal.loss))
    is_finite = xp.both(is_finite, xp.isfinite(problem.number(xp.inner(g, g))))
    g = xp.where(is_finite, g, g * math.nan)  # The chain then skips the update, and says so.
    if search and is_finite is not False:
        move = problem.preview(g, {SHARE: 1.0, PREVIEW: 1.0}) - problem.weights()
        proposal = proposal._replace(move=move)
        problem.write_counter(SHARE, search.share(problem, proposal))
    elif search:
        problem.write_counter(SHARE, 0.0)
    problem.step(g)
    if proposal.remember and is_finite:
        proposal.remember()
