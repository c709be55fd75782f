"""Windows, gathered from the series when they are asked for, so that memory follows the data.

Shape letters: B windows, T steps of history, F steps forecast, N series in a window (1 unless the model is joint).
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rnnfast.forecast.data.holidays import count_holidays
from rnnfast.forecast.data.panel import Panel
from rnnfast.forecast.data.spacing import phases
from rnnfast.forecast.errors import DataError, listing, show
from rnnfast.forecast.limits import check_rows, check_size
from rnnfast.forecast.model import scaling
from rnnfast.forecast.model.batch import Batch
from rnnfast.forecast.model.layout import Layout
from rnnfast.forecast.model.pretrained.screen import screened
from rnnfast.forecast.model.pretrained.summary import Cut, summarise
from rnnfast.forecast.settings import FEWEST_STEPS

BATCH_VALUES = 2**21  # bounds the inputs and hidden states of a batch outside training
HOLIDAY_SPREAD = 0.2  # about the standard deviation of a flag on the days that are holidays

Places = list[np.ndarray]  # for each span, steps counted from its start


class Span(NamedTuple):
    """Series that share their windows: the step `start` of the panel is the row `row` of the table."""

    names: tuple[Hashable, ...]
    row: int
    start: int
    stop: int


class Windows:
    """A panel's series end to end in one table. A window is named by its origin: the row of its last history step."""

    def __init__(self, panel: Panel, layout: Layout, horizon: int | None = None) -> None:
        self.panel, self.layout, self.settings = panel, layout, layout.settings
        settings, self.horizon = layout.settings, horizon or layout.settings.horizon
        self.history = min(settings.history, max(panel.lengths)) if settings.pretrained else settings.history
        self._ahead, self.window_size = settings.gap + self.horizon, layout.window_size(self.history, self.horizon)
        check_size("rows in a result", len(panel.tracks) * self._ahead, "use a shorter horizon or fewer series")
        # A new network reads a short history with its first value repeated. The pretrained one is told what is absent.
        padded = 0 if settings.pretrained else self.history
        padding = len(panel.tracks) * max(0, padded - layout.context)
        check_size("values in the data", padding, "use a shorter history or fewer series")

        blocks, self.spans, row = [], [], 0
        for names in layout.groups(panel):
            tracks = [panel.tracks[name] for name in names]
            start, stop = max(track.start for track in tracks), max(track.stop for track in tracks)
            pad = max(0, padded - min(layout.context, stop - start))
            self.spans.append(Span(names, row + pad, start, stop))
            blocks.append({kind: _edged(part, pad, 0) for kind, part in self._rows(self.spans[-1]).items()})
            row += len(blocks[-1]["values"])
        tables = {kind: np.concatenate([block[kind] for block in blocks]) for kind in blocks[0]}
        self._seen = tables["seen"].sum(axis=1) > 0
        self.has_zeros = bool(((tables["values"] == 0) & tables["floored"]).any()) and not layout.legacy
        # Values stay float64 until they are centred: float32 would flatten a meter reading of 1e9 that moves by 1.
        self._tables = {kind: torch.from_numpy(rows).to(settings.device) for kind, rows in tables.items()}

    def times(self, span: Span) -> pd.Index:
        """From the span's start to the end of a forecast made at its stop."""
        last = max((self.panel.tracks[name] for name in span.names), key=lambda track: track.stop)
        later = self.panel.spacing.after(last.times[-1], np.arange(1, self._ahead + 1))
        return last.times[span.start - last.start :].append(later)

    def _rows(self, span: Span) -> dict[str, np.ndarray]:
        """Each table's (len(self.times(span)), columns). Only "future" and "calendar" look ahead."""
        layout, settings, parts = self.layout, self.settings, []
        covariates, length = layout.covariates, span.stop - span.start + self._ahead
        times = self.times(span) if covariates.names or layout.cycles or settings.holidays else pd.RangeIndex(length)
        for name in span.names:
            track = self.panel.tracks[name]
            skip, after = span.start - track.start, span.start + length - track.stop
            own = {"values": track.filled}
            own["floored"] = (np.minimum.accumulate(own["values"]) >= 0) & (name not in layout.signed)
            own |= {} if settings.pretrained else scaling.columns(track, layout, name)
            own = {kind: _edged(column, 0, after)[skip:, None] for kind, column in own.items()}
            own["seen"] = np.concatenate([~np.isnan(track.values), np.zeros(after)], dtype=np.float32)[skip:, None]
            if covariates.names:
                known = track.covariates_at(track.times[:skip].append(times))[-length:]
                known = known if settings.pretrained else known / layout.moments_of(name)[2:]
                own["past"], own["future"] = np.hsplit(known, [covariates.width(covariates.past)])
            parts.append(own)
        if settings.holidays:
            parts.append(
                {"future": count_holidays(settings.holidays, times, self.panel.spacing)[:, None] / HOLIDAY_SPREAD}
            )
        kinds = dict.fromkeys(kind for part in parts for kind in part)
        rows = {kind: np.concatenate([part[kind] for part in parts if kind in part], axis=1) for kind in kinds}
        rows["calendar"] = phases(times, layout.cycles).astype(np.float32)
        rows["first"] = np.full((length, 1), span.row)
        return {kind: part for kind, part in rows.items() if part.size}

    def places(self, after: Panel | None = None) -> Places:
        """Of the windows that end on an observation and have a target; if given, only targets later than `after`."""
        gap, found = self.settings.gap, []
        counts = self._seen.cumsum()
        for names, row, start, stop in self.spans:
            first = self.layout.context - 1
            if self.settings.pretrained:  # it can read a series' first values, but they say little about its end
                first = min(max(FEWEST_STEPS, (stop - start) // 3), self.settings.history) - 1
            if after is not None:
                known = max((after.tracks[name].stop for name in names if name in after.tracks), default=start)
                first = max(first, known - start - gap - 1)
            rows = row + np.arange(first, stop - start)
            found.append(rows[self._seen[rows] & (counts[rows + self._ahead] > counts[rows + gap])] - row)
        return found

    def origins(self, places: Places | None = None) -> Tensor:
        """(B,): the rows of `places`, or of all windows that can be learnt from."""
        places = self.places() if places is None else places
        rows = np.concatenate([span.row + own for span, own in zip(self.spans, places, strict=True)])
        return torch.tensor(rows, device=self.settings.device)

    def latest(self) -> Places:
        """Of the one window in each span that ends where its data does."""
        for names, _, _, stop in self.spans:
            if early := [name for name in names if self.panel.tracks[name].stop < stop]:
                raise DataError(f"a joint model needs series that end together, and {listing(early)} ended earlier")
        return [np.array([span.stop - span.start - 1]) for span in self.spans]

    def check_future(self) -> None:
        """A forecast from the end needs every future covariate at every step."""
        covariates = self.layout.covariates
        for span in self.spans if covariates.future else ():
            times = self.times(span)[-self.horizon :]
            for name in span.names:
                given = pd.DataFrame(self.panel.tracks[name].covariates).reindex(times)
                if (absent := given.iloc[:, covariates.width(covariates.past) :].isna().any(axis=1)).any():
                    raise DataError(
                        f"{listing([name])} lacks a future covariate at {show(absent.idxmax())}; give "
                        f"{listing(covariates.future)} up to {show(times[-1])} in --future (future in predict)"
                    )

    def rolling(self, firsts: dict[Hashable, int], step: int) -> Places:
        """Of the full windows whose targets begin at `firsts` or later."""
        gap, found = self.settings.gap, []
        for names, _, start, stop in self.spans:
            first = max(max(firsts[name] for name in names) - start - gap, self.layout.context) - 1
            found.append(range(first, stop - start - gap - self.horizon, step))
        rows = sum(map(len, found)) * self.horizon * self.layout.widths["series"]
        check_rows(rows)
        if not rows:
            raise DataError(
                f"no full window of {self.horizon} steps begins at or after the start; choose an earlier one"
            )
        return [np.array(places, int) for places in found]

    def leads(self) -> Tensor:
        """(F,): how many steps after its origin each target is."""
        return torch.arange(self.settings.gap + 1, self._ahead + 1, device=self.settings.device)

    def values(self, origins: Tensor, steps: Tensor) -> Tensor:
        """(B, L, N): the values that lie `steps` (L,) after each origin; NaN where there is none."""
        rows, inside = self._around(origins, steps)
        values, seen = (_take(self._tables[kind], rows) for kind in ("values", "seen"))
        return values.where(inside[..., None] & (seen > 0), torch.nan)

    def ages(self, origins: Tensor) -> Tensor:
        """(B, 1): how many steps each series has had, up to the origin."""
        return origins[:, None] + 1 - _take(self._tables["first"], origins)

    def naive(self, origins: Tensor, lag: int) -> Tensor:
        """(B, F, N): the last `lag` values of each history, repeated."""
        return self.values(origins, (self.leads() - 1) % lag + 1 - lag)

    def gather(self, origins: Tensor) -> Batch:
        """The windows at `origins` (B,), without a host sync."""
        if not self.settings.pretrained:
            return scaling.gather(self._tables, origins, self.layout, self.horizon, self.has_zeros)
        behind, leads = torch.arange(1 - self.history, 1, device=origins.device), self.leads()
        history, target = (self.values(origins, steps)[..., 0] for steps in (behind, leads))
        known = self._tables.get("future", self._tables["values"][:, :0])
        before, after = (_take(known, self._around(origins, steps)[0]) for steps in (behind, leads))
        history = screened(history, min(self.layout.periods, default=1))
        cut = Cut(history, target, leads[None], before, after, _take(self._tables["floored"], origins))
        return summarise(cut, self.layout.periods, self._ahead, self.has_zeros)

    def batches(self, origins: Tensor) -> Iterator[Batch]:
        """The windows at `origins` in order, a bounded number at a time."""
        return map(self.gather, origins.split(max(1, BATCH_VALUES // self.window_size)))

    def _around(self, origins: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """(B, L): the rows `steps` after each origin, kept within its span; and whether they were."""
        rows, first = origins[:, None] + steps, _take(self._tables["first"], origins)
        return rows.maximum(first), rows >= first


def _take(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _edged(rows: np.ndarray, before: int, after: int) -> np.ndarray:
    """With the first and the last row repeated. NumPy's `pad` takes ten times as long, which tells on many series."""
    return np.concatenate([rows[:1].repeat(before, 0), rows, rows[-1:].repeat(after, 0)]) if before or after else rows
