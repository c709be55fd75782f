"""A call's plan: the checks and the routing, done once for each signature and kept.

A plan is a chain of functions from a flat list of tensors to a flat list of results. Each option that is on adds one,
so a plain call goes straight to its kernels. A first call and a repeated one run the very same chain.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from rnnfast import internals
from rnnfast.engine import inputs, masks, operator, route
from rnnfast.engine.autograd import Run
from rnnfast.engine.inputs import Extras, Settings
from rnnfast.engine.route import Route, Surroundings
from rnnfast.engine.session import session
from rnnfast_kernels.problem import Problem

Lengths = Tensor | Sequence[int] | None

_MOST_KEYS = 2048
_MOST_PER_KEY = 16
_NO_EXTRAS = Extras()
_is_compiling = torch.compiler.is_dynamo_compiling


class Plan(NamedTuple):
    run: Run
    lines: tuple[str, ...]  # for `explain`


class _Kept(NamedTuple):
    recognises: Callable[..., bool] | None
    signature: list[Any]  # what that test looks at, for when it cannot be used
    plan: Plan


_plans: collections.OrderedDict[Hashable, list[_Kept]] = collections.OrderedDict()
forget = _plans.clear


@internals.whole_or_eager
def call(
    settings: Settings,
    weights: Sequence[Tensor],
    input: Any,
    hx: Any,
    lengths: Lengths = None,
    mask: Tensor | None = None,
    reset: Tensor | None = None,
    return_cells: bool = False,
    prepare: Callable[..., Plan] | None = None,
) -> Any:
    """Runs a layer or a cell in any form that torch's accept, and returns what they would."""
    count, packed, extras = settings.equations.states, isinstance(input, PackedSequence), _NO_EXTRAS
    if hx is not None and count > 1 and len(hx) != count:
        expected = "An LSTM's hx should be a pair (h, c)" if count == 2 else f"hx should be {count} tensors"
        raise RuntimeError(f"{expected}, but has length {len(hx)}")
    states = () if hx is None else (hx,) if count == 1 else tuple(hx)
    tensors = [input.data if packed else input, *states, *weights]
    if not isinstance(tensors[0], Tensor):
        raise TypeError(f"input should be a tensor or a PackedSequence, but got {type(input).__name__}")
    if packed or return_cells or lengths is not None or mask is not None or reset is not None:
        steering, sizes = inputs.steering(lengths, mask, reset), _NO_EXTRAS.packed
        if packed:
            if steering:
                raise ValueError("lengths, mask and reset go with a padded input, not with a PackedSequence")
            steering = {name: value for name, value in input._asdict().items() if name != "data" and value is not None}
            batch = inputs.packed_batch(input.data, input.batch_sizes)
            sizes = input.batch_sizes.shape[0], batch
        extras = Extras(tuple(steering), sizes, bool(return_cells))
        tensors += steering.values()

    results = find(prepare or _prepare, (settings, extras, len(states)), tensors, settings.one_step, packed)(tensors)

    state = results[-1] if count == 1 else tuple(results[-count:])
    if settings.one_step:
        return state
    sequences = [input._replace(data=data) for data in results[:-count]] if packed else results
    return (sequences[0], state, sequences[1]) if return_cells else (sequences[0], state)


def find(
    prepare: Callable[..., Plan],
    arguments: tuple[Any, ...],
    tensors: list[Tensor],
    one_step: bool,
    packed: bool = False,
) -> Run:
    """What `prepare(*arguments, tensors, surroundings)` makes. Nothing is kept under a tracer or a transform."""
    x, watched = tensors[0], _is_compiling() or route.watcher() is not None
    around = route.surroundings(x, one_step, watched)
    if watched:
        plan = prepare(*arguments, tensors, Surroundings(*around))
    else:
        key = arguments, around, x.shape[1:] if packed else x.shape, len(tensors)
        for recognises, _, plan in _plans.get(key, ()):  # noqa: B007
            if recognises and recognises(*tensors):
                break
        else:
            plan = _keep(key, tensors, packed, partial(prepare, *arguments, tensors, Surroundings(*around)))
    if not _is_compiling() and session.log is not None:
        session.log += plan.lines
    return plan.run


