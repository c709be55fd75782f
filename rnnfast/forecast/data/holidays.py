"""A country's public holidays, as a covariate that is known in advance."""

import functools
from typing import Any

import numpy as np
import pandas as pd

from rnnfast.forecast.data.spacing import Spacing


def check_place(place: object) -> None:
    try:
        _calendar(place if isinstance(place, str) else "", ())
    except NotImplementedError as error:
        raise ValueError(
            f"holidays must be a country's code, such as 'US', or a region's, such as 'DE-BY'; got {place!r}"
        ) from error


def count_holidays(place: str, times: pd.Index, spacing: Spacing) -> np.ndarray:
    """For each step of up to a day, whether it is on a holiday; for a longer one, how many it has.

    A longer step runs up to its date if that is a Friday, a weekend or the end of a month, and otherwise from it.
    """
    local = pd.DatetimeIndex(times).tz_localize(None)
    days, length = local.to_numpy().astype("datetime64[D]"), 1 if spacing.has_closed_slots else round(spacing.days)
    starts, stops = days, days + 1
    if length > 1:
        before, after = (pd.DatetimeIndex(spacing.after(local[at], np.array([by]))) for at, by in ((0, -1), (-1, 1)))
        edges = np.r_[before.to_numpy(), days, after.to_numpy()].astype("datetime64[D]")
        closes = local[-1].day > 25 if spacing.unit == "month" else local[-1].day_of_week >= 4
        starts, stops = (edges[:-2] + 1, stops) if closes else (starts, edges[2:])
    dates = np.concatenate([_dates(place, year) for year in range(local[0].year - 1, local[-1].year + 2)])
    return (dates.searchsorted(stops) - dates.searchsorted(starts)).astype(float)


@functools.cache
def _dates(place: str, year: int) -> np.ndarray:
    return np.array(sorted(day for day in _calendar(place, year) if day.year == year), "datetime64[D]")


def _calendar(place: str, years: int | tuple[()]) -> Any:
    import holidays  # it takes a while, and few need it

    country, _, region = place.upper().partition("-")
    return holidays.country_holidays(country, subdiv=region or None, years=years)
