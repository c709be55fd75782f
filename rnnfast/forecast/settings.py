"""The forecaster's settings, and how those left out are chosen from the data."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from rnnfast.forecast import processes
from rnnfast.forecast.data.panel import Panel
from rnnfast.forecast.errors import DataError, check_choice, check_count, check_positive
from rnnfast.forecast.limits import MOST

LEAST = {"horizon": 1, "history": 2, "gap": 0, "hidden_size": 1, "segment": 1, "batch_size": 1, "seed": 0}
CHOICES = {
    "cell": ("lstm", "gru", "rnn"),
    "scaling": ("window", "global"),
    "joint": (False, True),
    "calendar": (False, True),
    "teacher_forcing": (False, True),
}
FEWEST_STEPS = 8  # of history, and held out
LONGEST_SEASON = 400


@dataclass(frozen=True)
class Settings:
    """Everything that a fitted model used. `Forecaster` describes the fields."""

    horizon: int
    history: int
    gap: int
    segment: int
    joint: bool
    scaling: str
    calendar: bool
    cell: str
    hidden_size: int
    dropout: float
    teacher_forcing: bool
    batch_size: int
    learning_rate: float
    device: str
    seed: int

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in asdict(self).items())


def check(given: dict[str, Any]) -> None:
    """Raises ValueError, naming the setting."""
    for name, value in given.items():
        if name in LEAST:
            check_count(name, value, LEAST[name], MOST.get(name))
        elif name in CHOICES:
            check_choice(name, value, CHOICES[name])
    if "learning_rate" in given:
        check_positive("learning_rate", given["learning_rate"])
    if not 0 <= given.get("dropout", 0) < 1:
        raise ValueError(f"dropout must be at least 0 and below 1; got {given['dropout']!r}")
    if given.get("seed", 0) >= 2**63:
        raise ValueError(f"seed must be below 2**63; got {given['seed']}")


def device_name(device: str | torch.device | None) -> str | None:
    """Checks that torch can use the device."""
    if device is None:
        return None
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {device!r} cannot be used: {str(error).splitlines()[0]}") from error
    return str(device)


def choose(given: dict[str, Any], training: Panel, whole: Panel) -> Settings:
    """Completes the given settings. Only lengths are taken from `whole`; values come from `training`."""
    horizon, gap = given["horizon"], given["gap"]
    longest = max(training.lengths, default=0)
    if longest < (needed := given.get("history", FEWEST_STEPS) + gap + horizon):
        raise DataError(
            f"too little data for horizon {horizon}: training needs a series of {needed} steps, and the longest has "
            f"{longest} besides the {max(whole.lengths) - longest} held out; use a shorter horizon or more data"
        )

    if given.get("calendar") and whole.spacing.unit == "number":
        raise DataError("calendar features need dates, and these times are numbers")

    season = find_season(training)
    # Enough to see the pattern repeat, but short enough that at least half of a typical series gives targets.
    wanted = max(7 * horizon, 32, season * (14 if season <= 48 else 2))
    room = min(int(np.median(training.lengths)) // 2, longest - gap - horizon)
    history = given.get("history", max(FEWEST_STEPS, min(wanted, room, MOST["history"])))
    # A step per season lines up like with like. Otherwise keep both recurrences short: they are what costs time.
    aligned = 1 < season <= min(48, history // 3) and history <= 48 * season
    segment = given.get("segment", season if aligned else max(-(-history // 28), min(horizon, history) // 8))
    if "history" not in given and history >= 2 * segment:
        history -= history % segment

    chosen = {
        "history": history,
        "segment": segment,
        "joint": False,
        "scaling": "window",
        "calendar": season > 1 and whole.spacing.unit != "number",  # without a season, dates only help it memorise
        "cell": "lstm",
        "hidden_size": 128,
        "dropout": 0.02,  # noisy series gain from a little; 0.1 already blurs clean seasonal ones
        "teacher_forcing": False,
        "batch_size": 64,
        "learning_rate": 2e-3,
        "device": default_device(),
    }
    if "seed" not in given:
        chosen["seed"] = processes.largest(int(torch.randint(2**31, ())))
    return Settings(**chosen | given)


def usual_horizon(panel: Panel) -> int:
    """A day of hours, two weeks of days or a year of months, if the data is long enough."""
    days = panel.spacing.days
    wanted = 24 if 0 < days < 1 else 14 if days < 7 else 12
    return max(1, min(wanted, max(panel.lengths) // 10))


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def find_season(panel: Panel) -> int:
    """The shortest lag at which the series come back to where they were, or 1.

    The mean squared change over a lag rises steadily for a random walk and is flat for noise. A season is a dip.
    """
    longest = min(LONGEST_SEASON, int(np.median(panel.lengths)) // 3)
    lags = np.arange(1, longest + 1)
    usable = [
        track.values[-20 * LONGEST_SEASON :] for track in panel.tracks.values() if len(track.values) >= 3 * longest
    ]
    dips = []
    for values in usable[:: max(1, len(usable) // 32)]:
        x = pd.Series(values).ffill().bfill().to_numpy()
        x = x.clip(*np.quantile(x, [0.01, 0.99]))  # or one wild value would be all of the change
        if longest > 2 and np.ptp(x):
            x = (x - x[0]) / np.ptp(x)
            change = np.array([np.square(x[lag:] - x[:-lag]).mean() for lag in lags])
            dips.append(1 - change / np.maximum.accumulate(change))
    if not dips or (dip := np.mean(dips, axis=0)).max() < 0.3:
        return 1
    # Multiples of the season dip about as far as it does: take the bottom of the first deep valley.
    deep = np.flatnonzero(dip >= 0.75 * dip.max())
    valley = deep[deep < 1.5 * (deep[0] + 1) - 1]
    return int(lags[valley[dip[valley].argmax()]])
