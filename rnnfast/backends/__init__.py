"""What the engine asks of a back end: a module for one kind of device, loaded on first use.

Tensors reach a back end in flat lists, in the order of `Inputs.flat` and `Outputs.flat`, and have been through the
engine's gate: each has the problem's dtype, device and number of elements, in plain memory. It keeps the shape that its
caller gave it, such as (B, T, I) or (I,), so a back end goes by the problem's shapes and the strides that it is told.
"""

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rnnfast_kernels.problem import Problem, Strides, Wanted


class Traits(NamedTuple):
    """What the engine must know of a back end without loading it."""

    module: str
    packed: bool  # takes packed data as it is; otherwise the engine pads it
    halves: bool  # takes 16-bit tensors; otherwise the engine widens them, and rounds the results
    cudnn: bool  # torch's operator may be faster there, so the two are timed
    freezes: bool = False  # takes weights that were packed ahead


BACKENDS = {
    "cpu": Traits("rnnfast.backends.cpu", packed=True, halves=False, cudnn=False, freezes=True),
    "cuda": Traits("rnnfast.backends.cuda", packed=False, halves=True, cudnn=True),
}
DTYPES = {getattr(torch, name): name for name in ("float16", "bfloat16", "float32", "float64")}

# (inputs, outputs): fills the outputs. In training it returns new tensors that the backward pass needs, whose number,
# shapes and dtypes are the same at every call, and tell this program's from those of any other that they would not fit.
Forward = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]
# (inputs, saved, upstream, gradients): fills the gradients, one per sequence, state and parameter, and None where not
# wanted. `upstream` has one per output, and None for zero. `saved` stays unchanged: a retained graph uses it again.
Backward = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor | None], Sequence[Tensor | None]], None]


class Program(Protocol):
    """A back end's compiled way to run one `Problem`. Any thread may use it, any number of times.

    The engine keeps what `forward` and `backward` return, so they do all that can be done ahead of the calls.
    """

    @property
    def description(self) -> str:
        """One line for `explain`, which starts with the back end's name."""

    @property
    def persistent(self) -> bool:
        """Whether the whole time loop runs inside a kernel."""

    def forward(self, strides: Sequence[Strides]) -> Forward:
        """The forward pass for input sequences with these strides."""

    def backward(self, strides: Sequence[Strides], upstream: Sequence[Strides | None], wanted: Wanted) -> Backward:
        """`upstream` has the strides of the gradient of each output sequence, if there is one."""


class Backend(Protocol):
    def conditions(self, cudnn: bool) -> Hashable:
        """The process's settings that a program depends on, such as the thread count. Read at every call.

        `cudnn` says that torch would give this call to cuDNN, which has precision settings of its own.
        """

    def programs(self, problem: Problem, device: torch.device, conditions: Any) -> Iterator[Program]:
        """The ways to run `problem`, the most promising first, each built when it is asked for.

        Raises `Unsupported` if there is none.
        """


class Unsupported(Exception):
    """A back end hands this call over by design. The message says why, for `explain`."""

    def report(self) -> None:
        """Called when the call falls back."""


class KernelFailure(Unsupported):
    """A kernel that should have served this call could not be built, or failed its first-use check."""

    def report(self) -> None:
        """Under `RNNFAST_STRICT=1` it is an error, so that torch cannot pass a test in our place."""
        if os.environ.get("RNNFAST_STRICT") == "1":
            raise RuntimeError(f"RNNFAST_STRICT forbids falling back to torch: {self}") from self
        _warn_once(f"rnnfast is falling back to torch: {self}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def load(device_type: str) -> Backend:
    return _load(BACKENDS[device_type].module)


@functools.cache
def _load(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except Exception as error:  # such as a Numba that refuses this NumPy, or a system that forbids running new code
        return _Absent(f"{module} cannot be loaded: {_summary(error)}")


class _Absent:
    """A back end that has no program for any problem."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def conditions(self, cudnn: bool) -> None:
        return None

    def start(self, *_: object) -> None:
        raise KernelFailure(self._reason)

    programs = start


@functools.cache
def cpu_failure() -> str | None:
    """Why the CPU kernels cannot run on this machine, if they cannot. The first call starts them."""
    try:
        _load("rnnfast.backends.cpu").start()
    except Exception as error:
        return str(error) if isinstance(error, KernelFailure) else f"the CPU kernels cannot start: {_summary(error)}"
    return None


def cpu_starts() -> bool:
    """For code that has its own way in torch. If it has to take that, this reports why."""
    if reason := cpu_failure():
        KernelFailure(reason).report()
    return not reason


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
