"""neuralforecast's LSTM and DeepAR. It is no dependency of rnnfast: install it to run them."""

import time
from typing import Any

import pandas as pd

from benchmarks.accuracy.tasks import QUANTILES, Forecast, Task

MODELS = ("LSTM", "DeepAR")
WINDOWS_PER_STEP = 64  # as the forecaster's default


def build(name: str, task: Task, seed: int, steps: int) -> Any:
    """The library's default sizes, with a history of two horizons and a loss that gives quantiles."""
    from neuralforecast import NeuralForecast, models
    from neuralforecast.losses.pytorch import DistributionLoss, MQLoss

    quantiles = QUANTILES.tolist()
    own = {
        "LSTM": {"loss": MQLoss(quantiles=quantiles)},
        # DeepAR scales nothing by default, which fails on series of different sizes.
        "DeepAR": {
            "loss": DistributionLoss("StudentT", quantiles=quantiles),
            "valid_loss": MQLoss(quantiles=quantiles),
            "scaler_type": "robust",
        },
    }
    model = getattr(models, name)(
        h=task.horizon,
        input_size=max(28, 2 * task.horizon),
        max_steps=steps,
        windows_batch_size=WINDOWS_PER_STEP,
        random_seed=seed,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **own[name],
    )
    return NeuralForecast([model], freq=task.frequency)


def predict(fitted: Any, task: Task) -> Forecast:
    """Each test window's history goes in as a series of its own. The point forecast is the median."""
    length = fitted.models[0].input_size
    histories = [rows[first - length : first] for rows, firsts in task.windows(task.peer_stride) for first in firsts]
    frame = pd.concat([rows[["ds", "y"]].assign(unique_id=number) for number, rows in enumerate(histories)])
    table = fitted.predict(frame).sort_values(["unique_id", "ds"])
    quantiles = table.iloc[:, -len(QUANTILES) :].to_numpy().reshape(len(histories), task.horizon, -1)
    return Forecast(quantiles[..., len(QUANTILES) // 2], quantiles)


def run(name: str, task: Task, seed: int, steps: int) -> tuple[Forecast, float]:
    """The forecast, and the processor seconds that training took."""
    model, start = build(name, task, seed, steps), time.process_time()
    model.fit(task.part("training"))
    seconds = time.process_time() - start
    return predict(model, task), seconds
