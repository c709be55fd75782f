"""One layer used from many threads and processes, and for a long time."""

import multiprocessing
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import rnnfast
from rnnfast_kernels.cpu.codegen import compiler
from tests.cases import pair
from tests.compare import TOLERANCES, assert_close
from tests.cpu.test_machines import finish, start


def test_eight_threads_share_a_layer(threads):
    threads(2)
    layer = rnnfast.LSTM(16, 160)
    inputs = [torch.randn(steps, batch, 16) for steps, batch in [(1, 1), (60, 1), (9, 40), (30, 3)] * 16]

    def step(x):
        output = layer(x)[0]
        return output, torch.autograd.grad(output.square().sum(), list(layer.parameters()))

    expected = list(map(step, inputs))
    with ThreadPoolExecutor(8) as pool:
        torch.testing.assert_close(list(pool.map(step, inputs)), expected, rtol=0, atol=0)


class Encoder:
    def __init__(self, layer):
        self.layer = layer

    @torch.no_grad()
    def __call__(self, x):
        return self.layer(x)[0]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers_after_the_parent_has_run_a_kernel(method, threads):
    threads(2)
    (ours, theirs), inputs = pair("GRU", 8, 32), list(torch.randn(2, 50, 64, 8))
    assert "2 threads" in rnnfast.explain(Encoder(ours), inputs[0])
    loader = DataLoader(
        inputs, None, num_workers=1, collate_fn=Encoder(ours), multiprocessing_context=method, timeout=120
    )
    for output, x in zip(loader, inputs, strict=True):
        assert_close("output", output, theirs(x)[0], TOLERANCES[torch.float32])


def test_a_forked_child_that_keeps_the_parents_thread_count(threads):
    threads(2)
    encode, inputs = Encoder(rnnfast.GRU(8, 256)), [torch.randn(100, 1, 8), torch.randn(10, 64, 8)]
    expected = [encode(x).numpy() for x in inputs]

    def child():  # compares in NumPy, since torch's own parallel operators would hang here
        for x, output in zip(inputs, expected, strict=True):
            assert abs(encode(x).numpy() - output).max() <= TOLERANCES[torch.float32]
            assert abs(encode(x[:-1]).numpy() - output[:-1]).max() <= TOLERANCES[torch.float32]

    run_forked(child)


def run_forked(child):
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


# A server that loads its model and then forks. Copying the weights starts torch's threads, though no kernel has run.
PRELOAD = """
import os, signal, numpy as np, torch, rnnfast

def serve(threads):
    if not os.fork():
        signal.alarm(60)
        torch.set_num_threads(2)
        stream, frames = frozen.stream(16), np.ones((40, 16, 64), np.float32)
        assert np.array_equal(stream(frames), (stream.reset(), stream(frames))[1])
        assert threads in rnnfast.explain(stream, frames)
        os._exit(0)
    assert os.wait()[1] == 0

for count, threads in ((1, "2 threads"), (2, "1 thread")):
    torch.set_num_threads(count)
    frozen = rnnfast.freeze(torch.nn.RNN(64, 512))
    serve(threads)
"""


@pytest.mark.skipif(os.cpu_count() < 2, reason="one core runs every layer on one thread")
def test_children_forked_after_freeze_have_threads_only_if_the_parent_had_none():
    finish(start(PRELOAD))


def test_a_fork_while_another_thread_compiles():
    def slow_compilation():
        with compiler._lock:
            started.set()
            time.sleep(0.3)

    def child():
        assert not compiler._lock.locked()

    started = threading.Event()
    threading.Thread(target=slow_compilation).start()
    started.wait()
    run_forked(child)


def test_memory_and_compiled_code_stay_flat_as_shapes_vary():
    layer, rng = rnnfast.GRU(4, 8), random.Random(0)

    def train(count):
        for _ in range(count):
            layer(torch.randn(rng.randint(1, 40), rng.randint(1, 24), 4))[0].sum().backward()
        return psutil.Process().memory_info().rss, len(compiler._loaded)

    (memory, kernels), (memory_after, kernels_after) = train(3_000), train(7_000)
    assert memory_after - memory < 4 << 20
    assert kernels_after == kernels
