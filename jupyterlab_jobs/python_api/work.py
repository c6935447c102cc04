"""What a program may hand to `Client`, and how each kind is captured."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.options.definitions import Options
from jupyterlab_jobs.python_api.keywords import Location, plain

if TYPE_CHECKING:
    from jupyterlab_jobs.blobs import BlobStore
    from jupyterlab_jobs.capture.draft import Draft
    from jupyterlab_jobs.model.job import ResolvedPlacement
    from jupyterlab_jobs.service_client import ServiceClient

    Capture = Callable[[ResolvedPlacement, BlobStore], Draft]


@dataclass
class JobFile:
    """A job file, as `jupyter jobs execute` runs it. Options win over its keys."""

    template_fields: ClassVar = ("path",)  # Airflow renders these

    path: Location


@dataclass
class Notebook:
    """A whole notebook, with values for its cell that is tagged `parameters`."""

    template_fields: ClassVar = ("path", "parameters")

    path: Location
    parameters: Mapping[str, object] = field(default_factory=dict)


Work = str | Sequence[Location | float] | JobFile | Notebook


@contextmanager
def planned(
    work: Work, given: dict[str, Any], service: ServiceClient
) -> Iterator[tuple[Options, Capture]]:
    """`given` are fields of `Options`. Within it, an error about a job file names its line."""
    if isinstance(work, JobFile):
        from jupyterlab_jobs.capture.jobfile.reader import capture_job_file, read_job_file

        file = read_job_file(Path(work.path), service.configuration()["data"], given)
        if file.options.dry_run and not given.get("dry_run"):
            raise InputError(f"{work.path} has `dry-run`. Remove that, or call Client.preview.")
        with file.gathered.placing_errors():
            yield file.options, partial(capture_job_file, file)
    elif isinstance(work, Notebook):
        from jupyterlab_jobs.capture.work.notebook import capture_notebook

        options = Options(**given)
        yield options, partial(capture_notebook, Path(work.path), work.parameters, options)
    else:
        from jupyterlab_jobs.capture.work.command import Beyond, capture_command

        options, beyond = Options(**given), Beyond(name=work if isinstance(work, str) else "")
        yield options, partial(capture_command, _command(work), options, beyond=beyond)


def _command(work: object) -> list[str]:
    lone = os.fspath(work) if isinstance(work, str | os.PathLike) else ""
    for kind, endings in (("Notebook", ".ipynb"), ("JobFile", (".yaml", ".yml"))):
        if lone.endswith(endings) and os.path.isfile(lone):  # noqa: PTH113 - Path.is_file raises for a name that is too long
            raise InputError(f"{lone} is no command. Give {kind}({lone!r}).")
    if isinstance(work, str):
        command = ["sh", "-c", plain("The command", work)] if work.strip() else []
    elif isinstance(work, Sequence) and not isinstance(work, bytes):
        command = [plain("A word of the command", word) for word in work]
    else:
        example = ["python", lone or "train.py"]
        raise InputError(f"A command is a line for the shell, or a list such as {example}.")
    if not (command and command[0]):
        raise InputError('The command is empty. Give one such as ["python", "train.py"].')
    return command
