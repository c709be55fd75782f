import pytest

from rnnfast.forecast.model import network
from rnnfast.forecast.timing import matched_trainers
from tests.forecast.samples import small, waves


def test_trainers_differ_only_in_their_layers():
    ours, theirs, difference = matched_trainers(small(), waves())
    assert (ours.network.fused, theirs.network.fused) == (True, False)
    assert difference < 1e-4


def test_a_wrong_layer_is_caught_before_timing(monkeypatch):
    layer, function, operation = network.CELLS["lstm"]
    monkeypatch.setitem(network.CELLS, "lstm", (layer, lambda x, *rest: function(1.1 * x, *rest), operation))
    with pytest.raises(RuntimeError, match="differs"):
        matched_trainers(small(), waves())
