"""The one command for a machine with a GPU: its environment, the GPU tests, then the grid against cuDNN.

It needs no network, ends within ten minutes, and writes check.log, tests.log and a results file as it goes.
With --tune it leaves out the tests, and times each row on several candidate plans.
"""

import argparse
import contextlib
import faulthandler
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import ROOT
from benchmarks.gpu import tune
from benchmarks.harness import tables
from benchmarks.harness.measure import Case, measure, run_once
from benchmarks.harness.results import Environment, Results, Row
from benchmarks.harness.worker import JobFailed, Worker, share_out
from benchmarks.suites import grids, layers, scan
from benchmarks.suites.grids import Shape


class Budget(NamedTuple):
    """In seconds. The first two count from the start."""

    prepare: float = 300  # for the tests and the compiling, side by side; the rows start as soon as both are done
    total: float = 570
    case: float = 60  # enough for a new CUDA context and kernels that still have to be compiled
    timing: float = 0.25  # of one row, or less when time runs short

    def timing_for(self, rows: int, elapsed: float) -> float:
        """A third of each remaining row's share of the time: building and checking it need the rest."""
        return min(self.timing, max(0, self.total - elapsed) / rows / 3)


BUDGET = Budget()
TESTS = ["-m", "gpu", "tests/cuda"]
DRY_RUN_GRID = (Shape(3, 2, 4, 8), Shape(4, 3, 4, 8, layers=2, bidirectional=True, packed=True))
MAX_TESTERS = 4  # most of the tests' time goes to compiling


def main(arguments: Sequence[str] | None = None, watchdog: bool = False) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu_check", metavar="DIR", help="for the files")
    parser.add_argument("--dry-run", action="store_true", help="tiny shapes on the CPU; only collects the GPU tests")
    parser.add_argument("--tune", type=float, nargs="?", const=30, metavar="MINUTES", help="time the candidate plans")
    parser.add_argument("-k", default="", metavar="TEXT", help='only the rows that contain this, as in "float16 GRU"')
    options = parser.parse_args(arguments)
    if watchdog:  # ends this process even if a child cannot be killed
        faulthandler.dump_traceback_later(15 + (60 * options.tune if options.tune else BUDGET.total), exit=True)
    os.environ["RNNFAST_STRICT"] = "1"
    options.out.mkdir(parents=True, exist_ok=True)

    with (options.out / "check.log").open("w") as log:

        def say(text: str) -> None:
            for stream in (sys.stdout, log):
                print(text, file=stream, flush=True)

        failures = _check(options, say)
        say("\n".join([f"FAILED ({len(failures)}), first:", *failures[:10]]) if failures else "PASSED")
    return 1 if failures else 0


def _check(options: argparse.Namespace, say: Callable[[str], None]) -> list[str]:
    """Runs every stage and returns what failed. This process never touches the GPU, so nothing there can stop it."""
    start, out, dry_run, minutes = time.monotonic(), options.out, options.dry_run, options.tune
    budget = BUDGET._replace(prepare=20 * minutes, total=60 * minutes) if minutes else BUDGET
    device, grid = ("cpu", DRY_RUN_GRID) if dry_run else ("cuda", grids.GPU)
    rows = [row for row in layers.cases(device, grid) if f" {options.k}" in f" {row.label}"]
    own_cells = [row for row in scan.zoo_cases(device) if f" {options.k}" in f" {row.label}"]
    cases: Sequence[Case] = [*rows[: len(rows) // 4], *([] if dry_run else own_cells), *rows[len(rows) // 4 :]]

    with contextlib.closing(Worker(start + budget.total)) as worker:
        try:
            environment = worker.call(Environment.detect, device, limit=BUDGET.prepare)
        except JobFailed as failure:
            return [f"no usable {device} device: {failure}"]
        say(f"{environment.machine}; {environment.software}")

        if minutes:  # bfloat16 has float16's plans, and without TF32 there is no choice
            limits = worker.call(tune.device_limits, device, limit=BUDGET.case)
            rows = [row for row in rows if row.dtype in ("float32", "float16")]
            cases = [each for row in rows for each in tune.candidates(row, limits)]

        # Neither the tests nor the compiler are timed, so they share the machine.
        # A case that fails to compile fails again when it is measured, and is reported then.
        ready = start + budget.prepare
        with ThreadPoolExecutor() as background:
            tests = None if minutes else background.submit(_run_tests, out / "tests.log", dry_run, ready)
            share_out(partial(tune.run, run_once), cases, ready)
        failures = tests.result() if tests else []
        if tests:
            say(f"tests {'failed' if failures else 'collected' if dry_run else 'passed'}: see tests.log")

        results = Results(
            "tune" if minutes else "layers", environment, [Row(c.label, {}, "not reached") for c in cases]
        )
        for index, case in enumerate(cases):
            seconds = budget.timing_for(len(cases) - index, time.monotonic() - start)
            try:
                row = worker.call(tune.run, measure, case, seconds, limit=BUDGET.case)
            except JobFailed as failure:
                row = Row(case.label, {}, str(failure))
                failures.append(f"{case.label}: {failure}")
            results.rows[index] = row
            results.save(out)
            say(f"{time.monotonic() - start:4.0f} s  {tables.line(row)}")
    say("\n".join(["", *(tune.verdicts(results.rows) if minutes else [tables.summary(results.rows)]), ""]))
    return failures


def _run_tests(log: Path, collect_only: bool, deadline: float) -> list[str]:
    """The log names each test as it starts, and shows where one that hangs is stuck."""
    command = [sys.executable, "-u", "-m", "pytest", *TESTS, "-v", "--tb=short", "-o", "faulthandler_timeout=60"]
    command += ["--collect-only"] if collect_only else ["--numprocesses", str(min(MAX_TESTERS, os.cpu_count() or 1))]
    with log.open("w") as stream:
        one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(command, cwd=ROOT, env=one_thread, stdout=stream, stderr=subprocess.STDOUT)
    try:
        status = process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # lets pytest report the failures so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.kill()
        return ["tests: out of time"]
    return [f"tests: pytest's exit status is {status}"] if status else []


if __name__ == "__main__":
    sys.exit(main(watchdog=True))
