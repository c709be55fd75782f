"""A whole stack of layers as one launch: each layer's passes, and the tensors that their operands stand for."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from ...problem import Inputs, Problem, Strides, Wanted
from ..codegen.host import LINE_BYTES
from ..runtime.records import Operand
from ..runtime.threads import Pool
from . import launch
from .launch import Launcher, Pass
from .layout import Role, Tensor
from .packing import packing
from .partition import Partition, partition, patience
from .program import Program
from .schedule import Backward, Forward, sum_of_gradients

Table = dict[Hashable, Operand]  # by `Tensor`
SHARED_SUM_BYTES = 256 << 10  # an addition that repays waking the threads
ALL_STEPS = 1 << 30


class Layer:
    """One layer's division among threads, and its forward program."""

    def __init__(self, problem: Problem, threads: int) -> None:
        self.partition = partition(problem, threads)
        self.patience = patience(problem, self.partition)
        self.any_length = problem._replace(steps=0, packed=bool(problem.packed))
        self.forward, record_bytes = _forward_program(self.any_length, self.partition)
        blocks = problem.directions * self.partition.blocks
        self.tape_bytes = blocks * (problem.steps + 1) * record_bytes if problem.training else 0


class Stack:
    """What a problem keeps from call to call.

    The outputs of all layers but the last lie at the start of the tape or, in inference, take turns in scratch memory.
    Nothing here depends on how many rows packed data has.
    """

    def __init__(self, problem: Problem, threads: int, pool: Pool) -> None:
        self.problem, self._pool = problem, pool
        planned = functools.cache(lambda layer: Layer(layer, launch.usable(threads)))
        self.layers = [planned(problem.layer(number)) for number in range(problem.layers)]
        self._itemsize = np.dtype(problem.dtype).itemsize
        self._widths = [problem.state_width(k) for k in range(problem.cell.states)]
        self._between = problem.directions * self._widths[0]  # the width of what passes from layer to layer
        self._between_bytes = self._bytes(self._between)
        before = (problem.layers - 1) * self._between_bytes if problem.training else 0
        *self._tapes, self.tape_bytes = itertools.accumulate(
            (layer.tape_bytes for layer in self.layers), initial=before
        )

        words = itertools.count(launch.TENSORS)
        self._inputs = problem.named_inputs(words)
        self._outputs = problem.named_outputs(itertools.islice(words, problem.outputs + problem.cell.states))
        self._words = self._outputs.states[-1] + 1

    @property
    def threaded(self) -> bool:
        return any(layer.partition.threaded for layer in self.layers)

    def forward(self, strides: Sequence[Strides]) -> Launcher:
        """The launcher takes the addresses of the tape, the inputs and the outputs."""
        problem = self.problem
        scratch = 0 if problem.training else min(2, problem.layers - 1) * self._between_bytes
        passes = []
        for number, layer in enumerate(self.layers):
            tables = [self._table(number, d, strides) for d in range(problem.directions)]
            for d, table in enumerate(tables):
                between = self._sequence(*self._output_of(number), self._between, d * self._widths[0])
                table |= self._results(number, d, between, [None] * problem.outputs, gradient=False)
            passes.append(self._pass(number, layer.forward, tables, scratch))
        return launch.launcher(passes, self._pool, f"{self._words - launch.TENSORS}q")

    def backward(self, strides: Sequence[Strides], upstream: Sequence[Strides | None], wanted: Wanted) -> Launcher:
        """The launcher takes the addresses of the tape, the inputs, the outputs' gradients and the inputs' gradients.

        Scratch memory starts with the gradients between layers, which take turns, and the second direction's dx.
        """
        problem, passes = self.problem, []
        gradients = self._gradient_words()
        second = min(2, problem.layers - 1) * self._between_bytes
        widest = max(
            sum(map(self._bytes, problem.inputs)) * wanted.sequences, (problem.layers > 1) * self._between_bytes
        )
        scratch = second + (problem.directions - 1) * widest

        for number, layer in reversed(list(enumerate(self.layers))):
            widths = layer.any_length.inputs
            if number:
                own = [self._sequence(launch.SCRATCH, (number - 1) % 2 * self._between_bytes, self._between)]
            else:
                own = [self._sequence(word, 0, width) for word, width in zip(gradients.sequences, widths, strict=True)]
            offsets = itertools.accumulate(map(self._bytes, widths), initial=second)
            other = [
                self._sequence(launch.SCRATCH, offset, width) for width, offset in zip(widths, offsets, strict=False)
            ]

            tables = [self._table(number, d, strides) for d in range(problem.directions)]
            for d, table in enumerate(tables):
                offset = number % 2 * self._between_bytes
                between = self._sequence(launch.SCRATCH, offset, self._between, d * self._widths[0])
                table |= self._results(number, d, between, upstream, gradient=True)
                table |= self._own(number, d, gradients, gradient=True)
                table |= _numbered(Role.SEQUENCE, other if d else own, gradient=True)

            given = tuple(part is not None for part in upstream) if number == problem.layers - 1 else (True,)
            needs = Wanted(wanted.sequences or number > 0, wanted.states or problem.steps > 1, wanted.parameters)
            first, *totals = _backward_programs(layer.any_length, layer.partition, needs, given)
            passes.append(self._pass(number, first, tables, scratch))
            passes += [self._pass(number, program, tables, scratch)._replace(steps=0) for program in totals]
            if problem.directions > 1 and needs.sequences:
                passes += [
                    self._sum(*parts, tables[0], layer.partition) for parts in zip(own, other, widths, strict=True)
                ]
        return launch.launcher(passes, self._pool, f"{self._words + len(gradients.flat()) - launch.TENSORS}q")

    def _gradient_words(self) -> Inputs:
        named = self.problem.named_inputs(itertools.count(self._words))
        return Inputs(named.sequences, named.states, named.parameters)

    def _pass(self, number: int, program: Program, tables: Sequence[Table], scratch: int) -> Pass:
        layer = self.layers[number]
        rows = [[table.get(key, Operand()) for key in program.operands] for table in tables]
        return Pass(program, layer.partition, rows, self.problem.steps, layer.patience, scratch, self._tapes[number])

    def _sum(self, total: Operand, more: Operand, width: int, table: Table, division: Partition) -> Pass:
        """Adds the second direction's dx to the first's. `table` and `division` are the layer's."""
        threads = 2 * division.groups * division.team if self._bytes(width) > SHARED_SUM_BYTES else 1
        groups = min(self.problem.batch, threads)
        split = Partition(groups, 1, groups, ALL_STEPS, False, division.threaded and groups > 1)
        program = _sum_program(self.layers[0].any_length, split, width)
        table = table | _numbered(Role.SEQUENCE, (total, more), gradient=True)
        return Pass(program, split, [[table.get(key, Operand()) for key in program.operands]], self.problem.steps)

    def _table(self, number: int, direction: int, strides: Sequence[Strides]) -> Table:
        """The inputs of one direction of a layer."""
        problem, inputs = self.problem, self._inputs
        if number:
            sequences = [self._sequence(*self._output_of(number - 1), self._between)]
        else:
            given = zip(inputs.sequences, problem.inputs, strides, strict=True)
            sequences = [self._sequence(word, 0, width, 0, own) for word, width, own in given]
        table = _numbered(Role.SEQUENCE, sequences) | self._own(number, direction, inputs)
        index, count = number * problem.directions + direction, problem.layers * problem.directions
        if problem.flags:
            offset = direction * problem.steps * problem.batch
            table[Tensor(Role.FLAGS)] = Operand(inputs.flags, offset, 1, problem.batch)
        if problem.packed:
            table[Tensor(Role.STARTS)] = Operand(inputs.starts)
        if problem.recurrent_dropout:
            table[Tensor(Role.MASK)] = self._state(inputs.recurrent_mask, index, self._widths[0] * self._itemsize)
        if problem.seeded:
            seeds = [self._state(inputs.seeds, k * count + index, 4 * problem.hidden) for k in range(len(self._widths))]
            table |= _numbered(Role.SEEDS, seeds)
        return table

    def _own(self, number: int, direction: int, words: Inputs, *, gradient: bool = False) -> Table:
        """The first states and the parameters."""
        index = number * self.problem.directions + direction
        if self.problem.frozen:
            pieces, ((block,),) = packing(self.problem).pieces[index], words.parameters
            parameters: Table = {tensor: Operand(block, piece.offset) for tensor, piece in pieces.items()}
        else:
            parameters = _numbered(Role.PARAMETER, map(Operand, words.parameters[index]), gradient)
        return _numbered(Role.FIRST, self._states(words.states, index), gradient) | parameters

    def _results(
        self, number: int, direction: int, between: Operand, strides: Sequence[Strides | None], *, gradient: bool
    ) -> Table:
        """The outputs or their gradients, which take the same words of a launch."""
        problem, sequences = self.problem, [between]
        if number == problem.layers - 1:
            given = zip(self._outputs.sequences, self._widths, strides, strict=False)
            sequences = [self._sequence(w, 0, problem.directions * n, direction * n, own) for w, n, own in given]
        states = self._states(self._outputs.states, number * problem.directions + direction)
        return _numbered(Role.OUTPUT, sequences, gradient) | _numbered(Role.LAST, states, gradient)

    def _output_of(self, number: int) -> tuple[int, int]:
        """The word and the offset of what a layer hands to the next."""
        word, slot = (launch.TAPE, number) if self.problem.training else (launch.SCRATCH, number % 2)
        return word, slot * self._between_bytes

    def _sequence(self, word: int, offset: int, width: int, column: int = 0, strides: Strides | None = None) -> Operand:
        size, strides = self._itemsize, strides or Strides(self.problem.batch * width, width)
        return Operand(word, offset + column * size, strides.row * size, strides.step * size, bool(self.problem.packed))

    def _states(self, words: Sequence[int], index: int) -> list[Operand]:
        return [self._state(w, index, width * self._itemsize) for w, width in zip(words, self._widths, strict=False)]

    def _state(self, word: int, index: int, row_bytes: int) -> Operand:
        return Operand(word, index * self.problem.batch * row_bytes, row_bytes)

    def _bytes(self, width: int) -> int:
        """Of a dense sequence, or the most that a packed one can have."""
        return -(-self.problem.steps * self.problem.batch * width * self._itemsize // LINE_BYTES) * LINE_BYTES


def _numbered(role: Role, operands: Iterable[Operand], gradient: bool = False) -> Table:
    return {Tensor(role, number, gradient): operand for number, operand in enumerate(operands)}


@functools.lru_cache(maxsize=1024)
def _forward_program(problem: Problem, division: Partition) -> tuple[Program, int]:
    schedule = Forward(problem, division)
    return schedule.build(), schedule.record_bytes


@functools.lru_cache(maxsize=1024)
def _backward_programs(problem: Problem, division: Partition, wanted: Wanted, given: tuple[bool, ...]) -> list[Program]:
    return Backward(problem, division, wanted, given).build()


@functools.lru_cache(maxsize=1024)
def _sum_program(problem: Problem, division: Partition, width: int) -> Program:
    return sum_of_gradients(problem, division, width)
