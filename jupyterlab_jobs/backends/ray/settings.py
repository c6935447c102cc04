"""The keys of a `ray` backend."""

from __future__ import annotations

from dataclasses import dataclass

from jupyterlab_jobs.backends.remote.settings import RemoteSettings
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.settings import AbsolutePath, Seconds, Switch


@dataclass(frozen=True, kw_only=True)
class RaySettings(RemoteSettings):
    address: str
    token_file: AbsolutePath | None = None
    store: str | None = None
    autoscaling: Switch = False
    architecture: str = "x86_64"
    poll: Seconds = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.address.startswith(("http://", "https://")):
            raise InputError(
                f"`address` is Ray's dashboard, as in http://HOST:8265, not {self.address!r}."
            )
        if self.store and not self.store.startswith(("s3://", "/")):
            raise InputError("`store` is an s3:// URL, or the absolute path of a shared folder.")

    @property
    def place(self) -> tuple[str | None, ...]:
        return (self.type, self.address.rstrip("/"), self.dir)
