"""One forecast from any place in a series, with the truth around it: what the explorer's page draws."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rnnfast.forecast.data.panel import Panel
from rnnfast.forecast.model.fitted import Fitted
from rnnfast.forecast.model.predict import Forecast
from rnnfast.forecast.model.windows import Windows

SHORTEST_HISTORY = 2


class View(NamedTuple):
    forecast: Forecast  # of one window
    history: slice  # the steps of the series' track that the network read
    truth: np.ndarray  # (F,); NaN where there is none


class Explorer:
    """A position is the place in a series' track of the last step that the network reads."""

    def __init__(self, fitted: Fitted, panel: Panel, start: Any, horizon: int | None = None) -> None:
        self.fitted, self.panel = fitted, panel
        self.horizon = horizon or fitted.layout.settings.horizon
        self.firsts = fitted.firsts(panel, start, self.horizon)
        self.groups = {name: group for group in fitted.layout.groups(panel) for name in group}

    def positions(self, name: Hashable, test: bool) -> range:
        """Where a forecast of the test part, or of the training part, can begin. It may be empty."""
        track = self.panel.tracks[name]
        first = max(self.panel.tracks[other].start for other in self.groups[name]) - track.start + SHORTEST_HISTORY - 1
        cut = int(np.clip(self.firsts[name] - track.start - 1, first, len(track.values) - 1))
        return range(cut, len(track.values)) if test else range(first, cut)

    def view(self, name: Hashable, position: int, history: int, horizon: int, samples: int) -> View:
        layout, track = self.fitted.layout, self.panel.tracks[name]
        layout = replace(layout, settings=replace(layout.settings, history=history), context=SHORTEST_HISTORY)
        group = replace(self.panel, tracks={other: self.panel.tracks[other] for other in self.groups[name]})
        windows = Windows(group, layout, horizon)
        place = position + track.start - windows.spans[0].start
        forecast = next(one for one in self.fitted.forecast(windows, [np.array([place])], samples) if one.name == name)
        return View(forecast, slice(max(0, position + 1 - history), position + 1), forecast.truth(track.values)[0])
