"""A stand-in for the module cuda.bindings.driver, which checks launches as the driver does and then emulates them."""

import ctypes
import threading
from dataclasses import dataclass, field
from functools import wraps
from math import prod

import numpy as np
from cuda.bindings import driver as real

from . import cubin as elf
from . import devices, host
from .counters import Counters
from .devices import DEFAULT_SHARED, H100, MAX_BLOCK, MAX_GRID, MAX_THREADS, PORTABLE_CLUSTER
from .grid import Grid, triple
from .machine import Machine
from .ptx import Kernel

_sources = {}  # cubin -> PTX


@dataclass(frozen=True)
class Launch:
    name: str
    grid: tuple[int, int, int]  # in blocks
    block: tuple[int, int, int]
    cluster: tuple[int, int, int]
    shared: int  # dynamic bytes
    stream: int
    counters: Counters


@dataclass
class Function:
    kernel: Kernel
    context: int
    registers: int
    options: dict = field(default_factory=dict)  # what cuFuncSetAttribute has set

    @property
    def static_shared(self):
        return sum(variable.size for variable in self.kernel.variables if variable.space == "shared")

    @property
    def max_dynamic_shared(self):
        return self.options.get("MAX_DYNAMIC_SHARED_SIZE_BYTES", DEFAULT_SHARED - self.static_shared)

    @property
    def thread_bound(self):
        directives = self.kernel.directives
        return prod(directives.get("reqntid") or directives.get("maxntid") or [MAX_THREADS])


class Refusal(Exception):
    """Carries the rest of a CUDA_ERROR_* name out to `call`."""


def require(condition, error):
    if not condition:
        raise Refusal(error)


def call(results):
    """Give a method the bindings' convention: (CUresult, *results), with None for each result after an error."""

    def decorate(method):
        @wraps(method)
        def wrapper(self, *args, **kwargs):
            try:
                require(self.initialised or method.__name__ in ("cuInit", "cuDriverGetVersion"), "NOT_INITIALIZED")
                result = method(self, *args, **kwargs)
            except Refusal as refusal:
                return (getattr(real.CUresult, f"CUDA_ERROR_{refusal}"), *[None] * results)
            return (real.CUresult.CUDA_SUCCESS, *[result] * results)

        return wrapper

    return decorate


