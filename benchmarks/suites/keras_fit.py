"""Keras's `fit` on the torch backend, with our layers and with its own. Without Keras the rows are skipped."""

import os
from typing import Any, NamedTuple

import pytest
import torch

from benchmarks.harness.measure import Contender, Contest, Ran
from benchmarks.harness.results import OURS, Label
from benchmarks.suites.grids import Shape
from benchmarks.suites.workload import explain
from rnnfast import engine
from rnnfast.compare import Answer

TITLE = "Keras fit"
SHAPE = Shape(100, 32, 16, 64)
BATCHES = 16  # in the one epoch of a timed call


class FitCase(NamedTuple):
    device: str
    cell: str
    recurrent_dropout: float = 0.0
    shape: Shape = SHAPE

    @property
    def label(self) -> Label:
        """The cells share a group, so that the summary gives their geometric mean."""
        group = "all, with recurrent dropout" if self.recurrent_dropout else "all"
        return Label("float32", group, "training", f"{self.cell} {self.shape}")

    def contest(self) -> Contest:
        os.environ["KERAS_BACKEND"] = "torch"
        keras = pytest.importorskip("keras")
        import rnnfast.keras

        keras.utils.set_random_seed(0)
        steps, batch, inputs, hidden = self.shape[:4]
        x, y = torch.randn(BATCHES * batch, steps, inputs).numpy(), torch.randn(BATCHES * batch, 1).numpy()
        on_device = keras.device(self.device)

        @on_device
        def build(layers: Any, dtype: str) -> Any:
            layer = getattr(layers, self.cell)(hidden, recurrent_dropout=self.recurrent_dropout, dtype=dtype)
            model = keras.Sequential([keras.Input((steps, inputs)), layer, keras.layers.Dense(1, dtype=dtype)])
            model.compile("adam", "mse")
            return model

        @on_device
        def fit(model: Any) -> None:
            model.fit(x, y, batch_size=batch, verbose=0)

        @on_device
        def answer(model: Any) -> Answer:
            """One batch on the first weights, without dropout."""
            model.set_weights(weights)
            output = model(x[:batch])
            gradients = torch.autograd.grad(output.sum(), [weight.value for weight in model.trainable_weights])
            return {"output": output, **{f"gradient {index}": gradient for index, gradient in enumerate(gradients)}}

        def expected() -> Answer:
            with engine.reference_only():  # Keras's own loop does not keep float64
                return answer(build(rnnfast.keras, "float64"))

        ours, theirs = build(rnnfast.keras, "float32"), build(keras.layers, "float32")
        weights = theirs.get_weights()
        contenders = {
            OURS: Contender(explain("training", fit, ours), lambda: fit(ours), lambda: answer(ours)),
            "Keras": Contender(Ran(f"Keras {keras.__version__}"), lambda: fit(theirs), lambda: answer(theirs)),
        }
        return Contest(contenders, expected)


def cases(device: str) -> list[FitCase]:
    return [FitCase(device, cell, rate) for rate in (0.0, 0.2) for cell in ("LSTM", "GRU", "SimpleRNN")]
