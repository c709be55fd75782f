"""The launch path and each PTX primitive on their own. These run first, so that a failure on a GPU names its cause.

Emulator and GPU must both give the answer worked out here.
"""

import numpy as np
import pytest
import torch

from emulator.cublas import to_tf32
from rnnfast.backends.cuda import runtime
from rnnfast_kernels.cell.builtin import builtin
from rnnfast_kernels.cuda.device import compiler, lanes, memory, ptx
from rnnfast_kernels.cuda.plan.arguments import Arguments, Sequence
from rnnfast_kernels.cuda.plan.forward import Variant
from rnnfast_kernels.cuda.runtime import build, driver
from rnnfast_kernels.cuda.runtime.blas import Blas, Matrix
from rnnfast_kernels.cuda.runtime.playlist import Playlist

load, load4, load_words = (memory.loader(name, n, n) for name, n in [("float32", 1), ("float32", 4), ("int32", 4)])
store, store4 = memory.storer("float32", 1), memory.storer("float32", 4)
load_shared = ptx.shared_loader("float32", 1)
ON_TENSOR_CORES = ["float32", "float16", "bfloat16"]


def launch(target, kernel, x, outputs, threads=32, blocks=1, shared=0, tier="step", dtype=torch.float32):
    """Runs one group of `kernel`, which reads `a.records` and writes `a.scratch`."""
    target.require(tier)
    x, y = x.to(target.device), torch.zeros(outputs, dtype=dtype, device=target.device)
    device = driver.Device(0)
    device.bind()
    capability = device.limits.capability
    arguments = Arguments.blank(Variant(builtin("rnn"), "float32"))._replace(
        records=x.data_ptr(),
        scratch=y.data_ptr(),
        steps=-7,
        zoneout=0.25,
        outputs=(Sequence(row=2**40),),
        first_parameters=(0, 3, 0, 0),
        second_parameters=(0, 0, 0, 5),
    )
    binary = build.assemble(compiler.to_ptx(kernel, "probe", arguments, "float32", threads, capability), capability)
    if not target.real:
        target.driver.register(binary.cubin, binary.ptx)
    loaded, playlist = driver.Kernel(binary.cubin, "probe", "float32", threads, device, tier, blocks), Playlist()
    loaded.launch(playlist, (blocks, 1, 1), shared, arguments)
    playlist.finish()(runtime.stream(0), 0, [])
    return y.cpu()


def test_an_empty_launch(target):
    assert launch(target, lambda a: None, torch.zeros(1), 1) == 0


def test_arguments_of_each_type_arrive(target):
    def kernel(a):
        product = a.first_parameters[1] * a.second_parameters[3]
        values = np.float32(a.steps), a.zoneout, np.float32(a.outputs[0].row), np.float32(product)
        store4(a.scratch, 0, 4 if ptx.thread() == 0 else 0, lanes.join(values))

    assert launch(target, kernel, torch.zeros(1), 4).tolist() == [-7, 0.25, 2**40, 15]


@pytest.mark.parametrize("dtype", [*ON_TENSOR_CORES, "float64"])
def test_cublas_on_torchs_handle(target, dtype):
    like = {"device": target.device, "dtype": getattr(torch, dtype)}
    a, b, out = (torch.randint(-7, 7, shape, **like) for shape in [(5, 7), (4, 3), (5, 6)])
    expected = torch.cat([out[:, :4] + a[:, :3] @ b.T, out[:, 4:]], dim=1)
    matrices, playlist = [Matrix(matrix.data_ptr(), matrix.stride(0)) for matrix in (out, a, b)], Playlist()
    Blas(dtype, True, runtime.blas_function).multiply(playlist, "NT", *matrices, 5, 4, 3, add=True)
    playlist.finish()(0, runtime.blas_handle(), [])
    assert torch.equal(out, expected)


def test_cublas_over_heads(target):
    a, b, out = (
        torch.randint(-7, 7, shape, device=target.device).float() for shape in [(5, 2, 3), (2, 4, 3), (5, 2, 4)]
    )
    matrices, playlist = (
        [Matrix(out.data_ptr(), 8, 4), Matrix(a.data_ptr(), 6, 3), Matrix(b.data_ptr(), 3, 12)],
        Playlist(),
    )
    Blas("float32", False, runtime.blas_function).multiply(playlist, "NT", *matrices, 5, 4, 3, heads=2)
    playlist.finish()(0, runtime.blas_handle(), [])
    assert torch.equal(out, torch.einsum("bni,noi->bno", a, b))


def test_shuffle_barrier_and_shared_memory_past_48_kb(target):
    def kernel(a):
        i, base = ptx.thread(), ptx.pinned(ptx.shared_base() + 60_000)
        ptx.store_shared(base + 4 * i, ptx.butterfly(load(a.records, i, i < 60), 5))
        ptx.sync_block()
        store(a.scratch, i, 1, load_shared(base + 4 * (63 - i)))

    x = torch.arange(1.0, 61)
    expected = torch.cat([x, torch.zeros(4)])[torch.arange(64) ^ 5].flip(0)
    assert torch.equal(launch(target, kernel, x, 64, threads=64, shared=2**16), expected)


