"""What training fixes about the network's input, for any later data."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch

from rnnfast.forecast.data.covariates import Covariates
from rnnfast.forecast.data.panel import Panel
from rnnfast.forecast.data.spacing import YEAR
from rnnfast.forecast.errors import DataError, listing
from rnnfast.forecast.limits import check_size
from rnnfast.forecast.model.network import Seq2Seq
from rnnfast.forecast.settings import Settings


@dataclass(frozen=True)
class Layout:
    settings: Settings
    covariates: Covariates
    names: tuple[Hashable, ...]  # in the order that a joint model reads them
    context: int  # the fewest steps that a window's history has; the first is repeated to fill the rest
    marks_missing: bool  # whether the encoder is told which values were filled in
    cycles: tuple[str, ...]  # of the calendar features
    # Each series' mean and standard deviation, then the standard deviation of each of its covariates.
    moments: dict[Hashable, np.ndarray]

    @classmethod
    def of(cls, settings: Settings, training: Panel, whole: Panel) -> Self:
        moments = {}
        for name, track in training.tracks.items():
            columns = np.column_stack([track.values, track.covariates_at(track.times)])
            spreads = pd.DataFrame(columns).std(ddof=0).to_numpy()
            moments[name] = np.r_[np.nanmean(track.values), np.where(spreads > 0, spreads, 1)]
        context = int(np.clip(min(whole.lengths), 2, settings.history))
        marks_missing = any(np.isnan(track.values).any() for track in training.tracks.values())
        # A cycle counts if it spans several steps and the data has been round it twice. The year of a finer step
        # than a day would only number the windows, for the network to memorise.
        step = whole.spacing.days
        lengths = {"day": 1, "week": 7} | ({"year": YEAR} if step >= 1 else {})
        cycles = [name for name, days in lengths.items() if 2 * step < days <= step * max(training.lengths) / 2]
        names = tuple(whole.tracks)
        layout = cls(settings, whole.covariates, names, context, marks_missing, (*cycles,) * settings.calendar, moments)
        layout._check_size()
        return layout

    @property
    def widths(self) -> dict[str, int]:
        """The numbers of series and covariates in a window, as `Seq2Seq` names them."""
        series, covariates = len(self.names) if self.settings.joint else 1, self.covariates
        return {
            "series": series,
            "past": series * (covariates.width(covariates.past) + self.marks_missing),
            "future": series * covariates.width(covariates.future),
            "calendar": 2 * len(self.cycles),
        }

    def network(self, *, fused: bool = True) -> Seq2Seq:
        """A new one, on the default device."""
        settings = self.settings
        return Seq2Seq(
            hidden_size=settings.hidden_size,
            cell=settings.cell,
            dropout=settings.dropout,
            segment=settings.segment,
            fused=fused,
            **self.widths,
        ).float()

    def window_size(self, horizon: int) -> int:
        """About how many values a window's inputs and hidden states have."""
        steps = self.settings.history + self.settings.gap + horizon
        return steps * sum(self.widths.values()) + -(-steps // self.settings.segment) * self.settings.hidden_size

    def moments_of(self, name: Hashable) -> np.ndarray:
        """A series that training did not see scales its covariates as the others do on average."""
        if name in self.moments:
            return self.moments[name]
        if self.settings.scaling == "global":
            raise DataError(f"global scaling needs training data for each series, and {listing([name])} had none")
        return np.mean(list(self.moments.values()), axis=0) if self.covariates.names else np.ones(2)

    def groups(self, panel: Panel) -> list[tuple[Hashable, ...]]:
        """The series that share a window."""
        if not self.settings.joint:
            return [(name,) for name in panel.tracks]
        if set(panel.tracks) != set(self.names):
            raise DataError(f"a joint model needs the series {listing(self.names)}; got {listing(panel.tracks)}")
        return [self.names]

    def _check_size(self) -> None:
        settings = self.settings
        batch = settings.batch_size * self.window_size(settings.horizon)
        check_size("values in a training batch", batch, "lower batch_size or history, or raise segment")
        with torch.device("meta"):
            weights = sum(parameter.numel() for parameter in self.network().parameters())
        check_size("weights in the network", weights, "lower hidden_size or segment")
