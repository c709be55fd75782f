"""From the network's passes to a table in the data's units."""

from collections.abc import Hashable, Iterable, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from rnnfast.forecast.data.panel import Panel
from rnnfast.forecast.errors import DataError
from rnnfast.forecast.model.calibration import Calibration
from rnnfast.forecast.model.distribution import Distribution
from rnnfast.forecast.model.network import Seq2Seq
from rnnfast.forecast.model.pretrained.summary import FEWEST_CONSTANT
from rnnfast.forecast.model.windows import Places, Windows

GUESSED_CHANGE = 0.1  # of the value in a step, for a series that has yet to show one


class Forecast(NamedTuple):
    """W windows of one series, in the data's units."""

    name: Hashable
    times: pd.Index
    origins: np.ndarray  # (W,) the place in `times` of each window's last history step
    targets: np.ndarray  # (W, F) the places of the steps that it forecasts
    offset: int  # what to add to a place for the same step in the series' track
    mean: np.ndarray  # (W, F)
    std: np.ndarray  # (W, F)
    distribution: Distribution  # (W, F)

    def truth(self, values: np.ndarray) -> np.ndarray:
        """(W, F) from the track's values; NaN where there is none."""
        return np.append(values, np.nan)[np.minimum(self.targets + self.offset, len(values))]


def ends(level: float) -> tuple[float, float]:
    """The shares of the distribution below each end of its central `level` percent."""
    return 0.5 - level / 200, 0.5 + level / 200


def check_levels(level: float | Sequence[float]) -> list[float]:
    levels = list(np.atleast_1d(level))
    if not all(isinstance(value, Real) and 1 <= float(value) < 100 for value in levels):
        raise ValueError(f"level must hold percentages, at least 1 and below 100, such as (80, 95); got {level!r}")
    return sorted(set(map(float, levels)))


def forecast(
    network: Seq2Seq, calibration: Calibration, windows: Windows, places: Places, samples: int
) -> list[Forecast]:
    """Forecasts from the origins at `places` in each span."""
    steps, origins = np.arange(1, windows.horizon + 1), windows.origins(places)
    parts, moments, done = [], np.empty((2, len(origins), windows.horizon, network.series)), 0
    for batch in windows.batches(origins):
        part = Distribution.of(batch.predict(network, samples), batch.units)
        rows = slice(done, done := done + len(part.centre))
        part = _guessed(part, windows, origins[rows]) if windows.settings.pretrained else part
        parts.append(calibration.applied(part, windows, origins[rows]))
        moments[:, rows] = parts[-1].moments()
    if not np.isfinite(moments).all():
        raise DataError("the forecast overflows: the values are too large, or too far from those it was trained on")

    found, whole, done = [], Distribution.joined(parts), 0
    for span, own in zip(windows.spans, places, strict=True):
        rows, targets = slice(done, done := done + len(own)), own[:, None] + windows.settings.gap + steps
        times = windows.times(span)
        for at, name in enumerate(span.names if len(own) else ()):
            offset, (mean, std) = span.start - windows.panel.tracks[name].start, moments[:, rows, :, at]
            found.append(Forecast(name, times, own, targets, offset, mean, std, whole.part(rows, slice(None), at)))
    return found


def _guessed(found: Distribution, windows: Windows, origins: torch.Tensor) -> Distribution:
    """A few equal values give the network no scale to work in. They are taken to be the start of a random walk."""
    few = windows.values(origins, torch.arange(1 - min(windows.history, FEWEST_CONSTANT), 1, device=origins.device))
    last, seen = few[:, -1:].cpu(), ~few.isnan().cpu()
    young = windows.ages(origins).cpu()[..., None] < FEWEST_CONSTANT
    flat = young & ((few.cpu() == last) | ~seen).all(1, keepdim=True)
    width = GUESSED_CHANGE * last.abs().where(found.knee == 0, 1) * windows.leads().cpu()[:, None].sqrt()
    return found.moved(last.where(flat, torch.nan))._replace(
        slopes=width[..., None].where(flat[..., None], found.slopes)
    )


def table(forecasts: Sequence[Forecast], levels: Sequence[float], truth: Panel | None = None) -> pd.DataFrame:
    """A row per series, window and step. With `truth`, also each window's `cutoff` and the real `y`."""

    def times(places: Iterable[np.ndarray]) -> pd.Index:
        first, *rest = (one.times[own.ravel()] for one, own in zip(forecasts, places, strict=True))
        return first.append(rest)

    names = pd.Index([one.name for one in forecasts], tupleize_cols=False)
    whole = Distribution.joined([one.distribution for one in forecasts])
    columns = {
        "unique_id": names.repeat([one.mean.size for one in forecasts]),
        "ds": times(one.targets for one in forecasts),
        "forecast": np.concatenate([one.mean.ravel() for one in forecasts]),
        "forecast-std": np.concatenate([one.std.ravel() for one in forecasts]),
    }
    for level in levels:
        for end, share in zip(("lo", "hi"), ends(level), strict=True):
            columns[f"forecast-{end}-{level:g}"] = whole.quantile(share).ravel()
    columns["forecast-median"] = whole.quantile(0.5).ravel()
    if truth is not None:
        columns["cutoff"] = times(one.origins.repeat(one.mean.shape[1]) for one in forecasts)
        columns["y"] = np.concatenate([one.truth(truth.tracks[one.name].values).ravel() for one in forecasts])
    return pd.DataFrame(columns, copy=False)
