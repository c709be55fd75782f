"""Layers that torch lacks. Each cell is a few lines of plain torch, which `scan` fuses: copy one to make your own."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from rnnfast.engine import inputs, masks
from rnnfast.engine.plan import Lengths
from rnnfast.functional import block_linear
from rnnfast.reference import Packing
from rnnfast.scan import sequences_and_state

__all__ = ["SLSTM", "IndRNN", "Layer", "LiGRU", "MinGRU", "MinLSTM", "PeepholeLSTM"]


def _uniform(size: int, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-1 / math.sqrt(size), 1 / math.sqrt(size)))


class SLSTMCell(nn.Module):
    """Beck et al. (2024), "xLSTM". Its state is h, c, the normaliser n and the stabiliser m."""

    states = 4

    def __init__(self, input_size: int, hidden_size: int, heads: int = 1) -> None:
        super().__init__()
        if heads < 1 or hidden_size % heads:
            raise ValueError(f"heads should divide hidden_size, but {heads} does not divide {hidden_size}")
        size = hidden_size // heads
        self.ih = nn.Linear(input_size, 4 * hidden_size)
        self.weight_hh = _uniform(size, 4, heads, size, size)
        with torch.no_grad():  # the paper's start for the forget gate, which remembers for tens to hundreds of steps
            self.ih.bias[hidden_size : 2 * hidden_size] = torch.linspace(3, 6, size).repeat(heads)

    def forward(self, x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        h, c, n, m = state
        i, f, z, o = (gx + block_linear(h, w) for gx, w in zip(self.ih(x).chunk(4, -1), self.weight_hh, strict=True))
        f = F.logsigmoid(f) + m
        f = torch.where(n == 0, -math.inf, f)  # an empty memory has no scale yet
        m = torch.maximum(i, f)
        i, f = torch.exp(i - m), torch.exp(f - m)
        c, n = f * c + i * torch.tanh(z), f * n + i
        return torch.sigmoid(o) * c / n, c, n, m


class MinGRUCell(nn.Module):
    """Feng et al. (2024), "Were RNNs All We Needed?", in its sequential form."""

    states = 1

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.ih = nn.Linear(input_size, 2 * hidden_size)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        z, candidate = self.ih(x).chunk(2, -1)
        return h + torch.sigmoid(z) * (candidate - h)


class MinLSTMCell(nn.Module):
    """From the same paper. The forget and input gates are scaled to sum to one."""

    states = 1

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.ih = nn.Linear(input_size, 3 * hidden_size)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        f, i, candidate = self.ih(x).chunk(3, -1)
        share = torch.sigmoid(F.logsigmoid(i) - F.logsigmoid(f))  # i / (f + i), also where both underflow
        return h + share * (candidate - h)


class LiGRUCell(nn.Module):
    """Ravanelli et al. (2018), "Light Gated Recurrent Units for Speech Recognition".

    The input product has layer norm where the paper has batch norm, so that no sequence depends on the others.
    """

    states = 1

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.ih, self.norm = nn.Linear(input_size, 2 * hidden_size, bias=False), nn.LayerNorm(2 * hidden_size)
        self.hh = nn.Linear(hidden_size, 2 * hidden_size, bias=False)
        nn.init.orthogonal_(self.hh.weight)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        z, candidate = (self.norm(self.ih(x)) + self.hh(h)).chunk(2, -1)
        z = torch.sigmoid(z)
        return z * h + (1 - z) * torch.relu(candidate)


class PeepholeLSTMCell(nn.Module):
    """Gers and Schmidhuber (2000), "Recurrent Nets that Time and Count". Its state is h and c."""

    states = 2

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.ih, self.hh = nn.Linear(input_size, 4 * hidden_size), nn.Linear(hidden_size, 4 * hidden_size, bias=False)
        self.peep_i, self.peep_f, self.peep_o = (_uniform(hidden_size, hidden_size) for _ in range(3))

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        h, c = state
        i, f, g, o = (self.ih(x) + self.hh(h)).chunk(4, -1)
        c = torch.sigmoid(f + self.peep_f * c) * c + torch.sigmoid(i + self.peep_i * c) * torch.tanh(g)
        return torch.sigmoid(o + self.peep_o * c) * torch.tanh(c), c


class IndRNNCell(nn.Module):
    """Li et al. (2018), "Independently Recurrent Neural Network". Each unit feeds back only to itself."""

    states = 1

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.ih, self.feedback = nn.Linear(input_size, hidden_size), nn.Parameter(torch.rand(hidden_size))

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        return torch.relu(self.ih(x) + self.feedback * h)


class Layer(nn.Module):
    """A stack of the subclass's `cell`, made and called like `rnnfast.LSTM`.

    Its state is a (layers * D, B, H) tensor, or a tuple of them for a cell with several `states`.
    """

    cell: ClassVar[Any]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **cell_options: Any,
    ) -> None:
        super().__init__()
        if min(input_size, hidden_size, num_layers) < 1:
            raise ValueError("input_size, hidden_size and num_layers should be greater than zero")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.batch_first, self.bidirectional = batch_first, bidirectional
        self.dropout, directions = inputs.probability("dropout", dropout), 1 + bidirectional
        widths = [input_size if k < directions else directions * hidden_size for k in range(num_layers * directions)]
        self.cells = nn.ModuleList(self.cell(width, hidden_size, **cell_options) for width in widths)
        self.to(device, dtype)

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Any = None,
        lengths: Lengths = None,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
        return_cells: bool = False,
    ) -> Any:
        """Returns `output, state`. `return_cells` adds the last layer's second state at every step."""
        if return_cells and self.cell.states == 1:
            raise ValueError(f"return_cells needs a second state, which {type(self).__name__} lacks")
        states = None if hx is None else [hx] if self.cell.states == 1 else list(hx)
        if isinstance(input, PackedSequence):
            if inputs.steering(lengths, mask, reset):
                raise ValueError("lengths, mask and reset go with a padded input, not with a PackedSequence")
            flags, _ = masks.packing(input.batch_sizes, inputs.packed_batch(input.data, input.batch_sizes), 1)
            packing, states = Packing(flags, input.data.device, masks.upload), _in_order(states, input.sorted_indices)
            padded, states = self._stack(
                packing.pad(input.data), states, return_cells, False, None, flags[0] == 0, None
            )
            results: list[Any] = [input._replace(data=packing.pack(sequence)) for sequence in padded]
            states = _in_order(states, input.unsorted_indices)
        elif input.dim() == 2:
            steering = [None if tensor is None else tensor[:, None] for tensor in (mask, reset)]
            states = states and [state.unsqueeze(1) for state in states]
            results, states = self._stack(input[:, None], states, return_cells, False, lengths, *steering)
            results, states = [result[:, 0] for result in results], [state[:, 0] for state in states]
        else:
            results, states = self._stack(input, states, return_cells, self.batch_first, lengths, mask, reset)
        return results[0], states[0] if self.cell.states == 1 else tuple(states), *results[1:]

    def _stack(
        self, x: Tensor, states: list[Tensor] | None, cells: bool, batch_first: bool, *steering: Any
    ) -> tuple[list[Tensor], list[Tensor]]:
        if x.dim() != 3 or x.shape[2] != self.input_size:
            raise ValueError(f"input should have 2 or 3 axes and {self.input_size} features, but is {tuple(x.shape)}")
        count, directions = self.cell.states, 1 + self.bidirectional
        shape = len(self.cells), x.shape[not batch_first], self.hidden_size
        if states is not None and [state.shape for state in states] != [shape] * count:
            raise ValueError(
                f"hx should be {count} tensor(s) of shape {shape}, but is {[tuple(s.shape) for s in states]}"
            )
        last, both = [], []
        for k, cell in enumerate(self.cells):
            first = tuple(state[k] for state in states) if states else (x.new_zeros(shape[1:]),) * count
            outputs, reverse = 1 + (cells and k >= len(self.cells) - directions), k % directions == 1
            found, state = sequences_and_state(
                cell, x, first if count > 1 else first[0], outputs, batch_first, reverse, *steering
            )
            last.append(state if count > 1 else (state,))
            both.append(found)
            if len(both) == directions:
                results = [torch.cat(parts, 2) if directions > 1 else parts[0] for parts in zip(*both, strict=True)]
                x, both = F.dropout(results[0], self.dropout, self.training and k + 1 < len(self.cells)), []
        return results, [torch.stack(parts) for parts in zip(*last, strict=True)]


def _in_order(states: Any, indices: Tensor | None) -> Any:
    return states if states is None or indices is None else [state.index_select(1, indices) for state in states]


class SLSTM(Layer):
    """xLSTM's scalar LSTM, with exponential gates and `heads` independent groups of units.

    >>> output, (h, c, n, m) = rnnfast.zoo.SLSTM(32, 128, heads=4)(torch.randn(100, 16, 32))
    """

    cell = SLSTMCell

    def __init__(self, input_size: int, hidden_size: int, heads: int = 1, **settings: Any) -> None:
        super().__init__(input_size, hidden_size, heads=heads, **settings)


class MinGRU(Layer):
    """A GRU whose gates see only the input, so it has no recurrent product."""

    cell = MinGRUCell


class MinLSTM(Layer):
    """An LSTM whose gates see only the input, with one state and no recurrent product."""

    cell = MinLSTMCell


class LiGRU(Layer):
    """A GRU without a reset gate, with ReLU and a normalised input product."""

    cell = LiGRUCell


class PeepholeLSTM(Layer):
    """An LSTM whose gates also see c."""

    cell = PeepholeLSTMCell


class IndRNN(Layer):
    """An RNN whose recurrent weight is a vector."""

    cell = IndRNNCell
