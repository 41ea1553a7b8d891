"""Timing and tables that all benchmarks share."""

import random
import statistics
import time
from collections.abc import Callable, Iterable, Sequence

BURST = 6
"""Calls in a row. One lookahead period, so that each burst holds exactly one sync."""
LEGEND = "Cells: the peer's time over ours (the same with `on_nonfinite: ignore`), our time."


def interleaved(
    candidates: dict[str, Callable],
    seconds: float,
    wait: Callable = lambda: None,
    burst: int = BURST,
) -> dict[str, float]:
    """Median seconds per call. The candidates take turns, so that noise hits them alike.

    `wait` returns once a device has done all that it was given.
    """
    for call in candidates.values():
        for _ in range(burst):
            call()
    samples = {name: [] for name in candidates}
    order = random.Random(0)
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or any(len(times) < 3 for times in samples.values()):
        # Whoever follows a heavy candidate finds cold caches, so the order changes each round.
        for name, call in order.sample(list(candidates.items()), len(candidates)):
            wait()
            start = time.perf_counter()
            for _ in range(burst):
                call()
            wait()
            samples[name].append((time.perf_counter() - start) / burst)
    return {name: statistics.median(times) for name, times in samples.items()}


def cell(peer: float, times: dict[str, float]) -> str:
    """The peer's time over ours, the same without the non-finite check, and our time."""
    ours = times["ours"]
    return f"{peer / ours:.2f} ({peer / times['unchecked']:.2f}), {ours * 1e6:,.0f} µs"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
