"""A pass through a whole stack as one playlist, and what its caller must do to the tensors first."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ... import noise
from ...problem import Inputs, Problem, Strides, Wanted
from ..plan import arguments
from ..plan.arguments import SIZES, Arguments, alignment
from ..plan.backward import backward
from ..plan.forward import Variant
from .blas import Matrix
from .layer import Gradients, Layer
from .playlist import HANDLE, Later
from .tiers import Script


class Copy(NamedTuple):
    """A sequence that the playlist needs as a dense (T, B, width) tensor."""

    tensor: int
    width: int
    strides: Strides
    zeroed: bool = False  # as (D, T, B, width), with zeros in the steps that each direction skips


class Sum(NamedTuple):
    """The gradient of a sequence that has no weight: these columns of the buffer named "gradients", over D."""

    tensor: int
    start: int
    width: int


class Pass(NamedTuple):
    """Indices count the call's tensors, in the order in which the back end is given them, and then the buffers."""

    play: Callable[[int, int, Sequence[int]], None]
    buffers: dict[object, tuple[int, str]]  # sizes and dtypes. In training, a forward pass saves the first few
    copies: list[Copy]
    aligned: list[tuple[int, int]]  # the tensors whose addresses must be multiples of this many bytes
    sums: list[Sum]
    multiplies: bool  # whether it needs cuBLAS's handle


def saved_count(problem: Problem) -> int:
    """The records of each layer, then the outputs of all but the last."""
    return (2 * problem.layers - 1) * problem.training


