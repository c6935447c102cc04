"""How to start a command in the software that was prepared for a job."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jupyterlab_jobs.environments.containers import Container

# A module that the site loaded would put its own packages before the pinned ones.
PYTHON_PATH_VARIABLES = ("PYTHONPATH", "PYTHONHOME")


@dataclass
class Runtime:
    python: str | None = None  # None: the job's own, as it was submitted
    prefix: list[str] = field(default_factory=list)  # words before the command
    env: dict[str, str] = field(default_factory=dict)
    first_on: dict[str, list[str]] = field(default_factory=dict)  # folders, by search path
    hidden: tuple[str, ...] = ()  # inherited variables that would mislead this Python
    layer: str | None = None  # packages that go before the interpreter's own
    container: Container | None = None

    def put_first(self, variable: str, *folders: str) -> None:
        if folders:
            self.first_on[variable] = [*folders, *self.first_on.get(variable, ())]

    def wrap(
        self,
        command: list[str],
        inherited: Mapping[str, str],
        own: Mapping[str, str],
        cwd: str = "/",
        *,
        is_job: bool = False,
    ) -> tuple[list[str], dict[str, str]]:
        """The command and the variables to start. `own` holds the variables that the job set."""
        command, own = [*self.prefix, *command], {**self.env, **own}
        if self.container:
            return self.container.wrap(command, inherited, own, self.first_on, cwd, is_job=is_job)
        env = {**{k: v for k, v in inherited.items() if k not in self.hidden}, **own}
        for variable, folders in self.first_on.items():
            env[variable] = os.pathsep.join(filter(None, (*folders, env.get(variable))))
        return command, env
