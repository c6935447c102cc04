"""On another machine, a job's Python may have BLAKE3 while those that read its results do not."""

from __future__ import annotations

from jupyterlab_jobs.blobs import PORTABLE, BlobStore, can_digest, digest_of
from jupyterlab_jobs.util.disk import atomic_write


def vouch_for(store: BlobStore, root: str) -> None:
    """Put the portable digest beside each chunk that only this process could check."""
    for ref in store.closure([root]):
        if can_digest(ref) and not ref.startswith(PORTABLE) and not store.voucher(ref).exists():
            with atomic_write(store.voucher(ref), sync=True) as file:
                file.write(digest_of(store.read_chunk(ref), like=PORTABLE).encode())