class Writer:
    """Writes one pass onto an empty script."""

    def __init__(self, problem: Problem, layers: Sequence[Layer], script: Script) -> None:
        self._problem, self._layers, self._script, self._size = problem, layers, script, SIZES[problem.dtype]
        self._first = script.slots
        self._copies: list[Copy] = []
        self._aligned: list[tuple[int, int]] = []
        self._inputs = problem.named_inputs(self._slots(len(problem.input_shapes().flat())))
        self._width = problem.directions * problem.state_width(0)  # of what passes between layers

    def forward(self, strides: Sequence[Strides]) -> Pass:
        p, script, rows = self._problem, self._script, self._problem.steps * self._problem.batch
        outputs = p.named_outputs(self._slots(p.outputs + p.cell.states))
        records = [
            script.buffer(("records", n), p.directions * rows * layer.record_pitch, p.dtype) if p.training else 0
            for n, layer in enumerate(self._layers)
        ]
        names = (("between", n if p.training else n % 2) for n in range(p.layers - 1))
        between = [script.buffer(name, rows * self._width, p.dtype) for name in names]

        x, tier = [], self._layers[0].tiers[0]
        for address, width, given, link in zip(self._inputs.sequences, p.inputs, strides, p.cell.links, strict=False):
            if link.weight and not tier.projects:
                x.append(self._evenly_spaced(address, width, given))
            else:
                x.append(self._in_place(address, width, given, width if link.weight else tier.width))
        for n, layer in enumerate(self._layers):
            widths = [p.directions * p.state_width(k) for k in range(layer.problem.outputs)]
            y = [self._dense(*pair) for pair in zip(between[n : n + 1] or outputs.sequences, widths, strict=True)]
            a = self._arguments(n, False, x, y, self._inputs.states, outputs.states)
            layer.forward(script, a._replace(records=records[n]))
            x = y[:1]
        return self._finish([])

    def backward(self, strides: Sequence[Strides], upstream: Sequence[Strides | None], wanted: Wanted) -> Pass:
        p, script = self._problem, self._script
        records, between = self._slots(p.layers), self._slots(p.layers - 1)
        self._align([*records, *between], 16)  # a saved-tensor hook may have put them anywhere
        given = p.named_outputs(self._slots(p.outputs + p.cell.states))
        count = len(p.inputs) + p.cell.states * p.initial + p.layers * p.directions * len(p.cell.parameters)
        gradients: Inputs = p.named_inputs(self._slots(count))

        dy, tier = [], self._layers[-1].tiers[1]
        for k, (address, found) in enumerate(zip(given.sequences, upstream, strict=True)):
            width = p.directions * p.state_width(k)
            dy.append(arguments.Sequence() if found is None else self._in_place(address, width, found, tier.width))
        for n, layer in reversed(list(enumerate(self._layers))):
            if n:
                dx = [script.buffer(("between", n % 2), p.steps * p.batch * self._width, p.dtype)]
                fed = [[Matrix(between[n - 1], self._width)] * p.directions]
            else:
                dx = list(gradients.sequences) * wanted.sequences
                fed = self._fed(strides) if wanted.parameters else []
            own = gradients.parameters[n * p.directions : (n + 1) * p.directions] * wanted.parameters
            unread = [arguments.Sequence()] * p.cell.sequences
            a = self._arguments(n, True, unread, dy, given.states, gradients.states * wanted.states)
            layer.backward(script, a._replace(records=records[n]), fed, Gradients(dx, own))
            dy = [self._dense(address, self._width) for address in dx]

        results = backward(Variant.of(self._layers[0].problem)).results
        bare = [k for k in range(len(p.inputs) * wanted.sequences) if not p.cell.links[k].weight]
        sums = [Sum(self._index(gradients.sequences[k]), results[k][0].detail[0] * p.hidden, p.inputs[k]) for k in bare]
        return self._finish(sums)

    def _arguments(
        self,
        n: int,
        backwards: bool,
        sequences: Iterable[arguments.Sequence],
        outputs: Iterable[arguments.Sequence],
        entering: Sequence[Later],
        leaving: Sequence[Later],
    ) -> Arguments:
        """Layer n's. `entering` and `leaving` are the whole stack's, or empty."""
        p, inputs, tier = self._problem, self._inputs, self._layers[n].tiers[backwards]
        before = n * p.directions * p.batch  # rows of each state

        def states(addresses: Sequence[Later]) -> tuple[Any, ...]:
            found = (address + before * p.state_width(k) * self._size for k, address in enumerate(addresses))
            return tuple(found) or (0,) * p.cell.states

        own = inputs.parameters[n * p.directions : (n + 1) * p.directions]
        for link in p.cell.links:
            if link.weight and tier.width > 1 and not link.is_input:
                self._align((each[link.weight.parameter] for each in own), tier.width)
            elif link.weight and tier.projects:
                self._align((each[link.weight.parameter] for each in own), self._layers[n].problem.inputs[0])
        return Arguments(
            *(tuple(sequences), tuple(outputs), states(entering), states(leaving), own[0], own[-1]),
            steps=p.steps,
            batch=p.batch,
            hidden=p.hidden,
            projection=p.projection,
            directions=p.directions,
            flags=inputs.flags or 0,
            mask=states([inputs.recurrent_mask])[0] if p.recurrent_dropout else 0,
            seeds=inputs.seeds + before * p.hidden * SIZES["int32"] if p.seeded else 0,
            seed_stride=p.layers * p.directions * p.batch * p.hidden,
            threshold=round(p.zoneout * 2**noise.BITS),
            zoneout=float(p.zoneout),
        )

    def _fed(self, strides: Sequence[Strides]) -> list[list[Matrix]]:
        """What the first layer's input weights multiplied, in each direction.

        The kernels ignore skipped steps, but a NaN there times a zero gradient would still ruin that of the weights.
        """
        p, fed = self._problem, list[list[Matrix]]()
        for address, width, given, link in zip(self._inputs.sequences, p.inputs, strides, p.cell.links, strict=False):
            if not link.weight:
                fed.append([])
            elif p.flags:
                self._copies.append(Copy(self._index(address), width, given, zeroed=True))
                spacing = p.steps * p.batch * width * self._size
                fed.append([Matrix(address + d * spacing, width) for d in range(p.directions)])
            else:
                fed.append([Matrix(address, self._evenly_spaced(address, width, given).row)] * p.directions)
        return fed

    def _evenly_spaced(self, address: Later, width: int, given: Strides) -> arguments.Sequence:
        """A sequence that cuBLAS can take as one matrix."""
        p = self._problem
        row = given.row if p.batch > 1 else given.step if p.steps > 1 else width
        if width <= row < 2**31 and (p.steps == 1 or given.step == p.batch * row):
            return arguments.Sequence(address, p.batch * row, row)
        return self._copied(address, width, given)

    def _in_place(self, address: Later, width: int, given: Strides, length: int) -> arguments.Sequence:
        """A sequence that a kernel reads in pieces, as if its rows had this `length`."""
        if (given.step | given.row) * self._size % alignment(length, self._problem.dtype):
            return self._copied(address, width, given)
        self._align([address], length)
        return arguments.Sequence(address, *given)

    def _copied(self, address: Later, width: int, given: Strides) -> arguments.Sequence:
        self._copies.append(Copy(self._index(address), width, given))
        return self._dense(address, width)

    def _dense(self, address: Later, width: int) -> arguments.Sequence:
        return arguments.Sequence(address, self._problem.batch * width, width)

    def _align(self, addresses: Iterable[Later], length: int) -> None:
        if (boundary := alignment(length, self._problem.dtype)) > self._size:
            self._aligned += [(self._index(address), boundary) for address in addresses]

    def _slots(self, count: int) -> list[Later]:
        return [self._script.slot() for _ in range(count)]

    def _index(self, address: Later) -> int:
        assert address.slot is not None
        return address.slot - self._first

    def _finish(self, sums: list[Sum]) -> Pass:
        buffers = {name: (count, dtype) for name, (_, count, dtype) in self._script.buffers.items()}
        return Pass(self._script.finish(), buffers, self._copies, self._aligned, sums, self._script.uses(HANDLE))
