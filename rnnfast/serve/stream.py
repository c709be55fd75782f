"""A frozen layer that keeps its state from one frame to the next."""

import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rnnfast import backends, internals
from rnnfast.engine import frozen
from rnnfast.engine.session import note, session

Frames = TypeVar("Frames", Tensor, np.ndarray)

_KEPT_SHAPES = 32
_KEPT_BYTES = 1 << 18  # of one shape's buffers
_FLOAT32 = np.dtype(np.float32)


class _Bound(NamedTuple):
    """The call for frames of one shape, on buffers of the stream's own: a copy costs less than checking an address."""

    x: np.ndarray
    y: np.ndarray
    run: Callable[[], object]
    description: str = "nothing, since there are no frames"


class Stream:
    """Made by `frozen.stream(batch)`. Calling it on frames gives the layer's output for them, and advances the state.

    Frames are (B, I) for one step, or several steps as the layer takes them: (T, B, I), or (B, T, I) if it is
    `batch_first`. A stream of one row also takes (I,). The result is a new tensor or NumPy array, like the frames.
    """

    def __init__(self, layer: Any, batch: int) -> None:
        if isinstance(batch, bool) or operator.index(batch) < 1:
            raise ValueError(f"batch should be a whole number of at least 1, but got {batch!r}")
        self._layer, self.batch = layer, operator.index(batch)
        self._lock, self._bound = threading.Lock(), dict[Any, _Bound]()
        self._one_step, self._batch_first = isinstance(layer, nn.RNNCellBase), getattr(layer, "batch_first", False)
        self._packed = layer._block is not None
        like = torch.empty(0, dtype=torch.float32, device="cpu") if self._packed else next(layer.parameters())
        self._conditions = backends.load("cpu").conditions if self._packed else None

        count = layer.cell.states if hasattr(layer, "cells") else 2 if layer._kind == "lstm" else 1
        widths = [getattr(layer, "proj_size", 0) or layer.hidden_size, *[layer.hidden_size] * (count - 1)]
        with torch.inference_mode(False):
            self._states = [like.new_zeros(getattr(layer, "num_layers", 1), self.batch, width) for width in widths]
        if self._packed:
            self(np.zeros((self.batch, layer.input_size), _FLOAT32))  # so that the first frame is as quick as the rest
            self.reset()

    @internals.whole_or_eager
    def __call__(self, frames: Frames) -> Frames:
        if torch.compiler.is_dynamo_compiling():
            internals.break_graph()
        if type(frames) is np.ndarray and frames.dtype is _FLOAT32 and self._packed:
            return self._on_buffers(frames)
        if isinstance(frames, np.ndarray) and frames.dtype.kind == "f":
            plain = np.array(frames, _FLOAT32)
            found = (
                self._on_buffers(plain) if self._packed else self._on_device(torch.from_numpy(plain)).float().numpy()
            )
            return found.astype(frames.dtype, copy=False)
        if not isinstance(frames, Tensor) or not frames.is_floating_point():
            got = f"{type(frames).__name__}{f' of {frames.dtype}' if hasattr(frames, 'dtype') else ''}"
            raise TypeError(f"frames should be a floating-point tensor or NumPy array, but got {got}")
        if frames.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(frozen.NO_GRADIENTS)
        if torch.jit.is_tracing():
            raise RuntimeError("a trace cannot hold a stream's state: trace the layer that it was made from")
        if not self._packed:
            return self._on_device(frames)
        if frames.dtype is torch.float32 and frames.is_cpu:
            return torch.from_numpy(self._on_buffers(frames.numpy()))
        return torch.from_numpy(self._on_buffers(frames.float().numpy(force=True))).to(frames)

    def _on_buffers(self, frames: np.ndarray) -> np.ndarray:
        key = frames.shape, self._conditions(False)  # type: ignore[misc]
        with self._lock:
            x, y, run, description = self._bound.get(key) or self._bind(*key)
            x[...] = frames
            run()
            if session.log is not None:
                note(description)
            return y.copy()

    def _bind(self, shape: tuple[int, ...], threads: Any) -> _Bound:
        form, layer = self._form(shape), self._layer
        x, time_major = np.empty(shape, _FLOAT32), shape[1::-1] if form == "BT" else shape[:-1]
        y = np.empty((*time_major, self._states[0].shape[2]), _FLOAT32)
        y = y.swapaxes(0, 1) if form == "BT" else y
        if not x.size:
            return _Bound(x, y, lambda: None)
        tensors = torch.from_numpy(x), self._states, layer._block, torch.from_numpy(y)
        bound = _Bound(x, y, *frozen.bind(layer._frozen.equations, form, *tensors, threads))
        if x.nbytes + y.nbytes <= _KEPT_BYTES:
            if len(self._bound) >= _KEPT_SHAPES:
                self._bound.clear()
            self._bound[shape, threads] = bound
        return bound

    def _on_device(self, frames: Tensor) -> Tensor:
        """Calls a layer that is not packed."""
        form, layer = self._form(tuple(frames.shape)), self._layer
        x = frames.to(self._states[0])
        x = x.transpose(0, 1) if form == "BT" else x if form == "TB" else x.reshape(1, self.batch, -1)
        with self._lock, torch.no_grad():
            state, outputs = self._shaped(self._states), [x.new_empty(0, *self._states[0].shape[1:])]
            if self._one_step:
                for frame in x:
                    state = layer.forward(frame, state)
                    outputs.append(members(state)[0][None])
            elif len(x):
                y, state = layer.forward(x.transpose(0, 1) if self._batch_first else x, state)
                outputs.append(y.transpose(0, 1) if self._batch_first else y)
            for kept, new in zip(self._states, members(state), strict=True):
                kept.copy_(new)
        y = torch.cat(outputs).to(frames)
        return y.transpose(0, 1) if form == "BT" else y.view(*frames.shape[:-1], y.shape[2])

    def _form(self, shape: tuple[int, ...]) -> str:
        """The axes that frames of this shape have before their features."""
        steps, size = "BT" if self._batch_first else "TB", self._layer.input_size
        form = {1: "", 2: "B", 3: steps}.get(len(shape))
        if form is None or shape[-1] != size or dict(zip(form, shape, strict=False)).get("B", 1) != self.batch:
            several = ", ".join("T" if axis == "T" else str(self.batch) for axis in steps)
            raise ValueError(
                f"frames should have shape ({self.batch}, {size}) or ({several}, {size}), but have {shape}"
            )
        return form

    def _shaped(self, states: Sequence[Tensor]) -> Any:
        states = [state[0] for state in states] if self._one_step else states
        return states[0] if len(states) == 1 else tuple(states)

    @property
    def state(self) -> Any:
        """A copy of the state, as the layer takes and returns it. Assign to it to go on from another."""
        dtype = self._layer._frozen.equations.dtype if self._packed else self._states[0].dtype
        with self._lock:
            return self._shaped([state.to(dtype, copy=True) for state in self._states])

    @state.setter
    def state(self, value: Any) -> None:
        given, kept = [torch.as_tensor(member) for member in members(value)], members(self._shaped(self._states))
        if [member.shape for member in given] != [member.shape for member in kept]:
            expected, got = (" and ".join(str(tuple(member.shape)) for member in side) for side in (kept, given))
            raise ValueError(f"the state should have shape {expected}, but has {got}")
        with self._lock, torch.no_grad():
            for state, new in zip(kept, given, strict=True):
                state.copy_(new)

    def reset(self, rows: Any = None) -> None:
        """Zeroes the state of a row, of several, of those where a mask (B,) is True or, by default, of all."""
        rows = rows.tolist() if isinstance(rows, Tensor) else list(rows) if isinstance(rows, tuple | set) else rows
        chosen = np.arange(self.batch)[slice(None) if rows is None else rows]
        with self._lock:
            for state in self._states:  # torch would use its thread pool, which hangs in a forked server
                (state.numpy() if self._packed else state)[:, chosen.tolist()] = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy goes on from the same state, by itself."""
        return Stream, (self._layer, self.batch), self._shaped([state.clone() for state in self._states])

    def __setstate__(self, state: Any) -> None:
        self.state = state


def members(state: Any) -> Sequence[Any]:
    """Of a state, which is one tensor or several."""
    return state if isinstance(state, tuple | list) else [state]
