"""Every case as a pytest-benchmark test. `python -m benchmarks.run` supplies the parameters."""

from typing import Any

from benchmarks.harness.measure import Case
from benchmarks.run import Session


def test_speed(runner: Session, case: Case, benchmark: Any) -> None:
    runner.measure(case, benchmark)
