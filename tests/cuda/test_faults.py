"""Faults planted in our own kernels' PTX are caught, so the other tests' passing means something."""

import re

import pytest

import emulator
from rnnfast_kernels.cuda.runtime import build

CLUSTER_BARRIER = r"barrier\.cluster\.arrive[^;]*;\s*barrier\.cluster\.wait[^;]*;"
BLOCK, CLUSTER, GRID = ("block", 64), ("cluster", 91), ("grid", 45)


def replace(pattern, replacement, which=None):
    """Rewrites every match, or only match number `which`."""

    def edit(ptx):
        matches = list(re.finditer(pattern, ptx))
        assert matches, f"the kernel has no {pattern}"
        for match in reversed(matches if which is None else [matches[which]]):
            ptx = ptx[: match.start()] + match.expand(replacement) + ptx[match.end() :]
        return ptx

    return edit


def run_with_fault(emulated, case, backward, edit):
    tier, hidden = case
    layer = emulated.layer("lstm", 65, hidden)
    x, hx = emulated.inputs(layer, 4, 3)
    emulated.checks = False
    emulated.rewrite = lambda source, ptx: (
        edit(ptx) if source.name.endswith("backward" if backward else "forward") else ptx
    )
    emulated.check(tier, layer, x, hx)


both_passes = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


@both_passes
@pytest.mark.parametrize("case", [BLOCK, CLUSTER], ids=str)
def test_a_missing_block_barrier(emulated, case, backward):
    with pytest.raises((emulator.Race, emulator.UnwrittenRead)):
        run_with_fault(emulated, case, backward, replace(r"bar\.sync 0;", ""))


def test_a_missing_warp_barrier(emulated):
    with pytest.raises(emulator.Race):
        run_with_fault(emulated, BLOCK, False, replace(r"bar\.warp\.sync[^;]*;", ""))


@both_passes
@pytest.mark.parametrize("which", [0, -1], ids=["entry", "exit"])
def test_a_missing_cluster_barrier(emulated, backward, which):
    with pytest.raises(emulator.PeerNotRunning):
        run_with_fault(emulated, CLUSTER, backward, replace(CLUSTER_BARRIER, "", which))


@both_passes
def test_a_wait_that_does_not_wait(emulated, backward):
    with pytest.raises(emulator.KernelError):
        run_with_fault(emulated, CLUSTER, backward, replace(r"mbarrier\.try_wait[^;]*;", "setp.eq.s32 p, 0, 0;"))


@both_passes
@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"red\.release", "red.relaxed"),
        (r"ld\.acquire", "ld.relaxed"),
        (r"(red\.release)\.gpu", r"\1.cta"),
        (r"cp\.async\.wait_all;", ""),
    ],
    ids=["no release", "no acquire", "narrow scope", "no wait for the copy"],
)
def test_a_flag_that_orders_nothing(emulated, backward, pattern, replacement):
    with pytest.raises((emulator.Race, emulator.AsyncNotAwaited)):
        run_with_fault(emulated, GRID, backward, replace(pattern, replacement))


@both_passes
def test_a_bound_off_by_one(emulated, backward):
    with pytest.raises(emulator.OutOfBounds):
        run_with_fault(emulated, CLUSTER, backward, replace(r"setp\.gt(\.s32 p, [^;]*;\s*@p ld)", r"setp.ge\1"))


@both_passes
def test_an_index_off_by_one(emulated, backward):
    """Each thread takes its neighbour's place in the messages: in bounds and free of races, but wrong."""
    edit = replace(r"(shfl\.sync\.bfly\.b32 [^,]*, [^,]*), 0,", r"\1, 1,", which=1)
    with pytest.raises(AssertionError, match="of its scale"):
        run_with_fault(emulated, BLOCK, backward, edit)


@pytest.mark.usefixtures("empty_cache")
def test_a_launch_over_the_register_limit(emulated, monkeypatch):
    """The kernel is built with no launch bounds, and then launched with a block that its registers do not fit."""
    real = build.to_ptx
    monkeypatch.setattr(build, "to_ptx", lambda *args: replace(r"\.m(axntid|innctapersm)[^\n]*", "")(real(*args)))
    monkeypatch.setattr(build.Source, "threads", 1024)
    emulated.checks = True
    layer = emulated.layer("lstm", 3, 250).requires_grad_(False)
    with pytest.raises(RuntimeError, match="LAUNCH_OUT_OF_RESOURCES"):
        layer(*emulated.inputs(layer, 2, 3))
