"""Content-addressed storage of bytes and file trees."""

from jupyterlab_jobs.blobs.parallel import map_chunks
from jupyterlab_jobs.blobs.store import CHUNK_SIZE, PORTABLE, BlobStore, can_digest, digest_of

__all__ = ["CHUNK_SIZE", "PORTABLE", "BlobStore", "can_digest", "digest_of", "map_chunks"]
