"""`rnnfast demo`: a real forecast, and what the fused kernels save on each training step."""

from pathlib import Path

import pandas as pd
import torch

from rnnfast.forecast import Forecaster
from rnnfast.forecast.timing import time_steps


def seattle_temperatures() -> pd.Series:
    """Daily highs for 2012 to 2015 from NOAA, as the vega_datasets package ships them."""
    try:
        from vega_datasets import local_data
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("the demo's data comes from vega_datasets: pip install vega_datasets") from error
    return local_data.seattle_weather().set_index("date")["temp_max"].rename("Seattle, daily high (°C)")


def run(chart: Path, *, max_steps: int = 1000, seconds: float = 3) -> None:
    data = seattle_temperatures()
    model = Forecaster(horizon=120, seed=0).fit(data, max_steps=max_steps)
    model.plot(path=chart)
    print(f"Wrote {chart}")

    ours, theirs, difference = time_steps(model, data, seconds=seconds)
    on_gpu = model.settings.device == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpu else f"the CPU, {torch.get_num_threads()} thread(s)"
    print(f"One training step on {hardware}; loss and gradients agree to {difference:.0e}:")
    print(f"  on torch.nn.LSTM  {theirs * 1e3:6.2f} ms")
    print(f"  on rnnfast        {ours * 1e3:6.2f} ms  ({theirs / ours:.2f}x the speed)")
