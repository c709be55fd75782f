"""The encoder-decoder network and its loss.

Shape letters: B batch, T time points of history, F time points forecast, N series, S time points per recurrent step,
H hidden size.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import rnnfast
from rnnfast import functional
from rnnfast.engine import masks
from rnnfast.forecast.errors import check_choice, check_count
from rnnfast.forecast.model import attention
from rnnfast.forecast.model.graphs import replayed

State = Tensor | tuple[Tensor, ...]

# For each cell: our layer, our function, and the operation that the layer of torch.nn calls.
CELLS: dict[str, tuple[Callable[..., nn.RNNBase], Callable[..., Any], Callable[..., Any]]] = {
    "lstm": (rnnfast.LSTM, functional.lstm, torch.lstm),
    "gru": (rnnfast.GRU, functional.gru, torch.gru),
    "rnn": (rnnfast.RNN, functional.rnn, torch.rnn_tanh),
}


class Dropout(nn.Dropout):
    """Draws its mask as the layers do, which on a CPU takes under a tenth of the time of torch's generator."""

    def forward(self, input: Tensor) -> Tensor:
        return input * masks.dropout_mask(input.shape, self.p, input) if self.training and self.p else input


class Seq2Seq(nn.Module):
    """An RNN encoder and decoder with bilinear attention, which give a mean and a log-precision for each value.

    `dropout` is DropConnect in both RNNs, with one mask for a whole rollout. Each recurrent step reads or writes
    `segment` time points. `past`, `future` and `calendar` count the covariates of each kind; see `forward`.
    `outputs` is how many numbers it gives for each value, for another distribution than the normal one; the first is
    what the decoder reads next. With `feedback=False` the decoder reads no values, and so runs as one call.
    `fused=False` runs the same weights and masks through torch's own RNN and attention operations, for comparison.

    Example:
        network = Seq2Seq(series=5, hidden_size=250, dropout=0.25)
        mu, log_tau = network(history, horizon=7, target=target)  # (B, T, 5) and (B, 7, 5)
        gaussian_loss(mu, log_tau, target).mean().backward()
    """

    outputs, feedback = 2, True  # for a network that was pickled before it had these

    def __init__(
        self,
        series: int = 1,
        hidden_size: int = 128,
        *,
        cell: str = "lstm",
        dropout: float = 0.0,
        segment: int = 1,
        past: int = 0,
        future: int = 0,
        calendar: int = 0,
        outputs: int = 2,
        feedback: bool = True,
        bridge_dropout: float = 0.5,
        fused: bool = True,
    ) -> None:
        super().__init__()
        check_choice("cell", cell, CELLS)
        check_count("segment", segment)
        self.series, self.cell, self.dropout, self.segment, self.fused = series, cell, dropout, segment, fused
        self.outputs, self.feedback = outputs, feedback
        self.widths = {"past": past, "future": future, "calendar": calendar}
        layer, width, known = CELLS[cell][0], segment * series, segment * future + calendar
        self.encoder = layer(width + segment * past + known, hidden_size)
        self.bridge = nn.Sequential(
            nn.Linear(hidden_size, hidden_size),
            nn.SELU(),
            Dropout(bridge_dropout),
            nn.Linear(hidden_size, hidden_size * (2 if cell == "lstm" else 1)),
        )
        self.decoder = layer(width + known, hidden_size)
        self.attention = nn.Linear(hidden_size, hidden_size, bias=False)
        self.head = nn.Linear(2 * hidden_size, outputs * width)

    def forward(
        self, history: Tensor, horizon: int, target: Tensor | None = None, **covariates: Tensor
    ) -> tuple[Tensor, ...]:
        """`mu` and `log_tau`, or as many as `outputs`, each (B, F, N), from `history` (B, T, N).

        With `target` (B, F, N) the decoder reads the true previous values (teacher forcing); without, its own.
        The covariates are `past` (B, T, count), and `future` and `calendar` (B, T + F, count), which are known in
        advance. Of `calendar` the RNNs read one time point per segment, since that fixes the others.
        """
        self._check(history, horizon, target, covariates)
        batch, width, steps = len(history), self.segment * self.series, -(-horizon // self.segment)
        inputs, known = self._inputs(history, covariates)
        encoded, last = self._recurrence(self.encoder)(_joined(inputs), None)
        # The last output is taken from the state: slicing `encoded` would add a zero-filled (T, B, H) gradient.
        bridged = self.bridge(last[0] if self.cell == "lstm" else last)
        state = tuple(half.contiguous() for half in bridged.chunk(2, dim=2)) if self.cell == "lstm" else bridged

        decode, attend = self._recurrence(self.decoder), attention.over(encoded, fused=self.fused)
        previous = history.new_zeros(1 if self.feedback else steps, batch, width)
        if target is not None or not self.feedback:
            if target is not None and len(previous) < steps:
                previous = torch.cat([previous, self._segments(target[:, : (steps - 1) * self.segment])])
            out = self._read_out(decode(_joined([previous, *known]), state)[0], attend)
        else:
            outs = []
            for step in range(steps):
                decoded, state = decode(_joined([previous, *(part[step : step + 1] for part in known)]), state)
                outs.append(self._read_out(decoded, attend))
                previous = outs[-1][..., :width]
            out = torch.cat(outs)
        out = out.view(steps, batch, self.outputs, width).permute(2, 1, 0, 3)
        return out.reshape(self.outputs, batch, -1, self.series)[:, :, :horizon].unbind()

    @torch.no_grad()
    def predict(self, history: Tensor, horizon: int, samples: int = 100, **covariates: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance, each (B, F, N), over `samples` free-running passes with dropout on."""

        def rollout() -> Tensor:
            mu, log_tau = self(history, horizon, **covariates)
            return torch.stack([mu, torch.exp(-log_tau)])

        (mean, noise), (spread, _) = self.sample(rollout, samples)
        return mean, spread + noise

    @torch.no_grad()
    def sample(self, rollout: Callable[[], Tensor], samples: int) -> tuple[Tensor, Tensor]:
        """The mean and variance of what `rollout` returns, over `samples` calls with this network's dropout on."""
        check_count("samples", samples)
        rollout, training = replayed(rollout, self.head.weight.device, calls=samples), self.training
        self.train()
        try:
            mean = rollout().clone()
            spread = torch.zeros_like(mean)
            for count in range(2, samples + 1):  # Welford's update, so that memory does not grow with `samples`
                deviation = rollout() - mean
                mean.add_(deviation, alpha=1 / count)
                spread.addcmul_(deviation, deviation, value=1 - 1 / count)
        finally:
            self.train(training)
        return mean, spread / samples

    def _inputs(self, history: Tensor, covariates: dict[str, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The parts of the encoder's input, and the decoder's that are known in advance; each (steps, B, _)."""
        length, size = history.shape[1], self.segment
        inputs, known = [self._segments(history)], []
        if self.widths["past"]:
            inputs.append(self._segments(covariates["past"]))
        if self.widths["future"]:
            before, after = covariates["future"].tensor_split([length], dim=1)
            inputs.append(self._segments(before))
            known.append(self._segments(F.pad(after, (0, 0, 0, -after.shape[1] % size))))
        if self.widths["calendar"]:
            calendar = covariates["calendar"].transpose(0, 1)
            inputs.append(calendar[(length - 1) % size : length : size])
            known.append(calendar[length::size])
        return inputs, known

    def _segments(self, points: Tensor) -> Tensor:
        """(B, T, N) as the RNNs read it: (ceil(T / S), B, S * N), with zeros before the first point."""
        if short := -points.shape[1] % self.segment:
            points = F.pad(points, (0, 0, short, 0))
        return points.reshape(len(points), -1, self.segment * points.shape[2]).transpose(0, 1)

    def _recurrence(self, layer: nn.RNNBase) -> Callable[[Tensor, State | None], tuple[Tensor, Any]]:
        """The layer as a function of input and state, under one draw of dropout however often it is called."""
        _, ours, theirs = CELLS[self.cell]
        weights: Any = layer.all_weights
        if self.training and self.dropout:
            weights = functional.drop_weights(weights, self.dropout)
        if self.fused:
            return lambda x, state: ours(x, state, weights)

        def run(x: Tensor, state: State | None) -> tuple[Tensor, State]:
            if state is None:
                zeros = x.new_zeros(1, x.shape[1], layer.hidden_size)
                state = (zeros, zeros) if self.cell == "lstm" else zeros
            # With biases, one layer, no dropout between layers, training or not, one direction, time first.
            y, *final = theirs(x, state, weights[0], True, 1, 0.0, torch.is_grad_enabled(), False, False)
            return y, tuple(final) if self.cell == "lstm" else final[0]

        return run

    def _read_out(self, decoded: Tensor, attend: attention.Attend) -> Tensor:
        """Attention and head for decoder outputs (steps, B, H)."""
        return self.head(torch.cat([decoded, attend(self.attention(decoded))], dim=2))

    def _check(self, history: Tensor, horizon: int, target: Tensor | None, covariates: dict[str, Tensor]) -> None:
        check_count("horizon", horizon)
        if history.dim() != 3 or history.shape[2] != self.series:
            raise ValueError(f"history must be (batch, time, {self.series}); got {tuple(history.shape)}")
        batch, length, _ = history.shape
        if target is not None and target.shape != (expected := (batch, horizon, self.series)):
            raise ValueError(f"target must be {expected}; got {tuple(target.shape)}")
        wanted = {kind: (batch, length + horizon * (kind != "past"), n) for kind, n in self.widths.items() if n}
        if (given := {kind: tuple(tensor.shape) for kind, tensor in covariates.items()}) != wanted:
            raise ValueError(f"the covariates must be {wanted}; got {given}")


def _joined(parts: list[Tensor]) -> Tensor:
    """Dense, so that the layers take their quickest path."""
    return torch.cat(parts, dim=2) if len(parts) > 1 else parts[0].contiguous()


def gaussian_loss(mu: Tensor, log_tau: Tensor, y: Tensor) -> Tensor:
    """Twice the negative log-likelihood of each value, up to a constant."""
    return (mu - y).square() * log_tau.exp() - log_tau
