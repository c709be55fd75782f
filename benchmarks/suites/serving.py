"""Frozen layers on a CPU, a step at a time and on whole sequences, against the runtimes that people serve with."""

import contextlib
import copy
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import rnnfast
from benchmarks.harness import tables
from benchmarks.harness.measure import Contender, Contest, Ran
from benchmarks.harness.results import OURS, Label, Row
from benchmarks.suites import grids, onnx_runtime, servers
from benchmarks.suites.grids import Shape
from rnnfast.compare import Answer

TITLE = "Serving"
ONE, ALL, BUSY, WHOLE = "one step, one thread", "one step", "one step beside a busy process", "whole sequences"
HALVES, READING = "our float16 weights", "summing as many bytes"  # yardsticks
PEERS = (onnx_runtime.NAME, "OpenVINO", "quantize_dynamic")
SETTLE_SECONDS = 0.2
_SPIN = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: sum(range(100_000))"


class ServingCase(NamedTuple):
    weights: str
    mode: str
    shape: Shape
    cell: str
    device: str = "cpu"

    @property
    def label(self) -> Label:
        return Label(self.weights, self.cell, self.mode, str(self.shape))

    @contextlib.contextmanager
    def surroundings(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            if self.mode == ONE:
                torch.set_num_threads(1)
            if self.mode == BUSY:
                other = stack.enter_context(
                    subprocess.Popen([sys.executable, "-S", "-c", _SPIN], stdout=subprocess.PIPE)
                )
                stack.callback(other.kill)
                other.stdout.readline()  # type: ignore[union-attr]
            yield

    def contest(self) -> Contest:
        carries = self.mode != WHOLE
        model = _model(self.weights, self.shape, self.cell, carries)
        frozen, x = model.frozen, model.x

        def contender(ran: Ran, call: Callable[[], Any]) -> Contender:
            """With a state, the answer is that of the third step."""

            def answer() -> Answer:
                return {"output": torch.as_tensor([call() for _ in range(1 + 2 * carries)][-1])}

            return Contender(ran, call, answer, traced=False)

        def served(frozen: Any) -> Callable[[], Any]:
            return functools.partial(frozen.stream(len(x[0])), x.numpy()) if carries else lambda: frozen(x)[0]

        contenders = {OURS: contender(Ran(rnnfast.explain(frozen, x)), served(frozen))}
        if self.mode == BUSY:  # a frozen layer takes a few late calls to notice
            other, end = served(frozen), time.monotonic() + SETTLE_SECONDS
            while time.monotonic() < end:
                other()
        if self.mode == ONE:
            contenders[READING] = Contender(Ran("torch"), torch.ones(frozen._block.nbytes // 4).sum, traced=False)
        if self.mode == ALL and self.weights == "float32":
            contenders[HALVES] = Contender(Ran(""), served(rnnfast.freeze(model.layer, "float16")), traced=False)
        libraries = {}
        if self.weights == "float32" or self.cell == "LSTM":  # it has no int8 GRU
            libraries[onnx_runtime.NAME] = lambda: contender(*servers.in_onnx_runtime(model.onnx(), x))
        if self.weights == "float32":
            libraries["OpenVINO"] = lambda: contender(*servers.in_openvino(model.onnx(), x))
        else:
            libraries["quantize_dynamic"] = lambda: contender(
                Ran(torch.backends.quantized.engine), servers.in_torch(model.quantised(), x, carries)
            )
        exact = contender(Ran(""), servers.in_torch(model.exact, x.double(), carries))
        return Contest(contenders, exact.answer, libraries, tails=carries)  # type: ignore[arg-type]


class _Model(NamedTuple):
    layer: nn.RNNBase
    x: Tensor
    frozen: Any
    exact: nn.Module
    onnx: Callable[[], bytes]
    quantised: Callable[[], nn.Module]


@functools.lru_cache(maxsize=1)
def _model(weights: str, shape: Shape, cell: str, carries: bool) -> _Model:
    """Neighbouring rows share it, since converting a large layer takes longer than timing it."""
    layer = getattr(nn, cell)(shape.inputs, shape.hidden, shape.layers).eval().requires_grad_(False)
    x = torch.randn(shape.steps, shape.batch, shape.inputs)

    def onnx() -> bytes:
        graph = servers.graph(layer, x, carries)
        return servers.quantised(graph) if weights == "int8" else graph

    later = functools.cache(onnx), functools.cache(lambda: servers.quantize_dynamic(layer))
    return _Model(layer, x, rnnfast.freeze(layer, weights), copy.deepcopy(layer).double(), *later)


def cases(device: str) -> list[ServingCase]:
    rows = [(shape, (ONE, ALL, BUSY)) for shape in grids.SERVING]
    rows += [(shape, (WHOLE,)) for shape in grids.CPU if shape.steps > 1]  # type: ignore[misc]
    return [
        ServingCase(weights, mode, shape, cell)
        for weights in ("float32", "int8")
        for cell in ("LSTM", "GRU")
        for shape, modes in rows
        for mode in modes
        if device == "cpu"
    ]


def summary(rows: Sequence[Row]) -> str:
    """Against whichever peer is the fastest in each row. Then the times of one step, with all threads."""

    def lead(row: Row, field: str = "ms") -> float:
        return min(getattr(row.entries[peer], field) for peer in PEERS if peer in row.entries) / getattr(
            row.entries[OURS], field
        )

    def micro(row: Row | None, name: str = OURS, tail: bool = False) -> str:
        if not row or name not in row.entries:
            return ""
        entry = row.entries[name]
        return f"{1e3 * entry.ms:.0f}" + f" / {1e3 * (entry.p99_ms or 0):.0f}" * tail

    rows, means, steps = [row for row in rows if any(peer in row.entries for peer in PEERS)], [], []
    for (weights, cell, mode, _), some in tables.group(rows, lambda row: row.label._replace(case="")).items():
        mean, worst = statistics.geometric_mean(map(lead, some)), min(some, key=lead)
        tail = "" if mode == WHOLE else tables.times(statistics.geometric_mean(lead(row, "p99_ms") for row in some))
        where = f"{tables.times(lead(worst))} at {worst.label.case}"
        means.append([weights, cell, mode.capitalize(), f"**{tables.times(mean)}**", where, tail])

    for label, some in tables.group(rows, lambda row: row.label._replace(mode="")).items():
        one, every, busy = (next((row for row in some if row.label.mode == mode), None) for mode in (ONE, ALL, BUSY))
        if one and every:
            times = [micro(row, tail=True) for row in (one, every, busy)]
            share = f"{one.speedup(READING):.0%}"
            steps.append([label.dtype, f"{label.cell} {label.case}", *times, micro(every, HALVES), share])

    header = ["Weights", "Cell", "Work", "Over the fastest peer", "Worst row", "At the 99th percentile"]
    times = ["One thread", "All threads", "Beside a busy process"]
    return "\n\n".join(
        [
            tables.markdown(header, means),
            "One step in µs, as the median / the 99th percentile:",
            tables.markdown(["Weights", "Layer", *times, "With float16", "Of one thread's bandwidth"], steps),
        ]
    )
