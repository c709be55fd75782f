"""The products on frozen weights: exact integers, any division among threads, and other processors."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import rnnfast
from rnnfast import zoo
from rnnfast.backends import cpu
from rnnfast.compare import TOLERANCES
from rnnfast_kernels.cpu.plan import packing, punctual
from rnnfast_kernels.cpu.plan.partition import Partition, largest_team
from tests.compare import assert_close
from tests.cpu.test_machines import finish, start, x86


def product(weight, x, weights):
    """x @ weight.T, through a cell that does nothing else."""
    cell = rnnfast.RNNCell(weight.shape[1], len(weight), bias=False, nonlinearity="identity")
    cell.weight_ih.data = weight
    return rnnfast.freeze(cell, weights)(x)


@pytest.mark.parametrize(("rows", "depth", "units"), [(1, 1, 1), (2, 3, 70), (9, 61, 17), (23, 1030, 33), (5, 64, 64)])
def test_int8_is_exact_on_its_levels_even_where_16_bit_sums_would_saturate(rows, depth, units, fences):
    weight, x = torch.randn(units, depth), torch.randint(-100, 156, (rows, depth)).float()
    weight[0], weight[-1, ::2], weight[-1, 1::2] = 1.0, -1.0, 1.0
    x[0], x[:, -1], x[:, 0] = 155, -100, 155  # each row's step is one
    levels, scales = packing.quantise(weight.numpy())
    assert (np.abs(levels * scales[:, None] - weight.numpy()) <= 0.7501 * scales[:, None]).all()
    expected = x.double() @ torch.from_numpy(levels * scales[:, None].astype(np.float64)).T
    assert_close("the product", product(weight, fences.copy(x), "int8"), expected, 1e-6)


@pytest.mark.parametrize("weights", ["float16", "bfloat16"])
def test_16_bit_weights_round_as_in_torch(weights):
    weight = torch.randn(300, 1) * 10.0 ** torch.randint(-9, 4, (300, 1))
    weight[:4, 0] = torch.tensor([0.0, 1 + 2**-8, 1 + 3 * 2**-8, -65000])
    assert torch.equal(product(weight, torch.ones(1), weights), weight[:, 0].to(getattr(torch, weights)).float())


@pytest.mark.parametrize("seed", range(12))
def test_any_division_gives_the_same_on_fenced_memory(seed, fences, force):
    draw = np.random.default_rng(seed).integers
    steps, batch, inputs, hidden = (int(draw(1, most)) for most in (9, 30, 600, 90))
    makers = [
        lambda: nn.GRU(inputs, hidden, 2),
        lambda: nn.LSTM(inputs, hidden + 1, 2, bidirectional=True, proj_size=int(draw(1, hidden + 1))),
        lambda: zoo.SLSTM(inputs, 3 * (hidden if seed % 2 else 16), heads=3),
    ]
    weights = ["int8", "float32", "int8", "float16"][seed % 4]
    frozen, x = rnnfast.freeze(makers[seed % 3](), weights), torch.randn(steps, batch, inputs)
    lengths = draw(0, steps + 1, batch).tolist() if seed > 5 else None
    force(lambda problem: Partition(1, 1, 1, 64, False, False))
    expected = frozen(x, lengths=lengths)[0]

    groups, team, chunk = min(batch, int(draw(1, 3))), int(draw(2, 6)), int(draw(1, 5))
    blocks = groups * min(batch // groups, 2)
    force(lambda problem: Partition(groups, min(team, largest_team(problem)), blocks, chunk, False, True))
    rnnfast.engine.forget()
    frozen._block = fences.copy(frozen._block)
    actual = frozen(fences.copy(x), lengths=lengths)[0]
    assert_close("the output", actual, expected, 0 if weights == "int8" else TOLERANCES[torch.float32])


@pytest.mark.parametrize("batch", [1, 2, 5, 7, 16, 200])
def test_the_bits_of_a_frame_do_not_depend_on_the_threads(batch, threads, monkeypatch):
    """For they come and go with the machine's load."""
    monkeypatch.setattr(cpu, "_BRIEF_STEPS", 0)
    frozen, x = rnnfast.freeze(nn.GRU(300, 264)), torch.randn(2, batch, 300)
    threads(1)
    alone = frozen(x)[0]
    threads(2)
    assert torch.equal(frozen(x)[0], alone)


