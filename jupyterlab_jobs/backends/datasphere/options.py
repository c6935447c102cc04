"""What `--option` takes on DataSphere: the type, and what the project holds for a job."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from jupyterlab_jobs.backends.protocol import Request
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.settings import one_of

ATTACHED = (
    "datasets",
    "s3-mounts",
    "project-disk",
    "base-image",
    "registry-user",
    "registry-secret",
)
TYPE = "type"
RESOURCE_ID = re.compile(r"[0-9a-z]{20}")
MOST_ENTRIES = 100  # in each of a job's lists


@dataclass(frozen=True)
class Attached:
    datasets: list[str]
    s3_mounts: list[str]
    project_disk: bool
    base_image: str | None
    registry_user: str | None
    registry_secret: str | None

    @classmethod
    def read(cls, options: Mapping[str, str], backend: str) -> Attached:
        Request(options=dict(options)).check_options(backend, (*ATTACHED, TYPE))
        try:
            project_disk = one_of("true", "false")(options.get("project-disk", "false").lower())
        except InputError as error:
            raise InputError(f"`project-disk`: {error}") from None
        return cls(
            _ids(options, "datasets"),
            _ids(options, "s3-mounts"),
            project_disk == "true",
            options.get("base-image"),
            options.get("registry-user"),
            options.get("registry-secret"),
        )


def _ids(options: Mapping[str, str], key: str) -> list[str]:
    ids = list(dict.fromkeys(options.get(key, "").replace(",", " ").split()))
    if odd := [text for text in ids if not RESOURCE_ID.fullmatch(text)]:
        raise InputError(
            f"`{key}` takes ids of 20 letters and digits, not {odd[0]!r}. "
            "The project's page in DataSphere shows them."
        )
    if len(ids) > MOST_ENTRIES:
        raise InputError(f"DataSphere takes at most {MOST_ENTRIES} `{key}`, not {len(ids)}.")
    return ids
