"""LSTMCell, GRUCell and RNNCell: torch's single steps on the fused kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from rnnfast import engine
from rnnfast.module import DEFAULTS, Fused

_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class FusedCell(Fused, nn.RNNCellBase):
    """Takes its layer's keyword-only options too. Each call is a sequence of one step, and so draws its own masks."""

    _setting_names = ("_kind", "training")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in DEFAULTS if name in kwargs and name != "nonlinearity"}
        super().__init__(*args, **kwargs)
        self._set_options(**options)
        if options:  # torch checks no `nonlinearity` until the first call
            self._add_norms()

    def _suffixes(self) -> list[str]:
        return [""]

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """As in torch: (B, I) or (I,) input gives the next h, or an LSTM's next (h, c)."""
        if isinstance(input, Proxy):
            return self._as_leaf(input, hx)
        own = self._parameters
        weights: list[Any] = [own[name] if name in own else getattr(self, name) for name in _NAMES]
        if weights[2] is None or weights[3] is None:
            bias = weights[2] if weights[3] is None else weights[3]
            weights[2:] = [] if bias is None else [torch.zeros_like(bias) if b is None else b for b in weights[2:]]
        settings = self._settings(len(weights) == 4)
        if len(settings.equations.parameters) > len(weights):
            weights = self._with_norms(settings, weights)
        return engine.call(settings, weights, input, hx)


class LSTMCell(FusedCell, nn.LSTMCell):
    """`torch.nn.LSTMCell` on fused kernels.

    >>> h, c = rnnfast.LSTMCell(32, 128)(torch.randn(16, 32))
    """

    _kind = "lstm"


class GRUCell(FusedCell, nn.GRUCell):
    """`torch.nn.GRUCell` on fused kernels."""

    _kind = "gru"


class RNNCell(FusedCell, nn.RNNCell):
    """`torch.nn.RNNCell` on fused kernels. It takes every `nonlinearity` that `rnnfast.RNN` does."""

    _kind = "rnn"
    _option_names = ("nonlinearity",)
