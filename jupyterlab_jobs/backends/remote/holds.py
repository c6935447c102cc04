"""Which jobs use which chunks on the far side, so that a deleted job's can go and others' stay.

A job's hold is a file of chunk names. It is written before the job relies on a chunk, and outlasts
the job's folder, since the next job is likely to need the same inputs and its results.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.disk import exists_now
from jupyterlab_jobs.model.errors import InputError, StorageError
from jupyterlab_jobs.model.job import Outcome
from jupyterlab_jobs.model.layout import STALE_SECONDS, Home, JobFolder, Launch
from jupyterlab_jobs.model.records import find_record
from jupyterlab_jobs.model.spec import JobSpec


def hold(home: Home, job_id: str, refs: Iterable[str]) -> None:
    _folder(home).mkdir(mode=0o700, exist_ok=True)
    with (_folder(home) / job_id).open("ab") as file:
        file.write("".join(f"\n{ref.partition('.')[0]}" for ref in refs).encode())


def missing_for(home: Home, job_id: str, sizes: dict[str, int]) -> list[str]:
    """Hold these chunks for a job, and return those that are still to be stored."""
    hold(home, job_id, sizes)
    return BlobStore(home.blobs).lacking(sizes)


def named_in(home: Home, folder: JobFolder) -> set[str]:
    """The chunks that the records in a job's folder need."""
    spec, launch = find_record(JobSpec, folder.spec), find_record(Launch, folder.launch)
    if not (spec and launch):
        return set()
    outcome = find_record(Outcome, folder.outcome)
    roots = (*spec.refs, *launch.refs, outcome and outcome.results)
    return BlobStore(home.blobs).names_needed_by(ref for ref in roots if ref)


def held_by(home: Home, job_id: str) -> set[str]:
    try:
        return set((_folder(home) / job_id).read_text().split())
    except FileNotFoundError:
        return set()


def release(home: Home, job_ids: Collection[str]) -> bool:
    """Remove the chunks that only these jobs hold. False if that must be done later."""
    if _is_any_saving(home):
        return False
    theirs = {name for job_id in job_ids for name in held_by(home, job_id)}
    unneeded, store = theirs - _held_by_others(home, job_ids), BlobStore(home.blobs)
    paths = {path: name for name in unneeded for path in _files_of(store, name)}
    # Another job may have taken hold meanwhile. Once a chunk is aside, it finds that missing.
    for path in paths:
        with suppress(FileNotFoundError):
            path.replace(_aside(path))
    is_in_doubt = _is_any_saving(home)
    kept = unneeded if is_in_doubt else _held_by_others(home, job_ids)
    for path, name in paths.items():
        with suppress(FileNotFoundError):
            if name in kept:
                _aside(path).replace(path)
            _aside(path).unlink()
    for job_id in () if is_in_doubt else job_ids:
        (_folder(home) / job_id).unlink(missing_ok=True)
    return not is_in_doubt


def expire(home: Home, before: float) -> None:
    for path in _folder(home).glob("*"):
        if path.stat().st_mtime < before and not home.job(path.name).root.exists():
            path.unlink()


def is_beating(folder: JobFolder) -> bool:
    """Whether its runner lives, and has not yet recorded an outcome."""
    with suppress(FileNotFoundError):
        age = time.time() - folder.started.stat().st_mtime
        return age < STALE_SECONDS and not folder.outcome.exists()
    return False


def _held_by_others(home: Home, job_ids: Collection[str]) -> set[str]:
    held = set[str]()
    for job_id in {path.name for path in _folder(home).glob("*")}.difference(job_ids):
        held |= held_by(home, job_id)
    for path in home.jobs.iterdir():
        # A damaged record must not keep other jobs' data for ever.
        with suppress(StorageError, NotADirectoryError):
            held |= named_in(home, JobFolder(path))
    return held


def _is_any_saving(home: Home) -> bool:
    """A job that stores its results reuses chunks, which no record names until it has ended."""
    folders = (JobFolder(path) for path in home.jobs.iterdir() if path.is_dir())
    return any(exists_now(f.saving) and is_beating(f) for f in folders)


def _files_of(store: BlobStore, name: str) -> list[Path]:
    with suppress(InputError):  # A full disk may have cut a name short.
        return [store.path(name), store.voucher(name), store.path(name).with_suffix(".damaged")]
    return []


def _aside(path: Path) -> Path:
    return path.with_name(f".{path.name}.gone")


def _folder(home: Home) -> Path:
    return home.root / "holds"
