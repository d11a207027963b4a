"""Draws docs/calibration.svg from the output of `minicpm-runtime calibrate --json`. Needs matplotlib.

python benchmarks/routing_curve.py REPORT.json
"""

import itertools
import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PUBLIC = ("xquad", "gsm8k")
MAX_LOSS_SHOWN = 20


def draw(axes, title, tasks):
    """Plots the local share against the loss as the threshold falls, and marks the stored threshold."""
    points = 100 / len(tasks)
    ranked = sorted((task for task in tasks if task["confidence"] is not None), key=lambda task: -task["confidence"])
    losses = list(itertools.accumulate((points * (not task["correct"]) for task in ranked), initial=0))
    right, kept = points * sum(task["correct"] for task in tasks), sum(task["kept"] for task in tasks)
    axes.plot([0, 100 - right], [right, 100], color="gray", linestyle=":", label="oracle")
    axes.plot(losses, [points * count for count in range(len(losses))], color="#2a7f62", label="calibrated rule")
    axes.plot(losses[kept], points * kept, "o", color="#2a7f62", label="its stored threshold")
    axes.plot([0, 100 - right], [0, 100], color="#b5482a", linestyle="--", label="chance")
    axes.set(title=f"{title} ({len(tasks)})", xlabel="Points of loss", xlim=(0, MAX_LOSS_SHOWN), ylim=(0, 100))
    axes.set_xticks(range(0, MAX_LOSS_SHOWN + 1, 5))
    axes.spines[["top", "right"]].set_visible(False)


def main():
    report = json.loads(Path(sys.argv[1]).read_text())
    tasks = report["held_out"]
    panels = {
        "All held-out tasks": tasks,
        "Shipped": [task for task in tasks if task["category"] not in PUBLIC],
        "XQuAD and GSM8K": [task for task in tasks if task["category"] in PUBLIC],
    }
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "plot", "font.size": 9}
    figure, row = plt.subplots(1, len(panels), figsize=(9, 3.2), sharey=True, layout="constrained")
    for axes, (title, some) in zip(row, panels.items(), strict=True):
        if some:
            draw(axes, title, some)
    row[0].set_ylabel(f"Local share, %; {report['model']}")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    path = Path(__file__).parents[1] / "docs" / "calibration.svg"
    figure.savefig(path, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


if __name__ == "__main__":
    main()
