"""Draw the benchmark page's table of models as its chart: python -m benchmarks.chart"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
SIZES = (1, 100, 10_000, 1_000_000)

if __name__ == "__main__":
    rows = re.findall(
        r"^\| (.*points\)) \|(.*)", (DOCS / "benchmarks.md").read_text(), re.MULTILINE
    )
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    ax = figure.subplots()
    for column, size in enumerate(SIZES):
        ratios = [re.findall(r"([\d.,]+)x", cells)[column : column + 1] for _, cells in rows]
        points = [(float(r[0].replace(",", "")), i) for i, r in enumerate(ratios) if r]
        ax.scatter(*zip(*points, strict=True), label=f"{size:,}", zorder=3)
    ax.axvline(1, color="0.3")
    ax.set(xscale="log", xlabel="speed relative to a scipy curve_fit loop, warm")
    ax.set_yticks(range(len(rows)), [name for name, _ in rows])
    ax.invert_yaxis()
    ax.grid(color="0.9")
    figure.legend(title="fits in the call", loc="outside upper right", ncols=4, frameon=False)
    figure.savefig(DOCS / "images/speed.png", dpi=100)
