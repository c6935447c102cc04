"""The arguments of `Client`'s methods, and their conversion to work and options."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.options.definitions import Options, PathArg, options_for
from jupyterlab_jobs.options.option import For, read_keywords
from jupyterlab_jobs.options.value_types import as_text

if TYPE_CHECKING:  # Airflow imports this module each time that it parses a DAG.
    from jupyterlab_jobs.capture.draft import Work
    from jupyterlab_jobs.service_client import ServiceClient

# These options choose what a call does and returns, so Python has a method for each.
METHODS = {
    "cron": "Call Client.schedule(work, cron).",
    "dry_run": "Call Client.preview(work).",
    "detach": "Client.submit always returns at once.",
}


@dataclass
class JobFile:
    """A job file, as `jupyter jobs execute` runs it. Options win over its keys."""

    template_fields: ClassVar = ("path",)  # Airflow renders these

    path: PathArg


@dataclass
class Notebook:
    """A whole notebook, with values for its cell that is tagged `parameters`."""

    template_fields: ClassVar = ("path", "parameters")

    path: PathArg
    parameters: Mapping[str, object] = field(default_factory=dict)


WorkArg = str | Sequence[PathArg | float] | JobFile | Notebook


def make_work(
    service: ServiceClient, work: WorkArg, keywords: Mapping[str, Any], **mode: Any
) -> Work:
    """Convert the arguments of `Client.submit`. `mode` is `dry_run` or `cron`, for the others."""
    fields = option_fields(keywords, For.COMMAND) | mode
    if isinstance(work, Notebook):
        from jupyterlab_jobs.capture.work.notebook import NotebookWork

        return NotebookWork(Options(**fields), Path(work.path), work.parameters)
    if not isinstance(work, JobFile):
        from jupyterlab_jobs.capture.work.command import CommandExtras, CommandWork

        extras = CommandExtras(name=work if isinstance(work, str) else "")
        return CommandWork(Options(**fields), _command(work), extras)
    from jupyterlab_jobs.capture.jobfile.reader import JobFileWork

    file = JobFileWork.read(Path(work.path), service.configuration()["data"], fields)
    if file.options.dry_run and not mode.get("dry_run"):
        raise InputError(f"{work.path} has `dry-run`. Remove that, or call Client.preview.")
    if file.options.cron and not mode:
        raise InputError("The job file has `cron`. Give it to Client.schedule.")
    return file


def option_fields(keywords: Mapping[str, Any], command: For) -> dict[str, Any]:
    """Convert keyword arguments to fields of `Options`."""
    for name in filter(METHODS.get, keywords):
        raise InputError(f"{name} is not a keyword in Python. {METHODS[name]}")
    return read_keywords(keywords, (o for o in options_for(command) if o.name not in METHODS))


def _command(work: object) -> list[str]:
    lone = os.fspath(work) if isinstance(work, str | os.PathLike) else ""
    for kind, endings in (("Notebook", ".ipynb"), ("JobFile", (".yaml", ".yml"))):
        if lone.endswith(endings) and os.path.isfile(lone):  # noqa: PTH113 - Path.is_file raises for a name that is too long
            raise InputError(f"{lone} is no command. Give {kind}({lone!r}).")
    if isinstance(work, str):
        command = ["sh", "-c", as_text("The command", work)] if work.strip() else []
    elif isinstance(work, Sequence) and not isinstance(work, bytes):
        command = [as_text("A word of the command", word) for word in work]
    else:
        example = ["python", lone or "train.py"]
        raise InputError(f"A command is a line for the shell, or a list such as {example}.")
    if not (command and command[0]):
        raise InputError('The command is empty. Give one such as ["python", "train.py"].')
    return command
