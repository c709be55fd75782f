"""Each detector catches a planted fault, under every schedule, and passes the same kernel without it."""

import numpy as np
import pytest
import torch

from emulator import (
    AsyncNotAwaited,
    BadBarrier,
    Deadlock,
    Misaligned,
    OutOfBounds,
    PeerNotRunning,
    Race,
    Trap,
    UnwrittenRead,
    host_memory,
    run,
)

from .samples import sample

seeds = pytest.mark.parametrize("seed", range(4))


def launch(name, *args, **options):
    file = "clusters" if name in ("borrow", "all_gather", "split_barrier") else "faults"
    return run(sample(file), *args, name=name, **{"block": 64, **options})


def count(*shape, dtype=np.float32):
    return np.arange(np.prod(shape), dtype=dtype).reshape(shape)


def reverse(fault, seed):
    launch("reverse", x := count(64), fault, seed=seed)
    return x, np.roll(count(64)[::-1], 1)


def swap_lanes(fault, seed):
    launch("swap_lanes", x := count(64), fault, shared=256 - 4 * (fault == 2), seed=seed)
    return x, np.arange(64) ^ 1


def staged(fault, seed):
    launch("staged", x := count(2, 64), y := count(64), fault, seed=seed)
    return y, x.sum(0)[::-1]


def pass_on(fault, seed, fenced=0):
    launch("pass_on", x := count(3, 64), y := count(3, 64), np.int32([0]), fenced, fault, grid=3, seed=seed)
    return y, np.roll(x, -1, 0)


def pass_on_by_fences(fault, seed):
    return pass_on(fault, seed, fenced=1)


def misuse(fault, seed):
    launch("misuse", x := count(64), fault, seed=seed)
    return x, np.arange(64) ^ 1


def borrow(fault, seed):
    launch("borrow", x := count(2, 2, 64), fault, grid=4, cluster=2, seed=seed)
    return x, count(2, 2, 64)[:, ::-1]


def all_gather(fault, seed):
    x, expected = count(2, 4, 64, dtype=np.int32), count(2, 4, 64)
    launch("all_gather", x, 5, fault, grid=8, cluster=4, seed=seed)
    for _ in range(5):
        expected = expected.sum(1, keepdims=True)[..., ::-1] + np.arange(4)[:, None]
    return x, expected


def split_barrier(fault, seed):
    launch("split_barrier", x := count(64), fault, seed=seed)
    return x, count(64)[::-1]


# A read that a schedule happens to put before its write finds the memory unwritten, before it can be seen to race.
EARLY = (Race, UnwrittenRead)
FAULTS = {
    "one element never written": (reverse, 1, UnwrittenRead),
    "no barrier between write and read": (reverse, 2, EARLY),
    "shared index off by one": (reverse, 3, OutOfBounds),
    "no barrier between read and write": (reverse, 4, Race),
    "global index off by one": (reverse, 5, OutOfBounds),
    "no warp barrier": (swap_lanes, 1, Race),
    "too little dynamic shared memory": (swap_lanes, 2, OutOfBounds),
    "cp.async group not waited for": (staged, 1, AsyncNotAwaited),
    "cp.async waited for with no barrier": (staged, 2, (Race, AsyncNotAwaited)),
    "flag that is never reached": (pass_on, 1, Deadlock),
    "release before the block's barrier": (pass_on, 2, Race),
    "relaxed write of the flag": (pass_on, 3, Race),
    "relaxed read of the flag": (pass_on, 4, Race),
    "flag at block scope": (pass_on, 5, Race),
    "no fence before the flag": (pass_on_by_fences, 3, Race),
    "no fence after the flag": (pass_on_by_fences, 4, Race),
    "trap": (misuse, 1, Trap),
    "barrier that half the block skips": (misuse, 2, Deadlock),
    "one barrier at two places": (misuse, 3, BadBarrier),
    "lane outside its member mask": (misuse, 4, BadBarrier),
    "remote read with no barrier at entry": (borrow, 1, PeerNotRunning),
    "remote read with no barrier at exit": (borrow, 2, PeerNotRunning),
    "remote read of a write after the barrier": (borrow, 3, EARLY),
    "remote read after a relaxed barrier": (borrow, 4, Race),
    "rank outside the cluster": (borrow, 5, OutOfBounds),
    "st.async with no barrier at entry": (all_gather, 1, PeerNotRunning),
    "st.async with no barrier at exit": (all_gather, 2, PeerNotRunning),
    "st.async not waited for": (all_gather, 3, AsyncNotAwaited),
    "more bytes expected than sent": (all_gather, 4, Deadlock),
    "one buffer for every step": (all_gather, 5, (Race, AsyncNotAwaited)),
    "wait at block scope": (all_gather, 6, AsyncNotAwaited),
    "mbarrier made after the cluster barrier": (all_gather, 7, PeerNotRunning),
    "mbarrier not published": (all_gather, 8, PeerNotRunning),
    "transaction count out of range": (all_gather, 9, BadBarrier),
    "one mbarrier for every step": (all_gather, 10, BadBarrier),
    "mbarrier used before its initialisation": (split_barrier, 1, Race),
    "write after the arrival": (split_barrier, 2, EARLY),
}


