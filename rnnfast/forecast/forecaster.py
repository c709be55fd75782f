"""The forecaster's public face."""

import sys
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import asdict, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch

from rnnfast.forecast import processes, store
from rnnfast.forecast.data.covariates import Covariates
from rnnfast.forecast.data.frames import Data
from rnnfast.forecast.data.panel import Panel, split
from rnnfast.forecast.errors import DataError, check_count, check_positive, listing
from rnnfast.forecast.model import predict
from rnnfast.forecast.model.fitted import Fitted
from rnnfast.forecast.model.fitting import Fitting, new_layout, new_trainer
from rnnfast.forecast.model.layout import Layout
from rnnfast.forecast.model.network import Seq2Seq
from rnnfast.forecast.model.predict import Forecast
from rnnfast.forecast.model.train import Trainer
from rnnfast.forecast.model.windows import Windows
from rnnfast.forecast.scores import evaluate
from rnnfast.forecast.settings import FEWEST_STEPS, Settings, check, complete, device_name, for_pretrained

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FilePath = str | PathLike[str]
Levels = float | Sequence[float]
BACKTEST_SAMPLES = 20  # fewer than a single forecast takes: their noise averages out over the windows


class Forecaster:
    """Learns from one or many time series and forecasts them with uncertainty bands.

    Only `horizon` is required. A setting left as None is chosen when `fit` sees the data, and then appears in
    `settings`. `fit` starts from a pretrained network, and tries a new one on long data or if the settings ask for
    another shape.

    Args:
        horizon: Steps to forecast.
        history: Steps that the network reads before each forecast.
        gap: Steps skipped between the history and the first forecast step.
        pretrained: True for only the pretrained network, and False for only a new one.
        holidays: A country's code, such as "US", or a region's, such as "DE-BY". Its public holidays become a
            future covariate.
        hidden_size: Units in the encoder and in the decoder.
        cell: "lstm", "gru" or "rnn".
        dropout: The probability of dropping each weight of the two RNNs, in training and in prediction.
        teacher_forcing: Train the decoder on the true previous values, not on its own.
        joint: Read all series as one vector. Otherwise one shared model is applied to each.
        segment: Time points per recurrent step.
        scaling: "window" centres each window on its last value and scales it by its own spread. "global"
            standardises each series once, on the training part.
        calendar: Give the network each step's place in the day, week and year.
        past_covariates: Columns that are read, not forecast, and known up to the present.
        future_covariates: Columns whose values are also known in advance, such as holidays or planned prices.
        batch_size: Windows per training step.
        learning_rate: Adam's.
        device: Where to train and predict.
        seed: Makes `fit` and `predict` repeatable. The caller's random state is left as it was.
        verbose: Write a progress bar and notes to standard error.

    Example:
        model = Forecaster(horizon=7, seed=0).fit(read_series("prices.csv"))
        table = model.predict(level=(80, 95))
    """

    def __init__(
        self,
        horizon: int,
        *,
        history: int | None = None,
        gap: int = 0,
        pretrained: bool | None = None,
        holidays: str | None = None,
        hidden_size: int | None = None,
        cell: str | None = None,
        dropout: float | None = None,
        teacher_forcing: bool | None = None,
        joint: bool | None = None,
        segment: int | None = None,
        scaling: str | None = None,
        calendar: bool | None = None,
        past_covariates: Sequence[str] = (),
        future_covariates: Sequence[str] = (),
        batch_size: int | None = None,
        learning_rate: float | None = None,
        device: str | torch.device | None = None,
        seed: int | None = None,
        verbose: bool = True,
    ) -> None:
        optional = {
            "history": history,
            "pretrained": pretrained,
            "holidays": holidays,
            "hidden_size": hidden_size,
            "cell": cell,
            "dropout": dropout,
            "teacher_forcing": teacher_forcing,
            "joint": joint,
            "segment": segment,
            "scaling": scaling,
            "calendar": calendar,
            "batch_size": batch_size,
            "learning_rate": learning_rate,
            "device": device_name(device),
            "seed": seed,
        }
        given = {"horizon": horizon, "gap": gap} | {
            name: value for name, value in optional.items() if value is not None
        }
        check(given)
        self._given: dict[str, Any] = {k: v.item() if isinstance(v, np.generic) else v for k, v in given.items()}
        self.covariates = Covariates.named(past_covariates, future_covariates)
        self._fitted: Fitted | None = None
        self.horizon, self.verbose = int(horizon), verbose

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in self._given.items())
        return f"Forecaster({self.settings if self._fitted else given})"

    @property
    def fitted(self) -> Fitted:
        if self._fitted is None:
            raise RuntimeError("the forecaster has not been fitted; call fit(data) first")
        return self._fitted

    @property
    def settings(self) -> Settings:
        """Every setting that `fit` used, given or chosen."""
        return self.fitted.layout.settings

    @property
    def network(self) -> Seq2Seq:
        """The fitted network. It works on scaled values."""
        return self.fitted.network

    @property
    def method(self) -> str:
        """What `fit` did, and how the result compared with naive forecasts on the held-out part."""
        return self.fitted.method

    def fit(
        self,
        data: Data,
        validation: Data | None = None,
        *,
        max_steps: int | None = None,
        time_limit: float | None = None,
    ) -> Self:
        """Tunes the pretrained network or trains a new one, as far as a held-out part shows a gain. See `method`.

        `data` is a wide DataFrame, a long one (`unique_id, ds, y`), a Series, or an array with time on its first
        axis. `validation` is the stretch that follows it; without one, the last fifth of `data` is held out.
        A network that gained from training then learns from that part too. The limits are on all training together.
        `time_limit` is in seconds from the end of the first step, which may compile kernels. Ctrl-C ends training
        like a limit. Under `torchrun`, every process must make this call, with the same data.
        """
        if max_steps is not None:
            check_count("max_steps", max_steps)
        if time_limit is not None:
            check_positive("time_limit", time_limit)
        fitting = Fitting(*self._prepare(data, validation))
        self._note(f"Data: {fitting.whole}")
        if constant := _constant(fitting.whole):
            self._note(f"Constant series: {listing(constant)}")
        self._fitted = fitting.run(max_steps, time_limit, self._note if self._talks else None)
        self._note(f"Settings: {self.settings}")
        self._note(self.method)
        return self

    def predict(
        self,
        data: Data | None = None,
        *,
        future: pd.DataFrame | None = None,
        horizon: int | None = None,
        level: Levels = (80, 95),
        samples: int = 100,
    ) -> pd.DataFrame:
        """Forecasts each series from its last value: those of `data`, or else those that `fit` saw.

        Returns the columns `unique_id, ds, forecast, forecast-std`, the quantiles `forecast-lo-L, forecast-hi-L` for
        each percentage L in `level`, and `forecast-median`, in the data's own units. `samples` is the number of passes
        with dropout, for a network that has it. `future` holds the future covariates, unless the data has them in rows
        after its last value.
        """
        levels, panel = predict.check_levels(level), self.fitted.lay_out(data).knowing(future)
        return predict.table(self.fitted.onwards(panel, horizon, samples), levels)

    def backtest(
        self,
        data: Data,
        start: Any = None,
        step: int = 1,
        *,
        horizon: int | None = None,
        level: Levels = (80, 95),
        samples: int = BACKTEST_SAMPLES,
    ) -> pd.DataFrame:
        """Forecasts every full window of `data` whose first step is at or after `start`, `step` rows apart.

        Nothing is refitted. Returns the columns of `predict`, then `cutoff`, the last time that a window read, and
        the real `y`. Without `start`, the windows are those after what `fit` saw or, if `data` goes no further, in
        its last fifth. Windows that `fit` saw come with a warning.
        """
        levels, panel = predict.check_levels(level), self.fitted.lay_out(data)
        return predict.table(self._rolling(panel, start, step, horizon, samples), levels, panel)

    def evaluate(
        self,
        data: Data,
        start: Any = None,
        step: int = 1,
        *,
        horizon: int | None = None,
        level: Levels = (80, 95),
        samples: int = BACKTEST_SAMPLES,
    ) -> pd.DataFrame:
        """Scores that backtest: a row each for this model and for the last-value and seasonal naive forecasts."""
        levels, panel = predict.check_levels(level), self.fitted.lay_out(data)
        return evaluate.scores(self._rolling(panel, start, step, horizon, samples), panel, levels)

    def plot(
        self,
        data: Data | None = None,
        *,
        path: FilePath | None = None,
        series: Sequence[Hashable] | None = None,
        future: pd.DataFrame | None = None,
        horizon: int | None = None,
        level: Levels = (80, 95),
        samples: int = 100,
    ) -> "Figure":
        """Draws what `predict` returns as a fan chart, for the first twelve of `series` (by default, of all).

        With `path` the chart is saved there. Without, it is a pyplot figure, for a notebook or `pyplot.show()`.
        """
        from rnnfast.forecast.charts import plot  # matplotlib takes most of a second

        levels, panel = predict.check_levels(level), self.fitted.lay_out(data).knowing(future)
        names = [series] if isinstance(series, str) else list(panel.tracks if series is None else series)
        if not names or set(names) - set(panel.tracks):
            raise DataError(f"series must name some of {listing(panel.tracks)}; got {series!r}")
        table = predict.table(self.fitted.onwards(panel, horizon, samples), levels)
        with plot.canvas(path) as figure:
            plot.fan_chart(figure, panel, table, levels, names)
        return figure

    def plot_loss(self, *, path: FilePath | None = None) -> "Figure":
        """Draws the training loss and the held-out score against the step. `path` is as in `plot`."""
        from rnnfast.forecast.charts import plot

        with plot.canvas(path) as figure:
            plot.loss_chart(figure, self.fitted.checks)
        return figure

    def save(self, path: FilePath) -> None:
        """Writes the model, and the last `history` steps of each series. An earlier file is replaced atomically."""
        store.save(self.fitted, path)

    @classmethod
    def load(cls, path: FilePath, *, device: str | torch.device | None = None, verbose: bool = True) -> Self:
        """Reads what `save` wrote, in this version or an earlier one. Nothing in the file is run as code."""
        fitted = store.load(path, device_name(device))
        model = cls(**asdict(fitted.layout.settings), verbose=verbose)
        model.covariates, model._fitted = replace(fitted.layout.covariates, categories={}), fitted
        return model

    def check(self, data: Data, future: pd.DataFrame | None = None) -> None:
        """Raises at once what `predict` would raise about the future covariates after `fit(data)`."""
        if self.covariates.future:
            given, _, whole = self._prepare(data, None)
            shared = {name: given[name] for name in ("horizon", "gap", "device", "seed")} | {"batch_size": 1}
            Windows(whole.knowing(future), Layout.pretrained(for_pretrained(shared, ()), whole, ())).check_future()

    def trainer(self, data: Data, *, fused: bool = True) -> Trainer:
        """Of a new network, for timing `trainer.step()`. `fused=False` puts it on torch's own operations."""
        given, training, whole = self._prepare(data, None)
        return new_trainer(new_layout(given | {"pretrained": False}, training, whole), training, fused=fused)

    def _rolling(self, panel: Panel, start: Any, step: int, horizon: int | None, samples: int) -> list[Forecast]:
        forecasts = self.fitted.rolling(panel, start, step, horizon, samples)
        if flattery := self.fitted.flattery(panel, start, horizon):
            warnings.warn(flattery, stacklevel=3)
        return forecasts

    def _prepare(self, data: Data, validation: Data | None) -> tuple[dict[str, Any], Panel, Panel]:
        """The settings so far, the part to train on, and the whole."""
        processes.join()
        covariates = self.covariates.of(data, *([] if validation is None else [validation]))
        training, whole = split(data, validation, max(FEWEST_STEPS, self.horizon), covariates)
        if covariates.categories:
            beside = (track.covariates_at(track.times)[~np.isnan(track.values)] for track in whole.tracks.values())
            covariates.check_seen(np.any([(rows == 1).any(axis=0) for rows in beside], axis=0))
        return complete(self._given, whole), training, whole

    @property
    def _talks(self) -> bool:
        return self.verbose and processes.rank() == 0

    def _note(self, text: str) -> None:
        if self._talks:
            print(text, file=sys.stderr)


def _constant(panel: Panel) -> list[Hashable]:
    return [name for name, track in panel.tracks.items() if np.nanmin(track.values) == np.nanmax(track.values)]
