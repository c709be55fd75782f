"""Series laid out on one regular time axis, and the cut that holds their latest part out."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from rnnfast.forecast.data.covariates import Covariates
from rnnfast.forecast.data.frames import NO_COVARIATES, Data, Observed, by_time, kind, known_ahead, observations
from rnnfast.forecast.data.spacing import Spacing
from rnnfast.forecast.data.steps import Placed, holidays, place, remarks
from rnnfast.forecast.errors import DataError, listing, show
from rnnfast.forecast.limits import check_size

HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Track:
    """One series, from its first observation to its last. The arrays have an entry per step."""

    start: int  # the first value's step on the panel's axis
    values: np.ndarray  # NaN where missing
    times: pd.Index
    pace: np.ndarray  # the usual size of the series' changes up to each step
    covariates: pd.DataFrame | None

    @property
    def stop(self) -> int:
        return self.start + len(self.values)

    @property
    def filled(self) -> np.ndarray:
        return _filled(self.values)

    def covariates_at(self, times: pd.Index) -> np.ndarray:
        """(times, width). A missing value repeats the one before it, if there is one."""
        if self.covariates is None:
            return np.empty((len(times), 0))
        return self.covariates.reindex(times).ffill().to_numpy()

    def before(self, step: int) -> Self:
        """The observations before a step, which must come after the first."""
        return self._part(slice(0, self._last_seen(step - self.start) + 1))

    def recent(self, steps: int) -> Self:
        """All that a forecast from the end reads, given a history of `steps`."""
        first = self._last_seen(max(0, len(self.values) - steps) + 1)
        part = self._part(slice(first, None))
        if self.covariates is None:
            return part
        behind = pd.DataFrame(self.covariates_at(self.times)[first:], part.times)
        return replace(part, covariates=pd.concat([behind, self.covariates[self.covariates.index > self.times[-1]]]))

    def position(self, time: Any) -> int:
        """How many steps come before a time."""
        try:
            if isinstance(self.times, pd.DatetimeIndex):
                time = pd.Timestamp(str(time))
                time = time if time.tz else time.tz_localize(self.times.tz)
            return int((self.times < (time if isinstance(time, pd.Timestamp) else float(time))).sum())
        except (TypeError, ValueError) as error:
            raise DataError(f"start must be a time like {show(self.times[-1])}; got {time!r}") from error

    def _last_seen(self, count: int) -> int:
        return int(np.flatnonzero(~np.isnan(self.values[:count]))[-1])

    def _part(self, steps: slice) -> Self:
        values, times, pace = self.values[steps], self.times[steps], self.pace[steps]
        return replace(self, start=self.start + steps.start, values=values, times=times, pace=pace)


@dataclass(frozen=True)
class Panel:
    """Series that may start and end at different times, and have gaps."""

    tracks: dict[Hashable, Track]
    spacing: Spacing
    covariates: Covariates = NO_COVARIATES
    remarks: tuple[str, ...] = ()  # on values that were merged or left out, and on series with few

    @classmethod
    def of(
        cls, series: dict[Hashable, Observed], spacing: Spacing | None = None, covariates: Covariates = NO_COVARIATES
    ) -> Self:
        """Lays out observations, on the given spacing or their own."""
        times = [observed.values.index for observed in series.values()]
        if spacing is None and all(len(own) < 2 for own in times):
            raise DataError("too little data: no series has more than one value")
        spacing = Spacing.infer(times) if spacing is None else spacing.for_data(times)
        placed = place(series, spacing)
        count = sum(own.span for own in placed.values()) * (1 + covariates.width(covariates.names))
        check_size("values in the data", count, "resample it, or keep its latest part")
        skipped = holidays(placed) if spacing.skips_holidays and spacing.has_closed_slots else np.empty(0, int)
        tracks = {name: _track(own, spacing, skipped) for name, own in placed.items()}
        return cls(tracks, spacing, covariates, remarks(placed))

    @property
    def lengths(self) -> list[int]:
        return [len(track.values) for track in self.tracks.values()]

    def before(self, cuts: dict[Hashable, int]) -> Self:
        """Each series up to its step in `cuts`, if it has begun by then."""
        tracks = {name: track.before(cuts[name]) for name, track in self.tracks.items() if track.start < cuts[name]}
        return replace(self, tracks=tracks)

    def cuts(self, least: int) -> dict[Hashable, int]:
        """For each series, the step at which the last fifth begins, or the last `least` steps if they are more.

        Series that overlap in time share a cut: otherwise one would train on the period that a related one holds out.
        """
        periods: list[dict[Hashable, Track]] = []
        end = 0
        for name, track in sorted(self.tracks.items(), key=lambda item: item[1].start):
            if not periods or track.start >= end:
                periods.append({})
                end = track.stop
            periods[-1][name], end = track, max(end, track.stop)
        cuts: dict[Hashable, int] = {}
        for period in periods:
            steps = np.concatenate([np.arange(track.start, track.stop) for track in period.values()])
            cut = min(int(np.quantile(steps, 1 - HELD_OUT_SHARE, method="higher")), int(steps.max()) + 1 - least)
            cuts |= dict.fromkeys(period, cut)
        return cuts

    def steps_at(self, time: Any) -> dict[Hashable, int]:
        """For each series, its first step at or after a time."""
        return {name: track.start + track.position(time) for name, track in self.tracks.items()}

    def step_after(self, name: Hashable, time: Any) -> int:
        """A series' first step that is later than the one of a time."""
        track, times = self.tracks[name], pd.Index([time])
        if isinstance(times, pd.DatetimeIndex) and isinstance(track.times, pd.DatetimeIndex):
            both = times.tz and track.times.tz
            times = times.tz_convert(track.times.tz) if both else times.tz_localize(None).tz_localize(track.times.tz)
        return track.start + int((track.times <= self.spacing.snap(times, track.times)[0]).sum())

    def knowing(self, future: Data | None) -> Self:
        """With later values of the covariates that are known in advance."""
        if future is None:
            return self
        tracks = dict(self.tracks)
        for name, later in known_ahead(future, self.covariates, list(tracks)).items():
            if track := tracks.get(name):
                if kind(later.index) != kind(track.times):
                    raise DataError(f"the future values have {kind(later.index)}, and the data {kind(track.times)}")
                later = later.set_axis(self.spacing.snap(later.index, track.times))
                tracks[name] = replace(track, covariates=by_time(track.covariates, later))
        return replace(self, tracks=tracks)

    def __str__(self) -> str:
        tracks, longest, shortest = self.tracks.values(), max(self.lengths), min(self.lengths)
        missing = sum(np.isnan(track.values).sum() for track in tracks)
        first, last = min(track.times[0] for track in tracks), max(track.times[-1] for track in tracks)
        text = (
            f"{len(tracks):,} series ({listing(self.tracks)}) of {f'{shortest:,} to ' * (shortest < longest)}"
            f"{longest:,} steps of {self.spacing}, from {show(first)} to {show(last)}"
        )
        kinds = {"past covariates": self.covariates.past, "future covariates": self.covariates.future}
        notes = [f"{label} {listing(names)}" for label, names in kinds.items() if names]
        return "; ".join([text, *[f"{missing:,} missing values"] * bool(missing), *notes, *self.remarks])


