"""Draws docs/benchmarks.svg from the first table of docs/benchmarks.md. Needs `pip install matplotlib`."""

import re
from pathlib import Path

from matplotlib import pyplot

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
COLOURS = {"q8": "#1f6f8b", "q4": "#e0a030"}


def read_ratios() -> list[tuple[str, str, float]]:
    """Each row's task, precision and ratio."""
    table = next(block for block in PAGE.read_text(encoding="utf-8").split("\n\n") if block.startswith("|"))
    rows = re.findall(r"^\| ([^|]+) \| (q\d) \|.*\| ([\d.]+)x \|$", table, re.MULTILINE)
    return [(task, precision, float(ratio)) for task, precision, ratio in rows]


def main() -> None:
    tasks, precisions, ratios = zip(*read_ratios(), strict=True)
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gorgon"})
    figure, axes = pyplot.subplots(figsize=(8, 0.32 * len(tasks) + 0.9), layout="constrained")
    labels = [f"{task}, {precision}" for task, precision in zip(tasks, precisions, strict=True)]
    bars = axes.barh(labels, ratios, color=[COLOURS[precision] for precision in precisions])
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("Gorgon's speed over llama.cpp's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
