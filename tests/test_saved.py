"""What version 0.1.0 stored still opens, whole. Each file comes with an input and the output that it gave."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import rnnfast

SAVED = Path(__file__).parent / "saved"


class Doubled(nn.GRU):
    def forward(self, x):
        return super().forward(2 * x)


def test_a_pickled_model():
    stored = torch.load(SAVED / "model-0.1.0.pt", weights_only=False)
    for name, layer in stored["layers"].items():
        x = stored["x"][0] if "Cell" in name else stored["x"]
        torch.testing.assert_close(layer(x), stored["results"][name])
        assert "CPU kernel" in rnnfast.explain(layer, x)
        assert repr(layer) == stored["reprs"][name]
        layer.zoneout = 1.0
        assert not layer(x)[0].any()


def test_a_keras_file():
    os.environ["KERAS_BACKEND"] = "torch"
    keras = pytest.importorskip("keras")
    import rnnfast.keras

    model, stored = keras.saving.load_model(SAVED / "model-0.1.0.keras"), np.load(SAVED / "model-0.1.0.npz")
    np.testing.assert_allclose(model.predict(stored["x"], verbose=0), stored["y"], rtol=0, atol=1e-6)
    assert "CPU kernel" in rnnfast.explain(model, stored["x"])
