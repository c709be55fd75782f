"""How each tier runs one pass of a layer's recurrence: in one launch, or with products and launches at every step."""

from collections.abc import Sequence
from typing import Any, Protocol

from ...problem import Problem
from ..plan import places, planner
from ..plan.arguments import SIZES, Arguments, computed, pitch
from ..plan.backward import backward
from ..plan.forward import Feed, Variant, forward
from ..plan.geometry import ROWS, SIGNAL_BYTES, Geometry, ceil
from ..plan.phases import NORM_SHARED, THREADS, has_norm, is_bare, phases
from .blas import Blas, Factors, Matrix
from .driver import Device, Kernel
from .playlist import Later, Playlist


class Script(Playlist):
    """A playlist, and the buffers that it needs."""

    def __init__(self, device: Device, blas: Blas) -> None:
        super().__init__()
        self.device, self.blas = device, blas
        self.buffers: dict[object, tuple[Later, int, str]] = {}

    def buffer(self, name: object, count: int, dtype: str) -> Later:
        """Room for `count` values. Layers that use the same name take turns with the same memory."""
        address, most, _ = self.buffers.get(name) or (self.slot(), 0, dtype)
        self.buffers[name] = address, max(count, most), dtype
        return address


class Tier(Protocol):
    description: str
    rows: int  # of the backward pass's totals
    projects: bool  # whether it makes the input product itself
    width: int  # its accesses must be aligned for rows of this length

    def write(self, script: Script, a: Arguments) -> None: ...


def parameters(a: Arguments) -> Sequence[tuple[Any, ...]]:
    """Those of each direction."""
    return (a.first_parameters, a.second_parameters)[: a.directions]


def plane_of(base: Any, row: int, length: int, plane: int, problem: Problem) -> Matrix:
    """A buffer whose rows have this length as a matrix, from a plane of a row onwards."""
    return Matrix(base + SIZES[problem.dtype] * (row * length + plane * problem.hidden), length)


class Persistent:
    """The block, the cluster or the grid tier."""

    def __init__(self, kernel: Kernel, g: Geometry, problem: Problem, tiles: int) -> None:
        groups = planner.groups(problem.batch, tiles)
        self.rows, self.projects, self.width = min(problem.batch, groups * ROWS), g.inputs > 0, g.hidden
        self._kernel, self._geometry, self._tiles = kernel, g, tiles
        self._grid = (groups * g.blocks, problem.directions, g.work.heads)
        self._groups = groups * problem.directions * g.work.heads
        self.description = f"{self._groups} x {g.blocks} blocks of {g.threads} threads"

    def write(self, script: Script, a: Arguments) -> None:
        g, tiles = self._geometry, self._tiles
        if g.tier == "grid":
            mail = script.buffer("mail", self._groups * tiles * 2 * g.mail_bytes, "uint8")
            a = a._replace(mail=mail, signals=script.buffer("signals", self._groups * SIGNAL_BYTES, "uint8"))
            script.device.clear(script, a.signals, self._groups * SIGNAL_BYTES)
        self._kernel.launch(script, self._grid, g.shared(tiles), a._replace(tiles=tiles))


class Scan:
    """A thread for each unit of each sequence."""

    projects, width = False, 1

    def __init__(self, kernel: Kernel, problem: Problem) -> None:
        self.rows, self._kernel = problem.batch, kernel
        self._grid = (ceil(problem.batch * problem.hidden, THREADS), problem.directions, 1)
        self.description = "one kernel"

    def write(self, script: Script, a: Arguments) -> None:
        self._kernel.launch(script, self._grid, 0, a)


