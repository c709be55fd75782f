"""The CUDA driver: a device's limits, and loading and launching cubins in the context that torch uses."""

import struct
from typing import Any, NoReturn

from cuda.bindings import driver as api

from ..plan import arguments
from ..plan.geometry import Limits
from .playlist import STREAM, Function, Playlist

Grid = tuple[int, int, int]
RESERVED_SHARED = 1024  # the linker reports this much static shared memory in every kernel, from sm_90 on


class DriverError(RuntimeError):
    """The driver refused a call."""


def _fail(status: int) -> NoReturn:
    raise DriverError(f"the CUDA driver returned {api.cuGetErrorName(api.CUresult(status))[1].decode()}")


def _result(returned: tuple[Any, ...]) -> Any:
    """The value in a binding's (status, value), if it has one."""
    if returned[0] != 0:
        _fail(returned[0])
    return returned[:2][-1]


def _function(name: str) -> Function:
    """One of the driver's functions, as CUDA 12.0 declares it."""
    return Function(int(_result(api.cuGetProcAddress(name.encode(), 12000, 0))), _fail)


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
        self.launch_function, self._fill = _function("cuLaunchKernelEx"), _function("cuMemsetD8Async")

    def clear(self, playlist: Playlist, address: Any, count: int) -> None:
        """Queues the zeroing of `count` bytes."""
        playlist.call(self._fill, address, 0, count, STREAM)

    def bind(self) -> None:
        """Gives this thread a context if it has none. torch sets one lazily, so autograd's threads may lack it."""
        if not int(_result(api.cuCtxGetCurrent())):
            _result(api.cuCtxSetCurrent(self._context))


class Kernel:
    """A cubin, loaded for the life of the process. Its device must be current whenever it is used."""

    def __init__(
        self, cubin: bytes, name: str, dtype: str, threads: int, device: Device, tier: str = "step", blocks: int = 1
    ) -> None:
        """`blocks` make a group: a cluster, or on the grid tier a part of a cooperative launch."""
        self.cubin = cubin  # the driver may load it lazily
        self._function = _result(api.cuModuleGetFunction(_result(api.cuModuleLoadData(cubin)), name.encode()))
        # Over 48 KB, shared memory needs this opt-in. It is a ceiling only: each launch takes what it asks for.
        ceiling = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _result(api.cuFuncSetAttribute(self._function, ceiling, device.limits.shared))
        self._threads, self._tier, self._blocks, self._device = threads, tier, blocks, device
        self._real = "d" if dtype == "float64" else "f"

        self._attribute = attribute = api.CUlaunchAttribute()
        if tier == "cluster":
            attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            shape = attribute.value.clusterDim
            shape.x, shape.y, shape.z = blocks, 1, 1
        elif tier == "grid":  # all blocks start together, whatever else runs, or the launch is refused
            attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            attribute.value.cooperative = 1

    def resident_groups(self, shared: int) -> int:
        """How many groups run at once, with a multiprocessor for each block. Blocks that shared one would only take
        turns on it, which a group does better with its tiles."""
        most = self._device.limits.multiprocessors // self._blocks
        if self._tier == "cluster":
            config = api.CUlaunchConfig()
            config.gridDimX, config.gridDimY, config.gridDimZ = self._blocks, 1, 1
            config.blockDimX, config.blockDimY, config.blockDimZ = self._threads, 1, 1
            config.sharedMemBytes, config.attrs, config.numAttrs = shared, [self._attribute], 1
            return min(most, _result(api.cuOccupancyMaxActiveClusters(self._function, config)))
        fits = _result(api.cuOccupancyMaxActiveBlocksPerMultiprocessor(self._function, self._threads, shared))
        return most if fits else 0

    def launch(self, playlist: Playlist, grid: Grid, shared: int, values: tuple[Any, ...]) -> None:
        """Queues the kernel on the playlist's stream. `grid` counts blocks, and `values` is a record of arguments."""
        words = [self._bits(value) if isinstance(value, float) else value for value in arguments.flat(values)]
        pointers = playlist.put_with_pointers(words)
        # A CUlaunchConfig. The attribute lasts as long as this kernel.
        shape = struct.unpack("4q", struct.pack("8I", *grid, self._threads, 1, 1, shared, 0))
        config = playlist.put((*shape, STREAM, self._attribute.getPtr(), self._tier in ("cluster", "grid")))
        playlist.call(self._device.launch_function, config, int(self._function), pointers, 0)

    def _bits(self, number: float) -> int:
        return int.from_bytes(struct.pack(self._real, number), "little", signed=True)
