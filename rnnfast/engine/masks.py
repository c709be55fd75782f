"""The random masks of the dropout options, and the per-step flags of `lengths`, `mask`, `reset` and packing."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from rnnfast import backends, internals, reference
from rnnfast_kernels import noise
from rnnfast_kernels.problem import RESET


def dropout_mask(shape: Sequence[int], p: float, like: Tensor) -> Tensor:
    """Zero with probability p, else 1 / (1 - p). A seed gives the same mask in every dtype, and under every tracer."""
    threshold, scale = round(p * 2**noise.BITS), 1 / (1 - p) if p < 1 else 0.0
    if like.is_cpu:
        seed = torch.randint(2**32, (), device="cpu")
        if _readable(seed) and backends.cpu_starts():
            from rnnfast.backends import cpu_ranges  # which loads Numba

            return cpu_ranges.dropout_mask(shape, like.dtype, int(seed), threshold, scale)
        numbers = reference.draw(seed, torch.arange(math.prod(shape), device="cpu")).view(shape)
    else:
        numbers = torch.randint(2**noise.BITS, shape, dtype=torch.int32, device=like.device)
    return (numbers >= threshold).to(like.dtype).mul_(scale)


def zoneout_seeds(shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32, device=device)


def flags(
    form: str,
    steps: int,
    directions: int,
    device: torch.device,
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
    reset: Tensor | None = None,
) -> Tensor:
    """(D, T, B) bytes. A boolean's True is the SKIP bit."""

    def time_major(name: str, value: Tensor) -> Tensor:
        if value.dtype != torch.bool and _readable(value) and ((value != 0) & (value != 1)).any():
            raise ValueError(f"{name} should hold only True and False, or 0 and 1")
        value = upload(value.bool(), device)
        return (value[:, None] if form == "T" else value.T if form == "BT" else value).expand(directions, -1, -1)

    skip = None if mask is None else ~time_major("mask", mask)
    if lengths is not None:
        if _readable(lengths) and (values := lengths.tolist() if lengths.dim() else [lengths.item()]):
            shortest, longest = min(values), max(values)
            if shortest < 0 or longest > steps:
                raise ValueError(
                    f"lengths should lie between 0 and the {steps} steps given, but span {shortest} to {longest}"
                )
        lengths = upload(lengths, device)
        ended = _count((directions, steps, 1), 1, lengths) >= lengths
        skip = ended if skip is None else skip | ended
    if reset is None:
        assert skip is not None
        return _bytes(skip)
    cuts = time_major("reset", reset).to(torch.uint8)
    if directions == 2:  # the boundary before step t is, read backwards, the boundary before step t - 1
        cuts = torch.stack([cuts[0], F.pad(cuts[0, 1:], (0, 0, 0, 1))])
    return cuts * RESET if skip is None else torch.add(skip, cuts, alpha=RESET)


def packing(batch_sizes: Tensor, batch: int, directions: int) -> tuple[Tensor, Tensor]:
    """The flags that skip finished rows, and the first row of each step. Both are on the CPU, like `batch_sizes`."""
    ended = _count((directions, 1, batch), 2, batch_sizes) >= batch_sizes.unsqueeze(1)
    return _bytes(ended), batch_sizes.cumsum(0).sub_(batch_sizes)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Moves a small tensor without waiting for a GPU, which a copy from pageable memory may do."""
    if tensor.device == device:
        return tensor
    if device.type == "cuda" and _readable(tensor):
        # Always a copy of our own: the caller may change theirs before the GPU has read it.
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device)


def _count(shape: tuple[int, ...], axis: int, like: Tensor) -> Tensor:
    """0, 1, 2 and so on along one axis. Making it would take longer than using it."""
    return (_kept_range if _readable(like) else _range)(shape, axis, like.device)


def _range(shape: tuple[int, ...], axis: int, device: torch.device) -> Tensor:
    return torch.arange(shape[axis], device=device).view(1, *shape[1:]).expand(shape)


_kept_range = functools.lru_cache(maxsize=256)(_range)


def _bytes(booleans: Tensor) -> Tensor:
    return booleans.view(torch.uint8) if _readable(booleans) else booleans.to(torch.uint8)  # tracers lack this view


def _readable(tensor: Tensor) -> bool:
    """Whether values can be checked without waiting for a device or upsetting a tracer."""
    watched = torch.compiler.is_compiling() or torch.jit.is_tracing() or internals.is_transformed()
    return tensor.is_cpu and type(tensor) is Tensor and not watched and not internals.in_dispatch_mode()
