"""Removes the stored data that no job, schedule or undo needs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.returns import ReturnFolder, Returns, returned_ids
from jupyterlab_jobs.blobs.store import remove_unless_touched
from jupyterlab_jobs.model.errors import StorageError
from jupyterlab_jobs.model.job import Job, Outcome, timestamp
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.service.schedules import Stored
from jupyterlab_jobs.storage.layout import Home, JobFolder
from jupyterlab_jobs.storage.records import find_record, read_record

LastUses = dict[str, float]  # by a chunk's name: when a deleted job last stored or reused it


@dataclass
class Swept:
    freed: int = 0
    recent: int = 0  # bytes that were kept only for being recent
    doubts: list[str] = field(default_factory=list)  # With any, nothing was removed.


class UnusedData:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._store = BlobStore(home.blobs)

    def last_uses(self, jobs: list[Job]) -> LastUses:
        """A chunk that has a later time is also used by someone else."""
        found: LastUses = {}
        for job in jobs:
            folder, returns = self._home.job(job.id), ReturnFolder(self._home, job.id)
            uses = [
                (list(filter(None, [job.results])), timestamp(job.finished_at or job.created_at))
            ]
            with suppress(StorageError, OSError):
                uses.append((read_record(JobSpec, folder.spec).refs, timestamp(job.created_at)))
            with suppress(StorageError, OSError):
                uses.append((returns.read().refs, returns.record.stat().st_mtime))
            for refs, moment in uses:
                for name in self._store.names_needed_by(refs):
                    found[name] = max(moment, found.get(name, 0))
        return found

    def sweep(
        self, last_use: Callable[[str], float], gone: Collection[str] = (), *, dry_run: bool = False
    ) -> Swept:
        """A chunk goes if its time is not after its `last_use`. Jobs in `gone` need nothing."""
        swept, roots = Swept(), []
        for remedy, refs_of in self._owners(gone):
            try:
                roots += refs_of()
            except FileNotFoundError:  # It has just been deleted.
                continue
            except (StorageError, OSError) as error:
                swept.doubts.append(f"{error}. {remedy}")
        if swept.doubts:
            return swept
        held = self._store.names_needed_by(roots)
        for path in self._home.blobs.glob("*/*"):
            with suppress(FileNotFoundError):
                if path.name in held:
                    continue
                status = path.stat()
                if status.st_mtime > last_use(path.name):
                    swept.recent += status.st_size
                elif dry_run or remove_unless_touched(path, status):
                    swept.freed += status.st_size
        return swept

    def _owners(self, gone: Collection[str]) -> Iterator[tuple[str, Callable[[], list[str]]]]:
        for path in self._home.schedules.glob("*.json"):
            yield "Remove that file.", partial(_of_schedule, path)
        for path in self._home.jobs.iterdir():
            if path.name not in gone and path.is_dir():
                yield f"Run `jupyter jobs delete {path.name}`.", partial(_of_job, JobFolder(path))
        for job_id in returned_ids(self._home):
            if job_id not in gone:
                returns = ReturnFolder(self._home, job_id)
                yield "Remove that file.", partial(_of_returns, returns)


def _of_schedule(path: Path) -> list[str]:
    return read_record(Stored, path).spec.refs


def _of_job(folder: JobFolder) -> list[str]:
    """Both the record and the exit record name its results, so either is enough."""
    results, problem = [], None
    for kind, path in ((Job, folder.record), (Outcome, folder.outcome)):
        try:
            results.append(read_record(kind, path).results)  # type: ignore[attr-defined]
        except (StorageError, OSError) as error:
            problem = problem or error
    try:
        refs = read_record(JobSpec, folder.spec).refs
    except FileNotFoundError:
        if results and folder.root.exists():
            raise StorageError(f"{folder.spec} is missing") from None
        raise
    if not results and (folder.claim.exists() or folder.accepted.exists()):
        raise StorageError(str(problem))
    return [*refs, *filter(None, results)]


def _of_returns(folder: ReturnFolder) -> list[str]:
    records = (find_record(Returns, path) for path in (folder.planned, folder.begun, folder.record))
    return [ref for record in records if record for ref in record.refs]
