"""Trains and scores the `--tasks`, then prints the committed results."""

import argparse
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.accuracy import classical, neural
from benchmarks.accuracy.tasks import ALONE, OURS, TASKS, Task, every, scores

RESULTS = Path(__file__).with_name("results.csv")
KEY = ["task", "model", "step_limit", "seed", "stride"]


def measure(model: str, task: Task, seed: int, steps: int | None) -> Iterator[dict[str, Any]]:
    """A row for each stride between test windows: ours are scored on all windows, and on the peers'."""
    if model in (OURS, ALONE):
        from benchmarks.accuracy import ours  # statsforecast's environment has no rnnfast

        package, (forecast, seconds) = "rnnfast", ours.run(task, seed, steps, alone=model == ALONE)
        forecasts = {stride: every(task, forecast, stride) for stride in (1, task.peer_stride)}
    else:
        package = "statsforecast" if model in classical.MODELS else "neuralforecast"
        forecast, seconds = (
            classical.run(model, task) if model in classical.MODELS else neural.run(model, task, seed, steps or 1000)
        )
        forecasts = {task.peer_stride: forecast}
    for stride, forecast in forecasts.items():
        yield {"stride": stride, "version": version(package), "seconds": round(seconds, 1)} | scores(
            task, forecast, stride
        )


def summary(results: pd.DataFrame) -> str:
    """Means over seeds."""
    groups = results.drop(columns="version").groupby(["task", "stride", "model", "step_limit"])
    table = groups.mean().drop(columns="seed").assign(seeds=groups.size())
    return table.to_string(float_format="{:.4g}".format)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[])
    parser.add_argument("--data", type=Path, default=Path(), help="holds the files that the docs list")
    parser.add_argument("--models", nargs="+", choices=[OURS, ALONE, *classical.MODELS, *neural.MODELS], default=[OURS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, help="a limit on training steps (default: each library's own)")
    parser.add_argument("--results", type=Path, default=RESULTS, help="a run replaces its own rows in this file")
    parser.add_argument("--chart", type=Path, help="draws accuracy against time on the competitions, as this file")
    args = parser.parse_args(argv)

    for name in args.tasks:
        task = TASKS[name](args.data)
        for model, seed in product(args.models, args.seeds):
            label = {"task": name, "model": model, "step_limit": args.steps or 0, "seed": seed}
            new = pd.DataFrame([label | row for row in measure(model, task, seed, args.steps)])
            if args.results.exists():
                new = pd.concat([pd.read_csv(args.results), new]).drop_duplicates(KEY, keep="last")
            new.sort_values(KEY).to_csv(args.results, index=False)
    results = pd.read_csv(args.results)
    print(summary(results))
    if args.chart:
        from benchmarks.accuracy.chart import draw

        draw(results, args.chart)


if __name__ == "__main__":
    main()
