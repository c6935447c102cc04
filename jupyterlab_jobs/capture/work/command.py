"""A command line to a job."""

from __future__ import annotations

import os
import shlex
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.capture.analysis.source import Source, read_code, shell_imports, shell_words
from jupyterlab_jobs.capture.draft import Draft, build_spec
from jupyterlab_jobs.capture.inputs.environment import capture_environment, shell_variables
from jupyterlab_jobs.capture.inputs.files import Files
from jupyterlab_jobs.capture.inputs.mlflow import follow_mlflow
from jupyterlab_jobs.capture.inputs.modules import Modules
from jupyterlab_jobs.capture.inputs.s3 import s3_variables
from jupyterlab_jobs.capture.inputs.secrets import Secrets
from jupyterlab_jobs.capture.inputs.software import (
    asked_for,
    interpreter_for,
    must_pin,
    own_import_folders,
    with_uses,
)
from jupyterlab_jobs.capture.inputs.sweep import read_grid
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import ResolvedPlacement
from jupyterlab_jobs.options.definitions import Options


@dataclass(frozen=True)
class Beyond:
    """What a job file or a notebook says of a job, and its command does not show."""

    why: str = ""
    code: Source = field(default_factory=Source)
    words: set[str] = field(default_factory=set)  # of its shell commands
    folders: list[Path] = field(default_factory=list)  # where it imports from, or runs
    results: list[str] = field(default_factory=list)  # not sent, unless they are asked for
    name: str = ""  # the job's, unless --name gives one
    secrets: list[str] = field(default_factory=list)  # that are written in it


def capture_command(
    command: list[str],
    options: Options,
    grant: ResolvedPlacement,
    store: BlobStore,
    beyond: Beyond | None = None,
) -> Draft:
    _check_program(command[0])
    beyond = beyond or Beyond()
    software = asked_for(options, grant, store)
    environment = capture_environment(options, at_start=os.environ)
    Secrets(environment.private.secrets).keep(beyond.secrets)
    files = Files(Path.cwd(), options, grant, store.root.parent, " ".join(command))
    results = {files.absolute(path) for path in beyond.results}
    files.withheld = results - {files.folder, *files.folder.parents}
    # An argument may itself be a script, as after `sh -c` or `python -c`.
    strings, imports = {*command, *environment.values.values()}, set()
    for previous, argument in zip(["", *command], command, strict=False):
        code = read_code(argument) if previous == "-c" else None
        strings |= shell_words(argument) | (code.strings if code else set())
        imports |= {argument} if previous == "-m" else code.imports if code else set()
    words = {word for argument in command for word in (argument, *shell_words(argument))}
    imports.update(*map(shell_imports, command))
    sweep = read_grid(options, None).sweep if options.sweep else None
    strings.update(*(sweep.values.values() if sweep else ()))  # A value may name a file.
    words |= beyond.words
    python = interpreter_for(command, words)
    python_path = {**os.environ, **environment.values}.get("PYTHONPATH", "").split(os.pathsep)
    search = [files.absolute(entry) for entry in ("", *python_path) if not entry.startswith("/")]
    # Another Python will not find these by itself, so they travel too.
    more = own_import_folders(python, words, imports) if must_pin(software, grant) else []
    modules = Modules(files, [*beyond.folders, *search, *more])
    modules.follow(imports, strings, "by the command")
    modules.follow(beyond.code.imports, beyond.code.strings, beyond.why, beyond.folders)
    software, notices = with_uses(
        software,
        python,
        modules,
        words,
        grant,
        store,
        cell=False,
        team=options.team,
        program=command[0],
    )
    in_use = {place.parent for places in modules.own.values() for place in places}
    folders = [str(folder) for folder in dict.fromkeys(more) if folder in in_use]
    software = replace(software, import_folders=folders)
    files.notices += notices
    files.notices += follow_mlflow(
        environment, modules.foreign, grant, python, is_dry=options.dry_run
    )
    if grant.is_remote:
        text = " ".join(command)
        files.warn_of_absolute_paths(" ".join(modules.strings))
        named = modules.strings | shell_variables(text) | s3_variables(files)
        environment.prepare_for_another_machine(named)
        files.notices += environment.held_back()
    name = beyond.name or shlex.join([Path(command[0]).name, *command[1:]])
    spec = build_spec(
        options, name, files, environment, store, command=command, software=software, sweep=sweep
    )
    return Draft(spec, grant, files, environment, options=options)


def _check_program(program: str) -> None:
    """Catches the usual slips. Whether a program exists is for the job's machine to say."""
    if shutil.which(program):
        return
    quoted = shlex.quote(program)
    if os.path.isfile(program):  # noqa: PTH113 - Path.is_file raises for a name that is too long
        runners = {".py": "python", ".ipynb": "jupyter jobs run", ".sh": "sh"}
        runner = runners.get(Path(program).suffix)
        remedy = (
            f"Run it as: {runner} {quoted}"
            if runner
            else "Make it executable, and start it with ./"
        )
        raise InputError(f"{program} is a file here, but not a program on PATH. {remedy}")
    if " " in program.strip():
        raise InputError(
            f"No program is named {program!r}. Leave the quotes out, or run: sh -c {quoted}"
        )
