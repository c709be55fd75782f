"""Rows as Markdown tables. Columns follow the rows' contenders, so a new peer needs no change here."""

import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from benchmarks.harness.results import OURS, Row

Key = TypeVar("Key", bound=Hashable)
HANDED_OVER = "†"
UNABLE = "cannot run"
UNSTEADY = 0.25  # a spread that suggests something else was running


class Score(NamedTuple):
    """The speed-ups of some rows over one peer."""

    speedups: list[float]
    mean: float  # geometric
    worst: Row

    @classmethod
    def of(cls, rows: Iterable[Row], peer: str) -> "Score | None":
        """None if no row was measured against `peer`."""
        rows = [row for row in rows if peer in row.entries]
        if not rows:
            return None
        speedups = [row.speedup(peer) for row in rows]
        return cls(speedups, statistics.geometric_mean(speedups), min(rows, key=lambda row: row.speedup(peer)))


def group(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    """In order of first appearance."""
    groups: dict[Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def times(speedup: float) -> str:
    return f"{speedup:.{2 if speedup < 10 else 1}f}x"


def summary(rows: Sequence[Row]) -> str:
    """The geometric mean and the worst row for each peer, dtype, cell and mode."""
    modes = list(group(rows, lambda row: row.label.mode))
    lines = []
    for peer in _peers(rows):
        for (dtype, cell), some in group(rows, lambda row: (row.label.dtype, row.label.cell)).items():
            scores = [_score([row for row in some if row.label.mode == mode], peer) for mode in modes]
            if any(mean for mean, _ in scores):
                lines.append([cell, dtype, peer, *(text for score in scores for text in score)])
    header = ["Cell", "dtype", "Against", *(text for mode in modes for text in (mode.capitalize(), "Worst row"))]
    return markdown(header, lines)


def details(rows: Sequence[Row], sgemm_gflops: int | None = None) -> str:
    """Every row. A column that no row fills is left out."""
    peers = _peers(rows)

    def fields(row: Row) -> dict[str, str]:
        def each(field: str, style: Callable[[float], str]) -> str:
            values = (getattr(entry, field) for entry in row.entries.values())
            return " / ".join(style(value) for value in values if value is not None)

        ours = row.entries.get(OURS)
        cells = {"Cell": row.label.cell, "Case": case(row), f"{OURS}, ms": _figure(ours.ms) if ours else ""}
        for peer in peers:
            cells[f"{peer}, ms"] = _figure(row.entries[peer].ms) if peer in row.entries else ""
            cells[f"vs {peer}"] = (
                f"**{times(row.speedup(peer))}**" if peer in row.entries else UNABLE * (peer in row.unable)
            )
        return cells | {
            "GFLOP/s": each("gflops", _figure),
            "Of sgemm": each("gflops", lambda rate: f"{rate / sgemm_gflops:.0%}") if sgemm_gflops else "",
            "99th percentile, ms": each("p99_ms", _figure),
            "Error": each("error", "{:.0e}".format),
            "Peak MiB": each("peak_mib", _figure),
            "What ran": _what_ran(row),
        }

    table = [fields(row) for row in sorted(rows, key=lambda row: [r.label.cell for r in rows].index(row.label.cell))]
    header = [name for name in table[0] if any(cells[name] for cells in table)]
    return markdown(header, [[cells[name] for name in header] for cells in table])


def line(row: Row) -> str:
    """One row for a log."""
    ours = [f"{_figure(row.entries[OURS].ms)} ms"] if row.entries else []
    ratios = [f"{times(row.speedup(peer))} {peer}" for peer in row.entries if peer != OURS]
    warning = ["UNSTEADY"] if any(entry.spread > UNSTEADY for entry in row.entries.values()) else []
    return f"{row.label}: {', '.join([*warning, *ours, *ratios, _what_ran(row)])}"


def _peers(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in (*row.entries, *row.unable) if name != OURS))


def _score(rows: Sequence[Row], peer: str) -> tuple[str, str]:
    score, unable = Score.of(rows, peer), sum(peer in row.unable for row in rows)
    if score is None:
        return UNABLE * bool(unable), ""
    mean = f"**{times(score.mean)}**"
    if failed := sum(not row.entries for row in rows):
        mean += f" ({failed} of {len(rows)} rows failed)"
    if unable:
        mean += f" ({peer} {UNABLE} {unable} of {len(rows)} rows)"
    return mean, f"{times(min(score.speedups))} at {case(score.worst)}"


def case(row: Row) -> str:
    return row.label.case + (f" {HANDED_OVER}" if row.entries and row.entries[OURS].handed_over else "")


def _what_ran(row: Row) -> str:
    if row.failure:
        return f"FAILED: {row.failure}"
    ran = [row.entries[name].ran for name in (OURS, "torch") if name in row.entries]
    return " / ".join([*ran, *(f"{peer} {UNABLE} it ({error})" for peer, error in row.unable.items())])


def _figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def markdown(header: list[str], lines: list[list[str]]) -> str:
    rows = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(map(_escape, row))} |" for row in rows)


def _escape(text: str) -> str:
    return text.replace("|", "&#124;").replace("<", "&lt;")
