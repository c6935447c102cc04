"""The verbs that start, follow and stop jobs."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import click

from jupyterlab_jobs.capture.options import JOB_OPTIONS, RESTART_OPTIONS, Options
from jupyterlab_jobs.cli.submitting import submit
from jupyterlab_jobs.cli.terminal import print_output, say
from jupyterlab_jobs.client import ServiceClient
from jupyterlab_jobs.client.progress import store_with_progress
from jupyterlab_jobs.client.returning import return_files
from jupyterlab_jobs.client.unsent import missing_file_hints
from jupyterlab_jobs.model.errors import ConflictError, InputError, StorageError
from jupyterlab_jobs.model.job import Job, Status
from jupyterlab_jobs.model.units import counted

_jobs_argument = click.argument("jobs", metavar="JOB...", nargs=-1, required=True)


@click.command(params=list(JOB_OPTIONS), context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1)
def run(command: tuple[str, ...], **given: Any) -> None:
    """Run a command as a job, and bring back the files that it writes.

    It runs in a folder of its own, with the files it names: jupyter jobs run -- python train.py
    """
    from jupyterlab_jobs.capture.command import capture_command

    if not command:
        raise InputError("Give a command after --, as in: jupyter jobs run -- python train.py")
    options, client = Options(**given), ServiceClient()
    if job := submit(client, options, partial(capture_command, list(command), options)):
        if not options.quiet:
            say(f"Job {job.id} submitted.")
        _attach(client, job, quiet=options.quiet)


@click.command()
@click.argument("job")
def attach(job: str) -> None:
    """Show a job's output from the start to its end, and bring back its files."""
    client = ServiceClient()
    _attach(client, client.get(job), quiet=False)


@click.command()
@click.argument("job")
def wait(job: str) -> None:
    """Wait for a job to end, and exit as it did."""
    client = ServiceClient()
    ended = client.wait(client.get(job).id, _Delays().tell)
    say(ended.summary)
    if not ended.results_held and client.results(ended).files:
        say(f"It wrote files: `jupyter jobs download-files {ended.id}` brings them back.")
    _exit_as(ended)


@click.command()
@_jobs_argument
@click.option("--force", is_flag=True, help="Skip the grace period.")
def kill(jobs: tuple[str, ...], force: bool) -> None:
    """Stop jobs, and wait until all their processes are gone."""
    client = ServiceClient()
    found = [client.get(job) for job in jobs]
    for job in found:
        client.kill(job.id, force=force)
    for job in found:
        say(
            ("Nothing to kill. " if job.status.ended else "")
            + client.wait(job.id, _Delays(quiet=True).tell).summary
        )


@click.command(params=list(RESTART_OPTIONS))
@click.argument("job")
def restart(job: str, **given: Any) -> None:
    """Run a job again from the same inputs, stopping it first. Prints the new id."""
    child = ServiceClient().restart(job, Options(**given).restart)
    say(*child.notices)
    click.echo(child.id)


@click.command("download-files")
@click.argument("job")
@click.option(
    "--output-dir",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Put them here, not in the folder that the job was submitted from.",
)
def download_files(job: str, output_dir: Path | None) -> None:
    """Bring back the files that a job wrote."""
    client = ServiceClient()
    found = client.get(job)
    if not found.status.ended:
        raise ConflictError(f"{found.summary} Wait for it with `jupyter jobs wait {found.id}`.")
    if not _bring_files(client, found, into=output_dir, quiet=False):
        say("There are no new files.")


class _Delays:
    """Says what a job waits for. Even a quiet run hears that its backend does not answer."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._quiet = quiet
        self._said = ""

    def tell(self, job: Job) -> None:
        is_news = job.is_out_of_sight or (job.is_delayed and not self._quiet)
        if is_news and job.summary != self._said:
            say(job.summary)
            self._said = job.summary


def _attach(client: ServiceClient, job: Job, *, quiet: bool) -> None:
    delays = _Delays(quiet=quiet)

    def show(item: dict[str, Any]) -> None:
        if item["type"] == "job":
            delays.tell(item["job"])
        print_output(item)

    try:
        while True:
            was_live, job = (
                not job.status.ended,
                client.follow(job.id, show, rich=False, system=False),
            )
            if not (was_live and job.restarted_as):
                break
            say(f"Job {job.id} was restarted as {job.restarted_as}, which is now followed.")
            job = client.get(job.restarted_as)
    except KeyboardInterrupt:
        say(
            f"\nDetached. Job {job.id} goes on: `jupyter jobs attach {job.id}` follows it again, "
            f"and `jupyter jobs kill {job.id}` stops it."
        )
        raise click.exceptions.Exit(130) from None
    _bring_files(client, job, into=None, quiet=quiet)
    if job.status is not Status.COMPLETED or not quiet:
        say(job.summary)
    if job.status is Status.FAILED:
        say(*missing_file_hints(client.blobs, client.spec(job.id), client.last_lines(job.id, 20)))
    _exit_as(job)


def _bring_files(client: ServiceClient, job: Job, *, into: Path | None, quiet: bool) -> bool:
    results, spec = client.results(job), client.spec(job.id)
    with store_with_progress(client.home.blobs, "Receiving", quiet=quiet) as store:
        returned = return_files(store, job, spec, results, into=into)
    say(*returned.notices)
    if returned.written and not quiet:
        say(f"Brought back {counted(len(returned.written), 'file')} to {into or job.folder}.")
    if returned.errors:
        retry = (
            f"They are still stored: try `jupyter jobs download-files {job.id} --output-dir DIR`."
        )
        raise StorageError("\n".join((*returned.errors, retry)))
    if not (results.cell and results.cell.state):
        client.mark_pulled(job)
    return bool(returned.written)


def _exit_as(job: Job) -> None:
    raise click.exceptions.Exit(0 if job.status is Status.COMPLETED else job.exit_code or 1)


COMMANDS = (run, attach, wait, kill, restart, download_files)
