"""What the compiled samples do not reach, in short pieces of PTX."""

import pytest
import torch

from emulator import BadBarrier, Deadlock, Misaligned, OutOfBounds, Race, UnwrittenRead, machine, run


def snippet(body, x, **launch):
    """Run `body` on x [threads, 8], a row of which it finds in %r0 to %r7 and leaves there. %t is the thread."""
    ptx = f"""
    .const .align 4 .u32 primes[4] = {{2, 3, 5, 7}};
    .entry snippet(.param .u64 x) {{
        .shared .align 16 .b8 tile[1024]; .local .align 4 .b8 stack[8];
        .reg .b32 %r<8>, %t, %s; .reg .b64 %x, %d; .reg .pred %p;
        mov.u32 %t, %tid.x; ld.param.u64 %x, [x]; mad.wide.u32 %x, %t, 32, %x;
        mov.u32 %s, tile; mad.lo.u32 %s, %t, 16, %s;
        ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%x]; ld.global.v4.b32 {{%r4, %r5, %r6, %r7}}, [%x+16];
        {body}
        st.global.v4.b32 [%x], {{%r0, %r1, %r2, %r3}}; st.global.v4.b32 [%x+16], {{%r4, %r5, %r6, %r7}}; ret;
    }}"""
    run(ptx, x := x.clone(), block=len(x), **launch)
    return x


def count(threads=32):
    return torch.arange(8 * threads, dtype=torch.int32).view(-1, 8)


@pytest.mark.parametrize(("kind", "dtype", "k"), [("tf32", torch.float32, 4), ("f16", torch.float16, 8)])
def test_two_short_products_make_the_long_one(kind, dtype, k):
    """Triton vouches for the long one's layout."""
    x = torch.randint(-9, 9, (32, 32 // dtype.itemsize), generator=torch.Generator().manual_seed(0)).to(dtype)
    mma, d = f"mma.sync.aligned.m16n8k{{}}.row.col.f32.{kind}.{kind}.f32", "{%r0, %r1, %r2, %r3}"
    zero = "{0f00000000, 0f00000000, 0f00000000, 0f00000000}"
    long = f"{mma.format(2 * k)} {d}, {{%r4, %r5, %r6, %r7}}, {{%r0, %r1}}, {zero};"
    short = f"mov.b32 %s, %r1; {mma.format(k)} {d}, {{%r4, %r5}}, {{%r0}}, {zero};"
    short += f"{mma.format(k)} {d}, {{%r6, %r7}}, {{%s}}, {d};"
    assert snippet(short, x).view(torch.float32).equal(snippet(long, x).view(torch.float32))
    with pytest.raises(BadBarrier, match="lanes"):
        snippet(f"setp.eq.u32 %p, %t, 9; @%p ret; {long}", x)


@pytest.mark.parametrize("trans", ["", ".trans"])
def test_stmatrix_is_the_inverse_of_ldmatrix(trans):
    body = f"""stmatrix.sync.aligned.m8n8.x4{trans}.shared.b16 [%s], {{%r0, %r1, %r2, %r3}}; bar.warp.sync -1;
               ldmatrix.sync.aligned.m8n8.x4{trans}.shared.b16 {{%r4, %r5, %r6, %r7}}, [%s];"""
    assert snippet(body, count())[:, 4:].equal(count()[:, :4])


@pytest.mark.parametrize("seed", range(4))
def test_arriving_at_a_barrier_orders_one_way(seed):
    body = """setp.lt.u32 %p, %t, 32;
              @{0}%p st.shared.b32 [%s+{1}], %r0; @%p bar.arrive 3, 64; @!%p bar.sync 3, 64;
              @{2}%p ld.shared.b32 %r0, [%s+{3}];"""
    assert snippet(body.format("", 0, "!", -512), count(64), seed=seed)[32:, 0].equal(count()[:, 0])
    with pytest.raises((Race, UnwrittenRead)):
        snippet(body.format("!", -512, "", 0), count(64), seed=seed)


def test_halves_of_one_word_are_told_apart():
    body = """mov.u32 %s, tile; mad.lo.u32 %r1, %t, 4, %s; mad.lo.u32 %s, %t, 2, %s;
              st.shared.b32 [%r1], 0; bar.sync 0; ld.shared.b32 %r2, [%r1]; {}
              st.shared.u16 [%s], %t; ld.shared.u16 %r0, [%s];"""
    assert snippet(body.format("bar.sync 0;"), count())[:, 0].tolist() == list(range(32))
    with pytest.raises(Race, match="after the read"):
        snippet(body.format(""), count())


def test_cp_async_fills_the_rest_with_zeros():
    body = """cp.async.cg.shared.global [%s], [%x+{}], 16, 12; cp.async.wait_all;
              ld.shared.v4.b32 {{%r4, %r5, %r6, %r7}}, [%s];"""
    assert snippet(body.format(0), count())[1, 4:].tolist() == [8, 9, 10, 0]
    with pytest.raises(Misaligned):
        snippet(body.format(4), count())


def test_constant_table_and_local_memory():
    body = """mul.wide.u32 %d, %t, 4; add.u64 %d, %d, primes; ld.const.u32 %r0, [%d];
              cvta.local.u64 %d, stack; st.u32 [%d], %r0; ld.local.u32 %r1, [stack+{}];"""
    assert snippet(body.format(0), count(4))[:, 1].tolist() == [2, 3, 5, 7]
    for offset, error in [(4, UnwrittenRead), (8, OutOfBounds)]:
        with pytest.raises(error, match="local"):
            snippet(body.format(offset), count(4))


def test_non_coherent_load_of_what_the_launch_wrote():
    with pytest.raises(Race, match="non-coherent"):
        snippet("st.global.b32 [%x], 1; ld.global.nc.b32 %r0, [%x];", count())


def test_looking_often_at_a_flag_that_stays_put_is_no_deadlock():
    body = """mov.u32 %r0, 0; again: ld.acquire.gpu.global.b32 %r1, [%x];
              add.u32 %r0, %r0, 1; setp.lt.u32 %p, %r0, 50; @%p bra again;"""
    assert snippet(body, count())[:, 0].eq(50).all()


def test_endless_loop(monkeypatch):
    monkeypatch.setattr(machine, "MAX_STEPS", 100)
    with pytest.raises(Deadlock, match="still running"):
        snippet("again: bra again;", count())
