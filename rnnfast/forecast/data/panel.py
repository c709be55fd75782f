"""Series laid out on one regular time axis, and the cut that holds their latest part out."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from rnnfast.forecast.data.covariates import Covariates
from rnnfast.forecast.data.frames import NO_COVARIATES, Data, Observed, by_time, kind, known_ahead, observations
from rnnfast.forecast.data.spacing import Spacing
from rnnfast.forecast.errors import DataError, listing, show
from rnnfast.forecast.limits import check_size

HELD_OUT_SHARE = 0.2
LONGEST_HOLIDAY = 6  # open weekdays; a longer stretch that no series has counts as missing values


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

    @classmethod
    def of(
        cls, series: dict[Hashable, Observed], spacing: Spacing | None = None, covariates: Covariates = NO_COVARIATES
    ) -> Self:
        """Lays out observations, on the given spacing or their own."""
        times = {name: observed.values.index for name, observed in series.items()}
        if all(len(own) < 2 for own in times.values()):
            raise DataError("too little data: no series has more than one value")
        found = Spacing.infer(list(times.values()))
        # Months are equally far apart whether they are dated by their first day or their last.
        if spacing is None or (found.unit == spacing.unit == "month" and found.size == spacing.size):
            spacing = found
        steps = {name: _steps(name, own, spacing) for name, own in times.items()}
        if spacing.has_closed_days:  # a holiday is no more a step than a weekend is
            days = np.unique(np.concatenate(list(steps.values())))
            gaps = np.diff(days, prepend=days[0])
            axis = np.where(gaps <= LONGEST_HOLIDAY + 1, 1, gaps).cumsum()
            steps = {name: axis[days.searchsorted(own)] for name, own in steps.items()}
        count = sum(int(own[-1] - own[0]) + 1 for own in steps.values()) * (1 + covariates.width(covariates.names))
        check_size("values in the data", count, "resample it, or keep its latest part")

        tracks = {}
        for name, own in steps.items():
            values, every = np.full(own[-1] - own[0] + 1, np.nan), times[name]
            values[own - own[0]] = series[name].values.to_numpy()
            if len(absent := own[0] + np.flatnonzero(np.isnan(values))):
                ticks = np.r_[own[0], absent]
                ticks = np.interp(ticks, axis, days).round().astype(int) if spacing.has_closed_days else ticks
                every = every.append(spacing.after(every[0], ticks[1:] - ticks[0]))[np.r_[own, absent].argsort()]
            tracks[name] = Track(int(own[0]), values, every, _pace(values), series[name].covariates)
        return cls(tracks, spacing, covariates)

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

    def knowing(self, future: Data | None) -> Self:
        """With later values of the covariates that are known in advance."""
        if future is None:
            return self
        tracks = dict(self.tracks)
        for name, later in known_ahead(future, self.covariates, list(tracks)).items():
            if track := tracks.get(name):
                if kind(later.index) != kind(track.times):
                    raise DataError(f"the future values have {kind(later.index)}, and the data {kind(track.times)}")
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
        return "; ".join([text, *[f"{missing:,} missing values"] * bool(missing), *notes])


def split(
    data: Data, validation: Data | None, least: int, covariates: Covariates = NO_COVARIATES
) -> tuple[Panel, Panel]:
    """The part to train on, and the whole. Without `validation`, at least `least` steps are held out."""
    series = observations(data, covariates)
    if validation is None:
        whole = Panel.of(series, None, covariates)
        return whole.before(whole.cuts(least)), whole

    joined = dict(series)
    for name, (later, extra) in observations(validation, covariates, first_row=np.shape(data)[0]).items():
        if name not in series:
            raise DataError(f"validation has the series {listing([name])}, which data lacks")
        values, earlier = series[name]
        if kind(later.index) != kind(values.index) or later.index[0] <= values.index[-1]:
            raise DataError(
                f"validation must follow data: {listing([name])} ends at {show(values.index[-1])} in data "
                f"and starts at {show(later.index[0])} in validation"
            )
        joined[name] = Observed(pd.concat([values, later]), None if extra is None else by_time(earlier, extra))
    whole = Panel.of(joined, None, covariates)
    ends = {name: track.position(series[name].values.index[-1]) + 1 for name, track in whole.tracks.items()}
    return whole.before({name: whole.tracks[name].start + end for name, end in ends.items()}), whole


def _filled(values: np.ndarray) -> np.ndarray:
    """With each missing value replaced by the one before it."""
    return values[np.maximum.accumulate(np.where(np.isnan(values), 0, np.arange(len(values))))]


def _pace(values: np.ndarray) -> np.ndarray:
    """The share of steps that moved so far, times their geometric mean size, which one wild value hardly shifts."""
    sizes = np.abs(np.diff(_filled(values), prepend=values[0]))
    moves, logs = (sizes > 0).cumsum(), np.log(np.where(sizes > 0, sizes, 1)).cumsum()
    return moves / np.arange(len(values)).clip(1) * np.exp(logs / moves.clip(1))


def _steps(name: Hashable, times: pd.Index, spacing: Spacing) -> np.ndarray:
    """Each time's step, checked to be on the spacing before anything as long as their range is allocated."""
    if isinstance(times, pd.DatetimeIndex) == (spacing.unit == "number"):
        raise DataError(f"{listing([name])} has {kind(times)}, unlike the data that the model was fitted on")
    ticks = spacing.ticks(times)
    gaps = np.diff(ticks)
    if (uneven := (gaps == 0) | (gaps % spacing.size != 0)).any():
        at = int(uneven.argmax())
        raise DataError(
            f"{listing([name])} goes from {show(times[at])} to {show(times[at + 1])}, but the step is {spacing}; "
            "resample it to evenly spaced times"
        )
    steps = ticks // spacing.size
    if (span := int(steps[-1] - steps[0]) + 1) > 2 * len(steps):
        raise DataError(
            f"{listing([name])} has values at only {len(steps):,} of its {span:,} steps of {spacing}; "
            "fill the gaps, or resample it to a longer step"
        )
    return steps
