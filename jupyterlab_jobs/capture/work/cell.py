"""A cell to a job."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jupyterlab_jobs import state
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.capture.analysis.cell_names import CellNames
from jupyterlab_jobs.capture.draft import Draft, build_spec
from jupyterlab_jobs.capture.inputs.environment import (
    capture_environment,
    environment_at_start,
    shell_variables,
)
from jupyterlab_jobs.capture.inputs.files import Files
from jupyterlab_jobs.capture.inputs.mlflow import follow_mlflow
from jupyterlab_jobs.capture.inputs.modules import Modules, is_own_module
from jupyterlab_jobs.capture.inputs.s3 import s3_variables
from jupyterlab_jobs.capture.inputs.software import asked_for, with_uses
from jupyterlab_jobs.capture.inputs.sweep import read_grid
from jupyterlab_jobs.model.errors import InputError, StateError, unknown
from jupyterlab_jobs.model.job import ResolvedPlacement
from jupyterlab_jobs.model.software import Software, is_version, minor_version
from jupyterlab_jobs.model.spec import Cell, Libraries
from jupyterlab_jobs.model.sweep import GRID_VARIABLE
from jupyterlab_jobs.model.text.units import format_size
from jupyterlab_jobs.options.definitions import Options
from jupyterlab_jobs.state.analysis.history import imports_for_effect, statements
from jupyterlab_jobs.state.introspection import attributes_of
from jupyterlab_jobs.state.process.imports import extended_packages

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_SAFE_TO_FORK = ("numpy", "scipy", "pandas", "sklearn", "torch")
_MOST_PRELOADED = 200


@dataclass(frozen=True)
class CellInNotebook:
    source: str
    names: CellNames
    notebook: str | None
    cell_id: str | None
    execution_count: int


@dataclass(frozen=True)
class CapturedCell:
    draft: Draft
    sent: state.Sent
    warnings: list[str]


def capture_cell(
    shell: InteractiveShell,
    cell: CellInNotebook,
    options: Options,
    grant: ResolvedPlacement,
    store: BlobStore,
) -> CapturedCell:
    _check_names(shell, options, cell.names.writes)
    software = asked_for(options, grant, store)
    _check_python(software)
    environment = capture_environment(options, at_start=environment_at_start())
    files = Files(Path.cwd(), options, grant, store.root.parent, cell.source)
    names = cell.names
    grid = read_grid(options, shell.user_ns) if options.sweep else None
    swept = grid.values if grid else {}
    with _holding(shell, swept):
        sent = state.send(
            shell,
            store,
            reads=[name for name in names.reads if name not in swept],
            maybe=names.maybe,
            writes=names.writes,
            hints=names.hints,
            extra=[*options.send, *[GRID_VARIABLE] * bool(grid)],
            skip=[*options.skip, *swept],
            separate_classes=bool(grid),
            own_random_stream=options.detaches and not (grid or options.cron or options.dry_run),
            gpus=grant.resources.gpus,
            is_own_module=is_own_module,
        )
    fatal = [
        problem for problem in sent.problems if problem.certain or problem.name in options.send
    ]
    for problem in (problem for problem in fatal if problem.name == GRID_VARIABLE):
        raise StateError(f"--sweep: {problem}".replace(GRID_VARIABLE, "values"))
    if fatal and not options.dry_run:
        skipped = ",".join(problem.name for problem in fatal)
        advice = f"Nothing was submitted. If the cell can do without, add --skip {skipped}."
        raise StateError("\n".join((*map(str, fatal), advice)))

    modules = Modules(files)
    modules.follow(names.mentions.modules, names.mentions.strings, "by the cell")
    # A folder may be in a variable, and the name that is joined to it in the cell.
    strings = {*sent.mentions.strings, *names.mentions.strings, *environment.values.values()}
    modules.follow(sent.mentions.modules, strings, "by a variable or a function")
    modules.foreign |= _unmentioned_modules(shell, sent)
    files.notices += follow_mlflow(
        environment,
        modules.foreign,
        grant,
        sys.executable,
        is_dry=options.dry_run,
        source=cell.source,
        is_many=bool(grid),
    )
    if grant.is_remote:
        files.warn_of_absolute_paths(cell.source)
        named = modules.strings | shell_variables(cell.source) | s3_variables(files)
        environment.prepare_for_another_machine(named)
    software, notices = with_uses(
        software,
        sys.executable,
        modules,
        names.shell_words,
        grant,
        store,
        cell=True,
        plugins=_plugins(shell, names, modules),
        team=options.team,
    )

    work = Cell(
        source=cell.source,
        python=sys.executable,
        state=sent.ref,
        state_fingerprint=sent.fingerprint,
        import_paths=modules.import_paths(),
        returns=[] if options.no_return else options.returns or None,
        send=options.send,
        skip=options.skip,
        execution_count=cell.execution_count,
        cell_id=cell.cell_id,
        libraries=_libraries(modules),
    )
    name = _default_name(cell)
    spec = build_spec(
        options,
        name,
        files,
        environment,
        store,
        cell=work,
        notebook=cell.notebook,
        software=software,
        sweep=grid and grid.sweep,
    )
    rows = [[v.name, v.type, format_size(v.size), v.why] for v in sent.variables]
    warnings = [*map(str, sent.problems), *sent.notices, *files.notices, *modules.edit_warnings()]
    warnings += [*notices, *_idle_parameters(swept, names, sent)]
    if grant.is_remote:
        warnings += environment.held_back()
    return CapturedCell(
        Draft(spec, grant, files, environment, rows, sent.settings, options=options), sent, warnings
    )


def notebook_path(shell: InteractiveShell) -> str | None:
    """Jupyter tells a kernel its notebook's path, and VS Code does so in its own way."""
    told = os.environ.get("JPY_SESSION_NAME") or shell.user_ns.get("__vsc_ipynb_file__")
    return os.path.normpath(told) if isinstance(told, str) else None


