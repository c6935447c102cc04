"""In the job: set the shell up as the notebook was."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jupyterlab_jobs.blobs import BlobStore, digest_of
from jupyterlab_jobs.model.errors import StateError
from jupyterlab_jobs.state.baseline import Baseline
from jupyterlab_jobs.state.collecting import Collector, Start
from jupyterlab_jobs.state.diagnosis import unloadable
from jupyterlab_jobs.state.hardware.following import Follower
from jupyterlab_jobs.state.inputs import Background, Input, InputLoader, write_needed
from jupyterlab_jobs.state.libraries.changes import reading_of
from jupyterlab_jobs.state.process import own_modules
from jupyterlab_jobs.state.process.adapters import REGISTERED, register_adapter
from jupyterlab_jobs.state.process.generators import follow_turns
from jupyterlab_jobs.state.process.imports import import_along
from jupyterlab_jobs.state.process.settings import Settings
from jupyterlab_jobs.state.process.withheld import Guards
from jupyterlab_jobs.state.process.workers import support_spawning
from jupyterlab_jobs.state.table import Table, collector_paused
from jupyterlab_jobs.state.unsent import (
    Placeholder,
    bind_placeholders,
    make_placeholders,
    remove_placeholders,
)
from jupyterlab_jobs.state.user_code import is_users_module
from jupyterlab_jobs.state.variables import VariableWriter, definitions_first
from jupyterlab_jobs.state.writer import Writer

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


class Received:
    def __init__(self, start: Start, notices: list[str]) -> None:
        contents = start.loader.contents
        self._hardware = Follower(start.shell)
        self._hardware.follow(contents.hardware, start.loader.table.objects)
        self._guards = Guards(contents.withheld, contents.own_modules)
        self.notices = notices
        self._start = start
        self._said = len(notices)

    @collector_paused()
    def collect(
        self,
        store: BlobStore,
        *,
        value: object = None,
        only: Collection[str] | None = None,
        work_root: str = "",
    ) -> str:
        """Store what the cell changed, and its last expression. Paths lose `work_root`."""
        remove_placeholders(self._start.shell.user_ns)
        self._guards.remove(self.notices.append)
        self._hardware.undo()
        reading_of(self._start.shell).is_paused = False
        return Collector(self._start, store, work_root).collect(value, only, self._later_notices)

    def _later_notices(self) -> list[str]:
        return list(dict.fromkeys(self.notices[self._said :]))


@collector_paused()
def receive(
    shell: InteractiveShell,
    ref: str,
    store: BlobStore,
    *,
    scratch: Path,
    relocate: Callable[[str], str],
) -> Received:
    """Raises StateError if a variable that the cell is sure to read cannot be loaded."""
    cells = scratch / "cells"
    cells.mkdir(parents=True, exist_ok=True)
    namespace = shell.user_ns
    loader = InputLoader(shell, namespace, store, ref, relocate=relocate, source_folder=cells)
    contents, notices = loader.contents, loader.reader.notices
    shell.compile.flags |= contents.future_flags
    _compile_cells_to_files(shell, cells)

    placeholders = make_placeholders(loader.background.names)
    with shell.builtin_trap:  # Libraries look for `get_ipython` as they are imported or set up.
        settings = _load(shell, loader)

    _restore_history(shell, loader)
    support_spawning(shell, scratch, lambda names, into: _dump(shell, names, into))
    start = Start(
        shell=shell,
        loader=loader,
        baseline=Baseline(shell, namespace, loader.table),
        bindings=dict(namespace),
        attributes=own_modules.attributes_in(contents.own_modules),
        settings=settings,
        adapters=dict(REGISTERED),
    )
    received = Received(start, notices)
    bind_placeholders(namespace, placeholders)
    return received


def _load(shell: Any, loader: InputLoader) -> Settings:
    """Load the variables, and apply the settings of the process."""
    contents, reader, notices = loader.contents, loader.reader, loader.reader.notices
    reading_of(shell).is_job = reading_of(shell).is_paused = True
    settings = Settings(shell, is_users_module, reader.notify)
    settings.restore((group for group in contents.settings if group.is_early), reader)
    import_along(loader.background.imports)
    problems = loader.load_all()
    if fatal := [str(problem) for problem in problems if problem.name in contents.certain]:
        raise StateError("\n".join(fatal))
    notices += [str(problem) for problem in problems if problem.name not in contents.guessed]
    for unit in contents.adapters:
        try:
            register_adapter(reader.load(unit))
        except Exception as error:
            notices.append(str(unloadable("An adapter", error)))
    follow_turns(loader.background.turns, loader.table.objects)
    settings.remember_on_import()
    settings.restore((group for group in contents.settings if not group.is_early), reader)
    return settings


def _compile_cells_to_files(shell: Any, folder: Path) -> None:
    """Compilers such as numba and Triton want a function's source in a real file."""

    def get_code_name(_raw: str, transformed: str, _number: int) -> str:
        path = folder / f"job_{digest_of(transformed.encode(errors='replace'))[-16:]}.py"
        path.write_text(transformed, encoding="utf-8", errors="replace")
        return str(path)

    shell.compile.get_code_name = get_code_name


def _restore_history(shell: Any, loader: InputLoader) -> None:
    namespace = shell.user_ns
    for name in loader.contents.outputs:
        if name in namespace:
            shell.user_ns_hidden[name] = namespace[name]
            if name[1:].isdigit():
                namespace["_oh"][int(name[1:])] = namespace[name]
            else:
                setattr(shell.displayhook, name, namespace[name])
    shell.execution_count = max(loader.background.execution_count, 1)
    numbers = getattr(shell.compile, "_filename_map", {})
    for key, number in loader.background.cell_numbers.items():
        numbers[loader.reader.filename_for(key)] = number


def _dump(shell: Any, names: list[str], store: BlobStore) -> str:
    """The input of a worker process."""
    writer = Writer(shell, shell.user_ns, store, Table())
    unsent = {name for name, value in list(shell.user_ns.items()) if type(value) is Placeholder}
    variables = VariableWriter(shell, writer, follows=True, skip=unsent)
    for name in definitions_first(names, shell.user_ns):
        variables.want(name, "defined in the notebook")
    contents = Input()
    write_needed(shell, variables, contents)
    writer.store_memory()
    return writer.packer.close((contents, Background()))
