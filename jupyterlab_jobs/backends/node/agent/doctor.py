"""The steps of `jupyter jobs doctor` that run on the login node."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from jupyterlab_jobs.backends.local.machine import folder_check
from jupyterlab_jobs.backends.node.schedulers.base import AgentSettings, Scheduler
from jupyterlab_jobs.backends.node.schedulers.host import HostScheduler
from jupyterlab_jobs.backends.node.schedulers.login import run_after_setup
from jupyterlab_jobs.backends.protocol import Request
from jupyterlab_jobs.model.backends import Check
from jupyterlab_jobs.model.errors import InputError, JobsError
from jupyterlab_jobs.model.text.units import format_count

_CONTAINER_ENGINES = ("apptainer", "singularity", "podman", "docker")
_LOGIND = Path("/etc/systemd/logind.conf")


def site_checks(scheduler: Scheduler[Any]) -> Iterator[Check]:
    settings: AgentSettings = scheduler.settings
    yield folder_check(scheduler.home.root)
    if settings.setup:
        yield _step("Setup lines", lambda: _run(settings, "echo they run", "Mend `setup`."))
    yield _step("Nodes", lambda: format_count(len(scheduler.nodes()), "node"))
    yield _step("A job of the default size", lambda: _check_default_job(scheduler))
    if isinstance(scheduler, HostScheduler):
        yield _step("Jobs outlive the connection", _check_logind)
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


def _run(settings: AgentSettings, script: str, remedy: str) -> str:
    is_run, output = run_after_setup(settings.setup, ["sh", "-c", script])
    if not is_run:
        raise InputError(f"{output}\n{remedy}".strip())
    return output


def _check_default_job(scheduler: Scheduler[Any]) -> str:
    scheduler.validate(Request())
    return "would be accepted"


def _check_logind() -> str:
    with suppress(OSError):
        if re.search(r"(?m)^KillUserProcesses=(yes|true)", _LOGIND.read_text()):
            raise InputError(
                f"{_LOGIND} has KillUserProcesses=yes, which ends jobs when the link closes. "
                "Ask the administrator to add your account to KillExcludeUsers."
            )
    return ""
