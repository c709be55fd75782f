"""Keras 3's recurrent layers on our kernels, for Keras's torch backend.

Each class replaces only `inner_loop`, the pass over time. Arguments, weights, states and saving remain Keras's.

    >>> model = keras.Sequential([keras.Input((None, 16)), rnnfast.keras.LSTM(64), keras.layers.Dense(1)])
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rnnfast import engine, functional, swap
from rnnfast_kernels.cell.operations import ACTIVATIONS

try:
    import keras
except ModuleNotFoundError as error:
    error.add_note("rnnfast.keras needs Keras on torch: install rnnfast[keras], and set KERAS_BACKEND=torch.")
    raise

__all__ = ["GRU", "LSTM", "SimpleRNN"]

_ON_TORCH = keras.backend.backend() == "torch"
if not _ON_TORCH:
    warnings.warn("rnnfast.keras needs KERAS_BACKEND=torch to be fast; Keras's own loop will run.", stacklevel=2)

_ACTIVATIONS = {name: keras.activations.get("linear" if name == "identity" else name) for name in ACTIVATIONS}
_CELLS = (keras.layers.SimpleRNNCell, keras.layers.LSTMCell, keras.layers.GRUCell)


class _Fused(keras.layers.RNN):
    """The pass over time that the three layers share."""

    _gates: tuple[int, ...]  # where Keras keeps each of torch's gates

    def _activations(self) -> dict[str, str | None]:
        """The operation's arguments that name an activation; None where we have no such function."""
        return {"activation": _name(self.activation), "gate_activation": _name(self.recurrent_activation)}

    def _run(self, x: Tensor, state: list[Tensor], weights: functional.AllWeights, **settings: Any) -> Any:
        """Calls the cell's operation. Returns the output and the sequence of final states."""
        raise NotImplementedError

    @property
    def use_cudnn(self) -> bool | str:
        """If set, Bidirectional takes our weights to cuDNN without calling the layer. `restore` uncovers the value."""
        return False if self.built and self._has_kernel() else vars(self).get("use_cudnn", False)

    @use_cudnn.setter
    def use_cudnn(self, value: bool | str) -> None:
        self.__dict__["use_cudnn"] = value

    def inner_loop(self, sequences: Any, initial_state: list[Any], mask: Any, training: bool = False) -> Any:
        """From (B, T, I), states (B, H) and a mask (B, T) to the last output, all outputs and the final states."""
        valid = keras.tree.flatten(mask)[0]
        if self._has_kernel() and self._fits(sequences, initial_state, valid):
            return self._fused_loop(sequences, initial_state, valid, bool(training))
        if _ON_TORCH and not sequences.is_meta:  # Keras infers shapes on the meta device
            engine.note("Keras's own loop, because the kernels cannot express this call")
        return super().inner_loop(sequences, initial_state, mask, training)

    def _has_kernel(self) -> bool:
        if type(self.cell) not in _CELLS:  # a subclass has put in its own
            return False
        # At a rate of 1, some of Keras's paths drop everything and others nothing.
        return _ON_TORCH and all(self._activations().values()) and max(self.dropout, self.recurrent_dropout) < 1

    def _fits(self, x: Tensor, state: list[Tensor], mask: Tensor | None) -> bool:
        """Shapes other than the usual ones are left for Keras to broadcast or refuse."""
        (batch, steps, _), units = x.shape, self.cell.units
        return (
            x.device.type in ("cpu", "cuda")
            and [part.shape for part in state] == [(batch, units)] * len(self.state_size)
            and (mask is None or mask.shape in ((batch, steps), (batch, steps, 1)))
        )

    def _fused_loop(self, x: Tensor, state: list[Tensor], mask: Tensor | None, training: bool) -> Any:
        cell, dtype = self.cell, getattr(torch, self.cell.compute_dtype)
        x = x.to(dtype)
        if training and cell.dropout:
            scale = cell.get_dropout_mask(x[:, 0])  # `call` has drawn it: (B, I), or one of those per gate
            x = x * (scale[0] if isinstance(scale, list) else scale)[:, None]
        if mask is not None:
            mask = mask.reshape(x.shape[:2]).to(x.device, torch.bool)
        if self.go_backwards:
            x, mask = x.flip(1), None if mask is None else mask.flip(1)
        # Always a copy: a stateful layer overwrites its state before backward reads it.
        state = [part[None].clone() for part in state]

        seeded = training and cell.recurrent_dropout and cell.seed is not None
        with _drawing_from(cell.seed_generator, x.device) if seeded else contextlib.nullcontext():
            y, state = self._run(
                x,
                state,
                [self._torch_weights(dtype)],
                batch_first=True,
                mask=mask,
                recurrent_dropout=cell.recurrent_dropout,
                training=training,
                **self._activations(),
            )
        state = [part[0] for part in state]

        if mask is None:
            return state[0], y, state
        if not self.zero_output_for_mask:
            y = _hold(y, mask, self.return_sequences)
        return y[:, -1], y, state

    def _torch_weights(self, dtype: torch.dtype) -> list[Tensor]:
        """The cell's weights in torch's layout."""
        cell = self.cell

        def arrange(value: Tensor) -> Tensor:
            blocks = value.to(dtype).t().chunk(len(self._gates))
            return torch.cat([blocks[gate] for gate in self._gates])

        weights = [arrange(cell.kernel.value), arrange(cell.recurrent_kernel.value)]
        if cell.bias is None:
            return weights
        bias = arrange(cell.bias.value)  # a GRU with `reset_after` has a second column, for the recurrent product
        return [*weights, *(bias.unbind(1) if bias.dim() == 2 else (bias, torch.zeros_like(bias)))]


