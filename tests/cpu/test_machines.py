"""Fresh processes on other people's machines: other processors, no writable home, one cold cache for many."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from rnnfast_kernels.cpu.codegen import host

ROOT = Path(__file__).parents[2]
x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="generates x86 code")

INFER = """
import sys, torch

def settings():
    return (
        torch.get_num_threads(), torch.get_num_interop_threads(), torch.get_default_dtype(), torch.is_grad_enabled(),
        torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled, torch.backends.cudnn.allow_tf32,
        torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(), torch.nn.RNN.forward,
        torch.get_rng_state().tolist(),
    )

layer, x = torch.nn.RNN(5, 37).requires_grad_(False), torch.randn(40, 64, 5)
expected, before = layer(x), settings()
import rnnfast
assert "numba" not in sys.modules
actual = rnnfast.accelerate(layer)(x)
assert settings() == before
assert not {"pandas", "matplotlib", "keras"} & set(sys.modules)
# Numba's own thread pools are what would need a system libgomp.
assert not [name for name in sys.modules if name.endswith(("omppool", "tbbpool", "workqueue"))]
torch.testing.assert_close(actual, expected)
print(rnnfast.explain(layer, x))
"""

TRAIN = """
import torch, rnnfast
from tests.compare import check_layer

layer = rnnfast.LSTM(7, 37, bidirectional=True, zoneout=0.2, recurrent_dropout=0.2)
for steps, batch in ((1, 1), (6, 23)):
    check_layer(layer, torch.randn(steps, batch, 7), mask=torch.rand(steps, batch) < 0.9)
check_layer(rnnfast.LSTM(2, 3), torch.randn(5, 9, 2))
print(rnnfast.explain(layer, torch.randn(6, 23, 7)))
"""

# Numba types the kernels on this machine, as 128-bit vectors in 32 registers; LLVM then lowers them for ARM.
NEON = """
from llvmlite import binding as llvm
from rnnfast_kernels.cpu.codegen import host
host.REGISTERS = 32
from rnnfast_kernels.cell.graph import Value, apply
from rnnfast_kernels.cpu.codegen import compiler
from rnnfast_kernels.cpu.codegen.pointwise import Access, Function, Move, Port, stage_module
from rnnfast_kernels.cpu.stages import products

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine("neoverse-n1", opt=3)
x, names = Value("port", detail=(0, 0)), ("tanh", "sigmoid", "exp", "log", "erf")
stores = tuple(Move(0, gate, apply(name, x)) for gate, name in enumerate(names))
function = Function((Port(Access.DENSE, len(names)),), (), stores)
for module in (compiler.stage_module(products.multiply, "float32"), stage_module(function, "float32")):
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    print(machine.emit_assembly(module).count("fmla\\tv"))
"""

WITHOUT_KERNELS = """
import warnings, pytest, torch, rnnfast
from rnnfast.forecast.model import attention

layer, x = rnnfast.LSTM(3, 4), torch.randn(5, 2, 3)
with warnings.catch_warnings(record=True, action="always") as caught:
    results = [layer(x), rnnfast.freeze(layer)(x)]
    streamed = rnnfast.freeze(layer).stream(2)(x)
    rnnfast.GRU(3, 4, recurrent_dropout=0.5)(x)[0].sum().backward()
    rnnfast.GRU(3, 4).bfloat16()(x.bfloat16())
    rnnfast.zoo.MinGRU(3, 4)(x)
    attention.over(x)(x)
    with pytest.raises(ValueError, match="int8.*cannot"):
        rnnfast.freeze(layer, "int8")
print(*(warning.message for warning in caught), rnnfast.explain(layer, x), sep="\\n")
expected = rnnfast.restore(layer)(x)
torch.testing.assert_close([*results, streamed], [expected, expected, expected[0]])
"""


def start(script, **environment):
    environment = {name: str(value) for name, value in (os.environ | environment).items()}
    return subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True
    )


def finish(process):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0
    return output


def test_with_no_writable_home_and_no_side_effects():
    assert "CPU kernel" in finish(start(INFER, HOME=os.devnull, XDG_CACHE_HOME="", RNNFAST_CACHE_DIR=""))


def test_processes_fill_one_cold_cache_which_is_then_damaged(tmp_path):
    for process in [start(INFER, RNNFAST_CACHE_DIR=tmp_path) for _ in range(3)]:
        assert "CPU kernel" in finish(process)
    entries = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert entries
    assert not any(path.suffix for path in entries)  # no draft is left

    smallest = min(entries, key=lambda path: len(entries[path]))
    smallest.write_bytes(entries[smallest][:-100])
    assert "CPU kernel" in finish(start(INFER, RNNFAST_CACHE_DIR=tmp_path))
    assert smallest.stat().st_size == len(entries[smallest])


@x86
@pytest.mark.parametrize(("name", "features", "bits"), [("haswell", "+avx,+avx2,+fma", 256), ("x86-64", "", 128)])
def test_older_processors_share_the_cache_but_not_its_code(name, features, bits):
    assert f"{bits}-bit" in finish(start(TRAIN, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features))


@x86
@pytest.mark.skipif(host.VECTOR_BYTES == 64, reason="every other test runs this layout here")
def test_the_layout_and_the_integers_of_avx512(tmp_path):
    finish(start("from tests.cpu import wide; wide.main()", RNNFAST_CACHE_DIR=tmp_path))


@x86
def test_the_vector_code_compiles_for_neon():
    product, pointwise = map(int, finish(start(NEON, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="")).split())
    assert product >= 24  # the largest tile
    assert pointwise >= 5 * 4  # a polynomial for each function


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("import sys; sys.modules['numba'] = None", "numba"),
        ("import os; os.environ['NUMBA_DISABLE_JIT'] = '1'", "NUMBA_DISABLE_JIT"),
        ("from rnnfast_kernels.cpu.codegen import host; host.TRIPLE = 'riscv64-linux-gnu'", "riscv64"),
    ],
)
def test_where_the_kernels_cannot_start_torch_runs_after_one_warning(damage, cause):
    warning, explanation = finish(start(damage + WITHOUT_KERNELS, RNNFAST_STRICT="")).splitlines()
    assert cause in warning
    assert explanation == warning.replace("rnnfast is falling back to torch:", "torch, because")
