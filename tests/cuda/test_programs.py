"""Building, caching and the first-use check, and the calls that are handed to torch."""

import importlib.util
import re
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import emulator
import rnnfast
from emulator import cublas
from emulator.backend import forget_kernels
from rnnfast import backends, engine
from rnnfast.backends import cuda as backend
from rnnfast.backends.cuda import loading
from rnnfast_kernels.cell.builtin import builtin
from rnnfast_kernels.cuda.device import compiler
from rnnfast_kernels.cuda.plan.arguments import Sums
from rnnfast_kernels.cuda.runtime import build
from rnnfast_kernels.problem import Problem
from tests import compare

from .targets import only, thorough


def small(target, inputs=3, **options):
    """A frozen layer, which needs only one kernel, and an input."""
    layer = target.layer("rnn", inputs, 8, **options).requires_grad_(False)
    return layer, target.inputs(layer, 2, 3)[0]


@pytest.fixture
def emulated(emulated):
    emulated.checks = True
    return emulated


@pytest.fixture
def compiles(monkeypatch):
    """The kernels compiled so far."""
    seen, real = [], build.to_ptx
    monkeypatch.setattr(build, "to_ptx", lambda source, capability: seen.append(source) or real(source, capability))
    return seen


@pytest.fixture
def lenient(monkeypatch):
    monkeypatch.delenv("RNNFAST_STRICT")
    backends._warn_once.cache_clear()


def test_kernel_and_verdict_come_from_disk_unless_damaged(emulated, empty_cache, compiles):
    layer, x = small(emulated)
    expected = layer(x)[0]
    assert (len(compiles), len(emulated.driver.launches)) == (1, 2)  # the check, then the call
    emulated.become()
    assert torch.equal(layer(x)[0], expected)
    assert (len(compiles), len(emulated.driver.launches)) == (1, 1)

    for file in empty_cache.iterdir():
        file.write_bytes(file.read_bytes()[:20])
    emulated.become()
    assert torch.equal(layer(x)[0], expected)
    assert (len(compiles), len(emulated.driver.launches)) == (2, 2)


def test_the_cache_key_names_nvvms_release():
    release = re.search(
        r"release \d+\.\d+, V[\d.]+", compiler.to_ptx(lambda a: None, "k", Sums(), "float32", 32, (9, 0))
    )
    assert release[0] in repr(build._compilers())


def test_a_warm_cache_imports_no_compiler():
    script = (
        "import sys; from rnnfast_kernels.cuda.runtime import build, stack, playlist;"
        "build.binary(build.Summation('float32'), (9, 0)); playlist.Playlist().finish()(0, 0, []);"
        "print('numba' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_new_steps_and_batches_compile_nothing(emulated, compiles):
    layer, x = small(emulated)
    layer(x)
    compiles.clear()
    for steps, batch in [(3, 1), (5, 9), (2, 40)]:
        assert "block tier" in rnnfast.explain(layer, torch.randn(steps, batch, 3))
    assert not compiles


@pytest.mark.usefixtures("empty_cache", "lenient")
def test_a_kernel_that_fails_its_check_is_never_used(emulated, monkeypatch):
    emulated.rewrite = lambda source, ptx: ptx.replace("tanh.approx.f32", "ex2.approx.f32")
    layer, x = small(emulated)
    with pytest.warns(RuntimeWarning, match="failed its first-use check: output 0 is off") as caught:
        outputs = [layer(x)[0] for _ in range(2)]
    assert (len(caught), len(emulated.driver.launches)) == (1, 1)
    with engine.reference_only():
        compare.assert_close("output", outputs[1], layer(x)[0], compare.TOLERANCES[torch.float32])

    emulated.become()
    monkeypatch.setenv("RNNFAST_STRICT", "1")
    with pytest.raises(RuntimeError, match="failed its first-use check"):
        layer(x)
    assert not emulated.driver.launches  # the verdict was on disk


@pytest.mark.usefixtures("empty_cache")
def test_the_check_covers_the_backward_kernel_and_ignores_the_callers_modes(emulated):
    layer, x = small(emulated)
    layer.requires_grad_()
    state = torch.get_rng_state()
    checkpoint(layer, x, use_reentrant=False)[0].sum().backward()  # raises if the check saved tensors of its own
    assert torch.equal(torch.get_rng_state(), state)
    assert [launch.name.split("_")[-1] for launch in emulated.driver.launches[:2]] == ["forward", "backward"]

    emulated.become(emulator.H100, name="another card, with a verdict of its own")
    emulated.rewrite = lambda source, ptx: ptx.replace("add.f32", "sub.f32") if "backward" in source.name else ptx
    with pytest.raises(RuntimeError, match="first-use check: the gradient of"):
        layer(x)


@pytest.mark.usefixtures("empty_cache", "lenient")
def test_a_compiler_failure_warns_and_falls_back(emulated, monkeypatch):
    monkeypatch.setattr(build, "to_ptx", lambda *args: "not PTX")
    with pytest.warns(RuntimeWarning, match="could not be built"):
        assert rnnfast.explain(*small(emulated)).startswith("torch")


@pytest.mark.usefixtures("lenient")
def test_without_numba_cuda_the_warning_says_what_to_install(emulated, monkeypatch):
    real = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "numba_cuda" else real(name))
    with pytest.warns(RuntimeWarning, match=r"pip install \"\.\[cu1[23]\]\""):
        assert rnnfast.explain(*small(emulated)).startswith("torch")


