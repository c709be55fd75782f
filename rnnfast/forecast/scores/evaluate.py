"""The scores of a backtest, beside those of two forecasts that need no training."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import pandas as pd

from rnnfast.forecast.data.panel import Panel
from rnnfast.forecast.data.seasons import find_season
from rnnfast.forecast.errors import DataError
from rnnfast.forecast.model.predict import Forecast, ends

DECILES = [tenths / 10 for tenths in range(1, 10)]


def scores(forecasts: Sequence[Forecast], panel: Panel, levels: Sequence[float]) -> pd.DataFrame:
    """A row per forecaster, over every value that is not missing. `attrs["season"]` is the seasonal one's lag.

    The season, the scale of MASE and the naive forecasts' bands come from the data before the first window's targets.
    """
    known = {one.name: int(one.origins[0]) + one.offset + 1 for one in forecasts}
    earlier = panel.before({name: track.start + known.get(name, 0) for name, track in panel.tracks.items()})
    found = find_season(earlier)
    season = found if found > 1 else _usual_season(earlier)

    shares = {*DECILES, *(share for level in levels for share in ends(level))}
    totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for one in forecasts:
        track = panel.tracks[one.name]
        values, truth, filled = track.values[: known[one.name]], one.truth(track.values), track.filled
        counted, unit = ~np.isnan(truth), _typical_change(values, found, 1)
        origins, ahead = one.origins[:, None] + one.offset, one.targets - one.origins[:, None]
        rivals = {"rnnfast": (one.mean, {share: one.distribution.quantile(share) for share in shares})}
        for name, lag in {"last value": 1, "seasonal naive": season}.items():
            lag = lag if lag < len(values) else 1
            rounds = -(-ahead // lag)  # the errors of so many lags add up
            same = (origins + ahead - rounds * lag).clip(max=len(filled) - 1)
            mean, std = filled[same], _typical_change(values, lag, 2) * np.sqrt(rounds)
            rivals[name] = mean, {share: mean + NormalDist().inv_cdf(share) * std for share in shares}
        for name, (mean, quantiles) in rivals.items():
            quantiles = {share: found[counted] for share, found in quantiles.items()}
            _add(totals[name], truth[counted], mean[counted], quantiles, unit, levels)

    total = pd.DataFrame(totals).T
    if not total["count"].all():
        raise DataError("every value in the backtest's windows is missing")
    table = pd.DataFrame(
        {
            "MAE": total["absolute"] / total["count"],
            "RMSE": np.sqrt(total["square"] / total["count"]),
            "MASE": total["scaled"] / total["scalable"],
            "quantile loss": 2 * total["pinball"] / len(DECILES) / total["size"],
        }
        | {f"coverage {level:g}": total[f"{level}"] / total["count"] for level in levels}
    )
    table.attrs["season"] = season
    return table


def _add(
    total: dict[str, float],
    truth: np.ndarray,
    mean: np.ndarray,
    quantiles: dict[float, np.ndarray],
    unit: float,
    levels: Sequence[float],
) -> None:
    error = np.abs(truth - quantiles[0.5])
    total["count"] += len(error)
    total["size"] += np.abs(truth).sum()
    total["absolute"] += error.sum()
    total["square"] += np.square(truth - mean).sum()
    # A series that never changed has no MASE.
    total["scalable"] += len(error) if unit else 0
    total["scaled"] += error.sum() / unit if unit else 0
    for share in DECILES:
        over = truth - quantiles[share]
        total["pinball"] += np.maximum(share * over, (share - 1) * over).sum()
    for level in levels:
        low, high = (quantiles[share] for share in ends(level))
        total[f"{level}"] += ((low <= truth) & (truth <= high)).sum()


def _typical_change(values: np.ndarray, lag: int, power: int) -> float:
    """The mean (power 1) or root mean square (power 2) of the changes over a lag; 0 if there are none."""
    changes = np.abs(values[lag:] - values[:-lag])
    changes = changes[~np.isnan(changes)]
    return float(np.mean(changes**power) ** (1 / power)) if len(changes) else 0.0


def _usual_season(panel: Panel) -> int:
    """The shortest of a day, a week and a year that spans several steps, for data that shows no season itself."""
    return next(iter(panel.spacing.seasons), 1)
