"""From the network's passes to a table in the data's units, with bands as wide as the held-out errors ask."""

from collections.abc import Hashable, Iterable, Sequence
from numbers import Real
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rnnfast.forecast.data.panel import Panel
from rnnfast.forecast.errors import DataError
from rnnfast.forecast.model.network import Seq2Seq
from rnnfast.forecast.model.windows import Windows, spread

CALIBRATION_WINDOWS, CALIBRATION_VALUES, CALIBRATION_SAMPLES = 2048, 2**23, 8
CALIBRATED_HORIZONS = 4  # how far past the trained horizon the bands are measured
# Real errors have heavier tails than a normal distribution. Matching it here splits the difference between the
# usual 80% and 95% bands.
MATCHED_LEVEL = 90


class Forecast(NamedTuple):
    """W windows of one series, in the data's units."""

    name: Hashable
    times: pd.Index
    origins: np.ndarray  # (W,) the place in `times` of each window's last history step
    targets: np.ndarray  # (W, F) the places of the steps that it forecasts
    offset: int  # what to add to a place for the same step in the series' track
    mean: np.ndarray  # (W, F)
    std: np.ndarray  # (W, F)

    def truth(self, values: np.ndarray) -> np.ndarray:
        """(W, F) from the track's values; NaN where there is none."""
        return np.append(values, np.nan)[np.minimum(self.targets + self.offset, len(values))]


def half_width(level: float) -> float:
    """Half of the normal distribution's central `level` percent, in standard deviations."""
    return NormalDist().inv_cdf(0.5 + level / 200)


def check_levels(level: float | Sequence[float]) -> list[float]:
    levels = list(np.atleast_1d(level))
    if not all(isinstance(value, Real) and 1 <= float(value) < 100 for value in levels):
        raise ValueError(f"level must hold percentages, at least 1 and below 100, such as (80, 95); got {level!r}")
    return sorted(set(map(float, levels)))


def calibrate(network: Seq2Seq, held_out: Windows, origins: Tensor) -> np.ndarray:
    """For each step ahead that the held-out errors reach, the factor on the standard deviation that fits them.

    The network's own figure is too small where it has overfitted, after the first step under teacher forcing, and
    beyond the horizon that it was trained for.
    """
    pieces, most = [], CALIBRATION_VALUES // (held_out.horizon * network.series)
    for batch in held_out.batches(spread(origins, min(CALIBRATION_WINDOWS, max(1, most)))):
        mean, variance = network.predict(batch.history, held_out.horizon, CALIBRATION_SAMPLES, **batch.covariates)
        pieces.append(((batch.target - mean).abs() / variance.sqrt()).masked_fill(batch.weight == 0, torch.nan))
    errors = torch.cat(pieces).cpu().numpy()
    steps = np.arange(1, held_out.horizon + 1)
    measured = steps[np.isfinite(errors).any(axis=(0, 2))]
    if not len(measured):
        return np.ones(1)

    # One factor per doubling of the distance: single steps are too noisy on a short held-out stretch.
    octaves = np.ceil(np.log2(measured))
    centres, factors = [], []
    for octave in np.unique(octaves):
        members = measured[octaves == octave]
        centres.append(members.mean())
        factor = np.nanquantile(errors[:, members - 1], MATCHED_LEVEL / 100) / half_width(MATCHED_LEVEL)
        # Overlapping windows share their errors. Few independent ones widen the band, about as Student's t does.
        independent = max(1, len(origins) / (centres[-1] + held_out.settings.gap))
        factors.append(factor * (1 + 1 / independent))
    return np.interp(steps[: measured[-1]], centres, factors)


def forecast(
    network: Seq2Seq, widening: np.ndarray, windows: Windows, places: list[np.ndarray], samples: int
) -> list[Forecast]:
    """Forecasts from the origins at `places` in each span. `widening` is from `calibrate`."""
    rows = np.concatenate([span.row + own for span, own in zip(windows.spans, places, strict=True)])
    results, done = np.empty((2, len(rows), windows.horizon, network.series)), 0
    for batch in windows.batches(torch.tensor(rows, device=windows.settings.device)):
        mean, variance = network.predict(batch.history, windows.horizon, samples, **batch.covariates)
        unscaled = torch.stack([batch.centre + batch.scale * mean, batch.scale * variance.sqrt()])
        results[:, done : (done := done + len(mean))] = unscaled.cpu().numpy()
    # Past what the held-out stretch could show, errors are taken to grow as a random walk's do.
    steps = np.arange(1, windows.horizon + 1)
    results[1] *= (widening[steps.clip(max=len(widening)) - 1] * np.sqrt(np.maximum(1, steps / len(widening))))[:, None]
    if not np.isfinite(results).all():
        raise DataError("the forecast overflows: the values are too large, or too far from those it was trained on")

    found = []
    parts = np.split(results, np.cumsum([len(own) for own in places[:-1]], dtype=int), axis=1)
    for span, own, (means, stds) in zip(windows.spans, places, parts, strict=True):
        targets = own[:, None] + windows.settings.gap + steps
        for at, name in enumerate(span.names if len(own) else ()):
            offset = span.start - windows.panel.tracks[name].start
            found.append(Forecast(name, span.times, own, targets, offset, means[..., at], stds[..., at]))
    return found


def table(forecasts: Sequence[Forecast], levels: Sequence[float], truth: Panel | None = None) -> pd.DataFrame:
    """A row per series, window and step. With `truth`, also each window's `cutoff` and the real `y`."""

    def times(places: Iterable[np.ndarray]) -> pd.Index:
        first, *rest = (one.times[own.ravel()] for one, own in zip(forecasts, places, strict=True))
        return first.append(rest)

    names = pd.Index([one.name for one in forecasts], tupleize_cols=False)
    mean = np.concatenate([one.mean.ravel() for one in forecasts])
    std = np.concatenate([one.std.ravel() for one in forecasts])
    columns = {
        "unique_id": names.repeat([one.mean.size for one in forecasts]),
        "ds": times(one.targets for one in forecasts),
        "forecast": mean,
        "forecast-std": std,
    }
    for level in levels:
        columns[f"forecast-lo-{level:g}"] = mean - half_width(level) * std
        columns[f"forecast-hi-{level:g}"] = mean + half_width(level) * std
    if truth is not None:
        columns["cutoff"] = times(one.origins.repeat(one.mean.shape[1]) for one in forecasts)
        columns["y"] = np.concatenate([one.truth(truth.tracks[one.name].values).ravel() for one in forecasts])
    return pd.DataFrame(columns, copy=False)
