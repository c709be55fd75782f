"""Windows as a new network reads them: the values themselves, centred and scaled. Shape letters are `windows`'."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rnnfast.forecast.data.panel import Track
from rnnfast.forecast.model.batch import Batch
from rnnfast.forecast.model.distribution import Units
from rnnfast.forecast.model.layout import Layout

# A flat window's scale is this share of the series' pace. Without it, the first rain after a dry spell is an error of
# any size at all.
SCALE_FLOOR = 0.4
VALUE_BOUND = 1000  # in scales. A target this far off is a glitch
COVARIATE_BOUND = 10  # in standard deviations, so that one wild value cannot saturate the gates


def columns(track: Track, layout: Layout, name: Hashable) -> dict[str, np.ndarray]:
    """What `gather` needs at each step of a series, beside its values."""
    if layout.settings.scaling == "global":
        centre, scale = (np.full(len(track.values), moment) for moment in layout.moments_of(name)[:2])
        return {"centre": centre, "scale": scale}
    # Padding is flat, so a window that has some would understate its spread.
    least, short = np.zeros(len(track.values)), slice(layout.settings.history - 1)
    if layout.context < layout.settings.history:
        least[short] = pd.Series(track.filled[short]).expanding().std(ddof=0).to_numpy()
    flat = SCALE_FLOOR * track.pace
    return {"least": np.maximum(least, flat) if layout.legacy else least, "flat": flat}


def gather(tables: dict[str, Tensor], origins: Tensor, layout: Layout, horizon: int, zeros: bool) -> Batch:
    """A missing value is replaced by the one before it. `zeros` says whether any zero needs a chance of its own."""
    history, gap = layout.settings.history, layout.settings.gap
    firsts, steps = origins - (history - 1), history + gap + horizon

    def runs(kind: str, starts: Tensor, length: int) -> Tensor:
        """(B, length, columns). Each window is one contiguous copy."""
        return tables[kind].unfold(0, length, 1).mT.index_select(0, starts)

    def known(kind: str) -> Tensor:
        run = runs(kind, firsts, steps)
        return torch.cat([run[:, :history], run[:, history + gap :]], dim=1) if gap else run

    def centred(run: Tensor) -> Tensor:
        run -= run[:, :history].nanmean(1, keepdim=True)
        return run.nan_to_num_().clamp_(-COVARIATE_BOUND, COVARIATE_BOUND).float()

    window, floored = runs("values", firsts, steps), runs("floored", origins, 1) & (not layout.legacy)
    some, zero = torch.zeros_like(floored), window.new_zeros(len(window), horizon, 1, dtype=torch.float32)
    if layout.settings.scaling == "global":
        centre, scale = runs("centre", origins, 1), runs("scale", origins, 1)
        window -= centre
    else:
        if zeros:
            some = (window[:, :history] == 0).any(1, keepdim=True) & floored
            zero = ((window[:, history + gap :] <= 0) & some).float()
        centre = window[:, history - 1 : history].clone()
        past = window.sub_(centre)[:, :history]
        scale = (past - past.mean(1, keepdim=True)).abs_().mean(1, keepdim=True).maximum(runs("least", origins, 1))
        scale = scale.where(scale > 0, runs("flat", origins, 1))
    varies = scale > 0
    scaled = window.mul_(torch.where(varies, scale.reciprocal(), 0)).clamp_(-VALUE_BOUND, VALUE_BOUND).float()
    target = scaled[:, history + gap :]
    weight = runs("seen", origins + (gap + 1), horizon).mul_(varies & (target.abs() < VALUE_BOUND))

    behind = [centred(runs("past", firsts, history))] if "past" in tables else []
    if layout.marks_missing:
        behind.append(1 - runs("seen", firsts, history))
    covariates = {"past": torch.cat(behind, dim=2)} if behind else {}
    if "future" in tables:
        covariates["future"] = centred(known("future"))
    if "calendar" in tables:
        covariates["calendar"] = known("calendar")
    units = Units(centre, scale, torch.zeros_like(scale), floored, some)
    return Batch(scaled[:, :history], covariates, target, weight, zero.expand_as(target), units)
