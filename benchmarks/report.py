"""Rewrites the tables in docs/benchmarks.md, and the README's chart, from the files in benchmarks/results."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks import ROOT
from benchmarks.harness import chart, results, tables
from benchmarks.harness.results import Results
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
    """Each run's means and worst rows."""
    parts = []
    for device, name in DEVICES.items():
        parts.append(f"## {name} results")
        own = [run for run in _in_order(runs) if run.environment.device == device]
        sections = [f"{_heading(run)}\n\n{summary(run)}" for run in own]
        parts += sections or [f"**{name} speed is unmeasured.** There are no results yet."]
    return "\n\n".join(parts)


def summary(run: Results) -> str:
    return getattr(SUITES.get(run.suite), "summary", tables.summary)(run.rows)


def every_row(runs: Sequence[Results]) -> str:
    parts = []
    for run in _in_order(runs):
        parts.append(_heading(run))
        for (dtype, mode), rows in tables.group(run.rows, lambda row: (row.label.dtype, row.label.mode)).items():
            parts += [f"#### {dtype} {mode}", tables.details(rows, run.environment.sgemm_gflops)]
    return "\n\n".join(parts)


def _in_order(runs: Sequence[Results]) -> list[Results]:
    """By suite. Runs of anything else, such as `gpu_check --tune`, come last."""
    names = [*SUITES, *(run.suite for run in runs)]
    return sorted(runs, key=lambda run: names.index(run.suite))


def _heading(run: Results) -> str:
    environment, title = run.environment, SUITES[run.suite].TITLE if run.suite in SUITES else run.suite
    measured = f"{len(run.rows)} rows, measured on {environment.date} with {environment.software}."
    return f"### {title} on {environment.machine}\n\n{measured}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument(
        "--rows", nargs="*", metavar="SUITE", help="instead, print every row of these suites, or of all"
    )
    parser.add_argument("--results", type=Path, default=results.FOLDER, metavar="DIR", help="read the files here")
    options = parser.parse_args(arguments)
    runs = results.load(options.results)
    for suite in options.rows or ():
        if all(run.suite != suite for run in runs):
            parser.error(f"{options.results} has no results for a suite named {suite!r}")
    if options.results != results.FOLDER and not options.results.is_dir():
        parser.error(f"there is no folder {options.results}")
    if options.rows is None:
        write(options.results)
    else:
        print(every_row([run for run in runs if run.suite in options.rows or not options.rows]))


if __name__ == "__main__":
    main()
