"""Each window's seasonal profiles and the effect of its known covariates, estimated from its own history.

A history is (B, T) with a weight that is 0 where a value is missing, and such padding changes no result. Times count
from the end of the history: its last value is at -1, and the first forecast at 0.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

CYCLES = 32  # older ones have next to no weight
SLOW, FAST = 0.92, 0.55  # the weight of a cycle beside the next one's
TINY = 1e-12


class Profiles(NamedTuple):
    """What a season adds at each time, by estimates that trade noise against being up to date."""

    smooth: Tensor  # without the harmonics that noise would explain
    rough: Tensor  # what those add
    recent: Tensor  # what the last few cycles add to both
    last: Tensor  # what the last cycle adds to all three
    noise: Tensor  # the log of the noise at this phase, over its mean
    unseen: Tensor  # 1 at a phase without values


class Season(NamedTuple):
    profiles: Tensor  # (B, len(Profiles), period)
    evidence: Tensor  # (B, 6), for the network to judge the profiles by; zeros without a season

    def at(self, times: Tensor) -> Profiles:
        """Each (B, L), at the times (1 or B, L)."""
        phases = (times % self.profiles.shape[2])[:, None].expand(*self.profiles.shape[:2], -1)
        return Profiles(*self.profiles.gather(2, phases).unbind(1))

    def behind(self, length: int) -> Tensor:
        """(B, length): the smooth profile over a history."""
        return self.profiles[:, 0].repeat(1, -(-length // self.profiles.shape[2]))[:, -length:]


class Parts(NamedTuple):
    short: Season
    long: Season
    slopes: Tensor  # (B, K), on the covariates
    explained: Tensor  # (B, 1), the log of how much they shrink the noise
    rest: Tensor  # (B, T), the history without the smooth profiles and the covariates' effect

    def effect(self, covariates: Tensor) -> Tensor:
        """(B, L) from (B, L, K)."""
        return _effect(covariates, self.slopes)


def decompose(values: Tensor, weight: Tensor, covariates: Tensor, periods: Sequence[int], *, robust: bool) -> Parts:
    """`periods` holds up to two, the shorter first. `robust` discounts outliers, which would ruin rare events."""
    length = values.shape[1]
    slopes, explained = _regress(values, weight, covariates, [1, *periods])
    values = values - _effect(covariates, slopes)
    first, second = (*periods, 1, 1)[:2]
    short = _season(values, weight, first, robust)
    long = _season(values - short.behind(length), weight, second, robust)
    values = values - long.behind(length)
    if 1 < second < length:  # or Sunday's shape would count as the latest day's
        short = _season(values, weight, first, robust)
    return Parts(short, long, slopes, explained, values - short.behind(length))


def mean(values: Tensor, weight: Tensor, dim: int = 1) -> Tensor:
    """Weighted, keeping the dimension; 0 where nothing has weight."""
    return (values * weight).sum(dim, keepdim=True) / (weight.sum(dim, keepdim=True) + TINY)


def _effect(covariates: Tensor, slopes: Tensor) -> Tensor:
    return (covariates * slopes[:, None]).sum(2)


def _regress(values: Tensor, weight: Tensor, covariates: Tensor, lags: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Fits changes over each lag, which are free of the level or of a season. The quieter a lag, the more it counts.

    Each round discounts outliers, and shrinks a slope by how little it stands out from its own error.
    """
    (batch, length, count), explained = covariates.shape, values.new_zeros(len(values), 1)
    lags = [lag for lag in lags if lag < length]
    if not count or not lags:
        return values.new_zeros(batch, count), explained
    both = torch.cat([covariates, values[..., None]], dim=2).double()
    changes = torch.stack([F.pad(both[:, lag:] - both[:, :-lag], (0, 0, lag, 0)) for lag in lags], dim=1)
    seen = torch.stack([F.pad(weight[:, lag:] * weight[:, :-lag], (lag, 0)) for lag in lags], dim=1)[..., None]
    x, y = (changes - mean(changes, seen, 2)).split([count, 1], dim=3)

    def variance(errors: Tensor) -> Tensor:  # as if one more error were of the usual size
        return ((errors.square() * seen).sum(2, keepdim=True) + 1) / (seen.sum(2, keepdim=True) + TINY)

    before = noise = variance(y)
    trust, prior = seen / noise, 25 * noise.amin(1).expand(-1, count, -1)
    for _ in range(4):
        weighted = (x * trust).flatten(1, 2).mT / len(lags)  # each value is in the changes of every lag
        precision = weighted @ x.flatten(1, 2) + torch.diag_embed(1 / prior[..., 0])
        covariance = torch.linalg.inv_ex(precision).inverse
        slopes = covariance @ (weighted @ y.flatten(1, 2))
        prior = slopes.square() + covariance.diagonal(dim1=1, dim2=2)[..., None]
        errors = y - x @ slopes[:, None]
        noise = variance(errors)
        trust = seen / (noise + errors.square() / 8)
    return slopes[..., 0].float().nan_to_num(0, 0, 0), (before / noise).log().amax(1)[:, 0].float().nan_to_num(0, 0, 0)