class Driver:
    """`count` devices of one kind. See the package's docstring."""

    def __init__(self, device=H100, seed=0, count=1):
        self.device, self.seed, self.count = device, seed, count
        self.launches, self.initialised = [], False
        self._thread, self._retained = threading.local(), set()  # a primary context's handle is 1 + its device
        self._fault = None  # what a call through an address raised, which cannot pass through its C caller
        self._entries = {name: self._entry(*entry) for name, entry in _ENTRIES.items()}
        self._objects = {}  # handle -> a module's {name: Function}, or a Function

    def __getattr__(self, name):
        """The bindings' own types, enums and constants. Never their functions, which would reach a real driver."""
        if name.startswith("cu") and name[2].isupper():
            raise AttributeError(f"the emulator has no stand-in for {name}")
        return getattr(real, name)

    @staticmethod
    def register(cubin, ptx):
        """Say which PTX a cubin was made from."""
        _sources[bytes(cubin)] = ptx

    @call(0)
    def cuInit(self, Flags):
        require(Flags == 0, "INVALID_VALUE")
        self.initialised = True

    @call(1)
    def cuDriverGetVersion(self):
        return 13000

    def cuGetProcAddress(self, symbol, cudaVersion, flags):
        address = ctypes.cast(self._entries[symbol.decode()], ctypes.c_void_p).value
        return real.CUresult.CUDA_SUCCESS, address, real.CUdriverProcAddressQueryResult.CU_GET_PROC_ADDRESS_SUCCESS

    def cuGetErrorName(self, error):
        """Raises the fault behind the status of a call through an address, if there was one."""
        fault, self._fault = self._fault, None
        if fault:
            raise fault
        return real.CUresult.CUDA_SUCCESS, error.name.encode()

    @call(0)
    def cuMemsetD8Async(self, dstDevice, uc, N, hStream):
        self._context()
        inside = (a.start <= dstDevice and dstDevice + N <= a.start + a.size for a in host.allocations())
        require(any(inside), "INVALID_VALUE")
        ctypes.memset(dstDevice, uc, N)

    @call(1)
    def cuDeviceGetCount(self):
        return self.count

    @call(1)
    def cuDeviceGet(self, ordinal):
        return real.CUdevice(self._ordinal(ordinal))

    @call(1)
    def cuDeviceGetName(self, length, dev):
        self._ordinal(dev)
        return self.device.name.encode()[: length - 1].ljust(length, b"\0")

    @call(1)
    def cuDeviceGetAttribute(self, attrib, dev):
        self._ordinal(dev)
        return devices.attributes(self.device)[attrib.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @call(1)
    def cuDevicePrimaryCtxRetain(self, dev):
        self._retained.add(context := 1 + self._ordinal(dev))
        return real.CUcontext(context)

    @call(1)
    def cuCtxGetCurrent(self):
        return real.CUcontext(getattr(self._thread, "context", 0))

    @call(0)
    def cuCtxSetCurrent(self, ctx):
        context = 0 if ctx is None else int(ctx)
        require(context in {0, *self._retained}, "INVALID_CONTEXT")
        self._thread.context = context

    @call(1)
    def cuCtxGetDevice(self):
        return real.CUdevice(self._context() - 1)

    @call(1)
    def cuModuleLoadData(self, image):
        context, image = self._context(), bytes(image)
        require(image.startswith(b"\x7fELF"), "INVALID_IMAGE")
        major, minor = elf.architecture(image)
        require(major == self.device.cc[0] and minor <= self.device.cc[1], "NO_BINARY_FOR_GPU")
        if image not in _sources:
            raise LookupError("the emulator needs this cubin's PTX: call Driver.register(cubin, ptx) first")
        kernels, counts = host.kernels_of(_sources[image]), elf.registers(image)
        return real.CUmodule(
            self._keep({name: Function(each, context, counts[name]) for name, each in kernels.items()})
        )

    @call(1)
    def cuModuleGetFunction(self, hmod, name):
        if not isinstance(name, bytes):
            raise TypeError(f"expected bytes, {type(name).__name__} found")
        module = self._find(hmod, dict)
        require(name.decode() in module, "NOT_FOUND")
        return real.CUfunction(self._keep(module[name.decode()]))

    @call(0)
    def cuFuncSetAttribute(self, hfunc, attrib, value):
        function, name = self._find(hfunc, Function), attrib.name.removeprefix("CU_FUNC_ATTRIBUTE_")
        allowed = {
            "MAX_DYNAMIC_SHARED_SIZE_BYTES": range(self.device.shared_per_block - function.static_shared + 1),
            "PREFERRED_SHARED_MEMORY_CARVEOUT": range(-1, 101),
            "NON_PORTABLE_CLUSTER_SIZE_ALLOWED": range(2),
        }
        require(value in allowed.get(name, ()), "INVALID_VALUE")
        function.options[name] = value

    @call(1)
    def cuFuncGetAttribute(self, attrib, hfunc):
        function = self._find(hfunc, Function)
        fitting = [count for count in range(32, MAX_THREADS + 1, 32) if self._occupancy(function, count, 0)]
        values = {
            "NUM_REGS": function.registers,
            "SHARED_SIZE_BYTES": function.static_shared,
            "MAX_THREADS_PER_BLOCK": min(function.thread_bound, max(fitting)),
            "MAX_DYNAMIC_SHARED_SIZE_BYTES": function.max_dynamic_shared,
            "PREFERRED_SHARED_MEMORY_CARVEOUT": -1,
            "NON_PORTABLE_CLUSTER_SIZE_ALLOWED": 0,
        }
        return (values | function.options)[attrib.name.removeprefix("CU_FUNC_ATTRIBUTE_")]

    @call(1)
    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, func, blockSize, dynamicSMemSize):
        require(blockSize > 0, "INVALID_VALUE")
        return self._occupancy(self._function(func), blockSize, dynamicSMemSize)

    @call(1)
    def cuOccupancyMaxActiveClusters(self, func, config):
        function = self._function(func)
        _, block, cluster, _ = self._shape(function, config)
        require(cluster, "INVALID_CLUSTER_SIZE")
        occupancy = self._occupancy(function, prod(block), config.sharedMemBytes)
        return self.device.resident_clusters(occupancy, prod(cluster))

    @call(0)
    def cuLaunchKernelEx(self, config, f, kernelParams, extra):
        function, shared = self._function(f), config.sharedMemBytes
        grid, block, cluster, cooperative = self._shape(function, config)
        kernel, cluster = function.kernel, cluster or (1, 1, 1)
        require(prod(block) <= function.thread_bound and shared <= function.max_dynamic_shared, "INVALID_VALUE")
        require(block == triple(kernel.directives.get("reqntid", block)), "INVALID_VALUE")
        require(occupancy := self._occupancy(function, prod(block), shared), "LAUNCH_OUT_OF_RESOURCES")
        require(resident := self.device.resident_clusters(occupancy, prod(cluster)), "INVALID_CLUSTER_SIZE")
        require(not cooperative or prod(grid) <= resident * prod(cluster), "COOPERATIVE_LAUNCH_TOO_LARGE")
        if extra:
            raise NotImplementedError("the emulator takes arguments through kernelParams, not extra")
        arguments, threads = _arguments(kernel, kernelParams), Grid(grid, block, cluster)
        counters = Machine(kernel, threads, shared, arguments, host.allocations(), self.seed, resident).run()
        self.launches.append(Launch(kernel.name, grid, block, cluster, shared, int(config.hStream), counters))

    def _entry(self, method, *kinds):
        """A C function that calls `method(self, *arguments)`."""

        def enter(*arguments):
            try:
                return int(method(self, *arguments)[0])
            except BaseException as fault:
                self._fault = fault
                return int(real.CUresult.CUDA_ERROR_LAUNCH_FAILED)

        return ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(enter)

    def _ordinal(self, device):
        require(0 <= int(device) < self.count, "INVALID_DEVICE")
        return int(device)

    def _context(self):
        require(context := getattr(self._thread, "context", 0), "INVALID_CONTEXT")
        return context

    def _keep(self, value):
        self._objects[id(value)] = value
        return id(value)

    def _find(self, handle, kind):
        require(isinstance(found := self._objects.get(int(handle or 0)), kind), "INVALID_HANDLE")
        return found

    def _function(self, handle):
        """A function that belongs to the current context."""
        context, function = self._context(), self._find(handle, Function)
        require(function.context == context, "INVALID_HANDLE")
        return function

    def _occupancy(self, function, threads, shared):
        if threads > MAX_THREADS or shared > function.max_dynamic_shared:
            return 0
        return self.device.occupancy(function.registers, threads, function.static_shared + shared)

    def _shape(self, function, config):
        """Return (grid, block, cluster or None, whether cooperative), each within the device's limits."""
        if not isinstance(config, real.CUlaunchConfig):
            raise TypeError(f"expected CUlaunchConfig, {type(config).__name__} found")
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        block = config.blockDimX, config.blockDimY, config.blockDimZ
        sizes = zip(grid + block, MAX_GRID + MAX_BLOCK, strict=True)
        require(all(1 <= size <= limit for size, limit in sizes) and prod(block) <= MAX_THREADS, "INVALID_VALUE")
        fixed = function.kernel.directives.get("reqnctapercluster")
        cluster, cooperative = fixed and triple(fixed), False
        for attribute in config.attrs[: config.numAttrs]:
            name = attribute.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_")
            if name == "CLUSTER_DIMENSION":
                shape = attribute.value.clusterDim
                cluster = shape.x, shape.y, shape.z
            elif name == "COOPERATIVE":
                cooperative = bool(attribute.value.cooperative)
            elif name not in ("IGNORE", "PRIORITY", "CLUSTER_SCHEDULING_POLICY_PREFERENCE"):
                raise NotImplementedError(f"the emulator does not know the launch attribute {name}")
        if cluster:
            opted_in = function.options.get("NON_PORTABLE_CLUSTER_SIZE_ALLOWED")
            limit = self.device.max_cluster if opted_in else min(self.device.max_cluster, PORTABLE_CLUSTER)
            require(1 <= prod(cluster) <= limit and cluster == triple(fixed or cluster), "INVALID_CLUSTER_SIZE")
            require(not any(np.remainder(grid, cluster)), "INVALID_CLUSTER_SIZE")
        return grid, block, cluster, cooperative


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig, as cuda.h declares it."""

    _fields_ = (
        *((f"{name}Dim{axis}", ctypes.c_uint) for name in ("grid", "block") for axis in "XYZ"),
        ("sharedMemBytes", ctypes.c_uint),
        ("hStream", ctypes.c_void_p),
        ("attrs", ctypes.c_void_p),
        ("numAttrs", ctypes.c_uint),
    )


def _launch(driver, address, function, parameters, extra):
    """The bindings' own type reads the structure, but for the attributes, which it cannot follow a pointer to."""
    given, config = real.CUlaunchConfig(_ptr=address), real.CUlaunchConfig()
    for name, _ in LaunchConfig._fields_:
        if name != "attrs":
            setattr(config, name, getattr(given, name))
    if given.numAttrs > 1:
        raise NotImplementedError("the emulator takes one launch attribute through an address")
    if given.numAttrs:
        config.attrs = [real.CUlaunchAttribute(_ptr=LaunchConfig.from_address(address).attrs)]
    return driver.cuLaunchKernelEx(config, function, parameters, extra)


