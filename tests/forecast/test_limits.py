import tracemalloc

import numpy as np
import pandas as pd
import pytest

from rnnfast.forecast import DataError, limits, read_series
from tests.forecast.samples import small, walks, waves


def peak_bytes(function):
    """Of NumPy's and Python's memory."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def model():
    return small().fit(waves(), max_steps=1)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (lambda model: small().fit(np.broadcast_to(0.0, (10**9, 5))), "values in the data"),
        (lambda model: small().fit(np.broadcast_to(0.0, (2, 100_001))), "series"),
        (lambda model: small(hidden_size=10**5).fit(waves()), "weights in the network"),
        (lambda model: small(hidden_size=10**12).fit(waves()), "values in a training batch"),
        (lambda model: small(batch_size=10**9).fit(waves()), "values in a training batch"),
        (lambda model: small(10**9), "horizon must be at most"),
        (lambda model: model.predict(horizon=10**9), "horizon must be at most"),
        (lambda model: model.predict(samples=10**9), "samples must be at most"),
        (lambda model: model.backtest(waves(12_000), "2021-03-01", horizon=6000), "rows in a result"),
    ],
)
def test_a_job_past_a_limit_is_refused_before_its_memory_is_taken(model, job, message):
    def refused():
        with pytest.raises(ValueError, match=message):
            job(model)

    assert peak_bytes(refused) < 20e6


def test_a_file_past_a_limit_is_refused(tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(limits.LIMITS["bytes in a file"] + 1)
    with pytest.raises(DataError, match="bytes in a file"):
        read_series(tmp_path / "huge.csv")
    (tmp_path / "wide.csv").write_text(("1.5," * 200_000 + "\n") * 2)
    with pytest.raises(DataError, match="200,000 series"):
        read_series(tmp_path / "wide.csv")
    monkeypatch.setitem(limits.LIMITS, "fields in a file", 300)
    waves().to_csv(tmp_path / "a.csv")
    waves().to_parquet(tmp_path / "a.parquet")
    for name in "a.csv", "a.parquet":
        with pytest.raises(DataError, match="fields in a file"):
            read_series(tmp_path / name)


def test_memory_follows_the_data_and_not_its_windows():
    data = pd.DataFrame(walks(50_000, 2))
    short, long = (peak_bytes(lambda n=n: small(history=n, segment=10).trainer(data)) for n in (20, 2000))
    assert long < 1.2 * short < 30 * data.to_numpy().nbytes
