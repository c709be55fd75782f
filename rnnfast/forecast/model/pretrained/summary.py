"""A window of any length, step and unit as the pretrained network reads it.

The size of the values and whether they are zero are modelled apart. Each loses its seasons and the effect of its
covariates, and what remains is read on a clock that slows with age: the last steps singly, and older ones in blocks.
Shape letters: B windows, T steps of history, F steps forecast, K covariates.
"""

import bisect
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rnnfast.forecast.model.batch import Batch, Blend
from rnnfast.forecast.model.distribution import OUTPUTS, Units, compress
from rnnfast.forecast.model.network import Seq2Seq
from rnnfast.forecast.model.pretrained.decompose import TINY, Parts, decompose, mean
from rnnfast.forecast.settings import PRETRAINED

BLOCKS = (*[1] * 26, 2, 2, 3, 4, 5, 7, 10, 14, 20, 30, 50, 90, 170, 340)  # steps in each, the latest first
LEADS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 24, 34, 50, 80, 140, 280, 640)  # steps ahead of each decoder step
BOUND = 1e4  # in usual changes. A value this far off is a glitch
FEWEST_CONSTANT = 8  # equal values that make a series constant


class Cut(NamedTuple):
    """Windows in the data's units, with NaN for what is missing."""

    history: Tensor  # (B, T) float64
    target: Tensor  # (B, F) float64
    leads: Tensor  # (1 or B, F): how many steps after the history each target is
    behind: Tensor  # (B, T, K): the covariates that are known in advance
    ahead: Tensor  # (B, F, K)
    floored: Tensor  # (B, 1): whether the series has never been negative


def network(*, fused: bool = True) -> Seq2Seq:
    """With the widths of `summarise`, and random weights."""
    terms = 24 + 7 + 5
    return Seq2Seq(
        1,
        PRETRAINED["hidden_size"],
        past=8,
        future=39,
        outputs=OUTPUTS + terms,
        feedback=False,
        bridge_dropout=0,
        fused=fused,
    ).float()


