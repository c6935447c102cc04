"""DataSphere's ways to say things, so that scripts written for it need little change."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import wraps
from pathlib import Path
from typing import Any

import click

from jupyterlab_jobs.cli.terminal import json_option, say

Verb = Callable[..., None]


def job_argument(verb: Verb) -> Verb:
    """JOB, or `--id JOB`."""

    @click.argument("job", required=False, metavar="JOB")
    @click.option("--id", "job_id", metavar="JOB", help="Another way to give the job.")
    @wraps(verb)
    def either(job: str | None, job_id: str | None, **given: Any) -> None:
        if (job is None) == (job_id is None):
            raise click.UsageError("Give one JOB: an id, the start of one, or a name.")
        verb(job=job_id if job is None else job, **given)

    return either


def printing(verb: Verb) -> Verb:
    """Gives `as_json`, and sends what is printed where -o says."""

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
        if path and not path.parent.is_dir():  # Later, the job would be under way.
            raise click.BadParameter(f"There is no folder {path.parent}.")
        return path

    kind = click.Path(dir_okay=False, writable=True, path_type=Path)
    return click.option("-o", "to_file", metavar="FILE", type=kind, callback=check, help=text)


def _no_projects(_: click.Context, __: click.Parameter, project: str | None) -> None:
    if project:
        say(f"-p {project} is not used: the backend in the configuration says where jobs go.")


project_option = click.option(
    "-p",
    "--project-id",
    metavar="ID",
    expose_value=False,
    callback=_no_projects,
    help="DataSphere's project. It is accepted, with a notice.",
)


def respelt(options: list[click.Option]) -> list[click.Parameter]:
    """The same options, under DataSphere's names too."""
    others = {"detach": "--async", "env": "--env-var", "instance": "--cloud-instance-type"}
    copies = [copy.copy(option) for option in options]
    for option in copies:
        if option.name in others:
            option.opts = [*option.opts, others[option.name]]
    return list(copies)


def alias(command: click.Command, name: str) -> click.Command:
    other = copy.copy(command)
    other.name, other.short_help = name, f"The same as {command.name}."
    return other
