"""Windows as a network takes them, and how its outputs become a spread and a loss."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rnnfast.forecast.model.distribution import OUTPUTS, Spread, Units
from rnnfast.forecast.model.network import Seq2Seq, gaussian_loss


class Blend(NamedTuple):
    """The pretrained network does not draw a forecast point by point: it weighs simple ones.

    Its decoder takes a step for each of a few distances ahead, and the weights are interpolated between those.
    """

    between: Tensor  # (B, F, decoder steps)
    start: Tensor  # (B, F, 2): the logit of zero and the log width, before the network has its say
    median: Tensor  # (B, F, _), and likewise the next two: the terms that the network weighs
    zero: Tensor
    width: Tensor

    def spread(self, outputs: Tensor) -> Spread:
        """From (B, decoder steps, 1, _)."""
        terms = self.median, self.zero, self.width
        own, *weights = (self.between @ outputs[:, :, 0]).split([OUTPUTS, *(term.shape[2] for term in terms)], dim=2)
        median, zero, width = ((term * weight).sum(2) for term, weight in zip(terms, weights, strict=True))
        spread = Spread.of((own + F.pad(torch.stack([zero, width], 2) + self.start, (1, OUTPUTS - 3)))[:, :, None])
        return spread._replace(median=median[..., None] + spread.median * spread.width.detach())


class Batch(NamedTuple):
    history: Tensor  # (B, T, N)
    covariates: dict[str, Tensor]  # as `Seq2Seq` takes them
    target: Tensor  # (B, F, N), scaled
    weight: Tensor  # (B, F, N); 1 where the target counts, and 0 where it is missing or wild, or the scale is 0
    zero: Tensor  # (B, F, N); 1 where the target is a zero that has a chance of its own
    units: Units
    blend: Blend | None = None

    def outputs(self, network: nn.Module, *, teach: bool = False) -> tuple[Tensor, ...]:
        steps = self.blend.between.shape[2] if self.blend else self.target.shape[1]
        return network(self.history, steps, self.target if teach else None, **self.covariates)

    def spread(self, outputs: tuple[Tensor, ...]) -> Spread:
        if len(outputs) == 2:
            return Spread.normal(outputs[0], torch.exp(-outputs[1] / 2))
        stacked = torch.stack(outputs, dim=3)
        return self.blend.spread(stacked) if self.blend else Spread.of(stacked)

    @torch.no_grad()
    def predict(self, network: Seq2Seq, samples: int) -> Spread:
        """The mean of `samples` passes with dropout, widened by how their medians differ; for 0, one pass without."""
        if not samples or self.blend:  # the pretrained network has no dropout
            return self.spread(self.outputs(network))
        if network.outputs == 2:
            mean, variance = network.predict(self.history, self.target.shape[1], samples, **self.covariates)
            return Spread.normal(mean, variance.sqrt())
        mean, scatter = network.sample(lambda: torch.stack(self.outputs(network)), samples)
        spread = self.spread(mean.unbind())
        return spread._replace(slopes=(spread.slopes.square() + scatter[0, ..., None]).sqrt())

    def loss(self, outputs: tuple[Tensor, ...]) -> Tensor:
        """The pinball loss in units of the forecast's own width, so that a clean series counts as a noisy one does.

        That width takes no gradient. Under a likelihood it would, and would grow to explain a rare event away.
        """
        count = self.weight.sum().clamp(min=1)
        if len(outputs) == 2:
            return (gaussian_loss(outputs[0], outputs[1], self.target) * self.weight).sum() / count
        spread = self.spread(outputs)
        width = spread.width.detach()
        # A new network has yet to find out what a flag means, so its steps share one unit.
        unit = width if self.blend else width.mean(1, keepdim=True)
        size = 4 * spread.pinball(self.target) / unit + unit.log()  # the constant makes the loss fall as it learns
        chance = F.binary_cross_entropy_with_logits(spread.zero, self.zero, reduction="none") * self.units.zeros
        # Where sales are rare, each must teach more about their size.
        rarity = (1.01 - spread.zero.detach().sigmoid() * self.units.zeros).rsqrt()
        return ((size * (1 - self.zero) * rarity + 2 * chance) * self.weight).sum() / count
