"""The `rnnfast` command. Each subcommand imports what it needs when it runs, so that `--help` does not wait."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from rnnfast.cli import process

CHART_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
INPUTS = {"file": "the input file", "future": "the --future file", "model": "the --model file"}
OUTPUTS = ("out", "plot", "loss_plot", "save")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"rnnfast: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. Bad input gets one line on standard error."""
    parser, args = _parse(argv)
    if args.command in ("forecast", "backtest") and args.horizon is None and args.model is None:
        parser.error("--horizon is required, unless --model is given")
    status = 0
    with process.guarded():
        try:
            status = _run(args)
            print(end="", flush=True)
        except* BrokenPipeError:  # the reader, such as `head`, has all it wants
            process.discard(sys.stdout)
        except* KeyboardInterrupt:
            print("rnnfast: interrupted", file=sys.stderr)
            status = 143 if process.terminating.is_set() else 130
        except* Exception as failures:
            for error in failures.exceptions:
                print("rnnfast: error:", *_cause(error).splitlines(), file=sys.stderr)
            status = 1
    return status


def _cause(error: Exception) -> str:
    """Of a failure that the user can mend. Any other is a fault of ours, and keeps its traceback."""
    if process.out_of_memory(error):
        return "out of memory; lower --batch-size, --history, --hidden-size or --samples, or use less data"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ValueError | OSError | ModuleNotFoundError):
        return str(error)
    raise error


def _run(args: argparse.Namespace) -> int:
    _check_outputs(vars(args))
    if args.command == "doctor":
        from rnnfast.cli import doctor

        return 0 if doctor.run() else 1
    if args.command == "bench":
        from rnnfast.cli import bench

        return 0 if bench.run(args.shape, args.dtype) else 1
    if args.command == "demo":
        from rnnfast.cli import demo

        demo.run(args.plot)
    else:
        from rnnfast.cli import commands

        getattr(commands, args.command)(args)
    return 0


