"""What a network says about each value: a chance of zero, and otherwise a quantile function.

That function is piecewise linear in the normal score z, with a slope between each two of `BENDS`. Equal slopes make a
normal distribution, and unequal ones make skew and heavy tails.
"""

import functools
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

SHARES = (0.025, 0.1, 0.3, 0.5, 0.7, 0.9, 0.975)  # the quantiles that training fits
EMPHASIS = (2.0, 1.2, 1.0, 2.0, 1.0, 1.2, 2.0)  # the tails' pinball loss is small, and the median matters most
BENDS = (-math.inf, *map(NormalDist().inv_cdf, SHARES[1:-1]), math.inf)
SLOPES = len(BENDS) - 1
OUTPUTS = 3 + SLOPES  # the median, the logit of zero, a log width, and each slope's log ratio to that width


class Spread(NamedTuple):
    """In a window's scaled units."""

    median: Tensor  # (B, F, N), given that the value is not zero
    slopes: Tensor  # (B, F, N, SLOPES)
    zero: Tensor  # (B, F, N), the logit of the chance of zero

    @classmethod
    def of(cls, outputs: Tensor) -> "Spread":
        """From (B, F, N, OUTPUTS)."""
        median, zero, width, ratios = outputs.split([1, 1, 1, SLOPES], dim=-1)
        return cls(median[..., 0], (width + ratios).clamp(-12, 10).exp(), zero[..., 0])

    @classmethod
    def normal(cls, mean: Tensor, std: Tensor) -> "Spread":
        return cls(mean, std[..., None].expand(*std.shape, SLOPES), torch.zeros_like(mean))

    @property
    def width(self) -> Tensor:
        """The standard deviation, if the distribution is normal."""
        return self.slopes.mean(-1)

    def at(self, scores: Tensor) -> Tensor:
        """(B, F, N, Q): the values at the normal scores (Q,)."""
        return self.median[..., None] + self.slopes @ _runs(scores).T

    def pinball(self, target: Tensor) -> Tensor:
        """(B, F, N): the loss that each quantile of `SHARES` minimises."""
        shares, runs, emphasis = _fitted(target.device)
        over = (target - self.median)[..., None] - self.slopes @ runs
        return (F.relu(over) - (1 - shares) * over) @ emphasis


class Units(NamedTuple):
    """How scaled values become the data's: `centre + scale * value`, and then `expand` where there is a `knee`."""

    centre: Tensor  # (B, 1 or F, N) float64
    scale: Tensor  # (B, 1, N) float64; 0 for a series that has never changed
    knee: Tensor  # (B, 1, N) float64; 0 where values are not compressed
    floored: Tensor  # (B, 1, N); whether values stop at zero
    zeros: Tensor  # (B, 1, N); whether zero has a chance of its own


def compress(values: Tensor, knee: Tensor) -> Tensor:
    """A logarithm up to the knee and a line beyond it, so that no forecast grows exponentially for long."""
    ratio = values / knee
    return torch.where(knee > 0, ratio.clamp(max=1).log() + F.relu(ratio - 1), values)


def expand(values: Tensor, knee: Tensor) -> Tensor:
    return torch.where(knee > 0, knee * (values.clamp(max=0).exp() + F.relu(values)), values)


class Distribution(NamedTuple):
    """In the data's units, on the CPU. The fields share their leading dimensions."""

    centre: Tensor
    slopes: Tensor  # (..., SLOPES)
    zero: Tensor  # the chance of it
    knee: Tensor
    floored: Tensor

    @classmethod
    def of(cls, spread: Spread, units: Units) -> "Distribution":
        centre, slopes = units.centre + units.scale * spread.median, units.scale[..., None] * spread.slopes
        zero = spread.zero.double().sigmoid() * units.zeros
        knee, floored = (part.cpu().expand(centre.shape) for part in (units.knee, units.floored))
        return cls(centre.cpu(), slopes.cpu(), zero.cpu(), knee, floored)

    @classmethod
    def joined(cls, parts: Sequence["Distribution"]) -> "Distribution":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def part(self, *index: int | slice) -> "Distribution":
        return Distribution(*(field[index] for field in self))

    def moved(self, values: Tensor) -> "Distribution":
        """Centred on the values, where they are not NaN or a zero that has a chance of its own."""
        centre = compress(values, self.knee)
        return self._replace(centre=centre.where(centre.isfinite() & ((values != 0) | (self.zero == 0)), self.centre))

    def excess(self, values: Tensor, score: float) -> Tensor:
        """Each value's distance from the centre, over that of the normal score `score` on its side; NaN for a zero."""
        below, above = (self.slopes @ _runs(self.slopes.new_tensor([-score, score])).T).unbind(-1)
        off = compress(values, self.knee) - self.centre
        ratio = off / above.where(off > 0, below)
        return ratio.where(ratio.isfinite() & ((values != 0) | (self.zero == 0)), torch.nan)

    def quantile(self, share: float) -> np.ndarray:
        zero = self.zero if self.zero.any() else self.zero.new_zeros(())  # then one normal score serves all
        rest = (share - zero) / (1 - zero)
        scores = torch.special.ndtri(rest.clamp(1e-9, 1 - 1e-9))
        values = self._values(self.centre[..., None] + (self.slopes * _runs(scores)).sum(-1, keepdim=True))
        return values[..., 0].where(rest > 0, 0).numpy()

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation."""
        runs, weights = _nodes()
        values = self._values(self.centre[..., None] + self.slopes @ runs)
        middle = values[..., len(weights) // 2]  # subtracted, so that a constant comes out exactly
        mean = middle + (values - middle[..., None]) @ weights
        variance = (values - mean[..., None]).square() @ weights + self.zero * mean.square().where(self.zero > 0, 0)
        return ((1 - self.zero) * mean).numpy(), ((1 - self.zero) * variance).sqrt().numpy()

    def _values(self, compressed: Tensor) -> Tensor:
        values = expand(compressed, self.knee[..., None]) if self.knee.any() else compressed
        return values.where(~self.floored[..., None] | (values > 0), 0) if self.floored.any() else values


def _runs(scores: Tensor) -> Tensor:
    """(..., SLOPES): how far the way from 0 to each normal score runs along each slope."""
    bends = scores.new_tensor(BENDS)
    return scores[..., None].clamp(bends[:-1], bends[1:]) - bends.new_zeros(()).clamp(bends[:-1], bends[1:])


@functools.cache
def _fitted(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    with torch.inference_mode(False):
        shares, emphasis = torch.tensor([SHARES, EMPHASIS], dtype=torch.float32, device=device)
        return shares, _runs(torch.special.ndtri(shares)).T, emphasis / emphasis.sum()


@functools.cache
def _nodes() -> tuple[Tensor, Tensor]:
    """A rule for integrating over the normal distribution, stretched so that it gives the variance exactly."""
    scores = torch.linspace(-3.3, 3.3, 23, dtype=torch.float64, device="cpu")
    weights = (-scores.square() / 2).softmax(0)
    return _runs(scores / (scores.square() @ weights).sqrt()).T, weights
