import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rnnfast.forecast.data.panel import split
from rnnfast.forecast.model import windows as module
from rnnfast.forecast.model.layout import Layout
from rnnfast.forecast.model.windows import Windows
from rnnfast.forecast.settings import complete, for_new_network


def build(data, **given):
    training, whole = split(data, None, least=8)
    settings = for_new_network(
        complete({"horizon": 3, "history": 6, "gap": 0, "device": "cpu"} | given, whole), training, whole
    )
    layout = Layout.new(settings, training, whole)
    return Windows(training, layout), Windows(whole, layout)


def unscaled(batch):
    return (batch.units.centre + batch.units.scale * part for part in (batch.history, batch.target))


@pytest.mark.parametrize("scaling", ["window", "global"])
@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("gap", [0, 2])
def test_windows_are_runs_of_one_series_and_targets_split_at_the_cut(scaling, joint, gap):
    counting = np.arange(50.0)[:, None] + [0, 1000]  # a value gives away its series and its time
    training, whole = build(counting, scaling=scaling, joint=joint, gap=gap)
    for windows, origins, times in [
        (training, training.origins(), range(6 + gap, 40)),
        (whole, whole.origins(whole.places(after=training.panel)), range(40, 50)),
    ]:
        batch = windows.gather(origins)
        history, target = (part.round() for part in unscaled(batch))
        counted = batch.weight == 1
        assert (history.diff(dim=1) == 1).all()
        assert torch.equal(target[counted], (history[:, -1:] + gap + torch.arange(1, 4)[:, None])[counted])
        assert set((target[counted] % 1000).tolist()) == set(times)


def test_a_missing_value_repeats_the_past_and_does_not_count():
    data = np.arange(50.0)
    data[[3, 7]] = np.nan
    training, _ = build(data)
    batch = training.gather(training.origins()[:1])
    assert next(unscaled(batch)).round().flatten().tolist() == [0, 1, 2, 2, 4, 5]
    assert batch.weight.flatten().tolist() == [1, 0, 1]


def test_scaling_does_not_look_ahead():
    data = np.random.default_rng(0).standard_normal(50)
    data[10:22] = 0  # so that the floor on the scale matters
    changed = np.r_[data[:21], 1000 * data[21:]]
    before, after = (windows.gather(windows.origins()[:16]) for windows, _ in map(build, (data, changed)))
    assert torch.equal(before.history, after.history)
    assert torch.equal(before.units.scale, after.units.scale)
    assert before.units.scale.min() > 0


def test_values_older_than_the_history_do_not_set_the_scale():
    data = np.random.default_rng(0).normal(10, 1, 50)
    shrunk = np.r_[10_000 * data[:30], data[30:]]
    plain, other = (windows.gather(windows.origins(windows.latest())) for _, windows in map(build, (data, shrunk)))
    assert torch.equal(plain.units.scale, other.units.scale)


def test_small_changes_in_large_values_survive():
    data = np.random.default_rng(0).integers(9, size=50).astype(float)
    plain, shifted = (windows.gather(windows.origins()) for windows, _ in map(build, (data, data + 1e12)))
    assert_close(plain.history, shifted.history)


def test_batches_are_bounded_and_complete(monkeypatch):
    monkeypatch.setattr(module, "BATCH_VALUES", 5000)
    windows, _ = build(np.arange(50.0))
    pieces = [batch.units.centre for batch in windows.batches(windows.origins())]
    assert len(pieces) > 1
    assert torch.equal(torch.cat(pieces), windows.gather(windows.origins()).units.centre)
