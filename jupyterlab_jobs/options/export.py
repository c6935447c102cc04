"""A job's launch parameters, written back as a command line and as a job file."""

from __future__ import annotations

import shlex
from typing import Any

import yaml

from jupyterlab_jobs.model.envvars import LAB_TOKEN
from jupyterlab_jobs.model.spec import JobSpec, Template

_PROJECT_HOME = "DS_PROJECT_HOME"

_Options = dict[str, Any]


def launch_parameters(spec: JobSpec) -> dict[str, str | None]:
    options = _options(spec)
    flags = [word for name, value in options.items() for word in _words(name, value)]
    line: str | None = None
    if spec.cell:
        source = spec.cell.source
        line = f"%%remote_job {_unexpanded(shlex.join([*flags, *_cell_flags(spec)]))}"
    elif spec.serves:
        source = "jupyter lab"
        root, *mounts = spec.mounts
        given = options | {"dir": root.partition("=")[2], "mount": mounts}
        given["secret"] = [name for name in spec.secrets if name != LAB_TOKEN]
        words = [word for name, value in given.items() for word in _words(name, value)]
        line = f"jupyter jobs lab {shlex.join(words)}"
    elif spec.notebook_arguments:
        source = shlex.join(spec.notebook_arguments)
        line = f"jupyter jobs run {source} {shlex.join(flags)}"
    elif spec.template:
        source = spec.template.cmd
    else:
        source = shlex.join(spec.command or [])
        line = f"jupyter jobs run {shlex.join(flags)} -- {source}"
    return {"source": source, "line": line, "job_file": _job_file(spec, options, source)}


def _unexpanded(quoted: str) -> str:
    """IPython evaluates `{code}` and `$name` in a magic's line, whatever the quotes."""
    return quoted.replace("{", "{{").replace("}", "}}").replace("$", "$''")


def _options(spec: JobSpec) -> _Options:
    """By the names of their flags. When it was to start is left out, as a restart leaves it."""
    place, software, stall = spec.placement, spec.software, spec.stall
    team, sweep = spec.team, spec.sweep
    options = {
        "name": spec.name,
        "desc": spec.desc,
        "instance": place.instances,
        "backend": place.backend,
        "cpus": place.cpus,
        "memory": place.memory and _size(place.memory),
        "gpus": place.gpus,
        "gpu-type": place.gpu_type,
        "disk": place.disk and _size(place.disk),
        "option": place.options | spec.attached,
        "timeout": spec.timeout and _duration(spec.timeout),
        "retries": spec.retries,
        "stall": stall and f"{_duration(stall.seconds)}:{stall.action}",
        "input": spec.inputs,
        "output": [*spec.outputs, *(f"{each.path}={each.url}" for each in spec.uploads)],
        "mount": spec.mounts,
        "env": spec.env,
        "secret": spec.secrets,
        "pip": [*software.pip, *(wheel.file for wheel in software.pip_wheels)],
        "python": software.python,
        "conda-env": software.conda_env,
        "image": software.image,
        "no-internet": software.no_internet or None,
        "workers": team and team.workers,
        "processes-per-worker": team and team.processes,
        "launcher": team and team.launcher,
        "min-workers": team and team.min_workers,
        "max-restarts": team and team.max_restarts,
        "executor-memory": team and team.executor_memory and _size(team.executor_memory),
        "sweep": sweep and sweep.given,
        "samples": sweep and sweep.samples,
        "max-parallel": sweep and sweep.max_parallel,
    }
    return {name: value for name, value in options.items() if value not in (None, "", [], {})}


def _cell_flags(spec: JobSpec) -> list[str]:
    assert spec.cell
    cell = spec.cell
    names = {"send": cell.send, "skip": cell.skip, "return": cell.returns or []}
    names["into"] = [spec.sweep.into] if spec.sweep and spec.sweep.into else []
    flags = [word for name, value in names.items() for word in _words(name, value)]
    return flags + ["--no-return"] * (cell.returns == [])


def _words(name: str, value: Any) -> list[str]:
    if value is True:
        return [f"--{name}"]
    if isinstance(value, dict):
        value = [f"{key}={text}" for key, text in value.items()]
    values = value if isinstance(value, list) else [value]
    return [word for each in values for word in (f"--{name}", str(each))]


def _job_file(spec: JobSpec, options: _Options, source: str) -> str:
    keys, env, heading = dict(options), dict[str, Any](), ""
    if "env" in keys:
        env["vars"] = [{name: value} for name, value in keys.pop("env").items()]
    if python := _python_section(spec):
        env["python"] = python
    if spec.template:
        work = _template_keys(spec.template, keys)
    elif spec.cell or spec.notebook_arguments or spec.serves:
        # Any command that we made up would do something else than the job did.
        what = "cell" if spec.cell else "JupyterLab" if spec.serves else "notebook"
        heading = f"# This job ran a {what}. Give the command to run in its place.\ncmd:\n"
        work = {}
    else:
        # All of these are within single quotes. Unparted, they would be a job file's variables.
        work = {"cmd": source.replace("${", "$''{")}
    if (spec.stop_signal, spec.grace) != (JobSpec.stop_signal, JobSpec.grace):
        keys["graceful-shutdown"] = {"signal": spec.stop_signal, "timeout": _duration(spec.grace)}
    document = {**work, **keys, "env": env}
    filled = {key: value for key, value in document.items() if value not in ([], {})}
    return heading + yaml.safe_dump(filled, sort_keys=False, allow_unicode=True, width=1000)


def _template_keys(template: Template, keys: _Options) -> _Options:
    """Moves the paths that have variables out of `keys`."""
    data = dict(template.data)
    if _PROJECT_HOME in data:  # No argument may have that name.
        data["project-disk"] = data.pop(_PROJECT_HOME)
    for key, paths in (("input", template.inputs), ("output", template.outputs)):
        keys[key] = [path for path in keys.get(key, []) if path not in paths.values()]
    return {
        "cmd": template.cmd.replace(f"${{{_PROJECT_HOME}}}", "${project-disk}"),
        "args": template.args | data,
        "inputs": [{path: name} for name, path in template.inputs.items()],
        "outputs": [{path: name} for name, path in template.outputs.items()],
    }


def _python_section(spec: JobSpec) -> _Options:
    index, template = spec.software.index, spec.template or Template("")
    pip = {
        "index-url": index.url,
        "extra-index-urls": index.extra_urls,
        "trusted-hosts": index.trusted_hosts,
        "no-deps": index.no_deps,
    }
    section = {
        "local-paths": template.local_paths,
        "root-paths": template.root_paths,
        "pip": {key: value for key, value in pip.items() if value},
    }
    return {key: value for key, value in section.items() if value}


def _size(size: int) -> str:
    return _in_whole_units(size, {"GB": 1 << 30, "MB": 1 << 20, "KB": 1 << 10}, "B")


def _duration(seconds: float) -> str:
    return _in_whole_units(seconds, {"h": 3600, "m": 60}, "s")


def _in_whole_units(amount: float, units: dict[str, int], smallest: str) -> str:
    """Exact, unlike the figures that are shown to people."""
    unit = next((name for name, size in units.items() if amount and not amount % size), smallest)
    return f"{amount / units.get(unit, 1):f}".rstrip("0").removesuffix(".") + unit
