"""The keys of an `mlspace` backend, and the options of its jobs."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from jupyterlab_jobs.backends.mlspace.profile import read_defaults
from jupyterlab_jobs.backends.node.home import variables_in
from jupyterlab_jobs.backends.settings import StoreSettings
from jupyterlab_jobs.model.errors import InputError, unknown
from jupyterlab_jobs.model.settings import AbsolutePath, Seconds, one_of

NFS_HOME = "/home/jovyan"  # where the nodes see their region's NFS
_ENDPOINT = "https://api.ai.cloud.ru/public/v2"
INSTANCE_TYPE, BASE_IMAGE = "instance-type", "base-image"


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


# Each is the field of that name in ML Space's request.
_OPTION_PARSERS: dict[str, Callable[[str], Any]] = {
    INSTANCE_TYPE: str,
    BASE_IMAGE: str,
    "allocation-name": str,
    "queue-name": str,
    "priority-class": one_of("low", "medium", "high", "shared-low", "shared-medium"),
    "shm-size-class": one_of("small", "medium", "large"),
    "tmp-storage": str,
    "logs-dir": str,
    "include-nodes": _names,
    "exclude-nodes": _names,
}
OPTION_NAMES = tuple(_OPTION_PARSERS)


def request_fields(options: Mapping[str, str]) -> dict[str, Any]:
    """Convert options to the fields of a request. One that is empty is left to ML Space."""
    if extra := options.keys() - OPTION_NAMES:
        raise InputError(unknown("option", min(extra), OPTION_NAMES))
    fields = {}
    for name in filter(options.get, options):
        try:
            fields[name.replace("-", "_")] = _OPTION_PARSERS[name](options[name])
        except InputError as error:
            raise InputError(f"The option {name}: {error}") from None
    return fields


@dataclass(frozen=True, kw_only=True)
class MlSpaceSettings(StoreSettings):
    """The settings of an `mlspace` backend."""

    region: str = ""
    endpoint: str = ""
    profile: str = field(default_factory=lambda: os.environ.get("MLS_PROFILE_DEFAULT", "default"))
    profile_dir: AbsolutePath = field(default_factory=lambda: str(Path.home() / ".mls"))
    nfs: AbsolutePath | None = None  # where this machine sees the region's /home/jovyan
    options: dict[str, str] = field(default_factory=dict)
    patience: Seconds = 120  # for ML Space to show a new job, or to end one whose work is done

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.region and self.endpoint):
            # Settled now, so that a job is sought where it was sent even if the profile changes.
            usual = read_defaults(Path(self.profile_dir), self.profile)
            object.__setattr__(self, "region", self.region or usual.get("region", ""))
            endpoint = self.endpoint or usual.get("endpoint_url") or _ENDPOINT
            object.__setattr__(self, "endpoint", endpoint)
        if urlsplit(self.endpoint).scheme not in ("https", *["http"] * self.is_on_loopback):
            raise InputError(
                f"ML Space's address, {self.endpoint!r}, must start with https://, since your "
                "keys go there. Correct `endpoint`, or the profile's endpoint_url."
            )
        if self.store and not self.store.startswith("s3://"):
            raise InputError("`store` is an s3:// URL. For a mounted NFS, use `nfs`.")
        if self.store and self.nfs:
            raise InputError("`nfs` and `store` each say how files reach a job. Keep one.")
        if variables_in(self.dir):
            raise InputError("`dir` cannot hold a variable on ML Space. Write the path out.")
        if not (self.poll and self.patience):
            raise InputError("`poll` and `patience` must be above zero.")
        request_fields(self.options)

    @property
    def is_on_loopback(self) -> bool:
        return urlsplit(self.endpoint).hostname in ("127.0.0.1", "::1", "localhost")

    @property
    def remote_dir(self) -> str:
        """`dir`, in which `~` is the NFS, since an image's own home is lost with the job."""
        return os.path.normpath(Path(NFS_HOME, self.dir.removeprefix("~/").removesuffix("~")))

    @property
    def has_catalogue(self) -> bool:
        return True

    @property
    def aliases(self) -> tuple[str, ...]:
        return (self.region,) if self.region else ()

    @property
    def option_names(self) -> tuple[str, ...]:
        return OPTION_NAMES

    @property
    def place(self) -> tuple[str | None, ...]:
        account = (self.endpoint, self.profile_dir, self.profile)
        return (self.type, *account, self.region, self.dir, self.nfs, self.store)
