"""One training step, and the loop that repeats it until the held-out score stops improving.

Pretraining, tuning and training a new network all run through these two.
"""

import copy
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from tqdm import tqdm

from rnnfast import internals
from rnnfast.forecast import processes
from rnnfast.forecast.model.batch import Batch
from rnnfast.forecast.model.graphs import replayed
from rnnfast.forecast.model.network import Seq2Seq
from rnnfast.forecast.settings import Settings


class Check(NamedTuple):
    """The held-out score (lower is better) after a number of steps."""

    step: int
    score: float
    loss: float | None = None  # the mean training loss since the check before


class Plan(NamedTuple):
    """When training is checked and when it ends. Steps are counted so that a seed gives one model on a busy machine."""

    steps: float
    seconds: float = math.inf  # from the end of the first step, which may compile kernels
    interval: int = 100
    patience: float = math.inf  # checks without a better score
    title: str = "Training"


class Outcome(NamedTuple):
    network: Seq2Seq  # the one that scored best
    checks: list[Check]
    interrupted: bool
    started: float  # on the monotonic clock, when the first step ended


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
    """A network, where its batches come from, and its optimisers: Adam, unless others are given."""

    def __init__(
        self, network: Seq2Seq, draw: Callable[[], Batch], settings: Settings, optimisers: Sequence[Optimizer] = ()
    ) -> None:
        self.network, self.draw, self.settings = network.train(), draw, settings
        self.parameters: list[Tensor] = list(network.parameters())
        self.device = self.parameters[0].device
        self.optimisers = optimisers or [
            torch.optim.Adam(self.parameters, settings.learning_rate, fused=True, capturable=self.device.type == "cuda")
        ]
        self._model = DistributedDataParallel(network) if processes.together() else network
        # The comparison on torch's layers runs as torch's users would run it: eagerly.
        self._replay = replayed(self._step, self.device) if network.fused and not processes.together() else self._step

    def step(self) -> Tensor:
        """Learns from one batch and returns its loss."""
        return self._replay()

    @torch.enable_grad()
    def _step(self) -> Tensor:
        """Shapes are fixed and nothing waits for the device, so a CUDA graph can hold all of it."""
        for parameter in self.parameters:
            parameter.grad = None
        batch = self.draw()
        loss = batch.loss(batch.outputs(self._model, teach=self.settings.teacher_forcing))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        for optimiser in self.optimisers:
            optimiser.step()
        return loss.detach()


def train(
    trainer: Trainer, score: Callable[[Seq2Seq], float] | None, plan: Plan, show: bool, first: Check | None = None
) -> Outcome:
    """Trains until the score stops improving, a limit is reached, or Ctrl-C. Without a score, the last weights win.

    What is scored and kept is a running average of the weights. It removes the noise that a decaying learning rate
    would, without knowing in advance when training will stop. `first` is the check before any step, if it is known.
    """
    average = copy.deepcopy(trainer.network).eval()
    averaged: list[Tensor] = list(average.parameters())
    best, checks = copy.deepcopy(average), [first or Check(0, score(average) if score else math.nan)]
    best_check, started, interrupted, step = checks[0], math.inf, False, 0
    losses = torch.zeros((), device=trainer.device)

    def check() -> None:
        nonlocal best_check
        loss = float(losses) / (step - checks[-1].step)
        checks.append(Check(step, score(average) if score else math.nan, loss))
        losses.zero_()
        if checks[-1].score < best_check.score if score else math.isfinite(loss):
            best.load_state_dict(average.state_dict())
            best_check = checks[-1]

    refresh = 0.1 if sys.stderr.isatty() else 10  # a log keeps every redraw
    total = int(plan.steps) if math.isfinite(plan.steps) else None
    with tqdm(total=total, desc=plan.title, unit="step", disable=not show, mininterval=refresh) as bar:
        try:
            while not processes.largest(step >= plan.steps or time.monotonic() - started >= plan.seconds):
                losses += trainer.step()
                step += 1
                with torch.no_grad():
                    internals.lerp_all(averaged, trainer.parameters, max(0.005, 8 / (step + 7)))
                bar.update()
                if step == 1:
                    started = time.monotonic()
                if step % plan.interval == 0:
                    check()
                    bar.set_postfix_str(f"held-out score {best_check.score:.4g}" if score else "", refresh=False)
                    if processes.largest(step - best_check.step >= plan.patience * plan.interval):
                        break
        except KeyboardInterrupt:
            if score and not first and not step:  # a new network has nothing to keep yet
                raise
            interrupted = True
        if step > checks[-1].step:
            check()
        bar.total = step
    return Outcome(best, checks, interrupted, started)