@contextmanager
def _holding(shell: InteractiveShell, swept: dict[str, list[Any]]) -> Iterator[None]:
    """The swept values travel once, as a variable that the notebook has only for this moment."""
    if swept:
        shell.user_ns[GRID_VARIABLE] = swept
    try:
        yield
    finally:
        shell.user_ns.pop(GRID_VARIABLE, None)


def _idle_parameters(swept: Iterable[str], names: CellNames, sent: state.Sent) -> list[str]:
    """Every trial would then do the same."""
    return [
        f"The cell sets {name} before it reads it, so --sweep {name} has no effect."
        if name in names.writes
        else f"Neither the cell nor a function that it calls seems to read {name}."
        for name in swept
        if name not in names.reads and (name in names.writes or name not in sent.wanted)
    ]


def _check_names(shell: InteractiveShell, options: Options, writes: list[str]) -> None:
    if options.returns and options.no_return:
        raise InputError("--return and --no-return contradict each other. Give one of them.")
    if both := set(options.send) & set(options.skip):
        raise InputError(
            f"{min(both)!r} is given to both --send and --skip. Give it to one of them."
        )
    visible = [name for name in shell.user_ns if name not in shell.user_ns_hidden]
    for option, given in (("--send", options.send), ("--skip", options.skip)):
        for name in given:
            if name not in shell.user_ns:
                raise InputError(f"{option}: {unknown('variable', name, visible)}")
    # A name may be bound where no reading of the cell shows it, so only a near miss is refused.
    known = [*writes, *visible]
    for name in options.returns:
        if name not in known and get_close_matches(name, known, cutoff=0.75):
            raise InputError(f"--return: {unknown('variable', name, known)}")


def _unmentioned_modules(shell: InteractiveShell, sent: state.Sent) -> set[str]:
    """Arrays, frames, dtypes and compiled functions travel in ways that mention no module."""
    values = {variable.name: shell.user_ns.get(variable.name) for variable in sent.variables}
    kinds = set(map(type, (*sent.tracker.table.objects, *values.values())))
    found = {str(getattr(kind, "__module__", "__main__")) for kind in kinds}
    for module, name in {
        pair for statement in statements(state.session_for(shell)) for pair in statement.imports
    }:
        if name in values and module in sys.modules:
            members = list(attributes_of(sys.modules[module]).values())
            found.update(module for member in members if member is values[name])
    return found - {"__main__"}


def _plugins(shell: InteractiveShell, names: CellNames, modules: Modules) -> Iterator[str]:
    """What the notebook imported to extend a package that the cell uses, as `hvplot.pandas` is."""
    used = {module.partition(".")[0] for module in modules.foreign} - sys.stdlib_module_names
    for module in imports_for_effect(state.session_for(shell), names.reads):
        if module.partition(".")[0] not in modules.own and extended_packages(module) & used:
            yield module


def _libraries(modules: Modules) -> Libraries:
    """Only what this kernel has imported: until then a cell may choose a library's threads."""
    files = {top: getattr(sys.modules.get(top), "__file__", None) for top in _SAFE_TO_FORK}
    found = {top: file for top, file in files.items() if file and top not in modules.own}
    used = [name for name in modules.foreign if name.partition(".")[0] in found]
    return Libraries(found, sorted(filter(sys.modules.__contains__, used))[:_MOST_PRELOADED])


def _check_python(software: Software) -> None:
    ours = f"{sys.version_info.major}.{sys.version_info.minor}"
    if software.python and is_version(software.python) and minor_version(software.python) != ours:
        raise InputError(
            f"The notebook runs Python {ours}, and its variables cannot travel to Python "
            f"{software.python}. Leave --python out, or run a script with `jupyter jobs run`."
        )


def _default_name(cell: CellInNotebook) -> str:
    lines = (line.strip("# \t") for line in cell.source.splitlines())
    first = next(filter(None, lines), "cell")
    return f"{Path(cell.notebook).stem}: {first}" if cell.notebook else first
