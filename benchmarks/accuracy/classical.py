"""statsforecast's AutoETS and AutoTheta. It needs an older pandas than rnnfast, and so an environment of its own."""

import time

import numpy as np

from benchmarks.accuracy.tasks import Forecast, Task

MODELS = ("AutoETS", "AutoTheta")
LEVELS = [95, 80, 60, 40, 20]  # their ends and the point forecast are `QUANTILES`


def run(name: str, task: Task) -> tuple[Forecast, float]:
    """The forecast, and the processor seconds that it took. A model is fitted for each window, given the season."""
    from statsforecast import models

    model = getattr(models, name)(season_length=task.season)
    histories = [rows["y"].to_numpy()[:first] for rows, firsts in task.windows(task.peer_stride) for first in firsts]
    model.forecast(histories[0], task.horizon, level=LEVELS)  # so that loading is not timed
    start = time.process_time()
    found = [model.forecast(history, task.horizon, level=LEVELS) for history in histories]
    seconds = time.process_time() - start
    columns = [*(f"lo-{level}" for level in LEVELS), "mean", *(f"hi-{level}" for level in LEVELS[::-1])]
    quantiles = np.array([[one[column] for column in columns] for one in found]).transpose(0, 2, 1)
    return Forecast(quantiles[..., len(LEVELS)], quantiles), seconds
