"""Every accepted form of data, as named series over sorted times."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api.types import is_numeric_dtype

from rnnfast.forecast.data.covariates import Covariates, check_columns, floats
from rnnfast.forecast.data.dates import looks_like_date, parse_times
from rnnfast.forecast.errors import DataError, listing, show
from rnnfast.forecast.limits import check_size

Data = pd.DataFrame | pd.Series | ArrayLike
NO_COVARIATES = Covariates()
TOO_MANY = "forecast some of them at a time"


class Observed(NamedTuple):
    values: pd.Series  # finite float64, over sorted, distinct times
    covariates: pd.DataFrame | None  # encoded, over sorted, distinct times, which may go beyond the values
    rows: int = 0  # from the first value to the last, with those that hold a missing one
    repeated: tuple[pd.Timestamp, ...] = ()  # the times that came twice as the clock went back


def observations(data: Data, covariates: Covariates = NO_COVARIATES, first_row: int = 0) -> dict[Hashable, Observed]:
    """Takes a wide or long DataFrame, a Series or an array (time first). Rows without times count from `first_row`."""
    frame, series = _timed(data, first_row), {}
    check_columns(frame, covariates.names)
    for name, values, extra in _series(frame, covariates):
        if np.isinf(values.to_numpy()).any():
            raise DataError(f"{listing([name])} is infinite at {show(values.index[np.isinf(values)][0])}")
        values = values if values.index.is_monotonic_increasing else values.sort_index(kind="stable")
        if not len(there := np.flatnonzero(~np.isnan(values.to_numpy()))):
            raise DataError(f"{listing([name])} has no values")
        values, repeated = _distinct(name, values if len(there) == len(values) else values.iloc[there])
        series[name] = Observed(values, extra, int(there[-1] - there[0]) + 1 - len(there) + len(values), repeated)
    if not series:
        raise DataError("the data has no series")
    return series


def known_ahead(future: Data, covariates: Covariates, names: list[Hashable]) -> dict[Hashable, pd.DataFrame]:
    """Each series' covariates from a frame like the data's, but without its values."""
    if not covariates.future:
        raise DataError("the model has no future covariates, so it cannot use future values")
    frame = _timed(future, 0)
    check_columns(frame, covariates.future)
    encoded = pd.DataFrame(covariates.encode(frame), frame.index)
    if "unique_id" not in frame:
        return dict.fromkeys(names, by_time(encoded))
    return {name: by_time(rows) for name, rows in encoded.groupby(frame["unique_id"].to_numpy())}


def by_time(*frames: pd.DataFrame | None) -> pd.DataFrame:
    """A sorted row per time, with each column's last value for it."""
    return pd.concat(frames).groupby(level=0).last()


def kind(times: pd.Index) -> str:
    if not isinstance(times, pd.DatetimeIndex):
        return "numbers for times"
    return f"dates in {times.tz}" if times.tz else "dates"


def _distinct(name: Hashable, values: pd.Series) -> tuple[pd.Series, tuple[pd.Timestamp, ...]]:
    """A value per time, and the times whose two values were merged because the clock went back."""
    if not values.index.has_duplicates:
        return values, ()
    groups = values.groupby(level=0)
    counts, single = groups.nunique(), groups.first()
    clashes = counts.index[counts > 1]
    if len(clashes) and (counts.max() > 2 or not clock_went_back(clashes, counts.index)):
        raise DataError(
            f"{listing([name])} has different values at the same time, {show(clashes[0])}; combine them, as with "
            f"--resample {'1d' if isinstance(clashes, pd.DatetimeIndex) else 1} and --how sum, mean or last, or name "
            "the columns that tell rows apart (--time, --id; or ds, unique_id)"
        )
    return single.where(counts == 1, groups.mean()), tuple(clashes)


