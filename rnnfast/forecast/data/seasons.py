"""The periods with which a data set repeats."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from rnnfast.forecast.data.panel import Panel

LONGEST_SEASON = 400  # that is looked for
LONGEST_PERIOD = 10_080  # that is taken from the calendar: a week of minutes
USUAL_PERIODS = (4, 7, 12, 24, 48, 52, 168, 336)
# The evidence that a period needs, in standard deviations. The network judges a profile again before it relies on it.
USUAL_EVIDENCE, OTHER_EVIDENCE, UNCALLED_FOR_EVIDENCE = 1.5, 4.0, 6.0


def find_season(panel: Panel) -> int:
    """The shortest lag at which the series come back to where they were, or 1: the season that rules their shape.

    The mean squared change over a lag rises steadily for a random walk and is flat for noise. A season is a dip.
    """
    longest = min(LONGEST_SEASON, int(np.median(panel.lengths)) // 3)
    lags = np.arange(1, longest + 1)
    dips = []
    for x in _samples(panel, 3 * longest) if longest > 2 else ():
        change = np.array([np.square(x[lag:] - x[:-lag]).mean() for lag in lags])
        dips.append(1 - change / np.maximum.accumulate(change))
    if not dips or (dip := np.mean(dips, axis=0)).max() < 0.3:
        return 1
    # Multiples of the season dip about as far as it does: take the bottom of the first deep valley.
    deep = np.flatnonzero(dip >= 0.75 * dip.max())
    valley = deep[deep < 1.5 * (deep[0] + 1) - 1]
    return int(lags[valley[dip[valley].argmax()]])


def find_periods(panel: Panel) -> tuple[int, ...]:
    """Up to two that are worth a seasonal profile, however faint: the calendar's, and any that the values show."""
    calendar = [period for period in panel.spacing.seasons if period <= LONGEST_PERIOD][:2]
    series = list(_samples(panel, max(8, int(np.median(panel.lengths)))))
    needed = np.full(LONGEST_SEASON + 1, UNCALLED_FOR_EVIDENCE if panel.spacing.days else OTHER_EVIDENCE)
    if not panel.spacing.days:
        room = max(12, np.median(panel.lengths) / 3)  # two long swings look like a season by chance
        needed[[period for period in USUAL_PERIODS if period <= room]] = USUAL_EVIDENCE

    found: list[int] = []
    while series and len(found) < 2:
        margin = _evidence(series, calendar + found) - needed
        if margin[best := int(margin.argmax())] <= 0:
            break
        # A day comes before its week, which has all of its evidence and more.
        parts = [part for part in range(3, best) if best % part == 0 and margin[part] > margin[best] / 2]
        nests = any(best % known == 0 for known in calendar + found)
        found.append(best if nests else max(parts, key=margin.__getitem__, default=best))
        needed = needed.clip(min=3)
    # The shorter of two that nest adds nothing, unless the longer has many phases to estimate.
    periods = sorted({*found, *calendar})
    periods = [one for one in periods if not any(one < other <= 24 and other % one == 0 for other in periods)]
    if len(periods) > 2:
        evidence = _evidence(series, [])
        periods = sorted(periods, key=lambda period: -evidence[period] if period < len(evidence) else 0)[:2]
    return tuple(sorted(periods))


def _samples(panel: Panel, least: int) -> Iterator[np.ndarray]:
    """The latest part of a few of the series that have `least` steps and vary, without gaps and within -1 to 1."""
    usable = [track for track in panel.tracks.values() if len(track.values) >= least]
    for track in usable[:: max(1, len(usable) // 32)]:
        x = pd.Series(track.values[-20 * LONGEST_SEASON :]).ffill().bfill().to_numpy()
        x = x.clip(*np.quantile(x, [0.01, 0.99]))  # or one wild value would be all of the change
        if np.ptp(x):
            yield (x - x[0]) / np.ptp(x)


def _evidence(series: Sequence[np.ndarray], known: Sequence[int]) -> np.ndarray:
    """For each period, how far the means of its phases differ beyond chance, once the `known` ones are taken out."""
    scores = np.zeros((len(series), LONGEST_SEASON + 1))
    for score, x in zip(scores, series, strict=True):
        times = np.arange(len(x))
        x = x - np.polyval(np.polyfit(times, x, 1), times)
        for period in known:
            if 2 * period <= len(x):
                x = x - (np.bincount(times % period, x) / np.bincount(times % period))[times % period]
        x = x[1:] - (x[1:] @ x[:-1]) / (x @ x + 1e-12) * x[:-1]  # so that neighbours are about independent
        x = x - x.mean()
        products = np.fft.irfft(np.abs(np.fft.rfft(x, 2 * len(x))) ** 2)[: len(x)]
        for period in range(3, min(LONGEST_SEASON, len(x) // 2) + 1) if products[0] > 1e-9 else ():
            if any(abs(period - other * round(period / other)) < 0.02 * period < 0.1 * other for other in known):
                continue  # a multiple of a long one that is known shows only how that one drifts
            share = np.clip(
                (products[0] + 2 * products[period::period].sum()) * period / len(x) / products[0], 0, 0.999
            )
            # The likelihood ratio is about chi-squared. This is the normal score of as small a tail.
            ratio = max(-(len(x) - period / 2 - 1) * np.log1p(-share) / (period - 1), 1e-3)
            score[period] = np.sign(ratio - 1) * ((period - 1) * (ratio - 1 - np.log(ratio))) ** 0.5
    return scores.mean(0) * min(len(series), 4) ** 0.5
