"""Fused LSTM, GRU and SimpleRNN layers for PyTorch."""

import importlib
from types import ModuleType

from rnnfast import functional, zoo
from rnnfast.cells import GRUCell, LSTMCell, RNNCell
from rnnfast.explanation import explain
from rnnfast.layers import GRU, LSTM, RNN, SimpleRNN
from rnnfast.scan import UnfusedWarning, scan
from rnnfast.serve import freeze
from rnnfast.swap import accelerate, restore

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "SimpleRNN",
    "UnfusedWarning",
    "accelerate",
    "explain",
    "freeze",
    "functional",
    "restore",
    "scan",
    "zoo",
]


def __getattr__(name: str) -> ModuleType:
    """`rnnfast.keras` and `rnnfast.forecast` load on first use: they bring Keras and pandas with them."""
    if name in ("keras", "forecast"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
