"""What a call says, checked and turned into plain values. The error types are those of torch's layers.

A call's form is a string of the axes that its input has before the features: "TB", "BT", "T" when unbatched, "N" for
packed rows, and for the one step of a cell class "B" or "".
"""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from rnnfast import internals
from rnnfast.reference import Equations
from rnnfast_kernels.cell.operations import ACTIVATIONS
from rnnfast_kernels.cell.step import Cell
from rnnfast_kernels.problem import ANY_ROWS, Problem

HALVES = (torch.float16, torch.bfloat16)


class Settings(NamedTuple):
    """All that a call says besides its tensors."""

    equations: Equations
    one_step: bool = False  # of a cell class
    bidirectional: bool = False
    batch_first: bool = False
    training: bool = False
    dropout: float = 0.0
    input_dropout: float = 0.0
    recurrent_dropout: float = 0.0
    weight_dropout: float = 0.0
    zoneout: float = 0.0


class Extras(NamedTuple):
    """What a call has besides its input, first states and weights."""

    steering: tuple[str, ...] = ()  # names the tensors that follow the weights
    packed: tuple[int, ...] = ()  # T and B of packed input
    return_cells: bool = False


class Sizes(NamedTuple):
    """What a stack's weights say about it."""

    first: Tensor  # its columns, dtype and device are those that the input must have
    hidden: int
    projection: int  # P, or zero
    entries: int  # layers times directions


def parameters(kind: str, bias: bool, projected: bool, norm: bool) -> tuple[str, ...]:
    """The names of one direction's parameters: torch's in its order, then layer norm's."""
    lstm = kind == "lstm"
    present = {"weight_ih": True, "weight_hh": True, "bias_ih": bias, "bias_hh": bias, "weight_hr": lstm and projected}
    present |= {"gain_ih": norm, "gain_hh": norm, "gain_c": norm and lstm, "bias_c": norm and lstm and bias}
    return tuple(name for name, there in present.items() if there)


def settings(kind: str, parameters: tuple[str, ...], **given: Any) -> Settings:
    """Checks a layer's options, raising a ValueError or TypeError that names a bad one."""
    for name, value in given.items():
        if name in ("activation", "gate_activation", "nonlinearity") and value not in ACTIVATIONS:
            raise ValueError(f"Unknown {name} {value!r}. Select from {', '.join(map(repr, ACTIVATIONS))}.")
        if name == "reset_after" and not isinstance(value, bool):
            raise TypeError(f"{name} should be True or False, but got {value!r}")
    given = {"activation" if name == "nonlinearity" else name: value for name, value in given.items()}
    equations = Equations(kind, parameters, **{name: given.pop(name) for name in Equations._fields if name in given})
    rates = {name: probability(name, value) for name, value in given.items() if name.endswith("out")}
    return Settings(equations, **{**given, **rates})


def probability(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)) or not 0 <= value <= 1:
        raise ValueError(f"{name} should be a probability in the range [0, 1], but got {value!r}")
    return float(value)


def state_axes(form: str) -> str:
    return {"N": "LB", "BT": "LB"}.get(form) or form.replace("T", "L")


def autocasts(tensor: Tensor) -> bool:
    device = tensor.device.type
    if not internals.any_autocast() or tensor.dtype not in (*HALVES, torch.float32):
        return False
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def check_types(extras: Extras, given: int, tensors: Sequence[Any]) -> None:
    weights = len(tensors) - len(extras.steering) - 1 - given
    for name, tensor in zip(
        ["input", *["hx"] * given, *["a weight"] * weights, *extras.steering], tensors, strict=True
    ):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} should be a tensor, but got {type(tensor).__name__}")


