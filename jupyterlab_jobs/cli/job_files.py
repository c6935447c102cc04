"""The verbs for job files, and those that run an earlier job with other values."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from jupyterlab_jobs.cli.running import follow_new
from jupyterlab_jobs.cli.spellings import file_option, job_argument, project_option, respelt
from jupyterlab_jobs.cli.submitting import announce, say_page, submit
from jupyterlab_jobs.cli.terminal import print_json, say
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.model.spec import JobSpec, PlacementQuery, Private
from jupyterlab_jobs.options.definitions import (
    FAILED_OPTION,
    JOB_OPTIONS,
    RESTART_OPTIONS,
    Options,
    pairs,
)
from jupyterlab_jobs.service_client import ServiceClient
from jupyterlab_jobs.service_client.progress import store_with_progress
from jupyterlab_jobs.storage.records import find_record

_id_file_option = file_option('Write {"job_id": ID} to this file.')


def _job_options(*names: str) -> list[click.Option]:
    return [option for option in JOB_OPTIONS if option.name in names]


_CHANGES = [
    *RESTART_OPTIONS,
    *_job_options("name", "desc", "env"),
    click.Option(["--arg"], metavar="K=V", multiple=True, help="Change one of a job file's args."),
    click.Option(
        ["--var"], metavar="K=PATH", multiple=True, help="Change a job file's input or output."
    ),
]


@click.command(params=respelt(JOB_OPTIONS))
@click.option(
    "-c",
    "--config",
    "path",
    required=True,
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The job file.",
)
@project_option
@_id_file_option
def execute(path: Path, to_file: Path | None, **given: Any) -> None:
    """Run a job file, and bring back the files that it writes.

    Options win over the file's keys. Its paths start at the current folder.
    """
    from jupyterlab_jobs.capture.jobfile.reader import capture_job_file, read_job_file

    client = ServiceClient()
    file = read_job_file(path, client.configuration()["data"], given)
    if to_file and file.options.cron:
        raise InputError("-o is for a job's id, and a schedule makes no job yet. Leave it out.")
    with file.gathered.placing_errors():
        job = submit(client, file.options, partial(capture_job_file, file), partial(_note, to_file))
    if job:
        follow_new(client, job, quiet=file.options.quiet)


@click.command()
def schema() -> None:
    """Print the JSON Schema of job files, for an editor."""
    from jupyterlab_jobs.capture.jobfile import schema

    print_json(schema.schema())


@click.command(params=respelt([*_CHANGES, FAILED_OPTION]))
@job_argument
def restart(job: str, arg: tuple[str, ...], var: tuple[str, ...], **given: Any) -> None:
    """Run a job again from the same inputs, stopping it first. Prints the new id."""
    client, options = ServiceClient(), Options(**given)
    changes, found = options.restart, client.get(job)
    if arg or var or options.env or options.name or options.desc:
        spec, secrets = _changed(client, found, options, arg, var)
        changes = replace(changes, spec=spec, secrets=secrets)
    child = client.restart(found.id, changes)
    say(*child.notices)
    if arg or var or options.env:
        say(f"It has any checkpoints of {found.id}, made with other values. `fork` starts afresh.")
    click.echo(child.id)
    say_page(client, child)


@click.command(params=respelt([*_CHANGES, *_job_options("detach", "quiet")]))
@_id_file_option
@job_argument
def fork(
    job: str, arg: tuple[str, ...], var: tuple[str, ...], to_file: Path | None, **given: Any
) -> None:
    """Run a copy of a job with other values, and wait for it. The job itself is left alone."""
    from jupyterlab_jobs.capture.inputs.environment import capture_environment

    client, options = ServiceClient(), Options(**given)
    found = client.get(job)
    spec, secrets = _changed(client, found, options, arg, var)
    secrets = _written_secrets(client, found) | secrets
    named = Options(secret=[name for name in spec.secrets if name not in secrets])
    environment = capture_environment(named, at_start=os.environ)
    environment.private.secrets.update(secrets)
    digest = environment.private_digest(client.home)
    spec = replace(spec, start_at=None, after=[], private_digest=digest, detached=options.detach)
    copy = client.submit(spec, environment.private)
    _note(to_file, copy)
    say(*copy.notices)
    if options.detach:
        announce(client, copy, quiet=options.quiet)
    else:
        follow_new(client, copy, quiet=options.quiet)


def _changed(
    client: ServiceClient, job: Job, options: Options, arg: tuple[str, ...], var: tuple[str, ...]
) -> tuple[JobSpec, dict[str, str]]:
    """With the secrets that are new."""
    from jupyterlab_jobs.capture.overriding import Overrides, overridden

    values = (pairs("--arg", list(arg)), pairs("--var", list(var)), pairs("--env", options.env))
    spec = client.spec(job.id)
    placement, timeout = spec.placement.changed(options.placement), options.timeout or spec.timeout
    grant = client.grant(
        PlacementQuery.of(replace(spec, placement=placement, timeout=timeout), Private())
    )
    with store_with_progress(client.home.blobs, "Sending", quiet=options.quiet) as store:
        changes = Overrides(*values, options.name, options.desc)
        spec, secrets, notices = overridden(spec, changes, grant, store)
    say(*notices)
    return replace(spec, placement=placement, timeout=timeout), secrets


def _written_secrets(client: ServiceClient, job: Job) -> dict[str, str]:
    """Those that were given with the job, and not read from the environment that it had."""
    private = find_record(Private, client.home.job(job.id).private) or Private()
    environment = private.environment or {}
    return {name: text for name, text in private.secrets.items() if environment.get(name) != text}


def _note(file: Path | None, job: Job) -> None:
    if file:
        file.write_text(f"{json.dumps({'job_id': job.id})}\n")


COMMANDS = (execute, schema, restart, fork)
