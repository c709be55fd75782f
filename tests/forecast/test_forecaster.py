import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal

from rnnfast.forecast import DataError
from rnnfast.forecast.data.panel import split
from rnnfast.forecast.model import fitting, train
from rnnfast.forecast.model.heldout import HeldOut
from rnnfast.forecast.model.windows import Windows
from tests.forecast.samples import new_windows, small, to_long, walks, waves

DATA = waves(212)
PAST, FUTURE = DATA[:200], DATA[200:]
BANDS = ["forecast-lo-95", "forecast-lo-80", "forecast-median", "forecast-hi-80", "forecast-hi-95"]


@pytest.fixture(scope="module")
def model():
    return small(12, learning_rate=0.01).fit(PAST, max_steps=150)


def quick(data, **settings):
    return small(**settings).fit(data, max_steps=3).predict(samples=3)


def test_forecasts_a_wave_in_its_own_units_and_dates(model):
    table, truth = model.predict(), to_long(FUTURE)
    assert list(table.columns) == [
        *("unique_id", "ds", "forecast", "forecast-std"),
        *("forecast-lo-80", "forecast-hi-80", "forecast-lo-95", "forecast-hi-95", "forecast-median"),
    ]
    assert table[["unique_id", "ds"]].to_numpy().tolist() == truth[["unique_id", "ds"]].to_numpy().tolist()
    # Noise alone gives an error of 0.12, and the mean of each series 0.95.
    assert (table["forecast"] - truth["y"]).abs().mean() < 0.25
    assert (np.diff(table[BANDS], axis=1) > 0).all()


def test_other_data_in_other_units(model):
    table, other = model.predict(samples=5), model.predict(PAST.add_prefix("new ") * 1e6 - 3, samples=5)
    assert list(other["unique_id"].unique()) == ["new a", "new b"]
    np.testing.assert_allclose((other["forecast"] + 3) / 1e6, table["forecast"], 1e-6)
    np.testing.assert_allclose(other["forecast-std"] / 1e6, table["forecast-std"], 1e-4)


def test_another_horizon_extends_the_same_forecast(model):
    short, usual, long = (model.predict(PAST["a"], horizon=steps, samples=5) for steps in (5, None, 90))
    assert_frame_equal(short, usual[:5])
    assert_frame_equal(usual, long[:12])
    assert np.isfinite(long[BANDS]).all(axis=None)


@pytest.mark.parametrize("settings", [{}, {"teacher_forcing": True}])
def test_bands_hold_their_share_within_and_beyond_the_trained_horizon(settings):
    fitted = small(4, history=16, **settings).fit(walks(400, 20), max_steps=60)
    fresh = walks(76, 400, seed=1)
    table = fitted.predict(fresh[:60], horizon=16, samples=8).assign(y=to_long(fresh[60:])["y"])
    for _, part in table.groupby(table["ds"] >= 64):
        assert 0.73 < part["y"].between(part["forecast-lo-80"], part["forecast-hi-80"]).mean() < 0.87
        assert 0.90 < part["y"].between(part["forecast-lo-95"], part["forecast-hi-95"]).mean() < 0.99


def test_a_seed_repeats_a_run_and_leaves_the_callers_generator_alone():
    state = torch.get_rng_state()
    table = quick(PAST)
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(3)
    assert_frame_equal(quick(to_long(PAST)), table, check_exact=True)
    assert not quick(PAST, seed=1).equals(table)


def test_a_chosen_seed_repeats_the_run():
    first = small(seed=None).fit(PAST, max_steps=3)
    assert_frame_equal(quick(PAST, seed=first.settings.seed), first.predict(samples=3), check_exact=True)


@pytest.mark.parametrize("scaling", ["window", "global"])
def test_held_out_values_do_not_reach_the_training_that_they_judge(scaling):
    changed = PAST.copy()
    changed.iloc[160:] = 1e6 * walks(40, 2).to_numpy()
    weights = []
    for data in PAST, changed:
        trainer = small(scaling=scaling).trainer(data)
        with train.seeded(trainer.settings):
            for _ in range(10):
                trainer.step()
        weights.append(torch.nn.utils.parameters_to_vector(trainer.parameters))
    assert torch.equal(*weights)


def test_stops_early_and_keeps_the_best_weights(monkeypatch):
    monkeypatch.setattr(fitting.Fitting, "_spent", lambda _: True)  # or it would go on to the held-out values
    monkeypatch.setattr(fitting, "find_periods", lambda _: ())
    training, _ = split(walks(80, 1), None, least=8)
    fitted = small(learning_rate=0.02).fit(walks(80, 1)).fitted
    best = min(fitted.checks, key=lambda check: check.score)
    assert best.step < fitted.checks[-1].step < fitting.NEW.steps
    windows = Windows(fitted.panel, fitted.layout)
    assert HeldOut(windows, windows.places(after=training), 1).score(fitted.network) == best.score


@pytest.mark.parametrize(("limit", "steps"), [({"max_steps": 13}, 13), ({"time_limit": 1e-9}, 1)])
def test_a_limit_holds_for_all_training_together(limit, steps, monkeypatch):
    step, calls = train.Trainer.step, []
    monkeypatch.setattr(train.Trainer, "step", lambda trainer: calls.append(1) or step(trainer))
    small().fit(PAST, **limit)
    assert len(calls) == steps


