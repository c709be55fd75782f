"""How near to float64 a CPU call has to be: working in float32 or float64, and rounding once to 16 bits at the end.

A recurrence with large weights magnifies a rounding by orders of magnitude, so no fixed limit is both tight and true.
The limit for each tensor comes from the reference alone, which is run in float32 on inputs that are off by a rounding.
"""

import copy
import math

import torch
from torch.utils import _pytree as pytree

import rnnfast
from rnnfast.compare import SLACK, TOLERANCES, difference, handed_over
from tests.compare import on_reference

# Errors are shares of a tensor's largest value, counted in roundings of the working type.
FLOOR = 4
FACTOR = 8  # times the worst error of the reference
CAP = 8192  # 1e-3 in float32, 2e-12 in float64
BLUNT = CAP / 32  # a tensor that the reference itself gets no nearer than this cannot be judged within the cap
FIRST_TRIALS, MOST_TRIALS = 2, 10
EPSILON, SMALLEST = torch.finfo(torch.float32).eps, 1e-30  # the kernels flush float32's denormals


def convert(values, function):
    return pytree.tree_map_only(torch.Tensor, lambda t: function(t) if t.is_floating_point() else t, values)


class Judge:
    """Knows the right results of one call. `blunt` names the tensors that only have to be finite."""

    def __init__(self, layer, x, hx, options):
        self.layer, self.inputs, self.options = layer, (x, hx), options
        self.dtype = x.data.dtype
        self.expected = on_reference(copy.deepcopy(layer).double(), *convert((x, hx), torch.Tensor.double), **options)
        self.scales = {name: tensor.abs().max().item() for name, tensor in self.expected.items()}
        self.noise, self.trials = dict.fromkeys(self.expected, 0.0), 0
        while self.trials < FIRST_TRIALS:
            self._try_in_float32()
        self.blunt = {name for name, noise in self.noise.items() if noise > BLUNT or 0 < self.scales[name] < SMALLEST}

    def faults(self, results):
        """What is wrong with `results`, by tensor. They may leave out the gradients."""
        return {name: fault for name, tensor in results.items() if (fault := self._fault(name, tensor))}

    def _fault(self, name, tensor):
        if (tensor.dtype, tensor.shape) != (self.dtype, self.expected[name].shape):
            return f"it is {tensor.dtype} of {tuple(tensor.shape)}"
        if not tensor.isfinite().all():
            return "it is not finite"
        if name in self.blunt:
            return None
        error = self._roundings(name, tensor)
        # The noise in a tensor of a few values varies much from trial to trial.
        while self._limit(name) < error <= CAP and self.trials < MOST_TRIALS:
            self._try_in_float32()
        return f"{error:.3g} roundings, over {self._limit(name):.3g}" if error > self._limit(name) else None

    def _limit(self, name):
        return min(CAP, max(FLOOR, FACTOR * self.noise[name]))

    def _roundings(self, name, tensor):
        """The largest error, less what the last rounding of a 16-bit value explains."""
        expected, info = self.expected[name].detach(), torch.finfo(tensor.dtype)
        error, epsilon = (tensor.detach().double() - expected).abs(), min(info.eps, EPSILON)
        if tensor.itemsize == 2:
            error -= info.eps / 2 * expected.abs().clamp(min=info.tiny)
        if (worst := error.max().item()) <= 0:
            return 0.0
        return worst / self.scales[name] / epsilon if self.scales[name] else math.inf

    def _try_in_float32(self):
        generator, layer = torch.Generator().manual_seed(self.trials), copy.deepcopy(self.layer).float()

        def nudged(tensor):
            return tensor.float() * (1 + EPSILON * torch.randint(-1, 2, tensor.shape, generator=generator))

        for parameter in layer.parameters():
            parameter.data = nudged(parameter.data)
        for name, tensor in on_reference(layer, *convert(self.inputs, nudged), **self.options).items():
            self.noise[name] = max(self.noise[name], self._roundings(name, tensor.nan_to_num(math.inf)))
        self.trials += 1


def runs_in_torch(call):
    return handed_over(rnnfast.explain(call))


def assert_right_twice(judge, call):
    """Makes a call twice and judges it. The same call gives the same bits. Returns the results."""
    first, second = call(), call()
    if runs_in_torch(call):  # which rounds to 16 bits after every operation
        assert judge.dtype.itemsize == 2, rnnfast.explain(call)
        error, name = difference(first, {name: judge.expected[name] for name in first})
        assert error <= SLACK * TOLERANCES[judge.dtype], f"{name} is off by {error:.3g} of its scale"
    else:
        assert not (faults := judge.faults(first)), faults
    changed = [name for name in first | second if not torch.equal(first[name], second[name])]
    assert not changed, f"the second call differs in {changed}"
    return first
