"""Writes a job's spec back as the command line and the job file that would submit it again."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from typing import Any

import yaml

from jupyterlab_jobs.model.envvars import LAB_TOKEN
from jupyterlab_jobs.model.spec import PROJECT_DISK, PROJECT_HOME, JobSpec, Template
from jupyterlab_jobs.options.definitions import options_for
from jupyterlab_jobs.options.option import For
from jupyterlab_jobs.options.value_types import Duration

_Keys = dict[str, Any]


@dataclass(frozen=True)
class LaunchParameters:
    """A job's code, and the ways to submit it again."""

    source: str
    line: str | None  # The magic's line or the command line. A job file has neither.
    job_file: str


def launch_parameters(spec: JobSpec) -> LaunchParameters:
    options = _options(spec, For.COMMAND)
    line: str | None = None
    if spec.cell:
        source = spec.cell.source
        # IPython evaluates `{code}` and `$name` in a magic's line, whatever the quotes.
        flags = _flags(_options(spec, For.CELL))
        line = "%%remote_job " + flags.replace("{", "{{").replace("}", "}}").replace("$", "$''")
    elif spec.serves:
        source = "jupyter lab"
        root, *mounts = spec.mounts
        given = options | {"dir": root.partition("=")[2], "mount": mounts}
        given["secret"] = [name for name in spec.secrets if name != LAB_TOKEN]
        line = f"jupyter jobs lab {_flags(given)}"
    elif spec.notebook_arguments:
        source = shlex.join(spec.notebook_arguments)
        line = f"jupyter jobs run {source} {_flags(options)}"
    elif spec.template:
        source = spec.template.cmd
    else:
        source = shlex.join(spec.command or [])
        line = f"jupyter jobs run {_flags(options)} -- {source}"
    return LaunchParameters(source, line, _job_file(spec, options, source))


def _options(spec: JobSpec, command: For) -> _Keys:
    """Return the values of the options that are set, by key, with the name first."""
    values: _Keys = {"name": None, "desc": None}
    values |= {option.key: option.from_spec(spec) for option in options_for(command)}
    return {key: value for key, value in values.items() if value is not None}


def _flags(options: _Keys) -> str:
    words = []
    for key, value in options.items():
        items = [f"{k}={v}" for k, v in value.items()] if isinstance(value, dict) else value
        for item in items if isinstance(items, list) else [items]:
            words += [f"--{key}"] if item is True else [f"--{key}", str(item)]
    return shlex.join(words)


def _job_file(spec: JobSpec, options: _Keys, source: str) -> str:
    keys, env, heading = dict(options), dict[str, Any](), ""
    if "env" in keys:
        env["vars"] = [{name: value} for name, value in keys.pop("env").items()]
    if python := _python_section(spec):
        env["python"] = python
    if spec.template:
        work = _template_keys(spec.template, keys)
    elif spec.cell or spec.notebook_arguments or spec.serves:
        # No command does what such a job did, so the user has to supply one.
        what = "cell" if spec.cell else "JupyterLab" if spec.serves else "notebook"
        heading = f"# This job ran a {what}. Give the command to run in its place.\ncmd:\n"
        work = {}
    else:
        # Every `${` here is within single quotes. Split it, or the job file would fill it in.
        work = {"cmd": source.replace("${", "$''{")}
    if (spec.stop_signal, spec.grace) != (JobSpec.stop_signal, JobSpec.grace):
        timeout = Duration().format(spec.grace)
        keys["graceful-shutdown"] = {"signal": spec.stop_signal, "timeout": timeout}
    document = {**work, **keys, "env": env}
    filled = {key: value for key, value in document.items() if value not in ([], {})}
    return heading + yaml.safe_dump(filled, sort_keys=False, allow_unicode=True, width=1000)


def _template_keys(template: Template, keys: _Keys) -> _Keys:
    """Return `cmd` and its variables, and remove the paths that have variables from `keys`."""
    data = dict(template.data)
    if PROJECT_HOME in data:  # The name is reserved, so it cannot be among `args`.
        data[PROJECT_DISK] = data.pop(PROJECT_HOME)
    for key, paths in (("input", template.inputs), ("output", template.outputs)):
        keys[key] = [path for path in keys.get(key, []) if path not in paths.values()]
    return {
        "cmd": template.cmd.replace(f"${{{PROJECT_HOME}}}", f"${{{PROJECT_DISK}}}"),
        "args": template.args | data,
        "inputs": [{path: name} for name, path in template.inputs.items()],
        "outputs": [{path: name} for name, path in template.outputs.items()],
    }


def _python_section(spec: JobSpec) -> _Keys:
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