def test_rounding_and_activations(target):
    def function(name, coarse=False):
        emit = lambda builder, x: lanes.arithmetic(builder, "float32", coarse)[name](x)  # noqa: E731
        return compiler.primitive(lanes.Lanes("float32", 1), None)(emit)

    quick_tanh, tanh, sigmoid = function("tanh", coarse=True), function("tanh"), function("sigmoid")
    narrow = memory.narrower("float32")

    def kernel(a):
        x = load(a.records, ptx.thread(), 1)
        store4(a.scratch, 4 * ptx.thread(), 4, lanes.join((x, quick_tanh(x), tanh(x), sigmoid(x))))
        ptx.store_global(a.scratch + 16 * ptx.thread(), narrow(x))

    x = torch.cat([3 * torch.randn(56), torch.tensor([0, 1e-6, -1e-20, 200, -200, torch.inf, -torch.inf, torch.nan])])
    found = launch(target, kernel, x, (64, 4), threads=64, tier="block").T
    expected = torch.from_numpy(to_tf32(x.numpy())), x.tanh(), x.tanh(), x.sigmoid()
    for got, want, error in zip(found, expected, (0, 2**-11, 1e-6, 2e-6), strict=True):
        torch.testing.assert_close(got, want, rtol=error, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", ON_TENSOR_CORES[1:])
@pytest.mark.parametrize("width", [1, 2])
def test_16_bit_loads_and_stores(target, dtype, width):
    load_half, store_half = memory.loader(dtype, 2, width), memory.storer(dtype, width)

    def kernel(a):
        low, high = lanes.split(load_half(a.records, 2 * ptx.thread(), 2))
        store_half(a.scratch, 2 * ptx.thread(), 2, lanes.join((low + high, high)))

    x = torch.cat([torch.randn(29, 2), torch.tensor([[1e-7, 1e-7], [6e4, 6e4], [torch.nan, -torch.inf]])])
    x = x.to(getattr(torch, dtype))
    found = launch(target, kernel, x, (32, 2), tier="block", dtype=x.dtype)
    torch.testing.assert_close(found, torch.stack([x[:, 0] + x[:, 1], x[:, 1]], 1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", ON_TENSOR_CORES)
def test_the_tensor_core_fragment_layout(target, dtype):
    mma, dtype = ptx.mma(dtype), getattr(torch, dtype)

    def kernel(a):
        i = 4 * ptx.thread()
        b = lanes.split(load_words(a.records, 128 + i, 4))
        store4(a.scratch, i, 4, mma(load_words(a.records, i, 4), b[0], b[1], load4(a.records, 256 + i, 4)))

    depth = 32 // dtype.itemsize
    a, b, c = (torch.randint(-9, 9, shape).float() for shape in [(16, depth), (8, depth), (16, 8)])
    a_words, b_words = (matrix.to(dtype).view(torch.int32) for matrix in (a, b))
    g, t = torch.arange(32) // 4, torch.arange(32) % 4

    def sums(matrix):
        return torch.stack([matrix[g + row, 2 * t + column] for row in (0, 8) for column in (0, 1)], dim=1)

    left = torch.stack([a_words[g + row, t + column] for column in (0, 4) for row in (0, 8)], dim=1)
    right = torch.stack([b_words[g, t], b_words[g, t + 4]] * 2, dim=1)
    fragments = torch.stack([left, right, sums(c).view(torch.int32)])
    assert torch.equal(launch(target, kernel, fragments, (32, 4), tier="block"), sums(a @ b.T + c))


def test_a_message_through_global_memory(target):
    def kernel(a):
        i, rank, signal, base = ptx.thread(), ptx.block_x(), a.scratch + 4 * 768, ptx.shared_base()
        ptx.store_global(a.scratch + 16 * (96 + 32 * rank + i), load4(a.records, 4 * (32 * rank + i), 4))
        ptx.sync_block()
        ptx.increment_release(i == 0, signal)
        deadline = ptx.nanoseconds() + 10**10
        while ptx.load_acquire(signal) < 3:
            if ptx.nanoseconds() > deadline:
                ptx.trap()
        ptx.copy_async(1, base + 16 * i, a.scratch + 16 * (96 + 32 * ((rank + 1) % 3) + i))
        ptx.wait_for_copies()
        store(a.scratch, 32 * rank + i, 1, load_shared(base + 16 * i + 12))

    x = torch.randn(3, 32, 4)
    found = launch(target, kernel, x, 769, blocks=3, shared=512, tier="grid")
    assert torch.equal(found[:96].view(3, 32), x[..., 3].roll(-1, 0))


def test_a_store_into_a_peer(target):
    def kernel(a):
        i, rank, barrier = ptx.thread(), ptx.block_x(), ptx.shared_base()
        if i == 0:
            ptx.create_barrier(barrier)
            ptx.publish_barriers()
        ptx.sync_cluster()
        ptx.store_remote((rank + 1) % 3, barrier + 128 + 4 * i, barrier, load(a.records, 32 * rank + i, 1))
        ptx.expect_bytes(i == 0, barrier, 128)
        deadline = ptx.nanoseconds() + 10**10
        while not ptx.try_wait(barrier, 0):
            if ptx.nanoseconds() > deadline:
                ptx.trap()
        store(a.scratch, 32 * rank + i, 1, load_shared(barrier + 128 + 4 * i))
        ptx.sync_cluster()

    x = torch.randn(3, 32)
    assert torch.equal(launch(target, kernel, x, (3, 32), blocks=3, shared=256, tier="cluster"), x.roll(1, 0))
