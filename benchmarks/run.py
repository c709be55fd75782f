"""Runs the suites under pytest-benchmark, on the CPU and on a GPU if there is one.

A suite that runs whole on a device replaces that machine's file in benchmarks/results, and the report is rewritten.
Other arguments go to pytest: `-k "GRU and training"` picks rows, which are printed and not saved.
"""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks import report
from benchmarks.harness import results, tables
from benchmarks.harness.measure import Case, measure
from benchmarks.harness.results import Environment, Label, Results, Row
from benchmarks.suites import SUITES

SECONDS = 1.2  # of timing per row


class Session:
    """The pytest plugin that supplies the cases to bench_suites.py and gathers their rows."""

    def __init__(self, suites: Sequence[str], seconds: float) -> None:
        devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        self.seconds = seconds
        self.cases = {(suite, device): SUITES[suite].cases(device) for suite in suites for device in devices}
        self.rows: dict[tuple[str, str], dict[Label, Row]] = {key: {} for key in self.cases}

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        cases = [(suite, case) for (suite, _), cases in self.cases.items() for case in cases]
        names = ["-".join(re.findall(r"\w+", f"{suite} {case.device} {case.label}")) for suite, case in cases]
        metafunc.parametrize(("runner", "suite", "case"), [(self, *case) for case in cases], ids=names)

    def measure(self, suite: str, case: Case, benchmark: Any) -> None:
        benchmark.group = f"{suite}: {case.device} {case.label.dtype} {case.label.cell} {case.label.mode}"
        row = measure(case, self.seconds, benchmark.pedantic)
        benchmark.extra_info.update({name: entry._asdict() for name, entry in row.entries.items()})
        if benchmark.enabled:  # otherwise pytest-benchmark made a single call
            self.rows[suite, case.device][case.label] = row


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    # Only leading words select suites: a later one may be the value of one of pytest's options.
    suites = []
    while arguments and not arguments[0].startswith("-"):
        suites.append(arguments.pop(0))
    parser = argparse.ArgumentParser(
        usage=f"python -m benchmarks.run [{' | '.join(SUITES)} ...] [options]", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--seconds", type=float, default=SECONDS, help="timing per row (default: %(default)s)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="save the results here and leave the report alone")
    options, for_pytest = parser.parse_known_args(arguments)
    if unknown := [suite for suite in suites if suite not in SUITES]:
        parser.error(f"there is no suite named {unknown[0]!r}")

    os.environ["RNNFAST_STRICT"] = "1"
    session = Session(suites or list(SUITES), options.seconds)
    module = str(Path(__file__).with_name("harness") / "bench_suites.py")
    status = pytest.main(
        [module, "--benchmark-columns=median,iqr,rounds", "--benchmark-sort=name", *for_pytest], plugins=[session]
    )

    saved = False
    for (suite, device), rows in session.rows.items():
        if not rows:
            continue
        run = Results(suite, Environment.detect(device), list(rows.values()))
        print(f"\n{SUITES[suite].TITLE} on {run.environment.machine}\n", *map(tables.line, run.rows), sep="\n")
        print(f"\n{tables.summary(run.rows)}\n")
        if len(rows) == len(session.cases[suite, device]):
            print(f"Saved {run.save(options.out or results.FOLDER)}")
            saved = True
        else:
            print("Not saved, since some rows did not run or failed.")
    if saved and not options.out:
        report.write()
    return int(status)


if __name__ == "__main__":
    sys.exit(main())
