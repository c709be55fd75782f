"""The forecaster with its default settings."""

import time

import numpy as np
import pandas as pd
import torch

from benchmarks.accuracy.tasks import Forecast, Task
from rnnfast.forecast import Forecaster

LEVELS = (95, 80, 60, 40, 20)  # their ends and the median are `QUANTILES`


def read(table: pd.DataFrame, horizon: int) -> Forecast:
    """From what `predict` or `backtest` returns for `LEVELS`."""
    ends = [*(f"lo-{level}" for level in LEVELS), "median", *(f"hi-{level}" for level in LEVELS[::-1])]
    quantiles = table[[f"forecast-{end}" for end in ends]].to_numpy().reshape(-1, horizon, len(ends))
    return Forecast(table["forecast"].to_numpy().reshape(-1, horizon), quantiles)


def run(task: Task, seed: int, steps: int | None, *, alone: bool) -> tuple[Forecast, float]:
    """The forecast, and the processor seconds of `fit` and, if there is one window a series, of `predict`.

    With `alone`, each series is given to a model of its own.
    """
    torch.set_num_threads(1)  # so that processor time is the time on an idle core
    model = Forecaster(task.horizon, seed=seed, device="cpu", verbose=False)
    parts = [task._replace(data=rows) for _, rows in task.data.groupby("unique_id", sort=False)] if alone else [task]
    warm_up = Forecaster(2, device="cpu", verbose=False)  # so that loading the kernels is not timed
    warm_up.fit(np.random.default_rng(0).random((100, 8)), max_steps=1).predict()
    tables, seconds = [], 0.0
    for part in parts:
        training, validation = part.part("training"), part.part("validation")
        rolling = np.any(part.part("test").groupby("unique_id").size() > task.horizon)
        start = time.process_time()
        model.fit(training, validation if len(validation) else None, max_steps=steps)
        tables += [] if rolling else [model.predict(level=LEVELS)]
        seconds += time.process_time() - start
        tables += [model.backtest(part.data.drop(columns="part"), level=LEVELS)] if rolling else []
    return read(pd.concat(tables), task.horizon), seconds
