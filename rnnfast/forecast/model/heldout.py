"""What the held-out windows say of a network: its score, whether a naive forecast beats it, and how wide its bands are.

Shape letters: W windows, F steps forecast, N series in a window.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from rnnfast.forecast.data.panel import Track
from rnnfast.forecast.model.calibration import RARE, Calibration
from rnnfast.forecast.model.distribution import Distribution
from rnnfast.forecast.model.network import Seq2Seq
from rnnfast.forecast.model.windows import Places, Windows

MOST_WINDOWS, MOST_TARGETS, MOST_VALUES = 1024, 2**19, 2**25
SCORED_SHARES = (0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98)
WORST_ERROR = 1000  # in usual changes; a glitch must not decide anything
MATCHED_LEVELS = (0.8, 0.95)
CALIBRATION_SAMPLES = 8
FEW_SALES = 10  # that count as much as a network's own idea of their total
TRUST = 60  # independent errors that count as much as the pretrained network's own idea of its bands


def sample(windows: Windows, places: Places) -> Places:
    """As many places as can be checked quickly, the same ones every time. An even stride could meet the season."""
    targets, size = windows.horizon * windows.layout.widths["series"], windows.window_size
    most = max(16, min(MOST_WINDOWS, MOST_TARGETS // targets, MOST_VALUES // size))
    kept = np.random.default_rng(0).permutation(sum(map(len, places))) < most
    return [own[mask] for own, mask in zip(places, np.split(kept, np.cumsum([*map(len, places)])[:-1]), strict=True)]


class HeldOut:
    """A sample of windows. Errors count in each series' mean change over `season`, so networks can be compared."""

    def __init__(self, windows: Windows, places: Places, season: int) -> None:
        self.windows, self.origins = windows, windows.origins(places)
        self.batches = list(windows.batches(self.origins))
        self.truth = windows.values(self.origins, windows.leads()).cpu()
        tracks = windows.panel.tracks
        units = [
            [_usual_change(tracks[name], season) if len(own) else 0 for name in span.names]
            for span, own in zip(windows.spans, places, strict=True)
        ]
        self.unit = torch.from_numpy(np.repeat(units, [*map(len, places)], axis=0))[:, None]
        self.counted = ~self.truth.isnan() & (self.unit > 0)
        self._places = places

    def independent(self, distance: float) -> float:
        """About how many errors that far ahead share no steps."""
        apart = distance + self.windows.settings.gap
        counts = (min(len(own), (own[-1] - own[0]) / apart + 1) for own in self._places if len(own))
        return max(1, sum(counts) * self.truth.shape[2])

    def forecast(self, network: Seq2Seq, samples: int = 0) -> Distribution:
        """Without `samples`, in one pass with dropout off."""
        parts = (Distribution.of(batch.predict(network, samples), batch.units) for batch in self.batches)
        return Distribution.joined(list(parts))

    def score(self, network: Seq2Seq) -> float:
        """Twice the mean pinball loss, which is about the CRPS. Unlike a likelihood, a few outliers do not rule it."""
        found, total = self.forecast(network), torch.zeros_like(self.truth)
        for share in SCORED_SHARES:
            over = self.truth - torch.from_numpy(found.quantile(share))
            total += torch.maximum(share * over, (share - 1) * over)
        return self._mean(2 * total / len(SCORED_SHARES))

    def errors(self, network: Seq2Seq, lags: Sequence[int]) -> dict[int, float]:
        """The mean absolute error of the network's median, at 0, and of repeating the value at each lag."""
        median = torch.from_numpy(self.forecast(network).quantile(0.5))
        naive = {lag: self.windows.naive(self.origins, lag).cpu() for lag in lags}
        forecasts = {0: median} | {lag: one.where(~one.isnan(), median) for lag, one in naive.items()}
        return {lag: self._mean((self.truth - one).abs()) for lag, one in forecasts.items()}

    def clearly_better(self, errors: dict[int, float]) -> int:
        """The lag of a naive forecast that wins by more than luck would explain on so few windows, or else 0."""
        best = min(errors, key=errors.__getitem__)
        evidence = self.independent(min(self.windows.horizon, 12))
        return best if errors[best] < errors[0] * 0.98 * math.exp(-1.2 / evidence**0.5) else 0

    def widening(self, network: Seq2Seq, naive: int) -> np.ndarray:
        """For each step ahead that the held-out errors reach, the factor on the bands that fits them.

        A network's own are too narrow where it has overfitted, after the first step under teacher forcing, and beyond
        the horizon that it was trained for.
        """
        neutral = Calibration(np.ones(self.windows.horizon), naive=naive)
        found = neutral.applied(self.forecast(network, CALIBRATION_SAMPLES), self.windows, self.origins)
        bounds = [NormalDist().inv_cdf(0.5 + level / 2) for level in MATCHED_LEVELS]
        ratios = torch.stack([found.excess(self.truth, bound) for bound in bounds]).numpy()
        steps = np.arange(1, self.windows.horizon + 1)
        measured = steps[np.isfinite(ratios).any(axis=(0, 1, 3))]
        if not len(measured):
            return np.ones(1)

        # One factor per doubling of the distance: single steps are too noisy on a short held-out stretch.
        octaves = np.ceil(np.log2(measured))
        centres, factors = [], []
        for octave in np.unique(octaves):
            members = measured[octaves == octave]
            centres.append(members.mean())
            fits = (
                np.nanquantile(own[:, members - 1], level) for own, level in zip(ratios, MATCHED_LEVELS, strict=True)
            )
            factor = max(math.prod(fits) ** (1 / len(ratios)), 0.01)
            count = self.independent(centres[-1]) * np.isfinite(ratios[0][:, members - 1]).mean()
            if self.windows.settings.pretrained:
                # However many series there are, a short held-out stretch is one draw of good or bad times.
                rounds = max(own[-1] - own[0] for own in self._places if len(own)) / self.windows.horizon
                factors.append(factor ** (count / (count + TRUST) * (rounds + 1) / (rounds + 4)))
            else:
                factors.append(factor * (1 + 1 / max(1, count)))  # few errors widen the band, as in Student's t
        return np.interp(steps[: measured[-1]], centres, factors)

    def frequency(self, network: Seq2Seq, calibration: Calibration) -> float:
        """The factor on the chance of a rare sale that makes the means add up to the truth, as far as sales show it."""
        found = calibration.applied(self.forecast(network), self.windows, self.origins)
        size = torch.from_numpy(found._replace(zero=torch.zeros_like(found.zero)).moments()[0])
        # Sales count in their forecast size. A unit that knew the truth would give quiet spells more weight.
        rare = ~self.truth.isnan() & (found.zero > RARE) & (size > 0)
        truth, expected = float((self.truth / size)[rare].clamp(max=100).sum()), float((1 - found.zero[rare]).sum())
        sales = expected / max(1, len(self.origins) / self.independent(self.windows.horizon))  # windows overlap
        return 1 + (truth / expected - 1) * sales / (sales + FEW_SALES) if expected else 1.0

    def _mean(self, errors: Tensor) -> float:
        scaled = (errors / self.unit).nan_to_num(WORST_ERROR).clamp(max=WORST_ERROR)[self.counted]
        return float(scaled.mean()) if len(scaled) else 0.0


def _usual_change(track: Track, lag: int) -> float:
    """Over the later half of the series, without its one largest in a hundred, unless those are all that it has."""
    values = track.filled[max(0, len(track.values) // 2 - lag) :]
    lag = lag if lag < len(values) else 1
    changes = np.sort(np.abs(values[lag:] - values[:-lag]))
    return float(changes[: len(changes) - len(changes) // 100].sum() or changes.sum()) / max(1, len(changes))
