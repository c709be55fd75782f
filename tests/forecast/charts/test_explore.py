import sys

import numpy as np
import pytest

from rnnfast.cli import main
from rnnfast.forecast import DataError
from rnnfast.forecast.charts.explore import Explorer
from tests.forecast.samples import default, small, waves

DATA = waves(150)


def explorer_of(model, data):
    explorer = Explorer(model.fitted, model.fitted.lay_out(data), None)
    return explorer, explorer.panel.tracks["a"].start


@pytest.mark.parametrize("kind", ["pretrained", "new", "joint"])
def test_a_view_is_the_forecast_from_its_position(kind):
    joint = kind == "joint"
    model = (default() if kind == "pretrained" else small(joint=joint)).fit(DATA[:120], max_steps=3)
    explorer, start = explorer_of(model, DATA)
    assert explorer.positions("a", test=False) == range(start + 1, start + 119)
    assert explorer.positions("a", test=True) == range(start + 119, start + 150)
    view = explorer.view("a", start + 147, model.settings.history, horizon=3, samples=4, level=90)
    expected = model.predict(DATA[:148] if joint else DATA["a"][:148], horizon=3, samples=4, level=90)[:3]
    columns = ["forecast", "forecast-median", "forecast-lo-90", "forecast-hi-90"]
    np.testing.assert_allclose(view.forecast[["forecast", "median", "low", "high"]], expected[columns])
    np.testing.assert_array_equal(view.truth, [*DATA["a"][147:], np.nan])
    assert np.isfinite(explorer.view("a", start + 1, 500, horizon=3, samples=1, level=80).forecast).all(axis=None)


def test_rows_that_the_model_has_seen_are_not_test_data():
    explorer, start = explorer_of(small().fit(DATA, max_steps=1), DATA)
    assert explorer.positions("a", test=True) == range(start + 149, start + 150)
    assert "no test data: the model has seen all of it" in explorer.view("a", start + 149, 20, 4, 1, 80).caption
    assert "this flatters it" in explorer.view("a", start + 140, 20, 4, 1, 80).caption


def test_no_forecast_goes_past_the_future_covariates():
    data = DATA.assign(offer=np.arange(150) % 2)
    data.iloc[-2:, :2] = np.nan
    explorer, start = explorer_of(small(future_covariates="offer").fit(data[:120], max_steps=1), data)
    assert len(explorer.view("a", start + 145, 20, 4, 1, 80).forecast) == 4
    with pytest.raises(DataError, match="lacks a future covariate at 2021-07-29"):
        explorer.view("a", start + 146, 20, 4, 1, 80)


def test_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "bokeh", None)
    assert main(["explore", "data.csv"]) == 1
    assert '".[explore]"' in capsys.readouterr().err