def read(
    settings: Settings, extras: Extras, given: int, tensors: Sequence[Tensor], known: Sizes | None = None
) -> tuple[Problem, str]:
    """The problem and the form of a call with `given` first states. The gate checks the shapes of the weights.

    The problem's cell is the equations, until kernels take it: Dynamo can follow those, but not a graph's making.
    """
    equations, end = settings.equations, len(tensors) - len(extras.steering)
    x, states, weights = tensors[0], tensors[1 : 1 + given], tensors[1 + given : end]
    steering, directions = dict(zip(extras.steering, tensors[end:], strict=True)), 2 if settings.bidirectional else 1
    first, hidden, projection, count = known or _sizes(equations, weights, directions)
    form = _form(settings, x, steering)
    sizes = dict(zip(form, x.shape, strict=False))
    steps, batch = extras.packed or (sizes.get("T", 1), sizes.get("B", 1))
    if steps == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")

    _check_input(x, first, settings.one_step)
    if settings.one_step:
        _check_step(equations.kind, x, states, hidden)
    leading = [{"L": count, "B": batch}[axis] for axis in state_axes(form)]
    for k, state in enumerate(states):
        name = "hidden" if given == 1 else f"hidden[{k}]"
        _check_state(name, state, (*leading, projection if projection and k == 0 else hidden), x)
    check_steering(steering, x.shape[:-1], batch)

    return Problem(
        cast(Cell, equations),
        "",  # the route chooses the dtype
        steps,
        batch,
        (x.shape[-1],),
        hidden,
        directions,
        layers=count // directions,
        projection=projection,
        initial=given > 0,
        outputs=0 if settings.one_step else 1 + extras.return_cells,
        flags=len(steering) > 0,
        packed=ANY_ROWS if form == "N" else 0,
        recurrent_dropout=settings.training and settings.recurrent_dropout > 0,
        zoneout=settings.zoneout,
        seeded=settings.training and settings.zoneout > 0,
    ), form


def _form(settings: Settings, x: Tensor, steering: dict[str, Tensor]) -> str:
    name = settings.equations.kind.upper()
    if "batch_sizes" in steering:
        if x.dim() != 2:
            raise RuntimeError(f"input must have 2 dimensions, got {x.dim()}")
        return "N"
    if settings.one_step:
        if x.dim() not in (1, 2):
            raise ValueError(f"{name}Cell: Expected input to be 1D or 2D, got {x.dim()}D instead")
        return "B" if x.dim() == 2 else ""
    if x.dim() not in (2, 3):
        raise ValueError(f"{name}: Expected input to be 2D or 3D, got {x.dim()}D instead")
    return "T" if x.dim() == 2 else "BT" if settings.batch_first else "TB"


def _sizes(equations: Equations, weights: Sequence[Tensor], directions: int) -> Sizes:
    entries, left = divmod(len(weights), len(equations.parameters))
    if left or not entries or entries % directions:
        raise ValueError(f"weights should have {directions} entries per layer, one per direction, but has {entries}")
    first = weights[0]
    for tensor in weights:
        if not _compatible(tensor, first) or tensor.device != first.device:
            raise RuntimeError(
                f"weights should share one dtype and device, but some are {first.dtype} on {first.device} "
                f"and others {tensor.dtype} on {tensor.device}"
            )
    if first.dim() != 2 or weights[1].dim() != 2:
        raise RuntimeError("weight_ih and weight_hh should be matrices")
    hidden = first.shape[0] // {"lstm": 4, "gru": 3, "rnn": 1}[equations.kind]
    projection = weights[1].shape[1] if "weight_hr" in equations.parameters else 0
    if projection > hidden:
        raise ValueError(f"weight_hr should not widen h, but takes it from {hidden} to {projection} units")
    return Sizes(first, hidden, projection, entries)


