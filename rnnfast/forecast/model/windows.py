"""Scaled windows, gathered from the series when they are asked for, so that memory follows the data.

Shape letters: B windows, T steps of history, F steps forecast, N series in a window (1 unless the model is joint).
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rnnfast.forecast.data.panel import Panel
from rnnfast.forecast.data.spacing import phases
from rnnfast.forecast.errors import DataError, listing, show
from rnnfast.forecast.limits import check_rows, check_size
from rnnfast.forecast.model.layout import Layout

# A window's scale is at least this share of the series' pace. Without it, the first rain after a dry
# spell is an error of any size at all.
SCALE_FLOOR = 0.4
VALUE_BOUND = 1000  # in scales. A target this far off is a glitch, whose square would drown every other gradient
COVARIATE_BOUND = 10  # in standard deviations, so that one wild value cannot saturate the gates
BATCH_VALUES = 2**21  # bounds the inputs and hidden states of a batch outside training


class Batch(NamedTuple):
    """A value in the data's units is `centre + scale * value`."""

    history: Tensor  # (B, T, N), with a missing value replaced by the one before it
    target: Tensor  # (B, F, N), filled likewise
    weight: Tensor  # (B, F, N); 1 where the target counts, and 0 where it is missing or wild, or the scale is 0
    centre: Tensor  # (B, 1, N) float64
    scale: Tensor  # (B, 1, N) float64; 0 for a series that has never changed
    covariates: dict[str, Tensor]  # as `Seq2Seq` takes them


class Span(NamedTuple):
    """Series that share their windows: the step `start` of the panel is the row `row` of the table."""

    names: tuple[Hashable, ...]
    row: int
    start: int
    stop: int
    times: pd.Index  # from `start` to the end of a forecast made at `stop`


