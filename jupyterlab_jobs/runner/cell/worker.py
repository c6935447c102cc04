"""Loads the notebook's state, runs the cell, and saves what changed, also after an error."""

from __future__ import annotations

import faulthandler
import gc
import os
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from IPython.core.inputtransformer2 import TransformerManager

from jupyterlab_jobs import state
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import Tree, read_tree
from jupyterlab_jobs.model.envvars import describes_machine
from jupyterlab_jobs.model.errors import StateError
from jupyterlab_jobs.model.results import CellError, CellResults
from jupyterlab_jobs.model.spec import Cell, JobSpec
from jupyterlab_jobs.model.sweep import GRID_VARIABLE
from jupyterlab_jobs.runner.cell import intercepted, text_bars
from jupyterlab_jobs.runner.cell.channel import Channel, JobStopped
from jupyterlab_jobs.runner.cell.saving import save_what_fits
from jupyterlab_jobs.runner.cell.shell import ZMQInteractiveShell, assign, create_shell, describe
from jupyterlab_jobs.runner.cell.shutdown import Shutdown
from jupyterlab_jobs.storage.records import from_json, to_json

_LATE_IMPORTS = (
    *("cloudpickle", "bdb", "IPython.core.application", "IPython.core.completerlib"),
    *("IPython.core.logger", "IPython.core.magics._table", "IPython.core.oinspect"),
    *("IPython.extensions.storemagic", "importlib.resources", "importlib.readers"),
)


def main(scratch: str, shell: ZMQInteractiveShell | None = None) -> NoReturn:
    channel = Channel(Path(scratch))
    shutdown = Shutdown()
    faulthandler.enable()  # A crash in C code then shows which line of Python called it.
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        worker = _Worker(channel, channel.brief, shell or create_shell(scratch))
    except JobStopped:
        sys.exit(143)
    except Exception as error:
        if not isinstance(error, StateError):  # That says all that the user needs.
            traceback.print_exc()
        cause = f"The notebook's variables could not be loaded. {type(error).__name__}: {error}"
        channel.send({"type": "done", "setup_failed": cause})
        sys.exit(1)
    results = worker.run()
    channel.send({"type": "done", "results": to_json(results)})
    shutdown.exit(1 if results.error else 0)  # An elastic launcher restarts only failed ranks.


def warm_up() -> None:
    """Do what a shell does only as it starts, and as it runs its first cell."""
    TransformerManager().transform_cell("a = 1")
    for module in _LATE_IMPORTS:
        with suppress(ImportError):
            import_module(module)


def _working_folder() -> str | None:
    try:
        return str(Path.cwd())
    except FileNotFoundError:  # The cell moved into a temporary folder that is gone.
        return None


def _import_paths(cell: Cell, brief: dict[str, Any]) -> list[str]:
    """The user's own entries keep their places around those of this process's Python."""
    is_kernels = brief["is_kernels_python"]
    added = list(filter(None, [brief["layer"]] if is_kernels else sys.path))
    paths = []
    for entry in cell.import_paths:
        is_installed = not entry.frozen and entry.path.startswith("/")
        if is_installed:
            paths += added
            added = []
        if is_kernels or not is_installed:
            paths.append(brief["work"] + entry.path if entry.frozen else entry.path)
    return [*paths, *added]


