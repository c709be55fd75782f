from statistics import NormalDist

import numpy as np
import pytest
import torch

from rnnfast.forecast.model.distribution import SHARES, SLOPES, Distribution, Spread, compress, expand


def one(centre, slopes, zero=0.0, knee=0.0, floored=False):
    fields = (torch.tensor(field, dtype=torch.float64)[None] for field in (centre, slopes, zero, knee))
    return Distribution(*fields, torch.tensor([floored]))


def test_equal_slopes_are_a_normal_distribution():
    found = one(3, [2] * SLOPES)
    for share in 0.001, 0.2, 0.5, 0.93:
        assert found.quantile(share) == pytest.approx(NormalDist(3, 2).inv_cdf(share))
    np.testing.assert_allclose(found.moments(), [[3], [2]])


@pytest.mark.parametrize("options", [{}, {"floored": True}, {"zero": 0.9, "knee": 5.0, "floored": True}])
def test_moments_are_those_of_the_quantiles(options):
    found, count = one(-0.2, [0.2, 0.3, 0.4, 0.6, 0.9, 1.5], **options), 4000
    values = np.array([found.quantile((index + 0.5) / count)[0] for index in range(count)])
    assert (np.diff(values) >= 0).all()
    assert values.min() >= 0 or not options
    np.testing.assert_allclose(found.moments(), [[values.mean()], [values.std()]], rtol=0.02, atol=0.003)


def test_the_loss_is_least_at_the_true_quantiles():
    target = torch.empty(1, 4000, 1).exponential_(generator=torch.Generator().manual_seed(0))
    outputs = torch.zeros(1, 1, 1, 3 + SLOPES, requires_grad=True)
    optimiser = torch.optim.Rprop([outputs], 0.05)
    for _ in range(80):
        optimiser.zero_grad()
        Spread.of(outputs).pinball(target).mean().backward()
        optimiser.step()
    spread = Spread.of(outputs.detach())
    found = one(spread.median.item(), spread.slopes.flatten().tolist())
    np.testing.assert_allclose([found.quantile(share)[0] for share in SHARES], np.quantile(target, SHARES), atol=0.03)


def test_values_are_compressed_only_below_the_knee():
    values, knee = torch.tensor([0.1, 2, 4, 8, 12.0]), torch.tensor(4.0)
    torch.testing.assert_close(compress(values, knee), torch.tensor([np.log(0.025), np.log(0.5), 0, 1, 2]).float())
    torch.testing.assert_close(expand(compress(values, knee), knee), values)