def clock_went_back(repeated: pd.Index, times: pd.Index) -> bool:
    """Whether these are what the end of daylight saving repeats: an hour a year, on a night in autumn."""
    if not isinstance(repeated, pd.DatetimeIndex) or repeated.tz or pd.DatetimeIndex(times).hour.nunique() < 5:
        return False
    spans = repeated.to_series().groupby(repeated.year).agg(np.ptp)
    night = repeated.hour.isin([23, 0, 1, 2, 3]) & (repeated.day_of_week >= 3)
    return bool((spans <= pd.Timedelta(hours=1)).all() and (night & repeated.month.isin([2, 3, 4, 9, 10, 11])).all())


def _series(frame: pd.DataFrame, covariates: Covariates) -> Iterator[tuple[Hashable, pd.Series, pd.DataFrame | None]]:
    encoded = pd.DataFrame(covariates.encode(frame), frame.index) if covariates.names else None
    if {"unique_id", "y"} <= set(frame.columns):
        if frame["unique_id"].isna().any():
            raise DataError("a row has no unique_id")
        if "y" in covariates.names:
            raise DataError("'y' is what is forecast, so it cannot be a covariate")
        codes, names = frame["unique_id"].factorize()
        check_size("series", len(names), TOO_MANY)
        values = pd.Series(floats(frame["y"]), frame.index)
        for name, rows in zip(names, values.groupby(codes).indices.values(), strict=True):
            yield name, values.iloc[rows], None if encoded is None else by_time(encoded.iloc[rows])
    else:
        shared = None if encoded is None else by_time(encoded)
        for name, column in frame.items():
            if name not in covariates.names:
                yield name, pd.Series(floats(column), frame.index), shared


def _timed(data: Any, first_row: int) -> pd.DataFrame:
    """A frame with its times for an index."""
    if not isinstance(data, pd.Series | pd.DataFrame) and np.ndim(data) not in (1, 2):
        raise DataError(
            f"data must be a DataFrame, a Series, or an array of (time,) or (time, series); got a "
            f"{type(data).__name__} of shape {np.shape(data)}. read_series reads a file"
        )
    shape = np.shape(data)
    long = {"unique_id", "ds"} <= set(getattr(data, "columns", ()))
    check_size("values in the data", shape[0] if long else int(np.prod(shape)), "resample it, or keep its latest part")
    check_size("series", int(np.prod(shape[1:])), TOO_MANY)
    if isinstance(data, pd.Series):
        data = data.to_frame("y" if data.name is None else data.name)
    elif not isinstance(data, pd.DataFrame):
        data = pd.DataFrame(np.ma.filled(data.astype(float), np.nan) if np.ma.isMA(data) else np.asarray(data))
    if data.columns.has_duplicates:
        raise DataError(f"two columns are named {listing(data.columns[data.columns.duplicated()][:1])}")

    if "ds" in list(data.columns):
        data = data.set_index("ds")
    elif is_numeric_dtype(data.index) and (dated := [name for name, column in data.items() if _holds_dates(column)]):
        data = data.set_index([dated[0]])
    elif data.index.equals(pd.RangeIndex(len(data))):
        data = data.set_axis(data.index + first_row)
    return data.set_axis(_times(data.index))


def _holds_dates(column: pd.Series) -> bool:
    return not is_numeric_dtype(column) and len(column) > 0 and looks_like_date(str(column.iloc[0]))


def _times(index: pd.Index) -> pd.Index:
    """A DatetimeIndex, or int64."""
    if isinstance(index, pd.MultiIndex):
        raise DataError("the index has several levels; use reset_index() and name the columns unique_id, ds and y")
    if index.hasnans:
        raise DataError(f"row {index.isna().argmax()} has no time")
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if isinstance(index, pd.DatetimeIndex):
        return index
    if is_numeric_dtype(index):
        if (index.to_numpy() % 1).any():
            raise DataError("times must be dates or whole numbers; these have fractions")
        return index.astype("int64")
    return parse_times(pd.Series(index.astype(str))) if len(index) else pd.RangeIndex(0)