class Windows:
    """A panel's series end to end in one table. A window is named by its origin: the row of its last history step."""

    def __init__(self, panel: Panel, layout: Layout, horizon: int | None = None) -> None:
        self.panel, self.layout, self.settings = panel, layout, layout.settings
        self.horizon = horizon or self.settings.horizon
        history, ahead = self.settings.history, self.settings.gap + self.horizon
        check_size("rows in a result", len(panel.tracks) * ahead, "use a shorter horizon or fewer series")
        padding = len(panel.tracks) * max(0, history - layout.context)
        check_size("values in the data", padding, "use a shorter history or fewer series")

        blocks, self.spans, row = [], [], 0
        for names in layout.groups(panel):
            tracks = [panel.tracks[name] for name in names]
            start, last = max(track.start for track in tracks), max(tracks, key=lambda track: track.stop)
            later = panel.spacing.after(last.times[-1], np.arange(1, ahead + 1))
            # Padding keeps every window inside its own series.
            pad = max(0, history - min(layout.context, last.stop - start))
            span = Span(names, row + pad, start, last.stop, last.times[start - last.start :].append(later))
            blocks.append({kind: np.pad(part, ((pad, 0), (0, 0)), "edge") for kind, part in self._rows(span).items()})
            self.spans.append(span)
            row += pad + len(span.times)
        tables = {kind: np.concatenate([block[kind] for block in blocks]) for kind in blocks[0]}
        self._seen = tables["seen"].sum(axis=1) > 0
        # Values stay float64 until they are centred: float32 would flatten a meter reading of 1e9 that moves by 1.
        self._tables = {kind: torch.from_numpy(rows).to(self.settings.device) for kind, rows in tables.items()}

    def _rows(self, span: Span) -> dict[str, np.ndarray]:
        """Each table's (len(span.times), columns). Only "future" and "calendar" look ahead."""
        covariates, parts = self.layout.covariates, []
        for name in span.names:
            track, moments = self.panel.tracks[name], self.layout.moments_of(name)
            skip, after = span.start - track.start, span.start + len(span.times) - track.stop
            own = {"values": track.filled}
            if self.settings.scaling == "global":
                own["centre"], own["scale"] = (np.full(len(track.values), moment) for moment in moments[:2])
            else:
                own["floor"] = SCALE_FLOOR * track.pace
                # Padding is flat, so a window that has some would understate its spread.
                short = slice(self.settings.history - 1)
                so_far = pd.Series(own["values"][short]).expanding().std(ddof=0).to_numpy()
                own["floor"][short] = np.maximum(own["floor"][short], so_far)
            own = {kind: np.pad(column, (0, after), "edge")[skip:, None] for kind, column in own.items()}
            own["seen"] = np.pad(~np.isnan(track.values), (0, after))[skip:, None].astype(np.float32)
            if covariates.names:
                scaled = track.covariates_at(track.times[:skip].append(span.times))[-len(span.times) :] / moments[2:]
                own["past"], own["future"] = np.hsplit(scaled, [covariates.width(covariates.past)])
            parts.append(own)
        rows = {kind: np.hstack([part[kind] for part in parts]) for kind in parts[0]}
        rows["calendar"] = phases(span.times, self.layout.cycles).astype(np.float32)
        return {kind: part for kind, part in rows.items() if part.size}

    def origins(self, after: Panel | None = None) -> Tensor:
        """The windows that end on an observation and have a target; if given, only targets later than `after`."""
        gap, found = self.settings.gap, []
        counts = self._seen.cumsum()
        for names, row, start, stop, _ in self.spans:
            first = self.layout.context - 1
            if after is not None:
                known = max((after.tracks[name].stop for name in names if name in after.tracks), default=start)
                first = max(first, known - start - gap - 1)
            rows = row + np.arange(first, stop - start)
            found.append(rows[self._seen[rows] & (counts[rows + gap + self.horizon] > counts[rows + gap])])
        return torch.tensor(np.concatenate(found), device=self.settings.device)

    def latest(self) -> list[np.ndarray]:
        """For each span, the place in it of the one origin at which its data ends."""
        for names, _, start, stop, _ in self.spans:
            if early := [name for name in names if self.panel.tracks[name].stop < stop]:
                raise DataError(f"a joint model needs series that end together, and {listing(early)} ended earlier")
            if stop - start < self.layout.context:
                raise DataError(
                    f"too little data: {listing(names)} has {stop - start} steps and the model needs "
                    f"{self.layout.context}; leave it out, or fit with a shorter history"
                )
        return [np.array([span.stop - span.start - 1]) for span in self.spans]

    def check_future(self) -> None:
        """A forecast from the end needs every future covariate at every step."""
        covariates = self.layout.covariates
        for span in self.spans if covariates.future else ():
            times = span.times[-self.horizon :]
            for name in span.names:
                given = pd.DataFrame(self.panel.tracks[name].covariates).reindex(times)
                if (absent := given.iloc[:, covariates.width(covariates.past) :].isna().any(axis=1)).any():
                    raise DataError(
                        f"{listing([name])} lacks a future covariate at {show(absent.idxmax())}; give "
                        f"{listing(covariates.future)} up to {show(times[-1])} in --future (future in predict)"
                    )

    def rolling(self, firsts: dict[Hashable, int], step: int) -> list[np.ndarray]:
        """For each span, the places of the origins of its full windows, whose targets begin at `firsts` or later."""
        gap, found = self.settings.gap, []
        for names, _, start, stop, _ in self.spans:
            first = max(max(firsts[name] for name in names) - start - gap, self.layout.context) - 1
            found.append(range(first, stop - start - gap - self.horizon, step))
        rows = sum(map(len, found)) * self.horizon * self.layout.widths["series"]
        check_rows(rows)
        if not rows:
            raise DataError(
                f"no full window of {self.horizon} steps begins at or after the start; choose an earlier one"
            )
        return [np.array(places, int) for places in found]

    def gather(self, origins: Tensor) -> Batch:
        """The windows at `origins` (B,), without a host sync."""
        history, gap = self.settings.history, self.settings.gap
        firsts, steps = origins - (history - 1), history + gap + self.horizon

        def runs(kind: str, starts: Tensor, length: int) -> Tensor:
            """(B, length, columns). Each window is one contiguous copy."""
            return self._tables[kind].unfold(0, length, 1).mT.index_select(0, starts)

        def known(kind: str) -> Tensor:
            run = runs(kind, firsts, steps)
            return torch.cat([run[:, :history], run[:, history + gap :]], dim=1) if gap else run

        def centred(run: Tensor) -> Tensor:
            run -= run[:, :history].nanmean(1, keepdim=True)
            return run.nan_to_num_().clamp_(-COVARIATE_BOUND, COVARIATE_BOUND).float()

        window = runs("values", firsts, steps)
        if self.settings.scaling == "global":
            centre, scale = runs("centre", origins, 1), runs("scale", origins, 1)
            window -= centre
        else:
            centre = window[:, history - 1 : history].clone()
            past = window.sub_(centre)[:, :history]
            scale = (past - past.mean(1, keepdim=True)).abs_().mean(1, keepdim=True).maximum(runs("floor", origins, 1))
        varies = scale > 0
        scaled = window.mul_(torch.where(varies, scale.reciprocal(), 0)).clamp_(-VALUE_BOUND, VALUE_BOUND).float()
        target = scaled[:, history + gap :]
        weight = runs("seen", origins + (gap + 1), self.horizon).mul_(varies & (target.abs() < VALUE_BOUND))

        behind = [centred(runs("past", firsts, history))] if "past" in self._tables else []
        if self.layout.marks_missing:
            behind.append(1 - runs("seen", firsts, history))
        covariates = {"past": torch.cat(behind, dim=2)} if behind else {}
        if "future" in self._tables:
            covariates["future"] = centred(known("future"))
        if "calendar" in self._tables:
            covariates["calendar"] = known("calendar")
        return Batch(scaled[:, :history], target, weight, centre, scale, covariates)

    def batches(self, origins: Tensor) -> Iterator[Batch]:
        """The windows at `origins` in order, a bounded number at a time."""
        return map(self.gather, origins.split(max(1, BATCH_VALUES // self.layout.window_size(self.horizon))))


def spread(origins: Tensor, most: int) -> Tensor:
    """At most `most` of the origins, the same ones every time. An even stride could lock on to the season."""
    chosen = np.random.default_rng(0).permutation(len(origins))[:most]
    return origins[torch.tensor(np.sort(chosen), device=origins.device)]
