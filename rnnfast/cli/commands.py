"""What `rnnfast forecast`, `backtest` and `explore` do with their parsed arguments."""

import io
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from rnnfast.cli import process
from rnnfast.forecast import processes
from rnnfast.forecast.charts.explore import Explorer
from rnnfast.forecast.data.covariates import Covariates
from rnnfast.forecast.data.frames import observations
from rnnfast.forecast.data.panel import Panel
from rnnfast.forecast.errors import DataError, amount, check_count, show
from rnnfast.forecast.files.output import write_table
from rnnfast.forecast.files.read import read_series
from rnnfast.forecast.forecaster import Forecaster
from rnnfast.forecast.limits import MOST, check_rows
from rnnfast.forecast.model import predict
from rnnfast.forecast.scores import evaluate
from rnnfast.forecast.settings import FEWEST_STEPS, Settings, usual_horizon

SETTINGS = [field.name for field in fields(Settings) if field.name not in ("horizon", "device")]
TRAINING = [*SETTINGS, "max_steps", "time_limit", "past_covariates", "future_covariates"]
READING = ["time", "id", "missing", "date_format", "decimal", "sheet", "encoding", "resample", "how", "absent"]


def forecast(args: Namespace) -> None:
    _check(args)
    model, data = _prepare(args)
    future = None
    if args.future:
        if not model.covariates.future:
            raise DataError("--future holds the values of future covariates; name them with --future-covariates")
        future = _read(args, args.future, [], covariates=model.covariates.future, id=data.attrs["id"], sheet=None)
    if not args.model:
        model.check(data, future)
        model.fit(data, max_steps=args.max_steps, time_limit=args.time_limit)
    if processes.rank():
        return
    request = {"future": future, "horizon": args.horizon, "level": args.level, "samples": args.samples}
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    with _outputs(args, model) as output:
        if args.model:
            _note(args, f"Data: {model.fitted.lay_out(data)}")
        table = model.predict(data, **request)
        output(args.out or sys.stdout, lambda out: write_table(table, out))
        output(args.plot, lambda path: model.plot(data, path=path, **request))


def backtest(args: Namespace) -> None:
    _check(args)
    check_count("step", args.step)
    model, data = _fit_earlier(args)
    if processes.rank():
        return
    with _outputs(args, model) as output:
        panel, levels = model.fitted.lay_out(data), predict.check_levels(args.level)
        _check_unseen(args, model, panel)
        forecasts = model.fitted.rolling(panel, args.start, args.step, args.horizon, args.samples)
        output(args.out, lambda path: write_table(predict.table(forecasts, levels, panel), path))
        scores = evaluate.scores(forecasts, panel, levels)
        first = min(one.times[one.targets[0, 0]] for one in forecasts)
        windows = f"{sum(len(one.targets) for one in forecasts):,} windows of {forecasts[0].targets.shape[1]} steps"
        _note(args, f"Scored {windows} from {show(first)}; the season is {scores.attrs['season']}")
        formats: Any = {name: "{:.1%}".format if "coverage" in str(name) else amount for name in scores}
        output(sys.stdout, lambda out: print(scores.to_string(formatters=formats, col_space=10), file=out))


def explore(args: Namespace) -> None:
    if not find_spec("bokeh"):
        raise ModuleNotFoundError('the page needs Bokeh; in the source folder, run: pip install ".[explore]"')
    from rnnfast.forecast.charts import server

    check_count("port", args.port, 0, 65535)
    with server.listen(args.port) as listener:  # a port that is taken is refused before training
        model, data = _fit_earlier(args)
        if processes.rank():
            return
        with _outputs(args, model):
            explorer = Explorer(model.fitted, model.fitted.lay_out(data), args.start, args.horizon)
        if not process.terminating.is_set():
            server.serve(explorer, listener, browse=not args.no_browser)


def _check(args: Namespace) -> None:
    predict.check_levels(args.level)
    check_count("samples", args.samples, most=MOST["samples"])


def _prepare(args: Namespace) -> tuple[Forecaster, pd.DataFrame]:
    """The saved model or a new one, and the file's data."""
    if args.horizon is not None:
        check_count("horizon", args.horizon, most=MOST["horizon"])
    given = {name: getattr(args, name) for name in TRAINING if getattr(args, name) not in (None, ())}
    if args.model:
        if given:
            raise ValueError(f"--{next(iter(given)).replace('_', '-')} is for training, which --model skips")
        model = Forecaster.load(args.model, device=args.device, verbose=not args.quiet)
        data = _read(args, args.file, args.columns, covariates=model.covariates.names)
        if not args.columns and set(names := model.fitted.layout.names) <= set(data.columns):
            data = data[[*names, *model.covariates.names]]
        return model, data

    covariates = Covariates.named(args.past_covariates, args.future_covariates)
    data = _read(args, args.file, args.columns, covariates=covariates.names)
    horizon = args.horizon or usual_horizon(_panel(data, covariates))
    settings = {name: value for name, value in given.items() if name not in ("max_steps", "time_limit")}
    return Forecaster(horizon, **settings, device=args.device, verbose=not args.quiet), data


