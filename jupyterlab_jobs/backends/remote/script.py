"""The shell script that starts a runner on a node. Only the site's own `setup` lines are code."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path

_PYTHONS = ("python3", *(f"python3.{minor}" for minor in range(14, 9, -1)), "python")
_IS_RECENT = "import sys; sys.version_info >= (3, 10) or sys.exit(1); print(sys.executable)"
_GPUS = "CUDA_VISIBLE_DEVICES"


def our_command(module: str, *arguments: str | Path) -> list[str]:
    """Runs one of our modules from the bundle that this process came from."""
    code = Path(__file__).parents[__name__.count(".")]
    return [sys.executable, str(code), f"jupyterlab_jobs.{module}", *map(str, arguments)]


def find_python(preferred: list[str | None]) -> str:
    """Shell code that sets `python` to a recent enough interpreter, or to nothing."""
    names = " ".join(map(_path, (*filter(None, preferred), *_PYTHONS)))
    check = f'"$p" -S -c {shlex.quote(_IS_RECENT)} </dev/null 2>/dev/null'
    return f"python=$(for p in {names}; do {check} && break; done)"


def after_setup(setup: list[str], command: list[str], *, login: bool) -> list[str]:
    """`command`, run in the place of a shell that has run the `setup` lines.

    A login shell is what defines `module`. But a profile must neither drop what is on PATH nor
    choose other GPUs than those that the job was given.
    """
    lines = ['PATH="$PATH:$1"', "jobs_gpus=$2", "set --"]
    for line in setup:
        complaint = shlex.quote(f"This setup line failed: {line}")
        lines.append(f"eval {shlex.quote(line)} || {{ printf '%s\\n' {complaint} >&2; exit 1; }}")
    lines.append(f'[ "$jobs_gpus" = any ] || export {_GPUS}="$jobs_gpus"')
    lines.append(f"exec {shlex.join(command)}")
    shell = f'"$(command -v bash || echo sh)" {"-l " if login else ""}-c'
    return ["sh", "-c", f'exec {shell} "$0" setup "$PATH" "${{{_GPUS}-any}}"', "\n".join(lines)]


def _path(text: str) -> str:
    return f"~/{shlex.quote(text[2:])}" if text.startswith("~/") else shlex.quote(text)
