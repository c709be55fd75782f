"""Where the CUDA tests run: the emulator, behind the real layers, planner and argument packing, or a real GPU."""

import contextlib
import os
import re
from unittest import mock

import pytest
import torch

import rnnfast
from emulator.backend import Emulation, forget_plans
from rnnfast import engine
from rnnfast.backends import cuda as backend
from rnnfast.backends.cuda import check, runtime
from rnnfast_kernels.cuda.plan import planner
from tests import compare

THOROUGH = os.environ.get("RNNFAST_THOROUGH") == "1"


def thorough(*values):
    """A case that runs only under RNNFAST_THOROUGH=1, since each kernel takes seconds to compile."""
    return pytest.param(*values, marks=pytest.mark.skipif(not THOROUGH, reason="needs RNNFAST_THOROUGH=1"))


@contextlib.contextmanager
def only(tier, **fields):
    """Narrows the planner's choice to one tier, and to the geometries with these fields where a pass has any."""
    real = planner.ranked

    def ranked(*args):
        found = [g for g in real(*args) if g.tier == tier]
        return [g for g in found if all(getattr(g, name) == value for name, value in fields.items())] or found

    with mock.patch.object(planner, "ranked", ranked):
        forget_plans()
        try:
            yield
        finally:
            forget_plans()


class Target:
    device: torch.device
    real: bool

    def layer(self, kind, *args, **options):
        """A layer on this target, with no parameter left at a value that could hide a mistake."""
        layer = getattr(rnnfast, kind.upper())(*args, **options)
        with torch.no_grad():
            for parameter in layer.parameters():
                if parameter.dim() == 1:
                    parameter += torch.randn_like(parameter) / 4
        return layer.to(self.device)

    def inputs(self, layer, steps, batch, state=True):
        """Random x and hx for `layer`."""
        like = {"dtype": layer.weight_hh_l0.dtype, "device": self.device}
        x = torch.randn(*((batch, steps) if layer.batch_first else (steps, batch)), layer.input_size, **like)
        h, c = torch.randn(2, layer.num_layers * (1 + layer.bidirectional), batch, layer.hidden_size, **like) / 2
        return x, None if not state else (h, c) if layer.mode == "LSTM" else h

    def check(self, tier, layer, x, hx=None, *, geometry=None, **options):
        """Compares training and inference on `tier` with the float64 reference, and asserts that it is what ran."""
        self.require(tier)
        with only(tier, **geometry or {}), engine.logging_to(log := []):
            tf32 = x.data.dtype == torch.float32 and runtime.allows_tf32(cudnn=True)
            compare.check_layer(layer, x, hx, tolerance="tf32" if tf32 else None, **options)
        ran = [line for line in log if not re.search("reference|a tracer", line)]
        assert len(ran) >= 2, log  # training, then inference
        assert all(line.startswith("CUDA") and set(re.findall(r"(\w+) tier", line)) == {tier} for line in ran), log

    def check_graph(self, tier, problem, *, geometry=None):
        """The same for any cell, against the interpreter."""
        self.require(tier)
        tf32 = problem.dtype == "float32" and tier in planner.TIERS
        inputs, upstream = check.example(problem, torch.Generator().manual_seed(0))
        with only(tier, **geometry or {}):
            program = next(backend.programs(problem, self.device, tf32))
        assert f"CUDA {tier} tier" in program.description
        assert program.persistent == (tier != "step")
        found, expected = (
            check.answers(problem, program, self.device, inputs, upstream),
            check.expected(problem, inputs, upstream),
        )
        for name, tensor in expected.items():
            compare.assert_close(
                name, found[name], tensor, compare.TOLERANCES["tf32" if tf32 else getattr(torch, problem.dtype)]
            )

    def require(self, tier):
        oldest = {"scan": (7, 5), "step": (7, 5), "block": (8, 0), "grid": (8, 0), "cluster": (9, 0)}[tier]
        if self.real and torch.cuda.get_device_capability() < oldest:
            pytest.skip(f"this GPU has no {tier} tier")


class Gpu(Target):
    device, real = torch.device("cuda"), True


class Emulated(Target, Emulation):
    device, real = torch.device("cpu"), False

    def __init__(self):
        super().__init__(checks=THOROUGH)