def _season(values: Tensor, weight: Tensor, period: int, robust: bool) -> Season:
    batch, length = values.shape
    if not 1 < period < length:
        return Season(values.new_zeros(batch, len(Profiles._fields), 1), values.new_zeros(batch, 6))
    cycles = min(CYCLES, -(-length // period))
    values, weight = (F.pad(part, (cycles * period - length, 0)) for part in (values, weight))
    deviations, trust = _deviations(values, weight, period, robust)
    seen = weight.view(batch, cycles, period)
    ages = torch.arange(cycles - 1, -1, -1, device=values.device)[:, None]

    shares = trust * SLOW**ages
    shares = shares / (shares.sum(1, keepdim=True) + TINY)
    known = seen.amax(1, keepdim=True)
    raw = (shares * deviations).sum(1, keepdim=True)
    errors = (deviations - raw) * seen
    raw = (raw - mean(raw, known, 2)) * known

    # A Wiener filter. The noise in each harmonic of the profile shows in how the cycles differ.
    single = shares.square().sum(1, keepdim=True)  # one over the number of cycles at each phase
    spare = (known / (single + TINY) - known).sum(2, keepdim=True)
    unbias = single.sum(2, keepdim=True) / (single * (1 - single)).sum(2, keepdim=True).clamp(min=1e-3)
    harmonics = torch.fft.rfft(raw)
    power, noise = _power(harmonics), _power(torch.fft.rfft(shares * errors)).sum(1, keepdim=True) * unbias
    gain = F.relu(1 - _blurred(noise) / (_blurred(power) + 1e-6)) * ((spare - 1) / (0.3 * period)).clamp(0, 1)
    smooth = torch.fft.irfft(harmonics * gain, period)

    recent = mean(errors, trust * FAST**ages)
    sizes, counts = errors.abs(), trust * SLOW**ages
    usual = mean(sizes.flatten(1), counts.flatten(1))[..., None] + 1e-3
    relative = ((sizes * counts).sum(1, keepdim=True) / usual + 2) / (counts.sum(1, keepdim=True) + 2)
    last = (errors[:, -1:] - recent) * seen[:, -1:]
    profiles = torch.cat([smooth, raw - smooth, recent, last, relative.log(), 1 - known], dim=1)

    tame = torch.asinh(errors / usual) * counts.sqrt()
    total, count = power.sum(2, keepdim=True) + 1e-6, 1 + spare / period
    evidence = [
        torch.full_like(count, math.log(period) / 3),
        count.clamp(min=1).log() / 2 + (spare / period).clamp(0, 1),
        (total / (noise.sum(2, keepdim=True) + 1e-3 * total)).log().clamp(min=-3) / 3,
        (power * gain).sum(2, keepdim=True) / total,
        torch.asinh(usual),
        3 * (tame[:, 1:] * tame[:, :-1]).sum((1, 2), keepdim=True) / (tame.square().sum((1, 2), keepdim=True) + 1e-3),
    ]
    begun = (weight[:, :-period].amax(1) > 0)[:, None, None]  # a shorter series is as if it had no season
    return Season(profiles * begun, (torch.cat(evidence, dim=2) * begun)[:, 0])


def _deviations(values: Tensor, weight: Tensor, period: int, robust: bool) -> tuple[Tensor, Tensor]:
    """The values less their trend, and the weight that each deserves; both (B, cycles, period)."""
    batch, length = values.shape
    times = torch.arange(length, device=values.device)
    # Near either end the moving mean stays on the nearest whole cycle, and the drift carries it on from there.
    changes = (values[:, period:] - values[:, :-period]).where(weight[:, period:] * weight[:, :-period] > 0, torch.nan)
    values = values - _median(changes[:, -4 * period :]) / period * (times - length)
    starts = (times - period // 2).clamp(max=length - period).maximum(weight.argmax(1, keepdim=True))
    stops = (starts + period).clamp(max=length)

    def trend(values: Tensor, weight: Tensor) -> Tensor:
        sums = (F.pad(part, (1, 0)).cumsum(1, dtype=torch.float64) for part in (values * weight, weight))
        total, count = ((part.gather(1, stops) - part.gather(1, starts)).float() for part in sums)
        return total / (count + 1e-9)

    def cycles(part: Tensor) -> Tensor:
        return part.view(batch, -1, period)

    first, seen = cycles(values - trend(values, weight)), cycles(weight)
    pilot = _median(first[:, -8:].where(seen[:, -8:] > 0, torch.nan)) if robust else mean(first, seen)
    if robust:
        sizes = (first - pilot).abs().flatten(1)
        usual = 1.5 * mean(sizes.sqrt(), weight).square() + 1e-3
        weight = weight / (1 + (sizes / (5 * usual)).square())
    return cycles(values - trend((cycles(values) - pilot).flatten(1), weight)), cycles(weight)


def _median(values: Tensor) -> Tensor:
    """Along dimension 1, of what is not NaN; 0 if all is. Torch's own takes the lower of two."""
    return ((values.nanmedian(1, keepdim=True)[0] - (-values).nanmedian(1, keepdim=True)[0]) / 2).nan_to_num()


def _power(harmonics: Tensor) -> Tensor:
    return harmonics.real.square() + harmonics.imag.square()


def _blurred(power: Tensor) -> Tensor:
    """One harmonic's power is too noisy to judge it by, so its neighbours count too."""
    reach = min(4, 1 + power.shape[2] // 16)
    return 0.7 * power + 0.3 * F.avg_pool1d(power, 2 * reach + 1, 1, reach, count_include_pad=False)
