"""Links to a job's page. Each Jupyter server leaves a note of its address while it runs."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jupyterlab_jobs.model.errors import StorageError
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.storage.records import read_record, write_record

PAGE_PATH = "jupyterlab-jobs/jobs/"


@dataclass(frozen=True)
class _Note:
    url: str
    home: str
    host: str
    pid: int


def announce_server(url: str) -> None:
    """`url` ends with a slash, and holds no token."""
    note = _Note(url, str(Home.default().root), socket.gethostname(), os.getpid())
    with suppress(OSError):
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_record(_own_note(), note)


def withdraw_server() -> None:
    with suppress(OSError):
        _own_note().unlink()


def page_url(home: Home, job_id: str) -> str | None:
    """On the server that a browser last connected to, or that started last."""
    found = []
    for path in _folder().glob("jobs-server-*.json"):
        with suppress(OSError, StorageError):
            note = read_record(_Note, path)
            if (note.home, note.host) == (str(home.root), socket.gethostname()):
                os.kill(note.pid, 0)  # sends nothing, and raises if it is gone
                found.append((path.stat().st_mtime, note.url))
    return f"{max(found)[1]}{PAGE_PATH}{job_id}" if found else None


def _own_note() -> Path:
    return _folder() / f"jobs-server-{os.getpid()}.json"


def _folder() -> Path:
    from jupyter_core.paths import jupyter_runtime_dir

    return Path(jupyter_runtime_dir())
