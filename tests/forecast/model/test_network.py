import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from rnnfast import functional
from rnnfast.forecast import Seq2Seq, gaussian_loss


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def specification(network, history, horizon, target):
    """The network written out a step at a time on torch's own layers, for segment=1 and no dropout."""
    layer = getattr(torch.nn, network.cell.upper())
    encoder, decoder = (layer(network.series, network.encoder.hidden_size, batch_first=True) for _ in range(2))
    encoder.load_state_dict(network.encoder.state_dict())
    decoder.load_state_dict(network.decoder.state_dict())
    e, _ = encoder(history)
    state = network.bridge(e[:, -1])[None]
    state = tuple(part.contiguous() for part in state.chunk(2, dim=2)) if network.cell == "lstm" else state
    previous, outputs = torch.zeros_like(history[:, :1]), []
    for t in range(horizon):
        q, state = decoder(previous, state)
        weights = torch.einsum("bti,ij,bj->bt", e, network.attention.weight, q[:, 0]).softmax(dim=1)
        outputs.append(network.head(torch.cat([q[:, 0], torch.einsum("bt,bti->bi", weights, e)], dim=1)))
        previous = outputs[-1][:, None, : network.series] if target is None else target[:, t : t + 1]
    return torch.stack(outputs, dim=1).chunk(2, dim=2)


@pytest.mark.parametrize("forced", [False, True])
def test_matches_its_specification(forced):
    network = Seq2Seq(3, 10).eval()
    history, target = torch.randn(4, 6, 3), torch.randn(4, 5, 3) if forced else None
    assert_close(network(history, 5, target), specification(network, history, 5, target))


@pytest.mark.parametrize("cell", ["gru", "rnn"])
def test_other_cells_match_it_too(cell):
    network = Seq2Seq(2, 10, cell=cell).eval()
    history = torch.randn(4, 6, 2)
    with torch.no_grad():
        assert_close(network(history, 3), specification(network, history, 3, None))


@pytest.mark.parametrize("forced", [False, True])
def test_torch_baseline_has_the_same_masks_and_gradients(forced):
    ours = Seq2Seq(2, 10, dropout=0.3, segment=3)
    theirs = copy.deepcopy(ours)
    theirs.fused = False
    history, target = torch.randn(5, 10, 2), torch.randn(5, 7, 2)
    results = []
    for network in ours, theirs:
        torch.manual_seed(1)
        loss = gaussian_loss(*network(history, 7, target if forced else None), target).mean()
        results.append((loss, *torch.autograd.grad(loss, list(network.parameters()))))
    assert_close(*results)
    assert all(gradient.any() for gradient in results[0])


def test_baseline_runs_the_operation_of_torchs_layer():
    network = Seq2Seq(fused=False, hidden_size=8)
    with torch.profiler.profile() as profile:
        network(torch.randn(2, 5, 1), 3)
    assert sum(event.name == "aten::lstm" for event in profile.events()) == 1 + 3


def test_one_mask_serves_a_whole_rollout():
    """Forcing a rollout with its own outputs repeats it, which a fresh mask at each step would not."""
    network, history = Seq2Seq(2, 10, dropout=0.5, segment=2), torch.randn(3, 8, 2)
    torch.manual_seed(1)
    free = network(history, 7)
    torch.manual_seed(1)
    assert_close(network(history, 7, free[0]), free)


def test_dropout_is_drawn_once_per_layer_and_only_in_training(monkeypatch):
    rates, drop = [], functional.drop_weights
    monkeypatch.setattr(functional, "drop_weights", lambda weights, p: rates.append(p) or drop(weights, p))
    network = Seq2Seq(1, 8, dropout=0.25)
    network(torch.randn(2, 5, 1), 4)
    network.eval()(torch.randn(2, 5, 1), 4)
    assert rates == [0.25, 0.25]


@pytest.mark.parametrize("segment", [1, 3])
def test_a_forced_step_does_not_see_its_own_target(segment):
    network, history = Seq2Seq(1, 8, segment=segment).eval(), torch.randn(2, 7, 1)
    target = torch.randn(2, 8, 1)
    changed = target.clone()
    changed[:, 3:] += 1
    before, after = (network(history, 8, y)[0] for y in (target, changed))
    assert torch.equal(before[:, : 3 + segment], after[:, : 3 + segment])
    assert (before[:, 3 + segment :] != after[:, 3 + segment :]).all()


def test_predict_adds_the_spread_of_passes_to_their_noise():
    network, history = Seq2Seq(2, 8, dropout=0.3), torch.randn(3, 5, 2)
    torch.manual_seed(1)
    mu, log_tau = map(torch.stack, zip(*(network(history, 4) for _ in range(6)), strict=True))
    torch.manual_seed(1)
    mean, variance = network.eval().predict(history, 4, samples=6)
    assert_close(mean, mu.mean(0))
    assert_close(variance, mu.var(0, correction=0) + (-log_tau).exp().mean(0))
    assert not network.training


def test_loss_is_the_gaussian_likelihood():
    mu, log_tau, y = torch.randn(3, 9, dtype=torch.float64)
    log_density = torch.distributions.Normal(mu, (-log_tau / 2).exp()).log_prob(y)
    assert_close(gaussian_loss(mu, log_tau, y), -2 * log_density - torch.tensor(2 * torch.pi).log())


def test_bad_shapes_are_named():
    with pytest.raises(ValueError, match=r"history must be \(batch, time, 2\)"):
        Seq2Seq(2, 8)(torch.zeros(3, 5), 4)
    with pytest.raises(ValueError, match=r"target must be \(3, 4, 2\)"):
        Seq2Seq(2, 8)(torch.zeros(3, 5, 2), 4, torch.zeros(4, 3, 2))


@pytest.mark.parametrize(
    "wrap",
    [
        torch.inference_mode(),
        lambda network: torch.compile(network, backend="aot_eager"),
        lambda network: lambda *args: checkpoint(network, *args, use_reentrant=False),
        lambda network: lambda history, horizon: torch.func.vjp(lambda x: network(x, horizon), history)[0],
    ],
    ids=["inference_mode", "compile", "checkpoint", "torch.func"],
)
def test_torchs_tools_give_the_same_results(wrap):
    network, history = Seq2Seq(2, 8).eval(), torch.randn(3, 5, 2)
    actual, expected = wrap(network)(history, 3), network(history, 3)
    assert_close(actual, expected)
    if actual[0].requires_grad:
        assert_close(*(torch.autograd.grad(mu.sum(), network.encoder.weight_hh_l0) for mu, _ in (actual, expected)))
