"""Runs the code of a processor with AVX-512 and VNNI on one without: LLVM splits each vector, and spills registers.

It needs a fresh process and a cache of its own, because the layout is fixed when the kernels are imported.
"""

from rnnfast_kernels.cpu.codegen import host


def vpdpbusd(terms, name, kind, sums, unsigned, signed):
    """Adds to each 32-bit lane the products of its four pairs of bytes."""
    assert name == "x86.avx512.vpdpbusd.512"
    e, down = terms.e, kind(24)
    for up in map(kind, (0, 8, 16, 24)):
        sums = e.add(sums, e.mul(e.lshr(e.shl(unsigned, up), down), e.ashr(e.shl(signed, up), down)))
    return sums


def main():
    host.VECTOR_BYTES, host.REGISTERS, host.ENABLED = 64, 32, host.ENABLED | {"+avx512vnni"}
    import torch

    from rnnfast_kernels.cpu.codegen import narrow
    from rnnfast_kernels.cpu.plan import stack
    from rnnfast_kernels.cpu.plan.partition import Partition
    from rnnfast_kernels.problem import Problem
    from tests.cpu import contract, problems, test_frozen
    from tests.cpu.fences import Fences

    narrow.Int8._call, fences = vpdpbusd, Fences()
    torch.manual_seed(0)
    for rows, depth, units in ((1, 3, 17), (23, 61, 100)):
        test_frozen.test_int8_is_exact_on_its_levels_even_where_16_bit_sums_would_saturate(rows, depth, units, fences)
    for batch, hidden, team in ((1, 33, 1), (13, 70, 3), (23, 100, 2)):
        stack.partition = lambda *_, team=team: Partition(1, team, 1, 2, False, True)
        problem = Problem(problems.BUILT_IN["rnn"], "float32", 5, batch, (19,), hidden, training=True, initial=True)
        contract.check(problem, fences)
    fences.check()
