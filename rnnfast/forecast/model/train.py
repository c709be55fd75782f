"""One training step, and the loop that repeats it until the held-out score stops improving."""

import copy
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from rnnfast.forecast import processes
from rnnfast.forecast.errors import DataError
from rnnfast.forecast.model.graphs import replayed
from rnnfast.forecast.model.network import Seq2Seq, gaussian_loss
from rnnfast.forecast.model.windows import Windows, spread
from rnnfast.forecast.settings import Settings

DEFAULT_STEPS = 16_000  # a count, not a time, so that a seed gives the same model on a busy machine
PATIENCE = 8  # checks without a better score
CHECKED_WINDOWS = 1024


class Check(NamedTuple):
    """The held-out score (CRPS in scaled units; lower is better) after a number of steps."""

    step: int
    score: float
    loss: float | None = None  # the mean training loss since the check before


@contextmanager
def seeded(settings: Settings, stream: int = 0) -> Iterator[None]:
    """Seeds the generators that the model draws from, and puts the caller's states back afterwards."""
    device = torch.device(settings.device)
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(settings.seed + stream)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(settings.seed + stream)
        yield


class Trainer:
    """A new network, its optimiser, and the windows that it learns from."""

    def __init__(self, windows: Windows, *, fused: bool = True) -> None:
        self.windows, self.settings = windows, windows.settings
        self.origins = windows.origins()
        if not len(self.origins):
            raise DataError("too little data: no stretch of the training part has both a history and a target")
        with seeded(self.settings):
            self.network = windows.layout.network(fused=fused).to(self.settings.device)
        self.parameters: list[Tensor] = list(self.network.parameters())
        self.optimiser = torch.optim.Adam(
            self.parameters, self.settings.learning_rate, fused=True, capturable=self.origins.is_cuda
        )
        self._model = DistributedDataParallel(self.network) if processes.together() else self.network
        # The comparison on torch's layers runs as torch's users would run it: eagerly.
        self._replay = replayed(self._step, self.origins.device) if fused and not processes.together() else self._step

    def step(self) -> Tensor:
        """Learns from one batch of random windows and returns its loss."""
        return self._replay()

    @torch.enable_grad()
    def _step(self) -> Tensor:
        """Shapes are fixed and nothing waits for the device, so a CUDA graph can hold all of it."""
        settings = self.settings
        self.optimiser.zero_grad()
        drawn = torch.randint(len(self.origins), (settings.batch_size,), device=self.origins.device)
        history, target, weight, _, _, covariates = self.windows.gather(self.origins.index_select(0, drawn))
        mu, log_tau = self._model(history, settings.horizon, target if settings.teacher_forcing else None, **covariates)
        loss = (gaussian_loss(mu, log_tau, target) * weight).sum() / weight.sum().clamp(min=1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        self.optimiser.step()
        return loss.detach()


class Outcome(NamedTuple):
    network: Seq2Seq  # the one that scored best
    checks: list[Check]
    interrupted: bool


def train(
    trainer: Trainer, held_out: Windows, origins: Tensor, max_steps: int | None, time_limit: float | None, show: bool
) -> Outcome:
    """Trains until the score on the held-out windows at `origins` stops improving, a limit is reached, or Ctrl-C.

    What is scored and kept is a running average of the weights. It removes the noise that a decaying learning rate
    would, without knowing in advance when training will stop.
    """
    if max_steps is None and time_limit is None:
        max_steps = DEFAULT_STEPS
    interval = min(100, max(10, len(trainer.origins) // trainer.settings.batch_size))  # small data overfits sooner
    origins = spread(origins, CHECKED_WINDOWS)
    average = copy.deepcopy(trainer.network).eval()
    averaged: list[Tensor] = list(average.parameters())
    best, checks = copy.deepcopy(average), [Check(0, score(average, held_out, origins))]
    best_check, deadline, interrupted, step = checks[0], math.inf, False, 0
    losses = torch.zeros((), device=origins.device)

    def check() -> None:
        nonlocal best_check
        loss = float(losses) / (step - checks[-1].step)
        checks.append(Check(step, score(average, held_out, origins), loss))
        losses.zero_()
        if checks[-1].score < best_check.score:
            best.load_state_dict(average.state_dict())
            best_check = checks[-1]

    refresh = 0.1 if sys.stderr.isatty() else 10  # a log keeps every redraw
    with tqdm(total=max_steps, desc="Training", unit="step", disable=not show, mininterval=refresh) as bar:
        try:
            while not processes.largest(step == max_steps or time.monotonic() >= deadline):
                losses += trainer.step()
                step += 1
                with torch.no_grad():
                    torch._foreach_lerp_(averaged, trainer.parameters, max(0.005, 8 / (step + 7)))
                bar.update()
                if step == 1 and time_limit is not None:  # the first step may compile kernels
                    deadline = time.monotonic() + time_limit
                if step % interval == 0:
                    check()
                    bar.set_postfix_str(f"held-out score {best_check.score:.4g}", refresh=False)
                    if processes.largest(step - best_check.step >= PATIENCE * interval):
                        break
        except KeyboardInterrupt:
            if not step:  # there is nothing to keep
                raise
            interrupted = True
        if step > checks[-1].step:
            check()
        bar.total = step
    return Outcome(best, checks, interrupted)


@torch.no_grad()
def score(network: Seq2Seq, windows: Windows, origins: Tensor) -> float:
    """The free-running forecast's CRPS. Unlike the likelihood, it is not ruled by a few outliers."""
    total = count = 0.0
    for batch in windows.batches(origins):
        mu, log_tau = network(batch.history, windows.horizon, **batch.covariates)
        std = torch.exp(-log_tau / 2)
        z = (batch.target - mu) / std
        crps = std * (z * torch.erf(z / 2**0.5) + (2**0.5 * torch.exp(-z * z / 2) - 1) / math.pi**0.5)
        total += float((crps * batch.weight).sum())
        count += float(batch.weight.sum())
    return total / max(count, 1) if math.isfinite(total) else math.inf
