"""What every verb that submits does with its options."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.cli.terminal import say
from jupyterlab_jobs.model.job import Job, ResolvedPlacement
from jupyterlab_jobs.model.spec import PlacementQuery
from jupyterlab_jobs.model.text.tables import schedule_summary
from jupyterlab_jobs.options.definitions import Options
from jupyterlab_jobs.service_client import ServiceClient
from jupyterlab_jobs.service_client.download import roll_back_unfinished
from jupyterlab_jobs.service_client.page_links import page_url
from jupyterlab_jobs.service_client.progress import store_with_progress

if TYPE_CHECKING:
    from jupyterlab_jobs.capture.draft import Draft


def submit(
    client: ServiceClient,
    options: Options,
    capture: Callable[[ResolvedPlacement, BlobStore], Draft],
    submitted: Callable[[Job], None] = lambda _: None,
    query: PlacementQuery | None = None,
) -> Job | None:
    """Returns the job if it is to be waited for."""
    roll_back_unfinished(client.home, say)
    grant = client.grant(query or options.query)
    with store_with_progress(
        client.home.blobs, "Sending", quiet=options.quiet, dry=options.dry_run
    ) as store:
        draft = capture(grant, store)
    say(*grant.notices, *draft.files.notices)
    spec, private = draft.spec, draft.environment.private
    if options.dry_run:
        click.echo(draft.preview())
    elif options.cron:
        schedule = client.schedule(spec, private, options.cron, options.zone)
        say(*schedule.update_notices, schedule_summary(schedule))
        click.echo(schedule.id)
    else:
        submitted(job := client.submit(spec, private))
        say(*(notice for notice in job.notices if notice not in grant.notices))
        if not options.detaches:
            return job
        announce(client, job, quiet=options.quiet)
    return None


def say_page(client: ServiceClient, job: Job) -> None:
    if url := page_url(client.home, job.id):
        say(f"Its page: {url}")


def announce(client: ServiceClient, job: Job, *, quiet: bool) -> None:
    """For a job that is not waited for."""
    click.echo(job.id)
    if not quiet:
        say_page(client, job)
    say(*client.see_off(job))
