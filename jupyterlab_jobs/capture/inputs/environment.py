"""The environment variables that go with a job."""

from __future__ import annotations

import hmac
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from jupyterlab_jobs.model.envvars import (
    describes_machine,
    ignores_notebook_edits,
    is_cache_variable,
)
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.spec import Private
from jupyterlab_jobs.options.definitions import Options, pairs
from jupyterlab_jobs.secrets.patterns import looks_secret
from jupyterlab_jobs.secrets.placeholders import secrets_pattern
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.util.disk import atomic_write


@dataclass
class Environment:
    private: Private = field(repr=False)
    values: dict[str, str] = field(default_factory=dict)
    why: dict[str, str] = field(default_factory=dict)
    secret_looking: list[str] = field(default_factory=list)
    left_behind: list[str] = field(default_factory=list)

    def prepare_for_another_machine(self, strings: Iterable[str]) -> None:
        """A job there inherits nothing, so the variables that its code names must travel."""
        for name in sorted((os.environ.keys() & strings) - {*self.values, *self.private.secrets}):
            if not describes_machine(name) and name not in self.secret_looking:
                self.add(name, "named by the code")
        for name in [name for name in self.values if self.why[name] != "--env"]:
            if is_cache_variable(name):
                del self.values[name], self.why[name]
                self.left_behind.append(name)

    def add(self, name: str, why: str) -> None:
        value = os.environ[name]
        if self._is_secret(name, value):
            self.secret_looking.append(name)
        else:
            self.values[name], self.why[name] = value, why

    def give(self, name: str, value: str) -> None:
        """For --env. To give a secret so is to name it."""
        if name in self.private.secrets:
            raise InputError(f"{name} is given to both --env and --secret. Give it to one.")
        if self._is_secret(name, value):
            self.private.secrets[name] = value
        else:
            self.values[name], self.why[name] = value, "--env"

    def held_back(self) -> list[str]:
        """The notice for a job on another machine."""
        if not (names := self.secret_looking):
            return []
        remedy = f"To pass one to the job, add --secret {names[0]}."
        return [f"These look secret, so they stay on this machine: {', '.join(names)}. {remedy}"]

    def private_digest(self, home: Home) -> str:
        """Keyed, so that the record does not let anyone test guesses of a password."""
        names = os.environ.keys() & {*self.secret_looking, "CUDA_VISIBLE_DEVICES"}
        inherited = {name: os.environ[name] for name in names}
        if not (values := sorted((inherited | self.private.secrets).items())):
            return ""
        if not home.key.exists():
            home.create()
            with atomic_write(home.key) as file:
                file.write(os.urandom(32))
        return hmac.new(home.key.read_bytes(), ascii(values).encode(), "sha256").hexdigest()

    def _is_secret(self, name: str, value: str) -> bool:
        known = secrets_pattern(self.private.secrets.values())
        return looks_secret(name, value) or bool(known and re.search(known, value))


def capture_environment(options: Options, *, at_start: Mapping[str, str]) -> Environment:
    """`at_start` is the environment before the notebook set any of it."""
    base = {name: value for name, value in os.environ.items() if not ignores_notebook_edits(name)}
    base |= {name: value for name, value in at_start.items() if ignores_notebook_edits(name)}
    secrets = {name: _secret(name) for name in options.secret}
    found = Environment(Private(base, secrets))
    given = {*secrets, *(pair.partition("=")[0] for pair in options.env)}
    for name, value in os.environ.items():
        if at_start.get(name) == value or name in given:
            continue
        if describes_machine(name):
            found.left_behind += [name] * ignores_notebook_edits(name)
        else:
            found.add(name, "set in the notebook")
    for name, value in pairs("--env", options.env).items():
        found.give(name, value)
    return found


def shell_variables(text: str) -> set[str]:
    return set(re.findall(r"\$\{?(\w+)", text))


def environment_at_start() -> dict[str, str]:
    """From the system, since the notebook may have set variables before it loaded the extension."""
    import psutil

    return psutil.Process().environ()


def _secret(name: str) -> str:
    if "=" in name:
        name = name.partition("=")[0]
        raise InputError(
            f"--secret takes a name alone. Set {name} in the environment, then name it."
        )
    if not os.environ.get(name):
        raise InputError(f"--secret {name}: there is no such environment variable. Set it first.")
    return os.environ[name]
