"""What `fit` found that a network's forecasts need: wider or narrower bands, more or fewer sales, or another centre."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnnfast.forecast.model.distribution import Distribution
from rnnfast.forecast.model.windows import Windows

RARE = 0.5  # the chance of zero above which sales are rare


class Calibration(NamedTuple):
    widening: np.ndarray = np.ones(1)  # factors on the width of the bands, by steps ahead
    frequency: float = 1.0  # the factor on the chance of a rare sale that makes their totals right
    naive: int = 0  # the lag of the naive forecast that stands in for the network's median, if any

    def applied(self, found: Distribution, windows: Windows, origins: Tensor) -> Distribution:
        """To a network's forecast (B, F, N) from `origins`."""
        steps = np.arange(1, windows.horizon + 1)
        factors = self.widening[steps.clip(max=len(self.widening)) - 1]
        if not windows.settings.pretrained:  # past what was held out, errors are taken to grow as a random walk's do
            factors = factors * np.sqrt(np.maximum(1, steps / len(self.widening)))
        zero = (1 - (1 - found.zero) * self.frequency).clamp(min=0).where(found.zero > RARE, found.zero)
        found = found._replace(slopes=found.slopes * torch.from_numpy(factors)[:, None, None], zero=zero)
        return found.moved(windows.naive(origins, self.naive).cpu()) if self.naive else found
