"""Draws docs/performance.svg from the first table of docs/performance.md. Needs matplotlib."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"


def ratios():
    lines = itertools.dropwhile(
        lambda line: not line.startswith("|---"), (DOCS / "performance.md").read_text().splitlines()
    )
    model = ""
    for line in itertools.takewhile(bool, itertools.islice(lines, 1, None)):
        named, work, *_, ratio = (cell.strip(" *") for cell in line.split("|")[1:-1])
        model = named or model
        yield f"{model}: {work[0].lower()}{work[1:]}", float(ratio)


def main():
    labels, values = zip(*ratios(), strict=True)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "plot", "font.size": 9}
    figure, axes = plt.subplots(figsize=(8, 0.3 * len(labels) + 1), layout="constrained")
    axes.bar_label(
        axes.barh(labels, values, color=["#2a7f62" if value >= 1 else "#b5482a" for value in values]), padding=3
    )
    axes.axvline(1, color="silver", linewidth=1, zorder=0)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Times llama-server's speed; H200, separate runs, stand-in weights")
    figure.savefig(DOCS / "performance.svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


if __name__ == "__main__":
    main()
