import pytest

from rnnfast.forecast import read_series


@pytest.fixture
def read(tmp_path):
    def read(text, *args, **options):
        path = tmp_path / "data.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_series(path, *args, **options)

    return read
