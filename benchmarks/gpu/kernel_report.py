"""Compiles the CUDA kernels for each row of the GPU grid, and reports on their machine code and on what a step costs.

No GPU is needed. The exit status is 1 if a kernel spills or computes in float64.
"""

import argparse
import functools
import gc
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import emulator
from benchmarks.suites import grids
from rnnfast_kernels.cell.builtin import builtin
from rnnfast_kernels.cuda.plan import planner
from rnnfast_kernels.cuda.plan.arguments import Arguments, flat, pitch, record_pitch
from rnnfast_kernels.cuda.plan.arguments import Sequence as Rows
from rnnfast_kernels.cuda.plan.backward import backward
from rnnfast_kernels.cuda.plan.geometry import ROWS, SIGNAL_BYTES, Limits
from rnnfast_kernels.cuda.runtime import build, driver
from rnnfast_kernels.problem import Problem

DTYPES = ("float32", "float16", "bfloat16")
CELLS = ("lstm", "gru", "rnn")
PASSES = {"inference": (False, False), "forward": (True, False), "backward": (True, True)}  # (training, backward)
HEADER = (
    *("(T, B, I, H)", "dtype", "cell", "pass", "tier", "blocks", "threads", "input", "registers", "spills", "float64"),
    *("instructions", "mma", "barriers", "conflicts", "sectors", "minimum"),
)
LEGEND = """\
blocks share one copy of the weights. input says what makes the input product. spills are bytes per thread.
float64 counts such instructions in the kernel. The rest is for one step of 8 sequences, run in the emulator: PTX
instructions, tensor-core instructions and barriers for each warp; bank conflicts and global sectors for all blocks,
beside the fewest sectors that could hold the same bytes. On the step tier cuBLAS does the products.
"""


class Kernel(NamedTuple):
    cell: str
    name: str  # of the pass
    source: build.Source


def limits(device: Any) -> Limits:
    return Limits(device.cc, device.sm_count, device.shared_per_block - driver.RESERVED_SHARED)


def problems(shape: grids.Shape, dtype: str, cell: str, training: bool) -> list[Problem]:
    """One for each layer."""
    sizes = shape.steps, shape.batch, (shape.inputs,), shape.hidden, 1 + shape.bidirectional, shape.layers
    stack = Problem(builtin(cell), dtype, *sizes, training=training, flags=shape.packed)
    return [stack.layer(number) for number in range(shape.layers)]


def kernels(shape: grids.Shape, dtype: str, device: Limits) -> Iterator[Kernel]:
    """One row's distinct kernels, with torch's default precision."""
    for cell, (name, (training, backwards)) in itertools.product(CELLS, PASSES.items()):
        plans = (planner.plans(problem, device, tf32=True)[0] for problem in problems(shape, dtype, cell, training))
        for source in dict.fromkeys(build.sources(plan, backwards)[0] for plan in plans):
            yield Kernel(cell, name, source)


@functools.cache
def one_step(source: build.Source, capability: tuple[int, int]) -> Any:
    """The emulator's counters for one step of a persistent kernel: the difference of two launches of one group."""
    g, variant, ptx = source.geometry, source.variant, build.binary(source, capability).ptx
    assert g is not None
    cell, hidden = variant.cell, g.hidden * g.work.heads
    widest = max(link.gates for link in cell.links) * hidden

    def launch(steps: int) -> Any:
        def rows(length: int) -> Any:
            return torch.zeros(steps * ROWS * length, dtype=getattr(torch, variant.dtype))

        def sequence(width: int) -> Rows:
            return Rows(rows(width), ROWS * width, width)

        parameters = tuple(rows(widest * max(g.hidden, g.inputs) // ROWS + 1) for _ in cell.parameters)
        a = Arguments.blank(variant)._replace(
            sequences=(sequence(g.inputs or widest),) * cell.sequences,
            outputs=tuple(sequence(hidden) for _ in range(variant.outputs)),
            first_parameters=parameters,
            steps=steps,
            span=steps,
            batch=ROWS,
            hidden=hidden,
            directions=1,
            records=rows(record_pitch(variant, hidden)),
            gradients=rows(pitch(backward(variant).gradients * hidden)) if g.backward else 0,
            flags=rows(1),
            mail=rows(g.mail_bytes),
            signals=rows(SIGNAL_BYTES),
        )
        shape = {"grid": g.blocks, "block": g.threads, "cluster": g.blocks if g.tier == "cluster" else 1}
        return emulator.run(ptx, *flat(a), **shape, shared=g.shared(1))

    return launch(2) - launch(1)


def describe(source: build.Source, capability: tuple[int, int], emulate: bool) -> list[Any]:
    """The columns from the tier on."""
    g, (_, ptx, registers, spills) = source.geometry, build.binary(source, capability)
    maker = "-" if source.backward else "kernel" if g and g.inputs else "cuBLAS"
    row = [source.tier, g.blocks if g else "-", source.threads, maker, registers, spills, ptx.count(".f64")]
    if g is None or not emulate:
        return [*row, "-", ptx.count("mma.sync"), *"----"]
    step = one_step(source, capability)
    counts = step.instructions.total(), step.instructions["mma"], step.barriers
    per_warp = [round(count / (g.blocks * g.warps)) for count in counts]
    return [*row, *per_warp, step.bank_conflicts, step.global_sectors, step.minimum_sectors]


def main(argv: Sequence[str] | None = None) -> int:
    devices = emulator.devices.DEVICES
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.kernel_report", description=__doc__)
    parser.add_argument("--ptx", type=Path, metavar="DIR", help="write each kernel's PTX into this folder")
    parser.add_argument("--device", choices=devices, default="sm_90")
    parser.add_argument("--compile-only", action="store_true", help="leave out the emulator's counts")
    parser.add_argument("-k", default="", metavar="TEXT", help='only the lines that contain this, as in "float16 gru"')
    options = parser.parse_args(argv)
    device, faults = limits(devices[options.device]), 0
    if options.ptx:
        options.ptx.mkdir(parents=True, exist_ok=True)

    def show(*row: Any) -> None:
        counts = (f"{value:>{len(title)}}" for value, title in zip(row[5:], HEADER[5:], strict=True))
        print("{:<42} {:<8} {:<4} {:<9} {:<7}".format(*row[:5]), *counts, flush=True)

    print(f"For {options.device}, with {device.multiprocessors} multiprocessors.\n{LEGEND}")
    show(*HEADER)
    for dtype, shape in itertools.product(DTYPES, grids.GPU):
        for cell, name, source in kernels(shape, dtype, device):
            label = str(shape), dtype, cell, name
            if f" {options.k}" in " " + " ".join(label):
                row = *label, *describe(source, device.capability, not options.compile_only)
                show(*row)
                gc.collect()
                gc.freeze()  # Numba keeps millions of objects per kernel, which every full collection would visit
                faults += any(row[HEADER.index(column)] for column in ("spills", "float64"))
                if options.ptx:
                    file = "_".join(" ".join(label).translate(str.maketrans("", "", "(),")).split())
                    (options.ptx / f"{file}.ptx").write_text(build.binary(source, device.capability).ptx)
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
