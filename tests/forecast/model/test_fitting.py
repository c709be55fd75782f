"""Which network `fit` keeps, and what it says of that."""

import numpy as np
import pandas as pd
import pytest
import torch

from rnnfast.forecast.model import pretrained
from rnnfast.forecast.model.heldout import HeldOut
from rnnfast.forecast.model.train import Trainer
from tests.forecast.samples import default, small, walks, waves


def is_as_shipped(model):
    return all(map(torch.equal, model.network.parameters(), pretrained.load("cpu").parameters()))


def test_a_short_series_takes_no_training(monkeypatch):
    monkeypatch.delattr(Trainer, "step")
    model = default().fit(waves(500, "a"))
    assert model.method.startswith("Used the pretrained network as it is. Held-out error")
    assert model.settings.pretrained
    assert is_as_shipped(model)


def test_tuning_is_kept_where_it_gains():
    """Each series doubles at its thirtieth value, which only the others can teach."""
    data = pd.DataFrame(np.random.default_rng(0).normal(10, 0.1, (90, 60)))
    data = data.apply(
        lambda one: (one[:34] * np.where(np.arange(34) < 30, 1, 2)).reindex(range(90)).shift(one.name % 56)
    )
    model = default(2, learning_rate=3e-3, batch_size=32).fit(data, max_steps=40)
    assert model.method.startswith("Tuned the pretrained network")
    assert not is_as_shipped(model)


def test_tuning_is_dropped_where_it_does_not():
    model = default(learning_rate=0.3, batch_size=8).fit(walks(200, 5), max_steps=5)
    assert model.method.startswith("Used the pretrained network as it is")
    assert is_as_shipped(model)


def test_a_new_network_is_kept_where_it_wins():
    """The pretrained one cannot read a past covariate."""
    driver = np.random.default_rng(0).standard_normal(501)
    data = pd.DataFrame({"y": driver[:-1], "x": driver[1:]})
    model = default(1, past_covariates="x", history=8).fit(data, max_steps=100)
    assert model.method.startswith("Trained a new network")
    assert model.predict(samples=5)["forecast"].item() == pytest.approx(driver[-1], abs=0.4)


def test_long_data_keeps_the_pretrained_network_if_a_new_one_does_worse(capsys):
    model = default(verbose=True).fit(waves(600, "abcdefghijkl", period=7), max_steps=1)
    assert "Kernel: " in capsys.readouterr().err
    assert is_as_shipped(model)


def test_the_final_network_has_learnt_from_the_held_out_part():
    """The wave changes its period where that part begins."""
    data = pd.concat([waves(400, "a", period=12)[:320], waves(400, "a", period=8)[320:]])
    model = small(history=24, segment=4, learning_rate=0.01).fit(data[:320], data[320:], max_steps=200)
    windows = model.fitted.windows(model.fitted.panel, None)
    held_out = HeldOut(windows, [np.arange(319, 399)], 12)
    assert "steps with the latest values" in model.method
    assert held_out.score(model.network) < 0.9 * min(check.score for check in model.fitted.checks)


def test_a_naive_forecast_that_clearly_wins_is_used(monkeypatch):
    def biased(device, load=pretrained.load):
        network = load(device)
        network.head.bias.data[0] += 5
        return network

    monkeypatch.setattr(pretrained, "load", biased)
    data = waves(300, "a", period=7, noise=0.05)
    model = default(7).fit(data)
    assert "repeats the value 7 steps before" in model.method
    np.testing.assert_allclose(model.predict()["forecast-median"], data["a"][-7:])


def test_a_series_too_short_for_a_new_network_goes_to_the_pretrained_one():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(80, 3, (200, 2)), columns=["a", "b"])
    model = small(7).fit(data, max_steps=2)
    later = data.assign(new=pd.Series(rng.normal(50, 2, 200))[-20:])[["a", "new", "b"]]
    table = model.predict(later, samples=2).set_index("unique_id")
    assert list(table.index.unique()) == ["a", "new", "b"]
    np.testing.assert_allclose(table.loc["new", "forecast"], 50, atol=3)
