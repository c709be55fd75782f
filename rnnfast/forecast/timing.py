"""The time of a training step on the fused kernels, beside the same network on torch's operations."""

import statistics
import time
from typing import NamedTuple

import torch

from rnnfast.forecast.data.frames import Data
from rnnfast.forecast.forecaster import Forecaster
from rnnfast.forecast.model.train import Trainer, seeded

# Relative to each tensor's largest value. On a GPU both sides round their operands to TF32.
TOLERANCE = {"cpu": 1e-3, "cuda": 2e-2}


class StepTimes(NamedTuple):
    """Median seconds per step, and the largest relative difference in the first step's loss and gradients."""

    rnnfast: float
    torch: float
    difference: float


def matched_trainers(model: Forecaster, data: Data) -> tuple[Trainer, Trainer, float]:
    """Trainers on our layers and on torch's, with the same weights, after one step on the same windows and masks.

    Also returns how far that step's results differ, and raises if they do not agree.
    """
    ours, theirs = model.trainer(data), model.trainer(data, fused=False)
    theirs.network.load_state_dict(ours.network.state_dict())
    results = []
    for trainer in ours, theirs:
        with seeded(ours.settings):
            loss = trainer.step()
        results.append([loss, *(p.grad for p in trainer.parameters if p.grad is not None)])
    errors = [(a - b).abs().max() / b.abs().max().clamp(min=1e-12) for a, b in zip(*results, strict=True)]
    difference = float(torch.stack(errors).max())
    if not difference <= TOLERANCE[ours.origins.device.type]:
        raise RuntimeError(f"a training step on rnnfast's layers differs from one on torch's by {difference:.1e}")
    return ours, theirs, difference


def time_steps(model: Forecaster, data: Data, *, rounds: int = 15, steps: int = 5) -> StepTimes:
    """Times whole steps, from gathering windows to the optimiser, in alternating runs after one to warm up."""
    *trainers, difference = matched_trainers(model, data)
    with seeded(trainers[0].settings):
        times = [[_seconds_per_step(trainer, steps) for trainer in trainers] for _ in range(1 + rounds)]
    ours, theirs = map(statistics.median, zip(*times[1:], strict=True))
    return StepTimes(ours, theirs, difference)


def _seconds_per_step(trainer: Trainer, steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        loss = trainer.step()
    loss.item()  # waits for the device
    return (time.perf_counter() - start) / steps