def _keep(key: Hashable, tensors: list[Tensor], packed: bool, prepare: Callable[[], Plan]) -> Plan:
    signature = [  # the key has the input's shape
        (type(t), k and t.shape, t.dtype, t.device, t.requires_grad) if isinstance(t, Tensor) else None
        for k, t in enumerate(tensors)
    ]
    kept = _plans.get(key, [])
    plan = next((entry.plan for entry in kept if entry.signature == signature), None) or prepare()
    entry = _Kept(internals.recogniser(tensors, [0] if packed else []), signature, plan)
    # A graph's capture cannot build kernels, so what it had to settle for must not outlast it.
    if (entry.recognises or entry not in kept) and not route.capturing(tensors[0].device):
        _plans[key] = [entry, *kept[: _MOST_PER_KEY - 1]]
        if len(_plans) > _MOST_KEYS:
            _plans.popitem(last=False)
    return plan


def _prepare(settings: Settings, extras: Extras, given: int, tensors: list[Tensor], around: Surroundings) -> Plan:
    """Builds the chain from the inside out."""
    end = len(tensors) - len(extras.steering)
    inputs.check_types(extras, given, tensors)
    problem, form = inputs.read(settings, extras, given, tensors)
    if not settings.training:
        settings = settings._replace(dropout=0.0, input_dropout=0.0, weight_dropout=0.0)
    steered = problem.flags and form != "N"
    options = steered or extras.return_cells or settings.input_dropout or problem.recurrent_dropout or problem.zoneout
    plain = operator.name(settings.equations) is not None and not options

    detour = route.obstacle(tensors[:end], around)
    if detour is None and plain:
        detour = route.sooner_in_torch(problem, tensors[1 + given :], around)
    if detour and plain and route.to_operator(detour, form):
        run: Run = operator.Operator(settings.equations, problem, form, settings.dropout, settings.training).run
        lines: tuple[str, ...] = (f"torch, because {detour.reason}",)
    else:
        example = _steer(problem, form, extras.steering, end, tensors) if form == "N" else tensors[:end]
        run, lines = _stack(settings, problem, form, extras.steering, example, detour, plain, around)
        run = with_flags(problem, form, extras.steering, end, run)

    run = in_callers_order(problem, extras.steering, run)
    if settings.weight_dropout:
        matrices = [k for k in range(1 + given, end) if (k - 1 - given) % len(settings.equations.parameters) < 2]
        run = partial(_after, partial(drop, matrices, settings.weight_dropout), run)
    return Plan(run, lines)


def _stack(
    settings: Settings,
    problem: Problem,
    form: str,
    steering: tuple[str, ...],
    tensors: list[Tensor],
    detour: route.Detour | None,
    plain: bool,
    around: Surroundings,
) -> Plan:
    """All layers run as one, unless dropout stands between them."""
    computed, returned = route.dtypes(problem, tensors, around)
    recorded = around.grad and any(tensor.requires_grad for tensor in tensors)
    problem = problem._replace(dtype=str(computed).removeprefix("torch."), training=recorded)
    split = settings.input_dropout or (settings.dropout and problem.layers > 1)
    routes: list[Route] = []
    for number, part in enumerate([problem.layer(k) for k in range(problem.layers)] if split else [problem]):
        if detour:
            found = route.past_kernels(settings.equations, part, form, detour, steering)
        else:
            example = _layer_inputs(problem, tensors, number, tensors[0]) if split else tensors
            found = route.choose(part, form, example, plain, around)
        if part.recurrent_dropout or part.seeded:
            found = found._replace(run=partial(_after, partial(_draw, part, settings.recurrent_dropout), found.run))
        routes.append(found)

    run = partial(_layer_by_layer, settings, problem, form, [found.run for found in routes]) if split else routes[0].run
    if (around.autocast or computed != returned) and not all(found.borrowed for found in routes):
        run = partial(in_dtype, computed, returned, around.autocast is not None, run)
    return Plan(run, tuple(found.description for found in routes))


