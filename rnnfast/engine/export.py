"""Layers and steps as ONNX that runs at any length: a recurrent node where one can say it, and otherwise a `Scan`.

Torch has two exporters. The one on `torch.export` can record a loop, and the one on TorchScript cannot. Nothing here
lets either of them unroll time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnnfast import internals, reference
from rnnfast.reference import Equations, Weights
from rnnfast_kernels.problem import Inputs, Outputs, Problem

# ONNX's name for each, then its alpha and beta if it takes them.
_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "tanh": ("Tanh",),
    "sigmoid": ("Sigmoid",),
    "relu": ("Relu",),
    "softsign": ("Softsign",),
    "identity": ("Affine", 1.0, 0.0),
    "hard_sigmoid": ("HardSigmoid", 1 / 6, 1 / 2),
}
_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn": (0,)}  # where torch keeps each of ONNX's gates
CHANGING = "A step that changes from one call to the next, as with a counter or a hook, cannot be exported as a loop."


class ExportError(RuntimeError):
    """This call cannot be written as ONNX that runs at another length."""


def beyond_nodes(equations: Equations, problem: Problem, steering: Sequence[str]) -> list[str]:
    """The options of a call that only a loop can express. Refuses those that not even a loop can."""
    if problem.packed:
        raise ExportError(
            "A layer with options cannot be exported on a PackedSequence: give it padded input and lengths."
        )
    if problem.seeded or problem.recurrent_dropout:
        raise ExportError("A layer that draws random masks as it runs cannot be exported: call model.eval() first.")
    beyond = {
        "layer_norm": "gain_ih" in equations.parameters,
        "proj_size": "weight_hr" in equations.parameters,
        "zoneout": problem.zoneout > 0,
        "return_cells": problem.outputs > 1,
        **{name: name != "lengths" for name in steering},
    }
    return [name for name, used in beyond.items() if used]


def loop(
    subject: str,
    step: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
    sequences: Sequence[Tensor],
    states: Sequence[Tensor],
    outputs: int = 1,
    reverse: bool = False,
    flags: Tensor | None = None,
    zoneout: float = 0.0,
    seeds: None = None,
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """`reference.run` as one `Scan` node, whose body is that function on a single step."""
    if torch.jit.is_tracing():
        raise ExportError(
            f"ONNX needs a loop for {subject}, and the TorchScript exporter would unroll it for one length. "
            "Export with dynamo=True."
        )
    if torch.compiler.is_dynamo_compiling():  # the exporter's second attempt, after a first that failed
        raise ExportError(f"The loop of {subject} cannot be exported in strict mode.")
    along = [*sequences, *([] if flags is None else [flags])]
    along = [tensor.detach().flip(0) if reverse else _fresh(tensor) for tensor in along]
    count, given = len(states), len(states) + len(along)

    def one_step(tensors: Sequence[Tensor]) -> list[Tensor]:
        rows = [row[None] for row in tensors[count:]]
        row_flags = None if flags is None else rows.pop()
        found, after = reference.run(step, rows, tensors[:count], outputs, flags=row_flags, zoneout=zoneout)
        return [*after, *(output[0] for output in found)]

    first = [*states, *(tensor[0] for tensor in along)]
    with _Closure(first) as closure:
        one_step(first)

    def body(*tensors: Tensor) -> list[Tensor]:
        with _Closure(tensors, dict(zip(closure.found, tensors[given:], strict=True))) as again:
            results = one_step(tensors[:given])
        if again.numbers != closure.numbers:
            raise ExportError(CHANGING)
        return list(map(_fresh, results))

    results = internals.traced_scan(body, list(map(_fresh, states)), along, list(map(_fresh, closure.found.values())))
    return [result.flip(0) if reverse else result for result in results[count:]], results[:count]


class _Closure(TorchFunctionMode):
    """Finds the tensors that a step uses without being given them, such as weights, or puts others in their place.

    Torch's scan can find them itself, through Dynamo. That takes seconds, and fails on most steps that have weights.
    """

    def __init__(self, given: Sequence[Tensor], replacements: dict[int, Tensor] | None = None) -> None:
        super().__init__()
        self._own, self._replacements = {id(tensor): tensor for tensor in given}, replacements
        self.found: dict[int, Tensor] = {}
        self.numbers: list[str] = []  # the Python numbers in its operations, which the graph will hold as constants

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = internals.map_tensors(self._operand, (args, kwargs or {}))
        self.numbers += [repr(value) for value in (*args, *kwargs.values()) if type(value) in (int, float)]
        result = function(*args, **kwargs)
        internals.map_tensors(
            lambda tensor: id(tensor) in self.found or self._own.setdefault(id(tensor), tensor), result
        )
        return result

    def _operand(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._own:
            return tensor
        if self._replacements is None:
            return self.found.setdefault(id(tensor), tensor)
        if id(tensor) not in self._replacements:
            raise ExportError(CHANGING)
        return self._replacements[id(tensor)]


def _fresh(tensor: Tensor) -> Tensor:
    """Torch's scan takes no tensors that share memory or change strides, and fails to derive many a gradient."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def nodes(equations: Equations, problem: Problem, named: Inputs) -> Outputs:
    """An `LSTM`, `GRU` or `RNN` node for each layer."""
    (x,), directions, last = named.sequences, problem.directions, []
    hidden = int(problem.hidden)  # a traced size would keep the exporter from folding the weights into constants
    first = named.states or [x.new_zeros(shape) for shape in problem.output_shapes().states]
    lengths = None if named.flags is None else (named.flags[0] == 0).sum(0).to(torch.int32)

    def arranged(parameter: Tensor) -> Tensor:
        return torch.cat([parameter[gate * hidden : (gate + 1) * hidden] for gate in _GATES[equations.kind]])

    for start in range(0, len(named.parameters), directions):
        part = slice(start, start + directions)
        both = Weights(*(torch.stack(list(map(arranged, same))) for same in zip(*named.parameters[part], strict=True)))
        bias = None if both.bias_ih is None or both.bias_hh is None else torch.cat([both.bias_ih, both.bias_hh], 1)
        before = [state[part] for state in first]
        y, *after = _node(equations, problem, [x, both.weight_ih, both.weight_hh, bias, lengths, *before])
        x = torch.cat([y[:, direction] for direction in range(directions)], 2)
        if lengths is not None:  # ONNX Runtime ends an empty sequence in zeros, not in its first state
            after = [torch.where(lengths[:, None] == 0, a, b) for a, b in zip(before, after, strict=True)]
        last.append(after)
    results = Outputs((x,), tuple(map(torch.cat, zip(*last, strict=True))))
    if torch.jit.is_tracing():  # that tracer runs on real values, and the caller's next branch may depend on them
        with internals.jit_tracing_paused(), torch.no_grad():
            values = reference.stack(equations.step, named, problem.output_shapes(), directions)
            for result, value in zip(results.flat(), values.flat(), strict=True):
                result.copy_(value)
    return results