def test_planned_handovers_say_why(emulated):
    with pytest.raises(backends.Unsupported, match="at most 2,147,483,647 steps"):
        backend.programs(Problem(builtin("gru"), "float32", 2**16, 2**15, (4,), 5), emulated.device, True)
    emulated.become(emulator.A100, cc=(7, 5))
    assert "bfloat16 needs compute capability 8.0" in rnnfast.explain(*small(emulated, dtype=torch.bfloat16))
    assert "step tier: float16" in rnnfast.explain(*small(emulated, dtype=torch.float16))
    emulated.become(emulator.A100, cc=(7, 0))
    assert "compute capability 7.5" in rnnfast.explain(*small(emulated))


@pytest.mark.parametrize(
    ("tier", "dtype", "inputs", "hidden"),
    [("grid", torch.bfloat16, 64, 80), thorough("cluster", torch.float16, 65, 91)],
    ids=str,
)
@pytest.mark.usefixtures("empty_cache")  # a stored verdict would skip the check
def test_right_kernels_pass_the_check_on_a_device_with_room_for_one_direction(emulated, tier, dtype, inputs, hidden):
    emulated.become(sm_count=7)
    layer = emulated.layer("lstm", inputs, hidden, dtype=dtype)
    with only(tier, inputs=inputs):
        assert f"{tier} tier" in rnnfast.explain(layer, emulated.inputs(layer, 2, 3)[0])
    assert len(emulated.driver.launches) == 4  # the check's three, and the call


def test_each_further_program_is_built_only_when_it_is_asked_for(emulated):
    problem = Problem(builtin("rnn"), "float32", 2, 3, (3,), 8)
    programs = backend.programs(problem, emulated.device, True)
    first = next(programs)
    assert len(loading._loaded) == 1
    assert next(programs).description != first.description
    assert len(loading._loaded) == 2


def test_nothing_is_built_during_graph_capture(emulated):
    layer, x = small(emulated)
    emulated.capturing = True
    assert "graph capture" in rnnfast.explain(layer, x)
    emulated.capturing = False
    layer(x)
    emulated.capturing = True
    assert "block tier" in rnnfast.explain(layer, x[:, :2])


def test_precision_follows_cudnns_setting(emulated, monkeypatch):
    layer, x = small(emulated, inputs=65)

    def precision():
        return rnnfast.explain(layer, x).split("tier: ")[1].split(",")[0], cublas.calls[-1]

    assert precision() == ("TF32", "32F_FAST_TF32")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert precision() == ("float32", "32F_PEDANTIC")
    torch._C._set_fp32_precision_setter("cuda", "rnn", "ieee")  # what `cudnn.rnn.fp32_precision = "ieee"` does
    try:
        assert precision() == ("float32", "32F_PEDANTIC")
    finally:
        torch.backends.cudnn.allow_tf32 = True
    assert precision() == ("TF32", "32F_FAST_TF32")
    with torch.backends.cudnn.flags(enabled=False):  # torch's layer would then follow the setting for matrix products
        assert precision() == ("float32", "32F_PEDANTIC")


@pytest.mark.gpu
@pytest.mark.usefixtures("empty_cache")
def test_the_check_leaves_the_gpus_generator_alone(gpu):
    forget_kernels()
    layer, x = small(gpu)
    state = torch.cuda.get_rng_state()
    layer(x)
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_ptx_from_a_compiler_newer_than_the_assembler():
    ptx = ".version 9.9\n.target sm_90\n.address_size 64\n.visible .entry nothing() { ret; }\n"
    assert compiler.assemble(ptx, (9, 0))[0].startswith(b"\x7fELF")
    with pytest.raises(Exception, match="frobnicate"):
        compiler.assemble(ptx.replace("ret;", "frobnicate;"), (9, 0))
