"""Downloads a job's inputs from S3, and uploads its outputs."""

from __future__ import annotations

import json
import time
from pathlib import Path

from jupyterlab_jobs.environments.install.prepare import python_with_s3fs
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.model.spec import JobSpec, Transfer
from jupyterlab_jobs.model.text.units import format_count, format_duration
from jupyterlab_jobs.runner.files.workspace import Workspace
from jupyterlab_jobs.runner.setup.commands import StoppedError
from jupyterlab_jobs.runner.setup.environment import JobEnvironment
from jupyterlab_jobs.util.host import PACKAGE_FOLDER

_S3_SCRIPT = PACKAGE_FOLDER / "runner/scripts/s3.py"
_REMEDY = "Check the URL, and pass credentials with --secret."


class Transfers:
    """Runs `scripts/s3.py`. Creating one installs s3fs, so that a failure comes before the job."""

    def __init__(self, spec: JobSpec, environment: JobEnvironment, scratch: Path) -> None:
        self._spec = spec
        self._installer = environment.installer
        self._request = scratch / "transfers.json"
        self._runtime, self._python = python_with_s3fs(self._installer, environment.runtime)

    def download(self, workspace: Workspace) -> None:
        for _, url, cause in self._move("download", self._spec.downloads, workspace):
            raise JobsError(f"The input {url} could not be fetched: {cause}. {_REMEDY}")

    def upload(self, workspace: Workspace) -> None:
        """Upload the outputs. One that fails is returned with the job's other files instead."""
        uploads = self._spec.uploads
        try:
            if uploads:
                workspace.remove_stubs()
            problems = self._move("upload", uploads, workspace)
        except StoppedError:
            problems = [[each.path, each.url, "the job was killed"] for each in uploads]
        except (JobsError, OSError) as error:
            problems = [[each.path, each.url, str(error)] for each in uploads]
        workspace.notices += [
            f"The output {path} was not uploaded to {url}: {cause}. What the job wrote of it "
            "comes back with its other files."
            for path, url, cause in problems
        ]

    def _move(self, verb: str, transfers: list[Transfer], workspace: Workspace) -> list[list[str]]:
        """Run the transfers, and return the path, URL and cause of each that failed."""
        if not transfers:
            return []
        places = (workspace.inside(f"{self._spec.folder}/{each.path}") for each in transfers)
        rows = [[t.path, str(place), t.url] for t, place in zip(transfers, places, strict=True)]
        self._request.write_text(json.dumps(rows))
        context, began = self._installer.context, time.monotonic()
        context.log(f"{verb.title()}ing {', '.join(each.url for each in transfers)}.")
        command = [self._python, str(_S3_SCRIPT), verb, str(self._request)]
        if (done := self._installer.run(self._runtime, command)).code:
            raise JobsError(f"The tools for S3 failed: {done.error_text}")
        answer = json.loads(done.stdout.splitlines()[-1])
        workspace.mark_in_s3(map(Path, answer["moved"]))
        took = format_duration(time.monotonic() - began)
        context.log(f"{verb.title()}ed {format_count(len(answer['moved']), 'file')} in {took}.")
        return list(answer["problems"])
