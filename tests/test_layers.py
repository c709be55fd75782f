"""The layers against torch's own, in every form of call that torch accepts."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._pytree import tree_leaves, tree_map

import rnnfast
from rnnfast.engine import route
from tests.cases import KINDS, pair, random_state
from tests.compare import TOLERANCES, assert_close, assert_same_results, check_layer, results

pytestmark = pytest.mark.parametrize("kind", KINDS)


def assert_fused(layer, *args, **options):
    assert all(line.startswith("CPU kernel") for line in rnnfast.explain(layer, *args, **options).splitlines())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("bidirectional", "batch_first", "bias"), list(itertools.product([False, True], repeat=3)))
def test_matches_torch(kind, bidirectional, batch_first, bias, dtype):
    settings = {"bidirectional": bidirectional, "batch_first": batch_first, "bias": bias}
    ours, theirs = pair(kind, 5, 19, num_layers=3, dropout=0.3, dtype=dtype, **settings)
    x = torch.randn((7, 11, 5) if batch_first else (11, 7, 5), dtype=dtype)
    assert_fused(ours, x)
    for hx in (None, random_state(ours, 7)):
        assert_same_results(ours, theirs, x, hx)
    assert ours(x)[0].stride() == theirs(x)[0].stride()


def test_seeded_initialisation_and_state_dict(kind):
    ours, theirs = pair(kind, 3, 4, num_layers=2, bidirectional=True)
    assert isinstance(ours, type(theirs))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict(), strict=True)
    theirs.load_state_dict(ours.state_dict(), strict=True)


@pytest.mark.parametrize("batch_first", [False, True])
def test_unbatched(kind, batch_first):
    ours, theirs = pair(kind, 5, 6, num_layers=2, bidirectional=True, batch_first=batch_first)
    assert_same_results(ours, theirs, torch.randn(9, 5), tree_map(lambda h: h[:, 0], random_state(ours, 1)))


@pytest.mark.parametrize("lengths", [[9, 9, 4, 2, 1], [2, 9, 1, 4, 9], [1]])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_packed(kind, lengths, bidirectional):
    ours, theirs = pair(kind, 3, 20, num_layers=2, dropout=0.4, bidirectional=bidirectional)
    in_order = lengths == sorted(lengths, reverse=True)
    x = pack_padded_sequence(torch.randn(9, len(lengths), 3), lengths, enforce_sorted=in_order)
    assert_fused(ours, x)
    assert_same_results(ours, theirs, x, random_state(ours, len(lengths)))
    torch.testing.assert_close(ours(x)[0][1:], theirs(x)[0][1:])


def test_strided_and_expanded_tensors(kind):
    ours, theirs = pair(kind, 6, 10)
    for layer in (ours, theirs):
        layer.weight_hh_l0 = nn.Parameter(layer.weight_hh_l0.T.contiguous().T)
    hx = tree_map(lambda h: h.expand(1, 4, 10), random_state(ours, 1))
    for x in (
        torch.randn(6, 4, 5).permute(2, 1, 0),
        torch.randn(10, 4, 9)[::2, :, 1:7],
        torch.randn(6).expand(5, 4, 6),
    ):
        assert_same_results(ours, theirs, x, hx)


def test_loss_on_any_subset_of_the_outputs(kind):
    ours, theirs = pair(kind, 3, 5, num_layers=2)
    x = torch.randn(4, 2, 3)
    for index in range(len(tree_leaves(ours(x)))):
        got, expected = (
            torch.autograd.grad(tree_leaves(m(x))[index].sum(), list(m.parameters())) for m in (ours, theirs)
        )
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("frozen", ["weight_ih_l0", "bias", "_l0", "_l"])
def test_frozen_weights(kind, frozen):
    ours, theirs = pair(kind, 3, 5, num_layers=2)
    for name, parameter in (*ours.named_parameters(), *theirs.named_parameters()):
        parameter.requires_grad_(frozen not in name)
    assert_same_results(ours, theirs, torch.randn(4, 2, 3))


def test_outputs_may_be_changed_in_place(kind):
    ours, theirs = pair(kind, 3, 5)
    x = torch.randn(4, 2, 3)
    ours(x)[0].relu_().sum().backward()
    theirs(x)[0].relu().sum().backward()
    torch.testing.assert_close(ours.weight_hh_l0.grad, theirs.weight_hh_l0.grad)


def test_empty_batch(kind):
    ours, theirs = pair(kind, 3, 5, bidirectional=True)
    assert_same_results(ours, theirs, torch.randn(4, 0, 3))


def test_a_hundred_thousand_steps(kind):
    ours, theirs = pair(kind, 2, 4, dtype=torch.float64)
    x = torch.randn(100_000, 1, 2, dtype=torch.float64, requires_grad=True)
    output = ours(x)[0]
    output[-1].sum().backward()
    # These layers forget, so the last steps decide the last output.
    tail = x[-400:].detach().requires_grad_()
    expected = theirs(tail)[0][-1]
    expected.sum().backward()
    torch.testing.assert_close(output[-1], expected)
    torch.testing.assert_close(x.grad[-400:], tail.grad)


def test_nan_stays_in_its_row_and_inf_saturates(kind):
    ours, theirs = pair(kind, 3, 21, bidirectional=True)
    x = torch.randn(5, 9, 3)
    x[2, 1, 0], x[1, 4, 2], x[3, 5, 1] = torch.nan, torch.inf, -torch.inf
    got, expected = results(ours, x), results(theirs.double(), x.double())
    clean = torch.arange(9) != 1
    assert torch.equal(got["output"].isnan(), expected["output"].isnan())
    for name in ("output", "gradient of x"):
        assert_close(name, got[name][:, clean], expected[name][:, clean], TOLERANCES[torch.float32])


def test_same_seed_same_bits(kind):
    layer, x = pair(kind, 30, 100, num_layers=2, dropout=0.2)[0], torch.randn(20, 150, 30)
    torch.testing.assert_close(results(layer, x), results(layer, x), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bits(kind, dtype):
    layer, x = pair(kind, 5, 19, num_layers=2, dtype=dtype)[0], torch.randn(6, 3, 5, dtype=dtype)
    assert_fused(layer, x)
    check_layer(layer, x, random_state(layer, 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_one_step_on_sixteen_bit_weights_goes_to_torch_unless_an_option_forbids(kind, dtype):
    (ours, theirs), x = pair(kind, 5, 19, dtype=dtype), torch.randn(1, 3, 5, dtype=dtype)
    assert rnnfast.explain(ours, x).startswith("torch, because widening")
    assert_same_results(ours, theirs, x)
    assert_fused(ours, x, lengths=[1, 0, 1])


@pytest.mark.parametrize("gain", [0, 1])
def test_large_bfloat16_goes_to_torch_only_with_instructions_for_it(kind, gain, monkeypatch):
    monkeypatch.setattr(route, "_hardware_gain", lambda _: gain)
    layer, x = pair(kind, 400, 400, dtype=torch.bfloat16)[0], torch.randn(3, 40, 400, dtype=torch.bfloat16)
    with torch.no_grad():
        assert rnnfast.explain(layer, x).startswith("torch, because this processor" if gain else "CPU kernel")


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("packed", [False, True])
def test_autocast(kind, packed, input_dtype):
    ours, theirs = pair(kind, 5, 19, num_layers=2)
    x = torch.randn(6, 3, 5).to(input_dtype)
    x = pack_padded_sequence(x, [6, 4, 1]) if packed else x
    with torch.autocast("cpu", torch.bfloat16):
        assert_fused(ours, x)
        got = results(ours, x)
    # Which dtype torch returns depends on the processor's bfloat16 support, so the rule is stated here.
    lowered = kind == "RNN" or (kind == "LSTM" and not packed)
    assert got["output"].dtype == (torch.bfloat16 if lowered else input_dtype)
    for name, expected in results(theirs, x.float()).items():
        assert_close(name, got[name], expected, TOLERANCES[torch.bfloat16])


def test_other_devices_and_dtypes_go_to_torch(kind):
    ours, _ = pair(kind, 3, 5, device="meta")
    x = torch.empty(4, 2, 3, device="meta")
    assert ours(x)[0].shape == (4, 2, 5)
    assert rnnfast.explain(ours, x) == "torch, because there are no kernels for meta tensors"

    ours, theirs = pair(kind, 3, 5, dtype=torch.complex64)
    x = torch.randn(4, 2, 3, dtype=torch.complex64)
    torch.testing.assert_close(ours(x), theirs(x))
    assert rnnfast.explain(ours, x) == "torch, because there are no kernels for torch.complex64"


def test_default_device_does_not_move_the_work(kind):
    ours, theirs = pair(kind, 3, 5)
    x = pack_padded_sequence(torch.randn(4, 2, 3), [4, 2])
    with torch.device("meta"):
        output = ours(x)[0].data
    torch.testing.assert_close(output, theirs(x)[0].data)


BAD_CALLS = {
    "input_size": lambda x, hx: (x[..., :2], hx),
    "2D or 3D": lambda x, hx: (x[None], hx),
    "sequence length": lambda x, hx: (x[:0], hx),
    "dtype": lambda x, hx: (x.double(), None),
    r"size \(2, 3, 5\), got \[2, 2, 5\]": lambda x, hx: (x, tree_map(lambda h: h[:, :2], hx)),
    r"size \(2, 3, 5\), got \[1, 3, 5\]": lambda x, hx: (x, tree_map(lambda h: h[:1], hx)),
    "should also be 3-D": lambda x, hx: (x, tree_map(lambda h: h[0], hx)),
    "should also be 2-D": lambda x, hx: (x[:, 0], hx),
    "input's dtype": lambda x, hx: (x, tree_map(torch.Tensor.double, hx)),
}


@pytest.mark.parametrize("cause", BAD_CALLS)
def test_bad_calls_raise_what_torch_raises(kind, cause):
    ours, theirs = pair(kind, 4, 5, num_layers=2)
    arguments = BAD_CALLS[cause](torch.randn(6, 3, 4), random_state(ours, 3))
    with pytest.raises((RuntimeError, ValueError)) as expected:
        theirs(*arguments)
    with pytest.raises(expected.type, match=cause):
        ours(*arguments)


@pytest.mark.parametrize(
    ("rows", "batch_sizes", "cause"),
    [
        (5, [3, 3], "add up"),
        (7, [3, 3], "add up"),
        (5, [2, 3], "never grow"),
        (3, [3, 0], "positive"),
        (0, [], "non-empty"),
    ],
)
def test_malformed_packed_input(kind, rows, batch_sizes, cause):
    with pytest.raises(RuntimeError, match=cause):
        pair(kind, 4, 5)[0](PackedSequence(torch.randn(rows, 4), torch.tensor(batch_sizes, dtype=torch.int64)))


def test_packed_input_with_the_wrong_state_or_width(kind):
    layer, x = pair(kind, 4, 5)[0], pack_padded_sequence(torch.randn(3, 2, 4), [3, 1])
    with pytest.raises(RuntimeError, match="Expected hidden"):
        layer(x, random_state(layer, 3))
    with pytest.raises(RuntimeError, match="input_size"):
        layer(x._replace(data=x.data[:, :3]))


def test_a_weight_of_the_wrong_shape(kind):
    layer, x = pair(kind, 4, 5)[0], torch.randn(3, 2, 4)
    layer(x)
    layer.bias_hh_l0.data = layer.bias_hh_l0.data[:-1]
    with pytest.raises(RuntimeError, match="bias_hh of layer 0"):
        layer(x)


def test_functional_is_the_layer(kind):
    layer = pair(kind, 3, 5, num_layers=2, bidirectional=True, batch_first=True, dropout=0.5)[0]
    x, settings = torch.randn(2, 4, 3), {"bidirectional": True, "batch_first": True, "dropout": 0.5, "training": True}
    torch.manual_seed(1)
    got = getattr(rnnfast.functional, kind.lower())(x, None, layer.all_weights, **settings)
    torch.manual_seed(1)
    torch.testing.assert_close(got, layer(x), rtol=0, atol=0)
