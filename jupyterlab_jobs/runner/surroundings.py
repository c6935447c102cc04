"""The software and the variables around a job, and the command that starts it among them."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.environments.choice import choose_environment
from jupyterlab_jobs.environments.runtime import Runtime
from jupyterlab_jobs.environments.variables import inheritable, moved_caches
from jupyterlab_jobs.model.envvars import JOB_ID
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.model.events import METRICS_VARIABLE
from jupyterlab_jobs.model.software import PYTHON_PROGRAM
from jupyterlab_jobs.model.spec import JobSpec, Private
from jupyterlab_jobs.runner.errands import JobErrands
from jupyterlab_jobs.runner.processes import set_apart
from jupyterlab_jobs.runner.workspace import Workspace
from jupyterlab_jobs.storage.layout import Home, JobFolder, Launch
from jupyterlab_jobs.storage.records import to_json

if TYPE_CHECKING:
    from jupyterlab_jobs.environments.containers import Container
    from jupyterlab_jobs.environments.context import CommandResult
    from jupyterlab_jobs.environments.install.installer import Installer

_PACKAGE = Path(__file__).resolve().parents[1]


class Surroundings:
    """What only some jobs need is imported when it is, since every job waits for this module."""

    def __init__(
        self,
        folder: JobFolder,
        launch: Launch,
        spec: JobSpec,
        private: Private,
        errands: JobErrands,
    ) -> None:
        self._scratch = folder.scratch
        self._name = folder.root.name
        self._launch = launch
        self._spec = spec
        self._errands = errands
        self._home = Home(Path(launch.home))
        self._checkpoints = self._home.checkpoints / launch.lineage
        self._choice = choose_environment(spec.software, launch.site, is_remote=launch.is_remote)
        base = os.environ if private.environment is None else private.environment
        self._inherited = inheritable(base)
        self._own = {
            "PYTHONUNBUFFERED": "1",
            **moved_caches(launch.site.cache, base),
            **launch.env,
            **spec.env,
            **private.secrets,
            JOB_ID: launch.job_id,
            "JUPYTERLAB_JOBS_ATTEMPT": str(launch.attempt),
            "JUPYTERLAB_JOBS_CHECKPOINTS": str(self._checkpoints),
            METRICS_VARIABLE: str(folder.metrics),
        }
        self.runtime = Runtime()

    @cached_property
    def installer(self) -> Installer:
        from jupyterlab_jobs.environments.install.installer import Installer

        store = BlobStore(self._home.blobs)
        return Installer(store, self._launch.site, self._errands, self._inherited, self._own)

    def prepare(self) -> None:
        """Builds the job's software and, on the node that runs it, tries that on its GPUs."""
        software, is_ahead = self._spec.software, self._errands.is_rehearsal
        if any(self._choice):
            from jupyterlab_jobs.environments.gpu.targets import find_targets
            from jupyterlab_jobs.environments.install.prepare import prepare

            container = self._container()
            for target in find_targets(software, self._launch, self._variables, is_ahead=is_ahead):
                self.runtime = prepare(self.installer, software, self._choice, container, target)
        # On a node that only serves Ray's tasks, the GPUs are theirs.
        is_guest = self._launch.has_guests and not self._variables.get("CUDA_VISIBLE_DEVICES")
        is_given = self._launch.is_batch and "SLURM_JOB_GPUS" in self._inherited  # by an --option
        if (self._launch.gpus or is_given) and not (is_ahead or is_guest):
            from jupyterlab_jobs.environments.gpu.check import check_gpus

            check_gpus(software, self._variables, self._run_python, self._errands)

    @property
    def python(self) -> str:
        spec = self._spec
        here = None if self._launch.is_remote else spec.software.interpreter
        return self.runtime.python or (spec.cell and spec.cell.python) or here or "python3"

    def add_variables(self, variables: Mapping[str, str]) -> None:
        """What the job or its backend has set stays."""
        # A backend limits the threads of a whole worker, which its ranks must share.
        chosen = {*self._spec.env, *(self._launch.env.keys() - {"OMP_NUM_THREADS"})}
        self._own |= {name: value for name, value in variables.items() if name not in chosen}

    def remove_container(self) -> None:
        """An engine's daemon keeps one running when its client is killed."""
        with suppress(JobsError, OSError, subprocess.SubprocessError):
            if (container := self._container(has_gpus=False)) and (command := container.removal()):
                subprocess.run(
                    command, env=self._inherited, capture_output=True, timeout=30, check=False
                )

    def command(self, workspace: Workspace) -> tuple[list[str], Path]:
        """What to start, and where. A cell's takes one more word: the folder with its brief."""
        runtime, cell = self.runtime, self._spec.cell
        self._checkpoints.mkdir(parents=True, exist_ok=True)
        if runtime.python and "VIRTUAL_ENV" not in runtime.env:
            runtime.put_first("PATH", self._aliases(runtime.python))
        if runtime.python:
            folders = map(workspace.inside, self._spec.software.import_folders)
            runtime.put_first("PYTHONPATH", *map(str, folders))
        if runtime.python and not cell:
            runtime.put_first("PYTHONPATH", self._fallback())
        if runtime.container:
            runtime.container.no_internet = self._spec.software.no_internet
            ours = (self._home.blobs, self._checkpoints, _PACKAGE, _PACKAGE.with_name("vendor"))
            runtime.container.show(workspace.root, *ours, *workspace.outside())
        if cell:
            # It starts in a folder where no file of the user's can shadow our imports.
            cwd = self._scratch / "code"
            cwd.mkdir()
            if runtime.python:  # Of all that the runner has, that Python gets only our package.
                (cwd / _PACKAGE.name).symlink_to(_PACKAGE)
            return [self.python, "-u", "-m", "jupyterlab_jobs.runner.cell"], cwd
        return self._translated(self._spec.command or []), workspace.folder

    def wrapped(
        self, command: list[str], cwd: Path, workspace: Workspace
    ) -> tuple[list[str], dict[str, str]]:
        own = {"PWD": str(workspace.folder), **self._own}
        return self.runtime.wrap(command, self._inherited, own, str(cwd), is_job=True)

    def start(self, command: list[str], cwd: Path, workspace: Workspace) -> subprocess.Popen[bytes]:
        command, env = self.wrapped(command, cwd, workspace)
        cut = None
        if self._spec.software.no_internet and not self.runtime.container:
            from jupyterlab_jobs.runner import network

            cut = network.cut
        try:
            return subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                preexec_fn=partial(set_apart, cut),  # noqa: PLW1509 - the runner has no threads
            )
        except subprocess.SubprocessError:
            raise JobsError(network.REFUSAL) from None

    def module_folders(self, workspace: Workspace) -> list[str]:
        """Where the user's modules are, for processes that an engine such as Spark starts."""
        spec, folder = self._spec, workspace.folder
        if not spec.cell:
            scripts = (word for word in (spec.command or [])[:2] if word.endswith(".py"))
            return [*(str((folder / script).parent) for script in scripts), str(folder)]
        own = [
            workspace.inside(entry.path) if entry.frozen else folder / entry.path
            for entry in spec.cell.import_paths
            if entry.frozen or not entry.path.startswith("/")
        ]
        return [*map(str, own), str(self._scratch / "code")]

    def brief(self, workspace: Workspace) -> dict[str, Any] | None:
        """What a cell's process is told."""
        if not (cell := self._spec.cell):
            return None
        is_here = not (self._launch.is_remote or self.runtime.container)
        return {
            "spec": to_json(self._spec),
            "blobs": str(self._home.blobs),
            "work": str(workspace.root),
            "is_remote": not is_here,
            "is_kernels_python": is_here and self.runtime.python in (None, cell.python),
            "layer": self.runtime.layer,
            "scratch": str(self._scratch),
        }

    def _run_python(self, arguments: list[str]) -> CommandResult:
        # Through a shell, which reports a missing program as an image's engine does.
        command = ["/bin/sh", "-c", 'exec "$@"', "sh", self.python, *arguments]
        wrapped = self.runtime.wrap(command, self._inherited, self._own, is_job=True)
        return self._errands.run(*wrapped)

    def _container(self, *, has_gpus: bool = True) -> Container | None:
        if not self._choice.image:
            return None
        from jupyterlab_jobs.environments.containers import find_container
        from jupyterlab_jobs.environments.gpu.devices import visible_uuids

        env, ids = self._variables, None
        if self._launch.gpus == 0 or not has_gpus:
            ids = []
        elif "CUDA_VISIBLE_DEVICES" in env:  # A scheduler's numbers are not the engine's.
            ids = visible_uuids(env)
        return find_container(self._choice.image, env, self._name, self._scratch, ids)

    @property
    def _variables(self) -> dict[str, str]:
        return {**self._inherited, **self._own}

    def _aliases(self, python: str) -> str:
        """So that a script's `python` is the job's, whatever that one is called."""
        folder = self._scratch / "bin"
        folder.mkdir()
        for name in ("python", "python3"):
            (folder / name).write_text(f'#!/bin/sh\nexec {shlex.quote(python)} "$@"\n')
            (folder / name).chmod(0o700)
        return str(folder)

    def _fallback(self) -> str:
        """A folder from which any Python can import this package."""
        folder = self._scratch / "lib"
        (folder / "runner").mkdir(parents=True)
        (folder / "runner" / _PACKAGE.name).symlink_to(_PACKAGE)
        (folder / f"{_PACKAGE.name}.py").write_bytes((_PACKAGE / "runner/fallback.py").read_bytes())
        return str(folder)

    def _translated(self, command: list[str]) -> list[str]:
        """Paths into the submitter's environment lead into the job's."""
        python, software = self.runtime.python, self._spec.software
        if not (python and software.interpreter):
            return command
        folder = Path(software.interpreter).parent
        first = Path(os.path.normpath(Path(self._spec.folder, command[0])))
        if first.parent == folder and first.name in software.programs:
            command = [first.name, *command[1:]]
        if PYTHON_PROGRAM.fullmatch(command[0]):
            command = [python, *command[1:]]
        # Within a script it becomes a bare name, which needs no quotes.
        mention = re.compile(rf"(?<![\w./-]){re.escape(software.interpreter)}(?![\w./-])")
        return [command[0], *(mention.sub("python", word) for word in command[1:])]
