"""What `--dry-run` shows: all that a job would do, and every file and variable that would go."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jupyterlab_jobs.capture.inputs.files import Files
from jupyterlab_jobs.capture.inputs.secrets import Secrets
from jupyterlab_jobs.capture.inputs.software import package_rows, software_rows
from jupyterlab_jobs.capture.jobfile.template import script_of
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.model.text.tables import describe_workers, format_table
from jupyterlab_jobs.model.text.units import (
    describe_resources,
    format_count,
    format_duration,
    format_list,
    format_size,
)

if TYPE_CHECKING:
    from jupyterlab_jobs.capture.draft import Draft

_MOST_SWEPT = 20
_LONGEST_VALUE = 60

Rows = list[list[str]]


def preview_of(draft: Draft) -> str:
    spec, files, grant = draft.spec, draft.files, draft.grant
    sweep = spec.sweep
    sections = {
        "Notebook" if spec.notebook_arguments else "Command": [
            [line] for line in _command(spec).splitlines()
        ],
        "Settings": _settings(draft),
        "Workers": _workers(draft),
        f"Sweep of {format_count(len(sweep.points) if sweep else 0, 'trial')}": [
            [name, format_list(values, _MOST_SWEPT)]
            for name, values in (sweep.values if sweep else {}).items()
        ],
        "Variables": draft.variables,
        "Library settings": [[", ".join(draft.settings)]] if draft.settings else [],
        "Modules": list(_sent(files, modules=True)),
        "Files": list(_sent(files, modules=False)),
        "Outputs": [[pattern] for pattern in spec.outputs],
        "In S3": [
            *([each.path, f"from {each.url}"] for each in files.downloads),
            *([each.path, f"to {each.url}"] for each in files.uploads),
        ],
        "Software": software_rows(spec.software),
        "Packages": package_rows(spec.software),
        "Linked, not copied": [
            [files.shown(path), f"to {to}"] for path, to in files.mounts.items()
        ],
        "Used in place, by absolute path": [[str(path)] for path in sorted(files.in_place)],
        "Left out": sorted([files.shown(path), why] for path, why in files.left_out.items()),
        "Environment variables": _environment(draft),
    }
    where = " on ".join(filter(None, (grant.instance, grant.backend)))
    parts = [f"Dry run of {spec.name!r} for {where}. Nothing was submitted."]
    parts += [
        f"{title}\n{format_table(rows, indent='  ')}" for title, rows in sections.items() if rows
    ]
    parts.append(_other_files(files))
    return Secrets(dict(draft.environment.private.secrets)).hide("\n\n".join(parts))


def _command(spec: JobSpec) -> str:
    if spec.template:
        return script_of(spec.template, to_read=True)
    return "" if spec.serves else shlex.join(spec.notebook_arguments or spec.command or [])


def _settings(draft: Draft) -> Rows:
    spec, grant, options = draft.spec, draft.grant, draft.options
    stall, index = spec.stall, spec.software.index
    is_usual_stop = (spec.stop_signal, spec.grace) == (JobSpec.stop_signal, JobSpec.grace)
    rows = {
        "desc": spec.desc,
        "instances": spec.placement.instances[1:] and ", ".join(spec.placement.instances),
        "resources": ", ".join(describe_resources(grant.resources).values()),
        **{f"option {k}": v for k, v in (spec.placement.options | spec.attached).items()},
        "timeout": spec.timeout and format_duration(spec.timeout),
        "graceful-shutdown": not is_usual_stop
        and f"{spec.stop_signal}, and SIGKILL after {format_duration(spec.grace)}",
        "retries": spec.retries,
        "stall": stall and f"{stall.action} after {format_duration(stall.seconds)} of silence",
        "at": spec.start_at,
        "after": ", ".join(spec.after),
        "cron": options.cron and f"{options.cron} in {options.zone}",
        "detach": spec.detached and "yes",
        "quiet": options.quiet and "yes",
        "samples": spec.sweep and spec.sweep.samples,
        "max-parallel": spec.sweep and spec.sweep.max_parallel,
        "local-paths": spec.template and ", ".join(spec.template.local_paths),
        "trusted-hosts": ", ".join(index.trusted_hosts),
        "no-deps": index.no_deps and "yes",
    }
    return [[name, str(value)] for name, value in rows.items() if value]


def _workers(draft: Draft) -> Rows:
    if not (team := draft.spec.team):
        return []
    more = {
        "min-workers": team.min_workers,
        "max-restarts": team.max_restarts,
        "executor-memory": team.executor_memory and format_size(team.executor_memory),
    }
    said = [f"{name} {value}" for name, value in more.items() if value is not None]
    return [
        [
            ", ".join(
                [describe_workers(team.with_default_processes(draft.grant.resources.gpus)), *said]
            )
        ]
    ]


def _sent(files: Files, *, modules: bool) -> Iterator[list[str]]:
    for item in (item for item in files.items if item.is_module == modules):
        extent = format_count(len(item.files), "file")
        yield [files.shown(item.path), extent, format_size(item.size), item.why]
        if item.files.keys() != {item.path}:
            for path, size in sorted(item.files.items()):
                yield [f"  {files.shown(path)}", "", format_size(size), ""]


def _other_files(files: Files) -> str:
    unless = ", unless it looks secret or .jobsignore lists it" * files.is_remote
    said = (
        f"Any other file of the project is fetched if the job opens it{unless}."
        if files.can_fetch
        else "If the job opens any other file that is here, it fails and names it."
    )
    return said + " The names and sizes of the project's files go with the job." * files.is_remote


def _environment(draft: Draft) -> Rows:
    environment = draft.environment
    held = "looks secret, so it stays on this machine without --secret"
    return [
        *([name, _brief(environment.values[name]), why] for name, why in environment.why.items()),
        *([name, "", "a secret: private, and masked"] for name in environment.private.secrets),
        *([name, "", held] for name in environment.secret_looking),
        *([name, "", "describes this machine, so it stays"] for name in environment.left_behind),
    ]


def _brief(value: str) -> str:
    return value if len(value) <= _LONGEST_VALUE else format_size(len(value))
