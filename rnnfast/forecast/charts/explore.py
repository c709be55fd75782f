"""One forecast from any place in a series, with the truth around it: what the explorer's page draws."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rnnfast.forecast.data.panel import Panel
from rnnfast.forecast.errors import amount, show
from rnnfast.forecast.model import predict
from rnnfast.forecast.model.fitted import Fitted
from rnnfast.forecast.model.windows import Windows

SHORTEST_HISTORY = 2
SHOWN_HORIZONS, SHOWN_STEPS = 6, 72  # of history, whichever is more. Beside more, the forecast would be a sliver


class View(NamedTuple):
    """Over time. Every value is the file's own, and NaN where it has none."""

    history: pd.Series  # the end of what the network read
    truth: pd.Series  # from the last step of the history, through any gap, to the end of the forecast
    forecast: pd.DataFrame  # "forecast", "median", "low" and "high", as `predict` gives them
    caption: str


class Explorer:
    """A position is the last step that the network reads, on the panel's axis: one time, whatever the series."""

    def __init__(self, fitted: Fitted, panel: Panel, start: Any, horizon: int | None = None) -> None:
        self.fitted, self.panel = fitted, panel
        self.horizon = horizon or fitted.layout.settings.horizon
        self.unseen = fitted.unseen(panel)
        self.firsts = fitted.firsts(panel, start, self.horizon) | (self.unseen if start is None else {})
        self.groups = {name: group for group in fitted.layout.groups(panel) for name in group}

    def positions(self, name: Hashable, test: bool) -> range:
        """Where a forecast of the test part, or of the training part, can begin. It may be empty."""
        first = max(self.panel.tracks[other].start for other in self.groups[name]) + SHORTEST_HISTORY - 1
        stop = self.panel.tracks[name].stop
        cut = max(first, min(self.firsts[name], stop) - 1)
        return range(cut, stop) if test else range(first, cut)

    def view(self, name: Hashable, position: int, history: int, horizon: int, samples: int, level: float) -> View:
        layout, track = self.fitted.layout, self.panel.tracks[name]
        layout = replace(layout, settings=replace(layout.settings, history=history), context=SHORTEST_HISTORY)
        group = replace(self.panel, tracks={other: self.panel.tracks[other] for other in self.groups[name]})
        windows = Windows(group, layout, horizon)
        span = windows.spans[0]
        if (beyond := position + horizon + 1 - span.stop) > 0 and layout.covariates.future:
            Windows(group, layout, beyond).check_future()
        places = [np.array([position - span.start])]
        one = next(one for one in self.fitted.forecast(windows, places, samples) if one.name == name)

        names = {"forecast": "forecast", "forecast-median": "median"}
        names |= {f"forecast-lo-{level:g}": "low", f"forecast-hi-{level:g}": "high"}
        forecast = predict.table([one], [level]).set_index("ds")[list(names)].rename(columns=names)
        values, origin = pd.Series(track.values, track.times), position - track.start
        times = one.times[one.origins[0] : one.targets[0, -1] + 1]
        truth = pd.Series(np.r_[track.values[origin : origin + len(times)], np.full(len(times), np.nan)][: len(times)])
        caption = f"{name}: {horizon} step{'s' * (horizon > 1)} after {show(times[0])}. "
        caption += self._verdict(name, position, truth.to_numpy()[-horizon:], forecast)
        read, shown = values.iloc[max(0, origin + 1 - history) : origin + 1], max(SHOWN_STEPS, SHOWN_HORIZONS * horizon)
        caption += f" The chart shows the last {shown:,} of the {len(read):,} steps read." * (shown < len(read))
        return View(read.iloc[-shown:], truth.set_axis(times), forecast, caption)

    def _verdict(self, name: Hashable, position: int, truth: np.ndarray, forecast: pd.DataFrame) -> str:
        track, unseen = self.panel.tracks[name], self.unseen.get(name)
        if not (known := ~np.isnan(truth)).any():
            if unseen == track.stop == position + 1:
                return "It has no test data: the model has seen all of it. This is the forecast from its end."
            return "The file has no values there to compare with."
        truth, forecast = truth[known], forecast[known]
        inside = (forecast["low"] <= truth) & (truth <= forecast["high"])
        error = np.abs(truth - forecast["forecast"]).mean()
        text = f"Mean absolute error {amount(error)}; the band holds {inside.sum()} of {len(truth)} values."
        seen = unseen is not None and position + 1 + self.fitted.layout.settings.gap < unseen
        return text + " The model has seen some or all of them, so this flatters it." * seen
