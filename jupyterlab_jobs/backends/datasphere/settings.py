"""The keys of a `datasphere` backend."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from jupyterlab_jobs.backends.remote.settings import RemoteSettings
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.settings import AbsolutePath, Seconds, Size

_LOOPBACK = re.compile(r"http://(127\.0\.0\.1|localhost|\[::1\]):\d+")


@dataclass(frozen=True, kw_only=True)
class DataSphereSettings(RemoteSettings):
    project: str
    key_file: AbsolutePath | None = None
    token_file: AbsolutePath | None = None
    yc_profile: str | None = None
    options: dict[str, str] = field(default_factory=dict)
    endpoint: str | None = None  # of all the services, in place of Yandex Cloud's own
    poll: Seconds = 5
    log_limit: Size = 10**8
    results_limit: Size = 10**9

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(map(bool, (self.key_file, self.token_file, self.yc_profile))) > 1:
            raise InputError("`key-file`, `token-file` and `yc-profile` each sign in. Keep one.")
        if self.dir != RemoteSettings.dir:
            raise InputError("`dir` has no use: DataSphere keeps no folder between jobs. Drop it.")
        if "type" in self.options:
            raise InputError("The option `type` is one instance's. Move it under `instances`.")
        if self.poll <= 0:
            raise InputError("`poll` must be above zero.")
        is_secure = re.fullmatch(r"https://[\w.-]+:\d+", self.endpoint or "")
        if self.endpoint and not (is_secure or self.is_on_loopback):
            raise InputError(
                f"`endpoint` is https://HOST:PORT, not {self.endpoint!r}. Plain http would show "
                "your token, so it is only for 127.0.0.1."
            )

    @property
    def is_on_loopback(self) -> bool:
        return bool(_LOOPBACK.fullmatch(self.endpoint or ""))

    @property
    def has_catalogue(self) -> bool:
        return True

    @property
    def place(self) -> tuple[str | None, ...]:
        return (self.type, self.endpoint, self.project)
