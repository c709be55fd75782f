"""Puts the emulator behind the CUDA back end: the real layers, planner and argument packing, on CPU tensors."""

import contextlib
import dataclasses
from unittest import mock

import torch

from rnnfast import backends, internals
from rnnfast.backends.cuda import loading, runtime
from rnnfast.engine import ops, plan, race
from rnnfast_kernels.cuda.plan import planner
from rnnfast_kernels.cuda.runtime import build, driver

from . import H100, Driver, cublas, host_memory

STREAM = 0x5500_0000_1234


def forget_kernels():
    """Drops what this process has loaded, as a restart would. The disk cache stays."""
    forget_plans()
    for cached in (loading._device, loading._kernel):
        cached.cache_clear()
    loading._loaded.clear()


def forget_plans():
    plan.forget()
    ops._kernels.cache_clear()
    planner._plans.cache_clear()


class Emulation:
    """Within `running`, layers on CPU tensors go through the CUDA back end."""

    def __init__(self, checks=False):
        self.rewrite = lambda source, ptx: ptx  # a test's way to plant a fault in what the emulator executes
        self.capturing = False
        self.checks = checks  # whether new kernels get their first-use check, which doubles a test's time
        self.races = False  # whether plain calls are timed against torch, which an emulated kernel never beats
        self.driver = Driver()

    def become(self, device=H100, seed=0, count=1, **changes):
        """Starts afresh on another device, or with another order of warps and blocks."""
        forget_kernels()
        driver.api = self.driver = Driver(dataclasses.replace(device, **changes), seed, count)

    @contextlib.contextmanager
    def running(self):
        with self.installed(), host_memory():
            yield self

    @contextlib.contextmanager
    def installed(self):
        real_binary, real_winner, real_prepare = build.binary, race.winner, loading._prepare

        def prepare(plan, device, *rest):
            return real_prepare(plan, device, *rest) if self.checks else loading.Kernels(plan, device)

        def poisoned(shape, strides, dtype):
            return torch.empty_strided(shape, strides, dtype=dtype)

        @contextlib.contextmanager
        def on(index):
            previous = self.driver.cuCtxGetCurrent()[1]
            self.driver.cuCtxSetCurrent(self.driver.cuDevicePrimaryCtxRetain(index)[1])
            yield
            self.driver.cuCtxSetCurrent(previous)

        def binary(source, capability):
            found = real_binary(source, capability)
            self.driver.register(found.cubin, self.rewrite(source, found.ptx))
            return found

        unchanged = contextlib.nullcontext()
        seams = {
            "on": lambda index: on(index) if index else unchanged,
            "stream": lambda index: STREAM,
            "capturing": lambda: self.capturing,
            "blas_handle": lambda: cublas.HANDLE,
            "blas_function": cublas.address,
        }
        with (
            mock.patch.dict(backends.BACKENDS, cpu=backends.BACKENDS["cuda"]),
            mock.patch.object(race, "winner", lambda *contest: real_winner(*contest) if self.races else 0),
            mock.patch.object(internals, "empty_cpu", poisoned),
            mock.patch.multiple(runtime, **seams),
            mock.patch.object(build, "binary", binary),
            mock.patch.object(driver, "api", self.driver),
            mock.patch.object(loading, "_prepare", prepare),
        ):
            forget_kernels()
            try:
                yield self
            finally:
                forget_kernels()
