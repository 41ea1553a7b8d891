"""Draws docs/images/performance.png from the torch table in docs/performance.md."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from workloads import MODELS

DOCS = Path(__file__).parents[1] / "docs"


def main():
    table = (DOCS / "performance.md").read_text().partition("| Spec | torch's own optimizer |")[2]
    lines = [
        line for line in table.partition("\n\n")[0].splitlines()[2:] if "unchecked" not in line
    ]
    rows = [line.strip("| ").split(" | ") for line in lines]
    labels = [f"{name}\n({peer.lower()})" for name, peer, *_ in rows]
    ratios = np.array([row[2:] for row in rows], float)
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    axes = figure.subplots()
    for column, size in enumerate(MODELS):
        axes.bar(np.arange(len(rows)) + 0.27 * (column - 1), ratios[:, column], 0.27, label=size)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(rows)), labels, fontsize=8)
    axes.set(
        ylabel="times as fast as torch.optim", title="One step on the CPU, with default settings"
    )
    axes.legend(title="model", loc="upper left")
    figure.savefig(DOCS / "images/performance.png", dpi=90)


if __name__ == "__main__":
    main()
