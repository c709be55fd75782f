import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from pandas.testing import assert_frame_equal

from rnnfast.forecast import Forecaster, ModelFileError, Seq2Seq, store
from tests.forecast.samples import default, small, walks, waves

# Never make these again: they stand for the files that users have. The model was fitted on `with_covariates()`.
VERSION_1 = Path(__file__).parent / "saved" / "version-1.model"


def with_covariates():
    """Four rows past the last value hold the future covariate."""
    data = waves(104, period=7).assign(x=np.cos(np.arange(104)), offer=np.where(np.arange(104) % 5, "no", "yes"))
    data.iloc[[20, 97, 100, 101, 102, 103], :2] = np.nan
    return data


def with_zeros():
    """What the files of version 2 were fitted on."""
    return with_covariates().assign(b=lambda rows: rows["b"] * (np.arange(104) % 3 == 0))


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (with_covariates(), {"past_covariates": "x", "future_covariates": "offer"}),
        (walks(80, 3), {"joint": True, "scaling": "global", "gap": 2}),
        (waves(80).set_axis(pd.date_range("2021-03-25", periods=80, freq="h", tz="Europe/Paris")), {}),
        (waves(80).set_axis(pd.bdate_range("2021-03-01", periods=80)).assign(c=lambda rows: rows["a"][-5:]), {}),
    ],
)
def test_a_loaded_model_forecasts_the_same(tmp_path, data, settings):
    model = small(**settings).fit(data, max_steps=3)
    model.save(tmp_path / "m")
    loaded = Forecaster.load(tmp_path / "m", device="cpu")
    assert (loaded.settings, loaded.fitted.checks) == (model.settings, model.fitted.checks)
    for given in None, data:
        assert_frame_equal(loaded.predict(given, samples=3), model.predict(samples=3), check_exact=True)
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


@pytest.mark.parametrize("values", [[3.0, 4.0], [-5.0, *[1.0, 0.0, 2.0] * 20]])
def test_a_loaded_pretrained_model_forecasts_the_same(tmp_path, values):
    """The one value below zero is older than what the file keeps."""
    model = default(history=30, holidays="US").fit(pd.Series(values, pd.date_range("2021-05", periods=len(values))))
    model.save(tmp_path / "m")
    loaded = Forecaster.load(tmp_path / "m", device="cpu")
    assert (loaded.settings, loaded.method) == (model.settings, model.method)
    assert_frame_equal(loaded.predict(), model.predict(), check_exact=True)


@pytest.mark.parametrize("saved_again", [False, True])
def test_format_version_1_still_forecasts_the_same(monkeypatch, tmp_path, saved_again):
    model = Forecaster.load(VERSION_1, device="cpu")
    if saved_again:
        model.save(tmp_path / "m")
        model = Forecaster.load(tmp_path / "m", device="cpu")
    monkeypatch.setattr(Seq2Seq, "train", lambda network, mode=True: network)  # how masks are drawn may change
    expected = pd.read_csv(VERSION_1.with_suffix(".csv"), parse_dates=["ds"])
    expected["forecast-median"] = expected["forecast"]
    for data in None, with_covariates():
        assert_frame_equal(model.predict(data, samples=1), expected, check_dtype=False, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["pretrained", "new"])
def test_format_version_2_still_forecasts_the_same(monkeypatch, name):
    model = Forecaster.load(path := VERSION_1.with_stem(f"version-2-{name}"), device="cpu")
    monkeypatch.setattr(Seq2Seq, "train", lambda network, mode=True: network)
    expected = pd.read_csv(path.with_suffix(".csv"), parse_dates=["ds"])
    for data in None, with_zeros()[["a", "b", *model.covariates.names]]:
        assert_frame_equal(model.predict(data, samples=1), expected, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b'horizon\\": 4', b'horizon\\": 5'), "checksum"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"3"'), "format version 3.*upgrade"),
        (lambda data: safetensors.numpy.save({"w": np.ones(2)}), "not a saved rnnfast forecaster"),
    ],
)
def test_a_spoiled_file_gets_a_clear_error(tmp_path, spoil, message):
    (tmp_path / "m").write_bytes(spoil(VERSION_1.read_bytes()))
    with pytest.raises(ModelFileError, match=message):
        Forecaster.load(tmp_path / "m")


def test_a_failed_save_leaves_only_the_earlier_file(tmp_path, monkeypatch):
    model, path = Forecaster.load(VERSION_1), tmp_path / "m"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(store.safetensors.numpy, "save", lambda *_: Path("/nowhere/at/all").read_bytes())
    with pytest.raises(OSError, match=r"/m'$"):
        model.save(path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"m": b"earlier"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_kill_during_a_save_leaves_the_earlier_file_whole(tmp_path):
    """The limit on file size makes the kernel kill the process partway through its write."""
    script = """if True:
        import resource, signal, sys
        from rnnfast.forecast import Forecaster
        model = Forecaster.load(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        model.save(sys.argv[1])
    """
    path = tmp_path / "m"
    path.write_bytes(VERSION_1.read_bytes())
    assert subprocess.run([sys.executable, "-B", "-c", script, path], check=False).returncode == -signal.SIGXFSZ
    assert [draft.stat().st_size for draft in tmp_path.glob(".*.part")] == [2000]
    assert path.read_bytes() == VERSION_1.read_bytes()
