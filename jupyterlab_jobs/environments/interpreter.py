"""Describes a Python interpreter, by running `probe.py` under it."""

from __future__ import annotations

import json
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from jupyterlab_jobs.model.errors import InputError


@dataclass(frozen=True)
class Interpreter:
    """A Python's version, import path and packages."""

    executable: str
    version: str
    path: list[str] = field(default_factory=list)
    packages: dict[str, str] = field(default_factory=dict)  # versions, by canonical name

    @classmethod
    def from_probe(cls, output: str) -> Interpreter:
        # A site's start-up code may print before the probe does.
        return cls(**json.loads(output.splitlines()[-1]))


def probe_command(python: str) -> list[str]:
    return [python, "-c", Path(__file__).with_name("probe.py").read_text()]


def this_interpreter() -> Interpreter:
    version = ".".join(map(str, sys.version_info[:3]))
    return Interpreter(sys.executable, version, [str(entry) for entry in sys.path])


def describe_interpreter(python: str) -> Interpreter:
    """Describe an interpreter on the submitting machine."""
    try:
        done = subprocess.run(
            probe_command(python), capture_output=True, text=True, timeout=60, check=True
        )
        return Interpreter.from_probe(done.stdout)
    except (OSError, ValueError, IndexError, subprocess.SubprocessError) as error:
        cause = getattr(error, "strerror", None) or "it does not run as Python 3.7 or later"
        raise InputError(
            f"The job's packages are pinned from {python}, which cannot be asked for them: "
            f"{cause}. Submit the job from an environment that works."
        ) from None
