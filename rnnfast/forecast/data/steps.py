"""Each observation's step on a calendar, and what to say when the times do not fit one."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd

from rnnfast.forecast.data.frames import Observed, by_time, kind
from rnnfast.forecast.data.opening import MOST_STRAYS
from rnnfast.forecast.data.spacing import DAY, HOUR, MINUTE, SECOND, Spacing
from rnnfast.forecast.errors import DataError, listing, show

LONGEST_HOLIDAY = 6  # open weekdays
RESAMPLED = {"1s": SECOND, "1min": MINUTE, "15min": 15 * MINUTE, "1h": HOUR, "1d": DAY, "1w": 7 * DAY}


class Placed(NamedTuple):
    observed: Observed  # without jitter, and without the values in closed slots
    steps: np.ndarray  # of each value
    strays: list[pd.Timestamp]  # the times that were left out

    @property
    def span(self) -> int:
        return int(self.steps[-1] - self.steps[0]) + 1


def place(series: dict[Hashable, Observed], spacing: Spacing) -> dict[Hashable, Placed]:
    """Checks the times against the spacing, before anything as long as their range is allocated."""
    placed = {name: _place(name, observed, spacing) for name, observed in series.items()}
    strays = {time: name for name, own in placed.items() for time in own.strays}
    if len(strays) > 1 and len(strays) > MOST_STRAYS * _distinct([own.values.index for own in series.values()]):
        time, name = strays.popitem()
        raise DataError(
            f"{listing([name])} has values at times such as {show(time)}, a {time.day_name()}, which were closed in "
            f"the data that the model was fitted on; leave them out, or fit again"
        )

    # Where one series shows the step, a sparse one beside it has gaps. Where none does, the step is in doubt.
    name, fullest = max(placed.items(), key=lambda item: len(item[1].steps))
    telling = (own for own in placed.values() if len(own.steps) >= min(3, len(fullest.steps)))
    if all(own.span > 2 * max(len(own.steps), own.observed.rows) for own in telling):
        raise DataError(
            f"{listing([name])} has values at only {len(fullest.steps):,} of its {fullest.span:,} steps of {spacing}; "
            f"say what the others are with --absent zero or --absent missing, or {_resampling(fullest.observed)}"
        )
    return placed


def remarks(placed: dict[Hashable, Placed]) -> tuple[str, ...]:
    """What a user should know of how the series were laid out."""
    notes = []
    if repeated := [time for own in placed.values() for time in own.observed.repeated]:
        notes.append(f"the hour from {show(min(repeated))} is repeated as the clock goes back, so it has the mean")
    if strays := [time for own in placed.values() for time in own.strays]:
        notes.append(
            f"values left out at times that are usually closed: {len(strays):,}, the last at {show(max(strays))}"
        )
    if sparse := [name for name, own in placed.items() if own.span > 2 * len(own.steps)]:
        notes.append(f"most steps of {listing(sparse)} count as missing (if they mean 0, pass --absent zero)")
    longest = max(own.span for own in placed.values())
    if new := [name for name, own in placed.items() if len(own.steps) < min(8, longest / 4)]:
        notes.append(f"few values to go on for {listing(new)}")
    return tuple(notes)


def holidays(placed: dict[Hashable, Placed]) -> np.ndarray:
    """The steps in short runs that no series has."""
    seen = np.unique(np.concatenate([own.steps for own in placed.values()]))
    gaps, days = np.diff(seen), range(1, LONGEST_HOLIDAY + 1)
    return np.sort(np.concatenate([seen[:-1][(n < gaps) & (gaps <= LONGEST_HOLIDAY + 1)] + n for n in days]))


def _place(name: Hashable, observed: Observed, spacing: Spacing) -> Placed:
    given = observed.values.index
    if isinstance(given, pd.DatetimeIndex) == (spacing.unit == "number"):
        raise DataError(f"{listing([name])} has {kind(given)}, unlike the data that the model was fitted on")
    if (times := spacing.snap(given, given)) is not given:
        extra = observed.covariates
        extra = None if extra is None else by_time(extra.set_axis(spacing.snap(extra.index, given)))
        observed = observed._replace(values=observed.values.set_axis(times), covariates=extra)
    kept = spacing.is_open(times)
    if spacing.unit == "wall" and isinstance(times, pd.DatetimeIndex) and times.tz:
        kept &= ~times.tz_localize(None).duplicated()  # the local clock has no slot for the hour that it repeats
    kept[-1] |= not kept.any()  # a series keeps something to forecast from
    if strays := [] if kept.all() else list(times[~kept]):
        observed = observed._replace(values=observed.values[kept])

    ticks = spacing.ticks(observed.values.index)
    gaps = np.diff(ticks)
    if (uneven := (gaps == 0) | (gaps % spacing.size != 0)).any():
        first, second = given[kept][uneven.argmax() :][:2]
        has_step = uneven.mean() < 0.5 or len(np.unique(np.diff(given.to_numpy()))) == 1
        cause = f"but the step is {spacing}" if has_step else "and its times have no regular step"
        raise DataError(
            f"{listing([name])} goes from {show(first)} to {show(second)}, {cause}; {_resampling(observed)}"
        )
    return Placed(observed, ticks // spacing.size, strays)


def _resampling(observed: Observed) -> str:
    """Advice, with a step that is long enough for most of its periods to have a value."""
    times = observed.values.index
    if isinstance(times, pd.DatetimeIndex):
        gap = np.median(np.diff(Spacing("clock", 1).ticks(times)))
        step = next((name for name, length in RESAMPLED.items() if length >= 0.9 * gap), "1month")
    else:
        step = str(int(np.median(np.diff(times))))
    return f"make the steps even, as with --resample {step} and --how sum, mean or last (also in read_series)"


def _distinct(times: list[pd.Index]) -> int:
    return times[0].append(times[1:]).nunique()
