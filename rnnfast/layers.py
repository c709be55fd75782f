"""LSTM, GRU and RNN: torch's layers with a fused `forward`, and the options that torch lacks."""

from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from rnnfast import engine
from rnnfast.engine.plan import Lengths
from rnnfast.module import Fused
from rnnfast.reference import Weights


class Recurrent(Fused, nn.RNNBase):
    """What the three layers share."""

    _setting_names = ("_kind", "proj_size", "bidirectional", "batch_first", "dropout", "training")

    def _suffixes(self) -> list[str]:
        directions = ("", "_reverse") if self.bidirectional else ("",)
        return [f"_l{layer}{direction}" for layer in range(self.num_layers) for direction in directions]

    def _weights_have_changed(self) -> bool:
        """As in torch, but quick to say no: its two attribute lookups per weight take as long as a small layer."""
        own, shadows = self._parameters, self.__dict__
        for reference, name in zip(self._flat_weight_refs, self._flat_weights_names, strict=False):
            if reference is None or reference() is not own.get(name, self) or name in shadows:
                return super()._weights_have_changed()
        return False

    def _fused_forward(self, input: Any, hx: Any, *steering: Any) -> Any:
        if isinstance(input, Proxy):
            names = "lengths", "mask", "reset", "return_cells"
            return self._as_leaf(input, hx, **dict(zip(names, steering, strict=False)))
        self._update_flat_weights()  # the weights are those that torch's `forward` would read, whoever put them there
        settings, weights = self._settings(self.bias), self._flat_weights
        if "gain_ih" in settings.equations.parameters:
            weights = self._with_norms(settings, weights)  # type: ignore[arg-type,assignment]
        return engine.call(settings, weights, input, hx, *steering)  # type: ignore[arg-type]

    @property
    def all_weights(self) -> list[Any]:
        """As in torch, but with layer norm each entry is a `Weights`, which gives `rnnfast.functional` the gains."""
        names = self._settings(self.bias).equations.parameters
        if "gain_ih" not in names:
            return super().all_weights
        return [Weights(**{name: getattr(self, name + suffix) for name in names}) for suffix in self._suffixes()]

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        lengths: Lengths = None,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> Any:
        """As in torch. `lengths` is (B,); `mask` and `reset` are shaped like the input without its last axis."""
        # Not keyword-only: the TorchScript exporter for ONNX passes every argument by position, defaults too.
        return self._fused_forward(input, hx, lengths, mask, reset)


class LSTM(Recurrent, nn.LSTM):
    """`torch.nn.LSTM` on fused kernels: the same arguments, parameters and results.

    >>> layer = rnnfast.LSTM(32, 128, num_layers=2, batch_first=True)
    >>> output, (h, c) = layer(torch.randn(16, 100, 32))

    The keyword-only options are described in docs/options.md.
    """

    _kind = "lstm"

    def __init__(
        self,
        *args: Any,
        activation: str = "tanh",
        gate_activation: str = "sigmoid",
        input_dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        zoneout: float = 0.0,
        layer_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._set_options(
            activation=activation,
            gate_activation=gate_activation,
            input_dropout=input_dropout,
            recurrent_dropout=recurrent_dropout,
            weight_dropout=weight_dropout,
            zoneout=zoneout,
            layer_norm=layer_norm,
        )
        self._add_norms()

    def forward(  # type: ignore[override]
        self,
        input: Tensor | PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        lengths: Lengths = None,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
        return_cells: bool = False,
    ) -> Any:
        """As for the other layers. `return_cells` adds a third result: the last layer's c at every step."""
        return self._fused_forward(input, hx, lengths, mask, reset, return_cells)


class GRU(Recurrent, nn.GRU):
    """`torch.nn.GRU` on fused kernels: the same arguments, parameters and results.

    >>> layer = rnnfast.GRU(32, 128, recurrent_dropout=0.2)
    >>> output, h = layer(torch.randn(100, 2, 32), lengths=[100, 60])

    The keyword-only options are described in docs/options.md.
    """

    _kind = "gru"

    def __init__(
        self,
        *args: Any,
        activation: str = "tanh",
        gate_activation: str = "sigmoid",
        reset_after: bool = True,
        input_dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        zoneout: float = 0.0,
        layer_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._set_options(
            activation=activation,
            gate_activation=gate_activation,
            reset_after=reset_after,
            input_dropout=input_dropout,
            recurrent_dropout=recurrent_dropout,
            weight_dropout=weight_dropout,
            zoneout=zoneout,
            layer_norm=layer_norm,
        )
        self._add_norms()


class RNN(Recurrent, nn.RNN):
    """`torch.nn.RNN` on fused kernels, with more choices of `nonlinearity`: y = act(x Wx + y_prev Wy + b).

    >>> layer = rnnfast.RNN(2, 1, nonlinearity="sigmoid")
    >>> output, h = layer(torch.randn(3, 4, 2))

    The keyword-only options are described in docs/options.md.
    """

    _kind = "rnn"
    _option_names = ("nonlinearity",)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        input_dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        zoneout: float = 0.0,
        layer_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, "relu" if nonlinearity == "relu" else "tanh", *args, **kwargs
        )
        self._set_options(
            nonlinearity=nonlinearity,
            input_dropout=input_dropout,
            recurrent_dropout=recurrent_dropout,
            weight_dropout=weight_dropout,
            zoneout=zoneout,
            layer_norm=layer_norm,
        )
        self._add_norms()


SimpleRNN = RNN
