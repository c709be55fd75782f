"""`python -m rnnfast.forecast.pretraining` makes the weights that the package ships, from simulated series alone."""

import argparse
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from rnnfast.forecast.model.batch import Batch
from rnnfast.forecast.model.network import Seq2Seq
from rnnfast.forecast.model.pretrained import summary
from rnnfast.forecast.model.train import Plan, Trainer, seeded, train
from rnnfast.forecast.pretraining.simulate import KINDS, Kind, Simulator
from rnnfast.forecast.settings import for_pretrained

STEPS, BATCH_SIZE, LEARNING_RATE = 3600, 192, 6e-3
TARGETS = 12  # of each window, out of all its steps ahead
POOL, PASSES = 2**16, 3  # windows that are simulated at a time, and how often each is learnt from
DRAWN_VALUES = 2**17  # in one call of the simulator


def windows(rng: np.random.Generator, kind: Kind, most: int) -> Batch:
    """Up to `most` of one kind, about equally long."""
    periods = (round(math.exp(rng.uniform(math.log(2), math.log(100)))),) if kind.periods == (0,) else kind.periods
    length, ahead = round(rng.uniform(*np.sqrt(kind.lengths)) ** 2), kind.horizon
    count, fine = min(most, DRAWN_VALUES // (length + ahead)), kind.year > 12
    covariates = int(rng.integers(1, 4)) * (rng.random() < (0.3 if fine else 0.06))
    zeros = rng.random() < (0.3 if fine else 0.07)
    values, known = Simulator(rng, count, length + ahead, periods, kind.year).draw(covariates, zeros)

    history = values[:, :length]
    history[np.arange(length) < rng.uniform(0, 0.3 * length, (count, 1)) - 1] = np.nan
    # Near leads are drawn more often than far ones, as they are asked for more often.
    places = (np.arange(TARGETS) + rng.random((count, TARGETS))) / TARGETS
    leads = (4 * (1 + ahead / 4) ** places - 3).astype(int)
    later = np.arange(count)[:, None], length - 1 + leads
    floored = np.where(history < 0, 1, 0).sum(1, keepdims=True) == 0
    parts = history, values[later], leads, known[:, :length], known[later], floored
    usable = ~np.isnan(history[:, -1])  # as a forecast starts from a value
    cut = summary.Cut(*(torch.from_numpy(part[usable]) for part in parts))
    return summary.summarise(cut, periods, summary.LEADS[-1], zeros=bool((cut.history == 0).any()))


def pool(rng: np.random.Generator, size: int) -> Batch:
    """About `size` windows, with each kind's share."""
    parts = []
    for kind in KINDS:
        wanted = round(kind.share * size)
        while wanted >= 8:
            parts.append(windows(rng, kind, min(wanted, max(32, round(kind.share * size / 12)), 512)))
            wanted -= len(parts[-1].history)
    return tree_map(lambda *tensors: torch.cat(tensors), *parts)


def batches(rng: np.random.Generator, size: int) -> Iterator[Batch]:
    while True:
        drawn = pool(rng, size)
        for _ in range(PASSES):
            for rows in torch.randperm(len(drawn.history)).split(BATCH_SIZE)[:-1]:
                yield tree_map(lambda tensor, rows=rows: tensor.index_select(0, rows), drawn)


class Orthogonal(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024): momentum, with its singular values made equal.

    Torch's own works in bfloat16, which takes longer than the rest of a step on a CPU without instructions for it.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float) -> None:
        super().__init__(matrices, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix)).lerp_(matrix.grad, 0.05)
            update = matrix.grad.lerp(momentum, 0.95)
            tall = len(update) > update.shape[1]
            update = (update.T if tall else update) / (update.norm() + 1e-12)
            for _ in range(5):  # Newton-Schulz
                gram = update @ update.T
                update = torch.addmm(
                    update, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), update, beta=3.4445
                )
            rate = group["lr"]
            matrix.mul_(1 - 0.02 * rate).sub_(update.T if tall else update, alpha=rate * 0.2 * max(matrix.shape) ** 0.5)


def pretrain(steps: int, seed: int) -> Seq2Seq:
    settings = for_pretrained({"horizon": 1, "gap": 0, "batch_size": BATCH_SIZE, "device": "cpu", "seed": seed}, ())
    rng, size = np.random.default_rng(seed), min(POOL, max(2**11, steps * BATCH_SIZE // PASSES))
    with seeded(settings):
        network, held_out = summary.network(), pool(rng, min(size, 2**12))
        for parameter in network.head.parameters():  # so that it starts as the last value and the season
            torch.nn.init.zeros_(parameter)
        inner = {name: p for name, p in network.named_parameters() if p.dim() == 2 and not name.startswith("head")}
        others = [parameter for name, parameter in network.named_parameters() if name not in inner]
        optimisers = [Orthogonal(inner.values(), LEARNING_RATE), torch.optim.Adam(others, LEARNING_RATE, fused=True)]
        drawn, counter = batches(rng, size), itertools.count(1)

        def draw() -> Batch:
            step = next(counter)
            for optimiser in optimisers:
                optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(step / 50, 1.01 - step / steps)
            return next(drawn)

        @torch.no_grad()
        def score(network: Seq2Seq) -> float:
            return float(held_out.loss(held_out.outputs(network)))

        plan = Plan(steps, interval=max(1, steps // 10), title="Pretraining")
        return train(Trainer(network, draw, settings, optimisers), score, plan, show=True).network


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m rnnfast.forecast.pretraining", description=__doc__)
    parser.add_argument("out", type=Path, help="the safetensors file to write")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)  # the order of sums depends on the number of threads
    safetensors.torch.save_file(pretrain(args.steps, args.seed).state_dict(), args.out)


if __name__ == "__main__":
    main()
