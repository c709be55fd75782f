"""The disk cache of compiled kernels, shared by both back ends.

Numba's own cache misses for closures and overlooks edits to helpers in other files, so entries here are keyed on
plain values plus a hash of the source. The cache only ever saves time: an entry that is damaged, or a folder that
cannot be written, means compiling again.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from rnnfast_kernels.atomic import replacing

_DIGEST_SIZE = hashlib.sha256().digest_size


def folder() -> Path:
    """`RNNFAST_CACHE_DIR`, or `rnnfast` in the user's cache folder."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (Path's can raise)
    return Path(os.environ.get("RNNFAST_CACHE_DIR") or Path(home, "rnnfast"))


def fetch(backend: str, key: object, build: Callable[[], bytes]) -> bytes:
    """The bytes stored for `key` by `backend` ("cpu" or "cuda"), building and storing them if need be.

    `repr(key)` must name everything but the source that the bytes depend on, compiler versions included.
    """
    name = hashlib.sha256(_source_hash(backend) + repr(key).encode()).hexdigest()[:40]
    path = folder() / f"{backend}-{name}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_SIZE] == hashlib.sha256(stored[_DIGEST_SIZE:]).digest():
            return stored[_DIGEST_SIZE:]
    data = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(hashlib.sha256(data).digest() + data)
    return data


@functools.cache
def _source_hash(backend: str) -> bytes:
    root = Path(__file__).parent
    files = sorted([*root.glob("*.py"), *root.glob("cell/*.py"), *(root / backend).rglob("*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()
