"""Loads a variant's kernels on a device, has them checked once, and fits them to a problem's sizes."""

import functools
import hashlib
import threading
from pathlib import Path

import torch

from rnnfast.call import KernelFailure, Unsupported
from rnnfast_kernels import cache
from rnnfast_kernels.cuda.plan import planner
from rnnfast_kernels.cuda.plan.arguments import SIZES
from rnnfast_kernels.cuda.plan.planner import Variant
from rnnfast_kernels.cuda.runtime import build
from rnnfast_kernels.cuda.runtime.driver import Device, DriverError, Kernel
from rnnfast_kernels.problem import Problem

from . import check, runtime
from .blas import Blas
from .layer import LayerPlan
from .tiers import Persistent, Stepwise

OLDEST = (7, 5)  # the oldest compute capability that CUDA 13 compiles for

_lock = threading.Lock()
_device = functools.cache(Device)
_programs: dict[tuple[Variant, Device, bool], "Program | str"] = {}  # a string says why there is none


def limits(place: torch.device) -> planner.Limits:
    try:
        return _device(place.index or 0).limits
    except DriverError as error:
        raise KernelFailure(str(error)) from error


def plan(problem: Problem, place: torch.device, tf32: bool) -> LayerPlan:
    try:
        device = _device(place.index or 0)
        if device.limits.capability < OLDEST:
            raise Unsupported("the CUDA kernels need compute capability {}.{} or later".format(*OLDEST))
        if problem.dtype == "bfloat16" and device.limits.capability < (8, 0):
            raise Unsupported("bfloat16 needs compute capability 8.0 or later")
        tf32 = tf32 and problem.dtype == "float32" and device.limits.capability >= (8, 0)
        key = (planner.choose(problem, device.limits, tf32), device, tf32)
        with _lock, runtime.on(device.index):
            device.bind()
            if key not in _programs:
                if runtime.capturing():
                    raise Unsupported("kernels cannot be built during graph capture: run the same call once before it")
                _programs[key] = _prepare(*key, place)
            if isinstance(program := _programs[key], str):
                raise KernelFailure(program)
            return program.plan(problem)
    except DriverError as error:
        raise KernelFailure(str(error)) from error


class Program:
    """The kernels of one variant, loaded on the current device."""

    def __init__(self, variant: Variant, device: Device, tf32: bool) -> None:
        self._variant, self._device, self._blas = variant, device, Blas(variant.dtype, tf32)
        self._precision = "TF32" if tf32 else variant.dtype
        self._sources = [build.sources(variant, backward) for backward in (False, True)[: 1 + variant.training]]
        self._kernels = [[_kernel(source, device) for source in sources] for sources in self._sources]
        self.digest = hashlib.sha256(b"".join(k.cubin for kernels in self._kernels for k in kernels)).hexdigest()

    def plan(self, problem: Problem, resident: int = 0) -> LayerPlan:
        """`resident` overrides how many groups the device is taken to run at once."""
        passes: list[Persistent | Stepwise] = []
        notes = []
        for name, sources, kernels in zip(("forward", "backward"), self._sources, self._kernels, strict=False):
            geometry = sources[0].geometry
            if geometry is None:
                passes.append(Stepwise(kernels, self._blas, problem, SIZES[problem.dtype]))
                continue
            at_once = resident or kernels[0].resident_groups(geometry.shared(1))
            tiles = planner.tiles_per_group(geometry, problem, self._device.limits, at_once)
            if not at_once:
                raise KernelFailure(f"the device has no room for the CUDA {geometry.tier} tier's blocks")
            passes.append(persistent := Persistent(kernels[0], geometry, problem, tiles))
            notes.append(f"{name} on {persistent.description}")
        how = ", ".join(notes) or "cuBLAS and a fused kernel at each step"
        description = f"CUDA {self._variant.tier} tier: {self._precision}, {how}"
        return LayerPlan(problem, self._device, self._blas, passes, description)


@functools.cache
def _kernel(source: build.Source, device: Device) -> Kernel:
    cubin = build.binary(source, device.limits.capability).cubin
    blocks = source.geometry.blocks if source.geometry else 1
    return Kernel(cubin, source.name, source.variant.dtype, source.threads, device.limits, source.tier, blocks)


def _prepare(variant: Variant, device: Device, tf32: bool, place: torch.device) -> Program | str:
    """A program that has passed its first-use check, on this kind of device and driver, or why there is none."""
    subject = f"the CUDA {variant.tier} tier's {variant.cell.kind.upper()} kernel"
    try:
        program = Program(variant, device, tf32)
    except Exception as error:  # the compilers and their loaders share no narrower base
        return f"{subject} could not be built: {type(error).__name__}: {error}"

    def verdict() -> bytes:
        return check.complaint(
            variant, device.limits, functools.partial(program.plan, resident=1), place, tf32
        ).encode()

    # The check runs this package's code too, so a change here also calls for a new verdict.
    host_code = [hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(Path(__file__).parent.glob("*.py"))]
    try:
        key = ("verdict", program.digest, tf32, device.name, device.driver_version, host_code)
        complaint = cache.fetch("cuda", key, verdict)
    except DriverError as error:  # a refused launch leaves the context usable; a fault in a kernel stays a loud error
        return f"{subject} could not be launched: {error}"
    return f"{subject} failed its first-use check: {complaint.decode()}" if complaint else program
