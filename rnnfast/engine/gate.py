"""The gate that every tensor passes on its way to a kernel, forward or backward."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnfast import internals
from rnnfast_kernels.problem import ANY_ROWS, Shape, Strides

_REMEMBERED = 8
_LOW_ADDRESSES = 1 << 32  # a freed storage leaves only the tensor's offset
_address = Tensor.data_ptr


class Spec(NamedTuple):
    """What a kernel expects of a tensor."""

    name: str
    shape: Shape
    dtype: torch.dtype
    form: str | None = None  # a sequence has one, and any strides but its last. Other tensors are dense

    def dense(self) -> tuple[Shape, Shape, torch.dtype]:
        """The arguments that allocate it. A sequence is time-major in memory whatever its form, as torch's are."""
        shape = self.shape
        if self.form == "BT":
            return shape, (shape[2], shape[0] * shape[2], 1), self.dtype
        return shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), self.dtype


class Gate:
    """Refuses a tensor of another shape, dtype or device, and copies one whose memory is laid out otherwise.

    It returns what `bind` made for the strides of the sequences. Tensors just like earlier ones take one native test.
    """

    def __init__(self, specs: Sequence[Spec], device: torch.device, bind: Callable[..., Any], advice: str = "") -> None:
        self._specs, self._device, self._advice = specs, device, advice
        self._packed = [k for k, spec in enumerate(specs) if spec.shape[:1] == (ANY_ROWS,)]
        self._bind = functools.lru_cache(_REMEMBERED)(bind)
        self._known: list[tuple[Callable[..., bool], list[int], Any]] = []

    def __call__(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Any]:
        for recognises, copies, bound in self._known:
            if recognises(*tensors) and not (self._packed and len({tensors[k].shape[0] for k in self._packed}) > 1):
                tensors = self._copied(tensors, copies) if copies else tensors
                if min(map(_address, tensors)) < _LOW_ADDRESSES:
                    self._check_storage(tensors)
                return tensors, bound
        return self._examine(tensors)

    def _examine(self, given: Sequence[Tensor]) -> tuple[Sequence[Tensor], Any]:
        check(self._specs, given, self._device, self._advice)
        copies = [k for k, (spec, tensor) in enumerate(zip(self._specs, given, strict=True)) if not _fits(tensor, spec)]
        tensors = self._copied(given, copies)
        self._check_storage(tensors)
        pairs = zip(tensors, self._specs, strict=True)
        bound = self._bind(*(_strides(tensor, spec.form) for tensor, spec in pairs if spec.form is not None))
        if recognises := internals.recogniser(given, self._packed):
            self._known = [(recognises, copies, bound), *self._known[: _REMEMBERED - 1]]
        return tensors, bound

    def _copied(self, tensors: Sequence[Tensor], copies: list[int]) -> list[Tensor]:
        tensors = list(tensors)
        for k in copies:
            tensor, shape = tensors[k].to_dense(), tensors[k].shape
            if self._specs[k].form and 0 in (strides := tensor.stride())[:-1]:  # as after a sum; it stays broadcast
                distinct = [size if stride else 1 for size, stride in zip(shape[:-1], strides, strict=False)]
                tensor = tensor.as_strided((*distinct, shape[-1]), strides)
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device).copy_(tensor)
            tensors[k] = copy if copy.shape == shape else copy.expand(shape)
        return tensors

    def _check_storage(self, tensors: Sequence[Tensor]) -> None:
        for spec, tensor in zip(self._specs, tensors, strict=True):
            last = sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])
            if (
                tensor.numel()
                and tensor.untyped_storage().nbytes() <= (tensor.storage_offset() + last) * tensor.itemsize
            ):
                raise RuntimeError(f"the memory of {spec.name} has been freed or cut short")


def check(specs: Sequence[Spec], tensors: Sequence[Tensor], device: torch.device, advice: str = "") -> None:
    rows = None  # of all the packed tensors
    for spec, tensor in zip(specs, tensors, strict=True):
        if spec.shape[:1] == (ANY_ROWS,):
            rows = rows or tensor.shape[:1]
            spec = spec._replace(shape=(*rows, *spec.shape[1:]))
        if (tensor.shape, tensor.dtype, tensor.device) != (spec.shape, spec.dtype, device):
            raise RuntimeError(
                f"{spec.name} should be {spec.dtype} of shape {spec.shape} on {device}, "
                f"but is {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}{advice}"
            )


def _fits(tensor: Tensor, spec: Spec) -> bool:
    if tensor.layout != torch.strided or internals.is_lazy(tensor):
        return False
    return tensor.is_contiguous() if spec.form is None else tensor.stride(-1) == 1 or spec.shape[-1] == 1


def _strides(sequence: Tensor, form: str) -> Strides:
    """An axis of one element, or one that the form lacks, counts as dense."""
    if form == "N":
        return Strides(0, sequence.stride(0))
    axes = zip(form, sequence.shape, sequence.stride(), strict=False)
    found = {axis: (size, stride) for axis, size, stride in axes if size > 1}
    batch, row = found.get("B", (1, sequence.shape[-1]))
    return Strides(found["T"][1] if "T" in found else batch * row, row)
