"""Finds and activates a conda environment, without needing conda itself."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from jupyterlab_jobs.environments.context import SetupContext
from jupyterlab_jobs.environments.runtime import Runtime
from jupyterlab_jobs.model.errors import JobsError, unknown

_ROOTS = (".conda", "miniconda3", "miniforge3", "anaconda3", "mambaforge", "micromamba")
_ACTIVATE = 'for f in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$f" >&2; done; exec "$@"'


def activate(name: str, env: Mapping[str, str], context: SetupContext) -> Runtime:
    prefix = _find(name, env, context)
    runtime = Runtime(env={"CONDA_PREFIX": str(prefix), "CONDA_DEFAULT_ENV": name})
    with suppress(OSError, ValueError):  # what `conda env config vars` set
        runtime.env |= json.loads((prefix / "conda-meta/state").read_bytes()).get("env_vars", {})
    runtime.put_first("PATH", str(prefix / "bin"))
    if any(prefix.glob("etc/conda/activate.d/*.sh")):
        runtime.prefix = [shutil.which("bash") or "sh", "-c", _ACTIVATE, "activate"]
    return runtime


def _find(name: str, env: Mapping[str, str], context: SetupContext) -> Path:
    seen = []
    for prefix in [Path(name).expanduser()] if "/" in name else _known(env, context):
        if (prefix / "conda-meta").is_dir():
            seen.append("base" if (prefix / "condabin").is_dir() else prefix.name)
            if "/" in name or seen[-1] == name:
                return prefix
    raise JobsError(
        f"{unknown('conda environment', name, seen)} "
        "Create it where the job runs, or give the path of its folder."
    )


def _known(env: Mapping[str, str], context: SetupContext) -> Iterator[Path]:
    """Yield candidate environments. The usual places come first, since conda is slow to answer."""
    home = Path(env.get("HOME") or Path.home())
    for variable in ("CONDA_ENVS_PATH", "CONDA_ENVS_DIRS"):
        for folder in filter(None, env.get(variable, "").split(os.pathsep)):
            yield from sorted(Path(folder).glob("*"))
    roots = [Path(env[name]).parents[1] for name in ("CONDA_EXE",) if env.get(name)]
    roots += [Path(env[name]) for name in ("MAMBA_ROOT_PREFIX",) if env.get(name)]
    for root in (*roots, *(home / name for name in _ROOTS)):
        yield from (root, *sorted(root.glob("envs/*")))
    with suppress(OSError):
        yield from map(Path, (home / ".conda/environments.txt").read_text().splitlines())
    for program in ("conda", "mamba", "micromamba"):
        if found := shutil.which(program, path=env.get("PATH")):
            with suppress(ValueError, LookupError):
                listing = context.run([found, "env", "list", "--json"], env).stdout
                yield from map(Path, json.loads(listing)["envs"])