@seeds
@pytest.mark.parametrize("case", dict.fromkeys(case for case, _, _ in FAULTS.values()))
def test_correct_kernel_passes(case, seed):
    np.testing.assert_equal(*case(0, seed))


@seeds
@pytest.mark.parametrize("name", FAULTS)
def test_planted_fault_is_caught(name, seed):
    case, fault, error = FAULTS[name]
    with pytest.raises(error, match=r"thread \d+ of block .* at PTX line \d+"):
        case(fault, seed)


def test_race_names_both_accesses():
    with pytest.raises(Race) as caught:
        swap_lanes(1, 0)
    lines = sample("faults").splitlines()
    earlier = int(caught.value.reason.split("PTX line ")[1].split()[0])
    assert "st.shared" in lines[earlier - 1]
    assert "ld.shared" in lines[caught.value.line - 1]
    assert "by thread 1 of block (0, 0, 0)" in caught.value.reason
    assert sorted(caught.value.threads) == list(range(64))


@seeds
def test_blocks_that_overlap_in_global_memory_race(seed):
    launch("strided", count(64), count(128), 1, 64, grid=2, seed=seed)
    with pytest.raises(Race):
        launch("strided", count(64), count(128), 1, 63, grid=2, seed=seed)


def test_misaligned_vector():
    x, y = torch.arange(260.0), torch.zeros(256)
    launch("copy_vectors", x, y, 4)
    assert y.equal(x[4:])
    with pytest.raises(Misaligned, match="multiple of 16"):
        launch("copy_vectors", x, y, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("allocate", [lambda x: torch.empty_like(x), lambda x: x.new_empty(x.shape).clone()])
def test_empty_tensor_is_unwritten_until_torch_or_a_kernel_writes_it(allocate, dtype):
    y = torch.zeros(1024 // dtype.itemsize, dtype=dtype)
    with host_memory():
        x, by_kernel = allocate(y), allocate(y)
    x.view(64, -1)[:-1] = 1
    with pytest.raises(UnwrittenRead, match="thread 63 "):
        launch("copy_vectors", x, y, 0)
    x.view(64, -1)[-1] = 1
    launch("copy_vectors", x, by_kernel, 0)
    launch("copy_vectors", by_kernel, y, 0)
    assert y.eq(1).all()


def test_seed_varies_the_schedule_and_repeats():
    ticket = """.entry ticket(.param .u64 counter, .param .u64 y) {
        .reg .b32 %r<2>; .reg .b64 %d<2>;
        ld.param.u64 %d0, [counter]; ld.param.u64 %d1, [y]; mov.u32 %r0, %ctaid.x; mad.wide.u32 %d1, %r0, 4, %d1;
        atom.global.add.u32 %r1, [%d0], 1; st.global.u32 [%d1], %r1; ret;
    }"""

    def order(seed):
        run(ticket, np.int32([0]), y := np.zeros(8, np.int32), grid=8, block=1, seed=seed)
        assert sorted(y) == list(range(8))
        return tuple(y)

    assert len({order(seed) for seed in (0, 1, 2, 3, 1, 2)}) == 4
