"""Loads a plan's kernels on a device, has them checked once, and fits them to a problem's sizes."""

import functools
import hashlib
import threading
from collections.abc import Iterator
from pathlib import Path

import torch

from rnnfast.backends import KernelFailure, Unsupported
from rnnfast_kernels import cache
from rnnfast_kernels.cuda.plan import planner
from rnnfast_kernels.cuda.plan.backward import backward
from rnnfast_kernels.cuda.plan.phases import norms
from rnnfast_kernels.cuda.plan.planner import Plan
from rnnfast_kernels.cuda.runtime import build
from rnnfast_kernels.cuda.runtime.blas import Blas
from rnnfast_kernels.cuda.runtime.driver import Device, DriverError, Kernel
from rnnfast_kernels.cuda.runtime.layer import Layer
from rnnfast_kernels.cuda.runtime.tiers import Persistent, Scan, Stepwise, Tier
from rnnfast_kernels.problem import Problem

from . import check, runtime
from .program import Program

OLDEST = (7, 5)  # the oldest compute capability that CUDA 13 compiles for

_lock = threading.Lock()
_device = functools.cache(Device)
_loaded: dict[tuple[Plan, Device, bool], "Kernels | str"] = {}  # a string says why there are none


def programs(problem: Problem, place: torch.device, tf32: bool) -> Iterator[Program]:
    """The planner's first choice for every layer, then its second, and so on."""
    try:
        device = _device(place.index or 0)
        if device.limits.capability < OLDEST:
            raise Unsupported("the CUDA kernels need compute capability {}.{} or later".format(*OLDEST))
        if problem.dtype == "bfloat16" and device.limits.capability < (8, 0):
            raise Unsupported("bfloat16 needs compute capability 8.0 or later")
        tf32 = tf32 and problem.dtype == "float32" and device.limits.capability >= (8, 0)
        parts = [problem.layer(number) for number in range(problem.layers)]
        choices = [planner.plans(part, device.limits, tf32) for part in parts]
        for rank in range(max(map(len, choices))):
            plans = [found[rank if rank < len(found) else 0] for found in choices]
            with _lock, runtime.on(device.index):
                device.bind()
                layers = [
                    _kernels(plan, device, tf32, place).fit(part) for plan, part in zip(plans, parts, strict=True)
                ]
            yield _program(problem, plans, layers, device, tf32)
    except DriverError as error:
        raise KernelFailure(str(error)) from error


def _program(problem: Problem, plans: list[Plan], layers: list[Layer], device: Device, tf32: bool) -> Program:
    def describe(plan: Plan, layer: Layer) -> str:
        how = layer.tiers[0].description
        if plan.forward:
            how = ", ".join(
                f"{name} on {t.description}" for name, t in zip(("forward", "backward"), layer.tiers, strict=False)
            )
        return f"{plan.tier} tier: {'TF32' if tf32 else problem.dtype}, {how}"

    description = "CUDA " + "; then ".join(dict.fromkeys(map(describe, plans, layers)))
    try:
        blas = Blas(problem.dtype, tf32, runtime.blas_function)
    except (OSError, AttributeError) as error:
        raise KernelFailure(f"torch's cuBLAS could not be loaded: {error}") from error
    return Program(problem, layers, device, blas, description, all(plan.tier != "step" for plan in plans))


class Kernels:
    """Those of one plan, loaded on the current device."""

    def __init__(self, plan: Plan, device: Device) -> None:
        variant, self._device = plan.variant, device
        self._sources = [build.sources(plan, backwards) for backwards in (False, True)[: 1 + variant.training]]
        self._kernels = [[_kernel(source, device) for source in sources] for sources in self._sources]
        normed = (build.Source(variant, None, source.backward, build.INPUT_NORMS) for source, *_ in self._sources)
        self._norms = [_kernel(source, device) for source in normed if norms(variant, False, 0)]
        sums = variant.training and backward(variant).totals
        self._summation = _kernel(build.Summation(variant.dtype), device) if sums else None
        self.digest = hashlib.sha256(b"".join(k.cubin for kernels in self._kernels for k in kernels)).hexdigest()

    def fit(self, problem: Problem, resident: int = 0) -> Layer:
        """`resident` overrides how many groups the device is taken to run at once."""
        tiers: list[Tier] = []
        for (source, *_), kernels in zip(self._sources, self._kernels, strict=True):
            if g := source.geometry:
                if not (at_once := resident or kernels[0].resident_groups(g.shared(1))):
                    raise KernelFailure(f"the device has no room for the CUDA {g.tier} tier's blocks")
                tiers.append(
                    Persistent(
                        kernels[0], g, problem, planner.tiles_per_group(g, problem, self._device.limits, at_once)
                    )
                )
            else:
                tiers.append(
                    Scan(kernels[0], problem) if source.by_unit else Stepwise(kernels, problem, source.backward)
                )
        return Layer(problem, tiers, self._norms, self._summation)


@functools.cache
def _kernel(source: build.Source | build.Summation, device: Device) -> Kernel:
    cubin, g = build.binary(source, device.limits.capability).cubin, getattr(source, "geometry", None)
    return Kernel(cubin, source.name, source.dtype, source.threads, device, *((g.tier, g.blocks) if g else ()))


def _kernels(plan: Plan, device: Device, tf32: bool, place: torch.device) -> Kernels:
    key = plan, device, tf32
    if key not in _loaded:
        if runtime.capturing():
            raise Unsupported("kernels cannot be built during graph capture: run the same call once before it")
        _loaded[key] = _prepare(*key, place)
    if isinstance(found := _loaded[key], str):
        raise KernelFailure(found)
    return found


def _prepare(plan: Plan, device: Device, tf32: bool, place: torch.device) -> Kernels | str:
    """Kernels that have passed their first-use check, on this kind of device and driver, or why there are none."""
    subject = f"the CUDA {plan.tier} tier's {plan.variant.cell.name} kernel"
    try:
        kernels = Kernels(plan, device)
    except Exception as error:  # the compilers and their loaders share no narrower base
        return f"{subject} could not be built: {type(error).__name__}: {error}"

    def verdict() -> bytes:
        problem = check.problem_for(plan, device.limits)
        program = _program(problem, [plan], [kernels.fit(problem, resident=1)], device, tf32)
        return check.complaint(problem, program, place, tf32).encode()

    # The check runs this package's code too, so a change here also calls for a new verdict.
    host_code = [hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(Path(__file__).parent.glob("*.py"))]
    try:
        key = ("verdict", plan, kernels.digest, tf32, device.name, device.driver_version, host_code)
        complaint = cache.fetch("cuda", key, verdict)
    except DriverError as error:  # a refused launch leaves the context usable; a fault in a kernel stays a loud error
        return f"{subject} could not be launched: {error}"
    return f"{subject} failed its first-use check: {complaint.decode()}" if complaint else kernels
