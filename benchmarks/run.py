"""Runs the suites under pytest-benchmark, on the CPU and on a GPU if there is one, each in a process of its own.

A suite that runs whole on a device replaces that machine's file in benchmarks/results, and the report is rewritten.
Other arguments go to pytest: `-k "GRU and training"` picks rows, which are printed and not saved.
"""

import argparse
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks import report
from benchmarks.harness import results, tables
from benchmarks.harness.measure import Case, measure, run_once
from benchmarks.harness.results import Environment, Results, Row
from benchmarks.harness.worker import share_out
from benchmarks.suites import SUITES

SECONDS = 1.2  # of timing per row
COMPILE_SECONDS = 3600


class Session:
    """One suite's run: the pytest plugin that supplies its cases to bench_suites.py and gathers their rows."""

    def __init__(self, suite: str, cases: Mapping[str, Sequence[Case]], seconds: float) -> None:
        self.suite, self.cases, self.seconds = suite, cases, seconds
        self.rows: dict[str, list[Row]] = {device: [] for device in cases}

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        cases = [case for cases in self.cases.values() for case in cases]
        names = ["-".join(re.findall(r"\w+", f"{self.suite} {case.device} {case.label}")) for case in cases]
        metafunc.parametrize(("runner", "case"), [(self, case) for case in cases], ids=names)

    def measure(self, case: Case, benchmark: Any) -> None:
        benchmark.group = f"{self.suite}: {case.device} {case.label.dtype} {case.label.cell} {case.label.mode}"
        row = measure(case, self.seconds, benchmark.pedantic)
        benchmark.extra_info.update({name: entry._asdict() for name, entry in row.entries.items()})
        if benchmark.enabled:  # otherwise pytest-benchmark made a single call
            self.rows[case.device].append(row)

    def run(self, for_pytest: Sequence[str], folder: Path) -> None:
        """Measures, prints and saves, then ends the process with pytest's status."""
        module = str(Path(__file__).with_name("harness") / "bench_suites.py")
        defaults = ["--benchmark-columns=median,iqr,rounds", "--benchmark-sort=name"]
        status = pytest.main([module, *defaults, f"--benchmark-storage=.benchmarks/{self.suite}", *for_pytest], [self])
        for device, rows in self.rows.items():
            if not rows:
                continue
            run = Results(self.suite, Environment.detect(device), rows)
            print(f"\n{SUITES[self.suite].TITLE} on {run.environment.machine}\n", *map(tables.line, rows), sep="\n")
            print(f"\n{report.summary(run)}\n")
            whole = len(rows) == len(self.cases[device])
            print(f"Saved {run.save(folder)}" if whole else "Not saved, since some rows did not run or failed.")
        sys.exit(int(status))


def main(arguments: Sequence[str] | None = None) -> int:
    suites, options, for_pytest = _parse(list(sys.argv[1:] if arguments is None else arguments))
    os.environ["RNNFAST_STRICT"] = "1"
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    cases = {suite: {device: SUITES[suite].cases(device) for device in devices} for suite in suites}
    if options.compile:
        every = [case for suite in suites for device in devices for case in cases[suite][device]]
        share_out(run_once, every, time.monotonic() + COMPILE_SECONDS)
        return 0

    # What a suite leaves in the allocator, the thread pools and the garbage collector would move the next one's times.
    statuses, before = {}, results.load(results.FOLDER)
    for suite in suites:
        session, start = Session(suite, cases[suite], options.seconds), time.monotonic()
        process = multiprocessing.get_context("spawn").Process(
            target=session.run, args=(for_pytest, options.out or results.FOLDER)
        )
        process.start()
        process.join()
        statuses[suite] = process.exitcode
        print(f"The {suite} suite took {time.monotonic() - start:.0f} s.", flush=True)
    if results.load(results.FOLDER) != before:
        report.write()

    failed = [suite for suite, status in statuses.items() if status not in (0, pytest.ExitCode.NO_TESTS_COLLECTED)]
    if failed:
        print(f"Failed: {', '.join(failed)}")
    return int(bool(failed) or 0 not in statuses.values())


def _parse(arguments: list[str]) -> tuple[list[str], argparse.Namespace, list[str]]:
    """The suites, our options and pytest's."""
    # Only leading words select suites: a later one may be the value of one of pytest's options.
    suites = []
    while arguments and not arguments[0].startswith("-"):
        suites.append(arguments.pop(0))
    parser = argparse.ArgumentParser(
        usage=f"python -m benchmarks.run [{' | '.join(SUITES)} ...] [options]", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--seconds", type=float, default=SECONDS, help="timing per row (default: %(default)s)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="save the results here and leave the report alone")
    parser.add_argument(
        "--compile", action="store_true", help="only fill the disk cache for these suites, on all cores"
    )
    if unknown := [suite for suite in suites if suite not in SUITES]:
        parser.error(f"there is no suite named {unknown[0]!r}")
    return suites or list(SUITES), *parser.parse_known_args(arguments)


if __name__ == "__main__":
    sys.exit(main())
