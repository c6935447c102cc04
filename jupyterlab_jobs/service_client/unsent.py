"""Checks what a job made of unsent files against the files that are here."""

from __future__ import annotations

import json
import os
import re
import shlex
from contextlib import suppress

from jupyterlab_jobs.folders.ignore import is_hidden_from_jobs
from jupyterlab_jobs.folders.listing import entry_of
from jupyterlab_jobs.model import events
from jupyterlab_jobs.model.job import Job, timestamp
from jupyterlab_jobs.model.results import Results
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.storage.layout import Home

_NOT_THERE = re.compile(r"not ?found|no such file|no module named", re.IGNORECASE)
_MOST_NAMED = 5


def failure_hints(spec: JobSpec, complaint: str) -> list[str]:
    """For the packages and programs in a failed job's last words."""
    is_missing = _NOT_THERE.search(complaint)
    if not is_missing:
        return []
    from jupyterlab_jobs.environments.installed import missing_package_hints

    return missing_package_hints(spec, complaint)


def missed_files(job: Job, results: Results) -> list[str]:
    """An error for each file that the job looked for and went on without, though it was here."""
    errors = []
    for path in results.missed:
        with suppress(OSError):
            was_here = os.lstat(path).st_ctime < timestamp(job.created_at)
            if was_here and not is_hidden_from_jobs(path, is_folder=os.path.isdir(path)):  # noqa: PTH112
                name = os.path.relpath(path, job.folder)
                errors.append(
                    f"The job looked for {name}, which is here but was not sent, and went on "
                    f"without it. Run it again with --input {shlex.quote(name)}."
                )
    return errors[:_MOST_NAMED]


def has_stale_files(home: Home, job: Job) -> bool:
    """Whether a file that the job has fetched has changed here since."""
    versions: dict[str, list[int]] = {}
    with suppress(FileNotFoundError), home.job(job.id).events.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # It is still being written.
                if f'"type": "{events.FETCHED}"'.encode() in line[:100]:
                    versions |= json.loads(line)["files"]
    now = ((entry_of(path), version) for path, version in versions.items())
    return any(not entry or [entry.size, entry.mtime_ns] != version for entry, version in now)
