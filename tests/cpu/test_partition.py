import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnfast_kernels.cell.builtin import builtin
from rnnfast_kernels.cpu.plan.partition import partition
from rnnfast_kernels.cpu.runtime.threads import LARGEST_TEAM
from rnnfast_kernels.problem import Problem

LSTM = Problem(builtin("lstm"), "float32", 100, 64, (64,), 64)
sizes = st.integers(1, 3000)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(sizes, sizes, sizes, sizes, st.integers(1, 2), st.integers(1, 128))
def test_every_partition_can_be_run(steps, batch, inputs, hidden, directions, threads):
    problem = LSTM._replace(steps=steps, batch=batch, inputs=(inputs,), hidden=hidden, directions=directions)
    groups, size, blocks, chunk_steps, unpacked, threaded = partition(problem, threads)
    assert 1 <= groups <= blocks <= batch
    assert blocks % groups == 0
    assert 1 <= size <= LARGEST_TEAM
    assert directions * groups * size <= threads if threaded else size == 1
    assert not unpacked or (blocks == 1 and chunk_steps >= steps)


@pytest.mark.parametrize("threads", [2, 16, 64])
def test_large_work_uses_most_threads(threads):
    for problem in (LSTM._replace(batch=1024), LSTM._replace(hidden=1024, inputs=(1024,))):
        division = partition(problem, threads)
        assert division.groups * division.team >= 0.75 * threads


def test_many_cores_do_not_each_copy_large_weights():
    assert partition(LSTM._replace(batch=4096, hidden=2048, inputs=(2048,)), 64).groups <= 4


def test_a_small_batch_splits_units_and_tiny_work_stays_on_one_thread():
    assert partition(LSTM._replace(batch=1, hidden=512), 4).team == 4
    assert not partition(LSTM._replace(steps=1, batch=1), 64).threaded
