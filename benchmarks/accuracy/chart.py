"""Accuracy against time on each competition's set: down and to the left is better."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.accuracy import classical
from benchmarks.accuracy.tasks import ALONE, COMPETITIONS, OURS

INK, MUTED, FAINT, BLUE = "#1f2933", "#616e7c", "#e4e7eb", "#1864ab"
MARKS = {OURS: ("o", BLUE, BLUE), ALONE: ("o", BLUE, "white")} | {
    name: (marker, "#d9480f", "#d9480f") for name, marker in zip(classical.MODELS, "s^", strict=True)
}


def draw(results: pd.DataFrame, path: Path) -> None:
    means = results[results["step_limit"] == 0].groupby(["task", "model"])[["seconds", "mase"]].mean()
    figure = Figure(figsize=(9, 5.4), layout="constrained", facecolor="white")
    for axes, task in zip(figure.subplots(2, 3, sharex=True).flat, COMPETITIONS, strict=True):
        for model, (marker, edge, face) in MARKS.items():
            if (task, model) in means.index:
                point = tuple(means.loc[[(task, model)]].iloc[0])
                axes.plot(*point, marker, color=edge, markerfacecolor=face, markersize=7, label=model)
        axes.set_title(task, loc="left", size=11, color=INK)
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g} s")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.margins(0.15)
        axes.tick_params(length=0, labelsize=9, labelcolor=MUTED)
        axes.spines[:].set_visible(False)
        axes.grid(color=FAINT)
    figure.supxlabel("processor time to fit and forecast the whole set", size=10, color=MUTED)
    figure.supylabel("mean MASE (lower is better)", size=10, color=MUTED)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=130, metadata={"Software": None})
