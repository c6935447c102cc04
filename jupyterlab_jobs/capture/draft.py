"""A job that is captured and not yet submitted, and what `--dry-run` shows of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.capture.environment import Environment
from jupyterlab_jobs.capture.files import Files
from jupyterlab_jobs.capture.options import Options
from jupyterlab_jobs.capture.software import package_rows, software_rows
from jupyterlab_jobs.model.job import Grant
from jupyterlab_jobs.model.layout import Home
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.model.tables import describe_team, format_table
from jupyterlab_jobs.model.units import counted, format_size, listed

_NAME_LENGTH = 60
_MOST_LEFT_OUT = 20


@dataclass
class Draft:
    spec: JobSpec
    grant: Grant
    files: Files
    environment: Environment
    variables: list[list[str]] = field(default_factory=list)  # rows of the preview
    settings: list[str] = field(default_factory=list)

    def preview(self) -> str:
        files, environment = self.files, self.environment
        items: dict[bool, list[list[str]]] = {True: [], False: []}
        for item in files.items:
            extent = counted(len(item.files), "file")
            items[item.is_module].append(
                [files.shown(item.path), extent, format_size(item.size), item.why]
            )
        software, team, sweep = self.spec.software, self.spec.team, self.spec.sweep
        left_out = sorted(map(files.shown, files.left_out))
        if more := left_out[_MOST_LEFT_OUT:]:
            left_out[_MOST_LEFT_OUT:] = [f"and {len(more):,} more"]
        sections = {
            "Workers": [[describe_team(team.on(self.grant.resources.gpus))]] if team else [],
            f"Sweep of {counted(len(sweep.points) if sweep else 0, 'trial')}": [
                [name, listed(values, _MOST_LEFT_OUT)]
                for name, values in (sweep.values if sweep else {}).items()
            ],
            "Variables": self.variables,
            "Library settings": [[", ".join(self.settings)]] if self.settings else [],
            "Modules": items[True],
            "Files": items[False],
            "In S3": [
                *([each.path, f"from {each.url}"] for each in files.downloads),
                *([each.path, f"to {each.url}"] for each in files.uploads),
            ],
            "Software": software_rows(software),
            "Packages": package_rows(software),
            "Linked, not copied": [
                [files.shown(path), f"to {to}"] for path, to in files.mounts.items()
            ],
            "Used in place, by absolute path": [[str(path)] for path in sorted(files.in_place)],
            "Left out": [[name] for name in left_out],
            "Environment variables": [
                *(
                    [name, format_size(len(environment.values[name])), why]
                    for name, why in environment.why.items()
                ),
                *([name, "", "--secret, masked"] for name in environment.private.secrets),
                *(
                    [name, "", "looks secret, so it stays on this machine without --secret"]
                    for name in environment.secret_looking
                ),
                *(
                    [name, "", "describes this machine, so it stays"]
                    for name in environment.left_behind
                ),
            ],
        }
        where = " on ".join(filter(None, (self.grant.instance, self.grant.backend)))
        parts = [f"Dry run of {self.spec.name!r} for {where}. Nothing was submitted."]
        parts += [
            f"{title}\n{format_table(rows, indent='  ')}"
            for title, rows in sections.items()
            if rows
        ]
        return "\n\n".join(parts)


def build_spec(
    options: Options,
    default_name: str,
    files: Files,
    environment: Environment,
    store: BlobStore,
    **work: Any,
) -> JobSpec:
    """The keys that cells and commands share. `work` holds the rest."""
    short_name = " ".join(default_name.split())
    if len(short_name) > _NAME_LENGTH:
        short_name = f"{short_name[: _NAME_LENGTH - 1]}…"
    return JobSpec(
        name=options.name or short_name,
        desc=options.desc or "",
        detached=options.detaches,
        folder=str(files.folder),
        placement=options.placement,
        timeout=options.timeout,
        retries=options.retries,
        stall=options.stall,
        start_at=options.start_at,
        after=options.after,
        team=options.team,
        files=files.freeze(store),
        inputs=options.input,
        outputs=files.outputs,
        mounts=options.mount,
        downloads=files.downloads,
        uploads=files.uploads,
        in_place=files.versions_in_place(),
        env=environment.values,
        secrets=sorted(environment.private.secrets),
        private_digest=environment.private_digest(Home(store.root.parent)),
        **work,
    )
