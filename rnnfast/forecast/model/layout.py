"""What training fixes about the network's input, for any later data."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from rnnfast.forecast.data.covariates import Covariates
from rnnfast.forecast.data.panel import Panel
from rnnfast.forecast.data.spacing import YEAR
from rnnfast.forecast.errors import DataError, listing
from rnnfast.forecast.limits import check_size
from rnnfast.forecast.model.distribution import OUTPUTS
from rnnfast.forecast.model.network import Seq2Seq
from rnnfast.forecast.model.pretrained import summary
from rnnfast.forecast.settings import Settings


@dataclass(frozen=True)
class Layout:
    settings: Settings
    covariates: Covariates
    names: tuple[Hashable, ...]  # in the order that a joint model reads them
    context: int  # the fewest steps that a window's history has
    marks_missing: bool  # whether the encoder is told which values were filled in
    cycles: tuple[str, ...]  # of the calendar features
    # Each series' mean and standard deviation, then the standard deviation of each of its covariates.
    moments: dict[Hashable, np.ndarray]
    signed: frozenset[Hashable] = frozenset()  # the series that `fit` saw below zero
    periods: tuple[int, ...] = ()  # of the pretrained network's seasonal profiles
    # From a file of format 1: bands are normal and may go below zero, and a series' whole past bounds a window's scale.
    legacy: bool = False

    @classmethod
    def pretrained(cls, settings: Settings, whole: Panel, periods: tuple[int, ...]) -> Self:
        layout = cls(settings, whole.covariates, tuple(whole.tracks), 1, False, (), {}, _signed(whole), periods)
        layout._check_batch(min(settings.history, max(whole.lengths)))
        return layout

    @classmethod
    def new(cls, settings: Settings, training: Panel, whole: Panel) -> Self:
        moments = {}
        for name, track in training.tracks.items():
            columns = np.column_stack([track.values, track.covariates_at(track.times)])
            spreads = pd.DataFrame(columns).std(ddof=0).to_numpy()
            moments[name] = np.r_[np.nanmean(track.values), np.where(spreads > 0, spreads, 1)]
        # A series with under half a history is left to the pretrained network, unless it is part of a joint one.
        lengths = [length for length in whole.lengths if settings.joint or 2 * length >= settings.history]
        context = int(np.clip(min(lengths), 2, settings.history))
        marks_missing = any(np.isnan(track.values).any() for track in training.tracks.values())
        # A cycle counts if it spans several steps and the data has been round it twice. The year of a finer step
        # than a day would only number the windows, for the network to memorise.
        step = whole.spacing.days
        spans = {"day": 1, "week": 7} | ({"year": YEAR} if step >= 1 else {})
        found = [name for name, days in spans.items() if 2 * step < days <= step * max(training.lengths) / 2]
        cycles, names = (*found,) * settings.calendar, tuple(whole.tracks)
        layout = cls(settings, whole.covariates, names, context, marks_missing, cycles, moments, _signed(whole))
        layout._check_batch(settings.history)
        with torch.device("meta"):
            weights = sum(parameter.numel() for parameter in layout.network().parameters())
        check_size("weights in the network", weights, "lower hidden_size or segment")
        return layout

    @property
    def widths(self) -> dict[str, int]:
        """The numbers of series and covariates in a window, as `Seq2Seq` names them."""
        series, covariates = len(self.names) if self.settings.joint else 1, self.covariates
        return {
            "series": series,
            "past": series * (covariates.width(covariates.past) + self.marks_missing),
            "future": series * covariates.width(covariates.future) + bool(self.settings.holidays),
            "calendar": 2 * len(self.cycles),
        }

    def network(self, *, fused: bool = True) -> Seq2Seq:
        """With random weights, on the default device."""
        settings = self.settings
        if settings.pretrained:
            return summary.network(fused=fused)
        widths: dict[str, Any] = self.widths
        return Seq2Seq(
            hidden_size=settings.hidden_size,
            cell=settings.cell,
            dropout=settings.dropout,
            segment=settings.segment,
            outputs=2 if self.legacy or settings.scaling == "global" else OUTPUTS,
            fused=fused,
            **widths,
        ).float()

    def window_size(self, history: int, horizon: int) -> int:
        """About how many values a window's inputs, hidden states and outputs have."""
        settings, widths = self.settings, self.widths
        steps, outputs = history + settings.gap + horizon, horizon * widths["series"] * OUTPUTS
        if settings.pretrained:
            return steps * (4 + 4 * widths["future"]) + 4 * outputs + len(summary.BLOCKS) * settings.hidden_size
        return steps * sum(widths.values()) + -(-steps // settings.segment) * settings.hidden_size + outputs

    def readable(self, panel: Panel) -> Panel:
        """The series that are long enough for this network."""
        lengths = {
            group: max(panel.tracks[name].stop for name in group) - max(panel.tracks[name].start for name in group)
            for group in self.groups(panel)
        }
        long = {name for group, length in lengths.items() if length >= self.context for name in group}
        return replace(panel, tracks={name: track for name, track in panel.tracks.items() if name in long})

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

    def _check_batch(self, history: int) -> None:
        values = self.settings.batch_size * self.window_size(history, self.settings.horizon)
        check_size("values in a training batch", values, "lower batch_size or history, or raise segment")


def _signed(panel: Panel) -> frozenset[Hashable]:
    return frozenset(name for name, track in panel.tracks.items() if (track.values < 0).any())
