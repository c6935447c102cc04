"""The verbs that only look."""

from __future__ import annotations

import click

from jupyterlab_jobs.cli.spellings import job_argument, printing, project_option
from jupyterlab_jobs.cli.terminal import print_json, print_output, say
from jupyterlab_jobs.model.errors import StorageError
from jupyterlab_jobs.model.text.tables import JOB_COLUMNS, format_table, job_details, job_row
from jupyterlab_jobs.options.definitions import RANK_OPTION
from jupyterlab_jobs.service_client import ServiceClient
from jupyterlab_jobs.service_client.page_links import page_url
from jupyterlab_jobs.service_client.trials import refuse_sweep, trials_table

_TABLE_ROWS = 50


@click.command("list")
@click.option("--active", is_flag=True, help="Only jobs that have not ended.")
@click.option(
    "--limit",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"At most N jobs. A table shows {_TABLE_ROWS} unless told, and JSON all.",
)
@project_option
@printing
def list_jobs(active: bool, limit: int | None, as_json: bool) -> None:
    """List jobs, newest first. A table has one row for a sweep, and JSON its trials too."""
    if as_json:
        print_json(ServiceClient().jobs(limit=limit, active=active))
        return
    limit = limit or _TABLE_ROWS
    jobs = ServiceClient().jobs(limit=limit + 1, active=active, trials=False)
    if not jobs:
        say(
            "No live jobs."
            if active
            else "No jobs yet. Start one with `jupyter jobs run -- COMMAND`."
        )
        return
    click.echo(format_table([JOB_COLUMNS, *map(job_row, jobs[:limit])]))
    if jobs[limit:]:
        say("There are older jobs. Raise --limit to see them.")


@click.command()
@job_argument
@printing
def get(job: str, as_json: bool) -> None:
    """Show one job."""
    client = ServiceClient()
    found = client.get(job)
    if as_json:
        print_json(found)
    else:
        click.echo(job_details(found, page_url(client.home, found.id)))
        if found.trials:
            click.echo(f"\n{trials_table(client.trials(found.id)[1])}")
    if found.is_damaged:
        raise StorageError(f"The record of job {found.id} is damaged, so this may be incomplete.")


@click.command(params=[RANK_OPTION])
@job_argument
@click.option("--follow", "-f", is_flag=True, help="Go on until the job ends.")
@click.option("--tail", type=click.IntRange(min=0), metavar="N", help="Start at the last N lines.")
@click.option("--verbose", "-v", is_flag=True, help="Add the runner's own lines.")
@click.option("--attempt", metavar="N|all", help="Which attempt's. By default, the latest.")
def logs(
    job: str, follow: bool, tail: int | None, verbose: bool, attempt: str | None, rank: int | None
) -> None:
    """Print a job's output."""
    client = ServiceClient()
    found = client.get(job)
    refuse_sweep(found, "jupyter jobs logs")
    if found.attempts and not attempt:
        say(f"This is attempt {found.attempt}. --attempt shows the others.")
    chosen = attempt or "last"
    for item in client.output(
        found.id,
        follow=follow,
        tail_lines=tail,
        system=verbose,
        rich=False,
        attempt=chosen,
        rank=rank,
    ):
        print_output(item)


COMMANDS = (list_jobs, get, logs)
