"""The doctor's steps on the far side."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from jupyterlab_jobs.backends.checks import folder_check
from jupyterlab_jobs.backends.protocol import Request
from jupyterlab_jobs.backends.schedulers.base import Scheduler, ShellSettings
from jupyterlab_jobs.backends.schedulers.host import Host
from jupyterlab_jobs.backends.schedulers.login import run_after_setup
from jupyterlab_jobs.model.backends import Check
from jupyterlab_jobs.model.errors import InputError, JobsError
from jupyterlab_jobs.model.text.units import format_count

_CONTAINER_ENGINES = ("apptainer", "singularity", "podman", "docker")
_LOGIND = Path("/etc/systemd/logind.conf")


def site_checks(scheduler: Scheduler[Any]) -> Iterator[Check]:
    settings: ShellSettings = scheduler.settings
    yield folder_check(scheduler.home.root)
    if settings.setup:
        yield _step("Setup lines", lambda: _run(settings, "echo they run", "Mend `setup`."))
    yield _step("Nodes", lambda: format_count(len(scheduler.nodes()), "node"))
    yield _step("A job of the default size", lambda: _accepted(scheduler))
    if isinstance(scheduler, Host):
        yield _step("Jobs outlive the connection", _lingering)
    if python := settings.python:
        script = f"{shlex.quote(str(Path(python).expanduser()))} --version"
        yield _step("Interpreter", lambda: _run(settings, script, "Correct the key `python`."))
    if settings.image:
        script = " || ".join(f"command -v {engine}" for engine in _CONTAINER_ENGINES)
        remedy = f"None of {', '.join(_CONTAINER_ENGINES)} is on PATH. Load one in `setup`."
        yield _step("Container engine", lambda: _run(settings, script, remedy))
    folders = dict.fromkeys(settings.shared_paths, "shared-paths")
    for folder, key in (folders | ({settings.wheels: "wheels"} if settings.wheels else {})).items():
        exists = Path(folder).expanduser().is_dir()
        yield Check(folder, exists, "" if exists else f"It is not there. Correct the key `{key}`.")


def _step(title: str, work: Callable[[], str]) -> Check:
    try:
        return Check(title, passed=True, detail=work())
    except JobsError as error:
        return Check(title, passed=False, detail=str(error))


def _run(settings: ShellSettings, script: str, remedy: str) -> str:
    is_run, said = run_after_setup(settings.setup, ["sh", "-c", script])
    if not is_run:
        raise InputError(f"{said}\n{remedy}".strip())
    return said


def _accepted(scheduler: Scheduler[Any]) -> str:
    scheduler.vet(Request())
    return "would be accepted"


def _lingering() -> str:
    with suppress(OSError):
        if re.search(r"(?m)^KillUserProcesses=(yes|true)", _LOGIND.read_text()):
            raise InputError(
                f"{_LOGIND} has KillUserProcesses=yes, which ends jobs when the link closes. "
                "Ask the administrator to add your account to KillExcludeUsers."
            )
    return ""
