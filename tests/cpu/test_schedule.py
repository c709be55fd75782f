"""Every schedule gives the reference's answers, however the work is divided."""

import random

import pytest
import torch

import rnnfast
from rnnfast_kernels.cpu.plan import launch
from rnnfast_kernels.cpu.plan.partition import Partition
from tests.cases import CLASSES, draw_case, random_state
from tests.compare import check_layer, results

pytestmark = pytest.mark.usefixtures("fences")


def random_partition(seed):
    def choose(problem):
        rng = random.Random(seed)
        groups = min(problem.batch, rng.choice((1, 1, 2, 3)))
        blocks = groups * min(problem.batch // groups, rng.choice((1, 2, 3)))
        team = rng.choice((1, 2, 2, 3))
        if rng.random() < 0.25:
            return Partition(1, team, 1, problem.steps, unpacked=True, threaded=True)
        return Partition(groups, team, blocks, rng.choice((1, 2, 4, 64)), unpacked=False, threaded=True)

    return choose


@pytest.mark.parametrize("seed", range(200))
def test_any_options_under_any_partition(seed, force):
    force(random_partition(seed))
    layer, x, hx, options = draw_case(seed, packed=seed % 2)
    check_layer(layer, x, hx, **options)


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize(
    "shape", [(1, 1, 64, 128), (40, 1, 40, 256), (15, 200, 5, 250), (3, 7, 530, 515), (300, 5, 1, 1)]
)
def test_planned_partitions(kind, shape):
    steps, batch, inputs, hidden = shape
    layer = CLASSES[kind](inputs, hidden)
    check_layer(layer, torch.randn(steps, batch, inputs), random_state(layer, batch))


@pytest.mark.parametrize("patience", [0, 30])
@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_team_that_loses_members_gives_the_same_bits(count, patience, force, monkeypatch):
    layer, x = rnnfast.LSTM(6, 90, layer_norm=True), torch.randn(50, 3, 6)
    force(lambda _: Partition(1, 5, 1, 8, False, False))
    alone = results(layer, x)
    monkeypatch.setattr(launch, "patience", lambda *_: patience)
    force(lambda _: Partition(1, 5, 1, 8, False, True), count)
    for name, tensor in results(layer, x).items():
        assert torch.equal(tensor, alone[name]), name
