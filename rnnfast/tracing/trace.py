"""A recorded step, with each tensor sorted by what it depends on."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnfast.tracing.record import Call, Number, Recording, Slot, Unfusable, decode, tensor_slots


class Depends(enum.IntEnum):
    PARAMETERS = 0  # the step has computed it already, in torch
    INPUT = 1  # torch can compute it for all steps at once
    STATE = 2  # only the cell's graph can


_ONLY_SHAPED = {f"{start}_like" for start in ("zeros", "ones", "full")} | {
    "new_zeros",
    "new_ones",
    "new_full",
    "new_tensor",
}
_SHAPED_BY_SECOND = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_AUGMENTED = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "xor", "mod")}
_WRITES = {"__setitem__", "__set__", *_AUGMENTED}
_SIDE_EFFECTS = ("out", "generator", "max_norm", "scale_grad_by_freq", "sparse", "sparse_grad")  # as keywords
# In training these update their parameters without saying so.
_STATISTICS = {"batch_norm", "instance_norm", "native_batch_norm"}


def name_of(call: Call) -> str:
    """Without the underscores of an operator or of an operation in place."""
    name = getattr(call.function, "__name__", repr(call.function))
    if name == "__get__":
        return call.function.__self__.__name__  # type: ignore[attr-defined]
    return name[3:-2] if name in _AUGMENTED else name.strip("_")


def _first_by_place(call: Call) -> Call:
    first = [pair for pair in call.kwargs if pair[0] in ("input", "tensors")]
    if call.args or not first or call.function is torch.where:
        return call
    return call._replace(args=(first[0][1],), kwargs=tuple(pair for pair in call.kwargs if pair is not first[0]))


def _in_place(call: Call) -> bool:
    name, keywords = getattr(call.function, "__name__", ""), dict(call.kwargs)
    return name in _WRITES or (name.endswith("_") and not name.endswith("__")) or keywords.get("inplace") is True


class Trace:
    """Raises `Unfusable` for a step whose meaning is more than its results."""

    def __init__(self, recording: Recording, inputs: int, states: int, modes: tuple[bool, bool]) -> None:
        self.calls = [_first_by_place(Call(*fields)) for fields in recording.calls]
        self.depends = [Depends.INPUT] * inputs + [Depends.STATE] * states
        self.depends += [Depends.PARAMETERS] * (len(recording.tensors) - inputs - states)
        self.origins: dict[Slot, Call] = {}
        self.inputs = inputs
        for call in self.calls:
            if name_of(call) in _STATISTICS and dict(call.kwargs).get("training", True):
                raise Unfusable(f"{name_of(call)}, whose statistics are those of each step's rows")
        for call in self.calls:
            depends = max((self.depends[slot.index] for slot in self.operands(call)), default=Depends.PARAMETERS)
            self._check(call, depends, recording.tensors, modes)
            for slot in tensor_slots(call.results):
                self.depends[slot.index], self.origins[slot] = depends, call

    def operands(self, call: Call) -> list[Slot]:
        """The tensors whose values a call reads."""
        name, slots = name_of(call), [*tensor_slots((call.args, call.kwargs))]
        return slots[1:] if name in _ONLY_SHAPED else slots[:1] if name in _SHAPED_BY_SECOND else slots

    def _check(self, call: Call, depends: Depends, tensors: Sequence[Tensor], modes: tuple[bool, bool]) -> None:
        name, keywords = name_of(call), dict(call.kwargs)
        if "hook" in name or any(map(keywords.get, _SIDE_EFFECTS)):
            raise Unfusable(f"{name}, which does more than compute its result")
        if call.modes != modes:
            raise Unfusable(f"{name} in a grad or autocast mode of its own, as inside an autograd.Function")
        if _in_place(call):
            target = tensors[next(tensor_slots(call.args)).index]
            end = min((slot.index for slot in tensor_slots(call.results)), default=len(tensors))
            made = {slot.index for slot in self.origins if self.depends[slot.index] is not Depends.PARAMETERS}
            memory = target.untyped_storage().data_ptr()
            for k, other in enumerate(tensors[:end]):
                if other.untyped_storage().data_ptr() == memory and (other is not target or k not in made):
                    raise Unfusable(f"{name} in place, on a tensor that is shared or outlives the step")
        if depends is not Depends.PARAMETERS and call.results is None:
            raise Unfusable(f"{name}, which hands a tensor or its values to Python")

    def over_all_steps(self, wanted: Sequence[Slot]) -> Callable[[Recording, Sequence[Tensor]], list[Any]]:
        """A function that gives a recording's tensors, with the `wanted` ones and the inputs covering all steps."""
        needed, calls = {slot for slot in wanted if slot in self.origins}, list[Call]()
        computed = sorted(needed, key=lambda slot: slot.index)
        for call in reversed(self.calls):
            if needed.intersection(tensor_slots(call.results)):
                calls.insert(0, call)
                needed |= {slot for slot in self.operands(call) if self.depends[slot.index] is Depends.INPUT}
        inputs = self.inputs

        def run(recording: Recording, sequences: Sequence[Tensor]) -> list[Any]:
            def one_step(*rows: Tensor) -> list[Tensor]:
                values = [*rows, *recording.tensors[inputs:]]

                def look_up(slot: Slot) -> Any:
                    return (recording.numbers if isinstance(slot, Number) else values)[slot.index]

                for call in calls:
                    args, kwargs = decode(call.args, look_up), dict(decode(call.kwargs, look_up))
                    results = call.function(*([args[0].clone(), *args[1:]] if _in_place(call) else args), **kwargs)
                    for slot, result in zip(
                        tensor_slots(call.results), [results] if isinstance(results, Tensor) else results, strict=True
                    ):
                        values[slot.index] = result
                return [values[slot.index] for slot in computed]

            values = [*sequences, *recording.tensors[inputs:]]
            try:
                # vmap keeps each step apart from the others, whatever the operation.
                results = torch.vmap(one_step)(*sequences) if computed else ()
            except RuntimeError as error:
                names = ", ".join(dict.fromkeys(map(name_of, calls)))
                raise Unfusable(f"{names} on the input, which torch cannot apply to all steps at once") from error
            for slot, result in zip(computed, results, strict=True):
                values[slot.index] = result
            return values

        return run
