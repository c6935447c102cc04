"""The keys of an `mlspace` backend."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from jupyterlab_jobs.backends.mlspace import options
from jupyterlab_jobs.backends.mlspace.brief import FAR_HOME
from jupyterlab_jobs.backends.mlspace.profile import read_defaults
from jupyterlab_jobs.backends.remote.far_home import variables_in
from jupyterlab_jobs.backends.remote.settings import RemoteSettings
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.settings import AbsolutePath, Seconds

_ENDPOINT = "https://api.ai.cloud.ru/public/v2"


@dataclass(frozen=True, kw_only=True)
class MlSpaceSettings(RemoteSettings):
    region: str = ""
    endpoint: str = ""
    profile: str = field(default_factory=lambda: os.environ.get("MLS_PROFILE_DEFAULT", "default"))
    profile_dir: AbsolutePath = field(default_factory=lambda: str(Path.home() / ".mls"))
    nfs: AbsolutePath | None = None  # where this machine sees the region's /home/jovyan
    store: str | None = None
    options: dict[str, str] = field(default_factory=dict)
    poll: Seconds = 10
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
        options.as_fields(self.options)

    @property
    def is_on_loopback(self) -> bool:
        return urlsplit(self.endpoint).hostname in ("127.0.0.1", "::1", "localhost")

    @property
    def far_dir(self) -> str:
        """An image's own home is lost with the job, so `~` is the NFS."""
        return os.path.normpath(Path(FAR_HOME, self.dir.removeprefix("~/").removesuffix("~")))

    @property
    def has_catalogue(self) -> bool:
        return True

    @property
    def aliases(self) -> tuple[str, ...]:
        return (self.region,) if self.region else ()

    @property
    def option_names(self) -> tuple[str, ...]:
        return options.NAMES

    @property
    def place(self) -> tuple[str | None, ...]:
        account = (self.endpoint, self.profile_dir, self.profile)
        return (self.type, *account, self.region, self.dir, self.nfs, self.store)
