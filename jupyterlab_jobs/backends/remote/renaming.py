"""A Python without BLAKE3 stores a job's results under other names than the notebook gives them."""

from __future__ import annotations

import os
from contextlib import suppress

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.errors import StorageError
from jupyterlab_jobs.util.disk import atomic_write


def add_name(store: BlobStore, ref: str, portable: str) -> bool:
    """Make `ref` a name of the chunk with that portable digest. False if it is not there whole."""
    if not store.has(portable):
        return False
    try:
        data = store.read_chunk(portable)
    except StorageError:
        return False
    with suppress(OSError):  # Not every disk has hard links.
        store.path(ref).parent.mkdir(mode=0o700, exist_ok=True)
        with atomic_write(store.voucher(ref)) as file:
            file.write(portable.encode())
        os.link(store.path(portable), store.path(ref))
        return store.claim(ref)
    store.receive(ref, data, portable)
    return True
