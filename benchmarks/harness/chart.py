"""The README's chart: each row of the layers suite as a dot, with the geometric mean and the worst row named."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from benchmarks.harness import tables
from benchmarks.harness.results import OURS, Results, Row
from benchmarks.harness.tables import Score

INK, MUTED, FAINT, WORST = "#1f2933", "#616e7c", "#e4e7eb", "#d9480f"
COLOURS = {"training": "#1864ab", "inference": "#0c8599"}
PEERS = {"cpu": "torch.nn", "cuda": "torch.nn on cuDNN"}
WIDTH, PANEL, HEAD, FOOT = 9.0, 3.55, 0.6, 0.45  # inches


def draw(runs: Sequence[Results], path: Path) -> None:
    """One panel for each run and dtype, on one logarithmic scale."""
    panels = [(run, rows) for run in runs for rows in tables.group(run.rows, lambda row: row.label.dtype).values()]
    speedups = [row.speedup("torch") for run in runs for row in run.rows if "torch" in row.entries]
    low, high = min(0.8, min(speedups, default=1) / 1.15), max(4, max(speedups, default=1) * 1.15)

    height = HEAD + PANEL * len(panels) + FOOT
    figure = Figure(figsize=(WIDTH, height), facecolor="white")
    figure.text(0.03, 1 - 0.42 / height, "How many times faster than torch.nn", size=16, weight="bold", color=INK)
    for index, (run, rows) in enumerate(panels):
        bottom = FOOT + PANEL * (len(panels) - 1 - index) + 0.35
        axes = figure.add_axes((0.185, bottom / height, 0.475, (PANEL - 1.1) / height))
        axes.set_xscale("log")
        axes.set_xlim(low, high)
        _panel(axes, rows)
        _conditions(axes, run, rows)

    marks = [
        Line2D([], [], color=COLOURS["training"], alpha=0.25, linewidth=9, label="geometric mean"),
        Line2D([], [], color=COLOURS["training"], marker="o", markersize=5, linestyle="", label="one shape"),
        Line2D([], [], color=WORST, marker="o", markersize=5, linestyle="", label="worst shape"),
    ]
    if any(row.entries[OURS].handed_over for run in runs for row in run.rows if row.entries):
        label = f"{tables.HANDED_OVER} handed to torch"
        marks.append(Line2D([], [], color=MUTED, marker="o", markerfacecolor="white", linestyle="", label=label))
    figure.legend(handles=marks, loc="lower center", ncols=4, frameon=False, fontsize=9, labelcolor=MUTED)
    figure.savefig(path, dpi=160, metadata={"Software": None})


def _panel(axes: Axes, rows: Sequence[Row]) -> None:
    low, high = axes.get_xlim()
    ticks = [tick for tick in (2.0**power for power in range(-6, 10)) if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.tick_params(length=0, labelsize=9, labelcolor=MUTED)
    axes.set_yticks([])
    axes.spines[:].set_visible(False)
    axes.grid(axis="x", color=FAINT)
    axes.set_axisbelow(True)
    axes.axvline(1, color=MUTED, linewidth=1)

    def write(x: float, y: float, text: str, colour: str, size: float = 10, weight: str = "normal") -> None:
        axes.text(x, y, text, color=colour, size=size, weight=weight, va="center", transform=axes.get_yaxis_transform())

    write(1.03, -0.75, "mean", MUTED, 9)
    write(1.2, -0.75, "worst, at (T, B, I, H)", MUTED, 9)
    y = 0.0
    for cell, of_cell in tables.group(rows, lambda row: row.label.cell).items():
        write(-0.326, y, cell, INK, 11, "bold")
        for mode, some in tables.group(of_cell, lambda row: row.label.mode).items():
            colour, score = COLOURS[mode], Score.of(some, "torch")
            write(-0.18, y, mode, colour)
            if score is not None:
                axes.barh(y, score.mean - 1, left=1, height=0.66, color=colour, alpha=0.25, linewidth=0)
                for row in sorted((row for row in some if "torch" in row.entries), key=lambda row: row is score.worst):
                    edge = WORST if row is score.worst else colour
                    face = "white" if row.entries[OURS].handed_over else edge
                    axes.plot(row.speedup("torch"), y, "o", markersize=5, color=edge, markerfacecolor=face)
                write(1.03, y, tables.times(score.mean), colour, 12, "bold")
                write(1.2, y, tables.times(min(score.speedups)), WORST)
                write(1.33, y, textwrap.fill(tables.case(score.worst), 24), MUTED, 8.5)
            y += 1
        y += 0.4
    axes.set_ylim(y - 0.8, -0.6)


def _conditions(axes: Axes, run: Results, rows: Sequence[Row]) -> None:
    environment, failed = run.environment, sum("torch" not in row.entries for row in rows)
    shapes = len({row.label.case for row in rows})
    title = f"{environment.machine}, {rows[0].label.dtype}"
    notes = f"{shapes} shapes against {PEERS[environment.device]}; {environment.software}"
    if failed:
        title += f" ({failed} of {len(rows)} rows have no ratio and are not shown)"
    axes.text(-0.326, 1.21, title, size=10.5, color=INK, transform=axes.transAxes)
    axes.text(-0.326, 1.13, notes, size=8, color=MUTED, transform=axes.transAxes)
