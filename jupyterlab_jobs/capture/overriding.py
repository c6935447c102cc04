"""An earlier job's spec with other arguments, files or variables, for a restart or a fork."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import put_tree, read_tree
from jupyterlab_jobs.capture.inputs.files import Files
from jupyterlab_jobs.capture.inputs.paths import add_named
from jupyterlab_jobs.capture.inputs.secrets import Secrets
from jupyterlab_jobs.capture.jobfile.options import existing, from_here
from jupyterlab_jobs.capture.jobfile.template import command_of
from jupyterlab_jobs.model.errors import InputError, unknown
from jupyterlab_jobs.model.job import ResolvedPlacement
from jupyterlab_jobs.model.spec import JobSpec, Template
from jupyterlab_jobs.options.definitions import Options
from jupyterlab_jobs.secrets.patterns import looks_secret


@dataclass(frozen=True)
class Overrides:
    args: dict[str, str] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)  # from the current folder, by variable
    env: dict[str, str] = field(default_factory=dict)
    name: str | None = None
    desc: str | None = None


def overridden(
    spec: JobSpec, changes: Overrides, grant: ResolvedPlacement, store: BlobStore
) -> tuple[JobSpec, dict[str, str], list[str]]:
    """Returns the secrets among the changes, and notices, too."""
    secrets = {k: v for k, v in changes.env.items() if k in spec.secrets or looks_secret(k, v)}
    env = {k: v for k, v in (spec.env | changes.env).items() if k not in secrets}
    name, desc = changes.name or spec.name, changes.desc or spec.desc
    spec = replace(spec, env=env, name=name, desc=desc)
    spec, notices = _with_arguments_and_paths(spec, changes, grant, store)
    return Secrets(secrets, taken=spec.secrets).hidden_in(spec), secrets, notices


def _with_arguments_and_paths(
    spec: JobSpec, changes: Overrides, grant: ResolvedPlacement, store: BlobStore
) -> tuple[JobSpec, list[str]]:
    """Of the job's files, only those that `changes` name are read anew."""
    if not (changes.args or changes.paths):
        return spec, []
    if not (old := spec.template):
        raise InputError("--arg and --var change the values of a job file, and this job had none.")
    new = _with_values(old, changes, Path(spec.folder))
    inputs = [new.inputs[name] for name in changes.paths if name in new.inputs]
    moved = {old.outputs[name]: new.outputs[name] for name in changes.paths if name in new.outputs}
    options = Options(input=inputs, output=list(moved.values()))
    files = Files(Path(spec.folder), options, grant, store.root.parent)
    fresh = [files.absolute(path) for path in inputs]
    add_named(files, changes.args.values(), "named by --arg")
    kept = {
        path: entry
        for path, entry in read_tree(store, spec.files).items()
        if not any(Path(path).is_relative_to(p) for each in fresh for p in (each, each.resolve()))
    }
    unsent = replace(
        spec.unsent,
        whole=[top for top in spec.unsent.whole if not any(p.is_relative_to(top) for p in fresh)],
        # What an output's new place holds now must not pass for this job's result.
        withheld=[*spec.unsent.withheld, *(str(files.absolute(p)) for p in moved.values())],
    )
    spec = replace(
        spec,
        unsent=unsent,
        template=new,
        command=command_of(new),
        files=put_tree(store, read_tree(store, files.freeze(store)) | kept),
        inputs=[
            *(path for path in spec.inputs if path not in old.inputs.values()),
            *new.inputs.values(),
        ],
        outputs=[moved.get(path, path) for path in spec.outputs],
    )
    return spec, files.notices


def _with_values(template: Template, changes: Overrides, folder: Path) -> Template:
    for name in changes.args.keys() - template.args.keys():
        raise InputError(f"--arg: {unknown('argument', name, template.args)}")
    inputs, outputs = dict(template.inputs), dict(template.outputs)
    for name, path in changes.paths.items():
        if name not in inputs | outputs:
            raise InputError(f"--var: {unknown('input or output', name, inputs | outputs)}")
        here = existing(path) if name in inputs else from_here(path, Path.cwd())
        absolute = os.path.join(Path.cwd(), here)  # noqa: PTH118 - keeps a folder's last slash
        (inputs if name in inputs else outputs)[name] = from_here(absolute, folder)
    return replace(template, args=template.args | changes.args, inputs=inputs, outputs=outputs)
