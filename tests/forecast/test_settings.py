import numpy as np
import pytest

from rnnfast.forecast import Forecaster
from rnnfast.forecast.data.frames import observations
from rnnfast.forecast.data.panel import Panel
from rnnfast.forecast.settings import find_season
from tests.forecast.samples import small, walks, waves


@pytest.mark.parametrize("period", [4, 7, 12, 24])
def test_finds_the_season_under_noise_and_trend(period):
    data = waves(600, period=period, noise=0.4).add(0.005 * np.arange(600), axis=0)
    assert find_season(Panel.of(observations(data))) == period


@pytest.mark.parametrize("data", [walks(600, 5), walks(600, 5).diff(), walks(6, 1)])
def test_finds_none_in_walks_or_noise(data):
    assert find_season(Panel.of(observations(data))) == 1


def test_a_segment_spans_the_season():
    settings = small(48).trainer(waves(2000, period=24)).settings
    assert (settings.segment, settings.history) == (24, 336)


@pytest.mark.parametrize(
    "bad",
    [
        {"horizon": 0},
        {"horizon": 2.5},
        {"history": 1},
        {"gap": -1},
        {"cell": "LSTM"},
        {"dropout": 1},
        {"scaling": "none"},
        {"learning_rate": float("nan")},
        {"seed": 2**70},
    ],
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} must"):
        Forecaster(**{"horizon": 3} | bad)
