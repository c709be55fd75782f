"""Small seeded series, and a forecaster that trains in a moment."""

import numpy as np
import pandas as pd

from rnnfast.forecast import Forecaster
from rnnfast.forecast.model.fitting import new_layout
from rnnfast.forecast.model.windows import Windows


def waves(steps=200, names=("a", "b"), period=12, noise=0.1, seed=0):
    """Daily sine waves around 100, 200, ..., with amplitudes 1, 2, ..."""
    rng, t = np.random.default_rng(seed), np.arange(steps)
    columns = {
        name: k * (100 + np.sin(2 * np.pi * t / period + k) + noise * rng.standard_normal(steps))
        for k, name in enumerate(names, start=1)
    }
    return pd.DataFrame(columns, pd.date_range("2021-03-01", periods=steps, name="date"))


def walks(steps, count, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).standard_normal((steps, count)).cumsum(axis=0))


def to_long(wide):
    return wide.rename_axis("ds").melt(var_name="unique_id", value_name="y", ignore_index=False).reset_index()


def default(horizon=4, **settings):
    return Forecaster(horizon, **{"seed": 0, "device": "cpu", "verbose": False} | settings)


def small(horizon=4, **settings):
    """With a new network."""
    return default(horizon, **{"hidden_size": 16, "batch_size": 32} | settings)


def new_windows(model, data):
    """Those that a new network is trained on."""
    given, training, whole = model._prepare(data, None)
    return Windows(training, new_layout(given, training, whole))
