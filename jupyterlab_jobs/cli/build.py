"""`jupyter jobs build`."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import click

from jupyterlab_jobs.cli.submitting import submit
from jupyterlab_jobs.cli.terminal import print_output, say
from jupyterlab_jobs.model.job import Status
from jupyterlab_jobs.options.definitions import BUILD_OPTIONS, Options
from jupyterlab_jobs.service_client import ServiceClient


@click.command(params=list(BUILD_OPTIONS))
@click.argument(
    "file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
def build(file: Path | None, **given: Any) -> None:
    """Prepare the software of a script or a notebook on a backend, so that its jobs start sooner.

    This is a job that builds the environment, or pulls the image, and runs nothing.
    """
    from jupyterlab_jobs.capture.work.build import capture_build

    options, client = Options(**given), ServiceClient()
    if not (job := submit(client, options, partial(capture_build, file, options))):
        return
    say(f"Job {job.id} submitted. It goes on if you interrupt this.")
    job = client.follow(job.id, print_output, rich=False, system=True)
    say(job.summary)
    raise click.exceptions.Exit(0 if job.status is Status.COMPLETED else 1)
