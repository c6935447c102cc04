"""Points out files that a job wanted, and that are here but were not sent."""

from __future__ import annotations

import glob
import os
import re
import shlex
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from jupyterlab_jobs import environments
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import Kind, read_tree
from jupyterlab_jobs.model.job import Job, timestamp
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.model.units import listed

_NOT_THERE = re.compile(
    r"no such file|not ?found|not exist|cannot (open|access|find)|no module named", re.IGNORECASE
)
_WORD = re.compile(r"""'([^'\n]+)'|"([^"\n]+)"|([^\s'":,]+)""")
_MOST_MATCHES = 10_000


def failure_hints(store: BlobStore, spec: JobSpec, complaint: str) -> list[str]:
    """For the paths and the modules in a failed job's last words."""
    if not _NOT_THERE.search(complaint):
        return []
    return _file_hints(store, spec, complaint) or environments.missing_package_hints(
        spec, complaint
    )


def _file_hints(store: BlobStore, spec: JobSpec, complaint: str) -> list[str]:
    words = [
        "".join(groups).rpartition(f"/work{spec.folder}/")[2]
        for groups in _WORD.findall(complaint[-10_000:])
    ]
    if "No module named" in complaint:
        words += [f"{word}.py" for word in words]
    paths = (
        os.path.normpath(Path(spec.folder, word)) for word in words if not word.startswith("/")
    )
    return [
        f"{name} is here, but was not sent. Add --input {shlex.quote(name)}"
        for name in _unsent(store, spec, filter(os.path.lexists, paths))[:3]
    ]


def unseen_file_warnings(
    store: BlobStore, job: Job, spec: JobSpec, patterns: list[str]
) -> list[str]:
    """For what a cell listed or tried to read, and went on without."""
    submitted = timestamp(job.created_at)
    matches = (
        os.path.normpath(path)
        for pattern in patterns
        for path in islice(glob.iglob(pattern, recursive=True), _MOST_MATCHES)  # noqa: PTH207
        if "__pycache__" not in path and os.lstat(path).st_mtime < submitted
    )
    if not (names := _unsent(store, spec, matches)):
        return []
    common = os.path.relpath(
        os.path.commonpath([os.path.normpath(Path(spec.folder, name)) for name in names]),
        spec.folder,
    )
    seen = "The job looked for files, and did not see these, which are here but were not sent"
    return [f"{seen}: {listed(names, 5)}. If they matter, add --input {shlex.quote(common)}"]


def _unsent(store: BlobStore, spec: JobSpec, paths: Iterable[str]) -> list[str]:
    if not (candidates := list(dict.fromkeys(paths))):
        return []
    sent = read_tree(store, spec.files)
    there = {str(place) for name in (*sent, spec.folder) for place in (name, *Path(name).parents)}
    mounts = [name for name, entry in sent.items() if entry.kind is Kind.MOUNT]
    return [
        os.path.relpath(path, spec.folder)
        for path in candidates
        if not there & {path, os.path.realpath(path)}
        and not any(
            Path(form).is_relative_to(mount)
            for mount in mounts
            for form in (path, os.path.realpath(path))
        )
    ]
