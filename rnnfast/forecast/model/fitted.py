"""All that training leaves behind, and the forecasts that it can make."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnfast.forecast.data.frames import Data, observations
from rnnfast.forecast.data.panel import Panel
from rnnfast.forecast.errors import check_count
from rnnfast.forecast.limits import MOST
from rnnfast.forecast.model import predict
from rnnfast.forecast.model.layout import Layout
from rnnfast.forecast.model.network import Seq2Seq
from rnnfast.forecast.model.predict import Forecast
from rnnfast.forecast.model.train import Check, seeded
from rnnfast.forecast.model.windows import Windows


@dataclass(frozen=True)
class Fitted:
    layout: Layout
    network: Seq2Seq
    widening: np.ndarray  # factors on the network's standard deviation, by steps ahead
    panel: Panel  # what `fit` saw, held-out stretch included; once loaded from a file, only its end
    checks: list[Check]

    def lay_out(self, data: Data | None) -> Panel:
        covariates = self.layout.covariates
        return self.panel if data is None else Panel.of(observations(data, covariates), self.panel.spacing, covariates)

    def onwards(self, panel: Panel, horizon: int | None, samples: int) -> list[Forecast]:
        """From the end of each series."""
        windows = self.windows(panel, horizon)
        places = windows.latest()
        windows.check_future()
        return self.forecast(windows, places, samples)

    def rolling(self, panel: Panel, start: Any, step: int, horizon: int | None, samples: int) -> list[Forecast]:
        """From every `step`-th origin of a backtest."""
        check_count("step", step)
        windows = self.windows(panel, horizon)
        return self.forecast(windows, windows.rolling(self.firsts(panel, start, windows.horizon), step), samples)

    def firsts(self, panel: Panel, start: Any, horizon: int) -> dict[Hashable, int]:
        """For each series, the first step that a backtest forecasts."""
        if start is not None:
            return panel.steps_at(start)
        fifths = panel.cuts(horizon)
        later = fifths | self.unseen(panel)
        return later if any(step < panel.tracks[name].stop for name, step in later.items()) else fifths

    def unseen(self, panel: Panel) -> dict[Hashable, int]:
        """For each series that `fit` saw, the first step after those that it saw."""
        ends = {name: track.times[-1] for name, track in self.panel.tracks.items() if name in panel.tracks}
        return {name: panel.step_after(name, end) for name, end in ends.items()}

    def windows(self, panel: Panel, horizon: int | None) -> Windows:
        if horizon is not None:
            check_count("horizon", horizon, most=MOST["horizon"])
        return Windows(panel, self.layout, horizon)

    def forecast(self, windows: Windows, places: list[np.ndarray], samples: int) -> list[Forecast]:
        check_count("samples", samples, most=MOST["samples"])
        with seeded(self.layout.settings):
            return predict.forecast(self.network, self.widening, windows, places, samples)
