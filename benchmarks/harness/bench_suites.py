"""Every case as a pytest-benchmark test. `python -m benchmarks.run` supplies the parameters."""

from typing import Any

from benchmarks.harness.measure import Case


def test_speed(runner: Any, case: Case, benchmark: Any) -> None:
    runner.measure(case, benchmark)
