"""What the commands share: printing, and options that DataSphere's scripts use too.

A job's output goes to our stdout and stderr byte for byte. Our own lines go to stderr.
"""

from __future__ import annotations

import base64
import copy
import json
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any

import click

from jupyterlab_jobs.model import events
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.options.flags import flags
from jupyterlab_jobs.options.option import Option
from jupyterlab_jobs.service_client import ServiceClient
from jupyterlab_jobs.service_client.page_links import page_url
from jupyterlab_jobs.storage.records import to_json

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
Verb = Callable[..., None]


def say(*lines: str) -> None:
    for line in lines:
        click.echo(line, err=True)


def print_json(value: Any) -> None:
    click.echo(json.dumps(to_json(value), indent=2))


def print_output(item: dict[str, Any]) -> None:
    if item["type"] == "text":
        is_error = item["stream"] in (events.STDERR, events.SYSTEM)
        target = (sys.stderr if is_error else sys.stdout).buffer
        target.write(base64.b64decode(item["data"]))
        target.flush()
    elif item["type"] == "notice":
        say(item["message"])


def job_argument(verb: Verb) -> Verb:
    """Give a command the argument JOB, which may also be written `--id JOB`."""

    @click.argument("job", required=False, metavar="JOB")
    @click.option("--id", "job_id", metavar="JOB", help="Another way to give the job.")
    @wraps(verb)
    def either(job: str | None, job_id: str | None, **given: Any) -> None:
        if (job is None) == (job_id is None):
            raise click.UsageError("Give one JOB: an id, the start of one, or a name.")
        verb(job=job_id if job is None else job, **given)

    return either


def output_options(verb: Verb) -> Verb:
    """Give a command `--json` and `--format`, as `as_json`, and `-o` to redirect its output."""

    @json_option
    @click.option("--format", "form", type=click.Choice(["table", "json"]), help="json is --json.")
    @file_option("Write to this file, not to stdout.")
    @wraps(verb)
    def formatted(as_json: bool, form: str | None, to_file: Path | None, **given: Any) -> None:
        given["as_json"] = as_json or form == "json"
        if not to_file:
            verb(**given)
            return
        with to_file.open("w", encoding="utf-8") as file, redirect_stdout(file):
            verb(**given)

    return formatted


def file_option(text: str) -> Callable[[Verb], Verb]:
    def check(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
        if path and not path.parent.is_dir():  # Checked now, before a job is started.
            raise click.BadParameter(f"There is no folder {path.parent}.")
        return path

    kind = click.Path(dir_okay=False, writable=True, path_type=Path)
    return click.option("-o", "to_file", metavar="FILE", type=kind, callback=check, help=text)


def _ignore_project(_: click.Context, __: click.Parameter, project: str | None) -> None:
    if project:
        say(f"-p {project} is not used: the backend in the configuration says where jobs go.")


project_option = click.option(
    "-p",
    "--project-id",
    metavar="ID",
    expose_value=False,
    callback=_ignore_project,
    help="DataSphere's project. It is accepted, with a notice.",
)


def with_datasphere_names(options: Iterable[Option]) -> list[click.Parameter]:
    """Return the flags of `options`, which also answer to DataSphere's names for them."""
    other = {"detach": ("--async",), "env": ("--env-var",), "instance": ("--cloud-instance-type",)}
    return flags(replace(each, aliases=each.aliases + other.get(each.name, ())) for each in options)


def alias(command: click.Command, name: str) -> click.Command:
    other = copy.copy(command)
    other.name, other.short_help = name, f"The same as {command.name}."
    return other


def say_page(client: ServiceClient, job: Job) -> None:
    if url := page_url(client.home, job.id):
        say(f"Its page: {url}")