def _parse(argv: Sequence[str] | None) -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    """The chosen command's parser, and the arguments."""
    parser = Parser(prog="rnnfast", description="Fused recurrent layers for PyTorch, and a forecaster built on them.")
    parser.add_argument("--version", action="version", version=f"rnnfast {version('rnnfast')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)

    def command(name: str, about: str) -> argparse.ArgumentParser:
        usage = "%(prog)s FILE [options]" if name in ("forecast", "backtest", "explore") else None
        return commands.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.", usage=usage)

    forecast = command("forecast", "train on a file and forecast its series, with uncertainty bands")
    backtest = command("backtest", "train on a file's earlier part, and score the later part beside naive forecasts")
    explore = command("explore", "train on a file's earlier part, and serve a page that draws forecasts over the truth")
    demo = command("demo", "forecast Seattle's temperature, and time a training step beside torch.nn.LSTM")
    bench = command("bench", "time each cell beside torch.nn on each device, in about a minute")
    command("doctor", "show versions and hardware, and check each back end against float64")

    for sub in forecast, backtest, explore:
        sub.add_argument("file", type=Path, metavar="FILE", help="CSV, Excel or Parquet")
        sub.add_argument("--horizon", type=int, metavar="N", help="steps to forecast")
        sub.add_argument("--quiet", action="store_true", help="no progress bar or notes")
        _add_reading(sub)
        _add_training(sub)
    for sub in forecast, backtest:
        add = sub.add_argument
        add("--out", type=Path, metavar="F.csv", help="write the table of forecasts here")
        add("--level", type=float, nargs="+", default=[80, 95], metavar="L", help="bands, in percent (default: 80 95)")
        add("--samples", type=int, default=100 if sub is forecast else 20, metavar="N", help="passes with dropout")
    for sub in backtest, explore:
        sub.add_argument("--start", metavar="TIME", help="where the later part begins (default: the last fifth)")
    forecast.add_argument("--plot", type=Path, metavar="F.png", help=f"draw a fan chart ({', '.join(CHART_SUFFIXES)})")
    forecast.add_argument("--future", type=Path, metavar="FILE", help="the future covariates over the horizon")
    backtest.add_argument("--step", type=int, default=1, metavar="N", help="rows between windows (default: 1)")
    explore.add_argument("--port", type=int, default=0, metavar="N", help="on 127.0.0.1 (default: any that is free)")
    explore.add_argument("--no-browser", action="store_true", help="only print the address")
    demo.add_argument("--plot", type=Path, default=Path("demo.png"), metavar="F.png", help="default: demo.png")
    sizes = "steps, batch, input size and hidden size; may be repeated (default: four shapes)"
    bench.add_argument("--shape", type=int, nargs=4, action="append", metavar=("T", "B", "I", "H"), help=sizes)
    bench.add_argument("--dtype", choices=("float32", "float16", "bfloat16", "float64"), default="float32")
    args = parser.parse_args(argv)
    return commands.choices[args.command], args


def _add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the file").add_argument
    add("--columns", nargs="+", metavar="NAME", help="the series to forecast (default: every column of numbers)")
    add("--time", nargs="+", default=(), metavar="NAME", help="a column of times, or: date hour; or: year month ...")
    add("--id", metavar="NAME", help="the column that names each row's series")
    add("--past-covariates", nargs="+", default=(), metavar="NAME", help="columns known up to the present")
    add("--future-covariates", nargs="+", default=(), metavar="NAME", help="columns known in advance")
    add("--missing", nargs="+", default=(), metavar="VALUE", help="more marks for a missing value, such as -999")
    add("--date-format", metavar="FORMAT", help="how to read ambiguous dates, such as %%d/%%m/%%Y")
    add("--decimal", choices=".,", metavar="MARK", help="a point or a comma, for ambiguous numbers such as 1,234")
    add("--sheet", metavar="NAME", help="a workbook's sheet (default: the fullest)")
    add("--encoding", metavar="NAME", help="of a text file (default: UTF-8, UTF-16 or Windows-1252, whichever fits)")
    add("--resample", metavar="STEP", help="combine the rows of each period, such as 15min, 1h, 1d, 1w or 1month")
    add("--how", choices=("sum", "mean", "last"), help="how --resample combines them")
    add("--absent", choices=("zero", "missing"), help="what a step without a row is")


def _add_training(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("training").add_argument
    add("--max-steps", type=int, metavar="N", help="train for at most this many steps")
    add("--time-limit", type=float, metavar="S", help="train for at most this many seconds")
    add("--seed", type=int, metavar="N", help="make the run repeatable")
    add("--device", metavar="NAME", help="cpu or cuda (default: the GPU, if there is one)")
    add("--loss-plot", type=Path, metavar="F.png", help="draw the course of training")
    add("--save", type=Path, metavar="M", help="save the model")
    add("--model", type=Path, metavar="M", help="use a saved model, and do not train")
    add = parser.add_argument_group("settings", "Chosen from the data if left out.").add_argument
    for name in "history", "gap", "segment", "hidden-size", "batch-size":
        add(f"--{name}", type=int, metavar="N")
    for name in "dropout", "learning-rate":
        add(f"--{name}", type=float, metavar="X")
    add("--cell", choices=("lstm", "gru", "rnn"))
    add("--scaling", choices=("window", "global"))
    add("--holidays", metavar="CODE", help="a country's public holidays as a future covariate, such as US or DE-BY")
    for name in "pretrained", "joint", "teacher-forcing", "calendar":
        add(f"--{name}", action=argparse.BooleanOptionalAction)


def _check_outputs(paths: dict[str, Path]) -> None:
    """Refuses, before any training, a path that cannot be written or whose writing would destroy another."""
    taken = {label: paths[name] for name, label in INPUTS.items() if paths.get(name)}
    for name in filter(paths.get, OUTPUTS):
        label, path = f"--{name.replace('_', '-')}", paths[name]
        for owner, other in taken.items():
            if path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other)):
                raise ValueError(f"{label} {path} would overwrite {owner}")
        if name.endswith("plot") and path.suffix.lower() not in CHART_SUFFIXES:
            raise ValueError(f"{label} {path} must end in one of {', '.join(CHART_SUFFIXES)}")
        if name == "out" and path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet"):
            raise ValueError(f"{label} {path} would hold CSV; name it .csv")
        if path.is_dir():
            raise ValueError(f"{label} {path} is a folder")
        # A file is written beside its place and then moved there. A pipe or a device is written directly.
        needed = [path] if path.exists() else []
        if (path.is_file() and not path.is_relative_to("/dev")) or not path.exists():
            if not (folder := path.resolve().parent).is_dir():
                raise ValueError(f"{label} {path}: there is no folder {folder}")
            needed.append(folder)
        if not all(os.access(place, os.W_OK) for place in needed):
            raise ValueError(f"{label} {path} cannot be written")
        taken[label] = path
