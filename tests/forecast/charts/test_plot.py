import numpy as np
import pytest
from matplotlib import pyplot

from tests.forecast.samples import small, walks, waves

NAMES = ("a", r"$\notex$")


@pytest.fixture(scope="module")
def model():
    return small().fit(waves(100, NAMES), max_steps=2)


def test_draws_the_table_under_plain_names(model, tmp_path):
    chart, table = model.plot(path=tmp_path / "fan.png", samples=3), model.predict(samples=3)
    assert (tmp_path / "fan.png").read_bytes().startswith(b"\x89PNG")
    for axes, name in zip(chart.axes, NAMES, strict=True):
        rows, (history, forecast, median) = table[table["unique_id"] == name], axes.lines
        assert axes.get_title("left") == name
        np.testing.assert_array_equal(history.get_ydata(), waves(100, NAMES)[name][-48:])
        np.testing.assert_array_equal(forecast.get_ydata()[1:], rows["forecast"])
        np.testing.assert_array_equal(median.get_ydata()[1:], rows["forecast-median"])
        np.testing.assert_array_equal(forecast.get_xdata()[1:], rows["ds"])
        assert set(rows["forecast-hi-95"]) <= set(axes.collections[1].get_paths()[0].vertices[:, 1])


def test_series_chooses_panels(model):
    chart = model.plot(series="a", samples=2)
    pyplot.close(chart)
    assert [axes.get_title("left") for axes in chart.axes] == ["a"]
    with pytest.raises(ValueError, match="series must name"):
        model.plot(series=["c"])


def test_says_when_it_leaves_series_out():
    chart = small().fit(walks(40, 13), max_steps=1).plot(samples=2)
    pyplot.close(chart)
    assert (len(chart.axes), chart.get_suptitle()) == (12, "The first 12 of 13 series")


def test_loss_chart_marks_the_step_that_was_kept(model, tmp_path):
    best = min(model.fitted.checks, key=lambda check: check.score)
    _, kept = model.plot_loss(path=tmp_path / "loss.svg").axes[1].lines
    assert kept.get_xydata().tolist() == [[best.step, best.score]]
    assert "<svg" in (tmp_path / "loss.svg").read_text(encoding="utf-8")
