"""Rewrites the tables in docs/benchmarks.md, and the README's chart, from the files in benchmarks/results."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks import ROOT
from benchmarks.harness import chart, results, tables
from benchmarks.harness.results import OURS, Results
from benchmarks.suites import SUITES

DOCS = ROOT / "docs"
BEGIN, END = "<!-- begin: written by python -m benchmarks.report -->", "<!-- end -->"
DEVICES = {"cpu": "CPU", "cuda": "GPU"}


def write(folder: Path = results.FOLDER, docs: Path = DOCS) -> None:
    """The chart shows the latest run of the layers suite on each kind of device, at its full strength."""
    runs, page = results.load(folder), docs / "benchmarks.md"
    before, _, rest = page.read_text("utf-8").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} needs the lines {BEGIN} and {END}")
    page.write_text(f"{before}{BEGIN}\n\n{render(runs)}\n\n{END}{after}", "utf-8")

    latest = {run.environment.device: run for run in reversed(runs) if run.suite == "layers"}
    if latest:
        chart.draw([latest[device] for device in DEVICES if device in latest], docs / "speed.png")


def render(runs: Sequence[Results]) -> str:
    parts = []
    for device, name in DEVICES.items():
        parts.append(f"## {name} results")
        own = [run for suite in SUITES for run in runs if run.suite == suite and run.environment.device == device]
        parts += [_section(run) for run in own] or [f"**{name} speed is unmeasured.** There are no results yet."]
    return "\n\n".join(parts)


def _section(run: Results) -> str:
    environment, sgemm = run.environment, run.environment.sgemm_gflops
    yardstick = (
        f" `sgemm` ran at {sgemm} GFLOP/s." if any(row.entries[OURS].gflops for row in run.rows if row.entries) else ""
    )
    parts = [
        f"### {SUITES[run.suite].TITLE} on {environment.machine}",
        f"Measured on {environment.date} with {environment.software}.{yardstick}",
        tables.summary(run.rows),
    ]
    for (dtype, mode), rows in tables.group(run.rows, lambda row: (row.label.dtype, row.label.mode)).items():
        table = tables.details(rows, sgemm)
        parts.append(f"<details><summary>Every row: {dtype} {mode}</summary>\n\n{table}\n\n</details>")
    return "\n\n".join(parts)


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__).parse_args()
    write()