def _compatible(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype or (autocasts(a) and autocasts(b))


def _check_input(x: Tensor, weight: Tensor, one_step: bool) -> None:
    if not _compatible(x, weight):
        raise (RuntimeError if one_step else ValueError)(
            f"RNN input dtype ({x.dtype}) does not match weight dtype ({weight.dtype}). "
            f"Convert input: input.to({weight.dtype}), or convert model: model.to({x.dtype})"
        )
    got, expected = x.shape[-1], weight.shape[1]
    if got != expected:
        raise RuntimeError(
            f"input has inconsistent input_size: got {got} expected {expected}"
            if one_step
            else f"input.size(-1) must be equal to input_size. Expected {expected}, got {got}"
        )
    if x.device != weight.device:
        raise RuntimeError(
            f"Input and parameter tensors are not at the same device, found input tensor at {x.device} "
            f"and parameter tensor at {weight.device}"
        )


def _check_step(kind: str, x: Tensor, states: Sequence[Tensor], hidden: int) -> None:
    """The faults that torch's cells report in other words than its layers."""
    for k, state in enumerate(states):
        if state.dim() not in (1, 2):
            name = "hidden" if len(states) == 1 else f"hx[{k}]"
            raise ValueError(f"{kind.upper()}Cell: Expected {name} to be 1D or 2D, got {state.dim()}D instead")
        if x.dim() == state.dim() == 2 and x.shape[0] != state.shape[0]:
            raise RuntimeError(f"Input batch size {len(x)} doesn't match hidden{k} batch size {len(state)}")
        if state.shape[-1] != hidden:
            raise RuntimeError(f"hidden{k} has inconsistent hidden_size: got {state.shape[-1]}, expected {hidden}")


def _check_state(name: str, state: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    if state.dim() != len(shape):
        raise RuntimeError(f"For {len(shape)}-D input, hx should also be {len(shape)}-D but got {state.dim()}-D tensor")
    if state.shape != shape:
        raise RuntimeError(f"Expected {name} size {shape}, got {list(state.shape)}")
    if state.device != x.device:
        raise RuntimeError(
            f"Input and hidden tensors are not at the same device, found input tensor at {x.device} "
            f"and hidden tensor at {state.device}"
        )
    if not _compatible(state, x):
        raise RuntimeError(f"{name} should have the input's dtype {x.dtype}, but has {state.dtype}")


def steering(lengths: Any, mask: Any, reset: Any) -> dict[str, Any]:
    """The arguments that were given, by name."""
    given = {"lengths": None if lengths is None else torch.as_tensor(lengths), "mask": mask, "reset": reset}
    return {name: value for name, value in given.items() if value is not None}


def check_steering(steering: dict[str, Tensor], leading: Sequence[int], batch: int) -> None:
    """All but the values, which `masks` checks at every call."""
    for name, tensor in steering.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} should be a tensor, but got {type(tensor).__name__}")
        shape = tuple(tensor.shape)
        if name in ("mask", "reset") and shape != tuple(leading):
            raise ValueError(
                f"{name} should have shape {tuple(leading)}, like the input without its features, but has {shape}"
            )
        if name == "lengths" and (shape or (1,)) != (batch,):
            raise ValueError(f"lengths should have shape ({batch},), one per sequence, but has {shape}")
        if name == "lengths" and batch and (tensor.is_floating_point() or tensor.dtype in _NOT_COUNTS):
            raise TypeError(f"lengths should hold integers, but has dtype {tensor.dtype}")
        if name.endswith("indices") and shape != (batch,):
            raise RuntimeError(f"{name} should list the {batch} sequences, but has shape {shape}")


_NOT_COUNTS = (torch.bool, torch.complex64, torch.complex128)


def packed_batch(data: Tensor, batch_sizes: Tensor) -> int:
    """B, after checking the values of a PackedSequence's sizes."""
    sizes = batch_sizes.tolist()
    if batch_sizes.dim() != 1 or batch_sizes.dtype != torch.int64 or not sizes:
        raise RuntimeError("batch_sizes should be a non-empty 1-D int64 tensor")
    if sizes[-1] < 1 or sizes != sorted(sizes, reverse=True):
        raise RuntimeError("batch_sizes should be positive and never grow from one step to the next")
    if sum(sizes) != data.shape[0]:
        raise RuntimeError(f"batch_sizes should add up to the {len(data)} rows of data, but make {sum(sizes)}")
    return batch_sizes[0] if torch.jit.is_tracing() else sizes[0]  # type: ignore[return-value]