_ENTRIES = {
    "cuLaunchKernelEx": (_launch, *[ctypes.c_uint64] * 4),
    "cuMemsetD8Async": (Driver.cuMemsetD8Async, ctypes.c_uint64, ctypes.c_ubyte, ctypes.c_size_t, ctypes.c_void_p),
}


def _arguments(kernel, given):
    """Each parameter's bytes, from a (values, types) pair, or from a void** as an address or a buffer."""
    sizes = [parameter.size for parameter in kernel.parameters]
    if isinstance(given, tuple):
        arguments = [_pack(value, kind, size) for value, kind, size in zip(*given, sizes, strict=True)]
        if list(map(len, arguments)) != sizes:  # the real driver cannot see this, and would read what lies beyond
            raise TypeError(f"{kernel.name} takes arguments of {sizes} bytes, not {list(map(len, arguments))}")
        return arguments
    require(not sizes or (given is not None and not (isinstance(given, int) and given == 0)), "INVALID_VALUE")
    table = ctypes.string_at(given or 0, 8 * len(sizes)) if isinstance(given, int | None) else memoryview(given)
    pointers = np.frombuffer(table, np.uintp, len(sizes)).tolist()
    return [ctypes.string_at(pointer, size) for pointer, size in zip(pointers, sizes, strict=True)]


def _pack(value, kind, size):
    if kind is None:
        return bytes(value) if isinstance(value, ctypes.Structure) else ctypes.string_at(value.getPtr(), size)
    if kind is ctypes.c_void_p and hasattr(value, "getPtr"):
        value = value.getPtr()
    return bytes(value if isinstance(value, kind) else kind(value))
