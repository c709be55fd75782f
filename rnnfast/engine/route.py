"""The one place that decides who runs a call, and in which dtype: our kernels, torch's operator or the reference."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnfast import backends, internals, reference
from rnnfast.backends import BACKENDS, Program, Unsupported
from rnnfast.engine import export, masks, operator, ops, race
from rnnfast.engine.autograd import Fused, Run, in_torch, specs
from rnnfast.engine.inputs import HALVES, autocasts
from rnnfast.engine.session import session
from rnnfast.reference import Equations
from rnnfast_kernels.cell.builtin import builtin
from rnnfast_kernels.problem import ANY_ROWS, Problem

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
BENCHMARKED_PROGRAMS = 3


class Detour(NamedTuple):
    """Why a call goes past the kernels."""

    reason: str
    to_torch: bool = True  # torch's own operator would work; otherwise only the reference does
    exported: bool = False  # to ONNX


class Route(NamedTuple):
    run: Run
    description: str
    borrowed: bool = False  # torch's operator runs it, and so follows autocast by itself


class Surroundings(NamedTuple):
    """The settings of the thread and the process that a plan depends on."""

    grad: bool
    autocast: torch.dtype | None
    reference_only: bool
    conditions: Hashable = None  # the back end's
    cudnn: bool = False  # torch would give this call to cuDNN
    contenders: int = 0  # how many of our programs race torch's operator; with none, a fixed rule decides


def watcher() -> Detour | None:
    """The transform or tracer that is active, if there is one besides torch.compile."""
    if internals.is_transformed():
        # Torch's layers have no rule for vmap or jvp.
        simple = not torch.compiler.is_dynamo_compiling() and internals.only_grad_transforms()
        return Detour("the call is inside a torch.func transform", simple)
    if internals.in_forward_mode():
        return Detour("forward-mode differentiation is on", to_torch=False)
    if internals.is_traced():
        return Detour("a tracer or a FLOP counter cannot see into the kernels", exported=internals.in_onnx_export())
    return None


def anything_watching() -> bool:
    """Whether anything is active that needs torch's own operations, for code that has no plan."""
    modes = internals.any_autocast() or internals.in_dispatch_mode()
    return torch.compiler.is_dynamo_compiling() or watcher() is not None or modes or session.reference_only


def surroundings(x: Tensor, one_step: bool, watched: bool) -> tuple[Any, ...]:
    """The fields of `Surroundings`. Every call reads them."""
    grad, device = torch.is_grad_enabled(), "cpu" if x.is_cpu else x.device.type
    autocast = torch.get_autocast_dtype(device) if internals.any_autocast() and autocasts(x) else None
    if (traits := BACKENDS.get(device)) is None:
        return grad, autocast, False
    cudnn = traits.cudnn and not one_step and (torch.backends.cudnn.enabled if watched else internals.cudnn_enabled())
    if watched:
        return grad, autocast, False, None, cudnn
    backend = backends.load(device)
    if not traits.cudnn:
        return grad, autocast, session.reference_only, backend.conditions(False)
    fixed = internals.deterministic() or capturing(x.device)
    contenders = 0 if fixed else BENCHMARKED_PROGRAMS if internals.cudnn_benchmark() else 1
    return grad, autocast, session.reference_only, backend.conditions(cudnn), cudnn, contenders


def capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded."""
    traits = BACKENDS.get(device.type)
    return traits is not None and traits.cudnn and backends.load(device.type).runtime.capturing()  # type: ignore[attr-defined]


def obstacle(tensors: Sequence[Tensor], around: Surroundings) -> Detour | None:
    """Why no kernel can take these tensors, if none can."""
    x = tensors[0]
    if found := watcher():
        return found if x.is_cpu or not internals.is_transformed() else found._replace(to_torch=False)  # nor has cuDNN
    if x.dtype not in backends.DTYPES:
        return Detour(f"there are no kernels for {x.dtype}")
    if x.device.type not in BACKENDS:
        return Detour(f"there are no kernels for {x.device.type} tensors")
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES:
            return Detour(f"a {type(tensor).__name__} is not a plain tensor")
        if tensor.numel() == 0:
            return Detour("the batch or the layer is empty")
    return Detour("it was asked for", to_torch=False) if around.reference_only else None


def dtypes(problem: Problem, tensors: Sequence[Tensor], around: Surroundings) -> tuple[torch.dtype, torch.dtype]:
    """(computed, returned). What is returned is what torch's layer would return."""
    x, traits = tensors[0], BACKENDS.get(tensors[0].device.type)
    halves, returned = traits is None or traits.halves, around.autocast or x.dtype
    if around.autocast and around.cudnn:
        returned = torch.float16  # whichever dtype autocast was asked for
    elif around.autocast and not halves and problem.cell.kind != "rnn" and not _takes_one_dnn(problem):  # type: ignore[attr-defined]
        # Torch's CPU layers lower only their products, so a gated state keeps its dtype.
        returned = tensors[problem.cell.states * problem.initial].dtype
    return torch.float32 if returned in HALVES and not halves else returned, returned


def _takes_one_dnn(problem: Problem) -> bool:
    """Whether torch would run this CPU call in oneDNN, and not in its own loop."""
    return problem.cell.states == 2 and problem.outputs > 0 and not (problem.packed or problem.projection)


# Widening 16-bit weights costs about as much as this many of torch's steps.
_WIDENING_STEPS = 2
# Where torch's products start to outweigh the rest of its step, measured with AVX-512's bfloat16 instructions.
_ONE_DNN_WEIGHTS = 96_000
_ONE_DNN_TRAINING_ROWS = 16
_STEP_MULTIPLIES = 12_000_000
_MATRIX_UNIT_GAIN = 4  # AMX over those instructions; a cautious share of its nominal rate, not a measurement


def sooner_in_torch(problem: Problem, weights: Sequence[Tensor], around: Surroundings) -> Detour | None:
    """The 16-bit calls that torch's operator finishes before kernels that must widen them."""
    weight_ih, weight_hh = weights[:2]
    dtype, steps, batch = around.autocast or weight_hh.dtype, problem.steps, problem.batch
    if dtype not in HALVES or BACKENDS[weight_hh.device.type].halves or torch.compiler.is_dynamo_compiling():
        return None
    if weight_hh.dtype in HALVES and steps <= _WIDENING_STEPS:
        return Detour("widening 16-bit weights would take longer than so few steps")
    work = _hardware_gain(dtype) * (weight_ih.numel() + weight_hh.numel())
    if _takes_one_dnn(problem):
        wins = work >= _ONE_DNN_WEIGHTS and steps > _WIDENING_STEPS
        wins &= batch >= _ONE_DNN_TRAINING_ROWS or not around.grad
    else:
        wins = work * batch >= _STEP_MULTIPLIES * len(weight_hh) // problem.hidden
    return Detour(f"this processor has {dtype} instructions, which win at this size") if wins else None


@functools.cache
def _hardware_gain(dtype: torch.dtype) -> int:
    """0 if the processor has no product instructions for `dtype`."""
    if not torch.backends.mkldnn.is_available() or backends.cpu_failure():
        return 0
    from rnnfast_kernels.cpu.codegen.host import ENABLED

    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype]
    return _MATRIX_UNIT_GAIN if f"+amx-{name}" in ENABLED else int(f"+avx512{name}" in ENABLED and name == "bf16")


def through_reference(equations: Equations, problem: Problem, form: str, reason: str, loop: Any = None) -> Route:
    def run(named: Any) -> Any:
        return reference.stack(
            equations.step, named, problem.output_shapes(), problem.directions, problem.zoneout, loop
        )

    return Route(functools.partial(in_torch, run, problem, form), f"the reference loop in torch, because {reason}")


def to_operator(detour: Detour, form: str) -> bool:
    """Whether torch's operator takes a plain call. Exported, it may fix the length, but only it knows of packing."""
    return detour.to_torch and not (detour.exported and "T" in form)


def loop(subject: str) -> Callable[..., Any]:
    """`reference.run`, or what stands in for it under this tracer."""
    if watcher() and internals.in_onnx_export():
        return functools.partial(export.loop, subject)
    if torch.jit.is_tracing():
        warnings.warn(f"The trace unrolls {subject}, so it fits only this length.", RuntimeWarning, stacklevel=2)
    return reference.run


