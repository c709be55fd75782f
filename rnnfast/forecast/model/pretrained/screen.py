"""Leaves out of a history what is further from its present than anything that the network has learnt from."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

WILD = 100  # times the range of the other values
APART, RATIO = 10, 4  # how far an earlier level must be: in ranges of the present one, or as a factor
FEWEST_AFTER = 8  # values, and two periods, that make a new level


def screened(history: Tensor, period: int) -> Tensor:
    """(B, T) with NaN for a glitch, and for all that comes before the series moved to a wholly different level."""
    if history.shape[1] <= FEWEST_AFTER:
        return history
    highs, lows = history.nan_to_num(-math.inf), history.nan_to_num(math.inf)
    top, bottom = highs.topk(3).values[:, -1:], lows.topk(3, largest=False).values[:, -1:]
    seen = ~history.isnan()
    after = seen.flip(1).cumsum(1).flip(1)  # values from each step on
    wild = (torch.maximum(history - top, bottom - history) > WILD * (top - bottom)) & (top > bottom)
    wild &= (after > 2) & (after[:, :1] > FEWEST_AFTER)  # the last two may be the start of something

    highs, lows = highs.masked_fill(wild, -math.inf), lows.masked_fill(wild, math.inf)
    high, low = highs.flip(1).cummax(1).values.flip(1)[:, 1:], lows.flip(1).cummin(1).values.flip(1)[:, 1:]
    earlier_high, earlier_low = highs.cummax(1).values[:, :-1], lows.cummin(1).values[:, :-1]
    apart = torch.maximum(earlier_low - high, low - earlier_high) > APART * (high - low)
    apart |= (low > 0) & (earlier_low > 0) & ((earlier_low > RATIO * high) | (low > RATIO * earlier_high))
    apart &= (high > low) & (after[:, 1:] >= max(FEWEST_AFTER, 2 * period))
    return history.masked_fill(wild | F.pad(apart.flip(1).cumsum(1).flip(1) > 0, (0, 1)), torch.nan)
