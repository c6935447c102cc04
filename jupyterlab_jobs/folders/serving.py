"""Answers a job's requests for files that were not sent with it."""

from __future__ import annotations

import json
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import put_file, put_tree
from jupyterlab_jobs.model.spec import JobSpec


def answer(store: BlobStore, spec: JobSpec, request: bytes) -> str:
    """Store the reply, and return its reference."""
    path = Path(spec.folder, json.loads(request)["path"])
    return put_tree(store, {str(path): put_file(store, path)}) or ""
