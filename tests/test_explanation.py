import re

import torch
from torch import nn

import rnnfast


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(rnnfast.GRU(3, 4, num_layers=2, dropout=0.5))
        self.cell = rnnfast.GRUCell(4, 4)

    def forward(self, x):
        return [self.cell(step) for step in self.encoder(x)[0]]

    def act(self, x):
        return self.cell(x)


def labels(*call):
    lines = rnnfast.explain(*call).splitlines()
    return [re.fullmatch(r"CPU kernel: [^[]*(?:\[(.*)\])?", line)[1] for line in lines]


def test_each_layer_is_named_once_and_repeats_are_counted():
    model, x = Policy(), torch.randn(549, 2, 3)
    assert labels(model, x) == labels(lambda: model(x)) == ["encoder.0", "cell, 549 times"]
    assert labels(model.act, torch.randn(2, 4)) == ["cell"]


def test_layers_outside_a_model():
    gru, lstm, x = rnnfast.GRU(3, 4), rnnfast.LSTM(3, 4), torch.randn(5, 2, 3)
    assert labels(gru, x) == labels(rnnfast.functional.gru, x, None, gru.all_weights) == [None]
    assert labels(lambda: [gru(x), gru(x)]) == ["2 times"]
    assert labels(lambda: [gru(x), lstm(x), gru(x)]) == ["GRU, 2 times", "LSTM"]


def test_a_layer_that_is_still_torchs_is_listed():
    model = Policy()
    rnnfast.restore(model.cell)
    ours, theirs = rnnfast.explain(model, torch.randn(5, 2, 3)).splitlines()
    assert ours.endswith("[encoder.0]")
    assert theirs == "torch, because it was not accelerated [cell]"
    assert rnnfast.explain(model.cell, torch.randn(4)) == "torch, because the call reached no rnnfast layer"
