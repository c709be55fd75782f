"""Geometries drawn from all that the planner could choose, and those that it does choose for the largest layers.

Each case compiles three kernels, so they run only under RNNFAST_THOROUGH=1.
"""

import random
from unittest import mock

import pytest
import torch

from rnnfast_kernels.cuda.plan import planner

from .targets import thorough


@pytest.mark.parametrize("seed", [*map(thorough, range(30))])
def test_a_drawn_geometry(target, seed):
    rng, tier, real = random.Random(seed), ("grid", "cluster", "block")[seed % 3], planner.ranked
    kind, dtype = rng.choice(["lstm", "gru", "rnn"]), rng.choice([torch.float32, torch.float16, torch.bfloat16])
    inputs, hidden = rng.randint(1, 64), rng.randint(1, 96) if tier == "block" else rng.randint(33, 160)
    if not target.real:
        target.become(seed=seed % 2, sm_count=12)

    def drawn(problem, limits, backward):
        found = sorted(g for g in real(problem, limits, backward) if g.tier == tier)
        return [random.Random(seed).choice(found)]

    layer = target.layer(kind, inputs, hidden, dtype=dtype)
    with mock.patch.object(planner, "ranked", drawn):
        target.check(tier, layer, *target.inputs(layer, 3, rng.randint(1, 28)))


@pytest.mark.parametrize(
    ("kind", "dtype", "hidden", "tier"),
    [
        thorough("lstm", torch.float32, 1024, "grid"),
        thorough("gru", torch.float16, 768, "grid"),
        thorough("lstm", torch.bfloat16, 512, "cluster"),
    ],
    ids=str,
)
def test_the_largest_layers(target, kind, dtype, hidden, tier):
    if not target.real:
        target.checks = False  # which would take twice the threads
    layer = target.layer(kind, 65, hidden, dtype=dtype)
    target.check(tier, layer, *target.inputs(layer, 2, 3))