def summarise(cut: Cut, periods: Sequence[int], furthest: int, zeros: bool) -> Batch:
    """`furthest` bounds the leads. Without `zeros` no history may have one, and the work on them is saved."""
    present = ~cut.history.isnan()
    zero = (cut.history == 0) & cut.floored
    sized = present & ~zero
    some, top = zero.any(1, keepdim=True), cut.history.nan_to_num().amax(1, keepdim=True)
    knee = 2 * top * (cut.floored & _multiplies(cut.history.where(sized, torch.nan) / top, periods, some))
    values, anchor, unit = _normalised(compress(cut.history, knee), sized, knee > 0)
    behind, ahead = _ranged(cut.behind, cut.ahead, present)
    weight, times = sized.float(), cut.leads - 1

    parts = decompose(values, weight, behind, periods, robust=True)
    rest = _filled(parts.rest, sized)
    level, begun = rest[:, -1:], weight.cummax(1)[0]
    ages = torch.arange(values.shape[1] - 1, -1, -1, device=values.device)
    recency = 1 / (1 + ages / 32)
    changes = F.pad(rest.diff(dim=1), (1, 0))
    moved = weight * F.pad(begun[:, :-1], (1, 0))
    step = mean(changes.abs().clamp(max=8), moved * recency).clamp(min=0.01).where(moved.amax(1, True) > 0, 1)
    rest, changes, scale = (rest - level) / step, changes / step, unit * step
    relative = (scale * (knee > 0)).float()  # the size of a step as a share of the value, where that is constant
    share = (scale / anchor.where(knee == 0, 1)).nan_to_num().float().clamp(1e-4, 10)

    short, long, effect = parts.short.at(times), parts.long.at(times), parts.effect(ahead)
    pattern = short.smooth + long.smooth + effect
    before = parts.short.at(-1 - ages[None, -sum(BLOCKS) :])
    quiet = F.pad((-2 * before.noise).exp(), (len(ages) - before.noise.shape[1], 0), value=1)
    trends, slopes = _trends(rest, weight * quiet, cut.leads.float(), relative)
    sizes = [season.profiles[:, 0].square().mean(1, True).sqrt() / step for season in (parts.short, parts.long)]
    seasonal = []
    for season, later, size, kept in zip((parts.short, parts.long), (short, long), sizes, (4, 2), strict=True):
        # A profile's value at the origin is a term too: a series without noise goes on from its last value as it is.
        now, damping = season.at(times.new_full((1, 1), -1)), (1 + size / 2).rsqrt()
        seasonal += [(later.smooth - now.smooth) * damping, *later[1:4], now.smooth * damping, *now[1:kept]]
    change = (effect - parts.effect(mean(behind, (weight * recency)[..., None]))) / step
    median = [*(_tamed(term / step) for term in seasonal), _tamed(change), *trends]
    swing = torch.asinh((short.smooth + long.smooth + change * step) / step * share.clamp(max=1) * cut.floored)
    width = [short.noise, long.noise, swing, torch.asinh(change.abs()) / 2, short.unseen]

    occurrence = decompose(zero.float(), present.float(), behind, periods, robust=False) if zeros else None
    odds, chances = _chances(occurrence, zero, present, ahead, times)
    chances = [*chances, swing * some]

    blocks = _blocks(rest, changes, weight, present.float(), [before.smooth / step, before.recent / step, before.noise])
    count = weight.sum(1, keepdim=True)
    facts = [
        parts.short.evidence,
        parts.long.evidence,
        *(torch.asinh(size) / 2 for size in sizes),
        torch.asinh(parts.explained),
        step.log() / 2,
        (knee > 0).float(),
        cut.floored.float(),
        (share.log() / 2 + 1.5) * cut.floored,
        count.log1p() / 2 - 2,
        2 / (1 + count),
        some.float(),
        odds / 3,
        *slopes,
        *_roughness(rest, weight, recency),
        mean(changes.sign(), moved * recency),
        *_shape(rest, weight * recency),
    ]
    steps = min(len(LEADS), bisect.bisect_left(LEADS, furthest) + 1)
    clock, leads = _clock(values.device)
    facts_in_time = torch.cat(facts, dim=1)[:, None].expand(-1, len(BLOCKS) + steps, -1)
    future = torch.cat([facts_in_time, clock[: len(BLOCKS) + steps].expand(len(values), -1, -1)], dim=2)

    # Past the last decoder step, errors are taken to grow as a random walk's do.
    distance = cut.leads.float().log()
    growth = (0.25 * distance + 0.25 * F.relu(distance - math.log(LEADS[-1]))).expand_as(pattern)
    start = torch.stack([odds.expand_as(pattern), growth], dim=2)
    terms = (torch.stack([term.expand_as(pattern) for term in group], dim=2) for group in (median, chances, width))
    blend = Blend(_between(distance, leads[:steps]).expand(len(values), -1, -1), start, *terms)

    centre = anchor + unit * (level + pattern)
    is_zero = (cut.target <= 0) & some
    lowest = (knee * anchor.exp() / 100).where(knee > 0, -math.inf)  # what a first zero counts as
    target = (compress(cut.target.where(cut.target > 0, cut.target.maximum(lowest)), knee) - centre) / scale
    counts = (target.abs() < BOUND) | is_zero
    units = Units(*(part[..., None] for part in (centre, scale, knee, cut.floored, some)))
    target, counts, is_zero = (
        part.float()[..., None] for part in (target.where(counts & ~is_zero, 0), counts, is_zero)
    )
    return Batch(blocks[..., :1], {"past": blocks[..., 1:], "future": future}, target, counts, is_zero, units, blend)


def _multiplies(values: Tensor, periods: Sequence[int], zeros: Tensor) -> Tensor:
    """(B, 1): whether positive values are to be read in logs, by which reading makes their changes more likely.

    A near tie goes to logs, except among `zeros`: the mean of a few sales is easily overstated from their logs.
    """
    values = F.pad(values[:, -max(256, 4 * sum(periods[:1])) :], (1, 0), value=torch.nan)
    both = torch.stack([values, values.log()])
    errors = both.diff(dim=2)
    if periods:
        errors = errors - F.pad(errors, (periods[0], 0), value=torch.nan)[..., : -periods[0]]
    plain, logged = (errors - errors.nanmean(2, keepdim=True)).abs().nanmean(2, keepdim=True).log()
    counted = ~errors[0].isnan()
    gain = plain - logged - both[1, :, 1:].where(counted, torch.nan).nanmean(1, keepdim=True)
    count = counted.sum(1, keepdim=True)
    return torch.where(zeros, gain > 0.1 + 4 / count, ~((gain < -0.02 - 1 / count) & (count > 3)))


