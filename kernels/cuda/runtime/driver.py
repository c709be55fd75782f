"""The CUDA driver: a device's limits, and loading and launching cubins in the context that torch uses."""

import ctypes
import threading
from collections.abc import Iterable
from typing import Any

from cuda.bindings import driver as api

from ..plan import arguments
from ..plan.planner import Limits

Grid = tuple[int, int, int]
RESERVED_SHARED = 1024  # the linker reports this much static shared memory in every kernel, from sm_90 on


class DriverError(RuntimeError):
    """The driver refused a call."""


def _result(returned: tuple[Any, ...]) -> Any:
    """The value in a binding's (status, value), if it has one."""
    if returned[0] != 0:
        raise DriverError(f"the CUDA driver returned {api.CUresult(returned[0]).name}")
    return returned[-1]


class Device:
    """One GPU, and its primary context, which the CUDA runtime and so torch use too."""

    def __init__(self, index: int) -> None:
        self.index = index
        _result(api.cuInit(0))
        handle = _result(api.cuDeviceGet(index))

        def attribute(name: str) -> int:
            return _result(
                api.cuDeviceGetAttribute(getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
            )

        self.limits = Limits(
            capability=(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
            multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
            shared=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - RESERVED_SHARED,
        )
        self.name: str = _result(api.cuDeviceGetName(256, handle)).split(b"\0")[0].decode()
        self.driver_version: int = _result(api.cuDriverGetVersion())
        self._context = _result(api.cuDevicePrimaryCtxRetain(handle))

    def bind(self) -> None:
        """Gives this thread a context if it has none. torch sets one lazily, so autograd's threads may lack it."""
        if not int(_result(api.cuCtxGetCurrent())):
            _result(api.cuCtxSetCurrent(self._context))


class Kernel:
    """A cubin, loaded for the life of the process. Its device must be current whenever it is used."""

    def __init__(
        self, cubin: bytes, name: str, dtype: str, threads: int, limits: Limits, tier: str = "step", blocks: int = 1
    ) -> None:
        """`blocks` make a group: a cluster, or on the grid tier a part of a cooperative launch."""
        self.cubin = cubin  # the driver may load it lazily
        self._function = _result(api.cuModuleGetFunction(_result(api.cuModuleLoadData(cubin)), name.encode()))
        # Over 48 KB, shared memory needs this opt-in. It is a ceiling only: each launch takes what it asks for.
        ceiling = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _result(api.cuFuncSetAttribute(self._function, ceiling, limits.shared))
        self._threads, self._tier, self._blocks, self._multiprocessors = threads, tier, blocks, limits.multiprocessors
        self._pack = arguments.packer(dtype).pack_into
        self._launch = _Launch(threads, tier, blocks, arguments.packer(dtype).size)

    def resident_groups(self, shared: int) -> int:
        """How many groups run at once, with a multiprocessor for each block. Blocks that shared one would only take
        turns on it, which a group does better with its tiles."""
        most = self._multiprocessors // self._blocks
        if self._tier == "cluster":
            config = self._launch.configure((self._blocks, 1, 1), shared, 0)
            return min(most, _result(api.cuOccupancyMaxActiveClusters(self._function, config)))
        fits = _result(api.cuOccupancyMaxActiveBlocksPerMultiprocessor(self._function, self._threads, shared))
        return most if fits else 0

    def launch(self, grid: Grid, shared: int, stream: int, values: Iterable[float]) -> None:
        """Queues the kernel on `stream`. `grid` counts blocks. The driver has copied `values` when this returns."""
        launch = self._launch
        self._pack(launch.values, 0, *values)
        _result(api.cuLaunchKernelEx(launch.configure(grid, shared, stream), self._function, launch.parameters, 0))


class _Launch(threading.local):
    """The structures that a launch fills in. Each thread makes its own once, since that costs more than the launch."""

    def __init__(self, threads: int, tier: str, blocks: int, size: int) -> None:
        self.values = ctypes.create_string_buffer(size)
        start = ctypes.addressof(self.values)
        self._pointers = (ctypes.c_void_p * (size // arguments.SLOT))(*range(start, start + size, arguments.SLOT))
        self.parameters = ctypes.addressof(self._pointers)

        self._config = config = api.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        attribute = api.CUlaunchAttribute()
        if tier == "cluster":
            attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            shape = attribute.value.clusterDim
            shape.x, shape.y, shape.z = blocks, 1, 1
        elif tier == "grid":  # all blocks start together, whatever else runs, or the launch is refused
            attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            attribute.value.cooperative = 1
        if tier in ("cluster", "grid"):
            config.attrs, config.numAttrs = [attribute], 1

    def configure(self, grid: Grid, shared: int, stream: int) -> Any:
        config = self._config
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.sharedMemBytes, config.hStream = shared, stream
        return config