def past_kernels(equations: Equations, problem: Problem, form: str, detour: Detour, steering: Sequence[str]) -> Route:
    """For a call that torch's operator cannot take either. `steering` names the arguments behind its flags."""
    if not problem.outputs:
        return through_reference(equations, problem, form, detour.reason)
    needs = export.beyond_nodes(equations, problem, steering) if detour.exported else ["options"]
    if not needs:
        return Route(
            functools.partial(in_torch, functools.partial(export.nodes, equations, problem), problem, form), ""
        )
    return through_reference(equations, problem, form, detour.reason, loop(f"a layer with {', '.join(needs)}"))


def on_kernels(problem: Problem, form: str, device: torch.device, around: Surroundings) -> Iterator[tuple[Route, bool]]:
    """Our ways to run a problem whose cell is a graph, the most promising first, and whether each is persistent."""
    takes_packed = BACKENDS[device.type].packed
    inner, inner_form = (problem._replace(packed=0), "TB") if form == "N" and not takes_packed else (problem, form)
    program: Program
    for program in backends.load(device.type).programs(inner, device, around.conditions):
        run = Fused(inner, inner_form, device, program).run
        run = run if inner is problem else functools.partial(_padded, problem, run)
        yield Route(run, program.description), program.persistent


def choose(problem: Problem, form: str, example: Sequence[Tensor], plain: bool, around: Surroundings) -> Route:
    """Who runs layers that nothing keeps from the kernels. `example` has their weights and flags, after an input.

    A `plain` call is one that torch's operator could run.
    """
    equations: Any = problem.cell
    device = example[0].device
    if torch.compiler.is_dynamo_compiling():
        run = functools.partial(ops.run, problem._replace(packed=0), "TB" if form == "N" else form)
        return Route(functools.partial(_padded, problem, run) if form == "N" else run, "")

    problem = problem._replace(cell=builtin(*equations))

    def borrowed(reason: str) -> Route:
        return Route(operator.Borrowed(equations, problem, form).run, f"torch, because {reason}", True)

    try:
        routes = on_kernels(problem, form, device, around)
        first, persistent = next(routes)
    except Unsupported as unsupported:
        unsupported.report()
        return borrowed(str(unsupported)) if plain else through_reference(equations, problem, form, str(unsupported))
    if not (plain and BACKENDS[device.type].cudnn):
        return first
    if not around.contenders:
        return first if persistent else borrowed("it cannot be timed now, and the step tier seldom beats it")

    def further() -> Iterator[Route]:
        with contextlib.suppress(Unsupported):
            yield from (route for route, _ in itertools.islice(routes, around.contenders - 1))

    contenders = [first, borrowed("it was faster when timed on this device"), *further()]
    key = around.conditions, around.cudnn, form, len(contenders)
    tensors = functools.partial(_example, problem, form, example)
    return contenders[race.winner([route.run for route in contenders], problem, device, tensors, key)]


def _example(problem: Problem, form: str, given: Sequence[Tensor]) -> list[Tensor]:
    """Inputs to time a problem on. The weights are the caller's, since their place in memory matters to cuDNN."""
    expected, count = specs(problem, form)[0], 1 + problem.cell.states * problem.initial
    shapes = [[len(given[0]) if size == ANY_ROWS else size for size in spec.shape] for spec in expected[:count]]
    zeros = [given[0].new_zeros(shape, dtype=expected[0].dtype) for shape in shapes]
    pairs = zip(given[count:], expected[count:], strict=True)
    return [*zeros, *((t.clone() if t.is_inference() else t.detach()).to(spec.dtype) for t, spec in pairs)]


def _padded(problem: Problem, run: Run, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Runs packed data as a padded batch."""
    named, device = problem.named_inputs(tensors), tensors[0].device
    packing = reference.Packing(named.flags, device, masks.upload)
    sequences, flags = tuple(map(packing.pad, named.sequences)), masks.upload(named.flags, device)
    results = run(named._replace(sequences=sequences, flags=flags, starts=None).flat())
    return [*map(packing.pack, results[: problem.outputs]), *results[problem.outputs :]]
