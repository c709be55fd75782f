"""The largest job that the forecaster takes. Each limit is checked before the memory for it is asked for."""

from rnnfast.forecast.errors import DataError

LIMITS = {
    "bytes in a file": 2**30,
    "fields in a file": 100_000_000,
    "values in the data": 50_000_000,  # rows times columns, missing steps included
    "series": 100_000,
    "rows in a result": 20_000_000,
    "values in a training batch": 2**29,
    "weights in the network": 2**28,
}
MOST = {"horizon": 10_000, "gap": 10_000, "history": 100_000, "samples": 10_000}


def check_size(what: str, count: int, advice: str) -> None:
    if count > LIMITS[what]:
        raise DataError(f"{count:,} {what} are more than the limit of {LIMITS[what]:,}; {advice}")


def check_rows(count: int) -> None:
    """Of a backtest."""
    check_size("rows in a result", count, "use a larger step or a later start")
