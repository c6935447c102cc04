"""Content-addressed storage of bytes and file trees."""

from jupyterlab_jobs.blobs.digests import PORTABLE, can_digest, digest_of, portable_digest
from jupyterlab_jobs.blobs.parallel import map_chunks
from jupyterlab_jobs.blobs.store import CHUNK_SIZE, BlobStore

__all__ = [
    "CHUNK_SIZE",
    "PORTABLE",
    "BlobStore",
    "can_digest",
    "digest_of",
    "map_chunks",
    "portable_digest",
]
