"""`jupyter jobs lab`."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial
from typing import Any

import click

from jupyterlab_jobs.cli.running import Delays
from jupyterlab_jobs.cli.submitting import submit
from jupyterlab_jobs.cli.terminal import say
from jupyterlab_jobs.model.errors import InputError, JobFailedError
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.model.text.tables import time_left
from jupyterlab_jobs.options.definitions import LAB_OPTIONS, Options
from jupyterlab_jobs.service_client import ServiceClient

_USUAL_SECONDS = 4 * 3600
_PAUSE_SECONDS = 0.25
_SILENT_SECONDS = 60


@click.command(params=list(LAB_OPTIONS))
@click.option(
    "--dir", "folder", metavar="PATH", help="Its root. By default, the home there, or this folder."
)
@click.argument("job", required=False)
def lab(job: str | None, folder: str | None, **given: Any) -> None:
    """Start JupyterLab as a job, and print a link to it. It runs for 4h, or --timeout.

    With JOB, print the link of one that was started before.
    """
    from jupyterlab_jobs.capture.work.lab import capture_lab

    client, options = ServiceClient(), Options(**given)
    if job is not None and (folder or options != Options()):
        raise InputError("With a JOB this only prints its link. Leave the options out.")
    if job is not None:
        _print_link(client, client.get(job))
        return
    options = replace(options, timeout=options.timeout or _USUAL_SECONDS)
    capture = partial(capture_lab, folder, options)
    if started := submit(client, options, capture, query=replace(options.query, serves=True)):
        say(f"Job {started.id} submitted.")
        _print_link(client, started)


def _print_link(client: ServiceClient, job: Job) -> None:
    delays, again = Delays(), f"`jupyter jobs lab {job.id}`"
    silent_since, has_warned = time.monotonic(), False
    try:
        while not (url := client.link(job.id)):
            delays.tell(job := client.get(job.id))
            if job.status.ended:
                raise JobFailedError(f"{job.summary}\n{client.last_lines(job.id, 10)}".strip())
            if not job.address or job.is_unreachable:
                silent_since = time.monotonic()
            elif not has_warned and time.monotonic() > silent_since + _SILENT_SECONDS:
                has_warned = True
                say(
                    f"It has started, but {job.address} does not answer yet. If `jupyter jobs logs "
                    f"{job.id}` shows it running, the site forbids SSH forwarding or that port."
                )
            time.sleep(_PAUSE_SECONDS)
    except KeyboardInterrupt:
        say(f"\nDetached. Job {job.id} goes on: {again} prints its link when it is ready.")
        raise click.exceptions.Exit(130) from None
    job = client.get(job.id)
    say(
        f"JupyterLab runs on {job.node}, with {time_left(job)} left. {again} prints this link "
        f"again, and `jupyter jobs kill {job.id}` ends it."
    )
    click.echo(url)
