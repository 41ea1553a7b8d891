"""The Newton-Schulz iteration behind `xp.orthogonalize`.

Where one side is over 1.5 times the other, up to three steps run on the small Gram matrix alone, so
five steps multiply by the whole matrix 4 times and not 10. Products that may be rounded take the
plain iteration, since the Gram form would amplify that: in bfloat16, below torch's `highest` matmul
precision, and under autocast. On a CPU without bfloat16 instructions, torch multiplies in float32
and rounds each result.
"""

from collections.abc import Sequence
from typing import Any

Triples = Sequence[Sequence[Any]]
"""The coefficients (a, b, c) of each step."""
MUON = ((3.4445, -4.775, 2.0315),) * 5
"""The coefficients of Jordan et al. 2024."""

_GRAM_STEPS = 3
"""After this many steps the Gram matrix is computed from X again, before rounding errors grow."""


def iterate(xp: Any, x: Any, triples: Triples, scale: Any, in_bfloat16: bool) -> Any:
    """For each triple: A = X X', X = a X + (b A + c A^2) X. Returns `scale` times the last X."""
    if not in_bfloat16 and xp.has_exact_products(x):
        return _by_factors(xp, x, triples, scale)
    return scale * xp.cast(_step_by_step(xp, xp.to_bfloat16(x) if in_bfloat16 else x, triples), x)


def _step_by_step(xp: Any, x: Any, triples: Triples) -> Any:
    """The plain iteration, which tolerates coarse rounding best."""
    tall = x.shape[0] > x.shape[1]  # Multiply on the side where the Gram matrix is smaller.
    for triple in triples:
        a, b, c = (xp.cast(each, x) for each in triple)
        gram = xp.gram(xp.transpose(x) if tall else x)
        factor = xp.add_product(b, gram, c, gram, gram)
        x = xp.add_product(a, x, 1.0, *((x, factor) if tall else (factor, x)))
    return x


def _by_factors(xp: Any, x: Any, triples: Triples, scale: Any) -> Any:
    """`scale` times the result of `_step_by_step`, with fewer products that involve X.

    A step multiplies X by Z = a + b A + c A^2, and so takes its Gram matrix A to Z A Z. That needs
    no X, the larger matrix (Zhang, Amsel, Chen and Dao 2026, "Gram Newton-Schulz").
    """
    tall = x.shape[0] >= x.shape[1]  # For a square, X'X is the quicker product on a CPU.
    every = [*triples[:-1], [scale * each for each in triples[-1]]]
    # A step on A alone trades two products with X for three square ones.
    run = _GRAM_STEPS if 2 * max(x.shape) > 3 * min(x.shape) else 1
    for done in range(0, len(every), run):
        gram = xp.gram(xp.transpose(x) if tall else x)
        factor = z = xp.quadratic(gram, *every[done])
        for later in every[done + 1 : done + run]:
            gram = z @ gram @ z
            z = xp.quadratic(gram, *later)
            factor = z @ factor
        x = x @ factor if tall else factor @ x
    return x