def test_divergence_leaves_a_finite_forecast():
    assert np.isfinite(quick(PAST, learning_rate=1e30)[BANDS]).all(axis=None)


def test_forecast_follows_validation_and_gap():
    table = small(2, gap=3).fit(PAST[:150], PAST[150:], max_steps=3).predict(samples=3)
    assert list(table["ds"]) == list(FUTURE.index[3:5]) * 2


def test_reference_configuration():
    reference = {
        **{"horizon": 7, "history": 15, "hidden_size": 250, "dropout": 0.25, "batch_size": 200},
        **{"joint": True, "segment": 1, "teacher_forcing": True, "scaling": "global"},
    }
    prices = (walks(150, 5) + 100).set_axis(pd.bdate_range("2021-01-04", periods=150))
    fitted = small(**reference).fit(prices, max_steps=5)
    assert reference.items() <= vars(fitted.settings).items()
    assert new_windows(fitted, prices).panel.lengths == [120] * 5
    assert fitted.network.encoder.weight_ih_l0.shape == (1000, 5)
    table = fitted.predict(samples=3)
    assert list(table["ds"]) == list(pd.bdate_range(prices.index[-1], periods=8)[1:]) * 5
    np.testing.assert_allclose(table["forecast-hi-95"] - table["forecast"], 1.959964 * table["forecast-std"], 1e-6)
    assert_frame_equal(fitted.predict(prices.iloc[:, ::-1], samples=3), table)
    with pytest.raises(DataError, match="joint model needs the series"):
        fitted.predict(prices.iloc[:, :4])


def test_ragged_gappy_and_constant_series():
    data = PAST.assign(late=PAST["a"][-10:], early=PAST["b"][:90], flat=7.0)
    data.iloc[[3, 50, 51, 197], 0] = np.nan
    table = quick(data).set_index("unique_id")
    assert np.isfinite(table[BANDS]).all(axis=None)
    assert table["ds"].groupby("unique_id").first().to_dict() == {
        name: DATA.index[90 if name == "early" else 200] for name in data
    }
    assert (table.loc["flat", BANDS] == 7).all(axis=None)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (PAST[:15], {}, "too little data for horizon 4"),
        (PAST[:5], {}, "too little data for horizon 4"),
        (PAST, {"history": 190}, "needs a series of 194 steps"),
        (PAST * 0, {}, "stayed constant"),
        (PAST.assign(c=PAST["a"][:-2]), {"joint": True}, "'c' ended earlier"),
        (PAST.assign(c=PAST["a"][-20:]), {"history": 24, "scaling": "global"}, "'c' had none"),
    ],
)
def test_unusable_data_is_refused_before_training(data, settings, message, monkeypatch):
    monkeypatch.delattr(train.Trainer, "step")
    with pytest.raises(DataError, match=message):
        small(**settings).fit(data)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"level": 0.8}, "percentages"),
        ({"level": (80, 100)}, "percentages"),
        ({"horizon": 0}, "horizon must"),
        ({"samples": 0}, "samples must"),
        ({"data": PAST.asfreq("h").ffill()}, "the step is 1 day"),
    ],
)
def test_predict_names_a_bad_argument(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.predict(**arguments)


def test_predict_needs_fit():
    with pytest.raises(RuntimeError, match="call fit"):
        small().predict()


def test_progress_and_notes_go_to_stderr_unless_silenced(capsys):
    small().fit(PAST, max_steps=2)
    assert capsys.readouterr() == ("", "")
    fitted = small(verbose=True).fit(PAST, max_steps=2)
    out, err = capsys.readouterr()
    assert not out
    assert f"history={fitted.settings.history}," in err
    assert "Training: 100%" in err


def test_ctrl_c_keeps_the_best_model_so_far(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fitting, "LAST_SHARE", 0)
        expected = small().fit(PAST, max_steps=25)
    step, calls = train.Trainer.step, itertools.count()

    def interrupted(trainer):
        if next(calls) == 25:
            raise KeyboardInterrupt
        return step(trainer)

    monkeypatch.setattr(train.Trainer, "step", interrupted)
    assert_frame_equal(small().fit(PAST).predict(samples=3), expected.predict(samples=3))


def test_a_short_series_does_not_shorten_the_others_history():
    assert small().trainer(PAST.assign(c=PAST["a"][-3:])).settings == small().trainer(PAST).settings


@pytest.mark.parametrize("cell", ["gru", "rnn"])
def test_other_cells_learn_a_wave(cell):
    table = small(12, cell=cell, learning_rate=0.01).fit(PAST, max_steps=150).predict(samples=5)
    assert (table["forecast"] - to_long(FUTURE)["y"]).abs().mean() < 0.3


def test_one_wild_value_long_ago_does_not_spoil_the_forecast():
    data = PAST.copy()
    data.iloc[60, 0] = 1e25
    table = small(12, history=24, learning_rate=0.01).fit(data, max_steps=400).predict(samples=5)
    assert (table["forecast"] - to_long(FUTURE)["y"]).abs().mean() < 0.3
