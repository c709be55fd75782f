import gc

import pytest
import torch

from rnnfast.engine import race

from .targets import Emulated, Gpu


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


@pytest.fixture(autouse=True)
def _quick_collections():
    """Numba keeps millions of objects for each kernel that it compiles, which every full collection would visit."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def emulated():
    with Emulated().running() as target:
        yield target


@pytest.fixture
def gpu(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    monkeypatch.setattr(race, "winner", lambda *contest: 0)  # these tests are of our kernels, whoever is faster
    return Gpu()


@pytest.fixture
def target(request):
    """Runs a test in the emulator and, where there is one, on the GPU."""
    return request.getfixturevalue("emulated" if request.param == "emulator" else "gpu")


@pytest.fixture
def true_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RNNFAST_CACHE_DIR", str(tmp_path))
    return tmp_path
