"""Steps written in torch, through `rnnfast.scan`, on the tier that each should reach."""

import pytest
import torch

from rnnfast import zoo

from .targets import thorough


@pytest.fixture
def tf32():
    """A step's own products would follow this setting, so its fused ones do."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize(
    ("tier", "name", "options"),
    [
        ("block", "LiGRU", {}),
        thorough("block", "SLSTM", {"heads": 2}),
        thorough("cluster", "PeepholeLSTM", {}),
        thorough("scan", "MinGRU", {}),
        thorough("scan", "MinLSTM", {}),
        thorough("scan", "IndRNN", {}),
    ],
    ids=str,
)
@pytest.mark.usefixtures("tf32")
def test_the_zoo(target, tier, name, options):
    layer = getattr(zoo, name)(5, 40, bidirectional=True, device=target.device, **options)
    if name == "LiGRU":  # well clear of the kink, where TF32's rounding would change a gradient outright
        for cell in layer.cells:
            cell.norm.bias.data[40:] = torch.tensor([8.0, -24.0]).repeat(20)
            cell.hh.weight.data /= 4
    x, mask = torch.randn(6, 3, 5, device=target.device), torch.rand(6, 3, device=target.device) > 0.2
    x[~mask] = torch.nan
    target.check(tier, layer, x, mask=mask)
