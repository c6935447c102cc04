"""The software of a job: what its options ask for, and what its code uses."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, reduce
from pathlib import Path
from typing import TYPE_CHECKING

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.capture.inputs.modules import Modules, is_frozen
from jupyterlab_jobs.capture.inputs.requirements import read_requirements
from jupyterlab_jobs.model.distributed import WorkerGroup
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import ResolvedPlacement
from jupyterlab_jobs.model.software import (
    PYTHON_PROGRAM,
    Package,
    PackageIndex,
    Role,
    Software,
    Wheel,
)
from jupyterlab_jobs.options.definitions import Options

if TYPE_CHECKING:
    from jupyterlab_jobs.environments.interpreter import Interpreter

_PROGRAM_NAME = re.compile(r"[\w][\w.+-]{0,60}")
_SETTING_UP = {
    "activate", "module", "conda", "mamba", "micromamba", "uv", "poetry", "pipenv", "pixi",
    "apptainer", "singularity", "docker", "podman",
}  # fmt: skip
_INSTALLS = (
    "The job seems to run `pip install`, which would change an environment that other jobs share. "
    "Give the packages to --pip instead."
)


def asked_for(options: Options, grant: ResolvedPlacement, store: BlobStore) -> Software:
    for name in ("python", "conda_env", "image"):
        if (value := getattr(options, name)) is not None and re.match(r"\s*$|-", value):
            raise InputError(f"--{name.replace('_', '-')} takes a name, not {value!r}.")
    lines = list(read_requirements(options.pip, Path.cwd()))
    wanted = list(dict.fromkeys(line for line in lines if not isinstance(line, PackageIndex)))
    image = options.image
    if image and (image.startswith(".") or image.endswith(".sif")) and ":" not in image:
        image = _anchored("--image", f"./{image}" if "/" not in image else image, grant)
    return Software(
        pip=[each for each in wanted if isinstance(each, str)],
        pip_wheels=[Wheel(w.name, store.put_file(w)) for w in wanted if isinstance(w, Path)],
        python=options.python and _anchored("--python", options.python, grant),
        conda_env=options.conda_env and _anchored("--conda-env", options.conda_env, grant),
        image=image,
        no_internet=options.no_internet,
        index=reduce(
            PackageIndex.plus,
            (line for line in lines if isinstance(line, PackageIndex)),
            PackageIndex(),
        ),
    )


def must_pin(software: Software, grant: ResolvedPlacement) -> bool:
    """A job that runs in this very environment pays nothing for pinning."""
    return grant.is_remote or software.has_base_environment or software.adds_packages


def interpreter_for(command: list[str], words: Iterable[str]) -> str:
    """The Python that the command would use here."""
    named = (word for word in (*command, *sorted(words)) if PYTHON_PROGRAM.fullmatch(_name(word)))
    for word in (*named, _shebang(command[0]), "python", "python3"):
        if found := shutil.which(word):
            return os.path.abspath(found)  # noqa: PTH100 - resolving would leave its environment
    return sys.executable


def own_import_folders(python: str, words: Iterable[str], imports: set[str]) -> list[Path]:
    """Where a command's Python finds the user's own code: editable installs, and PYTHONPATH.

    The modules behind the commands of editable installs are added to `imports`.
    """
    from jupyterlab_jobs.environments.installed import InstalledPackages

    path = _described(python).path
    folders = [Path(entry) for entry in path if is_frozen(entry)]
    for each in InstalledPackages(path):
        if each.source_folders and each.name != "jupyterlab-jobs":
            folders += each.source_folders
            entries = re.findall(r"(?m)^(\S+)\s*=\s*([\w.]+)", each.text("entry_points.txt"))
            imports.update(module for name, module in entries if name in map(_name, words))
    return folders


def with_uses(
    software: Software,
    python: str,
    modules: Modules,
    words: Iterable[str],
    grant: ResolvedPlacement,
    store: BlobStore,
    *,
    cell: bool,
    plugins: Iterable[str] = (),
    team: WorkerGroup | None = None,
    program: str = "",
) -> tuple[Software, list[str]]:
    """Adds what the job's code uses, pinned if it must be. Returns notices too."""
    names = {*map(_name, (*words, *modules.shell_words))}
    if "jupyter" in names:
        names |= {f"jupyter-{name}" for name in names}
    beside = os.path.dirname(python)  # noqa: PTH120
    programs = [
        name
        for name in sorted(filter(_PROGRAM_NAME.fullmatch, names))
        if PYTHON_PROGRAM.fullmatch(name)
        or os.access(f"{beside}/{name}", os.X_OK)
        or os.access(f"{Path.home()}/.local/bin/{name}", os.X_OK)
    ]
    if any(name.endswith(".py") for name in names) and "python" not in programs:
        programs.append("python")  # for its first line
    imports = {m for m in modules.foreign if m.partition(".")[0] not in sys.stdlib_module_names}
    imports.update(modules.own)  # An editable install has dependencies.
    software = replace(software, interpreter=python, imports=sorted(imports), programs=programs)
    software = replace(software, sets_itself_up=not (cell or _SETTING_UP.isdisjoint(names)))
    if grant.resources.gpus and (imports or programs):
        # Before a launcher is added, since torchrun does not make it a job of torch.
        software = _with_frameworks(software, modules, cell=cell)
    if team:
        from jupyterlab_jobs.capture.team import for_team

        software = for_team(team, software, grant, program)
    if not must_pin(software, grant):
        return software, []
    from jupyterlab_jobs.environments.pinning import pin

    described = _described_for(python, cell=cell)
    pinned = pin(software, described, store, is_cell=cell, own=modules.own, plugins=plugins)
    return pinned.software, [*pinned.notices, *[_INSTALLS] * ({"pip", "install"} <= names)]