def _normalised(values: Tensor, seen: Tensor, logged: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The values less the last one, in float32 and in units of their usual change; and that value and unit."""
    filled = _filled(values, seen)
    anchor = filled[:, -1:]
    values, sizes = filled - anchor, filled.diff(dim=1).abs()
    # A geometric mean, which one wild value hardly shifts. The median keeps rounding errors from ruling it.
    moves = (sizes > 0).any(1, keepdim=True)
    usual = mean(sizes.clamp(min=1e-300).log(), sizes > 0).exp() * 1.5
    usual = usual.maximum(values.abs().where(seen, torch.nan).nanmedian(1, keepdim=True)[0] / 300)
    guess = 0.1 * anchor.abs().where(~logged, 1) * (seen.sum(1, keepdim=True) < FEWEST_CONSTANT)
    unit = usual.where(moves, guess)
    return (values / unit).nan_to_num().clamp(-BOUND, BOUND).float(), anchor, unit


def _filled(values: Tensor, seen: Tensor) -> Tensor:
    """A missing value repeats the one before it, or else the first one; 0 if there are none."""
    places = (torch.arange(values.shape[1], device=values.device) * seen).cummax(1)[0]
    return values.where(seen, 0).gather(1, places.maximum(seen.byte().argmax(1, keepdim=True)))


def _ranged(behind: Tensor, ahead: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """Each covariate about its mean, over its range in the history. One that has not varied there is 0."""
    known = present[..., None] & ~behind.isnan()
    middle = mean(behind.where(known, 0), known)
    behind = (behind - middle).where(known, 0)
    size = behind.amax(1, keepdim=True) - behind.amin(1, keepdim=True)
    factor = (1 / size).where(size > 0, 0)
    return (behind * factor).float(), ((ahead - middle) * factor).nan_to_num().clamp(-3, 3).float()


def _tamed(term: Tensor) -> Tensor:
    """So that the weight on a term that is far off need not be exactly zero."""
    return 4 * torch.asinh(term / 4)


def _trends(rest: Tensor, weight: Tensor, leads: Tensor, relative: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Levels to return to and slopes to follow, as terms of the median; and the slopes, as facts."""
    ages = torch.arange(rest.shape[1] - 1, -1, -1, device=rest.device, dtype=rest.dtype)
    span = ((weight > 0) * ages).amax(1, keepdim=True).clamp(min=1)
    terms, slopes = [F.pad(rest, (2, 0), "replicate")[:, -3:].median(1, keepdim=True)[0]], []
    for memory in 2, 6, 24, 150:
        shares = weight * (-ages / memory).clamp(min=-30).exp()
        level, offsets = mean(rest, shares), mean(ages.expand_as(rest), shares) - ages
        if memory > 2:
            slopes.append(mean(offsets * (rest - level), shares) / (mean(offsets.square(), shares) + 1))
            terms.append(_tamed(slopes[-1] * leads / (1 + leads / (4 * span.clamp(max=memory)))) / 2)
        terms.append(_tamed(level) / 2)
    # The mean change so far, continued as a line in the data's own units.
    drift, damped = -rest[:, :1] / span, leads / (1 + leads / (8 * span)) / (1 + 6 / span**2)
    share = -torch.expm1((rest[:, :1] * relative).clamp(max=3)) / span * damped
    line = share.clamp(min=-0.6).log1p() / (relative + TINY)
    terms.append(line.where(relative > 0, drift * damped))
    return terms, [torch.asinh(2 * slope) for slope in (*slopes, drift)]


def _roughness(rest: Tensor, weight: Tensor, recency: Tensor) -> list[Tensor]:
    """How the size of a change grows with its lag: not at all for noise, and in step with it for a trend."""
    found = []
    for lag in 1, 2, 4, 12, 48:
        pairs = weight[:, lag:] * weight[:, :-lag] * recency[lag:]
        size = mean(torch.asinh((rest[:, lag:] - rest[:, :-lag]).abs()), pairs)
        found.append((size - 0.75) * (pairs.sum(1, keepdim=True) > 0))
    return found


def _shape(rest: Tensor, weight: Tensor) -> list[Tensor]:
    """How the values lie about their mean: how far, how often above it, and how far at the most on either side."""
    deviations = (rest - mean(rest, weight)) * (weight > 0)
    extremes = (torch.asinh(side.amax(1, keepdim=True)) / 2 for side in (deviations, -deviations))
    return [torch.asinh(mean(deviations.abs(), weight)), 3 * mean(deviations.tanh(), weight), *extremes]


def _chances(
    parts: Parts | None, zero: Tensor, present: Tensor, ahead: Tensor, times: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The logit of a zero over the whole history, and how other estimates differ from it."""
    nothing = zero.new_zeros(len(zero), 1, dtype=torch.float32)
    if parts is None:
        return nothing, [nothing] * 6
    ages, some = torch.arange(zero.shape[1] - 1, -1, -1, device=zero.device), zero.any(1, keepdim=True)

    def rate(values: Tensor, memory: float, prior: Tensor | float) -> Tensor:
        shares = present * (-ages / memory).clamp(min=-30).exp()
        return ((values * shares).sum(1, keepdim=True) + prior / 2) / (shares.sum(1, keepdim=True) + 0.5)

    usual = rate(zero, 400, 0.5)
    short, long, level = parts.short.at(times), parts.long.at(times), rate(parts.rest, 100, usual)
    smooth = level + short.smooth + long.smooth + parts.effect(ahead)
    rough = smooth + short.rough + long.rough
    others = [*(rate(parts.rest, memory, usual) for memory in (3, 12, 50)), smooth, rough, rough + short.recent]
    return usual.logit() * some, [(other.logit(0.01) - usual.logit(0.01)) * some for other in others]


def _blocks(rest: Tensor, changes: Tensor, weight: Tensor, present: Tensor, seasonal: list[Tensor]) -> Tensor:
    """(B, len(BLOCKS), 9): the encoder's input."""
    length = seasonal[0].shape[1]
    members, sizes = _members(rest.device)
    rest, changes, weight, present = (part[:, -length:] for part in (rest, changes, weight, present))
    rows = torch.stack([rest, changes, changes.abs(), *seasonal], dim=1) * weight[:, None]
    sums = torch.cat([rows, weight[:, None], present[:, None]], dim=1) @ members[-length:]
    level, change, size, profile, recent, noise, count, seen = sums.unbind(1)
    some = count.clamp(min=1)
    soft = [level / some / 3, change / some.sqrt(), size / some, profile / some / 2, recent / some, noise / some]
    hard = [count / sizes, (seen - count) / sizes, (seen > 0).float()]
    return torch.cat([torch.stack(soft, dim=2).asinh(), torch.stack(hard, dim=2)], dim=2)


def _between(distance: Tensor, leads: Tensor) -> Tensor:
    """(..., decoder steps): the weights that interpolate between the logs `leads`, and hold the last beyond them."""
    passed = ((distance[..., None] - leads[:-1]) / leads.diff()).clamp(0, 1)
    return F.pad(passed, (1, 0), value=1) - F.pad(passed, (0, 1))


@functools.cache
def _members(device: torch.device) -> tuple[Tensor, Tensor]:
    """(sum(BLOCKS), len(BLOCKS)): which block each step is in, the oldest first; and the blocks' sizes."""
    members = torch.tensor(np.eye(len(BLOCKS), dtype=np.float32).repeat(BLOCKS[::-1], axis=0), device=device)
    return members, members.sum(0)


@functools.cache
def _clock(device: torch.device) -> tuple[Tensor, Tensor]:
    """Each recurrent step's distance from the origin and from the step before it, in logs; and the leads' logs."""
    distances, strides = np.r_[np.cumsum(BLOCKS)[::-1], LEADS], np.r_[BLOCKS[::-1], np.diff(LEADS, prepend=0)]
    clock = torch.tensor(np.log([distances, strides]).T, dtype=torch.float32, device=device)
    return clock / 2 - clock.new_tensor([1, 0]), clock[len(BLOCKS) :, 0]