def _node(equations: Equations, problem: Problem, inputs: list[Any]) -> Sequence[Tensor]:
    gate, activation = _ACTIVATIONS[equations.gate_activation], _ACTIVATIONS[equations.activation]
    each = {"lstm": [gate, activation, activation], "gru": [gate, activation], "rnn": [activation]}[equations.kind]
    functions, name = each * problem.directions, equations.kind.upper()
    attributes: dict[str, Any] = {
        "hidden_size": int(problem.hidden),
        "direction": "bidirectional" if problem.directions == 2 else "forward",
        "activations": [function[0] for function in functions],
    }
    if scaled := [function[1:] for function in functions if function[1:]]:
        attributes["activation_alpha"], attributes["activation_beta"] = map(list, zip(*scaled, strict=True))
    if equations.kind == "gru":
        attributes["linear_before_reset"] = int(equations.reset_after)

    x, states = inputs[0], inputs[-equations.states :]
    shapes = [(x.shape[0], *states[0].shape), *(state.shape for state in states)]
    if torch.jit.is_tracing():
        return _Node.apply(name, attributes, [[int(size) for size in shape] for shape in shapes], *inputs)
    return torch.onnx.ops.symbolic_multi_out(name, inputs, attributes, dtypes=[x.dtype] * len(shapes), shapes=shapes)


class _Node(torch.autograd.Function):
    """`torch.onnx.ops.symbolic_multi_out` for the TorchScript exporter. Like that, it computes nothing."""

    @staticmethod
    def forward(ctx: Any, name: str, attributes: Any, shapes: Any, x: Tensor, *_: Any) -> tuple[Tensor, ...]:
        return tuple(x.new_zeros(shape) for shape in shapes)

    @staticmethod
    def symbolic(graph: Any, name: str, attributes: dict[str, Any], shapes: Any, *inputs: Any) -> Any:
        def suffix(value: Any) -> str:
            return {int: "i", float: "f", str: "s"}[type(value[0] if isinstance(value, list) else value)]

        given = [internals.absent_onnx_input(graph) if value is None else value for value in inputs]
        typed = {f"{key}_{suffix(value)}": value for key, value in attributes.items()}
        return graph.op(name, *given, outputs=len(shapes), **typed)
