"""Content-addressed storage of bytes and file trees."""

from jupyterlab_jobs.blobs.store import CHUNK_SIZE, BlobStore, digest_of

__all__ = ["CHUNK_SIZE", "BlobStore", "digest_of"]
