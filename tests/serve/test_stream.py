"""A stream gives the whole sequence's result, however it is fed and whatever goes on beside it."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import rnnfast
from rnnfast import zoo

EXACTLY = {"rtol": 0, "atol": 0}


@pytest.fixture
def frozen():
    return rnnfast.freeze(nn.LSTM(13, 37, 2), "int8")


@pytest.mark.parametrize("weights", ["float32", "int8"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(13, 40, 2, proj_size=11),
        lambda: nn.GRU(13, 37, 3, batch_first=True),
        lambda: zoo.SLSTM(13, 36, heads=3),
    ],
)
def test_any_pieces_give_the_whole(make, weights):
    frozen = rnnfast.freeze(make(), weights)
    axis, stream, sizes = int(frozen.batch_first), frozen.stream(3), [1, 3, 0, 1, 900, 3, 2]
    x = torch.randn(sum(sizes), 3, 13).transpose(0, axis)
    found = []
    for k, piece in enumerate(x.split(sizes, axis)):
        frames = piece.squeeze(axis)
        y = stream(frames.numpy() if k % 2 else frames)
        assert type(y) is (np.ndarray if k % 2 else torch.Tensor)
        found.append(torch.as_tensor(y) if y.ndim == 3 else torch.as_tensor(y).unsqueeze(axis))
    torch.testing.assert_close(
        (torch.cat(found, axis), stream.state), frozen(x), **EXACTLY if weights == "int8" else {}
    )


@pytest.mark.parametrize("packed", [True, False])
def test_a_cell_streams(packed, monkeypatch):
    traits = rnnfast.backends.BACKENDS["cpu"]._replace(freezes=packed)  # otherwise as on a GPU
    monkeypatch.setitem(rnnfast.backends.BACKENDS, "cpu", traits)
    cell, x, state = nn.LSTMCell(13, 37).requires_grad_(False), torch.randn(4, 1, 13), None
    expected = torch.stack([(state := cell(frame, state))[0] for frame in x])
    stream = rnnfast.freeze(cell).stream()
    torch.testing.assert_close(stream(x[:2]), expected[:2])
    torch.testing.assert_close(stream(x[2].numpy()), expected[2].numpy())
    torch.testing.assert_close(stream(x[3, 0]), expected[3, 0])
    torch.testing.assert_close(stream.state, state)


def test_results_have_the_dtype_of_the_frames(frozen):
    x = torch.randn(2, 13).bfloat16().float()
    expected = frozen.stream(2)(x)
    for frames in (x.double(), x.bfloat16(), x.numpy().astype(">f8"), np.asfortranarray(x.numpy())):
        y = frozen.stream(2)(frames)
        assert y.dtype == frames.dtype
        assert y.tolist() == (expected.bfloat16() if y.dtype is torch.bfloat16 else expected).tolist()


@pytest.mark.parametrize(
    ("rows", "chosen"),
    [
        (None, [0, 1, 2]),
        (1, [1]),
        ((0, -1), [0, 2]),
        ([], []),
        (torch.tensor([False, True, True]), [1, 2]),
        (np.array([2]), [2]),
    ],
)
def test_reset(frozen, rows, chosen):
    stream, x, reset = frozen.stream(3), torch.randn(6, 3, 13), torch.zeros(6, 3, dtype=torch.bool)
    reset[4, chosen] = True
    stream(x[:4])
    stream.reset(rows)
    torch.testing.assert_close(stream(x[4:]), frozen(x, reset=reset)[0][4:], **EXACTLY)


def test_the_state_is_a_copy_and_can_be_set(frozen):
    stream, other, x = frozen.stream(3), frozen.stream(3), torch.randn(2, 3, 13)
    stream(x[0])
    state, twins = stream.state, [copy.copy(stream), pickle.loads(pickle.dumps(stream))]
    y = stream(x[1])
    other.state = state
    for twin in (other, *twins):
        torch.testing.assert_close(twin(x[1]), y, **EXACTLY)


def test_a_row_never_depends_on_the_others(frozen):
    x = torch.randn(20, 7, 13)
    x[:, 1] *= 1e6
    x[5, 2, 12], x[5, 3, 0], x[:, 4], x[:, 5] = torch.nan, torch.inf, 0, 1e-40
    together = frozen.stream(7)(x)
    alone = torch.stack([frozen.stream()(x[:, row, None])[:, 0] for row in range(7)], 1)
    torch.testing.assert_close(together, alone, equal_nan=True, **EXACTLY)
    assert together.isnan().all(2).sum(0).tolist() == together.isnan().any(2).sum(0).tolist() == [0, 0, 15, 15, 0, 0, 0]


def test_streams_of_one_layer_on_many_threads():
    frozen, x = rnnfast.freeze(nn.LSTM(200, 400, 2), "int8"), torch.randn(6, 40, 2, 200)

    def serve(sequence):
        return torch.stack([*map(frozen.stream(2), sequence)])

    with ThreadPoolExecutor(6) as pool:
        torch.testing.assert_close([*pool.map(serve, x)], [frozen(sequence)[0] for sequence in x], **EXACTLY)


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda s: s(torch.zeros(1, 13)), ValueError, r"shape \(2, 13\) or \(T, 2, 13\), but have \(1, 13\)"),
        (lambda s: s(np.zeros((2, 1), np.float32)), ValueError, "should have shape"),
        (lambda s: s(torch.zeros(13)), ValueError, "should have shape"),
        (lambda s: s(torch.zeros(1, 1, 2, 13)), ValueError, "should have shape"),
        (lambda s: s(np.zeros((2, 13), np.int16)), TypeError, "ndarray of int16"),
        (lambda s: s([[0.0] * 13] * 2), TypeError, "but got list"),
        (lambda s: s(torch.zeros(2, 13, requires_grad=True)), RuntimeError, "no gradients"),
        (lambda s: torch.jit.trace(lambda x: s(x), torch.zeros(2, 13)), RuntimeError, "cannot hold a stream's state"),
        (lambda s: s.reset([0, 2]), IndexError, "out of bounds"),
        (lambda s: setattr(s, "state", torch.zeros(2, 2, 37)), ValueError, r"\(2, 2, 37\) and \(2, 2, 37\)"),
        (lambda s: rnnfast.freeze(nn.GRU(13, 37)).stream(0), ValueError, "at least 1"),
        (lambda s: rnnfast.freeze(nn.GRU(13, 37, bidirectional=True)).stream(), ValueError, "bidirectional"),
    ],
)
def test_an_error_leaves_the_state_alone(frozen, act, error, message):
    stream = frozen.stream(2)
    stream(torch.randn(2, 13))
    before = stream.state
    with pytest.raises(error, match=message):
        act(stream)
    torch.testing.assert_close(stream.state, before, **EXACTLY)
