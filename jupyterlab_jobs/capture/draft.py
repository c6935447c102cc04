"""A job that is captured and not yet submitted."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.capture.inputs.environment import Environment
from jupyterlab_jobs.capture.inputs.files import Files
from jupyterlab_jobs.capture.inputs.secrets import Secrets
from jupyterlab_jobs.model.job import ResolvedPlacement
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.options.definitions import Options
from jupyterlab_jobs.storage.layout import Home

_NAME_LENGTH = 60


@dataclass
class Draft:
    spec: JobSpec
    grant: ResolvedPlacement
    files: Files
    environment: Environment
    variables: list[list[str]] = field(default_factory=list)  # rows of the preview
    settings: list[str] = field(default_factory=list)
    options: Options = field(default_factory=Options)

    def preview(self) -> str:
        from jupyterlab_jobs.capture.preview import preview_of

        return preview_of(self)


def build_spec(
    options: Options,
    default_name: str,
    files: Files,
    environment: Environment,
    store: BlobStore,
    **work: Any,
) -> JobSpec:
    """The keys that cells and commands share. `work` holds the rest."""
    spec = JobSpec(
        name=options.name or default_name,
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
        unsent=files.unsent,
        inputs=options.input,
        outputs=files.outputs,
        mounts=options.mount,
        downloads=files.downloads,
        uploads=files.uploads,
        in_place=files.versions_in_place(),
        env=environment.values,
        **work,
    )
    spec = without_secrets(spec, environment, store)
    # Only now, since the start of a secret that was cut would not be known for one.
    return spec if options.name else replace(spec, name=_shortened(spec.name))


def without_secrets(spec: JobSpec, environment: Environment, store: BlobStore) -> JobSpec:
    """They join the environment's. Whoever changes the text of a spec calls this again."""
    spec = Secrets(environment.private.secrets).hidden_in(spec)
    return replace(spec, private_digest=environment.private_digest(Home(store.root.parent)))


def _shortened(name: str) -> str:
    name = " ".join(name.split())
    return f"{name[: _NAME_LENGTH - 1]}…" if len(name) > _NAME_LENGTH else name
