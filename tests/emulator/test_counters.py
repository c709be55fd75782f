"""Counts that can be worked out by hand."""

import pytest
import torch

from emulator import run

from .samples import sample


@pytest.mark.parametrize(("stride", "ways", "sectors"), [(1, 1, 4), (2, 2, 8), (3, 1, 12), (32, 32, 32)])
def test_strided_accesses(stride, ways, sectors):
    counters = run(sample("faults"), torch.zeros(1024), torch.zeros(32), stride, 0, name="strided")
    assert (counters.shared_wavefronts, counters.bank_conflicts) == (2 * ways, 2 * (ways - 1))
    assert (counters.global_sectors, counters.minimum_sectors) == (sectors + 4, 8)


@pytest.mark.parametrize("seed", [0, 1])
def test_two_launches_differ_by_one_step(seed):
    longer, shorter = (
        run(
            sample("clusters"),
            torch.zeros(256).int(),
            steps,
            0,
            grid=4,
            block=64,
            cluster=4,
            name="all_gather",
            seed=seed,
        )
        for steps in (4, 3)
    )
    step, warps = longer - shorter, 8
    assert step.barriers == warps
    assert step.instructions["st"] == step.instructions["ld"] == 4 * warps
    assert (step.shared_wavefronts, step.bank_conflicts, step.global_sectors) == (8 * warps, 0, 0)
