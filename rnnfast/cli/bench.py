"""`rnnfast bench`: each cell's speed beside its `torch.nn` namesake, on each device of this machine."""

import statistics
from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

import rnnfast
from rnnfast import compare
from rnnfast.cli import doctor
from rnnfast.compare import MODES, OURS, Workload

SHAPES = ((1, 1, 64, 128), (100, 1, 40, 64), (100, 32, 16, 64), (100, 32, 256, 256))
SECONDS = 1.0  # of timing for each ratio
MAX_VALUES = 50_000_000  # (T B + H) (I + H). At this size the check in float64 takes several GB


def run(shapes: Sequence[Sequence[int]] | None = None, dtype: str = "float32") -> bool:
    """Prints a table for each device. True unless an answer was wrong."""
    shapes = [tuple(shape) for shape in shapes or SHAPES]
    for steps, batch, inputs, hidden in shapes:
        if min(steps, batch, inputs, hidden) < 1:
            raise ValueError("--shape takes four sizes of at least 1")
        if (values := (steps * batch + hidden) * (inputs + hidden)) > MAX_VALUES:
            raise ValueError(f"--shape is too large: (T*B + H) * (I + H) is {values:,}; the limit is {MAX_VALUES:,}")

    print(f"How many times faster than torch.nn {torch.__version__} each cell is in {dtype}.")
    print("In brackets, torch's time and ours. The first run spends some seconds on compiling each cell.")
    right = [_table(device, name, shapes, getattr(torch, dtype)) for device, name in doctor.devices().items()]
    return all(right)


def _table(device: str, name: str, shapes: Sequence[Sequence[int]], dtype: torch.dtype) -> bool:
    width, notes, right = max(map(len, [*map(str, shapes), "geometric mean"])), {}, True

    def show(cell: str, shape: object, training: str, inference: str) -> None:
        print(f"  {cell:4}  {shape!s:{width}}  {training:30}  {inference}", flush=True)

    print(f"\n{name}")
    show("", "(T, B, I, H)", *MODES)
    for cell in doctor.CELLS:
        ratios: dict[str, list[float]] = {mode: [] for mode in MODES}
        for shape in shapes:
            texts = []
            for mode in MODES:
                try:
                    ours, theirs, ran = _race(cell, shape, mode, device, dtype)
                except RuntimeError as error:  # such as a lack of memory, or of this dtype in torch's own layer
                    wrong = isinstance(error, compare.WrongAnswer)
                    right &= not wrong
                    texts.append("WRONG" if wrong else "cannot run")
                    notes[f"{cell} {shape} {mode}"] = str(error).partition("\n")[0]
                    continue
                if compare.handed_over(ran):
                    notes[f"{cell} {shape} {mode}"] = ran
                ratios[mode].append(theirs / ours)
                texts.append(f"{theirs / ours:5.2f}x ({theirs * 1e3:.3f} / {ours * 1e3:.3f} ms)")
            show(cell, shape, *texts)
        if len(shapes) > 1 and all(len(found) == len(shapes) for found in ratios.values()):
            show(cell, "geometric mean", *(f"{statistics.geometric_mean(found):5.2f}x" for found in ratios.values()))
    for row, note in notes.items():
        print(f"  {row}: {note}")
    return right


def _race(cell: str, shape: Sequence[int], mode: str, device: str, dtype: torch.dtype) -> tuple[float, float, str]:
    """Our seconds and torch's, once both answers agree with float64, and what ran our layer."""
    steps, batch, inputs, hidden = shape
    torch.manual_seed(0)
    ours = getattr(rnnfast, cell)(inputs, hidden).to(device, dtype).train(mode == "training")
    theirs, exact = compare.twins(ours, getattr(nn, cell)(inputs, hidden))
    x = torch.randn(steps, batch, inputs, device=device, dtype=dtype)
    work = Workload(mode, torch.randn(steps, batch, hidden, device=device, dtype=dtype))
    layers = {OURS: ours, "torch": theirs}

    compare.check(
        {name: work.answer(layer, partial(layer, x))() for name, layer in layers.items()},
        work.answer(exact, partial(exact, x.double()))(),
        compare.tolerance(dtype, device),
    )
    runs = {name: work.run(layer, partial(layer, x)) for name, layer in layers.items()}
    times = compare.race(runs, SECONDS, device)
    return times[OURS].seconds, times["torch"].seconds, rnnfast.explain(runs[OURS])