def _after(change: Run, run: Run, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return run(change(tensors))


def with_flags(problem: Problem, form: str, names: tuple[str, ...], end: int, run: Run) -> Run:
    """`run`, for a list in which the steering tensors follow the first `end`."""
    return partial(_after, partial(_steer, problem, form, names, end), run) if problem.flags else run


def in_callers_order(problem: Problem, names: tuple[str, ...], run: Run) -> Run:
    """`run`, for a list that may end in the indices of a PackedSequence."""
    return partial(_sorted, problem, names, run) if "sorted_indices" in names or "unsorted_indices" in names else run


def _steer(problem: Problem, form: str, names: tuple[str, ...], end: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Puts flags in the place of the tensors that say which steps count."""
    if form == "N":
        return [*tensors[:end], *masks.packing(tensors[end], problem.batch, problem.directions)]
    given = dict(zip(names, tensors[end:], strict=True))
    return [*tensors[:end], masks.flags(form, problem.steps, problem.directions, tensors[0].device, **given)]


def _sorted(problem: Problem, names: tuple[str, ...], run: Run, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Packed rows are in order of length, and the caller's states are not."""
    end, count = len(tensors) - len(names) + 1, 1 + problem.cell.states * problem.initial
    indices = dict(zip(names[1:], tensors[end:], strict=True))

    def reordered(states: Sequence[Tensor], name: str) -> Sequence[Tensor]:
        return [state.index_select(1, indices[name]) for state in states] if name in indices else states

    results = run([tensors[0], *reordered(tensors[1:count], "sorted_indices"), *tensors[count:end]])
    return [*results[: problem.outputs], *reordered(results[problem.outputs :], "unsorted_indices")]


def drop(places: Sequence[int], p: float, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Weight dropout on the tensors in these places."""
    return [t * masks.dropout_mask(t.shape, p, t) if k in places else t for k, t in enumerate(tensors)]


def _draw(problem: Problem, recurrent_dropout: float, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Adds recurrent dropout's mask and zoneout's seeds."""
    tensors, rows = list(tensors), (problem.layers * problem.directions, problem.batch)
    if problem.recurrent_dropout:
        tensors.append(masks.dropout_mask((*rows, problem.state_width(0)), recurrent_dropout, tensors[0]))
    if problem.seeded:
        tensors.append(masks.zoneout_seeds((problem.cell.states, *rows, problem.hidden), tensors[0].device))
    return tensors


def in_dtype(
    computed: torch.dtype, returned: torch.dtype, autocast: bool, run: Run, tensors: Sequence[Tensor]
) -> list[Tensor]:
    if autocast:
        with torch.autocast(tensors[0].device.type, enabled=False):
            return in_dtype(computed, returned, False, run, tensors)
    results = run([tensor.to(computed) if tensor.is_floating_point() else tensor for tensor in tensors])
    return [result.to(returned) for result in results]


def _layer_inputs(problem: Problem, tensors: Sequence[Tensor], number: int, x: Tensor) -> list[Tensor]:
    """One layer's share of a stack's inputs."""
    count, directions = 1 + problem.cell.states * problem.initial, problem.directions
    size, states = directions * len(problem.cell.parameters), tensors[1:count]
    if problem.layers > 1:
        states = [state[number * directions : (number + 1) * directions] for state in states]
    weights = tensors[count + number * size : count + (number + 1) * size]
    return [x, *states, *weights, *tensors[count + problem.layers * size :]]


def _layer_by_layer(
    settings: Settings, problem: Problem, form: str, runs: Sequence[Run], tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    x, count, last = tensors[0], problem.cell.states, []
    for number, run in enumerate(runs):
        if number and settings.dropout:  # on time-major elements, like torch's layers, so that a seed gives its mask
            x = (
                F.dropout(x.transpose(0, 1), settings.dropout).transpose(0, 1)
                if form == "BT"
                else F.dropout(x, settings.dropout)
            )
        if settings.input_dropout:
            shape = [1 if axis == "T" else problem.batch for axis in form]
            mask = masks.dropout_mask((*shape, x.shape[-1]), settings.input_dropout, x)
            x = x * (mask[masks.upload((tensors[-2][0] == 0).nonzero()[:, 1], x.device)] if form == "N" else mask)
        results = run(_layer_inputs(problem, tensors, number, x))
        x = results[0]
        last.append(results[-count:])
    return results if len(runs) == 1 else [*results[:-count], *map(torch.cat, zip(*last, strict=True))]