def _read(args: Namespace, path: Path, columns: list[str] | None, **options: Any) -> pd.DataFrame:
    flags = {name: getattr(args, name) for name in READING}
    try:
        data = read_series(path, columns, **flags | options)
    except DataError as error:
        raise DataError(f"{path.name}: {error}" if path != args.file else error) from error
    for note in data.attrs["notes"]:
        _note(args, note)
    return data


def _panel(data: pd.DataFrame, covariates: Covariates) -> Panel:
    covariates = covariates.of(data)
    return Panel.of(observations(data, covariates), None, covariates)


def _fit_earlier(args: Namespace) -> tuple[Forecaster, pd.DataFrame]:
    """A model that has seen nothing of the later part, and all of the data."""
    model, data = _prepare(args)
    if not args.model:
        panel = _panel(data, model.covariates)
        cuts = panel.cuts(model.horizon) if args.start is None else panel.steps_at(args.start)
        later = [track.stop - max(track.start, cuts[name]) for name, track in panel.tracks.items()]
        if max(later) < model.horizon:
            raise DataError(f"fewer than {model.horizon} steps come at or after the start; choose an earlier one")
        if args.command == "backtest":
            check_rows(sum(len(range(0, n - model.horizon + 1, args.step)) for n in later) * model.horizon)
        earlier = panel.before(cuts).tracks
        lasts = {name: track.times[-1] for name, track in earlier.items() if len(track.values) >= FEWEST_STEPS}
        # Half a step on, since the file's own times may jitter.
        ends = {name: last + (panel.spacing.after(last, np.ones(1, int))[0] - last) / 2 for name, last in lasts.items()}
        if not ends:
            raise DataError(f"too little data: no series has {FEWEST_STEPS} steps before the part to test on")
        model.fit(_until(data, ends, model.covariates), max_steps=args.max_steps, time_limit=args.time_limit)
    return model, data


def _until(data: pd.DataFrame, ends: dict[Any, Any], covariates: Covariates) -> pd.DataFrame:
    """The series in `ends`, each up to its time there."""
    if data.attrs["id"] is not None:
        data = data[data["unique_id"].isin(ends)]
        return data[data["ds"] <= data["unique_id"].map(ends)]
    columns = {name: data[name].where(data.index <= end) for name, end in ends.items()}
    return pd.DataFrame(columns | {name: data[name] for name in covariates.names}).loc[: max(ends.values())]


def _check_unseen(args: Namespace, model: Forecaster, panel: Panel) -> None:
    """Scores on rows that the model learnt from flatter it, so they take --start, and come with a warning."""
    horizon, unseen = args.horizon or model.horizon, model.fitted.unseen(panel)
    most = max(track.stop - unseen.get(name, track.start) for name, track in panel.tracks.items())
    if args.start is None and unseen and most < horizon:
        end = max(model.fitted.panel.tracks[name].times[-1] for name in unseen)
        raise DataError(
            f"the model has seen the data up to {show(end)}, which leaves {most} unseen steps, and a window needs "
            f"{horizon}; give later data, train without --model, or score rows that it has seen with --start"
        )
    if flattery := model.fitted.flattery(panel, args.start, horizon):
        print(f"Warning: {flattery}", file=sys.stderr)


@contextmanager
def _outputs(args: Namespace, model: Forecaster) -> Iterator[Callable[[Any, Callable[[Any], object]], None]]:
    """Keeps the model, and gives `output(place, write)` for the rest. One that fails does not cost the others."""
    failures: list[Exception] = []

    def output(place: Path | TextIO | None, write: Callable[[Any], object]) -> None:
        try:
            if place is not None:
                write(place)
            if isinstance(place, Path):
                _note(args, f"Wrote {place}")
        except (OSError, ValueError) as error:
            failures.append(error)

    output(args.save, model.save)
    output(args.loss_plot, lambda path: model.plot_loss(path=path))
    try:
        yield output
    except Exception as error:
        failures.append(error)
    if failures:
        raise ExceptionGroup("the command failed", failures)


def _note(args: Namespace, text: str) -> None:
    if not args.quiet and not processes.rank():
        print(text, file=sys.stderr)
