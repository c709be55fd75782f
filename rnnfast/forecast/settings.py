"""The forecaster's settings, and how those left out are chosen from the data."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from rnnfast.forecast import processes
from rnnfast.forecast.data.holidays import check_place
from rnnfast.forecast.data.panel import Panel
from rnnfast.forecast.data.seasons import find_season
from rnnfast.forecast.errors import DataError, check_choice, check_count, check_positive
from rnnfast.forecast.limits import MOST

LEAST = {"horizon": 1, "history": 2, "gap": 0, "hidden_size": 1, "segment": 1, "batch_size": 1, "seed": 0}
CHOICES = {
    "cell": ("lstm", "gru", "rnn"),
    "scaling": ("window", "global"),
    "joint": (False, True),
    "calendar": (False, True),
    "teacher_forcing": (False, True),
    "pretrained": (False, True),
}
FEWEST_STEPS = 8  # of history, and held out
# The shape of the pretrained network. To ask for another is to ask for a new network.
PRETRAINED: dict[str, Any] = {
    "segment": 1,
    "joint": False,
    "scaling": "window",
    "calendar": False,
    "cell": "lstm",
    "hidden_size": 96,
    "dropout": 0.0,
    "teacher_forcing": False,
}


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
    pretrained: bool = False
    holidays: str | None = None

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
    if given.get("holidays") is not None:
        check_place(given["holidays"])
    if given.get("pretrained") and (other := _reshaped(given)):
        name = other[0]
        raise ValueError(f"{name} must be {PRETRAINED[name]!r} for the pretrained network; got {given[name]!r}")


def allows_pretrained(given: dict[str, Any]) -> bool:
    return given.get("pretrained", not _reshaped(given))


def _reshaped(given: dict[str, Any]) -> list[str]:
    return [name for name, value in PRETRAINED.items() if given.get(name, value) != value]


def complete(given: dict[str, Any], panel: Panel) -> dict[str, Any]:
    """With the settings that every network of one `fit` shares."""
    for name in "calendar", "holidays":
        if given.get(name) and panel.spacing.unit == "number":
            raise DataError(f"{name} needs dates, and these times are numbers")
    seed = given["seed"] if "seed" in given else processes.largest(int(torch.randint(2**31, ())))
    return {"batch_size": 64, "device": default_device(), "seed": seed} | given


def for_pretrained(given: dict[str, Any], periods: tuple[int, ...]) -> Settings:
    """The history does not depend on how long the series are: a shorter one is read as far as it goes."""
    longest = max(periods, default=1)
    history = max(240, longest * (4 if longest > 200 and longest % periods[0] else 6))
    chosen: dict[str, Any] = {"history": history, "learning_rate": 3e-4, "pretrained": True}
    return Settings(**PRETRAINED | chosen | given)


def device_name(device: str | torch.device | None) -> str | None:
    """Checks that torch can use the device."""
    if device is None:
        return None
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {device!r} cannot be used: {str(error).splitlines()[0]}") from error
    return str(device)


def for_new_network(given: dict[str, Any], training: Panel, whole: Panel) -> Settings:
    """Only lengths are taken from `whole`; values come from `training`."""
    horizon, gap = given["horizon"], given["gap"]
    longest = max(training.lengths, default=0)
    if longest < (needed := given.get("history", FEWEST_STEPS) + gap + horizon):
        raise DataError(
            f"too little data for horizon {horizon}: a new network needs a series of {needed} steps, and the longest "
            f"has {longest} besides the {max(whole.lengths) - longest} held out; use a shorter horizon, or leave out "
            "the network's settings to use the pretrained one"
        )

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
        "learning_rate": 2e-3,
    }
    return Settings(**chosen | given)


def usual_horizon(panel: Panel) -> int:
    """A day of hours, two weeks of days or a year of months, if the data is long enough."""
    days = panel.spacing.days
    wanted = 24 if 0 < days < 1 else 14 if days < 7 else 12
    return max(1, min(wanted, max(panel.lengths) // 10))


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"
