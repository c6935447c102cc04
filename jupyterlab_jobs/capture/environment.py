"""The environment variables that go with a job."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from jupyterlab_jobs.capture.options import Options
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.variables import describes_machine, looks_secret


@dataclass
class Environment:
    values: dict[str, str] = field(default_factory=dict)
    why: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    held_back: list[str] = field(default_factory=list)


def capture_environment(
    options: Options, *, set_here: dict[str, str], texts: Iterable[str]
) -> Environment:
    """`texts` are what the job's record will show, where no secret may stand."""
    found = Environment(secrets={name: _secret(name) for name in options.secret})
    for name, value in set_here.items():
        if describes_machine(name) or name in found.secrets:
            continue
        if looks_secret(name, value) or any(secret in value for secret in found.secrets.values()):
            found.held_back.append(name)
        else:
            found.values[name], found.why[name] = value, "set in the notebook"
    for pair in options.env:
        name, equals, value = pair.partition("=")
        if not name or not equals:
            raise InputError(f"--env takes NAME=VALUE, not {pair!r}.")
        found.values[name], found.why[name] = value, "--env"
    found.held_back = [name for name in found.held_back if name not in found.values]
    shown = [*texts, *options.env, options.name or "", options.desc or ""]
    for name, secret in found.secrets.items():
        if any(secret in text for text in shown):
            raise InputError(
                f"The value of the secret {name} is written out in the job's code or options, "
                f"which its record shows. Read it from the environment variable {name} instead."
            )
    return found


def set_since_start() -> dict[str, str]:
    """What this process has set, also before the extension was loaded."""
    import psutil

    initial = psutil.Process().environ()
    return {name: value for name, value in os.environ.items() if initial.get(name) != value}


def _secret(name: str) -> str:
    if "=" in name:
        name = name.partition("=")[0]
        raise InputError(
            f"--secret takes a name alone. Set {name} in the environment, then name it."
        )
    if not os.environ.get(name):
        raise InputError(f"--secret {name}: there is no such environment variable. Set it first.")
    return os.environ[name]
