"""The verbs that start, follow and stop jobs."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import click

from jupyterlab_jobs.cli.spellings import alias, job_argument
from jupyterlab_jobs.cli.submitting import say_page, submit
from jupyterlab_jobs.cli.terminal import print_output, say
from jupyterlab_jobs.model.errors import ConflictError, InputError
from jupyterlab_jobs.model.job import Job, Status
from jupyterlab_jobs.model.text.units import format_count
from jupyterlab_jobs.options.definitions import JOB_OPTIONS, Options, pairs
from jupyterlab_jobs.service_client import ServiceClient
from jupyterlab_jobs.service_client.download import (
    Delivery,
    bring_files,
    folder_of,
    sweep_folder,
    undo_files,
    undo_summary,
)
from jupyterlab_jobs.service_client.trials import trials_table
from jupyterlab_jobs.service_client.unsent import failure_hints


class _Run(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """What follows a program is the program's. What follows a notebook is ours."""
        command = self.make_parser(ctx).parse_args(list(args))[0].get("command")
        ctx.allow_interspersed_args = isinstance(command, tuple) and _is_notebook(command)
        return super().parse_args(ctx, args)


def _is_notebook(command: tuple[str, ...]) -> bool:
    return bool(command) and command[0].endswith(".ipynb")


@click.command(
    cls=_Run, params=list(JOB_OPTIONS), context_settings={"allow_interspersed_args": False}
)
@click.option("--param", metavar="K=V", multiple=True, help="Set a parameter of the notebook.")
@click.argument("command", nargs=-1)
def run(command: tuple[str, ...], param: tuple[str, ...], **given: Any) -> None:
    """Run a command or a notebook as a job, and bring back the files that it writes.

    \b
    It runs in a folder of its own, with the files that it names:
      jupyter jobs run -- python train.py
      jupyter jobs run train.ipynb --param lr=0.01
    """
    if not command:
        raise InputError("Give a command after --, as in: jupyter jobs run -- python train.py")
    options, client = Options(**given), ServiceClient()
    if _is_notebook(command):
        from jupyterlab_jobs.capture.analysis.parameters import Untyped
        from jupyterlab_jobs.capture.work.notebook import capture_notebook

        parameters = {k: Untyped(v) for k, v in pairs("--param", list(param)).items()}
        if command[1:]:
            raise InputError(f"A notebook takes no {command[1]!r}. Write --param NAME=VALUE.")
        capture = partial(capture_notebook, Path(command[0]), parameters, options)
    elif param:
        raise InputError("--param is for notebooks. Give a command its arguments after its name.")
    else:
        from jupyterlab_jobs.capture.work.command import capture_command

        capture = partial(capture_command, list(command), options)
    if job := submit(client, options, capture):
        follow_new(client, job, quiet=options.quiet)


def follow_new(client: ServiceClient, job: Job, *, quiet: bool) -> None:
    if not quiet:
        say(f"Job {job.id} submitted.")
        say_page(client, job)
    _attach(client, job, quiet=quiet)


@click.command()
@job_argument
def attach(job: str) -> None:
    """Show a job's output from the start to its end, and bring back its files."""
    client = ServiceClient()
    _attach(client, client.get(job), quiet=False)


@click.command()
@job_argument
def wait(job: str) -> None:
    """Wait for a job to end, and exit as it did."""
    client = ServiceClient()
    ended = client.wait(client.get(job).id, Delays().tell)
    say(ended.summary)
    if not ended.results_held and client.results(ended).files:
        say(f"It wrote files: `jupyter jobs download-files {ended.id}` brings them back.")
    _exit_as(ended)


@click.command()
@click.argument("jobs", metavar="JOB...", nargs=-1)
@click.option("--id", "ids", metavar="JOB", multiple=True, help="Another way to give a job.")
@click.option("--force", is_flag=True, help="Skip the grace period.")
@click.option("--graceful", "-g", is_flag=True, help="Keep the grace period, as is the default.")
def kill(jobs: tuple[str, ...], ids: tuple[str, ...], force: bool, graceful: bool) -> None:
    """Stop jobs, and wait until all their processes are gone."""
    if not (jobs or ids):
        raise InputError("Give a JOB: an id, the start of one, or a name.")
    if force and graceful:
        raise InputError("--force and --graceful contradict each other. Give one of them.")
    client = ServiceClient()
    found = [client.get(job) for job in (*jobs, *ids)]
    for job in found:
        client.kill(job.id, force=force)
    for job in found:
        say(
            ("Nothing to kill. " if job.status.ended else "")
            + client.wait(job.id, Delays(quiet=True).tell).summary
        )


@click.command("download-files")
@job_argument
@click.option(
    "--output-dir",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Put them here, not in the folder that the job was submitted from.",
)
@click.option("--force", is_flag=True, help="Also replace files that you have changed since.")
def download_files(job: str, output_dir: Path | None, force: bool) -> None:
    """Bring back the files that a job wrote."""
    client = ServiceClient()
    found = client.get(job)
    if not found.status.ended:
        raise ConflictError(f"{found.summary} Wait for it with `jupyter jobs wait {found.id}`.")
    if not _bring_files(client, found, Delivery(output_dir, force=force, again=True), quiet=False):
        say("There are no new files.")


@click.command()
@job_argument
def undo(job: str) -> None:
    """Put back the files that a job replaced or deleted here, and remove those that it added."""
    client = ServiceClient()
    found = client.get(job)
    say(undo_summary(found, undo_files(client, found, say)))


class Delays:
    """Says what a job waits for. Even a quiet run hears that its backend does not answer."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._quiet = quiet
        self._said = ""

    def tell(self, job: Job) -> None:
        is_news = job.is_unreachable or (bool(job.is_delayed or job.trials) and not self._quiet)
        is_news = is_news and not job.status.ended
        if is_news and job.summary != self._said:
            say(job.summary)
            self._said = job.summary


def _attach(client: ServiceClient, job: Job, *, quiet: bool) -> None:
    delays = Delays(quiet=quiet)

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
    if job.trials:
        click.echo(trials_table(client.trials(job.id)[1]))
    _bring_files(client, job, Delivery(), quiet=quiet)
    if job.status is not Status.COMPLETED or not quiet or (job.trials and job.trials.failed):
        say(job.summary)
    if job.status is Status.FAILED:
        say(*failure_hints(client.spec(job.id), client.last_lines(job.id, 20)))
    _exit_as(job)


def _bring_files(client: ServiceClient, job: Job, how: Delivery, *, quiet: bool) -> bool:
    written = bring_files(client, job, say, how, quiet=quiet)
    if written and not quiet:
        folder = how.into or (sweep_folder if job.trials else folder_of)(job)
        say(f"Brought back {format_count(len(written), 'file')} to {folder}.")
    return bool(written)


def _exit_as(job: Job) -> None:
    raise click.exceptions.Exit(0 if job.status is Status.COMPLETED else job.exit_code or 1)


COMMANDS = (run, attach, wait, kill, alias(kill, "cancel"), download_files, undo)
