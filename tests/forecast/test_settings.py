import pytest

from rnnfast.forecast import Forecaster
from tests.forecast.samples import small, waves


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
        {"hidden_size": 8, "pretrained": True},
    ],
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} must"):
        Forecaster(**{"horizon": 3} | bad)