class _Worker:
    def __init__(self, channel: Channel, brief: dict[str, Any], shell: ZMQInteractiveShell) -> None:
        spec = from_json(JobSpec, brief["spec"])
        assert spec.cell
        self._cell: Cell = spec.cell
        self._channel = channel
        self._work: str = brief["work"]
        self._scratch: str = brief["scratch"]
        self._store = BlobStore(Path(brief["blobs"]))
        self._secrets, self._files = spec.secrets, spec.files
        self._rank: int = brief.get("rank", 0)
        self._mirrored = Path(spec.folder) if brief["is_remote"] else None

        self._shell: Any = shell
        gc.freeze()  # or every full collection, and the exit, would walk all of IPython
        gc.enable()

        text_bars.install()
        sys.argv = ["remote_job"]
        os.chdir(self._work + spec.folder)
        assign(shell, channel, self._work, self._scratch)
        if brief.get("is_intercepted"):
            intercepted.adapt(self._work)
        sys.path[:] = _import_paths(self._cell, brief)
        if self._rank or self._cell.point:
            state.ignore_system_seeds()
        with channel.interruptible():
            self._received = state.receive(
                self._shell,
                self._cell.state,
                self._store,
                scratch=Path(self._scratch),
                relocate=self._relocate,
            )
        for notice in () if self._rank else self._received.notices:
            print(notice, file=sys.stderr)
        if point := self._cell.point:
            values = self._shell.user_ns[GRID_VARIABLE]
            self._shell.user_ns.update({name: values[name][at] for name, at in point.items()})

    def run(self) -> CellResults:
        environment, import_paths = dict(os.environ), set(sys.path)
        pid, first_folder = os.getpid(), _working_folder()
        value, error = self._run_cell()
        if os.getpid() != pid:  # The cell forked, and the child ran on to its end.
            os._exit(0)
        has_raised = bool(error and error.ename != JobStopped.__name__)
        self._channel.send({"type": "saving", "raised": has_raised})
        if self._rank:
            return CellResults(error=error)
        folder = _working_folder()
        results = CellResults(
            error=error,
            env=self._environment_changes(environment),
            added_import_paths={
                self._as_submitted(str(path)): position
                for position, path in enumerate(sys.path)
                if path not in import_paths
            },
            moved_to=self._as_submitted(folder) if folder and folder != first_folder else None,
        )
        try:
            collect = partial(self._received.collect, work_root=self._work)
            saved, problem = save_what_fits(collect, self._store, value, self._returns())
            if saved and self._mirrored:
                self._store.make_portable(saved)
        except Exception as cause:
            traceback.print_exc()
            saved, problem = None, f"The cell ran, but its variables could not be saved: {cause}"
        if problem and error:
            print(problem, file=sys.stderr)
        elif problem:
            error = CellError("StateError", problem, [problem])
        return replace(results, state=saved, error=error)

    def _run_cell(self) -> tuple[object, CellError | None]:
        self._shell.execution_count = self._cell.execution_count
        try:
            with self._channel.interruptible():
                result = self._shell.run_cell(self._cell.source, store_history=True)
        except JobStopped as stopped:
            return None, describe(stopped, [])
        raised = result.error_before_exec or result.error_in_exec
        if raised is None:
            return result.result, None
        # IPython prints some errors, such as a magic's misuse, without a traceback.
        shown = self._shell.failure
        error = describe(raised, shown.traceback if shown else [])
        return None, replace(error, evalue=self._as_submitted(error.evalue))

    def _returns(self) -> list[str] | None:
        """A slip in --return must not throw the work away."""
        if absent := [name for name in self._cell.returns or () if name not in self._shell.user_ns]:
            print(
                f"--return names {', '.join(absent)}, which the cell did not set, "
                "so all its results return.",
                file=sys.stderr,
            )
            return None
        return self._cell.returns

    def _environment_changes(self, before: dict[str, str]) -> dict[str, str | None]:
        return {
            name: self._as_submitted(os.environ[name]) if name in os.environ else None
            for name in {*before, *os.environ}
            if before.get(name) != os.environ.get(name)
            and not describes_machine(name)
            and name not in self._secrets
        }

    def _relocate(self, path: str) -> str:
        """A path into one of the user's packages leads to its frozen copy. Others stay as they are.

        Only a package is sure to have come whole. The rest of the mirror would look empty. But on
        another machine the mirror is all that there is of the notebook's folder, and of its caches.
        """
        if self._mirrored and self._mirrored.name and Path(path).is_relative_to(self._mirrored):
            return self._work + path
        if not (entry := self._sent.get(name := os.path.normpath(path))):
            return path
        folders = (Path(name), *Path(name).parents)
        is_frozen = any(f"{folder}/__init__.py" in self._sent for folder in folders)
        is_only_copy = self._mirrored and entry.ref and not os.path.lexists(path)
        return self._work + path if is_frozen or is_only_copy else path

    @cached_property
    def _sent(self) -> Tree:
        return read_tree(self._store, self._files)

    def _as_submitted(self, text: str) -> str:
        return text.replace(self._work, "")
