import numpy as np
import safetensors.torch
import torch
from torch.utils._pytree import tree_leaves

from rnnfast.forecast.model import pretrained
from rnnfast.forecast.model.pretrained.decompose import decompose
from rnnfast.forecast.pretraining import __main__ as command
from rnnfast.forecast.pretraining.simulate import KINDS


def test_every_kind_gives_finite_windows():
    rng = np.random.default_rng(0)
    for kind in KINDS * 3:
        assert all(tensor.isfinite().all() for tensor in tree_leaves(command.windows(rng, kind, 8))), kind


def test_the_command_repeats_and_writes_weights_like_those_shipped(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "POOL", 64)
    monkeypatch.setattr(command, "BATCH_SIZE", 8)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    for name in "ab":
        command.main([str(tmp_path / name), "--steps", "3"])
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    made, shipped = (safetensors.torch.load_file(path) for path in (tmp_path / "a", pretrained.WEIGHTS))
    assert {name: made[name].shape for name in made} == {name: shipped[name].shape for name in shipped}
    assert made["head.weight"].any()
    assert pretrained.WEIGHTS.stat().st_size < 3e6


def test_a_window_comes_apart_into_its_seasons_and_its_covariates_effect():
    generator, times = torch.Generator().manual_seed(0), torch.arange(-280, 0)
    short, long = torch.randn(4, generator=generator) * 10, 10 * torch.sin(2 * torch.pi * torch.arange(35) / 35)
    flags = (torch.rand(1, 280, 2, generator=generator) < 0.1).float()
    values = short[times % 4] + long[times % 35] + 0.1 * times - 30 * flags[..., 0]
    values += 0.3 * torch.randn(280, generator=generator)
    weight = (torch.rand(1, 280, generator=generator) > 0.1).float()
    parts = decompose(values * weight, weight, flags, (4, 35), robust=True)
    torch.testing.assert_close(parts.slopes[0], torch.tensor([-30.0, 0]), atol=1.5, rtol=0)  # the seasons are its noise
    for season, truth in (parts.short, short - short.mean()), (parts.long, long):
        torch.testing.assert_close(season.at(torch.arange(len(truth))[None]).smooth[0], truth, atol=1, rtol=0)
