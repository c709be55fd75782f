"""The driver stand-in takes the real bindings' arguments, and refuses what a device would."""

import ctypes
import dataclasses
import functools
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from cuda.bindings import driver as real
from cuda.core import Linker, LinkerOptions, ObjectCode

from emulator import A100, H100, SM89, SM120, Deadlock, Driver, OutOfBounds, host_memory

from .samples import sample

POINTER, INT = ctypes.c_void_p, ctypes.c_int
OPTION = real.CUfunction_attribute
SCALE_TYPES = (POINTER, ctypes.c_longlong, ctypes.c_float, INT)


@pytest.fixture(autouse=True)
def _device_memory():
    with host_memory():
        yield


@functools.cache
def assemble(file, cc):
    """Return the cubin and the assembler's report."""
    options = LinkerOptions(arch="sm_{}{}".format(*cc), verbose=True, ptxas_options="-v", no_cache=True)
    linker = Linker(ObjectCode.from_ptx(sample(file).encode()), options=options)
    cubin = bytes(linker.link("cubin").code)
    Driver.register(cubin, sample(file))
    return cubin, linker.get_info_log()


def value(returned):
    assert returned[0] == real.CUresult.CUDA_SUCCESS
    return returned[-1]


def status(returned):
    return returned[0].name.removeprefix("CUDA_").removeprefix("ERROR_")


def load(name, file="faults", device=H100, **options):
    driver = Driver(device, **options)
    value(driver.cuInit(0))
    value(driver.cuCtxSetCurrent(value(driver.cuDevicePrimaryCtxRetain(value(driver.cuDeviceGet(0))))))
    module = value(driver.cuModuleLoadData(assemble(file, device.cc)[0]))
    return driver, value(driver.cuModuleGetFunction(module, name.encode()))


def configure(grid=1, block=64, shared=0, cluster=0, cooperative=False, stream=0):
    config, attributes = real.CUlaunchConfig(), []
    config.gridDimX, config.gridDimY, config.gridDimZ = grid, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = block, 1, 1
    config.sharedMemBytes, config.hStream = shared, stream
    if cluster:
        attributes.append(attribute := real.CUlaunchAttribute())
        attribute.id, shape = real.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, attribute.value.clusterDim
        shape.x, shape.y, shape.z = cluster, 1, 1
    if cooperative:
        attributes.append(attribute := real.CUlaunchAttribute())
        attribute.id, attribute.value.cooperative = real.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def launch(driver, function, *args, **shape):
    values = tuple(each.data_ptr() if torch.is_tensor(each) else each for each in args)
    types = tuple(POINTER if torch.is_tensor(each) else INT for each in args)
    return status(driver.cuLaunchKernelEx(configure(**shape), function, (values, types), 0))


@pytest.mark.parametrize("form", ["pair", "address", "buffer"])
def test_each_form_of_arguments(form):
    (driver, function), x = load("scale"), torch.ones(100)
    values = (x.data_ptr(), 99, 2.5, -1)
    held = [kind(each) for kind, each in zip(SCALE_TYPES, values, strict=True)]
    table = np.array([ctypes.addressof(each) for each in held], np.uint64)
    arguments = {"pair": (values, SCALE_TYPES), "address": table.ctypes.data, "buffer": table}[form]
    value(driver.cuLaunchKernelEx(configure(grid=2, stream=77), function, arguments, 0))
    assert x.tolist() == [1.5] * 99 + [1]
    [record] = driver.launches
    assert dataclasses.astuple(record)[:6] == ("scale", (2, 1, 1), (64, 1, 1), (1, 1, 1), 0, 77)


def test_argument_of_the_wrong_width():
    with pytest.raises(TypeError, match=r"\[8, 8, 4, 4\] bytes"):
        launch(*load("scale"), torch.ones(1), 1, 1, 1)


def test_pointer_to_a_freed_tensor():
    driver, function = load("scale")
    with pytest.raises(OutOfBounds, match="no live tensor"):
        driver.cuLaunchKernelEx(configure(), function, ((torch.ones(8).data_ptr(), 8, 1.0, 0), SCALE_TYPES), 0)


def test_launch_from_backward():
    driver, function = load("swap_lanes")
    x = torch.zeros(64, requires_grad=True)
    y = x * 1

    def swap(gradient):
        result = torch.empty_like(gradient).copy_(gradient)
        assert launch(driver, function, result, 0, shared=256) == "SUCCESS"
        return result

    y.register_hook(swap)
    y.backward(torch.arange(64.0))
    assert x.grad.tolist() == [t ^ 1 for t in range(64)]


def test_context_is_per_thread_and_per_device():
    (driver, function), x = load("reverse", count=2), torch.zeros(64)
    first, second = (value(driver.cuDevicePrimaryCtxRetain(ordinal)) for ordinal in range(2))
    with ThreadPoolExecutor(1) as thread:
        for context, expected in [(None, "INVALID_CONTEXT"), (second, "INVALID_HANDLE"), (first, "SUCCESS")]:
            if context:
                value(thread.submit(driver.cuCtxSetCurrent, context).result())
            assert thread.submit(launch, driver, function, x, 0).result() == expected


