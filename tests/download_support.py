"""Runs shell scripts in a real job workspace and downloads their files, with no service."""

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


class Project:
    """A user's folder, with a home of its own. `notices` collects what the user is told."""

    def __init__(self, top):
        self.top, self.folder = top, top / "project" / "notebooks"
        self.home = Home(top / "download-home")
        self.folder.mkdir(parents=True, exist_ok=True)
        self.home.create()
        self.blobs = BlobStore(self.home.blobs)
        self.notices = []

    def shell(self, script, folder=None):
        return subprocess.run(["sh", "-c", script], cwd=folder or self.folder, check=False)

    def run(self, script, *, unseen=(), outputs=()):
        """Run `script` on a copy of the folder that lacks the names in `unseen`."""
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
        return EndedJob(self, job, spec, Results(put_tree(self.blobs, workspace.changes())))

    def roll_back(self):
        roll_back_unfinished(self.home, self.notices.append)

    def take_notices(self):
        text, self.notices[:] = "\n".join(self.notices), []
        return text

    def _entry(self, path):
        if path.is_symlink():
            return Entry(Kind.LINK, target=str(path.readlink()))
        return Entry(Kind.FOLDER) if path.is_dir() else put_file(self.blobs, path)


@dataclass
class EndedJob:
    """A job of a `Project`, whose files can be downloaded."""

    project: Project
    job: Job
    spec: JobSpec
    results: Results

    @property
    def id(self):
        return self.job.id

    def download(self, **options):
        project, parts = self.project, (self.job, self.spec, self.results)
        downloaded = apply_files(
            project.home, project.blobs, *parts, project.notices.append, DownloadOptions(**options)
        )
        if downloaded.errors:
            raise StorageError("\n".join(downloaded.errors))
        return self

    def undo(self):
        service = SimpleNamespace(home=self.project.home, blobs=self.project.blobs)
        return undo_download(service, self.job, self.project.notices.append)
