"""The specification of a stack of layers, as a loop of plain torch operations.

It judges the kernels, so it shares no equation with them. It also serves whatever they cannot: other devices and
dtypes when an option rules out torch's own layers, and torch's transforms.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from rnnfast_kernels import noise
from rnnfast_kernels.problem import RESET, SKIP, Inputs, Outputs

# From a step's inputs (B, I), the states (B, H), a direction's parameters and recurrent dropout's mask to new states.
Step = Callable[[Sequence[Tensor], Sequence[Tensor], Any, Tensor | None], Sequence[Tensor]]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "identity": lambda x: x,
    "softsign": F.softsign,
    "hard_sigmoid": lambda x: (x / 6 + 1 / 2).clamp(0, 1),
}


class Weights(NamedTuple):
    """One direction's parameters, in torch's layout. The norm fields are set for a cell with layer norm."""

    weight_ih: Tensor  # (G*H, I)
    weight_hh: Tensor  # (G*H, H)
    bias_ih: Tensor | None = None  # (G*H,)
    bias_hh: Tensor | None = None  # (G*H,)
    gain_ih: Tensor | None = None  # (G*H,) scales the normalised input product
    gain_hh: Tensor | None = None  # (G*H,) scales the normalised recurrent product
    gain_c: Tensor | None = None  # (H,) scales an LSTM's normalised c
    bias_c: Tensor | None = None  # (H,)
    weight_hr: Tensor | None = None  # (P, H) projects an LSTM's h, which is then P wide wherever it appears


class Equations(NamedTuple):
    """Names a built-in cell."""

    kind: str  # "lstm", "gru" or "rnn"
    parameters: tuple[str, ...] = Weights._fields[:4]  # the fields of `Weights` that it has, in the order given
    activation: str = "tanh"
    gate_activation: str = "sigmoid"
    reset_after: bool = True

    @property
    def states(self) -> int:
        return 2 if self.kind == "lstm" else 1

    def step(
        self, x: Sequence[Tensor], states: Sequence[Tensor], parameters: Sequence[Tensor], mask: Tensor | None
    ) -> Sequence[Tensor]:
        """A `Step`."""
        w, h = Weights(**dict(zip(self.parameters, parameters, strict=True))), states[0]
        act, gate = ACTIVATIONS[self.activation], ACTIVATIONS[self.gate_activation]

        def recurrent(value: Tensor, rows: slice = slice(None)) -> Tensor:
            gain, bias = (None if p is None else p[rows] for p in (w.gain_hh, w.bias_hh))
            return _normalise(F.linear(value if mask is None else value * mask, w.weight_hh[rows]), gain, bias)

        gx = _normalise(F.linear(x[0], w.weight_ih), w.gain_ih, w.bias_ih)
        if self.kind == "rnn":
            return (act(gx + recurrent(h)),)
        if self.kind == "lstm":
            i, f, g, o = (gx + recurrent(h)).chunk(4, dim=-1)
            c = gate(f) * states[1] + gate(i) * act(g)
            h = gate(o) * act(_normalise(c, w.gain_c, w.bias_c))
            return h if w.weight_hr is None else F.linear(h, w.weight_hr), c

        split = 2 * h.shape[-1]
        if self.reset_after:
            gh = recurrent(h)
            r, z = gate(gx[:, :split] + gh[:, :split]).chunk(2, dim=-1)
            n = act(gx[:, split:] + r * gh[:, split:])
        else:
            r, z = gate(gx[:, :split] + recurrent(h, slice(split))).chunk(2, dim=-1)
            n = act(gx[:, split:] + recurrent(r * h, slice(split, None)))
        return ((1 - z) * n + z * h,)


def _normalise(value: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    """Layer norm where there is a gain, then the bias."""
    if gain is not None:
        value = F.layer_norm(value, gain.shape, eps=1e-5) * gain
    return value if bias is None else value + bias


def stack(
    step: Step, inputs: Inputs, shapes: Outputs, directions: int = 1, zoneout: float = 0.0, loop: Any = None
) -> Outputs:
    """Runs every layer and direction. `shapes` are those of the results, and `loop` can stand in for `run`."""
    x, flags, seeds, mask = inputs.sequences, inputs.flags, inputs.seeds, inputs.recurrent_mask
    first = inputs.states or [x[0].new_zeros(shape) for shape in shapes.states]
    packing = None if inputs.starts is None else Packing(flags, x[0].device)
    x, last = tuple(map(packing.pad, x)) if packing else x, []

    for start in range(0, len(inputs.parameters), directions):
        both = []
        for d, n in enumerate(range(start, start + directions)):
            outputs, states = (loop or run)(
                lambda x, states, n=n: step(x, states, inputs.parameters[n], None if mask is None else mask[n]),  # type: ignore[misc]
                x if flags is None else [_zeroed((flags[d] & SKIP).bool(), part) for part in x],
                [state[n] for state in first],
                max(1, len(shapes.sequences)),
                d == 1,
                None if flags is None else flags[d],
                zoneout,
                None if seeds is None else seeds[:, n],
            )
            both.append(outputs)
            last.append(states)
        sequences = [torch.cat(parts, dim=2) for parts in zip(*both, strict=True)]
        x = (sequences[0],)
    sequences = sequences[: len(shapes.sequences)]
    return Outputs(
        tuple(map(packing.pack, sequences) if packing else sequences), tuple(map(torch.stack, zip(*last, strict=True)))
    )


def run(
    step: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
    sequences: Sequence[Tensor],
    states: Sequence[Tensor],
    outputs: int = 1,
    reverse: bool = False,
    flags: Tensor | None = None,
    zoneout: float = 0.0,
    seeds: Tensor | None = None,
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """One direction of one layer, with flags (T, B). Returns the first few states at every step, then the last."""
    steps = list(zip(*[sequence.unbind() for sequence in sequences], strict=True))
    history = [states] * len(steps)

    for t in reversed(range(len(steps))) if reverse else range(len(steps)):
        x = steps[t]
        if flags is not None:
            skip, reset = ((flags[t] & bit).bool() for bit in (SKIP, RESET))
            states = [_zeroed(reset, state) for state in states]
        new = step(x, states)
        if seeds is not None:
            keep = draw(seeds, t) < round(zoneout * 2**noise.BITS)
            new = [torch.where(k[:, : a.shape[1]], a, b) for k, a, b in zip(keep, states, new, strict=True)]
        elif zoneout:
            new = [zoneout * a + (1 - zoneout) * b for a, b in zip(states, new, strict=True)]
        if flags is None:
            history[t] = states = new
        else:
            history[t] = [_zeroed(skip, state) for state in new[:outputs]]
            states = [torch.where(by_row(skip, a), a, b) for a, b in zip(states, new, strict=True)]
    return [torch.stack([found[k] for found in history]) for k in range(outputs)], states


def by_row(rows: Tensor, like: Tensor) -> Tensor:
    return rows.reshape(*rows.shape, *[1] * (like.dim() - rows.dim()))


def _zeroed(rows: Tensor, tensor: Tensor) -> Tensor:
    return tensor.masked_fill(by_row(rows, tensor), 0)


def draw(seeds: Tensor, t: Tensor | int) -> Tensor:
    """The seeds' random numbers at step t, with int64 standing in for uint32."""
    x = (seeds.long() + t * noise.STRIDE) & 0xFFFFFFFF
    for shift, multiplier in noise.ROUNDS:
        x = ((x ^ (x >> shift)) * multiplier) & 0xFFFFFFFF
    return x >> (32 - noise.BITS)


class Packing:
    """Moves rows between (N, F) packed data and a (T, B, F) padded tensor whose other rows the flags skip."""

    def __init__(self, flags: Tensor, device: torch.device, upload: Callable[..., Tensor] = Tensor.to) -> None:
        self._shape = flags.shape[1:]
        self._positions = upload((flags[0] == 0).flatten().nonzero().flatten(), device)

    def pad(self, data: Tensor) -> Tensor:
        padded = data.new_zeros(self._shape.numel(), data.shape[1]).index_copy(0, self._positions, data)
        return padded.unflatten(0, self._shape)

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._positions)