class Stepwise:
    """`kernels` are those of the step's `phases`. If it has no products, the one kernel takes all steps."""

    projects, width = False, 1

    def __init__(self, kernels: Sequence[Kernel], problem: Problem, backwards: bool) -> None:
        self._problem, self._variant, self._backwards = problem, Variant.of(problem), backwards
        self._phases, self._kernels, self.rows = phases(self._variant, backwards), kernels, problem.batch
        self._grid = (
            problem.batch,
            problem.directions,
            1 if has_norm(self._variant) else ceil(problem.hidden, THREADS),
        )
        self._shared = NORM_SHARED * has_norm(self._variant)
        self._pitch = pitch(forward(self._variant).scratch * problem.hidden)
        count = {1: "a fused kernel"}.get(len(kernels), f"{len(kernels)} fused kernels")
        self.description = f"cuBLAS and {count} at each step" if self._phases[0].feeds else "one kernel"

    def write(self, script: Script, a: Arguments) -> None:
        p, real = self._problem, computed(self._problem.dtype)
        rows = p.directions * p.batch
        carried = len(places.written(backward(self._variant).main, "partial")) if self._backwards else p.cell.states
        a = a._replace(scratch=script.buffer("scratch", rows * self._pitch, p.dtype))
        if self._backwards or a.span > 1:
            a = a._replace(carry=script.buffer("carry", carried * rows * p.hidden, real))
        if a.totals:
            script.device.clear(script, a.totals, rows * backward(self._variant).total_planes * p.hidden * SIZES[real])
        if not self._phases[0].feeds:
            self._launch(script, 0, a, 0)
        else:
            (self._backward if self._backwards else self._forward)(script, a)

    def _forward(self, script: Script, a: Arguments) -> None:
        p, ahead = self._problem, forward(self._variant)
        if self._phases[-1].next_step:
            self._launch(script, -1, a, -1)

        def operand(feed: Feed, d: int, first: bool) -> Matrix:
            if not is_bare(feed):
                return self._scratch(a, d, feed.plane)
            (k,) = feed.operand.detail
            width, given = p.state_width(k), first and a.entering[k]
            found = plane_of(given or a.leaving[k], d * p.batch, width, 0, p)
            if first and not given:
                script.device.clear(script, found.address, p.batch * width * SIZES[p.dtype])
            return found

        for start, count in ((0, 1), (1, a.span - 1))[: a.span]:
            with script.repeat(count):
                for number, phase in enumerate(self._phases):
                    for d, own in enumerate(parameters(a)):
                        for feed in phase.feeds:
                            source = operand(feed, d, start == 0)
                            for k in feed.links:
                                result = self._scratch(a, d, ahead.results[k][0].detail[0])
                                script.blas.result(script, p, self._factors(k, result, source, own))
                    self._launch(script, number, a, Later(None, start, 1))

    def _backward(self, script: Script, a: Arguments) -> None:
        p, back = self._problem, backward(self._variant)
        length = pitch(back.gradients * p.hidden)

        def gradient(k: int, d: int) -> Matrix:
            """From each direction's last step to its first."""
            row, stride = (d * p.steps + (0 if d else p.steps - 1)) * p.batch, (1 if d else -1) * p.batch
            moving = a.gradients.moving(stride * length * SIZES[p.dtype])
            return plane_of(moving, row, length, back.results[k][0].detail[0], p)

        with script.repeat(p.steps):
            for number, phase in enumerate(self._phases):
                self._launch(script, number, a, Later(None, p.steps - 1, -1))
                for d, own in enumerate(parameters(a)):
                    for feed in phase.feeds:
                        for k in feed.links:
                            factors = self._factors(k, gradient(k, d), self._scratch(a, d, feed.plane), own)
                            script.blas.source_gradient(script, p, factors, add=k != feed.links[0])
        self._launch(script, 0, a, -1)

    def _launch(self, script: Script, number: int, a: Arguments, step: Later | int) -> None:
        self._kernels[number].launch(script, self._grid, self._shared, a._replace(step=step))

    def _scratch(self, a: Arguments, d: int, plane: int) -> Matrix:
        return plane_of(a.scratch, d * a.batch, self._pitch, plane, self._problem)

    def _factors(self, k: int, result: Matrix, source: Matrix, own: Sequence[Any]) -> Factors:
        return Factors(self._problem.cell.links[k], result, source, own, self._problem.batch)