def test_setup_errors():
    assert Driver().cuDeviceGet(0) == (real.CUresult.CUDA_ERROR_NOT_INITIALIZED, None)
    driver, _ = load("scale")
    assert status(driver.cuDeviceGet(1)) == "INVALID_DEVICE"
    assert status(driver.cuModuleLoadData(assemble("faults", A100.cc)[0])) == "NO_BINARY_FOR_GPU"
    module = value(driver.cuModuleLoadData(assemble("faults", H100.cc)[0]))
    assert status(driver.cuModuleGetFunction(module, b"absent")) == "NOT_FOUND"
    assert driver.CUlaunchConfig is real.CUlaunchConfig
    assert not hasattr(driver, "cuMemAlloc")


@pytest.mark.parametrize("device", [H100, A100, SM89, SM120], ids=lambda device: device.name)
def test_register_limit(device):
    driver, function = load("hungry", device=device)
    registers = value(driver.cuFuncGetAttribute(OPTION.CU_FUNC_ATTRIBUTE_NUM_REGS, function))
    report = assemble("faults", device.cc)[1]
    assert registers == int(re.search(r"entry function 'hungry'.*?Used (\d+) registers", report, re.DOTALL)[1])
    most = value(driver.cuFuncGetAttribute(OPTION.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function))
    assert most in (256, 384)
    x = torch.zeros(512, 160)
    assert launch(driver, function, x, block=most) == "SUCCESS"
    assert launch(driver, function, x, block=most + 1) == "LAUNCH_OUT_OF_RESOURCES"


def test_registers_are_allocated_by_warp_in_four_files():
    assert H100.occupancy(168, 384, 0) == 1
    assert H100.occupancy(169, 288, 0) == 0  # 48,672 registers would fit, but one file would need 3 warps of 176


def test_thread_limits():
    arguments = ((0, 0, 1.0, 0), SCALE_TYPES)
    driver, function = load("scale")
    for shape in [{"block": 65}, {"block": 0}, {"grid": 0}]:  # the first is over the kernel's launch bounds
        assert status(driver.cuLaunchKernelEx(configure(**shape), function, arguments, 0)) == "INVALID_VALUE"
    assert launch(*load("reverse"), torch.zeros(64), 0, block=1025) == "INVALID_VALUE"


def test_large_shared_memory_needs_an_opt_in():
    (driver, function), x = load("reverse"), torch.zeros(64)  # with 256 static bytes
    option, most = OPTION.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 227 * 1024 - 256
    assert launch(driver, function, x, 0, shared=48 * 1024 - 256) == "SUCCESS"
    assert launch(driver, function, x, 0, shared=48 * 1024 - 255) == "INVALID_VALUE"
    assert status(driver.cuFuncSetAttribute(function, option, most + 1)) == "INVALID_VALUE"
    value(driver.cuFuncSetAttribute(function, option, most))
    assert launch(driver, function, x, 0, shared=most) == "SUCCESS"


def test_cluster_limits():
    (driver, function), x = load("borrow", "clusters"), torch.zeros(16, 64)
    assert launch(driver, function, x, 0, grid=16, cluster=8) == "SUCCESS"
    assert launch(driver, function, x, 0, grid=12, cluster=8) == "INVALID_CLUSTER_SIZE"
    assert launch(driver, function, x, 0, grid=16, cluster=16) == "INVALID_CLUSTER_SIZE"
    value(driver.cuFuncSetAttribute(function, OPTION.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))
    assert launch(driver, function, x, 0, grid=16, cluster=16) == "SUCCESS"
    assert launch(*load("reverse", device=A100), x, 0, grid=2, cluster=2) == "INVALID_CLUSTER_SIZE"


def test_resident_clusters():
    driver, function = load("hungry")
    assert value(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, 256, 0)) == 1
    assert value(driver.cuOccupancyMaxActiveClusters(function, configure(8, 256, cluster=8))) == 15


def test_blocks_beyond_the_resident_ones_queue():
    device = dataclasses.replace(H100, sm_count=2, blocks_per_sm=1)
    driver, function = load("pass_on", device=device)

    def meet(**shape):
        return launch(driver, function, torch.empty(3, 64), torch.empty(3, 64), torch.zeros(1).int(), 0, 0, **shape)

    assert meet(grid=2, cooperative=True) == "SUCCESS"
    assert meet(grid=3, cooperative=True) == "COOPERATIVE_LAUNCH_TOO_LARGE"
    with pytest.raises(Deadlock, match="1 more blocks or clusters cannot start"):
        meet(grid=3)
    y = torch.empty(5, 64)
    assert launch(*load("strided", device=device), torch.zeros(64), y, 1, 64, grid=5) == "SUCCESS"
    assert y[:, 0].tolist() == [0, 1, 2, 3, 4]
