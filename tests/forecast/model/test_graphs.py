"""Without a GPU: that what is captured can be, and the order of warm-up, capture and replay. With one: the rest."""

from contextlib import nullcontext
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rnnfast.forecast.model import graphs
from rnnfast.forecast.model.train import Trainer
from tests.forecast.samples import default, small, waves

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        plain = [repr(argument) for argument in args if isinstance(argument, int | float)]
        shapes = [argument.shape for argument in args if isinstance(argument, torch.Tensor)]
        self.calls.append((operation, plain, shapes))
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize(
    "settings", [{}, {"teacher_forcing": True, "joint": True, "scaling": "global", "gap": 1}, None]
)
def test_steps_and_rollouts_repeat_the_same_operations_and_read_nothing_back(settings):
    data = waves().assign(x=np.arange(200.0), z=np.arange(200.0) % 3)
    data.iloc[9, 0] = np.nan
    data.iloc[19, 0] = 0
    if settings is None:  # tuning
        fitted = default(future_covariates="z", batch_size=8).fit(data[["a", "z"]]).fitted
        windows, fitted.network.fused = fitted.windows(fitted.panel, None), False
        origins = windows.origins()[-8:]
        trainer = Trainer(
            fitted.network, lambda: windows.gather(origins.take(torch.randint(8, (8,)))), windows.settings
        )
    else:
        trainer = small(past_covariates="x", future_covariates="z", **settings).trainer(data, fused=False)
    batch = trainer.draw()
    trainer.step()
    for function in [trainer.step] + [lambda: batch.predict(trainer.network, 1)] * (settings is not None):
        with Recording() as first:
            function()
        with Recording() as second:
            function()
        assert first.calls == second.calls
        operations = {operation for operation, *_ in first.calls}
        waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert not [operation for operation in operations if waiting & set(operation.tags)]
        assert torch.ops.aten.lift_fresh.default not in operations  # a tensor made from the host's memory
        assert any(torch.Tag.nondeterministic_seeded in operation.tags for operation in operations)


@pytest.fixture
def cuda(monkeypatch):
    fake = MagicMock()
    fake.device = fake.stream = fake.graph = lambda *args, **options: nullcontext()
    monkeypatch.setattr(graphs, "torch", MagicMock(cuda=fake))
    return fake


def test_warms_up_then_captures_once_and_replays(cuda):
    function = MagicMock(side_effect=range(99))
    replay = graphs.replayed(function, torch.device("cuda"))
    assert [replay() for _ in range(7)] == [0, 1, 2, 3, 3, 3, 3]
    assert cuda.CUDAGraph().replay.call_count == 4
    assert graphs.replayed(function, torch.device("cuda"), calls=5) is function


def test_runs_eagerly_once_capture_has_failed(cuda):
    replay = graphs.replayed(
        MagicMock(side_effect=[0, 1, 2, RuntimeError("not permitted"), 3, 4]), torch.device("cuda")
    )
    with pytest.warns(RuntimeWarning, match="running eagerly.*not permitted"):
        assert [replay() for _ in range(5)] == [0, 1, 2, 3, 4]
    assert not cuda.CUDAGraph().replay.called


@pytest.mark.gpu
@needs_gpu
def test_each_replay_draws_fresh_windows_and_masks():
    trainer = small(device="cuda", dropout=0.3, learning_rate=1e-12).trainer(waves())
    assert len({trainer.step().item() for _ in range(10)}) == 10
    assert trainer._replay.graph is not None
    history = trainer.draw()
    with torch.no_grad():
        rollout = graphs.Replay(
            lambda: trainer.network(history.history, 4, **history.covariates), history.history.device
        )
        assert len({rollout()[0].sum().item() for _ in range(10)}) == 10
    assert rollout.graph is not None


@pytest.mark.gpu
@needs_gpu
def test_random_numbers_survive_a_capture_that_fails():
    replay = graphs.Replay(lambda: torch.rand((), device="cuda").item(), torch.device("cuda"))
    with pytest.warns(RuntimeWarning, match="running eagerly"):
        assert len({replay() for _ in range(8)}) == 8
