"""All that training leaves behind, and the forecasts that it can make."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from rnnfast.forecast.data.frames import Data, observations
from rnnfast.forecast.data.panel import Panel
from rnnfast.forecast.data.seasons import find_periods
from rnnfast.forecast.errors import check_count, show
from rnnfast.forecast.limits import MOST
from rnnfast.forecast.model import predict, pretrained
from rnnfast.forecast.model.calibration import Calibration
from rnnfast.forecast.model.layout import Layout
from rnnfast.forecast.model.network import Seq2Seq
from rnnfast.forecast.model.predict import Forecast
from rnnfast.forecast.model.train import Check, seeded
from rnnfast.forecast.model.windows import Places, Windows
from rnnfast.forecast.settings import for_pretrained


@dataclass(frozen=True)
class Fitted:
    layout: Layout
    network: Seq2Seq
    calibration: Calibration
    panel: Panel  # what `fit` saw, held-out stretch included; once loaded from a file, only its end
    checks: list[Check]
    method: str  # what `fit` did, in words

    def lay_out(self, data: Data | None) -> Panel:
        covariates = self.layout.covariates
        return self.panel if data is None else Panel.of(observations(data, covariates), self.panel.spacing, covariates)

    def onwards(self, panel: Panel, horizon: int | None, samples: int) -> list[Forecast]:
        """From the end of each series. The pretrained network takes those that are too short for a new one."""
        long, found = self.layout.readable(panel), []
        short = replace(panel, tracks={name: track for name, track in panel.tracks.items() if name not in long.tracks})
        if long.tracks:
            windows = self.windows(long, horizon)
            places = windows.latest()
            windows.check_future()
            found = self.forecast(windows, places, samples)
        if not short.tracks:
            return found
        by_name = {one.name: one for one in found + self._pretrained(short).onwards(short, horizon, samples)}
        return [by_name[name] for name in panel.tracks]

    def _pretrained(self, panel: Panel) -> "Fitted":
        settings, periods = self.layout.settings, find_periods(panel)
        shared = {name: getattr(settings, name) for name in ("horizon", "gap", "holidays", "device", "seed")}
        layout = Layout.pretrained(for_pretrained(shared | {"batch_size": 1}, periods), panel, periods)
        layout = replace(layout, signed=layout.signed | self.layout.signed)
        return Fitted(layout, pretrained.load(settings.device), Calibration(), panel, [], self.method)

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

    def flattery(self, panel: Panel, start: Any, horizon: int | None) -> str | None:
        """What to say of a backtest that scores rows which `fit` saw; None if it scores none."""
        firsts, unseen = self.firsts(panel, start, horizon or self.layout.settings.horizon), self.unseen(panel)
        if not (seen := [name for name, step in unseen.items() if firsts[name] < step]):
            return None
        end = max(self.panel.tracks[name].times[-1] for name in seen)
        return f"the model has seen the data up to {show(end)}, so these scores flatter it"

    def windows(self, panel: Panel, horizon: int | None) -> Windows:
        if horizon is not None:
            check_count("horizon", horizon, most=MOST["horizon"])
        return Windows(panel, self.layout, horizon)

    def forecast(self, windows: Windows, places: Places, samples: int) -> list[Forecast]:
        check_count("samples", samples, most=MOST["samples"])
        with seeded(self.layout.settings):
            return predict.forecast(self.network, self.calibration, windows, places, samples)
