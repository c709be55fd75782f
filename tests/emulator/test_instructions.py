"""PTX from nvcc and Triton gives the answers that its source language promises."""

import re

import numpy as np
import pytest
import torch

from emulator import UnknownInstruction, run

from .samples import sample

THREADS = 64


def results(name, x, rows):
    y = np.zeros((rows, THREADS), x.dtype)
    run(sample("arithmetic"), x, y, block=THREADS, name=name)
    return y


def run_triton(name, *args, **launch):
    shared = int(re.search(r"dynamic shared bytes: (\d+)", sample(name))[1])
    return run(sample(name), *args, 0, 0, shared=shared, **launch)  # Triton appends two scratch pointers


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(("kind", "dtype"), [("tf32", torch.float32), ("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_triton_matmul(kind, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    a, b = (torch.randn(shape, generator=generator).to(dtype) for shape in [(32, 64), (64, 16)])
    c = torch.zeros(32, 16)
    counters = run_triton(f"matmul_{kind}", a, b, c, 4, block=64, seed=seed)
    if kind == "tf32":  # Triton leaves the operands unrounded, and the tensor cores cut them short
        a, b = ((x.view(torch.int32) & -(1 << 13)).view(torch.float32) for x in (a, b))
    torch.testing.assert_close(c.double(), a.double() @ b.double(), rtol=0, atol=1e-5)
    assert counters.instructions["mma"] == 32 * 16 * 64 // (16 * 8 * (8 if kind == "tf32" else 16))
    assert counters.instructions["ldmatrix"] > 0


def test_triton_softmax():
    x, y = torch.randn(3, 100, generator=torch.Generator().manual_seed(0)), torch.zeros(3, 100)
    run_triton("softmax", x, y, 100, grid=3, block=128)
    torch.testing.assert_close(y, x.softmax(1), rtol=1e-5, atol=0)


@pytest.mark.parametrize("bits", [32, 64])
def test_integers(bits):
    random = np.random.default_rng(bits)
    x = random.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (2, THREADS), f"int{bits}")
    x[1] >>= random.integers(bits, size=THREADS, dtype=x.dtype)
    x[1, x[1] == 0] = 2
    y = results(f"int{bits}", x, 18).view(f"uint{bits}")

    def divide(a, b):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)

    for a, b, got in zip(*x.tolist(), y.T.tolist(), strict=True):
        u, v, count = a % 2**bits, b % 2**bits, b % bits
        low, high = u.to_bytes(8, "little"), v.to_bytes(8, "little")
        expected = [
            *(u * v + u, divide(a, b), a - b * divide(a, b), u // v, divide(a, 7), u % 250),
            *(a >> count, u >> count, u << count, u << count | u >> bits - count),
            *(min(a, b), max(u, v), (a + 128) % 256 - 128, u >> 5 & 0x7FF, ~a if a < b else a ^ b),
            *(u.bit_count(), bits - u.bit_length(), int.from_bytes([low[0], high[0], low[1], high[1]], "little")),
        ]
        assert got == [value % 2**bits for value in expected]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_libdevice(dtype):
    x = (np.random.default_rng(0).normal(size=THREADS) * np.geomspace(1e-4, 30, THREADS)).astype(dtype)
    a = x.astype(np.longdouble)
    expected = [np.exp(a), np.tanh(a), np.log(abs(a)), 1 / (1 + np.exp(-a)), abs(a) ** -0.5]
    expected += [np.maximum(a, 0), np.floor(a), np.trunc(a)]
    np.testing.assert_allclose(results(dtype, x, 8), np.array(expected, float), rtol=3 * np.finfo(dtype).eps)


def test_infinities_and_nan():
    x = np.resize(np.float32([np.inf, -np.inf, np.nan, 0]), THREADS)
    exp, tanh, _, sigmoid, *_ = results("float32", x, 8)[:, :4]
    np.testing.assert_equal([exp, tanh, sigmoid], [[np.inf, 0, np.nan, 1], [1, -1, np.nan, 0], [1, 0, np.nan, 0.5]])


def test_narrow_floats():
    x = torch.randn(2, THREADS, generator=torch.Generator().manual_seed(0)) * torch.logspace(-7, 5, THREADS)
    x[0, :3] = torch.tensor([1 + 2**-11, -1 - 2**-11, 1 + 2**-8])  # ties
    a, b = x
    word = a.view(torch.int32)
    expected = [a.half(), b.half(), a.bfloat16(), b.bfloat16(), a.half() * b.half()]
    expected += [(word & -(1 << 16)).view(torch.float32), (word + (1 << 12) & -(1 << 13)).view(torch.float32)]
    np.testing.assert_equal(results("narrow_floats", x.numpy(), 7), np.array([row.float().numpy() for row in expected]))


def test_shuffles_and_votes():
    x, t = np.random.default_rng(0).integers(1000, size=THREADS, dtype=np.int32), np.arange(THREADS)
    ballots = np.repeat(np.packbits(x & 1, bitorder="little").view(np.int32), 32)
    expected = [x[t // 8 * 8 + 3], x[t - 2 * (t % 16 >= 2)], x[t + 5 * (t % 32 < 27)], x[t ^ 9]]
    expected += [ballots, t < 32, np.full(THREADS, (x & 1).sum())]
    np.testing.assert_equal(results("lanes", x, 7), np.array(expected))


def test_divergent_loop_reconverges():
    x, expected = np.arange(1, THREADS + 1, dtype=np.int32), np.zeros(THREADS, int)
    for t, n in enumerate(x.tolist()):
        while n != 1:
            expected[t ^ 1] += n % 7 == t % 7
            n = 3 * n + 1 if n % 2 else n // 2
    y = np.zeros_like(x)
    counters = run(sample("arithmetic"), x, y, block=THREADS, name="collatz")
    np.testing.assert_equal(y, expected)
    assert counters.instructions["shfl"] == counters.instructions["ret"] == 2


def kernel(body):
    """One thread's `body` reads %a from x [1] and leaves its result there."""
    return f""".entry test(.param .u64 x) {{
        .reg .b32 %a; .reg .b64 %x; .reg .pred %p;
        ld.param.u64 %x, [x]; ld.global.b32 %a, [%x];
        {body};
        st.global.b32 [%x], %a; ret;
    }}"""


@pytest.mark.parametrize(
    ("body", "given", "expected"),
    [
        ("shl.b32 %a, %a, 32", 1, 0),
        ("shr.s32 %a, %a, 99", -5, -1),
        ("bfe.s32 %a, %a, 4, 4", 0x90, -7),
        ("bfi.b32 %a, 0xff, %a, 4, 4", 0x101, 0x1F1),
        ("brev.b32 %a, %a", 6, 0x60000000),
        ("lop3.b32 %a, %a, 0xcc, 0xaa, 0x6a", 0xF0, 0x6A),
        ("prmt.b32 %a, %a, 0, 0x4480", 0x80, 0xFF80),
        ("cvt.rzi.s32.f32 %a, 0f7F800000", 0, 2**31 - 1),
        ("cvt.rni.s32.f32 %a, 0f40200000", 0, 2),
        ("add.rz.f32 %a, %a, %a", 0x7F7FFFFF, 0x7F7FFFFF),
        ("add.f32 %a, %a, %a", 1, 2),
        ("add.ftz.f32 %a, %a, %a", 1, 0),
        ("setp.ne.f32 %p, 0f7FC00000, %a; selp.b32 %a, 1, 2, %p", 0, 2),
        ("setp.neu.f32 %p, 0f7FC00000, %a; @!%p mov.b32 %a, 1", 0, 0),
    ],
)
def test_corner_cases(body, given, expected):
    x = np.int32([given])
    run(kernel(body), x, block=1)
    assert x[0] == expected


def test_approximate_tanh_is_as_coarse_as_allowed():
    x = np.float32([0.7])
    run(kernel("tanh.approx.f32 %a, %a"), x, block=1)
    assert 2**-20 < abs(x[0] / np.tanh(0.7) - 1) < 2**-11


@pytest.mark.parametrize("body", ["wgmma.fence.sync.aligned", "add.cc.u32 %a, %a, 1", "mov.u32 %a, %envreg0"])
def test_unknown_instruction_is_refused_even_if_never_reached(body):
    with pytest.raises(UnknownInstruction, match="PTX line 4"):
        run(kernel(f"ret; {body}"), np.int32([0]), block=1)
