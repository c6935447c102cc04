"""The names of chunks: an algorithm and a digest, such as `blake3-HEX`.

BLAKE3 is much faster, but a machine that has only the standard library lacks it and uses SHA-256.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from jupyterlab_jobs.model.errors import StorageError

Bytes = bytes | bytearray | memoryview

PORTABLE = "sha256"  # Every machine has this one.

_ALGORITHMS: dict[str, Callable[[Any], Any]] = {PORTABLE: hashlib.sha256}
with suppress(ImportError):
    from blake3 import blake3

    _ALGORITHMS["blake3"] = blake3
FASTEST = "blake3" if "blake3" in _ALGORITHMS else PORTABLE


def digest_of(data: Bytes, *, like: str = FASTEST) -> str:
    """Return the name of a chunk. To compare with an existing name, pass that as `like`."""
    algorithm = like.partition("-")[0]
    if algorithm not in _ALGORITHMS:
        raise StorageError(f"This data was stored with {algorithm}. Run: pip install {algorithm}")
    return f"{algorithm}-{_ALGORITHMS[algorithm](data).hexdigest()}"


def portable_digest(data: Bytes) -> str:
    """Return a digest that every machine can compute, for data that two machines compare."""
    return digest_of(data, like=PORTABLE)


def can_digest(like: str) -> bool:
    """Whether this Python has the algorithm of the digest `like`."""
    return like.partition("-")[0] in _ALGORITHMS