def test_threads_are_used_only_while_they_are_quicker(monkeypatch):
    clock, used, threaded = [0.0], [], [0.0]

    def calls(count, seconds):
        used.clear()
        threaded[0] = seconds
        for _ in range(count):
            launch()
        return sum(used) / count

    def run(shared):
        used.append(shared)
        clock[0] += threaded[0] if shared else 100e-6

    monkeypatch.setattr(punctual, "perf_counter", lambda: clock[0])
    launch = punctual.Punctual(lambda: run(False), lambda: run(True)).launch
    assert calls(2000, 60e-6) > 0.99
    for _ in range(10):  # bursts, each of which has to wake the threads
        assert calls(1, 16e-3) == calls(400, 60e-6) == 1
    assert sum(calls(1, 4e-3) + calls(200, 20e-6) for _ in range(50)) < 15  # quick, but only in every other slice
    assert calls(50_000, 4e-3) < 0.001  # another process has the core
    assert calls(50_000, 60e-6) > 0.5
    assert calls(50_000, 130e-6) < 0.03  # waking a thread costs more than it saves


@pytest.mark.skipif(not torch.backends.quantized.supported_engines, reason="torch has no quantised kernels here")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_int8_errs_less_than_quantize_dynamic_and_does_not_drift(kind):
    layer, x = kind(24, 48, 2).requires_grad_(False), torch.randn(10_000, 1, 24)
    with warnings.catch_warnings(action="ignore"):
        theirs = torch.ao.quantization.quantize_dynamic(nn.Sequential(layer))
    expected = rnnfast.freeze(layer)(x)[0]
    ours, limit = ((model(x)[0] - expected).square() for model in (rnnfast.freeze(layer, "int8"), theirs))
    assert ours.mean() <= limit.mean()
    assert ours[-1000:].mean() <= 1.5 * ours[:1000].mean()


ELSEWHERE = """
import os, pickle, torch
from rnnfast_kernels.cpu.codegen import narrow
for frozen, x, expected in pickle.loads(open(os.environ["PICKLED"], "rb").read()):
    torch.testing.assert_close(frozen(x)[0], expected)
print(repr(narrow.dot_instruction()))
"""


@x86
def test_a_pickle_works_on_a_processor_with_no_special_instructions(tmp_path):
    layer, x = nn.RNN(61, 37, nonlinearity="relu"), torch.randn(1, 9, 61)
    cases = [(frozen := rnnfast.freeze(layer, weights), x, frozen(x)[0]) for weights in ("float16", "int8")]
    (tmp_path / "cases").write_bytes(pickle.dumps(cases))
    process = start(ELSEWHERE, PICKLED=tmp_path / "cases", NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="")
    assert finish(process).strip() == "''"


# Emits one step of a tile for another processor. Nothing runs, so the host may lack the instructions.
COMPILE = """
import os
from llvmlite import binding as llvm, ir
from rnnfast_kernels.cpu.codegen import host
host.TRIPLE, host.NAME, host.FEATURES, bits = os.environ["TARGET"].split(" ")
host.X86, host.ENABLED, host.VECTOR_BYTES = "x86" in host.TRIPLE, set(host.FEATURES.split(",")), int(bits) // 8
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
from numba.core import types
from rnnfast_kernels.cpu.codegen import compiler, narrow, vector

kind = vector.VectorType(types.float32)
step = ir.Function(ir.Module(), ir.FunctionType(kind.ir, [kind.ir] * 3), "step")
builder = ir.IRBuilder(step.append_basic_block())
builder.ret(narrow.Int8(vector.Emitter(builder, kind)).add_product(*step.args))
print(compiler.machine().emit_assembly(llvm.parse_assembly(str(step.module))))
"""


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("x86_64-linux-gnu skylake-avx512 +avx512f,+avx512bw 512", "vpmaddubsw\t%zmm"),
        ("x86_64-linux-gnu cascadelake +avx512f,+avx512bw,+avx512vnni 512", "vpdpbusd\t%zmm"),
        ("x86_64-linux-gnu alderlake +avx2,+avxvnni 256", "{vex}\tvpdpbusd\t%ymm"),
        ("aarch64-linux-gnu neoverse-n1 +neon 128", "sdot\tv"),
        ("aarch64-linux-gnu cortex-a72 +neon 128", "mla\tv"),
    ],
)
def test_each_processor_gets_its_own_dot_product(target, instruction):
    assert instruction in finish(start(COMPILE, TARGET=target))
