"""Finds the variables that a scheduler's commands would have in the user's own shell."""

from __future__ import annotations

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jupyterlab_jobs.backends.node.shell import after_setup
from jupyterlab_jobs.model.errors import UnreachableError

COMMAND_SECONDS = 100
_INTERACTIVE_SECONDS = 20
_DEFAULT = re.compile(r"SBATCH_\w+|SLURM_CLUSTERS|PBS_DEFAULT", re.ASCII)
_PROFILES = (
    ".profile", ".bash_profile", ".bash_login", ".bashrc", ".zshenv", ".zprofile", ".zshrc",
    ".cshrc", ".tcshrc", ".login", ".config/fish/config.fish",
)  # fmt: skip
_PRINT_VARIABLES = "import json, os; print(); print(json.dumps(dict(os.environ)))"


class LoginEnvironment(NamedTuple):
    """A login shell's variables after the `setup` lines."""

    variables: dict[str, str]
    failure: str | None  # of the setup lines


def submission_defaults(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that choose a job's account, partition, cluster and the like."""
    return {name: value for name, value in variables.items() if _DEFAULT.fullmatch(name)}


class LoginShell:
    """Reads and caches the environment: the profile, the submitter's variables, then `setup`."""

    def __init__(self, setup: list[str], *, is_submitters_machine: bool) -> None:
        self._setup = setup
        # There our PATH is the user's own, and a profile may put the system's folders before it.
        self._own = {"PATH": os.environ.get("PATH", os.defpath)} if is_submitters_machine else {}
        self._lock = threading.Lock()
        self._read_for: object = None
        self._last: LoginEnvironment | None = None

    def for_submitting(self, submitters: Mapping[str, str]) -> LoginEnvironment:
        """Return the environment, read again if the submitter's variables or a profile changed."""
        exported = submission_defaults(submitters)
        with self._lock:
            if (state := (exported, _profile_times())) != self._read_for or not self._last:
                self._last, self._read_for = self._read(exported), state
            return self._last

    def for_queries(self) -> LoginEnvironment:
        return self._last or self.for_submitting({})

    def _read(self, exported: dict[str, str]) -> LoginEnvironment:
        defaults = {**_interactive_defaults(), **exported}
        exports = [f"export {name}={shlex.quote(value)}" for name, value in defaults.items()]
        exports += [f'export {k}={shlex.quote(v)}:"${k}"' for k, v in self._own.items()]
        # Some lines work only on a compute node. At a prompt, the others would still count.
        lenient = [f"eval {shlex.quote(line)} || :" for line in self._setup]
        failure = None
        for lines in (self._setup, lenient, []):
            program = [sys.executable, "-I", "-S", "-c", _PRINT_VARIABLES]
            is_run, printed = run_after_setup([*exports, *lines], program)
            if is_run:
                with suppress(ValueError):  # A profile may end the shell, or replace it.
                    return LoginEnvironment(dict(json.loads(printed)), failure)
            failure = failure or printed
        return LoginEnvironment({**os.environ, **defaults}, failure)


def run_after_setup(setup: list[str], command: list[str]) -> tuple[bool, str]:
    """Run a command. Return True and its last line, or False and the end of its errors."""
    code, output, errors = _run(after_setup(setup, command, login=True), COMMAND_SECONDS)
    if code is None:
        raise UnreachableError(f"A login shell takes more than {COMMAND_SECONDS} seconds.")
    return not code, errors[-500:] if code else output.rpartition("\n")[2]


def _interactive_defaults() -> dict[str, str]:
    """Read the defaults of an interactive shell, since many a ~/.bashrc skips all others."""
    shell = os.environ.get("SHELL", "bash")
    options = ["-i"] if shell.endswith("csh") else ["-l", "-i"]  # csh takes -l only by itself.
    try:
        _, output, _ = _run([shell, *options, "-c", "echo; env"], _INTERACTIVE_SECONDS)
    except OSError:
        return {}
    pairs = (line.partition("=") for line in output.splitlines())
    return submission_defaults({name: value for name, is_set, value in pairs if is_set})


def _run(command: list[str], seconds: float) -> tuple[int | None, str, str]:
    """Return the exit code, or None after a timeout, then the output and the errors."""
    # Files, not pipes: what a setup line leaves running would hold a pipe open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        code = None
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, start_new_session=True
        ) as shell:
            try:
                code = shell.wait(seconds)
            except subprocess.TimeoutExpired:
                os.killpg(shell.pid, signal.SIGKILL)
        output.seek(0)
        errors.seek(0)
        printed, errors_text = (file.read().decode(errors="replace") for file in (output, errors))
    return code, printed.strip(), errors_text.strip()


def _profile_times() -> dict[str, int]:
    times = {}
    for name in _PROFILES:
        with suppress(OSError):
            times[name] = (Path.home() / name).stat().st_mtime_ns
    return times