@keras.saving.register_keras_serializable("rnnfast")
class SimpleRNN(_Fused, keras.layers.SimpleRNN):
    """`keras.layers.SimpleRNN` on fused kernels, with the same arguments and weights."""

    _gates = (0,)

    def _activations(self) -> dict[str, str | None]:
        return {"nonlinearity": _name(self.activation)}

    def _run(self, x: Tensor, state: list[Tensor], weights: functional.AllWeights, **settings: Any) -> Any:
        y, h = functional.rnn(x, state[0], weights, **settings)
        return y, [h]


@keras.saving.register_keras_serializable("rnnfast")
class LSTM(_Fused, keras.layers.LSTM):
    """`keras.layers.LSTM` on fused kernels, with the same arguments and weights."""

    _gates = (0, 1, 2, 3)

    def _run(self, x: Tensor, state: list[Tensor], weights: functional.AllWeights, **settings: Any) -> Any:
        return functional.lstm(x, (state[0], state[1]), weights, **settings)


@keras.saving.register_keras_serializable("rnnfast")
class GRU(_Fused, keras.layers.GRU):
    """`keras.layers.GRU` on fused kernels, with the same arguments and weights."""

    _gates = (1, 0, 2)  # Keras has the update gate before the reset gate

    def _run(self, x: Tensor, state: list[Tensor], weights: functional.AllWeights, **settings: Any) -> Any:
        y, h = functional.gru(x, state[0], weights, reset_after=bool(self.reset_after), **settings)
        return y, [h]


def _save_as_original(made: type, original: type) -> None:
    """A class is saved under its registered name, and that name is loaded as the last class to take it."""
    package, registered, name = keras.saving.get_registered_name(original).partition(">")
    for cls in (made, original) if registered else ():
        keras.saving.register_keras_serializable(package, name)(cls)


LIBRARY = swap.Library(
    {keras.layers.LSTM: LSTM, keras.layers.GRU: GRU, keras.layers.SimpleRNN: SimpleRNN},
    (keras.layers.RNN,),
    "inner_loop",
    _save_as_original,
)


def _name(activation: object) -> str | None:
    return next((name for name, function in _ACTIVATIONS.items() if function is activation), None)


def _hold(y: Tensor, mask: Tensor, every_step: bool) -> Tensor:
    """Fills the masked steps of y (B, T, H) with the last output before them. Gives all steps, or only the last."""
    # Before the first valid step this points at step 0, which is masked and so zero, as Keras has it.
    latest = (mask * torch.arange(mask.shape[1], device=mask.device)).cummax(1).values
    return y.gather(1, latest[:, 0 if every_step else -1 :, None].expand(-1, -1, y.shape[2]))


@contextlib.contextmanager
def _drawing_from(seeds: Any, device: torch.device) -> Iterator[None]:
    """Within this block torch's generator for `device` follows a Keras `SeedGenerator`. Then it is put back."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    before = generator.get_state()
    generator.manual_seed(hash(tuple(seeds.next().tolist())))
    try:
        yield
    finally:
        generator.set_state(before)
