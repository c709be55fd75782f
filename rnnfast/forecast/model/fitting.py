"""What `fit` does: it tries the networks that suit the data, keeps the best, and lets it learn the latest values."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import rnnfast
from rnnfast.forecast import processes
from rnnfast.forecast.data.panel import Panel
from rnnfast.forecast.data.seasons import find_periods
from rnnfast.forecast.errors import DataError, listing
from rnnfast.forecast.model import pretrained
from rnnfast.forecast.model.batch import Batch
from rnnfast.forecast.model.calibration import Calibration
from rnnfast.forecast.model.fitted import Fitted
from rnnfast.forecast.model.heldout import HeldOut, sample
from rnnfast.forecast.model.layout import Layout
from rnnfast.forecast.model.network import Seq2Seq
from rnnfast.forecast.model.train import Check, Outcome, Plan, Trainer, seeded, train
from rnnfast.forecast.model.windows import Places, Windows
from rnnfast.forecast.settings import allows_pretrained, for_new_network, for_pretrained

NEW = Plan(16_000, patience=8)
TUNING = Plan(120, interval=30, patience=1, title="Tuning")
LONG_SERIES, LONG_DATA = 400, 5000  # steps in a typical series, and in all, from which a new network is tried
FEWEST_TO_TUNE = 600  # values. With fewer, the held-out part cannot tell a gain from luck
LEAST_GAIN = 0.01
CLOSE = 1.05  # a pretrained network this near to a new one's score may pass it when tuned
LAST_SHARE = 0.2  # of a limit, kept for the latest values
COUNTED_STEPS = 32  # ahead, over which the pretrained network's rare sales are added up
CALIBRATED_HORIZONS = 4  # how far past the trained horizon a new network's bands are measured


class Candidate(NamedTuple):
    held_out: HeldOut
    network: Seq2Seq
    checks: list[Check]  # the kept one has the lowest score

    @property
    def kept(self) -> Check:
        return min(self.checks, key=lambda check: check.score)


class Fitting:
    """One call of `fit`. Making it checks the data, and `run` does the work."""

    def __init__(self, given: dict[str, Any], training: Panel, whole: Panel) -> None:
        self.given, self.training, self.whole = given, training, whole
        self.periods = find_periods(training if sum(training.lengths) >= FEWEST_TO_TUNE else whole)
        self.new = self.pretrained = None
        if allows_pretrained(given):
            self.pretrained = Layout.pretrained(for_pretrained(given, self.periods), whole, self.periods)
        if not self.pretrained or ("pretrained" not in given and self._suits_a_new_network()):
            self.new = new_layout(given, training, whole)
        self.steps, self.seconds, self.interrupted, self.show = math.inf, math.inf, False, False

    def run(self, steps: int | None, seconds: float | None, note: Callable[[str], None] | None) -> Fitted:
        self.steps, self.seconds, self.show = steps or math.inf, seconds or math.inf, note is not None
        limited, layout = bool(steps or seconds), self.new or self.pretrained
        assert layout
        windows = Windows(layout.readable(self.whole), layout)
        windows.latest()  # a series that cannot be forecast is refused before training, not after
        places = sample(windows, windows.places(after=self.training))
        if not sum(map(len, places)):
            if self.pretrained:
                return self._as_it_is(self.pretrained)
            raise DataError("too little data: no held-out value has enough history before it")

        best = None
        if self.new:
            trainer = new_trainer(self.new, self.training, note=note)
            interval = min(
                100, max(10, sum(self.training.lengths) // self.new.settings.batch_size)
            )  # small data overfits
            plan = NEW._replace(steps=math.inf if limited else NEW.steps, interval=interval)
            best = self._train(trainer, self._held_out(windows, places), plan)
        if self.pretrained:
            other = Windows(windows.panel, self.pretrained) if best else windows
            rival = self._tune(self._held_out(other, places), best, limited)
            best = rival if not best or processes.largest(rival.kept.score < best.kept.score) else best
        assert best
        return self._finish(best, places)

    def _suits_a_new_network(self) -> bool:
        """Long data does, and so do covariates, which the pretrained network reads as linear effects at best."""
        lengths, given = self.training.lengths or [0], self.given
        needed = max(100, 2 * (given["horizon"] + given["gap"]) + given.get("history", 0))
        long = np.median(lengths) >= LONG_SERIES and sum(lengths) >= LONG_DATA
        covariates = self.whole.covariates
        informed = covariates.past or (covariates.future and sum(lengths) >= FEWEST_TO_TUNE)
        return bool((long or informed) and max(lengths) >= needed and _varies(self.training))

    def _held_out(self, windows: Windows, places: Places) -> HeldOut:
        return HeldOut(windows, places, min(self.periods, default=1))

    def _as_it_is(self, layout: Layout) -> Fitted:
        method = "Used the pretrained network as it is: the data is too short to check it on"
        return Fitted(layout, pretrained.load(layout.settings.device), Calibration(), self.whole, [], method)

    def _tune(self, held_out: HeldOut, other: Candidate | None, limited: bool) -> Candidate:
        layout = held_out.windows.layout
        network = pretrained.load(layout.settings.device)
        plain = Candidate(held_out, network, [Check(0, held_out.score(network))])
        hopeless = other and processes.largest(plain.kept.score > CLOSE * other.kept.score)
        if sum(self.training.lengths) < FEWEST_TO_TUNE or hopeless or self._spent():
            return plain
        windows = Windows(self.training, layout)
        if not len(origins := windows.origins()):
            return plain
        trainer = Trainer(pretrained.load(layout.settings.device), _drawing(windows, origins), layout.settings)
        tuned = self._train(trainer, held_out, TUNING._replace(steps=math.inf) if limited else TUNING, plain.kept)
        return tuned if processes.largest(tuned.kept.score < (1 - LEAST_GAIN) * plain.kept.score) else plain

    def _train(self, trainer: Trainer, held_out: HeldOut, plan: Plan, first: Check | None = None) -> Candidate:
        outcome = self._spend(trainer, held_out.score, plan, 1 - LAST_SHARE, first)
        return Candidate(held_out, outcome.network, outcome.checks)

    def _spend(
        self, trainer: Trainer, score: Callable[[Seq2Seq], float] | None, plan: Plan, share: float, first: Check | None
    ) -> Outcome:
        """Trains within a share of what is left of the limits."""
        plan = plan._replace(steps=min(plan.steps, np.ceil(share * self.steps)), seconds=share * self.seconds)
        with seeded(trainer.settings, processes.rank() + processes.size() * (score is None)):
            outcome = train(trainer, score, plan, self.show, first)
        self.steps -= outcome.checks[-1].step
        self.seconds -= time.monotonic() - outcome.started
        self.interrupted = outcome.interrupted
        return outcome

    def _spent(self) -> bool:
        return bool(processes.largest(self.interrupted or self.steps < 1 or self.seconds <= 0))

    def _finish(self, best: Candidate, places: Places) -> Fitted:
        """The naive forecasts and the bands are judged before the network sees the held-out values."""
        held_out, network, checks = best
        windows, kept = held_out.windows, best.kept
        layout, settings = windows.layout, windows.settings
        errors = held_out.errors(network, [lag for lag in (1, *self.periods) if lag <= windows.history])
        naive = held_out.clearly_better(errors) if self.pretrained and "pretrained" not in self.given else 0
        if not settings.pretrained:
            room = min(CALIBRATED_HORIZONS * settings.horizon, sum(map(len, places)), max(self.whole.lengths) // 4)
            further = Windows(windows.panel, layout, max(settings.horizon, room))
            held_out = self._held_out(further, sample(further, places))
        with seeded(settings):
            calibration = Calibration(held_out.widening(network, naive), naive=naive)

        last = 0
        if kept.step and not self._spent():
            # Half of each batch is from the held-out part, until that has been seen about as often as the rest.
            draw = _drawing(windows, windows.origins(), windows.origins(windows.places(after=self.training)))
            trainer = Trainer(network, draw, replace(settings, learning_rate=settings.learning_rate / 2))
            outcome = self._spend(trainer, None, Plan(math.ceil(kept.step / 3), title="Latest values"), 1, None)
            network, last = outcome.network, outcome.checks[-1].step
        if windows.has_zeros:  # a held-out part has too few rare sales to go by, and one factor cannot overfit
            windows = Windows(windows.panel, layout, COUNTED_STEPS) if settings.pretrained else windows
            everywhere = self._held_out(windows, sample(windows, windows.places()))
            calibration = calibration._replace(frequency=everywhere.frequency(network, calibration))
        method = "Interrupted. " * self.interrupted + _method(layout, checks, kept, last, errors, naive)
        return Fitted(layout, network, calibration, self.whole, checks, method)


def new_layout(given: dict[str, Any], training: Panel, whole: Panel) -> Layout:
    settings = for_new_network(given, training, whole)
    if not _varies(training):
        raise DataError(f"nothing to learn from: {listing(training.tracks)} stayed constant in the training part")
    return Layout.new(settings, training, whole)


def new_trainer(
    layout: Layout, training: Panel, *, fused: bool = True, note: Callable[[str], None] | None = None
) -> Trainer:
    """Of a network with random weights."""
    windows, settings = Windows(training, layout), layout.settings
    if not len(origins := windows.origins()):
        raise DataError("too little data: no stretch of the training part has both a history and a target")
    with seeded(settings):
        network = layout.network(fused=fused).to(settings.device)
    if note:
        shape = -(-settings.history // settings.segment), settings.batch_size, network.encoder.input_size
        with torch.enable_grad():
            note(f"Kernel: {rnnfast.explain(network.encoder, network.head.weight.new_zeros(shape))}")
    return Trainer(network, _drawing(windows, origins), settings)


def _drawing(windows: Windows, *groups: Tensor) -> Callable[[], Batch]:
    """Gives batches of random windows, which the groups of origins share equally."""
    size = windows.settings.batch_size

    def draw() -> Batch:
        counts = ((size + index) // len(groups) for index in range(len(groups)))
        drawn = (torch.randint(len(own), (n,), device=own.device) for own, n in zip(groups, counts, strict=True))
        return windows.gather(torch.cat([own.take(picks) for own, picks in zip(groups, drawn, strict=True)]))

    return draw


def _varies(panel: Panel) -> bool:
    return any(np.nanmin(track.values) < np.nanmax(track.values) for track in panel.tracks.values())


def _method(layout: Layout, checks: list[Check], kept: Check, last: int, errors: dict[int, float], naive: int) -> str:
    """For the user, in a sentence or three."""
    done = "Tuned the pretrained network" if layout.settings.pretrained else "Trained a new network"
    if layout.settings.pretrained and not kept.step:
        text = "Used the pretrained network as it is"
    else:
        text = f"{done}, kept step {kept.step:,} of {checks[-1].step:,} (held-out score {kept.score:.4g}, from "
        text += f"{checks[0].score:.4g})" + f", then took {last:,} steps with the latest values" * bool(last)
    if layout.settings.pretrained and layout.covariates.past:
        text += "; it does not read past covariates"
    names = {lag: "the last value" if lag == 1 else f"the value {lag:,} steps before" for lag in errors if lag}
    rivals = " and ".join(f"{errors[lag]:.3g} for {name}" for lag, name in names.items())
    text += f". Held-out error (MASE): {errors[0]:.3g}, against {rivals}"
    return text + (f". The forecast therefore repeats {names[naive]}, with the network's bands" if naive else "")