def _with_frameworks(software: Software, modules: Modules, *, cell: bool) -> Software:
    from jupyterlab_jobs.environments.gpu.frameworks import find_frameworks
    from jupyterlab_jobs.environments.installed import InstalledPackages

    path = []
    with suppress(InputError):  # A command may have no use for the Python that is on PATH.
        path = _described_for(software.interpreter or sys.executable, cell=cell).path
    found = find_frameworks(software, InstalledPackages(path), modules.strings, modules.own)
    return replace(software, frameworks=found)


def software_rows(software: Software) -> list[list[str]]:
    rows = {
        "Image": software.image,
        "Conda environment": software.conda_env,
        "Python": software.python or software.python_version,
        "Indexes": ", ".join(filter(None, (software.index.url, *software.index.extra_urls))),
        "Network": software.no_internet and "none",
    }
    return [[name, value] for name, value in rows.items() if value]


def package_rows(software: Software) -> list[list[str]]:
    asked = [*software.pip, *(wheel.file for wheel in software.pip_wheels)]
    pins = sorted(software.packages, key=lambda package: list(Role).index(package.role))
    return [
        *([text, "", "--pip"] for text in asked),
        *([package.name, package.version, _reason(package)] for package in pins),
    ]


def _reason(package: Package) -> str:
    from jupyterlab_jobs.environments.gpu.builds import framework_of

    label = package.version.partition("+")[2]
    is_fitted = bool(framework_of(package.name)) and not (package.wheel or package.url)
    notes = [
        package.why,
        package.role is Role.OPTIONAL and "optional",
        package.is_from_conda and "from conda",
        package.wheel and "sent from here",
        package.url and f"from {package.url}",
        label and not (package.wheel or is_fitted) and f"installed without +{label}",
        is_fitted and "in the build that suits the node",
    ]
    return ", ".join(note for note in notes if note)


def _described_for(python: str, *, cell: bool) -> Interpreter:
    from jupyterlab_jobs.environments.interpreter import this_interpreter

    return this_interpreter() if cell and python == sys.executable else _described(python)


@lru_cache(maxsize=1)
def _described(python: str) -> Interpreter:
    from jupyterlab_jobs.environments.interpreter import describe_interpreter

    return describe_interpreter(python)


def _anchored(option: str, text: str, grant: ResolvedPlacement) -> str:
    """A relative path starts here, which another machine cannot see."""
    if "/" not in text or text.startswith(("/", "~")):
        return text
    if grant.is_remote:
        raise InputError(f"{option} {text}: give the path on {grant.backend}, from / or ~.")
    return os.path.abspath(text)  # noqa: PTH100


def _name(word: str) -> str:
    return word.rpartition("/")[2]


def _shebang(program: str) -> str:
    with suppress(OSError), Path(shutil.which(program) or "").open("rb") as file:
        if match := re.match(rb"#!\s*(/\S*/python[\d.]*)\s", file.read(512)):
            return os.fsdecode(match[1])
    return "python"
