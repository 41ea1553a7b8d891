"""How much of the gap between two specs each of their differences makes."""

import functools
import itertools
import math
import random
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from optiframe.compare.bench import Bench
from optiframe.compare.settings import Settings, changed, differing
from optiframe.errors import SpecError

_ORDERS = 24
_SECONDS = 15
"""After so much processor time, no further order is tried."""


class Shares(NamedTuple):
    of_gap: dict[str, float]
    """By key, largest first. They add up to 1; one that narrows the gap is negative."""
    idle: list[str]
    """The keys that differ without any effect in this trial."""


def measure(bench: Bench, a: Settings, b: Settings) -> Shares:
    """A key's share is the part of the gap that closes when `a` takes over its value from `b`.

    That depends on the keys taken over before it, so it is averaged over the orders (Shapley 1953,
    "A Value for n-Person Games").
    """
    edits = differing(a, b)

    @functools.lru_cache(maxsize=64)
    def path(taken: frozenset[str]) -> np.ndarray | None:
        try:
            return bench.path(changed(a, {k: x for key in taken for k, x in edits[key].items()}))
        except SpecError:
            return None

    every = frozenset(edits)
    first, last = path(frozenset()), path(every)
    if first is None or last is None:
        return Shares({}, [])

    def is_idle(key: str) -> bool:
        ends = ((first, path(frozenset([key]))), (last, path(every - {key})))
        return all(bench.agree(*pair) for pair in ends)

    idle = [key for key in edits if is_idle(key)]
    if bench.agree(first, last):
        return Shares({}, idle)
    keys = [key for key in edits if key not in idle] or list(edits)

    @functools.cache
    def left(taken: frozenset[str]) -> float | None:
        found = path(every if taken.issuperset(keys) else taken)
        return None if found is None else float(np.linalg.norm(found - last))

    totals, orders, timer = dict.fromkeys(keys, 0.0), 0, bench.limited(_SECONDS)
    whole = float(np.linalg.norm(first - last))
    for order in _orders(keys):
        if orders and timer.is_out_of_time:
            break
        before, done, orders = whole, 0, orders + 1
        for count in range(1, len(order) + 1):
            if (now := left(frozenset(order[:count]))) is not None:
                for key in order[done:count]:  # Several, if they are no spec without each other.
                    totals[key] += (before - now) / (count - done) / whole
                before, done = now, count
    ranked = {key: totals[key] / orders for key in sorted(keys, key=lambda x: -abs(totals[x]))}
    return Shares(ranked, [key for key in idle if key not in ranked])


def _orders(keys: Iterable[str]) -> Iterator[tuple[str, ...]]:
    keys, draw = tuple(keys), random.Random(0)
    if math.factorial(len(keys)) <= 5 * _ORDERS:
        yield from itertools.permutations(keys)
        return
    for _ in range(_ORDERS // 2):
        order = tuple(draw.sample(keys, len(keys)))
        yield from (order, order[::-1])
