"""Cells of one's own under `rnnfast.scan`: beside their Python loops, our LSTM and `jax.lax.scan`."""

import contextlib
import copy
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

import rnnfast
from benchmarks.harness.measure import Contender, Contest, Ran
from benchmarks.harness.results import OURS, Label
from benchmarks.suites import grids
from benchmarks.suites.grids import Shape
from benchmarks.suites.workload import explain
from rnnfast import zoo
from rnnfast.compare import MODES, Answer, Workload

TITLE = "Any cell"
PUBLISHED, PUBLISHED_SHAPE = "torchrecurrent", Shape(100, 32, 64, 64)
HEADED_SHAPES = (Shape(100, 64, 32, 128), Shape(200, 16, 128, 128), Shape(50, 128, 64, 128))
CELLS: dict[str, Callable[[int, int], nn.Module]] = {
    "peephole LSTM": zoo.PeepholeLSTMCell,
    "sLSTM, 4 heads": partial(zoo.SLSTMCell, heads=4),
    "minGRU": zoo.MinGRUCell,
}


def loop(step: Any, x: Tensor, state: Any) -> tuple[Tensor, Any]:
    outputs = []
    for row in x.unbind():
        state = step(row, state)
        outputs.append(state if isinstance(state, Tensor) else state[0])
    return torch.stack(outputs), state


class ScanCase(NamedTuple):
    device: str
    mode: str
    cell: str
    shape: Shape
    published: str = ""  # the class's name in torchrecurrent

    @property
    def label(self) -> Label:
        return Label("float32", self.cell, self.mode, self.published or str(self.shape))

    @contextlib.contextmanager
    def surroundings(self) -> Iterator[None]:
        """On a GPU our LSTM has TF32 by default, and a cell only if torch's products do."""
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if self.device == "cuda" else before)
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)

    def contest(self) -> Contest:
        shape, mode = self.shape, self.mode
        make: Any = getattr(importlib.import_module(PUBLISHED), self.published) if self.published else CELLS[self.cell]
        if "Antisymmetric" in self.published:  # their default Euler step of one, undamped, is unstable
            make = partial(make, epsilon=0.1, gamma=0.1)
        cell, x = make(shape.inputs, shape.hidden).to(self.device), torch.randn(shape[:3], device=self.device)
        work = Workload(mode, torch.randn(shape.steps, shape.batch, shape.hidden, device=self.device))
        zeros = x.new_zeros(shape.batch, shape.hidden)
        if self.published:
            # As initialised, several blow up or are chaotic, so that their own float32 loop strays from float64.
            for parameter in cell.parameters():
                parameter.detach().div_(8)
            x, first = x / 8, tree_map(torch.zeros_like, cell(x[0]))
        else:
            first = (zeros,) * cell.states if cell.states > 1 else zeros

        def forward(scan: Any, cell: nn.Module) -> Callable[[], Any]:
            given = tree_map(lambda tensor: tensor.to(next(cell.parameters())), (x, first))
            # Some of the published cells return (output, state), and take only the state.
            paired = any(base.__name__.startswith("Decoupled") for base in type(cell).__mro__)
            step = (lambda x, both: cell(x, both[1])) if paired else cell

            def run() -> tuple[Tensor, Tensor]:
                output, state = scan(step, *given)
                return output, state if isinstance(state, Tensor) else tree_leaves(state)[0]

            return run

        def contender(ran: Ran, scan: Any) -> Contender:
            return Contender(ran, work.run(cell, forward(scan, cell)), work.answer(cell, forward(scan, cell)))

        contenders = {OURS: contender(explain(mode, forward(rnnfast.scan, cell)), rnnfast.scan)}
        contenders["Python loop"] = contender(Ran("a loop of torch operations"), loop)
        if not self.published:
            plain = rnnfast.LSTM(shape.inputs, shape.hidden, device=self.device)
            contenders["our LSTM"] = Contender(explain(mode, plain, x), work.run(plain, partial(plain, x)))
        on_jax = isinstance(cell, zoo.PeepholeLSTMCell) and self.device == "cpu"
        exact = copy.deepcopy(cell).double()
        libraries = {"JAX": partial(_peephole_in_jax, cell, x, work)} if on_jax else {}
        return Contest(contenders, work.answer(exact, forward(loop, exact)), libraries)


def _peephole_in_jax(cell: nn.Module, x: Tensor, work: Workload) -> Contender:
    """As its users write it for speed: the input product for all steps first, and everything under one `jit`."""
    import jax
    from jax import numpy as jnp

    weights = {name: jnp.asarray(value.detach().numpy()) for name, value in cell.named_parameters()}
    sequence, upstream, sigmoid = jnp.asarray(x.numpy()), jnp.asarray(work.upstream.numpy()), jax.nn.sigmoid

    def run(w: Any, sequence: Any) -> Any:
        def step(state: Any, given: Any) -> Any:
            h, c = state
            i, f, g, o = jnp.split(given + h @ w["hh.weight"].T, 4, axis=-1)
            c = sigmoid(f + w["peep_f"] * c) * c + sigmoid(i + w["peep_i"] * c) * jnp.tanh(g)
            h = sigmoid(o + w["peep_o"] * c) * jnp.tanh(c)
            return (h, c), h

        return jax.lax.scan(step, (jnp.zeros_like(upstream[0]),) * 2, sequence @ w["ih.weight"].T + w["ih.bias"])[1]

    @jax.jit
    def compiled(w: Any, sequence: Any, upstream: Any) -> Any:
        if work.mode == "inference":
            return run(w, sequence), {}
        output, pull_back = jax.vjp(lambda w: run(w, sequence), w)
        return output, pull_back(upstream)[0]

    def answer() -> Answer:
        output, gradients = jax.tree.map(torch.from_dlpack, compiled(weights, sequence, upstream))
        return {"output": output, "h": output[-1], **{f"gradient of {name}": g for name, g in gradients.items()}}

    def timed() -> object:
        return jax.block_until_ready(compiled(weights, sequence, upstream))

    return Contender(Ran(f"jax.lax.scan {jax.__version__}"), timed, answer, traced=False)


def zoo_cases(device: str) -> list[ScanCase]:
    grid = [shape for shape in (grids.CPU if device == "cpu" else grids.GPU) if shape == Shape(*shape[:4])]
    shapes = {"peephole LSTM": grid, "sLSTM, 4 heads": HEADED_SHAPES, "minGRU": HEADED_SHAPES[:2]}
    return [ScanCase(device, mode, cell, s) for mode in MODES for cell in CELLS for s in shapes[cell] if s.steps > 1]


def cases(device: str) -> list[ScanCase]:
    names = sorted(name for name in vars(importlib.import_module(PUBLISHED)) if name.endswith("Cell"))
    return zoo_cases(device) + [ScanCase(device, "training", PUBLISHED, PUBLISHED_SHAPE, name) for name in names]
