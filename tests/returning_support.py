"""Jobs without a service: a real workspace and a real shell, and their files brought back."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import Entry, Kind, put_file, put_tree
from jupyterlab_jobs.model.errors import StorageError
from jupyterlab_jobs.model.job import Job, Status, new_id, now
from jupyterlab_jobs.model.results import Results
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.runner.files.workspace import Workspace
from jupyterlab_jobs.service_client.download import (
    DownloadOptions,
    apply_files,
    roll_back_unfinished,
    undo_download,
)
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.util.disk import folder_id


def walk(top):
    return [Path(at, name) for at, folders, files in os.walk(top) for name in (*folders, *files)]


def snapshot(top):
    def version(path):
        if path.is_symlink():
            return f"link to {path.readlink()}"
        return "folder" if path.is_dir() else (path.read_bytes(), path.stat().st_mode)

    return {str(path.relative_to(top)): version(path) for path in walk(top)}


def texts(top):
    return {str(path.relative_to(top)): path.read_text() for path in walk(top) if path.is_file()}


class Bench:
    def __init__(self, top):
        self.top, self.folder, self.home = top, top / "project" / "notebooks", Home(top / "bench")
        self.folder.mkdir(parents=True, exist_ok=True)
        self.home.create()
        self.blobs = BlobStore(self.home.blobs)
        self.told = []

    def shell(self, script, folder=None):
        return subprocess.run(["sh", "-c", script], cwd=folder or self.folder, check=False)

    def run(self, script, *, unseen=(), outputs=()):
        """The job gets all of the folder, but for what lies under the names in `unseen`."""
        sent = {str(p): self._entry(p) for p in walk(self.folder) if not {*p.parts} & {*unseen}}
        spec = JobSpec(
            "",
            str(self.folder),
            command=["sh"],
            files=put_tree(self.blobs, sent),
            outputs=list(outputs),
        )
        job_id, created = new_id(), now()
        workspace = Workspace(self.top / job_id, spec, self.blobs, self.top)
        workspace.build(is_intercepted=False, may_be_purged=False)
        status = (
            Status.FAILED if self.shell(script, workspace.folder).returncode else Status.COMPLETED
        )
        facts = {"status": status, "folder_id": folder_id(self.folder)}
        job = Job(job_id, "", "command", "local", spec.folder, created, **facts)
        return Ended(self, job, spec, Results(put_tree(self.blobs, workspace.changes())))

    def roll_back(self):
        roll_back_unfinished(self.home, self.told.append)

    def heard(self):
        text, self.told[:] = "\n".join(self.told), []
        return text

    def _entry(self, path):
        if path.is_symlink():
            return Entry(Kind.LINK, target=str(path.readlink()))
        return Entry(Kind.FOLDER) if path.is_dir() else put_file(self.blobs, path)


@dataclass
class Ended:
    bench: Bench
    job: Job
    spec: JobSpec
    results: Results

    @property
    def id(self):
        return self.job.id

    def bring(self, **how):
        bench, parts = self.bench, (self.job, self.spec, self.results)
        returned = apply_files(
            bench.home, bench.blobs, *parts, bench.told.append, DownloadOptions(**how)
        )
        if returned.errors:
            raise StorageError("\n".join(returned.errors))
        return self

    def undo(self):
        service = SimpleNamespace(home=self.bench.home, blobs=self.bench.blobs)
        return undo_download(service, self.job, self.bench.told.append)
