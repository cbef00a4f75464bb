"""Draws docs/benchmarks.svg from the page's tables against llama.cpp. Needs `pip install matplotlib`."""

from pathlib import Path

from matplotlib import pyplot

from benchmarks.alternating import VERSUS
from benchmarks.page import PAGE, read_rows

EIGHT_BITS = "#1f6f8b"
FOUR_BITS = "#e0a030"


def draw(page: Path) -> None:
    tasks, models, precisions, _, _, ratios = zip(*read_rows(page, VERSUS), strict=True)
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gorgon"})
    figure, axes = pyplot.subplots(figsize=(8, 0.28 * len(tasks) + 0.9), layout="constrained")
    labels = [", ".join(parts) for parts in zip(tasks, models, precisions, strict=True)]
    lengths = [float(ratio.removesuffix("x")) for ratio in ratios]
    bars = axes.barh(labels, lengths, color=[EIGHT_BITS if "8" in precision else FOUR_BITS for precision in precisions])
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("Gorgon's speed over llama.cpp's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(page.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
    pyplot.close(figure)


if __name__ == "__main__":
    draw(PAGE)
