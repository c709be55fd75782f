import os

import pytest
import torch

from rnnfast import engine

os.environ["RNNFAST_STRICT"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _no_plans():
    """A plan outlives whatever a test patched to get it."""
    yield
    engine.forget()
