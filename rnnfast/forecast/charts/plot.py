"""Charts: each series' recent history, forecast and bands, and the course of training."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from rnnfast.forecast.data.panel import Panel, Track
from rnnfast.forecast.files.output import writing
from rnnfast.forecast.model.train import Check

MOST_PANELS = 12
HISTORY_COLOUR, FORECAST_COLOUR, TRUTH_COLOUR = "#30343b", "#1565c0", "#e65100"


@contextmanager
def canvas(path: str | PathLike[str] | None) -> Iterator[Figure]:
    """A figure that is saved to `path` when drawn. Without a path it is pyplot's, for a notebook or `pyplot.show()`."""
    figure = pyplot.figure(layout="constrained") if path is None else Figure(layout="constrained")
    yield figure
    if path is not None:
        with writing(path) as file:
            figure.savefig(file, format=Path(path).suffix[1:].lower() or "png", dpi=130)


def loss_chart(figure: Figure, checks: Sequence[Check]) -> None:
    figure.set_size_inches(9, 5.5)
    loss, score = figure.subplots(2, sharex=True)
    steps, scores, losses = np.array(checks or [Check(0, np.nan)], float).T  # there are none on very short data
    loss.plot(steps, losses, ".-", color=HISTORY_COLOUR)
    score.plot(steps, scores, ".-", color=FORECAST_COLOUR)
    score.plot(
        steps[kept := scores.argmin()], scores[kept], "o", color=TRUTH_COLOUR, label=f"kept: step {steps[kept]:,.0f}"
    )
    score.set_xlabel("step")
    score.legend(frameon=False)
    _dress(loss, "Training loss")
    _dress(score, "Held-out score (CRPS)")


def fan_chart(
    figure: Figure, panel: Panel, table: pd.DataFrame, levels: Sequence[float], names: Sequence[Hashable]
) -> None:
    """Draws the named series of `table`, a result of `predict` on `panel`, and sizes the figure to hold them."""
    shown = names[:MOST_PANELS]
    columns = 1 if len(shown) <= 3 else 2
    rows = -(-len(shown) // columns)
    figure.set_size_inches(9 if columns == 1 else 13, 1.6 + 2.3 * rows)
    forecasts = table.groupby("unique_id", sort=False)
    for place, name in enumerate(shown, start=1):
        axes = figure.add_subplot(rows, columns, place)
        _draw(axes, panel.tracks[name], forecasts.get_group(name), levels)
        _dress(axes, str(name))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    if len(shown) < len(names):
        figure.suptitle(f"The first {len(shown)} of {len(names):,} series")


def _draw(axes: Axes, track: Track, forecast: pd.DataFrame, levels: Sequence[float]) -> None:
    shown = slice(-max(48, 4 * len(forecast)), None)
    values, past, future = track.values[shown], local(track.times[shown]), local(pd.Index(forecast["ds"]))
    axes.plot(
        past, values, ".-", markevery=~np.isnan(lone(values)), color=HISTORY_COLOUR, linewidth=1.2, label="history"
    )
    axes.yaxis.set_major_formatter("{x:,.12g}")

    def joined(column: str) -> np.ndarray:
        """The fan opens from the last observation, so that even one step has a width."""
        return np.r_[values[-1], forecast[column]]

    times: Any = np.r_[past[-1:], future]
    axes.plot(times, joined("forecast"), color=FORECAST_COLOUR, linewidth=1.8, label="forecast")
    axes.plot(times, joined("forecast-median"), "--", color=FORECAST_COLOUR, linewidth=1, label="median")
    for level, opacity in zip(levels, np.linspace(0.26, 0.13, len(levels)), strict=True):
        low, high = (joined(f"forecast-{side}-{level:g}") for side in ("lo", "hi"))
        axes.fill_between(times, low, high, color=FORECAST_COLOUR, alpha=opacity, linewidth=0, label=f"{level:g}% band")

    if past.dtype.kind == "M":
        axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=4, maxticks=9))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))


def _dress(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontweight="bold", parse_math=False)  # "$" in a name is not TeX
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.margins(x=0.01)


def lone(values: np.ndarray) -> np.ndarray:
    """Only the values between two missing ones, which a line would not show."""
    missing = np.pad(np.isnan(values), 1, constant_values=True)
    return np.where(missing[:-2] & missing[2:], values, np.nan)


def local(times: pd.Index) -> np.ndarray:
    """Local times, which a chart would otherwise label in UTC."""
    return (times.tz_localize(None) if isinstance(times, pd.DatetimeIndex) else times).to_numpy()
