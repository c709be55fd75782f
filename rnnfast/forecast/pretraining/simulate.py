"""Made-up series of the kinds that people bring. The pretrained network has seen nothing else.

A series is a trend, a wandering level, a cycle, seasons, events and noise, added up on a scale between the data's own
and its logarithm. It is then observed as a measurement, a count, a rare sale or a price list, with gaps.
Every array has a row per series.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Kind(NamedTuple):
    share: float  # of the windows in pretraining
    periods: tuple[int, ...]
    year: float  # steps over which the level and the trend change as much as they do in a year of yearly data
    lengths: tuple[int, int]  # of the history
    horizon: int


KINDS = (
    Kind(0.17, (), 1, (10, 50), 10),  # years
    Kind(0.15, (4,), 4, (14, 130), 12),  # quarters
    Kind(0.28, (12,), 12, (30, 240), 24),  # months
    Kind(0.015, (), 1, (2, 12), 24),  # series that have only just begun
    Kind(0.015, (4,), 4, (2, 14), 24),
    Kind(0.035, (12,), 12, (4, 36), 48),
    Kind(0.02, (7, 365), 150, (3, 60), 90),
    Kind(0.04, (52,), 52, (20, 320), 104),  # weeks
    Kind(0.07, (7, 365), 200, (40, 400), 200),  # days
    Kind(0.03, (7, 365), 365, (400, 1460), 640),
    Kind(0.04, (5, 261), 261, (40, 1040), 260),  # weekdays
    Kind(0.045, (24, 168), 600, (30, 1000), 336),  # hours
    Kind(0.01, (8, 40), 300, (20, 240), 80),  # office hours
    Kind(0.01, (48, 336), 1200, (100, 2000), 640),
    Kind(0.003, (288, 2016), 7000, (400, 4500), 640),  # five minutes
    Kind(0.04, (), 20, (30, 240), 640),  # numbered steps
    Kind(0.027, (0,), 30, (20, 240), 100),  # with a period of any length
)


class Series(NamedTuple):
    values: np.ndarray  # (series, steps); NaN where missing
    covariates: np.ndarray  # (series, steps, K)


class Simulator:
    """Draws `count` series of `steps` values. `year` and `periods` are as in `Kind`."""

    def __init__(self, rng: np.random.Generator, count: int, steps: int, periods: Sequence[int], year: float) -> None:
        self.rng, self.count, self.steps, self.periods = rng, count, steps, periods
        self.fine = year > 12  # figures by the week or finer are rougher, and more often counts
        self.year = year * self.spread(0.3, 3) if self.fine else np.full((count, 1), float(year))
        self.times = np.arange(steps)

    def draw(self, covariates: int, zeros: bool) -> Series:
        """With so many known covariates. With `zeros`, they are series that are often or sometimes zero."""
        calm = self.spread(0.45, 2.2)  # a series that is quiet in one way tends to be in others
        pace = calm * self.spread(0.015, 0.11) / np.sqrt(self.year) * (1 + self.fine * self.spread(0.1, 4))
        yearly = self.year[0, 0] == 1
        noise = calm * self.spread(0.006, 0.12 if yearly else 0.3) * self.some(0.5 if yearly else 0.75)
        season, loudness = self.seasons(noise + pace)
        known, effect = self.events(covariates, noise + pace)
        # Two kinds would be too rare by chance: the prices of a market, and series with next to no noise.
        market = self.some(0.35 if self.periods[:1] == (5,) else 0.08 if self.fine else 0.03)
        quiet = np.where(self.some(0.05), self.spread(0.003, 0.3), 1)
        level = self.growth() + (self.bends(pace) + self.wander(pace)) * quiet**1.5
        moves = pace * self.spread(1, 1.5 if self.fine else 5) * self.shocks() + self.uniform(-0.03, 0.15) / self.year
        level = np.where(market, moves.cumsum(1), level)
        rough = self.cycle(pace, noise) * quiet + noise * loudness * self.shocks() + self.outliers(noise + pace)
        values = self.link(level, season * ~market + effect, rough * quiet * ~market)
        values = self.counted(values, season, known) if zeros else self.measured(values)
        return Series(np.where(self.gaps(), np.nan, values), known)

    def growth(self) -> np.ndarray:
        """It is steady, or fades as a line's or an S-curve's does."""
        years = self.times / self.year
        growth = self.rng.normal(0.02 if self.fine else 0.055, 0.045, (self.count, 1))
        growth *= self.spread(0.5, 2) * self.some(0.6 if self.fine else 0.87)
        line = np.sign(growth) * np.log1p(np.abs(growth) * self.spread(1, np.where(self.some(0.1), 40, 4)) * years)
        life = self.spread(0.3, 2) * years[:, -1:]
        curve = growth * life * np.tanh(years / life * 2 - self.uniform(-0.5, 1))
        shape = self.uniform(0, 1)
        return np.where(shape < 0.3, growth * years, np.where((shape < 0.75) & (growth > 0), line, curve))

    def bends(self, pace: np.ndarray) -> np.ndarray:
        """Of the trend, whose slope swings, or breaks now and then."""
        kept = np.exp(-1 / (self.spread(0.2, 5) * self.year))
        swing = pace * np.sqrt(self.year) * self.spread(0.25, 1.8) * self.some(0.65)
        slope = _recur(self.shocks() * swing * np.sqrt(1 - kept**2), kept)
        breaks = self.moments(self.spread(0.03, 0.3) / self.year * self.some(0.35))
        slope += _held(self.normal() * self.spread(0.025, 0.13), breaks)
        return (slope / self.year).cumsum(1)

    def wander(self, pace: np.ndarray) -> np.ndarray:
        """A random walk, which may be drawn back to where it was, with shifts."""
        steps = self.shocks() * np.where(self.some(0.8), 1, self.spread(0.02, 0.5))
        shifts = self.moments(self.spread(0.2, 3) / self.steps * self.some(0.3))
        steps += shifts * self.normal() * self.spread(2, 8) * self.year**0.35
        kept = np.where(self.some(0.55 if self.fine else 0.25), np.exp(-1 / (self.year * self.spread(0.05, 4))), 1)
        return pace * _recur(steps, kept)

    def cycle(self, pace: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Noise that lasts for some steps, or that swings with no fixed period."""
        radius = 1 - self.spread(0.02 if self.fine else 0.05, 0.7)
        turn = np.where(self.some(0.4), 2 * np.pi / self.spread(5, 100), 0)
        second = np.where((turn > 0) | self.some(0.15), radius, 0)
        cycle = _recur(self.shocks(), radius * np.exp(1j * turn), second * np.exp(-1j * turn))
        size = (pace * self.year**0.25 + noise) * self.spread(0.3, 4 if self.fine else 2) * self.some(0.5)
        return size * cycle / (cycle.std(1, keepdims=True) + 1e-9)

    def seasons(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their sum, and a factor on the noise that follows them."""
        total = np.zeros((self.count, self.steps))
        for index, period in enumerate(self.periods):
            size = np.where(self.some(0.5), self.spread(0.015, 0.6), np.minimum(noise * self.spread(0.3, 12), 0.8))
            size = size * self.some(0.55 if index or period == 5 else 0.72)
            if index and period % self.periods[0] == 0:  # days of the week differ in their level and their shape
                days = period // self.periods[0]
                weekend = (self.times // self.periods[0] + self.rng.integers(days, size=(self.count, 1))) % days < 2
                shape = self.profile(self.periods[0]) * self.uniform(0, 0.7) + self.uniform(-1.5, 0.5)
                total += size * (weekend * shape + self.uniform(0, 0.4) * self.profile(period))
            else:
                total += size * self.profile(period)
        standard = total / (total.std(1, keepdims=True) + 1e-9)
        return total, np.exp(standard.clip(-2, 2) * self.uniform(-0.5, 0.3) * self.some(0.4))

    def profile(self, period: int) -> np.ndarray:
        """A pattern of about unit size that repeats, and may change in shape and in strength."""
        cycles = self.steps // period + 2
        harmonics = np.arange(1, period // 2 + 1) ** -self.uniform(*((0, 1.6) if period < 20 else (0.6, 2.4)))

        def shapes(count: int, weights: np.ndarray) -> np.ndarray:
            drawn = self.rng.standard_normal((self.count, count, weights.shape[1], 2)).view(complex)[..., 0]
            waves = np.fft.irfft(np.pad(drawn * weights[:, None], ((0, 0), (0, 0), (1, 0))), period)
            return waves * period / 2 / np.sqrt(np.square(weights).sum(1))[:, None, None]

        first = shapes(1, harmonics)
        peaks = self.rng.random(first.shape) < (min(0.15, 2 / period) * self.some(0.35))[..., None]
        first += peaks * self.rng.normal(0, 2.5, first.shape)
        rate = self.spread(0.02, 0.3) * self.some(0.7) * (self.spread(0.1, 1) if self.fine and period < 50 else 1)
        kept = np.where(self.some(0.7 if self.fine else 0.2), self.uniform(0.3, 0.97), 1)
        changes = shapes(cycles, harmonics**0.75).transpose(0, 2, 1).reshape(-1, cycles)
        drift = _recur(changes, kept.repeat(period, 0)).reshape(self.count, period, cycles).transpose(0, 2, 1)
        strength = (
            self.rng.standard_normal((self.count, cycles, 1)).cumsum(1) * (rate * self.uniform(0, 0.7))[..., None]
        )
        pattern = (first + drift * rate[..., None]) * np.exp((strength - strength.mean(1, keepdims=True)).clip(-1, 1))
        places = self.times + self.rng.integers(period, size=(self.count, 1))
        return np.take_along_axis(pattern.reshape(self.count, -1), places, 1)

    def events(self, count: int, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Flags, prices and weather, and their effect, which may be none and varies from one time to the next."""
        known, effect = np.zeros((self.count, self.steps, count)), np.zeros((self.count, self.steps))
        for index in range(count):
            length = np.where(self.some(0.6), 1, self.spread(1, 30)).astype(int)
            flag = np.take_along_axis(self.moments(self.spread(0.02, 0.4)), self.times // length, 1)
            price = _held(self.normal(), self.moments(self.spread(0.02, 0.5))) / 3
            weather = _recur(self.normal(), 1 - self.spread(0.01, 1))
            weather /= 3 * weather.std(1, keepdims=True) + 1e-9
            known[..., index] = np.where(self.some(0.55), flag, np.where(self.some(0.4), price, weather))
            size = np.minimum(noise * self.spread(0.5, 50), self.uniform(0.5, 2)) * self.some(0.7)
            varying = 1 + self.normal() * self.spread(0.03, 0.5) * self.some(0.6)
            effect += known[..., index] * size * np.sign(self.uniform(-1, 1)) * varying
        return known, effect

    def link(self, level: np.ndarray, pattern: np.ndarray, rough: np.ndarray) -> np.ndarray:
        """Positive values around 1, whose parts multiply, add, or do something between."""
        level = level - level.mean(1, keepdims=True)
        level *= np.minimum(1, 3 / (np.abs(level).max(1, keepdims=True) + 1e-9))
        power = self.rng.choice([0.01, 0.5, 1], (self.count, 1), p=[0.45, 0.3, 0.25])
        total = np.expm1(power * level) + power * (pattern + rough)
        total -= np.minimum(total.min(1, keepdims=True) + 1 - self.spread(0.03, 0.6), 0)
        return np.exp((np.log1p(total) / power).clip(-12, 12))

    def measured(self, values: np.ndarray) -> np.ndarray:
        """Some are rounded, some change only now and then, and some are of either sign."""
        usual = np.abs(np.diff(values)).mean(1, keepdims=True) + 1e-9
        grain = usual * self.spread(0.1, 2.5)
        values = np.where(self.some(0.08), np.ceil(values / grain) * grain, values)
        revised = self.moments(np.where(self.some(0.02), self.spread(0.03, 0.5), 1)) | (self.times == 0)
        values = _held(values, revised)
        values = np.where(self.some(0.04), values + self.spread(1, 100), values)
        signed = np.where(self.some(0.6), np.log(values), values) * np.sign(self.uniform(-0.5, 1))
        signed -= np.median(signed[:, : 1 + self.steps // 3], axis=1, keepdims=True)
        return np.where(self.some(0.25 if self.fine else 0.08), signed, values)

    def counted(self, values: np.ndarray, season: np.ndarray, known: np.ndarray) -> np.ndarray:
        """Counts, rare sales, amounts that are cut off at zero, and closures."""
        # They fall as often as they grow, and many do neither.
        values = values ** np.where(self.some(0.4), 0, self.uniform(0.3, 1.3) * np.sign(self.uniform(-1, 1)))
        values /= values.mean(1, keepdims=True)
        burst = self.spread(0.7, 100)
        counts = self.rng.poisson(values * self.spread(0.1, 12) * self.rng.gamma(burst, 1 / burst, values.shape))
        sizes = np.exp(self.normal() * self.spread(0.15, 1.1)) * self.spread(1, 30) * values ** self.uniform(0, 0.5)
        sizes = np.where(self.some(0.3), self.rng.random(values.shape) * self.spread(2, 30), sizes)
        rare = self.moments(self.spread(0.015, 0.7) * values) * np.ceil(sizes)
        cut = np.maximum(
            values - values.mean(1, keepdims=True) - values.std(1, keepdims=True) * self.uniform(-1.5, 1), 0
        )
        shut = season < season.std(1, keepdims=True) * self.uniform(-1.3, 0)
        shut |= (known[..., :1] == 1).any(2) & self.some(0.6)
        shut |= _held(self.moments(0.15), self.moments(self.spread(0.01, 1))).astype(bool) & self.some(0.3)
        shut |= (self.times > self.uniform(0, 1) * self.steps) ^ self.some(0.5) > self.some(0.85)
        open_ = np.where(self.some(0.5), values * np.exp(self.normal() * self.spread(0.02, 0.3)), counts) * ~shut
        kind = self.uniform(0, 1)
        return np.select([kind < 0.3, kind < 0.62, kind < 0.75], [counts, rare, cut], open_)

    def outliers(self, noise: np.ndarray) -> np.ndarray:
        rare = self.moments(self.spread(0.003, 0.04) * self.some(0.3))
        return rare * (self.normal() + self.uniform(-1, 1.5)) * np.minimum(noise * self.spread(2, 12), 1)

    def gaps(self) -> np.ndarray:
        """Single missing values, and runs of them."""
        length = np.where(self.some(0.6), 1, self.spread(1, 2 + self.steps / 15)).astype(int)
        absent = self.moments(self.spread(0.01, 0.4) * self.some(0.2 if self.fine else 0.06))
        return np.take_along_axis(absent, self.times // length, 1)

    def shocks(self) -> np.ndarray:
        """Noise of about unit size, which may have heavy tails, skew, and calm and stormy spells."""
        tails = self.normal() * self.uniform(0, 0.5)
        spells = _recur(self.normal(), 1 - (rate := self.spread(0.01, 0.3))) * np.sqrt(2 * rate) * self.uniform(0, 0.45)
        plain = self.normal()
        return (plain + self.uniform(-0.1, 0.1) * (plain**2 - 1)) * np.exp((tails + spells) * self.some(0.7))

    def normal(self) -> np.ndarray:
        return self.rng.standard_normal((self.count, self.steps), np.float32)

    def moments(self, chance: np.ndarray | float) -> np.ndarray:
        """Steps that are picked by chance."""
        return self.rng.random((self.count, self.steps), np.float32) < chance

    def some(self, share: float) -> np.ndarray:
        """Series that are picked by chance."""
        return self.rng.random((self.count, 1)) < share

    def uniform(self, low: float, high: np.ndarray | float) -> np.ndarray:
        return self.rng.uniform(low, high, (self.count, 1))

    def spread(self, low: float, high: np.ndarray | float) -> np.ndarray:
        """Uniform in its logarithm."""
        return np.exp(self.uniform(np.log(low), np.log(high)))


def _recur(shocks: np.ndarray, first: np.ndarray, second: np.ndarray | float = 0) -> np.ndarray:
    """The autoregression with the given roots: for one, `x[t] = root * x[t - 1] + shocks[t]`."""
    one, two = np.real(first + second)[:, 0], -np.real(first * second)[:, 0]
    values = np.pad(shocks.T, ((2, 0), (0, 0))).astype(float)
    for step in range(2, len(values)):
        values[step] += one * values[step - 1] + two * values[step - 2]
    return values[2:].T


def _held(values: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """At each step, the value at the latest change; 0 before the first."""
    places = np.maximum.accumulate(changes * np.arange(1, values.shape[1] + 1), axis=1)
    return np.take_along_axis(np.pad(values, ((0, 0), (1, 0))), places, 1)