def split(
    data: Data, validation: Data | None, least: int, covariates: Covariates = NO_COVARIATES
) -> tuple[Panel, Panel]:
    """The part to train on, and the whole. Without `validation`, at least `least` steps are held out."""
    series = observations(data, covariates)
    if validation is None:
        whole = Panel.of(series, None, covariates)
        return whole.before(whole.cuts(least)), whole

    joined = dict(series)
    for name, following in observations(validation, covariates, first_row=np.shape(data)[0]).items():
        if name not in series:
            raise DataError(f"validation has the series {listing([name])}, which data lacks")
        values, later, extra = series[name].values, following.values, following.covariates
        if kind(later.index) != kind(values.index) or later.index[0] <= values.index[-1]:
            raise DataError(
                f"validation must follow data: {listing([name])} ends at {show(values.index[-1])} in data "
                f"and starts at {show(later.index[0])} in validation"
            )
        extra = None if extra is None else by_time(series[name].covariates, extra)
        rows, repeated = series[name].rows + following.rows, series[name].repeated + following.repeated
        joined[name] = Observed(pd.concat([values, later]), extra, rows, repeated)
    whole = Panel.of(joined, None, covariates)
    return whole.before({name: whole.step_after(name, own.values.index[-1]) for name, own in series.items()}), whole


def _track(placed: Placed, spacing: Spacing, skipped: np.ndarray) -> Track:
    """With a missing value at each step that has none, other than the `skipped` ones."""
    given, first = placed.observed.values, int(placed.steps[0])
    values, times = given.to_numpy(), given.index
    if placed.span > len(values):
        absent = np.setdiff1d(first + np.arange(placed.span), np.r_[placed.steps, skipped], assume_unique=True)
        order = np.r_[placed.steps, absent].argsort()
        values = np.r_[values, np.full(len(absent), np.nan)][order]
        times = times.append(spacing.after(times[0], absent - first))[order]
    return Track(first - int(skipped.searchsorted(first)), values, times, _pace(values), placed.observed.covariates)


def _filled(values: np.ndarray) -> np.ndarray:
    """With each missing value replaced by the one before it."""
    return values[np.maximum.accumulate(np.where(np.isnan(values), 0, np.arange(len(values))))]


def _pace(values: np.ndarray) -> np.ndarray:
    """The share of steps that moved so far, times their geometric mean size, which one wild value hardly shifts."""
    sizes = np.abs(np.diff(_filled(values), prepend=values[0]))
    moves, logs = (sizes > 0).cumsum(), np.log(np.where(sizes > 0, sizes, 1)).cumsum()
    return moves / np.arange(len(values)).clip(1) * np.exp(logs / moves.clip(1))
