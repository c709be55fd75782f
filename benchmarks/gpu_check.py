"""The one command for a machine with a GPU: its environment, the GPU tests, then the grid against cuDNN.

It needs no network, ends within eight minutes, and writes check.log, tests.log and a results file as it goes.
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
from pathlib import Path
from typing import NamedTuple

from benchmarks import ROOT
from benchmarks.gpu import tune
from benchmarks.harness import tables
from benchmarks.harness.measure import Case, measure
from benchmarks.harness.results import OURS, Environment, Results, Row
from benchmarks.harness.worker import JobFailed, Worker
from benchmarks.suites import grids, layers
from benchmarks.suites.grids import Shape


class Budget(NamedTuple):
    """In seconds. The first three count from the start."""

    compile: float = 120
    tests: float = 220
    total: float = 450
    case: float = 30  # enough for a new CUDA context and a kernel that still has to be compiled
    timing: float = 0.25  # of one row


BUDGET = Budget()
TESTS = ["-m", "gpu", "tests/cuda"]
DRY_RUN_GRID = (Shape(3, 2, 4, 8), Shape(4, 3, 4, 8, layers=2, bidirectional=True, packed=True))
MAX_TESTERS = 4  # most of the tests' time goes to compiling
MAX_COMPILERS = 12  # each holds a CUDA context and one case's tensors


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
    budget = BUDGET._replace(compile=20 * minutes, total=60 * minutes) if minutes else BUDGET
    device, grid = ("cpu", DRY_RUN_GRID) if dry_run else ("cuda", grids.GPU)
    rows = [row for row in layers.cases(device, grid) if f" {options.k}" in f" {row.label}"]
    cases: Sequence[Case] = rows

    with contextlib.closing(Worker(start + budget.total)) as worker:
        try:
            environment = worker.call(Environment.detect, device, limit=BUDGET.compile)
        except JobFailed as failure:
            return [f"no usable {device} device: {failure}"]
        say(f"{environment.machine}; {environment.software}")

        if minutes:  # bfloat16 has float16's plans
            limits = worker.call(tune.device_limits, device, limit=BUDGET.case)
            cases = [each for row in rows if row.dtype != "bfloat16" for each in tune.candidates(row, limits)]

        # Neither the tests nor the compiler are timed, so they share the machine.
        with ThreadPoolExecutor() as background:
            tests = None if minutes else background.submit(_run_tests, out / "tests.log", dry_run, start + budget.tests)
            _compile_all(cases, start + budget.compile)
        failures = tests.result() if tests else []
        if tests:
            say(f"tests {'failed' if failures else 'collected' if dry_run else 'passed'}: see tests.log")

        results = Results(
            "tune" if minutes else "layers", environment, [Row(c.label, {}, "not reached") for c in cases]
        )
        for index, case in enumerate(cases):
            try:
                row = worker.call(tune.run, measure, case, BUDGET.timing, limit=BUDGET.case)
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
        process = subprocess.Popen(command, cwd=ROOT, stdout=stream, stderr=subprocess.STDOUT)
    try:
        status = process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # lets pytest report the failures so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.kill()
        return ["tests: out of time"]
    return [f"tests: pytest's exit status is {status}"] if status else []


def _compile_all(cases: Sequence[Case], deadline: float) -> None:
    """Fills the disk cache on all cores. A case that fails here fails again when measured, and is reported then."""
    queue = iter(cases)

    def drain() -> None:
        with contextlib.closing(Worker(deadline)) as worker:
            for case in queue:
                with contextlib.suppress(JobFailed):
                    worker.call(tune.run, _compile, case, limit=BUDGET.compile / 2)

    count = min(MAX_COMPILERS, os.cpu_count() or 1)
    with ThreadPoolExecutor(count) as pool:
        for future in [pool.submit(drain) for _ in range(count)]:
            future.result()


def _compile(case: Case) -> None:
    case.contest().contenders[OURS].run()


if __name__ == "__main__":
    sys.exit(main(watchdog=True))
