"""The one autograd function, and a back end's program as something that it can record."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from rnnfast import internals
from rnnfast.backends import Program, interpreter
from rnnfast.engine import inputs
from rnnfast.engine.gate import Gate, Spec
from rnnfast_kernels.problem import ANY_ROWS, Inputs, Outputs, Problem, Shape, Strides, Wanted

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]  # from `Inputs.flat` to `Outputs.flat`, in the caller's form
Grads = Sequence[Tensor | None]

_CHANGED = ": it was changed after the forward pass, or a checkpoint ran that again on another number of threads"


class Passes(Protocol):
    def forward(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The outputs, and what `backward` needs besides the inputs."""

    def backward(
        self, tensors: Sequence[Tensor], saved: Sequence[Tensor], grads: Grads, needed: Sequence[bool]
    ) -> Grads:
        """A gradient, or None, for each input."""


class Recorded(internals.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = passes.forward(tensors)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *saved)  # holding them anywhere else would defeat checkpointing and offloading
        ctx.passes = passes
        return tuple(outputs)

    @staticmethod
    @internals.whole_or_eager
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        held, needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        return None, *ctx.passes.backward(held[: len(needed)], held[len(needed) :], grads, needed)


class Fused:
    """`Passes` on a back end's kernels. It allocates each result in the caller's form, so that none is a view."""

    def __init__(self, problem: Problem, form: str, device: torch.device, program: Program) -> None:
        self._problem, self._form, self._device, self._program = problem, form, device, program
        self.description = program.description
        self._inputs, self._outputs = specs(problem, form)
        self._gate = Gate(self._inputs, device, lambda *strides: program.forward(strides))
        self._results = [spec.dense() for spec in self._outputs]
        self._empty = internals.empty_cpu if device.type == "cpu" else self._empty_on_device
        self._saved: list[Spec] | None = None
        self._backward_plans: dict[Any, tuple[Gate, list[Any]]] = {}
        self.run: Run = self._record if problem.training else self._infer

    def _infer(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.forward(tensors)[0]

    def _record(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return Recorded.apply(self, *tensors)

    def _empty_on_device(self, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def forward(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        (tensors, launch), empty, packed = self._gate(tensors), self._empty, self._problem.packed
        outputs = [empty(*result) for result in (_with_rows(self._results, tensors[0]) if packed else self._results)]
        saved = launch(tensors, outputs) or ()
        if self._saved is None:
            self._saved = [Spec("what the forward pass saved", tuple(t.shape), t.dtype) for t in saved]
            self._saved += [Spec("the count of packed rows", (ANY_ROWS, 0), torch.uint8)] if packed else []
        return outputs, [*saved, empty((tensors[0].shape[0], 0), (1, 1), torch.uint8)] if packed else saved

    def backward(
        self, tensors: Sequence[Tensor], saved: Sequence[Tensor], grads: Grads, needed: Sequence[bool]
    ) -> Grads:
        if beyond_kernels(grads):
            return interpreted_gradients(self._problem, self._form, tensors, grads, needed)
        key = needed, *[grad is None for grad in grads]
        gate, results = self._backward_plans.get(key) or self._backward_plans.setdefault(key, self._plan(grads, needed))
        passed, launch = gate([*tensors, *saved, *[grad for grad in grads if grad is not None]])
        count, end, empty = len(tensors), len(tensors) + len(saved), self._empty
        results = _with_rows(results, tensors[0]) if self._problem.packed else results
        given, gradients = iter(passed[end:]), [result and empty(*result) for result in results]
        launch(passed[:count], passed[count:end], [grad if grad is None else next(given) for grad in grads], gradients)
        return *gradients, *[None] * (count - len(gradients))

    def _plan(self, grads: Grads, needed: Sequence[bool]) -> tuple[Gate, list[Any]]:
        """The gate of a backward pass, and the arguments that allocate each gradient that it fills."""
        problem, count = self._problem, len(self._problem.inputs)
        needs, named = problem.named_inputs(needed), problem.named_inputs(self._inputs)
        wanted = Wanted(any(needs.sequences), any(needs.states), any(map(any, needs.parameters)))
        groups = named.sequences, named.states, [spec for entry in named.parameters for spec in entry]
        results = [spec.dense() if on else None for group, on in zip(groups, wanted, strict=True) for spec in group]
        present = [grad is not None for grad in grads]

        def bind(*strides: Strides) -> Any:
            upstream = iter(strides[count:])
            found = [next(upstream) if there else None for there in present[: problem.outputs]]
            return self._program.backward(strides[:count], found, wanted)

        given = [spec for spec, there in zip(self._outputs, present, strict=True) if there]
        return Gate([*self._inputs, *(self._saved or ()), *given], self._device, bind, _CHANGED), results


def _with_rows(results: Sequence[Any], data: Tensor) -> list[Any]:
    """The arguments that allocate tensors, with as many rows in the packed ones as `data` has."""
    return [((data.shape[0], r[0][1]), *r[1:]) if r and r[0][0] == ANY_ROWS else r for r in results]


def specs(problem: Problem, form: str) -> tuple[list[Spec], list[Spec]]:
    """What a problem's inputs and outputs are like, for a caller of this form."""
    dtype, shapes, results = getattr(torch, problem.dtype), problem.input_shapes(), problem.output_shapes()

    def sequences(name: str, shapes: Sequence[Shape]) -> tuple[Spec, ...]:
        return tuple(
            Spec(name, _in_form(shape, "N" if problem.packed else "TB", form), dtype, form) for shape in shapes
        )

    def states(shapes: Sequence[Shape]) -> tuple[Spec, ...]:
        return tuple(Spec("a state", _in_form(shape, "LB", inputs.state_axes(form)), dtype) for shape in shapes)

    parameters = tuple(
        tuple(
            Spec(f"{name} of layer {k // problem.directions}", shape, dtype)
            for name, shape in zip(problem.cell.parameters, entry, strict=True)
        )
        for k, entry in enumerate(shapes.parameters)
    )
    if problem.frozen:
        from rnnfast.backends import cpu_frozen  # which loads Numba

        parameters = ((Spec("the frozen weights", (cpu_frozen.size(problem),), torch.uint8),),)
    kinds = {"flags": torch.uint8, "starts": torch.int64, "recurrent_mask": dtype, "seeds": torch.int32}
    steering = {name: Spec(name, shape, kind) for name, kind in kinds.items() if (shape := getattr(shapes, name))}
    return (
        Inputs(sequences("the input", shapes.sequences), states(shapes.states), parameters, **steering).flat(),
        Outputs(sequences("the output", results.sequences), states(results.states)).flat(),
    )


def _in_form(shape: Shape, axes: str, kept: str) -> Shape:
    return (*[shape[axes.index(axis)] for axis in kept], shape[-1])


def in_torch(run: Callable[[Inputs], Outputs], problem: Problem, form: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Gives `run` the problem's own shapes, and returns its results in the caller's form and never as views."""
    named, lacks = problem.named_inputs(tensors), [] if form == "N" else [axis not in form for axis in "TB"]
    added = tuple(None if lacking else slice(None) for lacking in lacks)

    def regular(tensor: Tensor, sequence: bool) -> Tensor:
        return tensor.transpose(0, 1) if sequence and form == "BT" else tensor[added]

    def restored(tensor: Tensor, sequence: bool) -> Tensor:
        if sequence and form == "BT":
            return tensor.transpose(0, 1).clone()
        return tensor[tuple(0 if lacking else slice(None) for lacking in lacks)].clone() if any(lacks) else tensor

    sequences, states = tuple(regular(x, True) for x in named.sequences), tuple(regular(h, False) for h in named.states)
    results = run(named._replace(sequences=sequences, states=states))
    return [*[restored(y, True) for y in results.sequences], *[restored(h, False) for h in results.states]]


def beyond_kernels(grads: Grads) -> bool:
    """Whether this backward pass is itself being differentiated or batched."""
    if torch.is_grad_enabled() or internals.is_transformed():
        return True
    return any(grad is not None and (type(grad) is not Tensor or internals.is_legacy_batched(grad)) for grad in grads)


def interpreted_gradients(
    problem: Problem, form: str, tensors: Sequence[Tensor], grads: Grads, needed: Sequence[bool]
) -> Grads:
    """Gradients that can be differentiated or batched again, from a second forward pass in torch's operations."""
    wanted, dtype = [k for k, need in enumerate(needed) if need], getattr(torch, problem.dtype)
    used = [k for k, grad in enumerate(grads) if grad is not None]

    def scatter(values: Sequence[Tensor], into: Sequence[Any]) -> list[Any]:
        found = dict(zip(wanted, values, strict=True))
        return [found.get(k, other) for k, other in enumerate(into)]

    def forward(*leaves: Tensor) -> list[Tensor]:
        cast = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in scatter(leaves, tensors)]
        outputs = in_torch(functools.partial(interpreter.run, problem), problem, form, cast)
        return [outputs[k] for k in used]

    if not used:
        return [None] * len(tensors)
    with torch.autocast(tensors[0].device.type, enabled=False):
        pull_back = torch.func.vjp(forward, *(tensors[k] for k in wanted))[1]
        return scatter(pull_back([grads[k] for k in used]), [None] * len(tensors))
